"""NumPy's other ufuncs: those that no pass needs to name."""

from __future__ import annotations

import math

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops import c_forms, floats
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.c_forms import Form, helper, libm, operator
from gradfuse.compiler.ops.elementwise import SHARE, Elementwise, absorb, larger_share, nonzero_or_one, passed

_LN2, _LN10 = math.log(2), math.log(10)


def _conjugate(x: Array) -> Array:
    return np.conjugate(x) if x.dtype.kind == "c" else x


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


def logistic(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def logaddexp_weight(x: Array, other: Array, scale: float = 1) -> Array:
    """The slope of logaddexp in x. It comes from the gap, as a large result has rounded that away."""
    return LOGISTIC(scale * np.where(np.isinf(x) & (x == other), 0, x - other))


LOGISTIC: Elementwise = Elementwise(
    logistic,
    lambda g, out, x: g * (out * LOGISTIC(-x)),
    c=helper("expit", 30),
    formula=lambda sp, x: 1 / (1 + sp.exp(-x)),
    saturates=True,
)
Elementwise(np.positive, passed, c=c_forms.SAME)
Elementwise(np.conjugate, lambda g, out, x: _conjugate(g), c=c_forms.SAME, holomorphic=False)
Elementwise(
    np.reciprocal,
    lambda g, out, x: -(g * out * out),
    c=Form("f", lambda _, x: c.Binary(c.ONE, "/", x), 8),
    saturates=True,
)
Elementwise(np.cbrt, lambda g, out, x: g / (3 * out * out), c=libm("cbrt"))
Elementwise(np.exp2, lambda g, out, x: _LN2 * g * out, c=libm("exp2"), overflows=True)
Elementwise(np.expm1, lambda g, out, x: g * np.exp(x), c=helper("expm1", 20), overflows=True, saturates=True)
Elementwise(np.log2, lambda g, out, x: g / _LN2 / x, c=helper("log2", 40))
Elementwise(np.log10, lambda g, out, x: g / _LN10 / x, c=helper("log10", 40))
Elementwise(np.log1p, lambda g, out, x: g / (1 + x), on_floats=floats.log1p, c=helper("log1p", 20))
Elementwise(
    np.sin, lambda g, out, x: g * np.cos(x), on_floats=floats.sin, c=helper("sin", 30), formula=lambda sp, x: sp.sin(x)
)
Elementwise(np.cos, lambda g, out, x: -g * np.sin(x), on_floats=floats.cos, c=helper("cos", 30))
Elementwise(np.tan, lambda g, out, x: g * (1 + out * out), c=helper("tan", 50))
Elementwise(np.sinh, lambda g, out, x: g * np.cosh(x), c=helper("sinh", 35), overflows=True)
Elementwise(np.cosh, lambda g, out, x: g * np.sinh(x), c=helper("cosh", 35), overflows=True)
Elementwise(np.tanh, lambda g, out, x: g * (1 - out * out), on_floats=floats.tanh, c=helper("tanh", 30), saturates=True)
Elementwise(np.arcsin, lambda g, out, x: g / np.sqrt((1 - x) * (1 + x)), c=helper("arcsin", 55))
Elementwise(np.arccos, lambda g, out, x: -g / np.sqrt((1 - x) * (1 + x)), c=helper("arccos", 55))
# A product, so that a slope of 0 can absorb an inf.
Elementwise(np.arctan, lambda g, out, x: g * (1 / (1 + x * x)), c=helper("arctan", 40), saturates=True)
Elementwise(np.arcsinh, _arcsinh, c=libm("asinh"))
Elementwise(np.arccosh, lambda g, out, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)), c=libm("acosh"))
Elementwise(np.arctanh, lambda g, out, x: g / ((1 - x) * (1 + x)), c=libm("atanh"))
Elementwise(
    np.arctan2,
    lambda g, out, y, x: g * _over_hypot_squared(x, y),
    lambda g, out, y, x: -g * _over_hypot_squared(y, x),
    c=helper("arctan2", 40),
)
Elementwise(
    np.hypot,
    lambda g, out, a, b: g * (a / nonzero_or_one(out)),
    lambda g, out, a, b: g * (b / nonzero_or_one(out)),
    on_floats=floats.hypot,
    c=helper("hypot", 20),
)
_function: np.ufunc
for _function, _scale, _form in (np.logaddexp, 1, helper("logaddexp", 50)), (np.logaddexp2, _LN2, None):
    Elementwise(
        _function,
        lambda g, out, a, b, scale=_scale: g * logaddexp_weight(a, b, scale),
        lambda g, out, a, b, scale=_scale: g * logaddexp_weight(b, a, scale),
        c=_form,
        discards=True,  # an argument of -inf drops out
    )
