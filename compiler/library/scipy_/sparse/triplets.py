"""A sparse matrix of traced values, as rows, columns and values. Values in the same place add up."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import ShapeLike
from gradfuse.compiler.library.scipy_._stand_in import StandIn, intercept
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, asarray, cast, concrete, full, is_traced, operand, promote
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current


class DenseMatrix(StandIn):
    """What the matrix classes give as an `np.matrix`. It cannot pass for an array, whose operators differ."""

    __slots__ = ("A",)
    _noun, _advice = "an np.matrix", "Convert it with np.asarray() first."

    def __init__(self, array: Array) -> None:
        self.A = array

    def _is(self, cls: type) -> bool:
        return issubclass(np.matrix, cls)

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: DenseMatrix(self.A.T))
    shape = property(lambda self: self.A.shape)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = StandIn._no_operator
    __truediv__ = __rtruediv__ = __neg__ = __getitem__ = StandIn._no_operator


for _function in np.asarray, np.array, np.ravel:
    intercept(_function, DenseMatrix, lambda m, *args, _f=_function, **kwargs: table.call(_f, m.A, *args, **kwargs))


def is_sparse(value: object) -> bool:
    return isinstance(value, Triplets) or scipy.sparse.issparse(value)


def _totals(shape: ShapeLike, values: Array, *places: Array) -> Array:
    return SCATTER(full(shape, 0, values.dtype), values, *places, axis=0, add=True)


def _banded_product(bands: Array, offsets: list[int], x: Array) -> Array:
    before, after = max(-offsets[0], 1), max(offsets[-1], 1)
    padded = np.concatenate([np.zeros(before, x.dtype), x, np.zeros(after, x.dtype)])
    return functools.reduce(operator.add, (bands[i] * padded[before + k :][: len(x)] for i, k in enumerate(offsets)))


class Triplets(StandIn):
    """`legacy` marks the matrix classes, for which `*` is the matrix product. The storage format is not kept."""

    __slots__ = ("_values", "_rows", "_columns", "shape", "_legacy")
    _noun, _advice = "a sparse matrix", "Build a new one from (data, (row, col)), or make it dense with toarray()."
    ndim = 2

    def __init__(self, values: Array, rows: Any, columns: Any, shape: Any, legacy: bool) -> None:
        self._values, self.shape, self._legacy = values, tuple(map(operator.index, shape)), legacy
        self._rows, self._columns = asarray(rows, np.intp).copy(), asarray(columns, np.intp).copy()

    @staticmethod
    def of(matrix: Any) -> Triplets:
        if isinstance(matrix, Triplets):
            return matrix
        if matrix.ndim != 2:
            raise ShapeError(f"a sparse array of shape {matrix.shape} cannot hold traced values", "Give it two axes.")
        hooks.note_arguments(matrix)
        coo = matrix.tocoo(copy=True)
        return Triplets(asarray(coo.data), coo.row, coo.col, coo.shape, scipy.sparse.isspmatrix(matrix))

    def _is(self, cls: type) -> bool:
        if hasattr(cls, "tocsr"):
            raise self._refused("a test of its format")
        return issubclass(scipy.sparse.spmatrix if self._legacy else scipy.sparse.sparray, cls)

    def _with(self, values: Array) -> Triplets:
        return Triplets(values, self._rows, self._columns, self.shape, self._legacy)

    def _dense(self, array: Array) -> Any:
        return DenseMatrix(array) if self._legacy else array

    def copy(self) -> Triplets:
        return self._with(self._values.copy())

    def astype(self, dtype: npt.DTypeLike) -> Triplets:
        if np.dtype(dtype).kind not in "fc":  # repeated places would be rounded one by one
            raise self._refused(f"conversion to {np.dtype(dtype)}")
        return self._with(self._values.astype(dtype))

    def tocsr(self, copy: bool = False) -> Triplets:
        return self.copy()

    tocsc = tocoo = todia = tolil = todok = tocsr

    def tobsr(self, blocksize: object = None, copy: bool = True) -> Triplets:
        return self.copy()

    def asformat(self, format: str | None, copy: bool = False) -> Triplets:
        return self.copy()

    def transpose(self) -> Triplets:
        return Triplets(self._values, self._columns, self._rows, self.shape[::-1], self._legacy)

    T = property(transpose)
    dtype = property(lambda self: self._values.dtype)

    def toarray(self) -> Array:
        return _totals(self.shape, self._values, self._rows, self._columns)

    def todense(self) -> Any:
        return self._dense(self.toarray())

    def diagonal(self, k: int = 0) -> Array:
        length = min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0))
        if length <= 0:
            return full(0, 0, self.dtype)
        places = np.where(self._columns - self._rows == k, np.minimum(self._rows, self._columns), length)
        return _totals(length + 1, self._values, places)[:length]

    def sum(self, axis: int | None = None) -> Any:
        if axis is None:
            return self._values.sum()
        axis = as_axis(axis, 2)
        values = cast(self._values, self._values.sum().dtype)
        totals = _totals(self.shape[1 - axis], values, self._rows if axis else self._columns)
        return DenseMatrix(np.expand_dims(totals, axis)) if self._legacy else totals

    def __add__(self, other: object) -> Any:
        if isinstance(other, int | float) and other == 0:  # where `sum` starts
            return self.copy()
        other = Triplets.of(other) if is_sparse(other) else asarray(other)
        if other.shape != self.shape:
            raise self._refused(f"adding shape {other.shape} to its {self.shape}")
        if not isinstance(other, Triplets):
            return self._dense(self.toarray() + other)
        pairs = (self._values, other._values), (self._rows, other._rows), (self._columns, other._columns)
        values, rows, columns = map(np.concatenate, pairs)
        return Triplets(values, rows, columns, self.shape, self._legacy)

    def __radd__(self, other: object) -> Any:
        return Triplets.of(other) + self if is_sparse(other) else self + other

    def __neg__(self) -> Triplets:
        return self._with(-self._values)

    def __sub__(self, other: Any) -> Any:
        return self + -(Triplets.of(other) if is_sparse(other) else other)

    def __rsub__(self, other: object) -> Any:
        return (-self).__radd__(other)

    def _scalar(self, other: object) -> Any:
        if is_sparse(other) or operand(other).ndim:
            raise self._refused("an elementwise product or quotient with an array")
        return operand(other) if is_traced(other) else other

    def _star_is_matmul(self, other: object) -> bool:
        return self._legacy and (is_sparse(other) or operand(other).ndim > 0)

    def __mul__(self, other: object) -> Any:
        return self @ other if self._star_is_matmul(other) else self._with(self._values * self._scalar(other))

    def __rmul__(self, other: object) -> Any:
        if is_sparse(other):
            return Triplets.of(other) * self
        return self.__rmatmul__(other) if self._star_is_matmul(other) else self * other

    def __truediv__(self, other: object) -> Triplets:
        values = cast(self._values, np.promote_types(self.dtype, np.float64))  # as SciPy does
        return self._with(values / self._scalar(other))

    def _sparse_product(self, other: Triplets) -> Triplets:
        """One term for each pair of entries that meet. That count is a shape, so the patterns must be known."""
        inner, meets = (concrete(x, "a sparsity pattern") for x in (self._columns, other._rows))
        order = np.argsort(meets, kind="stable")
        first, last = (np.searchsorted(meets[order], inner, side) for side in ("left", "right"))
        counts = last - first
        mine = np.repeat(np.arange(len(inner)), counts)
        theirs = order[np.arange(len(mine)) + (last - np.cumsum(counts))[mine]]
        values, shape = self._values[mine] * other._values[theirs], (self.shape[0], other.shape[1])
        return Triplets(values, self._rows[mine], other._columns[theirs], shape, self._legacy)

    def __matmul__(self, other: object) -> Any:
        other = Triplets.of(other) if is_sparse(other) else asarray(other)
        if other.ndim not in (1, 2) or not sizes.agree(self.shape[1], other.shape[0]):
            raise ShapeError(f"a sparse matrix of shape {self.shape} does not line up with shape {other.shape}")
        if isinstance(other, Triplets):
            return self._sparse_product(other)
        values, x = promote(self._values, other)
        terms = (values if x.ndim == 1 else values[:, None]) * x[self._columns]
        return _totals((self.shape[0], *x.shape[1:]), terms, self._rows)

    def for_products(self) -> Callable[[Array], Array]:
        """The product of a square matrix with a vector, in a form that is worth preparing if there are many."""
        trace, n = current(), self.shape[0]
        if not all(trace.is_constant(x.node) for x in (self._rows, self._columns)) or not self._values.size:
            return self.__matmul__
        rows, columns = (concrete(x, "a sparsity pattern") for x in (self._rows, self._columns))
        places, entry = np.unique(rows * n + columns, return_inverse=True)
        offsets, diagonal = np.unique(columns - rows, return_inverse=True)
        if len(offsets) <= tuning.MOST_DIAGONALS and len(offsets) * n <= 3 * len(places):
            bands = _totals(len(offsets) * n, self._values, diagonal * n + rows).reshape(-1, n)
            return lambda x: _banded_product(bands, offsets.tolist(), x)
        # Else each row's entries go side by side, and short rows are filled with zeros.
        rank = np.arange(len(places)) - np.searchsorted(places // n, places // n)
        if (width := int(rank.max()) + 1) * n > 3 * len(places):
            return self.__matmul__
        read = np.tile(np.arange(n), (width, 1))
        read[rank, places // n] = places % n
        entries = _totals(width * n, self._values, rank[entry] * n + rows).reshape(width, n)
        return lambda x: np.sum(entries * x[read], 0)

    def __rmatmul__(self, other: object) -> Any:
        return Triplets.of(other) @ self if is_sparse(other) else (self.T @ asarray(other).T).T

    def dot(self, other: object) -> Any:
        return self @ other if is_sparse(other) or operand(other).ndim else self * other

    # SciPy would scale the array that the matrix was built from, and every matrix that shares it.
    __imul__ = __itruediv__ = __getitem__ = StandIn._no_operator


for _method in Triplets.__rmul__, Triplets.__rmatmul__:  # a traced array looks these up for anything sparse
    table.register(_method, _method)
table.register(scipy.sparse.issparse, lambda x: is_sparse(x))
table.register(scipy.sparse.isspmatrix, lambda x: isinstance(x, Triplets) and x._legacy)
for _format in "bsr", "coo", "csc", "csr", "dia", "dok", "lil":
    table.register(
        getattr(scipy.sparse, f"isspmatrix_{_format}"),
        lambda x: isinstance(x, Triplets) and x._is(scipy.sparse.csr_matrix),
    )
