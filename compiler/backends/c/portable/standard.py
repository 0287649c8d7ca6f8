"""A function's tree, rewritten so that it is both ISO C and C++, and gives no warnings."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from gradfuse.compiler.backends.c import support
from gradfuse.compiler.backends.c.runtime import CALL
from gradfuse.compiler.backends.c.writing.functions import ARENA
from gradfuse.compiler.ops import c_syntax as c

# Beyond those that no generated variable has: the words of C++, and the lower-case macros of common headers.
_RESERVED = frozenset(
    """and and_eq bitand bitor catch char8_t char16_t char32_t class co_await co_return co_yield compl concept
    const_cast consteval constinit decltype delete dynamic_cast explicit export friend mutable namespace new noexcept
    not not_eq operator or or_eq private protected public reinterpret_cast requires static_cast template this
    throw try typeid typename using virtual wchar_t xor xor_eq I complex imaginary stdin stdout stderr noreturn
    int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t""".split()
)
_TAKE_MEMORY = "allocate", "enlarge", "keep"
_FIELDS = {"Word[]": "given", "Sum[]": "sums", "Span[]": "carries", "Blocks": "blocks"}


def status(name: str) -> c.Expr:
    return c.Literal(f"MODEL__{name}")


def _call(tree: c.Tree) -> c.Tree | None:
    """The runtime's functions and macros as those that an exported file has."""
    match tree:
        case c.Do(c.Call("GIVE_UP", (c.Literal(reason),))):
            return c.Return(status(reason))
        case c.Declare(c.Variable(_, type) as variable, c.Call("IN_ARENA", (offset, _)), note):
            return c.Declare(variable, c.Cast(type, c.plus(ARENA, offset)), note)
        case c.Call("PILED", (size,)):
            return c.call("allocate", CALL, c.replaced(size, _call))
        case c.Braces(items, "Matrix"):
            return c.call("matrix", *(c.replaced(item, _call) for item in items))
        case c.Braces(items, "Word[]"):
            words = [x for x in items if isinstance(x, c.Braces)]
            return c.Braces(
                tuple(c.Braces((c.NULL, *x.items) if x.member else (*x.items, c.ZERO)) for x in words), "Word[]"
            )
        case c.Braces((c.Braces((c.Literal("0"),)),), "Span[]"):
            return c.NULL
        case c.Call(name, arguments):
            name = support.in_libm({"gf->free": "release"}.get(name, name).removeprefix("gf->"))
            if name.endswith("_f32") and not support.is_defined(name):  # a special function
                name = f"{name[:-2]}64"
            return c.Call(name, tuple(c.replaced(argument, _call) for argument in arguments))
    return None


def _each_block(body: c.Block, change: Callable[[c.Statement], Sequence[c.Statement]]) -> c.Block:
    """With each statement replaced, from the innermost out."""

    def inside(x: c.Statement) -> c.Statement:
        if isinstance(x, c.If):
            return c.If(x.test, _each_block(x.then, change), _each_block(x.otherwise, change))
        if isinstance(x, c.Switch):
            return replace(x, cases=tuple(_each_block(case, change) for case in x.cases))
        return replace(x, body=_each_block(x.body, change)) if isinstance(x, c.For | c.While) else x

    return tuple(new for statement in body for new in change(inside(statement)))


def _has_own_type(value: c.Expr) -> bool:
    """Whether an address is of an array's items, as opposed to untyped."""
    match value:
        case c.Cast(type, _) | c.Variable(_, type):
            return type.pointer and type.name != "void"
        case c.Binary() | c.Choice() | c.Literal():
            return True
    return False


def _expanded(statement: c.Statement, taken: set[str]) -> list[c.Statement]:
    """C++ has no compound literals, and converts no untyped pointer by itself."""
    before: list[c.Statement] = []

    def literal(tree: c.Tree) -> c.Tree | None:
        if not isinstance(tree, c.Braces) or not tree.type:
            return None
        kind = c.CType(tree.type.removesuffix("[]"), True, length=len(tree.items) if "[" in tree.type else None)
        name = next(x for k in itertools.count(1) if (x := f"{_FIELDS[tree.type]}_{k}") not in taken)
        taken.add(name)
        variable = c.Variable(name, kind)
        before.append(c.Declare(variable, c.Braces(tree.items)))
        return variable if kind.length else c.Unary("&", variable)

    match statement:
        case c.Declare(c.Variable(_, type), None) if not type.length:
            return [replace(statement, value=c.ZERO)]
        case c.Declare(c.Variable(_, type), c.Expr() as value) | c.Assign(c.Variable(_, type), value, ""):
            if type.pointer and not _has_own_type(value):
                statement = replace(statement, value=c.Cast(type._replace(restrict=False), value))
        case c.If(test, then, otherwise):
            test = c.replaced(test, literal)
            return [*before, c.If(test, then, otherwise)]
        case c.For() | c.While() | c.Switch():
            return [statement]
    statement = c.replaced(statement, literal)
    if any(isinstance(x, c.Call) and x.function in _TAKE_MEMORY for x in c.walk([statement])):
        return [*before, statement, c.If(c.Literal("call->is_full"), (c.Return(status("NO_ROOM")),))]
    return [*before, statement]


def _without_unused(function: c.Function) -> c.Function:
    trees = list(c.walk(function.body))
    mentions = Counter[c.Expr](x for x in trees if isinstance(x, c.Variable))
    reads = mentions - Counter(
        x.variable if isinstance(x, c.Declare) else x.target for x in trees if isinstance(x, c.Declare | c.Assign)
    )

    def marked(variable: c.Expr) -> list[c.Statement]:
        return [] if reads[variable] else [c.Do(c.Cast(c.CType("void"), variable))]

    def change(statement: c.Statement) -> list[c.Statement]:
        if not isinstance(statement, c.Declare):
            return [statement]
        is_idle = mentions[statement.variable] == 1 and isinstance(statement.value, c.Literal)
        return [] if is_idle else [statement, *marked(statement.variable)]

    unread = [line for parameter in function.parameters for line in marked(parameter)]
    return replace(function, body=(*unread, *_each_block(function.body, change)))


def _without_clashes(function: c.Function) -> c.Function:
    """A variable must not hide a function that is called beside it."""
    trees = list(c.walk([function]))
    taken = {x.name for x in trees if isinstance(x, c.Variable)}
    clashes = taken & _RESERVED.union(x.function for x in trees if isinstance(x, c.Call))
    free = {name: next(x for k in itertools.count(1) if (x := name + "_" * k) not in taken) for name in clashes}
    return c.replaced(
        function, lambda x: replace(x, name=free[x.name]) if isinstance(x, c.Variable) and x.name in free else None
    )


def standard(function: c.Function) -> c.Function:
    function = _without_clashes(c.replaced(function, _call))
    taken = {x.name for x in c.walk([function]) if isinstance(x, c.Variable)}
    return _without_unused(replace(function, body=_each_block(function.body, lambda x: _expanded(x, taken))))
