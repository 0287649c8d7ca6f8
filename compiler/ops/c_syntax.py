"""C as a tree of expressions and statements. `backends/c/writing/printer.py` alone turns it into text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from gradfuse.compiler.ir import Array, DType, Tag


class CType(NamedTuple):
    name: str
    const: bool = False
    pointer: bool = False
    restrict: bool = False
    length: int | None = None  # of an array


def type_name(dtype: DType) -> str:
    """As the support code calls it: `f64`, or `b8` for a bool."""
    return f"{dtype.kind}{8 * dtype.itemsize}"


def is_native(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biuO" or dtype.char in "fd")


def can_hold(dtype: DType) -> bool:
    """C moves complex numbers, and computes with their parts."""
    return is_native(dtype) or (dtype.isnative and dtype.char in "FD")


class Tree:
    __slots__ = ()
    __match_args__: tuple[str, ...] = ()


class Expr(Tree):
    __slots__ = ()


class Statement(Tree):
    __slots__ = ()


Block: TypeAlias = tuple[Statement, ...]
T = TypeVar("T", bound=Tree)


@dataclass(frozen=True, slots=True)
class Variable(Expr):
    name: str
    type: CType


@dataclass(frozen=True, slots=True)
class Literal(Expr):
    """A number without its sign, or a name that the support code defines."""

    text: str


@dataclass(frozen=True, slots=True)
class Unary(Expr):
    symbol: str
    operand: Expr


@dataclass(frozen=True, slots=True)
class Binary(Expr):
    left: Expr
    symbol: str
    right: Expr


@dataclass(frozen=True, slots=True)
class Choice(Expr):
    test: Expr
    then: Expr
    otherwise: Expr


@dataclass(frozen=True, slots=True)
class Cast(Expr):
    type: CType
    operand: Expr


@dataclass(frozen=True, slots=True)
class Call(Expr):
    """`long` marks a function such as exp, each inlined copy of which adds to the build's time."""

    function: str
    arguments: tuple[Expr, ...]
    long: bool = False


@dataclass(frozen=True, slots=True)
class Item(Expr):
    array: Expr
    index: Expr


@dataclass(frozen=True, slots=True)
class Member(Expr):
    record: Expr
    name: str


@dataclass(frozen=True, slots=True)
class Braces(Expr):
    """A compound literal or, with no type, a part of one. `member` names the one that its only item sets."""

    items: tuple[Expr, ...]
    type: str = ""
    member: str = ""


@dataclass(frozen=True, slots=True)
class Declare(Statement):
    variable: Expr  # a `Variable`, by the time that it is printed
    value: Expr | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class Assign(Statement):
    """With `symbol`, an update such as `+=`."""

    target: Expr
    value: Expr
    symbol: str = ""


@dataclass(frozen=True, slots=True)
class Do(Statement):
    call: Expr


@dataclass(frozen=True, slots=True)
class Return(Statement):
    value: Expr


@dataclass(frozen=True, slots=True)
class If(Statement):
    test: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Switch(Statement):
    number: Expr
    cases: tuple[Block, ...]


@dataclass(frozen=True, slots=True)
class While(Statement):
    test: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class For(Statement):
    start: Statement
    test: Expr
    advance: Statement
    body: Block
    unrolled: bool = False


@dataclass(frozen=True, slots=True)
class ForVectors(Statement):
    """A loop over vectors of the type `lanes`, the last of which has `rest` lanes. The body can read `LANES`."""

    lanes: str
    variable: Variable
    start: Expr
    stop: Expr
    rest: Expr
    body: Block
    unrolled: bool = False


@dataclass(frozen=True, slots=True)
class EachLane(Statement):
    """Inside `ForVectors`, a statement for each `LANE` in turn."""

    lanes: str
    body: Statement


class Remark(Statement):
    """What changes nothing in the program."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Heading(Remark):
    """The user's line that the code below comes from."""

    tag: Tag


@dataclass(frozen=True, slots=True)
class Comment(Remark):
    text: str


@dataclass(frozen=True, slots=True)
class Gap(Remark):
    pass


@dataclass(frozen=True, slots=True)
class Function(Tree):
    result: CType
    name: str
    parameters: tuple[Variable, ...]
    body: Block


INDEX = CType("i64")
LANE, LANES = Variable("lane", CType("int")), Variable("lanes", CType("int", const=True))
OPPOSITE = {"==": "!=", "<": ">=", "<=": ">"}  # for whole numbers
ZERO, ONE, NULL = Literal("0"), Literal("1"), Literal("NULL")


def walk(trees: Iterable[Tree]) -> Iterator[Tree]:
    """These trees, and all that is in them."""
    stack: list[object] = [tuple(trees)]
    while stack:
        item = stack.pop()
        if isinstance(item, Tree):
            yield item
            stack += [getattr(item, name) for name in reversed(item.__match_args__)]
        elif type(item) is tuple:
            stack += reversed(item)


def replaced(tree: T, rule: Callable[[Tree], Tree | None]) -> T:
    """A tree with each part that `rule` has another for replaced by that."""

    def visit(item: object) -> object:
        if not isinstance(item, Tree):
            return tuple(map(visit, item)) if type(item) is tuple else item
        return rule(item) or type(item)(*[visit(getattr(item, name)) for name in item.__match_args__])

    return cast(T, visit(tree))


def call(function: str, *arguments: Expr | int) -> Call:
    return Call(function, tuple(x if isinstance(x, Expr) else integer(x) for x in arguments))


def integer(value: int) -> Expr:
    return Unary("-", Literal(str(-value))) if value < 0 else Literal(str(int(value)))


def number(value: Array) -> Expr:
    """A NumPy scalar."""
    dtype = value.dtype
    if dtype.kind != "f":
        whole = int(value)
        return integer(whole) if abs(whole) < 2**31 else Cast(CType(type_name(dtype)), Literal(f"{whole % 2**64}u"))
    if math.isnan(value):
        return Literal("NAN")
    if np.signbit(value):
        return Unary("-", number(-value))
    if math.isinf(value):
        return Literal("INFINITY")
    plain = not value or 1e-4 < value < 1e9
    text = np.format_float_positional(value, trim="0") if plain else np.format_float_scientific(value)
    return Literal(text + "f" * (dtype.itemsize == 4))


def plus(a: Expr, b: Expr) -> Expr:
    """`a + b`, as a person would write it."""
    match b:
        case Literal("0"):
            return a
        case _ if a == ZERO:
            return b
        case Unary("-", positive):
            return Binary(a, "-", positive)
        case Binary(Unary("-", positive), "*", rest):
            return Binary(a, "-", Binary(positive, "*", rest))
        case _ if isinstance(a, Unary) and a.symbol == "-":
            return Binary(b, "-", a.operand)
    return Binary(a, "+", b)


def times(a: Expr, b: Expr) -> Expr:
    return b if a == ONE else Unary("-", b) if a == Unary("-", ONE) else Binary(a, "*", b)


def nonzero(value: Expr) -> Expr:
    return Binary(value, "!=", ZERO)


def counting(variable: Variable, start: Expr, stop: Expr, body: Iterable[Statement], step: Expr = ONE) -> For:
    return For(Declare(variable, start), Binary(variable, "<", stop), Assign(variable, step, "+"), tuple(body))
