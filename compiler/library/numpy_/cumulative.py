"""Running sums and products, differences, and the calculus of sampled values."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.ufuncs import ACCUMULATIONS
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.cumulative import RUNNING
from gradfuse.compiler.ops.reduce import kept_shape
from gradfuse.compiler.tracing.define import (
    Operand,
    as_axes,
    as_axis,
    asarray,
    cast,
    full,
    implements,
    inexact,
    operand,
    result_type,
)


def accumulate(ufunc: np.ufunc, a: Array, axis: int | None, dtype: npt.DTypeLike) -> Array:
    a, axis = (a.reshape(-1), 0) if axis is None else (np.atleast_1d(a), axis)
    a = cast(a, ufunc.accumulate(np.ones(1, a.dtype), dtype=dtype).dtype)
    return np.swapaxes(RUNNING[ufunc](np.swapaxes(a, axis, -1)), axis, -1)


def _register(ufunc: np.ufunc, classic: Any, standard: Any) -> None:
    @implements(classic)
    def running(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
        return accumulate(ufunc, a, axis, dtype)

    @implements(standard)
    def cumulative(x: Array, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
        if axis is None and x.ndim > 1:
            raise ShapeError(f"np.{standard.__name__} needs an axis for an array of shape {x.shape}", "Pass axis=.")
        result = accumulate(ufunc, x, axis, dtype)
        if not include_initial:
            return result
        axis = as_axis(axis or 0, result.ndim)
        return np.concatenate([full(kept_shape(result.shape, (axis,)), ufunc.identity, result.dtype), result], axis)


ACCUMULATIONS.update({ufunc: functools.partial(accumulate, ufunc) for ufunc in RUNNING})
_register(np.add, np.cumsum, np.cumulative_sum)
_register(np.multiply, np.cumprod, np.cumulative_prod)


def _cut(a: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return a[(slice(None),) * as_axis(axis, a.ndim) + (slice(start, stop),)]


@implements(np.diff, view=True)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    n = operator.index(n)
    if n == 0:
        return a
    if n < 0:
        raise ShapeError(f"the order of a difference cannot be {n}", "Pass n >= 0.")
    axis = as_axis(axis, a.ndim)
    parts = [p if p.ndim else full(kept_shape(a.shape, (axis,)), p) for p in (prepend, a, append) if p is not None]
    a = np.concatenate(parts, axis) if len(parts) > 1 else a
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(_cut(a, axis, 1, None), _cut(a, axis, None, -1))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array | None = None, to_begin: Array | None = None) -> Array:
    flat = ary.reshape(-1)
    parts = [part.reshape(-1) for part in (to_begin, flat[1:] - flat[:-1], to_end) if part is not None]
    return np.concatenate(parts, dtype=ary.dtype) if len(parts) > 1 else parts[0]


def _even_slopes(f: Array, h: Operand, edge_order: int) -> list[Array]:
    inner = (f[..., 2:] - f[..., :-2]) / (2.0 * h)
    if edge_order == 1:
        return [(f[..., 1] - f[..., 0]) / h, inner, (f[..., -1] - f[..., -2]) / h]
    first = -1.5 / h * f[..., 0] + 2.0 / h * f[..., 1] - 0.5 / h * f[..., 2]
    return [first, inner, 0.5 / h * f[..., -3] - 2.0 / h * f[..., -2] + 1.5 / h * f[..., -1]]


def _uneven_slopes(f: Array, h: Array, edge_order: int) -> list[Array]:
    """The slopes of the parabola through each three points, from their divided differences."""
    chords = diff(f) / h
    bends = diff(chords) / (h[:-1] + h[1:])
    first, last = chords[..., 0], chords[..., -1]
    if edge_order == 2:
        first, last = first - h[0] * bends[..., 0], last + h[-1] * bends[..., -1]
    return [first, chords[..., :-1] + h[:-1] * bends, last]


@implements(np.gradient)
def gradient(f: Array, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, axes = inexact(f), as_axes(axis, f.ndim)
    spacings = [operand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise BadTypeError(f"np.gradient got {len(spacings)} spacings for {len(axes)} axes", "Give one for each axis.")
    if edge_order not in (1, 2):
        raise ShapeError(f"edge_order cannot be {edge_order}", "Pass 1 or 2.")
    results = []
    for along, spacing in zip(axes, spacings):
        rows, size = np.swapaxes(f, along, -1), f.shape[along]
        if isinstance(size, int) and size <= edge_order:
            raise ShapeError(f"np.gradient needs at least {edge_order + 1} points along axis {along}, not {size}")
        if not spacing.ndim:
            first, inner, last = _even_slopes(rows, spacing, edge_order)
        elif spacing.ndim == 1 and sizes.agree(spacing.shape[0], size):
            first, inner, last = _uneven_slopes(rows, diff(inexact(spacing)), edge_order)
        else:
            raise ShapeError(f"coordinates of shape {spacing.shape} do not fit an axis of {size} points")
        result = full(f.shape, 0, f.dtype)
        target = np.swapaxes(result, along, -1)
        target[..., 0], target[..., 1:-1], target[..., -1] = first, inner, last
        results.append(result)
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.trapezoid)
def trapezoid(y: Array, x: Array | None = None, dx: Operand = 1.0, axis: int = -1) -> Array:
    if x is not None:
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - as_axis(axis, y.ndim)))] if x.ndim == 1 else diff(x, axis=axis)
    return (dx * (_cut(y, axis, 1, None) + _cut(y, axis, None, -1)) / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(p: Array, discont: Operand | None = None, axis: int = -1, *, period: Operand = 2 * math.pi) -> Array:
    # The corrections are whole periods, so they have no slope in p.
    jumps, dtype = diff(STOP_GRADIENT(p), axis=axis), result_type(p, period)
    whole = dtype.kind in "iu"
    half = period // 2 if whole else period / 2
    wrapped = (jumps + half) % period - half
    on_edge = (wrapped == -half) & (jumps > 0)
    wrapped = np.where(on_edge & (period % 2 == 0) if whole else on_edge, half, wrapped)
    corrections = np.where(abs(jumps) < (period / 2 if discont is None else discont), 0, wrapped - jumps)
    result = asarray(p, dtype).copy()
    tail = _cut(result, axis, 1, None)
    tail[...] = tail + corrections.cumsum(axis)
    return result