Elementwise(
    np.fmax,
    lambda g, out, a, b: _unless_nan(g, a, b, larger_share(g, a, b)),
    lambda g, out, a, b: _unless_nan(g, b, a, larger_share(g, b, a)),
    c=libm("fmax"),
    discards=True,
)
Elementwise(
    np.fmin,
    lambda g, out, a, b: _unless_nan(g, a, b, larger_share(g, b, a)),
    lambda g, out, a, b: _unless_nan(g, b, a, larger_share(g, a, b)),
    c=libm("fmin"),
    discards=True,
)


def first_least(a: Array, b: Array) -> Array:
    """Python's `min`, which keeps the first unless the second beats it, so that a NaN counts only in first place."""
    return np.asarray(np.where(b < a, b, a))[()]


def first_greatest(a: Array, b: Array) -> Array:
    return np.asarray(np.where(b > a, b, a))[()]


def _picking(symbol: str) -> Form:
    return Form("f", lambda t, a, b: c.call(f"where_{t.type}", c.Binary(b, symbol, a), b, a), 2)


LESSER = Elementwise(
    first_least,
    lambda g, out, a, b: absorb(1 - SHARE(a, b), g),
    lambda g, out, a, b: absorb(SHARE(a, b), g),
    on_floats=floats.lesser,
    c=_picking("<"),
    cheap=True,
    discards=True,
    formula=lambda sp, a, b: sp.Min(a, b),
)
GREATER = Elementwise(
    first_greatest,
    lambda g, out, a, b: absorb(1 - SHARE(b, a), g),
    lambda g, out, a, b: absorb(SHARE(b, a), g),
    on_floats=floats.greater,
    c=_picking(">"),
    cheap=True,
    discards=True,
    formula=lambda sp, a, b: sp.Max(a, b),
)
_INTEGER_ABSOLUTE = Form("i", lambda _, x: c.Choice(c.Binary(x, "<", c.ZERO), c.Unary("-", x), x))
_INTEGER_SIGN = Form("i", lambda _, x: c.Binary(c.Binary(x, ">", c.ZERO), "-", c.Binary(x, "<", c.ZERO)))
Elementwise(np.absolute, _absolute, c=[helper("abs", 1), _INTEGER_ABSOLUTE], cheap=True)
Elementwise(np.fabs, _absolute, c=helper("abs", 1))
Elementwise(np.sign, _sign, on_floats=floats.sign, c=[helper("sign", 3), _INTEGER_SIGN], cheap=True, holomorphic=False)
Elementwise(np.copysign, lambda g, out, a, b: g * (np.sign(a) * np.copysign(1, b)), None, c=helper("copysign", 1))
Elementwise(
    np.remainder,
    passed,
    lambda g, out, a, b: -g * np.floor_divide(a, b),
    symbol="%",
    c=[c_forms.on_integers("modulo"), helper("modulo", 80)],
)
Elementwise(np.fmod, passed, lambda g, out, a, b: -g * np.rint((a - out) / b), c=libm("fmod"))
Elementwise(
    np.floor_divide, None, None, symbol="//", c=[c_forms.on_integers("floor_divide"), helper("floor_divide", 80)]
)
Elementwise(np.heaviside, None, lambda g, out, x, half: absorb(x == 0, g), discards=True)
Elementwise(np.ldexp, lambda g, out, x, n: np.ldexp(g, n), None)
Elementwise(np.nextafter, passed, None, c=libm("nextafter"))
Elementwise(np.spacing, None)
for _function in np.deg2rad, np.radians, np.rad2deg, np.degrees:
    Elementwise(
        _function,
        lambda g, out, x, scale=_function: scale(g),
        written_out=lambda x, scale=_function: x * scale(x.dtype.type(1)),
    )
for _function in np.floor, np.ceil, np.trunc, np.rint:
    Elementwise(_function, None, c=libm(_function.__name__, 4))

for _function, _symbol in {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.not_equal: "!=",
}.items():
    Elementwise(_function, symbol=_symbol, c=operator(_symbol, "fiub"))
for _bitwise, _logical, _symbol in (
    (np.bitwise_and, np.logical_and, "&"),
    (np.bitwise_or, np.logical_or, "|"),
    (np.bitwise_xor, np.logical_xor, "^"),
):
    Elementwise(_bitwise, symbol=_symbol, c=operator(_symbol, "iub"))
    Elementwise(_logical, c=operator(_symbol, "b"))
Elementwise(np.invert, symbol="~", c=[Form("iu", lambda _, x: c.Unary("~", x)), c_forms.NOT])
Elementwise(np.logical_not, c=c_forms.NOT)
Elementwise(np.isnan, on_floats=floats.isnan, c=Form("f", lambda _, x: c.Binary(x, "!=", x)))
Elementwise(np.isinf, c=c_forms.against_infinity("=="))
Elementwise(np.isfinite, c=c_forms.against_infinity("<"))
