"""Elementwise primitives. Operands broadcast, and already have the dtypes of the loop that runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradfuse.compiler.ir import Array, Axes, Node, Op, Type, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.rows import lined_up
from gradfuse.compiler.ops.syntax import Writer

Rule: TypeAlias = "Callable[..., Array] | None"  # (g, out, *inputs) -> cotangent; None where the slope is 0

_CHEAP = frozenset("absolute absorbing_divide absorbing_multiply cast maximum minimum share sign square where".split())


def broadcast_labels(shape: sizes.Shape, result: sizes.Shape) -> tuple[int | None, ...]:
    """For each axis of an operand, the result's axis, or None where the operand is stretched."""
    offset = len(result) - len(shape)
    return tuple(None if size == 1 else offset + axis for axis, size in enumerate(shape))


class Elementwise(Op):
    """`function` on each element, with one derivative rule for each input. No rules means no known derivative.

    `formula(sympy, *inputs)` says what it means, for `gf.to_sympy` and the proof of its rules.
    """

    def __init__(
        self,
        function: Any,
        *rules: Rule,
        name: str = "",
        symbol: str = "",
        dtype: Callable[..., Any] | None = None,
        discards: bool = False,
        formula: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name or function.__name__)
        self.function, self.rules, self.symbol, self.discards = function, rules, symbol, discards
        self.formula = formula
        self.is_ufunc = isinstance(function, np.ufunc)
        self._dtype = functools.cache(dtype or self._loop_dtype)
        self.slowness = 1.0 if (symbol and symbol != "**") or self.name in _CHEAP else 6.0
        if self.is_ufunc:
            BY_UFUNC.setdefault(function, self)

    def _loop_dtype(self, *dtypes: np.dtype[Any]) -> Any:
        return self.function.resolve_dtypes((*dtypes, None))[-1] if self.is_ufunc else np.result_type(*dtypes)

    def infer(self, *inputs: Any, **params: Any) -> Type:
        return Type(sizes.broadcast(*[x.shape for x in inputs]), self._dtype(*[x.dtype for x in inputs]))

    def evaluate(self, *inputs: Any, **params: Any) -> Any:
        return self.function(*inputs, **params)

    def vjp(self, i: int, *args: Array, **params: Any) -> Array | None:
        if not self.rules:
            return super().vjp(i, *args, **params)
        rule = self.rules[i]
        return None if rule is None else rule(*args, **params)

    def differentiable(self, node: Node, i: int) -> bool:
        return node.type.inexact and (not self.rules or self.rules[i] is not None)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        if self.symbol and len(inputs) == 2:
            return syntax.binary(inputs[0], self.symbol, inputs[1])
        if self.symbol:
            return syntax.unary(self.symbol, inputs[0])
        keywords = {key: writer.literal(value) for key, value in node.params.items()}
        return syntax.call(writer.function(self.function), *inputs, **keywords)

    def scratch(self, node: Node) -> int:
        if self.is_ufunc or self.name in ("cast", "where"):
            return 0
        return 3 * node.type.elements if self.name in _CHEAP else 8 * node.type.nbytes  # masks, or a formula's terms

    def axes(self, node: Node) -> Axes:
        return Axes(tuple(broadcast_labels(x.shape, node.shape) for x in node.inputs), tuple(range(node.ndim)))

    def batch(self, node: Node, size: Any, *inputs: Array) -> Array:
        return self(*(lined_up(x, one, node.ndim) for x, one in zip(inputs, node.inputs)), **node.params)


class Cast(Elementwise):
    def infer(self, x: Type, *, dtype: np.dtype[Any]) -> Type:
        return Type(x.shape, dtype)

    def evaluate(self, x: Any, *, dtype: np.dtype[Any]) -> Any:
        return np.asarray(x).astype(dtype)[()]

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        (x,) = inputs
        if node.ndim:
            return syntax.method(x, "astype", syntax.dtype_name(node.dtype))
        if node.dtype.kind in "iu":  # a constructor would refuse what a cast wraps round
            return syntax.method(syntax.call("np.asarray", x), "astype", syntax.dtype_name(node.dtype)) + "[()]"
        return syntax.call(f"np.{node.dtype.name}", x)


BY_UFUNC: dict[Any, Elementwise] = {}


def for_ufunc(ufunc: np.ufunc) -> Elementwise:
    """A ufunc's primitive. One that has no rule still runs wherever no gradient flows through it."""
    return BY_UFUNC.get(ufunc) or Elementwise(ufunc)


def absorbing_multiply(a: Array, b: Array, both: bool = False) -> Array:
    """a * b, but exactly 0 where a is 0, even if b is inf or NaN. With `both`, also where b is 0."""
    product = np.asarray(a * b)
    if np.isnan(np.vdot(product, product)):
        np.copyto(product, 0, where=(a == 0) | (b == 0) if both else a == 0)
    return product[()]


def absorbing_divide(a: Array, b: Array) -> Array:
    """a / b, but exactly 0 where a is 0, even if b is 0 or NaN."""
    quotient = np.asarray(np.divide(a, b))
    if np.isnan(np.vdot(quotient, quotient)):
        np.copyto(quotient, 0, where=a == 0)
    return quotient[()]


