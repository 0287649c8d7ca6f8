"""Control flow inside expressions as calls: `and`, `or`, `not`, `a if b else c`, `a < b < c` and comprehensions."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from gradfuse.compiler.origin import HOOKS

N = TypeVar("N", bound=ast.AST)

OWN = HOOKS  # starts the names that the rewriting adds, and alone is that of the hooks

HEADERS = frozenset(
    "range zip enumerate reversed list tuple tolist product combinations pairwise count repeat islice "
    "ndindex ndenumerate itertuples iterrows prange tqdm trange".split()
)
_SOLVERS = frozenset(
    "bisect brenth brentq curve_fit dblquad fixed_point fixed_quad fminbound fsolve least_squares minimize "
    "minimize_scalar newton nquad odeint quad quad_vec ridder root root_scalar solve_ivp toms748 tplquad".split()
)
_SEARCHES = frozenset({"any", "all", "next"})  # they stop at the item that decides
_CONSUMERS = frozenset("sum min max list tuple fsum prod fromiter".split())  # of all of a generator, at once


class Hooked(ast.Call):
    """A call that needs no routing itself."""


class Asking(ast.Call):
    """A call whose result may depend on the path."""


def located(node: N, like: ast.AST) -> N:
    """At the start of `like`. Python would give a method's call the line on which it ends."""
    line, column = vars(like)["lineno"], vars(like)["col_offset"]
    vars(node).update(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def hook(name: str, *args: ast.expr) -> ast.expr:
    return Hooked(ast.Attribute(load(OWN), name, ast.Load()), list(args), [])


def lambda_of(parameters: Iterable[str], body: ast.expr) -> ast.Lambda:
    names = [ast.arg(name) for name in parameters]
    return ast.Lambda(ast.arguments(posonlyargs=[], args=names, kwonlyargs=[], kw_defaults=[], defaults=[]), body)


def scoped(nodes: Iterable[ast.AST], lambdas: bool = False) -> Iterator[ast.AST]:
    """These nodes and all in them that is in their scope, and with `lambdas` what is in those too."""
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        if isinstance(node, ast.FunctionDef) and node.name.startswith(OWN):
            stack += [line for line in node.body if isinstance(line, ast.Nonlocal)]
        elif isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef) and (lambdas or not isinstance(node, ast.Lambda)):
            stack += ast.iter_child_nodes(node)


def _is_solver(node: ast.AST) -> bool:
    """Whether this is a call that is done with the functions it is given once it returns."""
    return isinstance(node, ast.Call) and _called(node) in _SOLVERS


def _called(node: ast.Call) -> str:
    return str(getattr(node.func, "id", None) or getattr(node.func, "attr", ""))


def _is_header(node: ast.Call) -> bool:
    """`list(generator)` and `zip(*rows)` have forms of their own."""
    own = len(node.args) == 1 and isinstance(node.args[0], ast.Starred if _called(node) == "zip" else ast.GeneratorExp)
    return _called(node) in HEADERS and not own


def _can_defer(*nodes: ast.AST) -> bool:
    """Whether they mean the same inside a lambda."""
    return not any(isinstance(part, ast.NamedExpr) for node in nodes for part in ast.walk(node))


def _consumed(node: ast.AST) -> ast.expr | None:
    """The argument that a call runs through at once, if any."""
    if not isinstance(node, ast.Call) or not node.args:
        return None
    return node.args[0] if _called(node) in _CONSUMERS or getattr(node.func, "id", "") in _SEARCHES else None


def _is_plain_target(node: ast.expr) -> bool:
    names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
    nested = isinstance(node, ast.Tuple | ast.List) and all(map(_is_plain_target, node.elts))
    return isinstance(node, ast.Name) or (nested and len(set(names) - {"_"}) == len(names) - names.count("_"))


