"""Squared distances between the rows of two matrices, and the condensed form of a distance matrix."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.elementwise import absorb
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.shape import CONTIGUOUS

_BLOCK = 32768  # elements of a temporary that stays in the cache


def squared_distances(a: Array, b: Array) -> Array:
    from scipy.spatial.distance import cdist

    result = np.empty((*a.shape[:-1], b.shape[-2]))
    for at in np.ndindex(a.shape[:-2]):
        cdist(a[at], b[at], "sqeuclidean", out=result[at])
    return result


def weighted_differences(w: Array, a: Array, b: Array) -> Array:
    """The sum over j of w[i, j] * (a[i] - b[j]). Two matrix products would cancel where points are close."""
    result, columns = np.empty(a.shape), np.ascontiguousarray(b.mT)[..., None, :, :]
    step = 1 + _BLOCK // max(b.size, 1)
    for start in range(0, a.shape[-2], step):
        rows = slice(start, start + step)
        differences, weights = a[..., rows, :, None] - columns, np.ascontiguousarray(w[..., rows, None, :])
        total = np.vecdot(differences, weights)
        if np.isnan(total).any():  # a weight of 0 silences inf and NaN
            total = np.vecdot(np.where(weights == 0, 0, differences), weights)
        result[..., rows, :] = total
    return result


def _differences(a: Array, b: Array) -> Array:
    """With b's rows innermost, where they fill the vectors."""
    return a[..., :, :, None] - CONTIGUOUS(b.mT)[..., None, :, :]


def _squared_distances_vjp(i: int, g: Array, out: Array, a: Array, b: Array) -> Array:
    return 2 * (WEIGHTED_DIFFERENCES(g.mT, b, a) if i else WEIGHTED_DIFFERENCES(g, a, b))


def _weighted_differences_vjp(i: int, g: Array, out: Array, w: Array, a: Array, b: Array) -> Array:
    if i == 0:
        return np.sum(g[..., None, :] * (a[..., None, :] - b[..., None, :, :]), -1)
    return g * w.sum(-1, keepdims=True) if i == 1 else -(w.mT @ g)


def above_diagonal(square: Array) -> Array:
    """The elements above the diagonal, row by row."""
    return square[..., ~np.tri(square.shape[-1], dtype=bool)]


def from_above_diagonal(values: Array, n: int) -> Array:
    """The n by n matrix that has `values` above its diagonal, and zeros elsewhere."""
    square = np.zeros((*values.shape[:-1], n, n), values.dtype)
    square[..., ~np.tri(n, dtype=bool)] = values
    return square


def _scattered(values: Array, n: Dim) -> Array | None:
    if not isinstance(n, int):
        return None
    zeros = np.zeros_like(values, shape=(*values.shape[:-1], n, n))
    return SCATTER(zeros, values, *np.triu_indices(n, 1), axis=values.ndim - 1, add=False)


# These two take float64, which is all that SciPy's distances return.
SQUARED_DISTANCES = Kernel(
    squared_distances,
    lambda a, b: Type((*a.shape[:-1], b.shape[-2]), a.dtype),
    _squared_distances_vjp,
    core=(2, 2),
    squared_distance=True,
    written_out=lambda a, b: np.square(_differences(a, b)).sum(-2),
)
WEIGHTED_DIFFERENCES = Kernel(
    weighted_differences,
    lambda w, a, b: a,
    _weighted_differences_vjp,
    core=(2, 2, 2),
    written_out=lambda w, a, b: absorb(w[..., None, :], _differences(a, b)).sum(-1),
)
ABOVE_DIAGONAL: Kernel = Kernel(
    above_diagonal,
    lambda x: Type((*x.shape[:-2], x.shape[-1] * (x.shape[-1] - 1) // 2), x.dtype),
    lambda i, g, out, x: FROM_ABOVE_DIAGONAL(g, n=x.shape[-1]),
    core=(2,),
    discards=True,
    written_out=lambda x: x[..., *np.triu_indices(x.shape[-1], 1)] if isinstance(x.shape[-1], int) else None,
)
FROM_ABOVE_DIAGONAL: Kernel = Kernel(
    from_above_diagonal,
    lambda x, n: Type((*x.shape[:-1], n, n), x.dtype),
    lambda i, g, out, x, n: ABOVE_DIAGONAL(g),
    core=(1,),
    written_out=_scattered,
)