def share(a: Array, b: Array) -> Array:
    """The slope of maximum(a, b) in a: 1 where a is larger, and a half at a tie."""
    slope = np.asarray(a > b, np.result_type(a, b))
    if np.count_nonzero(tied := a == b):
        np.copyto(slope, 0.5, where=tied)
    return slope[()]


def real_part(z: Array) -> Array:
    return np.real(z).copy()


def imaginary_part(z: Array) -> Array:
    return np.imag(z).copy()


def complex_from(real: Array, imaginary: Array) -> Array:
    """real + 1j * imaginary, without the product that would spread an inf or NaN."""
    z = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, imaginary, 1j))
    z.real, z.imag = real, imaginary
    return z[()]


def absorb(a: Array, b: Array, both: bool = False) -> Array:
    """`absorbing_multiply` on traced arrays of any dtypes."""
    dtype = np.result_type(a.dtype, b.dtype)
    return ABSORBING_MULTIPLY(a.astype(dtype), b.astype(dtype), **({"both": True} if both else {}))


def nonzero_or_one(x: Array) -> Array:
    """A divisor for rules whose slope is 0 at 0."""
    return np.where(x == 0, 1, x)


def _conjugate(x: Array) -> Array:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def _larger(g: Array, a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":  # ordered by real part, then by imaginary part
        return absorb(np.where(a == b, 0.5, a > b).astype(g.dtype), g)
    return absorb(SHARE(a, b), g)


def _unless_nan(g: Array, mine: Array, other: Array, share: Array) -> Array:
    return np.where(np.isnan(other) & ~np.isnan(mine), g, share)


def _absolute(g: Array, out: Array, x: Array) -> Array:
    return g * (np.conjugate(x) / nonzero_or_one(out) if x.dtype.kind == "c" else np.sign(x))


def _sign(g: Array, out: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return None
    return 1j * np.imag(g * out) * np.conjugate(out) / nonzero_or_one(np.abs(x))


def _over_hypot_squared(x: Array, other: Array) -> Array:
    length = nonzero_or_one(np.hypot(x, other))
    return x / length / length


def _arcsinh(g: Array, out: Array, x: Array) -> Array:
    return g / (np.cosh(out) if x.dtype.kind == "c" else np.hypot(x, 1))


def _weight(exp: Callable[[Array], Array], x: Array, other: Array, out: Array) -> Array:
    """The slope of logaddexp in x, also where both arguments are infinite."""
    return np.where(np.isinf(out), SHARE(x, other), exp(x - out))


def _real_dtype(dtype: np.dtype[Any]) -> Any:
    return np.finfo(dtype).dtype


def _pass(g: Array, *_: Array, **params: Any) -> Array:
    return g


_LN2, _LN10 = math.log(2), math.log(10)

CAST = Cast(np.astype, _pass, name="cast")
ADD = Elementwise(np.add, _pass, _pass, symbol="+")
SUBTRACT = Elementwise(np.subtract, _pass, lambda g, out, a, b: -g, symbol="-")
MULTIPLY = Elementwise(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a, symbol="*")
# Never a / b**2, which overflows long before the quotient does.
DIVIDE = Elementwise(np.divide, lambda g, out, a, b: g / b, lambda g, out, a, b: -(g / b * out), symbol="/")
NEGATIVE = Elementwise(np.negative, lambda g, out, x: -g, symbol="-")
SQUARE = Elementwise(np.square, lambda g, out, x: 2 * g * x)
SQRT = Elementwise(np.sqrt, lambda g, out, x: 0.5 * g / out)
POWER = Elementwise(
    np.power,
    lambda g, out, x, p: g * p * x ** np.where(p == 0, 1, p - 1),
    lambda g, out, x, p: g * (out * np.log(nonzero_or_one(x))),
    symbol="**",
)
EXP = Elementwise(np.exp, lambda g, out, x: g * out)
LOG = Elementwise(np.log, lambda g, out, x: g / x)
MAXIMUM = Elementwise(
    np.maximum, lambda g, out, a, b: _larger(g, a, b), lambda g, out, a, b: _larger(g, b, a), discards=True
)
MINIMUM = Elementwise(
    np.minimum, lambda g, out, a, b: _larger(g, b, a), lambda g, out, a, b: _larger(g, a, b), discards=True
)
WHERE = Elementwise(
    np.where,
    None,
    lambda g, out, c, a, b: absorb(c, g),
    lambda g, out, c, a, b: absorb(~c, g),
    dtype=lambda c, a, b: a,
    discards=True,
)
SHARE = Elementwise(share, None, None)
ABSORBING_MULTIPLY = Elementwise(
    absorbing_multiply,
    lambda g, out, a, b, both=False: absorb(g, b, both),
    lambda g, out, a, b, both=False: absorb(a, g, True),
    discards=True,
)
ABSORBING_DIVIDE: Elementwise = Elementwise(
    absorbing_divide,
    lambda g, out, a, b: ABSORBING_DIVIDE(g, b),
    lambda g, out, a, b: -absorb(out, ABSORBING_DIVIDE(g, b), True),
    discards=True,
)
# The square root of a sum of squares: a norm, whose slope is 0 at 0.
NORM_ROOT = Elementwise(
    np.sqrt, lambda g, out, x: absorb(out != 0, 0.5 * g / nonzero_or_one(out)), name="norm_root", discards=True
)
REAL = Elementwise(real_part, _pass, dtype=_real_dtype, discards=True)
IMAG = Elementwise(
    imaginary_part, lambda g, out, z: COMPLEX(np.zeros((), g.dtype), -g), dtype=_real_dtype, discards=True
)
COMPLEX: Elementwise = Elementwise(
    complex_from, lambda g, *_: np.real(g), lambda g, *_: -np.imag(g), dtype=lambda a, b: np.result_type(a, b, 1j)
)

Elementwise(np.positive, _pass)
Elementwise(np.conjugate, lambda g, out, x: _conjugate(g))
Elementwise(np.reciprocal, lambda g, out, x: -(g * out * out))
Elementwise(np.cbrt, lambda g, out, x: g / (3 * out * out))
Elementwise(np.exp2, lambda g, out, x: _LN2 * g * out)
Elementwise(np.expm1, lambda g, out, x: g * np.exp(x))
Elementwise(np.log2, lambda g, out, x: g / _LN2 / x)
Elementwise(np.log10, lambda g, out, x: g / _LN10 / x)
Elementwise(np.log1p, lambda g, out, x: g / (1 + x))
Elementwise(np.sin, lambda g, out, x: g * np.cos(x), formula=lambda sp, x: sp.sin(x))
Elementwise(np.cos, lambda g, out, x: -g * np.sin(x))
Elementwise(np.tan, lambda g, out, x: g * (1 + out * out))
Elementwise(np.sinh, lambda g, out, x: g * np.cosh(x))
Elementwise(np.cosh, lambda g, out, x: g * np.sinh(x))
Elementwise(np.tanh, lambda g, out, x: g * (1 - out * out))
Elementwise(np.arcsin, lambda g, out, x: g / np.sqrt((1 - x) * (1 + x)))
Elementwise(np.arccos, lambda g, out, x: -g / np.sqrt((1 - x) * (1 + x)))
Elementwise(np.arctan, lambda g, out, x: g * (1 / (1 + x * x)))  # a product, so that a slope of 0 can absorb an inf
Elementwise(np.arcsinh, _arcsinh)
Elementwise(np.arccosh, lambda g, out, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)))
Elementwise(np.arctanh, lambda g, out, x: g / ((1 - x) * (1 + x)))
Elementwise(
    np.arctan2,
    lambda g, out, y, x: g * _over_hypot_squared(x, y),
    lambda g, out, y, x: -g * _over_hypot_squared(y, x),
)
Elementwise(
    np.hypot, lambda g, out, a, b: g * (a / nonzero_or_one(out)), lambda g, out, a, b: g * (b / nonzero_or_one(out))
)
_function: Any
for _function, _exp in (np.logaddexp, np.exp), (np.logaddexp2, np.exp2):
    Elementwise(
        _function,
        lambda g, out, a, b, exp=_exp: g * _weight(exp, a, b, out),
        lambda g, out, a, b, exp=_exp: g * _weight(exp, b, a, out),
        discards=True,  # an argument of -inf drops out
    )
