"""Control flow as calls: each arm and each loop's body becomes a function, which a hook runs as often as it needs.

`return`, `break` and `continue` become flags, and what follows one runs only while its flag is not set.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gradfuse.compiler.tracing.python.expressions import OWN, Expressions, hook, lambda_of, load, located, scoped
from gradfuse.compiler.tracing.python.matching import Matches

N = TypeVar("N", bound=ast.AST)

_SEES_ITS_FRAME = frozenset({"locals", "eval", "exec", "_getframe", "currentframe"})
_RETURNED, _RESULT = f"{OWN}returned", f"{OWN}result"


class _Flags(NamedTuple):
    """A loop's: one that ends the step, and one that ends the loop."""

    skipped: str
    stopped: str


def _jumps(statements: Iterable[ast.AST], kinds: tuple[type, ...] = (ast.Break, ast.Continue)) -> bool:
    """Whether they hold a `return`, or one of `kinds` that is not their own loop's."""
    for node in statements:
        if isinstance(node, (ast.Return, *kinds)):
            return True
        if isinstance(node, ast.For | ast.While):
            if _jumps(node.body, ()) or _jumps(node.orelse, kinds):
                return True
        elif not isinstance(node, ast.expr | ast.FunctionDef | ast.ClassDef) and _jumps(
            ast.iter_child_nodes(node), kinds
        ):
            return True
    return False


def _breaks(statements: Iterable[ast.AST]) -> bool:
    inner = (x.orelse if isinstance(x, ast.For | ast.While) else ast.iter_child_nodes(x) for x in statements)
    return any(isinstance(node, ast.Break) for node in statements) or any(_breaks(list(nodes)) for nodes in inner)


def _exits(statements: Sequence[ast.stmt]) -> bool:
    """Whether what follows them is never reached."""
    for node in statements:
        match node:
            case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
                return True
            case ast.If(_, body, orelse) if _exits(body) and _exits(orelse):
                return True
            case ast.While(ast.Constant(value), body) if value and not _breaks(body):
                return True
            case ast.With(_, body) if _exits(body) and not any(isinstance(x, ast.Raise) for x in ast.walk(node)):
                return not _suppresses(node)
    return False


def _suppresses(node: ast.With) -> bool:
    return any("suppress" in ast.unparse(item.context_expr) for item in node.items)


def _assigned(statements: Iterable[ast.AST]) -> Iterator[str]:
    for node in scoped(statements):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).split(".")[0]
        elif isinstance(node, ast.Nonlocal):
            yield from node.names
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            yield name


def _set(names: Iterable[str], value: ast.expr | bool | None) -> list[ast.stmt]:
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
    return [ast.Assign(targets, value if isinstance(value, ast.expr) else ast.Constant(value))] if targets else []  # type: ignore[call-overload]


def _at(nodes: list[N], like: ast.AST) -> list[N]:
    for node in nodes:
        ast.fix_missing_locations(node if hasattr(node, "lineno") else located(node, like))
    return nodes


def can_lower(definition: ast.FunctionDef | ast.Lambda) -> bool:
    """Not a generator, nor a function that looks at its own frame or jumps out of a `finally`."""
    for node in scoped([definition.body] if isinstance(definition, ast.Lambda) else definition.body, lambdas=True):
        name = getattr(node.func, "id", getattr(node.func, "attr", "")) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.TryStar) or name in _SEES_ITS_FRAME:
            return False
        if (isinstance(node, ast.Call) and name == "vars" and not node.args) or _jumps(getattr(node, "finalbody", ())):
            return False
    return True


