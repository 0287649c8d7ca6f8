"""Splines that are built from traced values, or built earlier and called on them."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.interpolate.piecewise import Piecewise, column, from_bspline
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.ops.tridiagonal import SOLVE_TRIDIAGONAL
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, asarray, cast, implements
from gradfuse.compiler.tracing.python import exposing


def double(values: Array) -> Array:
    return cast(values, np.result_type(values.dtype, np.float64))


def samples(x: Array, y: Array, axis: int) -> tuple[Array, Array, int]:
    """In double precision, with `axis` first."""
    axis = as_axis(axis, y.ndim)
    if x.ndim != 1 or x.dtype.kind == "c" or not sizes.agree(x.shape[0], y.shape[axis]):
        raise ShapeError(f"x of shape {x.shape} must be a real vector that fits axis {axis} of y, of shape {y.shape}")
    if not sizes.is_static(x.shape):
        raise unhandled("a spline", "a named number of knots")
    require(x.size > 1, "a spline needs at least two points")
    require(np.diff(double(x)) > 0, "x must be strictly increasing")
    return double(x).copy(), np.moveaxis(double(y), axis, 0), axis


def _chords(x: Array, y: Array) -> tuple[Array, Array]:
    """Each interval's width and mean slope."""
    h = column(np.diff(x), y)
    return h, np.diff(y, axis=0) / h


def _hermite(x: Array, y: Array, slopes: Array, axis: int, extrapolate: Any) -> Piecewise:
    h, chord = _chords(x, y)
    early, late = chord - slopes[:-1], slopes[1:] - chord
    c = np.stack([(late - early) / h / h, (2 * early - late) / h, slopes[:-1], y[:-1]])
    return Piecewise(c, x, True if extrapolate is None else extrapolate, axis)


@implements(interpolate.CubicHermiteSpline)
def cubic_hermite_spline(x: Array, y: Array, dydx: Array, axis: int = 0, extrapolate: Any = None) -> Piecewise:
    if dydx.shape != y.shape:
        raise ShapeError(f"dydx of shape {dydx.shape} does not match y of shape {y.shape}")
    x, y, axis = samples(x, y, axis)
    return _hermite(x, y, np.moveaxis(double(dydx), axis, 0), axis, extrapolate)


def _end_condition(condition: Any, h: Array, chord: Array, sign: int, parabola: bool) -> tuple[Any, Any, Array]:
    """(p, q, r) such that p * (the end's slope) + q * (the next slope) = r. The intervals count from that end."""
    if condition == "not-a-knot":
        if h.size == 1:
            return 1, 0, chord[0]
        if parabola:
            return 1, 1, 2 * chord[0]
        span = h[0] + h[1]
        return h[1], span, ((h[0] + 2 * span) * h[1] * chord[0] + h[0] ** 2 * chord[1]) / span
    named = {"clamped": (1, 0.0), "natural": (2, 0.0)}
    order, value = named.get(condition, (None, None)) if isinstance(condition, str) else condition
    if order not in (1, 2):
        raise unhandled("scipy.interpolate.CubicSpline", f"bc_type={condition!r}")
    value = np.broadcast_to(asarray(value), chord.shape[1:])
    return (1, 0, value) if order == 1 else (2, 1, 3 * chord[0] - sign * value * h[0] / 2)


def _solved(below: Array, diagonal: Array, above: Array, sides: Array) -> Array:
    columns = sides.reshape(sides.shape[0], sizes.count(sides.shape[1:]))
    return SOLVE_TRIDIAGONAL(below, diagonal, above, columns).reshape(sides.shape)


def _periodic_slopes(x: Array, y: Array) -> Array:
    """The slopes inside are linear in the one at the ends, which the condition there then fixes."""
    require(np.isclose(y[0], y[-1], 1e-15, 1e-15), "a periodic spline needs equal first and last values")
    h, (widths, chord) = np.diff(x), _chords(x, y)
    if x.size == 2:
        return np.concatenate([chord, chord])
    bands = np.hstack([h[1:], 0]), np.hstack([1, 2 * (h[:-1] + h[1:]), 1]), np.hstack([0, h[:-1]])
    level, inner = np.zeros_like(y[:1]), 3 * (widths[1:] * chord[:-1] + widths[:-1] * chord[1:])
    free = _solved(*bands, np.concatenate([level, inner, level]))
    response = _solved(*bands, asarray(np.r_[1.0, np.zeros(x.size - 2), 1.0]))
    wanted = h[0] * (3 * chord[-1] - free[-2]) + h[-1] * (3 * chord[0] - free[1])
    return free + column(response, y) * (wanted / (h[0] * (2 + response[-2]) + h[-1] * (2 + response[1])))


