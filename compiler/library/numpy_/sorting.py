"""Sorting, as a gather at the positions that put an array in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.ops.order import ARGPARTITION, ARGSORT
from gradfuse.compiler.tracing.define import as_shape, assign, cast, implements, writable


def _rearranged(a: Array, axis: int | None, order: Any, positions: Any, **params: object) -> Array:
    if order is not None:
        raise unhandled("sorting", "order=")
    a, axis = (a.reshape(-1), 0) if axis is None else (a, axis)
    rows = np.swapaxes(a, axis, -1)
    return np.swapaxes(np.take_along_axis(rows, positions(rows, **params), -1), axis, -1)


# The methods work in place. They come first, or the functions of the same names would be registered for them.
@implements(np.ndarray.sort)
def sort_in_place(a: Any, axis: int = -1, kind: Any = None, order: Any = None, *, stable: object = None) -> None:
    assign(a, sort(writable(a), axis, kind, order, stable=stable))


@implements(np.ndarray.partition)
def partition_in_place(a: Any, kth: Any, axis: int = -1, kind: str = "introselect", order: Any = None) -> None:
    assign(a, partition(writable(a), kth, axis, kind, order))


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Array:
    np.sort([], kind=kind, stable=stable)  # NumPy's own check of the options
    # Ties keep their order on every machine. Splitting them would spoil second derivatives, as of sum(sort(x)**2).
    return _rearranged(a, axis, order, ARGSORT, kind="stable")


@implements(np.argsort)
def argsort(a: Array, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Array:
    np.argsort([], kind=kind, stable=stable)
    if order is not None or not a.ndim or kind not in (None, "quicksort", "stable", "mergesort"):
        return as_it_stands(np.argsort, a, axis, kind, order)
    rows, axis = (a.reshape(-1), 0) if axis is None else (np.swapaxes(a, axis, -1), axis)
    steady = {"kind": "stable"} if stable or kind in ("stable", "mergesort") else {}
    return np.swapaxes(ARGSORT(rows, **steady), axis, -1)


@implements(np.partition)
def partition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Array:
    np.partition([0], 0, kind=kind)  # type: ignore[call-overload]
    ranks, size = as_shape(kth), a.size if axis is None else np.swapaxes(a, axis, -1).shape[-1]
    if isinstance(size, int) and a.size != 0 and any(isinstance(k, int) and not -size <= k < size for k in ranks):
        raise ShapeError(f"kth={kth} is out of bounds for an axis of size {size}", "Check kth.")
    return _rearranged(a, axis, order, ARGPARTITION, kth=ranks[0] if len(ranks) == 1 else ranks)


@implements(np.sort_complex)
def sort_complex(a: Array) -> Array:
    return cast(sort(a), np.sort_complex(np.zeros(1, a.dtype)).dtype)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    return as_it_stands(np.lexsort, keys, axis)
