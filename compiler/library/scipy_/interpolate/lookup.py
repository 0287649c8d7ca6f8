"""`interp1d`, built from traced values, or built earlier and called on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import interpolate

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.numpy_.sampled import piece_of
from gradfuse.compiler.library.scipy_.interpolate.piecewise import column, from_bspline, placed
from gradfuse.compiler.library.scipy_.interpolate.splines import cubic_spline
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, asarray, fresh, implements, inexact


def _linear(x: Array, y: Array, at: Array, side: Any) -> Array:
    low = piece_of(x[1:-1], at, side)
    width, rise = column(x[low + 1] - x[low], y), y[low + 1] - y[low]
    values = rise / width * column(at - x[low], y) + y[low]
    # np.interp, which SciPy uses where it takes the right side, also copes with a repeated last x.
    return values if side == "left" else np.where(width == 0, y[low + 1], values)


def _nearest(x: Array, y: Array, at: Array, side: Any) -> Array:
    return y[np.searchsorted(x[1:] / 2 + x[:-1] / 2, at, side=side)]


def _reader(x: Array, y: Array, kind: Any, extrapolate: bool) -> Callable[[Array], Array]:
    if kind == "linear":
        plain = y.ndim == 1 and not extrapolate and all(a.dtype in (np.float64, np.int_) for a in (x, y))
        return functools.partial(_linear, x, y, side="right" if plain else "left")
    if kind in ("nearest", "nearest-up"):
        return functools.partial(_nearest, x, y, side="left" if kind == "nearest" else "right")
    if kind in ("cubic", 3):
        require(x.shape[0] > 3, "cubic interpolation needs at least four points")
        return cubic_spline(x, y)
    raise unhandled("scipy.interpolate.interp1d", f"kind={kind!r}")


def _extrapolates(fill_value: Any) -> bool:
    return isinstance(fill_value, str) and fill_value == "extrapolate"


def _look_up(read: Callable[[Array], Array], ends: Array, axis: int, strict: bool, fill_value: Any, x: Any) -> Array:
    at = inexact(x)
    values = read(at)
    if not _extrapolates(fill_value):
        below, above = at < ends[0], at > ends[-1]
        if strict:
            require(~(below | above), "a value lies outside the range of the interpolation")
        else:
            pair = isinstance(fill_value, tuple) and len(fill_value) == 2
            for outside, fill in zip((below, above), fill_value if pair else [fill_value] * 2):
                mask = outside.reshape((*at.shape, *[1] * (values.ndim - at.ndim)))
                values = asarray(np.where(mask, asarray(fill, values.dtype), values)).reshape(values.shape)
    return fresh(placed(values, at.ndim, axis), name="scipy.interpolate.interp1d")


@implements(interpolate.interp1d)
def interp1d(
    x: Array,
    y: Array,
    kind: str = "linear",
    axis: int = -1,
    copy: bool = True,
    bounds_error: bool | None = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Callable[[Array], Array]:
    axis = as_axis(axis, y.ndim)
    if x.ndim != 1 or not sizes.agree(x.shape[0], y.shape[axis]):
        raise ShapeError(f"x of shape {x.shape} must be a vector that fits axis {axis} of y, of shape {y.shape}")
    if assume_sorted and not copy:
        raise unhandled("scipy.interpolate.interp1d", "copy=False, which follows later changes to the arrays")
    require(x.shape[0] > 1, "interpolation needs at least two points")
    require(not (bounds_error and _extrapolates(fill_value)), "interp1d cannot both extrapolate and raise")
    order = slice(None) if assume_sorted else np.argsort(x, kind="stable")
    x, y = x[order].copy(), np.moveaxis(inexact(y), axis, 0)[order].copy()
    read = _reader(x, y, kind, _extrapolates(fill_value))
    return functools.partial(_look_up, read, x, axis, bounds_error is None or bounds_error, fill_value)


def _call_captured(f: Any, x: Any) -> Array:
    if type(f) is not interpolate.interp1d:  # it shares this method with other interpolators
        raise unhandled(f"scipy.interpolate.{type(f).__name__}", "traced points")
    ends, y = asarray(f.x), np.moveaxis(asarray(f.y), f.axis, 0)
    if f._kind != "spline" and not hasattr(f, "_spline"):
        read = _reader(ends, y, f._kind, _extrapolates(f.fill_value))
    else:
        require(~np.isnan(f.x), "x must not hold NaN")
        spline = from_bspline(f._spline)

        def read(at: Array) -> Array:
            return spline(at).reshape((*at.shape, *y.shape[1:]))

    return _look_up(read, ends, f.axis, f.bounds_error, f.fill_value, x)


table.register(interpolate.interp1d.__call__, _call_captured)
