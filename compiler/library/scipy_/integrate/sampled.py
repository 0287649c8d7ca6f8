"""Integrals of sampled values."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from scipy import integrate

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.tracing.define import (
    Operand,
    as_axis,
    asarray,
    cast,
    concrete,
    full,
    implements,
    inexact,
    operand,
)
from gradfuse.compiler.tracing.kinds import outcome


def _gaps(y: Array, x: Array, axis: int) -> Array:
    """The distances between the samples, with `axis` last."""
    if x.ndim not in (1, y.ndim) or not sizes.agree(x.shape[axis if x.ndim > 1 else 0], y.shape[axis]):
        raise ShapeError(f"x of shape {x.shape} does not fit y of shape {y.shape} along axis {axis}")
    return np.diff(np.moveaxis(x, axis, -1) if x.ndim > 1 else x)


def _trapezoids(y: Array, x: Array | None, dx: Operand, axis: int) -> Array:
    """The area over each interval, with `axis` last."""
    axis = as_axis(axis, y.ndim)
    heights = np.moveaxis(y, axis, -1)
    sums = heights[..., 1:] + heights[..., :-1]
    if x is not None:
        return _gaps(y, x, axis) * sums / 2.0
    return np.moveaxis(dx * np.moveaxis(sums, -1, axis), axis, -1) / 2.0


@implements(integrate.trapezoid)
def trapezoid(y: Array, x: Array | None = None, dx: Operand = 1.0, axis: int = -1) -> Array:
    x = x if x is None or x.ndim == 1 else np.broadcast_to(x, y.shape)
    return cast(_trapezoids(y, x, dx, axis).sum(-1), inexact(y).dtype)


@implements(integrate.cumulative_trapezoid)
def cumulative_trapezoid(
    y: Array, x: Array | None = None, dx: Operand = 1.0, axis: int = -1, initial: Any = None
) -> Array:
    require(y.shape[as_axis(axis, y.ndim)] > 0, "an integral needs at least one sample")
    total = np.cumsum(_trapezoids(y, x, dx, axis), -1)
    if initial is not None:
        require(concrete(initial, "initial") == 0, "initial must be None or 0")
        total = np.concatenate([full((*total.shape[:-1], 1), 0, total.dtype), total], -1)
    return np.moveaxis(total, -1, axis)


def _ratio(a: Array, b: Array) -> Array:
    """SciPy's rule where samples coincide: a term with a zero divisor counts as 0."""
    return np.where(b == 0, 0, a / nonzero_or_one(b))


@implements(integrate.simpson)
def simpson(y: Array, x: Array | None = None, *, dx: Operand = 1.0, axis: int = -1) -> Array:
    axis, dx = as_axis(axis, y.ndim), operand(dx)
    result = _simpson(y, x, dx, axis)
    # SciPy's dtype varies with its version, the rank and the count's parity, so ask it.
    n = y.shape[axis]
    count = min(n, 4 - n % 2) if isinstance(n, int) else 3
    sample = np.ones((1,) * (y.ndim - 1) + (count,), y.dtype)
    points = None if x is None else np.arange(count).astype(x.dtype).reshape(sample.shape[-x.ndim :])

    def dtype(weak: bool) -> npt.DTypeLike:
        return np.result_type(integrate.simpson(sample, points, dx=1.0 if weak else dx.dtype.type(1)))

    return cast(result, outcome(dtype, dx.weak))


def _simpson(y: Array, x: Array | None, dx: Array, axis: int) -> Array:
    n, f = y.shape[axis], np.moveaxis(y, axis, -1)
    if n == 2:
        return 0.5 * (dx if x is None else _gaps(y, x, axis)[..., 0]) * (f[..., 0] + f[..., 1])
    require(n > 0 if isinstance(n, int) else n > 2, "there are too few samples for Simpson's rule")
    left, middle, right = f[..., :-2:2], f[..., 1:-1:2], f[..., 2::2]
    if x is None:
        sums = np.sum(left + 4.0 * middle + right, -1)
        total, h0, h1 = sums * (dx / 3.0), cast(dx, np.float64), cast(dx, np.float64)
        total = cast(total, sums.dtype) if total.ndim else total
    else:
        h = cast(_gaps(y, x, axis), np.float64)
        h0, h1 = h[..., :-1:2], h[..., 1::2]
        span = h0 + h1
        heights = left * (2 - _ratio(h1, h0)) + middle * (span * _ratio(span, h0 * h1)) + right * (2 - _ratio(h0, h1))
        total = np.sum(span / 6 * heights, -1)
    if isinstance(n, int) and n % 2:
        return total
    # With an even count one interval is left, which takes the parabola through the last three samples.
    h0, h1 = (h0, h1) if x is None else (h[..., -2], h[..., -1])
    rest = (
        _ratio(h1 * (2 * h1 + 3 * h0), 6 * (h0 + h1)) * f[..., -1]
        + _ratio(h1 * (h1 + 3 * h0), 6 * h0) * f[..., -2]
        - _ratio(h1**3, 6 * h0 * (h0 + h1)) * f[..., -3]
    )
    result = total + (rest if isinstance(n, int) else np.where(asarray(n) % 2 == 0, rest, 0))
    return cast(result, total.dtype) if result.ndim else result


def _near_half(near: Array, middle: Array, far: Array, h: Array, other: Array) -> Array:
    """The integral, over the interval h from `near` to `middle`, of the parabola through three samples."""
    share = h / (h + other)
    bend = share * h / other
    return h / 6 * ((3 - share) * near + (3 + share + bend) * middle - bend * far)


@implements(integrate.cumulative_simpson)
def cumulative_simpson(
    y: Array, *, x: Array | None = None, dx: Operand = 1.0, axis: int = -1, initial: Array | None = None
) -> Array:
    y, axis = inexact(y), as_axis(axis, y.ndim)
    f, n = np.moveaxis(y, axis, -1), y.shape[axis]
    if not isinstance(n, int):
        raise unhandled("scipy.integrate.cumulative_simpson", "a named number of samples")
    require(n > 0, "an integral needs at least one sample")

    def per_row(value: Array) -> Array:
        value = inexact(value)
        if value.ndim and value.shape != (*y.shape[:axis], 1, *y.shape[axis + 1 :]):
            raise ShapeError(f"dx and initial must be scalars, or shaped like y with one sample, not {value.shape}")
        return np.broadcast_to(np.moveaxis(value, axis, -1) if value.ndim else value, (*f.shape[:-1], 1))

    if n < 3:
        areas = _trapezoids(y, x, dx, axis)
    else:
        h = np.broadcast_to(per_row(dx), (*f.shape[:-1], n - 1)) if x is None else _gaps(y, inexact(x), axis)
        if x is not None:
            require(~(h <= 0), "x must be strictly increasing")
        a, b, c, h0, h1 = f[..., :-2:2], f[..., 1:-1:2], f[..., 2::2], h[..., :-1:2], h[..., 1::2]
        halves = np.stack([_near_half(a, b, c, h0, h1), _near_half(c, b, a, h1, h0)], -1)
        areas = halves.reshape((*f.shape[:-1], (n - 1) // 2 * 2))
        if n % 2 == 0:
            last = _near_half(f[..., -1], f[..., -2], f[..., -3], h[..., -1], h[..., -2])
            areas = np.concatenate([areas, last[..., None]], -1)
    total = np.cumsum(areas, -1)
    if initial is not None:
        total = np.concatenate([per_row(initial), cast(total + per_row(initial), total.dtype)], -1)
    return np.moveaxis(total, -1, axis)