Elementwise(
    np.fmax,
    lambda g, out, a, b: _unless_nan(g, a, b, _larger(g, a, b)),
    lambda g, out, a, b: _unless_nan(g, b, a, _larger(g, b, a)),
    discards=True,
)
Elementwise(
    np.fmin,
    lambda g, out, a, b: _unless_nan(g, a, b, _larger(g, b, a)),
    lambda g, out, a, b: _unless_nan(g, b, a, _larger(g, a, b)),
    discards=True,
)
Elementwise(np.absolute, _absolute)
Elementwise(np.fabs, _absolute)
Elementwise(np.sign, _sign)
Elementwise(np.copysign, lambda g, out, a, b: g * (np.sign(a) * np.copysign(1, b)), None)
Elementwise(np.remainder, _pass, lambda g, out, a, b: -g * np.floor_divide(a, b), symbol="%")
Elementwise(np.fmod, _pass, lambda g, out, a, b: -g * np.rint((a - out) / b))
Elementwise(np.floor_divide, None, None, symbol="//")
Elementwise(np.heaviside, None, lambda g, out, x, half: absorb(x == 0, g), discards=True)
Elementwise(np.ldexp, lambda g, out, x, n: np.ldexp(g, n), None)
Elementwise(np.nextafter, _pass, None)
for _function in np.deg2rad, np.radians, np.rad2deg, np.degrees:
    Elementwise(_function, lambda g, out, x, scale=_function: scale(g))
for _function in np.floor, np.ceil, np.trunc, np.rint, np.spacing:
    Elementwise(_function, None)
for _function, _symbol in {
    np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=", np.equal: "==", np.not_equal: "!=",
    np.bitwise_and: "&", np.bitwise_or: "|", np.bitwise_xor: "^", np.invert: "~",
}.items():  # fmt: skip
    Elementwise(_function, symbol=_symbol)
