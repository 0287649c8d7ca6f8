"""What an op's C form is written with. An op that has none runs as a NumPy call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import DType, Node
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import c_syntax as c

_LONG = 20  # the cost from which a function of the support code is long


class Operands(NamedTuple):
    """Their scalar type, such as `f64`, and whether they are vectors of that."""

    scalar: str
    vector: bool

    @property
    def type(self) -> str:
        return "v" * self.vector + self.scalar


class Form(NamedTuple):
    """`build(operands, *values)` is an elementwise op on the dtypes of these `kinds`. `cost` is in additions.

    `vectors` are the kinds for which it also works on vectors. With `mixes`, a float scalar may stand beside one.
    """

    kinds: str
    build: Callable[..., c.Expr]
    cost: int = 1
    vectors: str = "f"
    mixes: bool = False

    def only(self, kind: str) -> Form:
        return self._replace(kinds=kind, vectors=kind * (kind in self.vectors), mixes=self.mixes and kind == "f")


class Routine(NamedTuple):
    """A function of the support code, and the parameters that it takes as flags: "name", or "name=value".

    With a `cost(n, columns)`, in additions for each line or matrix, those are independent, and threads share them.
    """

    name: str
    flags: tuple[str, ...] = ()
    copies: int = 0  # of its inputs, in double precision, that it makes
    cost: Callable[[int, int], float] | None = None
    home: Literal["module", "runtime", "call"] = "module"  # with "call", it is in the runtime, and may end the call
    lapack: bool = False  # it needs SciPy's
    small: int = 0  # if not 0, it is only for matrices of a fixed size, up to this
    types: str = "fd"  # of its inputs, which are alike
    indexed: bool = False  # but for the last, which holds positions
    only: Callable[[Node], bool] | None = None  # in place of the usual test: square matrices, and no other parameters
    sizes: Callable[[Node], tuple[Dim, ...]] | None = None  # that it takes after its flags
    # If it has its own three. They are None for a node that does not fit.
    extents: Callable[[Node], tuple[Dim, ...] | None] | None = None


def along_lines(name: str, cost: float, *flags: str) -> tuple[Routine]:
    """A routine whose time goes as the length of a line."""
    return (Routine(name, flags, cost=lambda n, _: cost * n),)


def on_small(name: str, *flags: str, largest: int = tuning.C_SMALL_MATRIX, cost: float = 1) -> tuple[Routine]:
    """A routine of `stacks.h`."""
    return (Routine(f"small_{name}", flags, cost=lambda n, k: cost * n * (n + k) * (1 + n / 8), small=largest),)


def by_lapack(
    name: str,
    *flags: str,
    only: Callable[[Node], bool] = lambda _: True,
    sizes: Callable[[Node], tuple[Dim, ...]] | None = None,
) -> Routine:
    """A routine of `lapack.h`."""
    return Routine(name, flags, 6, lambda n, _: 2000 + 4 * n**3, "runtime", True, types="dD", only=only, sizes=sizes)


class Ufunc(NamedTuple):
    """One loop of a ufunc of NumPy or SciPy. `types` is as in `ufunc.types`."""

    module: str
    name: str
    types: str

    @staticmethod
    def types_of(inputs: Sequence[DType], results: Sequence[DType]) -> str:
        return "->".join("".join(dtype.char for dtype in side) for side in (inputs, results))

    @property
    def variable(self) -> str:
        """Its name in C, whose capitals keep it apart from the user's."""
        return "_".join((self.module[:5].upper(), self.name, self.types.replace("->", "_").replace("?", "_")))


@functools.cache
def operator(symbol: str, kinds: str = "fiu", cost: int = 1) -> Form:
    return Form(kinds, lambda _, a, b: c.Binary(a, symbol, b), cost, "fb" if symbol in "&|^" else "f", mixes=True)


@functools.cache
def helper(name: str, cost: int) -> Form:
    """A function of the support code, which has one for each float type and for its vectors."""
    return Form("f", lambda operands, *values: c.Call(f"{name}_{operands.type}", values, cost >= _LONG), cost)


@functools.cache
def libm(name: str, cost: int = 80) -> Form:
    """A function of the C library, which vectors call lane by lane."""

    def build(operands: Operands, *values: c.Expr) -> c.Expr:
        function = name + "f" * (operands.scalar == "f32")
        if not operands.vector:
            return c.Call(function, values)
        return c.call(f"MAP{len(values)}", c.Literal(operands.scalar), c.Literal(function), *values)

    return Form("f", build, cost)


def on_integers(name: str) -> Form:
    return Form("i", lambda _, a, b: c.call(name, a, b), 20)


def extreme(symbol: str) -> Form:
    return Form("iu", lambda _, a, b: c.Choice(c.Binary(a, symbol, b), a, b))


def against_infinity(symbol: str) -> Form:
    return Form("f", lambda t, x: c.Binary(c.call(f"abs_{t.type}", x), symbol, c.Literal("INFINITY")))


SAME = Form("fiu", lambda _, x: x, 0)
NOT = Form("b", lambda operands, x: c.Unary("~" if operands.vector else "!", x), vectors="b")


@functools.cache
def cast(source: DType, result: DType) -> Form | None:
    kind, name = source.kind, c.type_name(result)
    if result.kind == "b":
        return Form(kind, lambda _, x: c.nonzero(x)).only(kind)
    if kind == "f" and result.kind in "iu":  # C leaves a value that is out of range undefined
        exact = result.kind == "i" and result.itemsize >= 4
        return Form(kind, lambda _, x: c.call(f"truncated_{name}", x), vectors="") if exact else None

    def build(operands: Operands, x: c.Expr) -> c.Expr:
        if operands.vector:
            return c.call(f"keep_{operands.type}", x, c.call(f"splat_{operands.scalar}", 1))
        return c.Cast(c.CType(name), x)

    return Form(kind, build, vectors="b" * (kind == "b" and result.kind == "f"))