@implements(interpolate.CubicSpline)
def cubic_spline(x: Array, y: Array, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Piecewise:
    x, y, axis = samples(x, y, axis)
    if bc_type == "periodic":
        return _hermite(x, y, _periodic_slopes(x, y), axis, bc_type if extrapolate is None else extrapolate)
    h, (widths, chord) = np.diff(x), _chords(x, y)
    start, end = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    parabola = x.size == 3 and start == "not-a-knot" and end == "not-a-knot"
    first, last = _end_condition(start, h, chord, 1, parabola), _end_condition(end, h[::-1], chord[::-1], -1, parabola)
    # Each row but the outer two makes the second derivative continuous at one knot.
    slopes = _solved(
        np.hstack([h[1:], last[1]]),
        np.hstack([first[0], 2 * (h[:-1] + h[1:]), last[0]]),
        np.hstack([first[1], h[:-1]]),
        np.concatenate([first[2][None], 3 * (widths[1:] * chord[:-1] + widths[:-1] * chord[1:]), last[2][None]]),
    )
    return _hermite(x, y, slopes, axis, extrapolate)


def _monotone_end(h: Array, chord: Array) -> Array:
    slope = chord[0] + (chord[0] - chord[1]) * h[0] / (h[0] + h[1])
    overshoots = (np.sign(chord[0]) != np.sign(chord[1])) & (abs(slope) > 3 * abs(chord[0]))
    return np.where(np.sign(slope) != np.sign(chord[0]), 0, np.where(overshoots, 3 * chord[0], slope))[None]


@implements(interpolate.PchipInterpolator)
def pchip(x: Array, y: Array, axis: int = 0, extrapolate: Any = None) -> Piecewise:
    require(y.dtype.kind != "c", "a monotone spline needs real values")
    x, y, axis = samples(x, y, axis)
    h, chord = _chords(x, y)
    if x.size == 2:
        return _hermite(x, y, np.concatenate([chord, chord]), axis, extrapolate)
    left, right, p, q = chord[:-1], chord[1:], 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1]
    harmonic = (p + q) * left * (right / nonzero_or_one(p * right + q * left))
    inner = np.where(np.sign(left) * np.sign(right) > 0, harmonic, 0)
    slopes = np.concatenate([_monotone_end(h, chord), inner, _monotone_end(h[::-1], chord[::-1])])
    return _hermite(x, y, slopes, axis, extrapolate)


@implements(interpolate.Akima1DInterpolator)
def akima(x: Array, y: Array, axis: int = 0, *, method: str = "akima", extrapolate: Any = None) -> Piecewise:
    require(
        y.dtype.kind != "c" and method in ("akima", "makima"), "Akima's spline needs real values, and a known method"
    )
    x, y, axis = samples(x, y, axis)
    m = _chords(x, y)[1]
    if x.size == 2:
        return _hermite(x, y, np.concatenate([m, m]), axis, bool(extrapolate))
    for _ in range(2):
        m = np.concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    change = abs(np.diff(m, axis=0)) + (abs(m[1:] + m[:-1]) / 2 if method == "makima" else 0)
    total = change[2:] + change[:-2]
    weighted = m[1:-2] + change[:-2] / nonzero_or_one(total) * (m[2:-1] - m[1:-2])
    slopes = np.where(total > 1e-9 * total.max(), weighted, (m[3:] + m[:-3]) / 2)
    return _hermite(x, y, slopes, axis, bool(extrapolate))


@implements(interpolate.PPoly)
def ppoly(c: Array, x: Array, extrapolate: Any = None, axis: int = 0) -> Piecewise:
    if x.ndim != 1 or not 0 <= axis < c.ndim - 1 or not sizes.agree(c.shape[axis + 1], x.shape[0] - 1):
        raise ShapeError(f"coefficients of shape {c.shape} do not fit breakpoints of shape {x.shape}")
    gaps = np.diff(double(x))
    require(np.all(gaps >= 0) | np.all(gaps <= 0), "the breakpoints must be in order")
    c = np.moveaxis(double(c), (axis, axis + 1), (0, 1))
    return Piecewise(c, double(x).copy(), True if extrapolate is None else extrapolate, axis)


def _captured(p: Any) -> Piecewise:
    if not isinstance(p, interpolate.PPoly):  # it shares its methods with other bases
        raise unhandled(f"scipy.interpolate.{type(p).__name__}", "traced points")
    return Piecewise(asarray(p.c), asarray(p.x), p.extrapolate, p.axis)


def _filled(p: Any) -> Any:
    """A spline whose arrays have been given traced values since it was made."""
    if not isinstance(p, interpolate.BSpline):
        return _captured(p) if isinstance(p, interpolate.PPoly) else None
    return table.call(interpolate.BSpline, p.t, np.moveaxis(asarray(p.c), 0, p.axis), p.k, p.extrapolate, p.axis)


exposing.STAND_INS.append(_filled)
table.register(interpolate.PPoly.__call__, lambda p, *args, **kwargs: _captured(p)(*args, **kwargs))
table.register(interpolate.PPoly.integrate, lambda p, *args, **kwargs: _captured(p).integrate(*args, **kwargs))
table.register(interpolate.BSpline.__call__, lambda spline, *args, **kwargs: from_bspline(spline)(*args, **kwargs))