class _Function:
    def __init__(self, definition: ast.FunctionDef) -> None:
        self._definition, self._numbers = definition, itertools.count()
        self._expressions = Expressions()
        declared = [node for node in scoped(definition.body) if isinstance(node, ast.Global | ast.Nonlocal)]
        self._globals, self._nonlocals = (
            sorted({name for node in declared if isinstance(node, kind) for name in node.names})
            for kind in (ast.Global, ast.Nonlocal)
        )
        self._shared: set[str] = set()
        self._loops: list[_Flags] = []
        nested = (node for node in scoped(definition.body) if isinstance(node, ast.If | ast.For | ast.While))
        self._returns_early = any(_jumps([node], ()) for node in nested)

    def lowered(self) -> list[ast.stmt]:
        definition, body = self._definition, list(self._definition.body)
        if self._returns_early:
            body += _at([] if _exits(body) else [ast.Return(None)], body[-1])
            body = [*_set([_RETURNED], False), *_set([_RESULT], hook("unset")), *self._block(body)]
            body.append(ast.Return(hook("returned", hook("peek", load(_RESULT)))))
        else:
            body = self._block(body)
        if local := sorted(self._shared.difference(self._nonlocals)):  # `nonlocal` needs each to be assigned here
            body.insert(0, ast.If(ast.Constant(False), _set(local, None), []))
        head: list[ast.stmt] = [ast.Nonlocal(self._nonlocals)] if self._nonlocals else []
        if self._nonlocals:
            head.append(
                ast.Expr(hook("sharing", lambda_of([], ast.Tuple(list(map(load, self._nonlocals)), ast.Load()))))
            )
        return _at([*self._declared_globals(), *head, *body], definition.body[0])

    def _declared_globals(self) -> list[ast.stmt]:
        return [ast.Global(self._globals), ast.Expr(hook("sharing_globals"))] if self._globals else []

    def _function(self, body: list[ast.stmt], out: list[ast.stmt], *parameters: str) -> ast.expr:
        """Define a function that shares the variables of the one that it is in."""
        if not body:
            return ast.Constant(None)
        names = sorted(set(_assigned(body)).difference(self._globals, parameters))
        names = [name for name in names if not name.startswith(f"{OWN}part")]
        self._shared.update(names)
        head = [*self._declared_globals(), *([ast.Nonlocal(names)] if names else [])]
        name, arguments = f"{OWN}part{next(self._numbers)}", lambda_of(parameters, ast.Constant(None)).args
        out.append(ast.FunctionDef(name=name, args=arguments, body=[*head, *body], decorator_list=[]))  # type: ignore[call-overload]
        return load(name)

    def _branch(self, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        arms = self._function(then, out), self._function(otherwise, out)
        return [*out, ast.Expr(hook("branch", test, *arms))]

    @property
    def _skipped(self) -> str:
        return self._loops[-1].skipped if self._loops else _RETURNED

    def _leaves(self, statements: Sequence[ast.stmt]) -> bool:
        return (self._returns_early or bool(self._loops)) and _jumps(statements)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        for position, node in enumerate(statements):
            jumps = isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.Expr) and self._leaves([node])
            rest = statements[position + 1 :] if jumps else []
            if isinstance(node, ast.If) and rest and _exits(node.body) != _exits(node.orelse):
                (node.orelse if _exits(node.body) else node.body).extend(rest)  # then that needs no flag
                rest = []
            exits = jumps and _exits([node])
            out += _at(self._statement(node), node)
            if rest and not exits:
                out += _at(self._branch(load(self._skipped), [], self._block(rest)), node)
            if jumps:
                break
        return out

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        lowered, test = self._expressions.visit, self._expressions.test
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return [ast.Pass()]
            case ast.AnnAssign(target, _, ast.expr() as value):  # a shared variable cannot be annotated
                return [ast.Assign([lowered(target)], lowered(value))]  # type: ignore[call-overload]
            case ast.Assign([ast.Name() | ast.Attribute() as target], value):
                node.targets, node.value = [lowered(target)], self._expressions.undecided(value)
                return [node]
            case ast.Return(value) if self._returns_early:
                flags = [_RETURNED, *(flag for loop in self._loops for flag in loop)]
                return [*_set([_RESULT], value and self._expressions.undecided(value)), *_set(flags, True)]
            case ast.Return(ast.expr() as value):
                return [ast.Return(hook("returned", self._expressions.undecided(value)))]
            case ast.Break() | ast.Continue():
                return _set(self._loops[-1][: 1 + isinstance(node, ast.Break)], True)
            case ast.If(condition, body, orelse):
                return self._branch(test(condition), self._block(body), self._block(orelse))
            case ast.Assert(condition, message):
                error = hook("raising", hook("assertion", *([lowered(message)] if message else [])))
                return self._branch(test(condition), [], [ast.Raise(error, None)]) if __debug__ else [ast.Pass()]
            case ast.Raise(error, cause) if error is not None:
                return [ast.Raise(hook("raising", lowered(error)), cause)]
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.FunctionDef() | ast.ClassDef():
                return [lower_definitions(node)]
        return [self._compound(node)]

    def _compound(self, node: ast.stmt) -> ast.stmt:
        """Any other statement, with the blocks in it lowered."""
        guarded = isinstance(node, ast.Try) and node.orelse and self._leaves(node.body)
        for holder in node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()):
            for name, value in ast.iter_fields(holder):
                if name in ("body", "orelse", "finalbody"):
                    setattr(holder, name, self._block(value))
                elif isinstance(value, ast.expr | ast.withitem):
                    setattr(holder, name, self._expressions.visit(value))
                elif name in ("targets", "items"):
                    setattr(holder, name, list(map(self._expressions.visit, value)))
        if guarded and isinstance(node, ast.Try):
            node.orelse = _at(self._branch(load(self._skipped), [], node.orelse), node)
        if isinstance(node, ast.With) and _suppresses(node):
            node.items.append(ast.withitem(hook("trying")))
        return node

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        number = next(self._numbers)
        flags = _Flags(f"{OWN}skipped{number}", f"{OWN}stopped{number}")
        stops, returns = _jumps(node.body, (ast.Break,)), _jumps(node.body, ())
        # A step that runs has not been left, whatever its loop carries.
        own = flags[: _jumps(node.body) + stops]
        known = list(own)
        known += [_RETURNED, *(flag for loop in self._loops for flag in loop)] if returns else []
        self._loops.append(flags)
        body = [*_set(known, False), *self._block(node.body)]
        self._loops.pop()
        out = _set(own, False)
        stopped = [lambda_of([], load(flags.stopped))] if stops else []
        if isinstance(node, ast.For):
            item = load(f"{OWN}item")
            body = _at([ast.Assign([self._expressions.visit(node.target)], item)], node.target) + body  # type: ignore[call-overload]
            call = hook("each", self._expressions.header(node.iter), self._function(body, out, item.id), *stopped)
        else:
            condition = self._function([ast.Return(self._expressions.test(node.test))], out)
            call = hook("repeat", condition, self._function(body, out), *stopped)
        otherwise = self._block(node.orelse)
        return [
            *out,
            ast.Expr(call),
            *(self._branch(load(flags.stopped), [], otherwise) if stops and otherwise else otherwise),
        ]


def lower_definitions(node: N) -> N:
    """A function, or the methods of a class, with their control flow as calls."""
    if isinstance(node, ast.ClassDef):
        node.body = [lower_definitions(member) for member in node.body]
    elif isinstance(node, ast.FunctionDef) and can_lower(node):
        if any(isinstance(part, ast.Match) for part in scoped(node.body)):
            Matches().visit(node)
        node.body = _Function(node).lowered()
    elif isinstance(node, ast.Lambda) and can_lower(node):
        node.body = Expressions().visit(node.body)
        ast.fix_missing_locations(node)
    return node