class Expressions(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def visit(self, node: ast.AST) -> ast.expr:
        new: ast.expr = super().visit(node)
        return new if new is node else located(new, node)

    def _name(self) -> str:
        return f"{OWN}value{next(self._numbers)}"

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth is needed."""
        if isinstance(node, ast.BoolOp) and _can_defer(node):
            return self._joined(node, [hook("test", self.test(value)) for value in node.values])
        return self.visit(node)

    def undecided(self, node: ast.expr) -> ast.expr:
        """An expression that is only assigned or compared, so that its value may depend on the path."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return located(hook("peek", self.visit(node)), node)
        match new := self.visit(node):
            case Hooked(ast.Attribute(_, "resolved"), [inner]):
                return located(inner, node)
            case ast.Call() if type(new) is ast.Call:
                return ast.copy_location(Asking(new.func, new.args, new.keywords), new)
        return new

    def header(self, node: ast.expr) -> ast.expr:
        """What a loop runs over. `range` and its kin are not called, since their arguments may be traced."""
        if isinstance(node, ast.Call) and _is_header(node):
            args = [self.visit(x) if isinstance(x, ast.Starred) else self.header(x) for x in node.args]
            call = Hooked(ast.Attribute(load(OWN), "header", ast.Load()), [self.visit(node.func), *args], node.keywords)
            return located(call, node)
        return self.visit(node)

    @staticmethod
    def _joined(node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(node.op, ast.And) else "either"
        joined = functools.reduce(lambda rest, value: hook(name, value, lambda_of([], rest)), values[::-1])
        return located(joined, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(node):
            return self.generic_visit(node)
        return hook("resolved", self._joined(node, list(map(self.visit, node.values))))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return hook("negated", self.test(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (lambda_of([], self.undecided(x)) for x in (node.body, node.orelse))
        return hook("resolved", hook("branch", self.test(node.test), *arms))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            left, right = self._name(), self._name()  # a traced key asks whose code hashes it
            plain = lambda_of([left, right], ast.Compare(load(left), [ast.In()], [load(right)]))
            within = hook("within", self.undecided(node.left), self.visit(node.comparators[0]), plain)
            return within if isinstance(node.ops[0], ast.In) else hook("negated", within)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            node.left, node.comparators = self.undecided(node.left), [self.undecided(node.comparators[0])]
            return node
        is_truth = isinstance(getattr(node.comparators[0], "value", None), bool)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot) and not is_truth:
            same = hook("identical", self.undecided(node.left), self.undecided(node.comparators[0]))
            return same if isinstance(node.ops[0], ast.Is) else hook("negated", same)
        if len(node.ops) == 1 or not _can_defer(node):
            return self.generic_visit(node)
        left, middle = self._name(), self._name()
        first = ast.Compare(load(left), node.ops[:1], [load(middle)])
        rest = self.visit(located(ast.Compare(located(load(middle), node), node.ops[1:], node.comparators[1:]), node))
        both = lambda_of([left, middle], hook("both", first, lambda_of([], rest)))
        return Hooked(both, [self.visit(node.left), self.visit(node.comparators[0])], [])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("zip"), [ast.Starred(rows)], []):
                return hook("transposed", self.visit(node.func), self.visit(rows))
        first, searches = _consumed(node), _called(node) in _SEARCHES
        run = self._emitting(first, searches) if isinstance(first, ast.GeneratorExp) else None
        match first:
            case ast.Call(ast.Name("map") as maker, [function, *iterables], []) if iterables and not searches:
                if not any(isinstance(x, ast.Starred) for x in first.args):
                    run = hook("mapping", self.visit(maker), self.visit(function), *map(self.header, iterables))
        if run is not None:
            others = map(self.visit, node.args[1:])
            gather = ast.Attribute(load(OWN), "gather", ast.Load())
            call = Hooked(gather, [self.visit(node.func), run, *others], list(map(self.visit, node.keywords)))  # type: ignore[arg-type]
            return hook("resolved", call) if searches else call
        return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        run = self._emitting(node)
        return self.generic_visit(node) if run is None else hook("gather", ast.Constant(None), run)

    def _emitting(self, node: ast.ListComp | ast.GeneratorExp, stops: bool = False) -> ast.expr | None:
        """A `gathering.Run`. None if an item could keep the comprehension's variables."""
        consumed = set(map(_consumed, ast.walk(node)))
        consumed |= {x for call in ast.walk(node) if _is_solver(call) for x in ast.walk(call) if type(x) is ast.Lambda}
        lazy = (x for x in ast.walk(node.elt) if isinstance(x, ast.Lambda | ast.GeneratorExp) and x not in consumed)
        plain = all(_is_plain_target(part.target) and not part.is_async for part in node.generators)
        if not plain or next(lazy, None) or not _can_defer(node):
            return None
        emit, stopped = self._name(), self._name()
        body: ast.expr = Hooked(load(emit), [self.visit(node.elt)], [])
        for part in node.generators[::-1]:
            for condition in part.ifs[::-1]:
                body = hook("branch", self.test(condition), lambda_of([], body), ast.Constant(None))
            body = hook("each", self.header(part.iter), self._taking(part.target, body), *[load(stopped)] * stops)
        return lambda_of([emit, stopped], body)

    def _taking(self, target: ast.expr, body: ast.expr) -> ast.Lambda:
        """A function of one item, which it unpacks."""
        if isinstance(target, ast.Name):
            return lambda_of([target.id], hook("after", hook("name", load(target.id), ast.Constant(target.id)), body))
        assert isinstance(target, ast.Tuple | ast.List)
        whole, names = self._name(), [self._name() for _ in target.elts]
        for name, part in zip(names[::-1], target.elts[::-1]):
            body = Hooked(self._taking(part, body), [load(name)], [])
        items = ast.Starred(hook("unpacked", load(whole), ast.Constant(len(names))), ast.Load())
        return lambda_of([whole], Hooked(lambda_of(names, body), [items], []))
