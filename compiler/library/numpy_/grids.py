"""Evenly spaced values, grids, index arrays, and `np.r_` and its kin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.creation import arange
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import (
    Operand,
    as_shape,
    as_size,
    asarray,
    cast,
    implements,
    is_traced,
    operand,
    result_type,
)
from gradfuse.compiler.tracing.trace import current


def _along(values: Array, axis: int, ndim: int) -> Array:
    return values[(*[None] * axis, slice(None), *[None] * (ndim - 1 - axis))]


@implements(np.linspace)
def linspace(
    start: Operand,
    stop: Operand,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: npt.DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Any:
    num = as_size(num)
    if isinstance(num, int) and num < 0:
        raise ShapeError(f"the number of samples, {num}, cannot be negative", "Check the count.")
    start, stop = (asarray(end, result_type(start, stop, 1.0)) for end in (start, stop))
    gaps, span = num - 1 if endpoint else num, stop - start
    counts = _along(arange(num), 0, span.ndim + 1)
    step = span / sizes.larger(gaps, 1)
    values = cast(counts, span.dtype) * step + start
    if endpoint:  # exactly the end, whatever the rounding
        values = np.where(counts == sizes.larger(gaps, 1), stop, values)
    if dtype is not None:
        values = cast(np.floor(values) if np.issubdtype(dtype, np.integer) else values, dtype)
    values = np.moveaxis(values, 0, axis)
    if not retstep:
        return values
    return values, (step if gaps > 0 else np.nan) if isinstance(gaps, int) else np.where(gaps > 0, step, np.nan)


@implements(np.logspace)
def logspace(
    start: Operand,
    stop: Operand,
    num: Any = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: npt.DTypeLike | None = None,
    axis: int = 0,
) -> Array:
    if np.ndim(base):
        ndim = max(start.ndim, stop.ndim, base.ndim)
        start, stop, base = (asarray(x)[(None,) * (ndim - x.ndim)] for x in (start, stop, base))
        base = np.expand_dims(base, axis)
    return asarray(np.power(base, linspace(start, stop, num, endpoint, axis=axis)), dtype)


@implements(np.geomspace)
def geomspace(
    start: Array, stop: Array, num: Any = 50, endpoint: bool = True, dtype: npt.DTypeLike | None = None, axis: int = 0
) -> Array:
    num = as_size(num)
    current().guard(((start != 0) & (stop != 0)).all().node, True, "a geometric sequence cannot include zero")
    working = np.result_type(start.dtype, stop.dtype, np.float64 if dtype is None else dtype, 1.0)
    start, stop = cast(start, working), cast(stop, working)
    sign = np.sign(start)
    values = sign * logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    counts = _along(arange(num), 0, values.ndim)
    values = np.where(counts == 0, start, np.where(counts == num - 1, stop, values) if endpoint else values)
    return asarray(np.moveaxis(values, 0, axis), dtype)


@implements(np.meshgrid, view=True)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"indexing={indexing!r} is neither 'xy' nor 'ij'", "Check the call.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids: Any = [_along(asarray(x).reshape(-1), axis, len(xi)) for x, axis in zip(xi, axes)]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Array, ...]:
    arrays = [asarray(a if is_traced(a) or np.size(a) else np.asarray(a, np.intp)) for a in args]
    if any(a.ndim != 1 for a in arrays):
        raise ShapeError("np.ix_ takes one-dimensional indices")
    return tuple(_along(np.flatnonzero(a) if a.dtype == bool else a, i, len(args)) for i, a in enumerate(arrays))


@implements(np.indices)
def indices(dimensions: Any, dtype: npt.DTypeLike = int, sparse: bool = False) -> Any:
    grids = meshgrid(*[arange(size, dtype=dtype) for size in as_shape(dimensions)], sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: npt.DTypeLike = float) -> Array:
    return cast(arange(as_size(N))[:, None] + k >= arange(as_size(N if M is None else M)), dtype)


def _square(arr: Array, ndim: int | None) -> sizes.Shape:
    shape: sizes.Shape = asarray(arr).shape
    if len(shape) != ndim if ndim else len(shape) < 2 or not all(sizes.agree(size, shape[0]) for size in shape):
        raise ShapeError(f"an array of shape {shape} has no such indices")
    return shape


def _triangle_indices(function: Callable[..., Array], from_array: Any, mask: Any) -> None:
    def by_size(n: Any, k: Any = 0, m: Any = None) -> Any:
        return np.nonzero(mask(n, m, k)) if is_traced((n, k, m)) else function(n, k, m)

    def by_array(arr: Array, k: Any = 0) -> Any:
        rows, columns = _square(arr, 2)
        return by_size(rows, k, columns)

    table.register(function, by_size)
    table.register(from_array, by_array)


def _diag_indices(n: Any, ndim: int = 2) -> Any:
    return (arange(as_size(n)),) * ndim if is_traced(n) else np.diag_indices(n, ndim)


_triangle_indices(np.tril_indices, np.tril_indices_from, lambda n, m, k: tri(n, m, k, bool))
_triangle_indices(np.triu_indices, np.triu_indices_from, lambda n, m, k: ~tri(n, m, k - 1, bool))
table.register(np.diag_indices, _diag_indices)
table.register(np.diag_indices_from, lambda arr: _diag_indices(_square(arr, None)[0], arr.ndim))


def _range_of(key: slice) -> Array:
    """What a slice stands for in `np.r_` and `np.mgrid`: an imaginary step is a count."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if not is_traced(key):
        return asarray(np.r_[key])
    if operand(step).dtype.kind == "c":
        return linspace(start, key.stop, int(abs(step)))
    return arange(start, key.stop, step)


def _joined(joiner: Any, key: Any) -> Array:
    """`np.r_[key]` and `np.c_[key]`."""
    items = list(key) if isinstance(key, tuple) else [key]
    axis, ndmin, place = joiner.axis, joiner.ndmin, joiner.trans1d
    if items and isinstance(items[0], str):
        directive = items.pop(0)
        if directive in ("r", "c"):
            raise unhandled("numpy.r_", f"the directive {directive!r}, which makes an np.matrix")
        given = [int(word) for word in directive.split(",")]
        axis, ndmin, place = given + [axis, ndmin, place][len(given) :]
    parts = [_range_of(item) if isinstance(item, slice) else operand(item) for item in items]
    dtype, arrays = result_type(*parts), []
    for part in parts:
        extra = max(ndmin - part.ndim, 0)
        before = place + extra + 1 if place < 0 else place
        arrays.append(asarray(cast(part, dtype))[(*[None] * min(before, extra), ..., *[None] * (extra - before))])
    return np.concatenate(arrays, axis)


def _grid(grid: Any, key: Any) -> Any:
    """`np.mgrid[key]` and `np.ogrid[key]`."""
    if isinstance(key, slice):
        return _range_of(key)
    numbers = [operand(n) for item in key for n in (item.start, item.stop, item.step) if n is not None]
    dtype = result_type(0, *[1.0 if n.dtype.kind == "c" else n for n in numbers])
    grids = meshgrid(*[cast(_range_of(item), dtype) for item in key], sparse=grid.sparse, indexing="ij")
    return grids if grid.sparse else np.stack(grids)


table.register(type(np.r_).__getitem__, _joined)
table.register(type(np.mgrid).__getitem__, _grid)
