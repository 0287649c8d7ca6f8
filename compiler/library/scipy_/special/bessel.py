"""Bessel and Airy functions. The rules are recurrences that do not divide by x, so they hold at 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.rules import define, define_several
from gradfuse.compiler.ops.basic import DERIVED_AS, STOP_GRADIENT
from gradfuse.compiler.ops.c_forms import helper
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.tracing.define import cast, implements

_CENTRAL = 4 / 5, -1 / 5, 4 / 105, -1 / 280  # of the eighth order


def _neighbours(function: Callable[..., Array], v: Any, x: Array, sign: int) -> Array:
    below, above = function(v - 1, x), function(v + 1, x)
    return (below + above if sign > 0 else below - above) / 2


def _in_order(function: Callable[..., Array]) -> Callable[..., Array]:
    """The slope in the order has no closed form. The functions are entire in it, so differences give 11 digits."""

    def slope(out: Array, v: Array, x: Array) -> Array:
        v, x = cast(v, float), cast(x, np.result_type(x.dtype, float))
        rate = 2 + np.log1p(2 * (1 + abs(v)) / np.where(x == 0, 1, abs(x)))  # at most this, per unit of the order
        step = STOP_GRADIENT(0.08 / rate)
        pairs = (w * (function(v + k * step, x) - function(v - k * step, x)) for k, w in enumerate(_CENTRAL, 1))
        return np.where((x == 0) & (out == 0), 0, sum(pairs) / step)

    return slope


def _scaled_slope(out: Array, v: Any, x: Array, sign: int, closed: Array) -> Array:
    """The slope of `ive` (sign -1) or `kve`. Far out the closed form cancels, so there it is the asymptotic series'."""
    if x.dtype.kind == "c":
        return closed
    far = abs(x) > 300 * (1 + v * v)
    size = np.where(far, abs(x), np.inf)
    term, total, slope = 1, 1, 0.5
    for k in range(1, 5):
        term = term * (sign * (4 * v * v - (2 * k - 1) ** 2) / (8 * k)) / size
        total, slope = total + term, slope + (k + 0.5) * term
    return np.where(far, -out / np.where(far, x, 1) * (slope / np.where(far, total, 1)), closed)


def _ive_in_x(g: Array, out: Array, v: Array, x: Array) -> Array:
    """The scale, exp(-|real(x)|), is not analytic."""
    mean = _neighbours(special.ive, v, x, 1)
    if x.dtype.kind == "c":
        return g * mean - np.sign(x.real) * np.real(g * out)
    return g * _scaled_slope(out, v, x, -1, mean - np.sign(x) * out)


def _first_order_slope(zeroth: Array, out: Array, x: Array, recurrence: Array) -> Array:
    """Functions of any order are slow, so the recurrence serves only for higher derivatives."""
    tiny = abs(x) < 1e-10
    return DERIVED_AS(
        np.where(np.isinf(out), abs(out), zeroth - np.where(tiny, zeroth / 2, out / np.where(tiny, 1, x))), recurrence
    )


def _i1e_slope(out: Array, x: Array) -> Array:
    mean = _first_order_slope(special.i0e(x), out, x, _neighbours(special.ive, 1, x, 1))
    return _scaled_slope(out, 1, x, -1, mean - np.sign(x) * out)


def _spherical(function: Callable[..., Array]) -> None:
    def slope(out: Array, n: Array, z: Array) -> Array:
        return (n * op(abs(n - 1), z) - (n + 1) * op(n + 1, z)) / (2 * n + 1)

    op = define(function, "n", slope)

    @implements(function)
    def traced(n: Array, z: Array, derivative: bool = False) -> Array:
        n = cast(n, np.dtype("long"))
        return slope(None, n, z) if derivative else op(n, z)


define(special.j0, lambda out, x: -special.j1(x))
define(special.y0, lambda out, x: -special.y1(x))
define(special.i0, lambda out, x: special.i1(x), name="scipy_i0", c=helper("i0", 80))
define(special.k0, lambda out, x: -special.k1(x))
define(special.j1, lambda out, x: _first_order_slope(special.j0(x), out, x, (special.j0(x) - special.jv(2, x)) / 2))
define(special.y1, lambda out, x: special.y0(x) - out / x)
define(
    special.i1,
    lambda out, x: _first_order_slope(special.i0(x), out, x, special.i0(x) / 2 + special.iv(2, x) / 2),
    c=helper("i1", 80),
)
define(special.k1, lambda out, x: -special.k0(x) - out / x)
define(special.i0e, lambda out, x: _scaled_slope(out, 0, x, -1, special.i1e(x) - np.sign(x) * out), c=helper("i0e", 60))
define(special.i1e, _i1e_slope, c=helper("i1e", 60))
define(special.k0e, lambda out, x: _scaled_slope(out, 0, x, 1, out - special.k1e(x)))
define(special.k1e, lambda out, x: _scaled_slope(out, 1, x, 1, out - special.k0e(x) - out / x))
for _function in special.jv, special.yv, special.yn, special.hankel1, special.hankel2:
    _order = "n" if _function is special.yn else _in_order(_function)
    define(_function, _order, lambda out, v, x, function=_function: _neighbours(function, v, x, -1))
define(special.iv, _in_order(special.iv), lambda out, v, x: _neighbours(special.iv, v, x, 1))
define(special.kv, _in_order(special.kv), lambda out, v, x: -_neighbours(special.kv, v, x, 1))
define(special.kn, "n", lambda out, n, x: -_neighbours(special.kn, n, x, 1))
define(
    special.kve,
    _in_order(special.kve),
    lambda out, v, x: _scaled_slope(out, v, x, 1, out - _neighbours(special.kve, v, x, 1)),
)
Elementwise(special.ive, lambda g, *values: g * _in_order(special.ive)(*values), _ive_in_x)
_spherical(special.spherical_jn)
_spherical(special.spherical_yn)
define_several(special.airy, lambda out, x: (out[1], x * out[0], out[3], x * out[2]))
