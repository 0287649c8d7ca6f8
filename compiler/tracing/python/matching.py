"""A `match` whose patterns only compare values, as the chain of `if` that it means."""

from __future__ import annotations

import ast

from gradfuse.compiler.tracing.python.expressions import OWN, load, located


def _test(pattern: ast.pattern, subject: str) -> ast.expr | None:
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(load(subject), [ast.Eq()], [value])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
        case ast.MatchOr(patterns):
            tests = [test for part in patterns if (test := _test(part, subject))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    return None


class Matches(ast.NodeTransformer):
    def visit_Match(self, node: ast.Match) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        subject = f"{OWN}subject{node.lineno}"
        chain: list[ast.stmt] = []
        for case in node.cases[::-1]:
            if (test := _test(case.pattern, subject)) is None:
                return node
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            always = isinstance(test, ast.Constant)
            chain = case.body if always else [located(ast.If(test, case.body, chain), case.pattern)]
        assign = located(ast.Assign([ast.Name(subject, ast.Store())], node.subject), node)  # type: ignore[call-overload]
        return list(map(ast.fix_missing_locations, [assign, *chain]))
