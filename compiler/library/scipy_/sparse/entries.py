"""Arithmetic on vectors of entries. It is all gathers and scatters, which have derivatives, batch and fuse in C."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import ShapeLike
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.tracing.define import asarray, full, promote


def totals(shape: ShapeLike, values: Array, *places: Array) -> Array:
    """A dense array, with the sum of the values that land on each position."""
    return SCATTER(full(shape, 0, values.dtype), values, *places, axis=0, add=True)


def picked(values: Array, places: Array) -> Array:
    """A new array of `values[places]` for plain places, where -1 stands for a zero."""
    if places.shape == values.shape and np.array_equal(places, np.arange(len(places))):
        return values.copy()
    if (absent := places < 0).all():
        return full(places.shape, 0, values.dtype)
    return np.where(absent, values.dtype.type(0), values[np.maximum(places, 0)]) if absent.any() else values[places]


def summed(size: int, values: Array, places: Array) -> Array:
    """`totals` for plain places. It is a gather if none is repeated."""
    source = np.full(size, -1)
    source[places] = np.arange(len(places))
    return picked(values, source) if np.count_nonzero(source >= 0) == len(places) else totals(size, values, places)


def product(values: Array, rows: Array, columns: Array, height: int, x: Array) -> Array:
    """A sparse matrix times a dense vector or matrix."""
    values, x = promote(values, x)
    return totals((height, *x.shape[1:]), (values if x.ndim == 1 else values[:, None]) * x[columns], rows)


def _banded_product(bands: Array, offsets: list[int], x: Array) -> Array:
    before, after = max(-offsets[0], 1), max(offsets[-1], 1)
    padded = np.concatenate([np.zeros(before, x.dtype), x, np.zeros(after, x.dtype)])
    return functools.reduce(operator.add, (bands[i] * padded[before + k :][: len(x)] for i, k in enumerate(offsets)))


def prepared_product(values: Array, rows: Array, columns: Array, n: int) -> Callable[[Array], Array]:
    """The product of a square matrix with a vector, in a form that is worth preparing if there are many."""

    def general(x: Array) -> Array:
        return product(values, rows, columns, n, asarray(x))

    if not isinstance(rows, np.ndarray) or not rows.size:
        return general
    places, entry = np.unique(rows * n + columns, return_inverse=True)
    offsets, diagonal = np.unique(columns - rows, return_inverse=True)
    if len(offsets) <= tuning.MOST_DIAGONALS and len(offsets) * n <= 3 * len(places):
        bands = totals(len(offsets) * n, values, diagonal * n + rows).reshape(-1, n)
        return lambda x: _banded_product(bands, offsets.tolist(), x)
    # Else each row's entries go side by side, and short rows are filled with zeros.
    rank = np.arange(len(places)) - np.searchsorted(places // n, places // n)
    if (width := int(rank.max()) + 1) * n > 3 * len(places):
        return general
    read = np.tile(np.arange(n), (width, 1))
    read[rank, places // n] = places % n
    entries = totals(width * n, values, rank[entry] * n + rows).reshape(width, n)
    return lambda x: np.sum(entries * x[read], 0)
