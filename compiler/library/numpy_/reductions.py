"""Sums, means, extremes and `ufunc.reduce`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import NORM_ROOT
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.order import ARGMAX, ARGMIN, SEARCH
from gradfuse.compiler.ops.reduce import ALL, ANY, MAX, MIN, PRODUCT, SUM, kept_shape
from gradfuse.compiler.ops.shape import RESHAPE
from gradfuse.compiler.tracing.define import Operand, as_axes, asarray, cast, full, implements, inexact

_PRIMITIVES: dict[Any, Any] = {op.ufunc: op for op in (SUM, PRODUCT, MAX, MIN, ANY, ALL)}
_EXTREMES = np.maximum, np.minimum, np.fmax, np.fmin


def log_sum_exp(a: Array, axes: tuple[int, ...]) -> Array:
    top = STOP_GRADIENT(np.max(a, axes, keepdims=True, initial=-np.inf))
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.sum(np.exp(a - top), axes)) + np.squeeze(top, axes)


def _by_pairs(ufunc: np.ufunc, a: Array, axes: tuple[int, ...]) -> Array:
    if ufunc is np.logaddexp:
        return log_sum_exp(a, axes)
    if ufunc is np.hypot:
        return functools.reduce(lambda x, axis: functools.reduce(np.hypot, np.moveaxis(x, axis, 0), 0), axes[::-1], a)
    for axis in reversed(axes):
        a = functools.reduce(ufunc, np.moveaxis(a, axis, 0))
    return a


def _folded(ufunc: np.ufunc, a: Array, axis: int, start: Array, where: Any) -> Array:
    """From `start`, one row after another, for a ufunc whose operands cannot change places."""
    result = full(a.shape[:axis] + a.shape[axis + 1 :], start)
    for i, row in enumerate(np.moveaxis(a, axis, 0)):
        kept = where is True or np.moveaxis(np.broadcast_to(asarray(where), a.shape), axis, 0)[i]
        result = ufunc(result, row) if kept is True else np.where(kept, ufunc(result, row), result)
    return result


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: Any = 0,
    dtype: npt.DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Any = True,
) -> Array:
    axes = tuple(sorted(as_axes(None if not array.ndim and axis in (0, -1) else axis, array.ndim)))
    a = cast(array, ufunc.reduce(np.ones((1,) * array.ndim, array.dtype), axes, dtype).dtype)
    start = ufunc.identity if initial is None else cast(initial, a.dtype)
    if initial is not None and axes and ufunc.identity is None and ufunc not in _EXTREMES:
        result = _folded(ufunc, a, axes[0], start, where)
        return RESHAPE(result, shape=kept_shape(a.shape, axes)) if keepdims else result
    if where is not True:
        if start is None:
            raise ShapeError(f"{ufunc.__name__} has no identity, so where= needs initial=", "Pass initial=.")
        a = np.where(asarray(where), a, start if ufunc.identity is None else np.array(ufunc.identity).astype(a.dtype))
    if start is not None and any(a.shape[axis] == 0 for axis in axes):
        result = full([size for axis, size in enumerate(a.shape) if axis not in axes], start, a.dtype)
    else:
        if initial is not None and ufunc in (np.maximum, np.minimum):
            # A named axis may be empty in a call.
            for axis in (axis for axis in axes if isinstance(a.shape[axis], sizes.Size)):
                a = np.concatenate([a, full(kept_shape(a.shape, (axis,)), start)], axis)
        result = (
            a if not axes else _PRIMITIVES[ufunc](a, axes=axes) if ufunc in _PRIMITIVES else _by_pairs(ufunc, a, axes)
        )
        result = result if initial is None else ufunc(start, result)
    return RESHAPE(result, shape=kept_shape(a.shape, axes)) if keepdims else result


@implements(np.sum)
def sum_(a: Array, axis: Any = None, dtype: npt.DTypeLike | None = None, **options: Any) -> Array:
    return reduce(np.add, a, axis, dtype, **options)


@implements(np.prod)
def prod(a: Array, axis: Any = None, dtype: npt.DTypeLike | None = None, **options: Any) -> Array:
    return reduce(np.multiply, a, axis, dtype, **options)


def _without_dtype(ufunc: np.ufunc, *functions: Any) -> None:
    @implements(*functions)
    def reduction(a: Array, axis: Any = None, **options: Any) -> Array:
        return reduce(ufunc, a, axis, **options)


_without_dtype(np.maximum, np.max, np.amax)
_without_dtype(np.minimum, np.min, np.amin)
_without_dtype(np.logical_or, np.any)
_without_dtype(np.logical_and, np.all)


def _count(a: Array, axis: AxisLike, keepdims: bool, where: Any, dtype: npt.DTypeLike) -> Any:
    if where is True:
        return sizes.count(a.shape[axis] for axis in as_axes(axis, a.ndim))
    counted = np.broadcast_to(asarray(where), a.shape).sum(axis, keepdims=keepdims)
    return cast(counted, np.finfo(dtype).dtype)


@implements(np.mean)
def mean(
    a: Array, axis: Any = None, dtype: npt.DTypeLike | None = None, *, keepdims: bool = False, where: Any = True
) -> Array:
    a = inexact(a) if dtype is None else cast(a, dtype)
    total = inexact(a.sum(axis, a.dtype, keepdims=keepdims, where=where))
    return cast(total / _count(a, axis, keepdims, where, total.dtype), a.dtype)


@implements(np.var)
def var(
    a: Array,
    axis: Any = None,
    dtype: npt.DTypeLike | None = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Array | None = None,
    correction: Any = None,
) -> Array:
    a = inexact(a) if dtype is None else cast(a, dtype)
    centred = a - (a.mean(axis, keepdims=True, where=where) if mean is None else mean)
    squares = centred.real**2 + centred.imag**2 if a.dtype.kind == "c" else centred * centred
    free = _count(a, axis, keepdims, where, a.dtype) - (ddof if correction is None else correction)
    free = (
        sizes.larger(free, 0)
        if isinstance(free, sizes.Size)
        else max(free, 0)
        if isinstance(free, int | float)
        else np.maximum(free, 0)
    )
    return cast(squares.sum(axis, keepdims=keepdims, where=where) / free, squares.dtype)


@implements(np.std)
def std(a: Array, axis: AxisLike | None = None, dtype: npt.DTypeLike | None = None, **options: Any) -> Array:
    return NORM_ROOT(var(a, axis, dtype, **options))


@implements(np.ptp)
def ptp(a: Array, axis: AxisLike | None = None, *, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: AxisLike | None = None, *, keepdims: bool = False) -> Array:
    return cast(a, bool).sum(axis, np.intp, keepdims=keepdims)


def _position_of(function: Callable[..., Array], op: Kernel | None = None) -> None:
    @implements(function)
    def position(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        if op is None or not a.ndim or 0 in a.shape or not isinstance(axis, int | None):
            return as_it_stands(function, a, *[axis] * (axis is not None), **{"keepdims": True} if keepdims else {})
        found = op(a.reshape(-1) if axis is None else np.moveaxis(a, axis, -1), axis=-1)
        return found.reshape(kept_shape(a.shape, as_axes(axis, a.ndim))) if keepdims else found


@implements(np.searchsorted)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array | None = None) -> Array:
    real = "f" in (a.dtype.kind, v.dtype.kind) and "c" not in (a.dtype.kind, v.dtype.kind)
    if sorter is not None or side not in ("left", "right") or a.ndim != 1 or not real:
        return as_it_stands(np.searchsorted, a, v, side, sorter)
    common = np.promote_types(a.dtype, v.dtype)
    return SEARCH(cast(a, common), cast(v, common), right=side == "right")


_position_of(np.argmax, ARGMAX)
_position_of(np.argmin, ARGMIN)
_position_of(np.nanargmax)
_position_of(np.nanargmin)
implements(np.argpartition)(functools.partial(as_it_stands, np.argpartition))
