"""Distinct values, set operations, and other results whose length depends on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.ops.order import ARGSORT, EVEN_TIES
from gradfuse.compiler.tracing.define import as_axes, full, implements


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Equal elements share their value's gradient. Equal rows leave it to the first."""
    flat = axis is None or ar.ndim == 1
    items = ar.reshape(-1) if axis is None else np.moveaxis(ar, axis, 0)
    count = items.shape[0]
    if flat:
        order = ARGSORT(items, kind="stable")
        ordered = EVEN_TIES(items[order])
    else:
        order = as_it_stands(np.lexsort, items.reshape(count, sizes.count(items.shape[1:])).T[::-1])
        ordered = items[order]
    before = np.roll(ordered, 1, 0)
    new = np.any(ordered != before, tuple(range(1, items.ndim)))
    if flat and equal_nan and ar.dtype.kind in "fc":
        new = new & ~np.isnan(before)
    new = new | (np.arange(count, like=ar) == 0)
    starts = np.flatnonzero(new)

    results = [np.moveaxis(ordered[starts], 0, axis or 0)]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        inverse = full(count, 0, np.intp)
        inverse[order] = np.cumsum(new) - 1
        results.append(inverse.reshape(ar.shape) if axis is None else inverse)
    if return_counts:
        ends = np.roll(starts, -1)
        results.append(np.where(ends == 0, count, ends) - starts)
    return tuple(results) if len(results) > 1 else results[0]


def _standard(function: Callable[..., Array], *wanted: str) -> None:
    record = type(function([0]))

    @implements(function)
    def distinct(x: Array) -> Any:
        result = unique(x, equal_nan=False, **{f"return_{name}": True for name in wanted})
        return record(*result) if wanted else result


_standard(np.unique_values)
_standard(np.unique_counts, "counts")
_standard(np.unique_inverse, "inverse")
_standard(np.unique_all, "index", "inverse", "counts")


@implements(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Array:
    return unique(np.concatenate([ar1, ar2], None))


@implements(np.intersect1d)
def intersect1d(ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (first, in_first), (second, in_second) = unique(ar1, True), unique(ar2, True)
    both = np.flatnonzero(np.isin(first, second))
    values = first[both].astype(np.result_type(ar1, ar2))
    return (values, in_first[both], in_second[np.searchsorted(second, values)]) if return_indices else values


@implements(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    values = ar1.reshape(-1) if assume_unique else unique(ar1)
    return values[~np.isin(values, ar2)]


@implements(np.setxor1d)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    return np.sort(np.concatenate([setdiff1d(ar1, ar2, assume_unique), setdiff1d(ar2, ar1, assume_unique)]))


@implements(np.argwhere)
def argwhere(a: Array) -> Array:
    return np.stack(np.nonzero(a), -1) if a.ndim else argwhere(a[None])[:, :0]


@implements(np.trim_zeros, view=True)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    trim = trim.lower()
    if trim not in ("f", "b", "fb", "bf"):
        raise ShapeError(f"trim cannot be {trim!r}", "Pass 'f', 'b' or 'fb'.")
    key = [slice(None)] * filt.ndim
    for along in as_axes(axis, filt.ndim):
        used = np.any(filt, tuple(i for i in range(filt.ndim) if i != along))
        # The length of a mask's positions is a size, so the result can be a view, as it is in NumPy.
        start = np.flatnonzero(used.cumsum() == 0).size if "f" in trim else None
        key[along] = slice(start, np.flatnonzero(used[::-1].cumsum()).size if "b" in trim else None)
    return filt[tuple(key)]
