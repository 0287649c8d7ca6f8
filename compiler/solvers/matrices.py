"""A square Jacobian, and linear systems that are made of it: dense, within a band, or sparse.

Such a system has k equations for each unknown, side by side. Its matrix has a k by k block for each of the Jacobian's
entries, and one more block all along the diagonal.
"""

from __future__ import annotations

import contextlib

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff.jacobians import differentiated
from gradfuse.compiler.autodiff.sparsity import colouring, compression
from gradfuse.compiler.autodiff.sparsity.dependence import DensityError, Matrix
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.ops.linalg import factors
from gradfuse.compiler.ops.linalg.sparse import SPARSE_SOLVE
from gradfuse.compiler.solvers.functions import Function, Map, jacobian
from gradfuse.compiler.tracing.define import asarray, full


class Matrices:
    """The dense form."""

    def jacobian(self, function: Map, x: Array) -> Array:
        return jacobian(function, x)

    def factored(self, blocks: Array, diagonal: Array, transposed: bool = False) -> Array:
        n, k = blocks.shape[0], blocks.shape[-1]
        whole = np.moveaxis(blocks, 2, 1) + np.eye(n, like=blocks)[:, None, :, None] * diagonal[:, None, :]
        return factors.factored(whole.reshape(n * k, n * k).T if transposed else whole.reshape(n * k, n * k))

    def solved(self, factored: Array, rows: Array) -> Array:
        return factors.SUBSTITUTE(factored, rows)


class _Sparse(Matrices):
    """The Jacobian is its entries alone. SuperLU factorises on the first solve, and keeps the factors."""

    def __init__(self, pattern: Matrix) -> None:
        self._pattern, self._colours, self._n = pattern, colouring.general(pattern), pattern.shape[0]

    def jacobian(self, function: Map, x: Array) -> Array:
        return compression.entries_of(differentiated(function, [x], {}, 0, False), self._colours)

    def _places(self, k: int, transposed: bool, rank: Array) -> tuple[Array, Array]:
        """The row and the column of each element of each block, if the unknowns are put in this order."""
        rows, columns = (np.concatenate([rank[x], rank])[:, None, None] * k for x in colouring.entries(self._pattern))
        rows, columns = np.broadcast_arrays(rows + np.arange(k)[:, None], columns + np.arange(k))
        return (columns.ravel(), rows.ravel()) if transposed else (rows.ravel(), columns.ravel())

    def _values(self, blocks: Array, diagonal: Array) -> Array:
        return np.concatenate([blocks, full((self._n, *diagonal.shape), diagonal, float)]).ravel()

    def factored(self, blocks: Array, diagonal: Array, transposed: bool = False) -> Array:
        rows, columns = self._places(blocks.shape[-1], transposed, np.arange(self._n))
        return np.stack([self._values(blocks, diagonal), asarray(columns, float), asarray(rows, float)])

    def solved(self, factored: Array, rows: Array) -> Array:
        """As the transpose of the transpose, since no factors are kept for a backward pass once that has begun."""
        at, b = factored[1:].astype(np.int32), rows.reshape(-1, rows.shape[-1]).T
        return SPARSE_SOLVE(factored[0], at[0], at[1], b, transposed=True, options=(), warns=False).T.reshape(
            rows.shape
        )


class _Banded(_Sparse):
    def __init__(self, pattern: Matrix, order: Array, reach: int) -> None:
        super().__init__(pattern)
        self._order, self._rank, self._reach = order, np.argsort(order), reach

    def factored(self, blocks: Array, diagonal: Array, transposed: bool = False) -> Array:
        k = blocks.shape[-1]
        (rows, columns), reach = self._places(k, transposed, self._rank), (self._reach + 1) * k - 1
        width = 3 * reach + 1  # with room for what pivoting moves in
        places = columns * width + 2 * reach + rows - columns
        bands = SCATTER(full(self._n * k * width, 0.0), self._values(blocks, diagonal), places, axis=0, add=True)
        return factors.BAND_DECOMPOSE(bands.reshape(-1, width))

    def solved(self, factored: Array, rows: Array) -> Array:
        k = rows.shape[-1] // self._n
        there, back = ((order[:, None] * k + np.arange(k)).ravel() for order in (self._order, self._rank))
        return factors.BAND_SUBSTITUTE(factored, rows[..., there])[..., back]


DENSE = Matrices()


def matrices_of(function: Function) -> Matrices:
    """The best form for a function's Jacobian in its last argument. Only the user's trace knows its index arrays."""
    x, source = function.arguments[-1], len(function.arguments) - 1
    if x.dtype.kind == "c" or not sizes.is_static(x.shape) or (n := x.type.elements) < tuning.SPARSE_UNKNOWNS:
        return DENSE
    captures = [*[None] * len(function.arguments), *(capture.node for capture in function.captures)]
    with contextlib.suppress(DensityError):
        pattern = compression.pattern_in(function.graph, [source], captures, n * min(n // 8, tuning.SPARSE_ROW))
        pattern = (pattern + scipy.sparse.eye_array(n, dtype=bool)).tocsr().sorted_indices()
        order = csgraph.reverse_cuthill_mckee(pattern)
        reach = int(np.max(abs(np.subtract(*(np.argsort(order)[at] for at in pattern.nonzero())))))
        return _Banded(pattern, order, reach) if n * reach**2 <= tuning.BAND_PRODUCTS else _Sparse(pattern)
    return DENSE
