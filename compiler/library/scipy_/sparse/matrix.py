"""A sparse array or matrix of traced values, in any of SciPy's formats: its arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import scipy.sparse

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_._stand_in import intercept
from gradfuse.compiler.library.scipy_.sparse import entries
from gradfuse.compiler.library.scipy_.sparse.dense import DenseMatrix
from gradfuse.compiler.library.scipy_.sparse.entries import picked, summed, totals
from gradfuse.compiler.library.scipy_.sparse.indexing import Indexed
from gradfuse.compiler.library.scipy_.sparse.pattern import FORMATS, Pattern, Plain, meetings
from gradfuse.compiler.library.scipy_.sparse.stored import as_dense, is_sparse, quietly
from gradfuse.compiler.ops.segments import extreme_at
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axes, as_axis, asarray, cast, is_traced, operand

# Functions that are 0 at 0, which SciPy's matrices have as methods.
ENTRYWISE = (
    "arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh sqrt tan tanh trunc"
)


def is_number(value: object) -> bool:
    return not is_sparse(value) and not isinstance(value, DenseMatrix | np.matrix) and not operand(value).ndim


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(self: SparseMatrix, *args: object) -> NoReturn:
        raise self._refused(what)

    return refuse


class SparseMatrix(Indexed):
    __slots__ = ()

    def _entrywise(self, function: Callable[[Array], Array]) -> SparseMatrix:
        return self.canonical().mapped(function)

    def _at(self, pattern: Pattern) -> Array:
        """Its value at each position of a pattern, to whose shape it is broadcast."""
        own, coords = self.distinct(), pattern.coords[len(pattern.shape) - self.ndim :]
        places = own.pattern.find(tuple(axis * (length > 1) for axis, length in zip(coords, self.shape)))
        return _laid_out(pattern, picked(own._values, places))

    def _combined(self, other: SparseMatrix, layout: Callable[[Plain, Plain], Plain], ufunc: np.ufunc) -> SparseMatrix:
        """An elementwise function of two sparse matrices. `layout` gives its pattern."""
        with quietly():
            pattern, _ = Pattern.split(layout(self.pattern.ones(), other.pattern.ones()))
        return SparseMatrix(pattern, ufunc(self._at(pattern), other._at(pattern)))

    def __add__(self, other: Any) -> Any:
        if is_number(other):
            if is_traced(other) or other != 0:  # `sum` starts from 0
                raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
            return self.copy()
        if not is_sparse(other):
            return self._dense(self.toarray() + np.broadcast_to(as_dense(other), self.shape))
        if (other := SparseMatrix.of(other)).shape != self.shape:
            raise ShapeError(f"sparse matrices of shapes {self.shape} and {other.shape} cannot be added")
        if self._coords is None and other._coords is None:
            total = self._combined(other, operator.add, np.add)
            return total.todok() if self.format == "dok" else total
        if (grown := self._grown(other)) is not None:
            return grown
        values, *coords = (np.concatenate(list(map(asarray, pair))) for pair in zip(self.entries(), other.entries()))
        return self.from_entries(values, coords, self.shape, "csc" if self.format == "csc" else "csr", self.legacy)

    def __radd__(self, other: object) -> Any:
        return SparseMatrix.of(other) + self if is_sparse(other) else self + other

    def __neg__(self) -> SparseMatrix:
        return self.mapped(np.negative)

    def __sub__(self, other: Any) -> Any:
        return self + -(SparseMatrix.of(other) if is_sparse(other) else other if is_number(other) else as_dense(other))

    def __rsub__(self, other: object) -> Any:
        return (-self).__radd__(other)

    def multiply(self, other: Any) -> SparseMatrix:
        if is_number(other):
            return self.mapped(lambda values: values * other)
        if is_sparse(other):
            return self._combined(SparseMatrix.of(other), lambda a, b: a.multiply(b), np.multiply)
        dense = as_dense(other)
        lengths = tuple(map(operator.index, dense.shape))
        pattern, _ = Pattern.split(self.pattern.ones().multiply(np.broadcast_to(1.0, lengths)))
        coords = zip(pattern.coords[len(pattern.shape) - dense.ndim :], lengths)
        factors = dense[tuple(axis * (length > 1) for axis, length in coords)]
        return SparseMatrix(pattern, self._at(pattern) * _laid_out(pattern, factors))

    def __mul__(self, other: object) -> Any:
        return self @ other if self.legacy and not is_number(other) else self.multiply(other)

    def __rmul__(self, other: object) -> Any:
        if is_sparse(other):
            return SparseMatrix.of(other) * self
        return self.__rmatmul__(other) if self.legacy and not is_number(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> SparseMatrix:
        if is_sparse(other):
            raise self._refused("division by a sparse matrix, whose result is dense")
        if not is_number(other):
            return self.multiply(1 / as_dense(other))
        dtype = self.dtype if self.format in ("lil", "dok") else np.promote_types(self.dtype, np.float64)
        return self.mapped(lambda values: cast(values, dtype) / other)

    def _in_place(self, update: Callable[[Array, object], object], other: object) -> Any:
        if not is_number(other):
            return NotImplemented
        if self._log:
            self._settle()
        update(self._values, other)
        return self

    def __imul__(self, other: object) -> Any:
        return self._in_place(operator.imul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._in_place(operator.itruediv, other)

    def __iadd__(self, other: Any) -> Any:
        if self.format != "lil" or not is_sparse(other):
            return NotImplemented
        if (other := SparseMatrix.of(other)).shape != self.shape:
            raise ShapeError(f"sparse matrices of shapes {self.shape} and {other.shape} cannot be added")
        self.add_entries(*other.entries())
        return self

    def __isub__(self, other: Any) -> Any:
        return self.__iadd__(-SparseMatrix.of(other)) if is_sparse(other) else NotImplemented

    def _as_matrix(self, shape: tuple[int, int]) -> SparseMatrix:
        return self if self.ndim == 2 else self.reshape(shape)

    def _sparse_product(self, other: SparseMatrix) -> Any:
        """It has one term for each pair of entries that meet."""
        a, b = self._as_matrix((1, -1)).distinct(), other._as_matrix((-1, 1)).distinct()
        with quietly():
            pattern, _ = Pattern.split(a.pattern.ones() @ b.pattern.ones())
        (rows, inner), (meets, columns) = a.pattern.coords, b.pattern.coords
        mine, theirs = meetings(inner, meets)
        terms = picked(a._values, a.pattern.places[mine]) * picked(b._values, b.pattern.places[theirs])
        result = SparseMatrix(pattern, summed(pattern.size, terms, pattern.find((rows[mine], columns[theirs]))))
        if self.ndim == other.ndim == 1:
            return result.sum()
        return result if self.ndim == other.ndim else result.reshape(-1)

    def __matmul__(self, other: Any) -> Any:
        wraps = isinstance(other, DenseMatrix | np.matrix)
        other = SparseMatrix.of(other) if is_sparse(other) else as_dense(other)
        if self.ndim > 2 or other.ndim not in (1, 2) or not sizes.agree(self.shape[-1], other.shape[0]):
            raise ShapeError(f"a sparse matrix of shape {self.shape} does not line up with shape {other.shape}")
        if isinstance(other, SparseMatrix):
            return self._sparse_product(other)
        if self.ndim == 1:
            values, columns = self.entries()
            return values @ other[columns]
        values, rows, columns = self.entries()
        result = entries.product(values, rows, columns, self.shape[0], other)
        return self._dense(result) if wraps else result

    def __rmatmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return SparseMatrix.of(other) @ self
        return (self.T @ (other if isinstance(other, DenseMatrix | np.matrix) else asarray(other)).T).T

    def dot(self, other: object) -> Any:
        return self * other if is_number(other) else self @ other

    def for_products(self) -> Callable[[Array], Array]:
        values, rows, columns = self.entries()
        return entries.prepared_product(values, rows, columns, self.shape[0])

    def power(self, n: Array, dtype: npt.DTypeLike | None = None) -> SparseMatrix:
        if not is_number(n) or (not is_traced(n) and n == 0):
            raise NotImplementedError("the power must be a scalar other than 0")
        matrix = self.tocsr() if self.format in ("lil", "dok") else self
        return matrix._entrywise(lambda values: asarray(values, dtype) ** n)

    def matrix_power(self, power: int) -> SparseMatrix:
        if self.ndim != 2 or self.shape[0] != self.shape[1] or (power := operator.index(power)) < 0:
            raise ShapeError(f"a sparse matrix of shape {self.shape} cannot be raised to the power {power}")
        if power < 2:
            eye = scipy.sparse.eye if self.legacy else scipy.sparse.eye_array
            return self.copy() if power else SparseMatrix.of(eye(self.shape[0], dtype=self.dtype))
        half = self.matrix_power(power // 2)
        return self @ half @ half if power % 2 else half @ half  # type: ignore[no-any-return]

    def __pow__(self, n: Any) -> SparseMatrix:  # type: ignore[override]
        return self.matrix_power(n) if self.legacy else self.power(n)

    def __abs__(self) -> SparseMatrix:
        return self._entrywise(np.abs)

    def conjugate(self, copy: bool = True) -> SparseMatrix:
        return self.mapped(np.conjugate) if copy or self.dtype.kind == "c" else self

    conj = conjugate
    real = property(lambda self: self.mapped(np.real))
    imag = property(lambda self: self.mapped(np.imag))

    def getH(self) -> SparseMatrix:
        return self.transpose().conjugate()

    def asfptype(self) -> SparseMatrix:
        return self.astype(np.promote_types(self.dtype, np.float32), copy=False)

    def _bounded(self, other: Any, ufunc: np.ufunc) -> SparseMatrix:
        if is_sparse(other):
            return self._combined(SparseMatrix.of(other), operator.add, ufunc)
        if is_traced(other) or not is_number(other) or ufunc(other, 0):
            raise self._refused(f".{ufunc.__name__} with a value that could make it dense")
        return (self if self.format == "csc" else self.tocsr())._entrywise(lambda values: ufunc(values, other))

    def maximum(self, other: object) -> SparseMatrix:
        return self._bounded(other, np.maximum)

    def minimum(self, other: object) -> SparseMatrix:
        return self._bounded(other, np.minimum)

    def sum(self, axis: Any = None, dtype: npt.DTypeLike | None = None) -> Any:
        values, *coords = self.entries()
        left = [i for i in range(self.ndim) if i not in as_axes(axis, self.ndim)]
        if not left:
            return values.sum(dtype=dtype)
        values = cast(values, dtype or values.sum().dtype)
        sums = totals([self.shape[i] for i in left], values, *(coords[i] for i in left))
        return DenseMatrix(np.expand_dims(sums, 1 - left[0])) if self.legacy else sums

    def mean(self, axis: Any = None, dtype: npt.DTypeLike | None = None) -> Any:
        return (self * (1 / math.prod(self.shape[i] for i in as_axes(axis, self.ndim)))).sum(axis, dtype)

    def _extreme(self, ufunc: np.ufunc, axis: int | None) -> Any:
        """The positions with no entry count as one zero."""
        values, *coords = self.distinct().entries()
        if axis is None or self.ndim == 1:
            complete = values.size == math.prod(self.shape)
            return ufunc.reduce(values if complete else np.append(values, self.dtype.type(0)))
        lines = coords[1 - (axis := as_axis(axis, 2))]
        used, first, line, counts = np.unique(lines, return_index=True, return_inverse=True, return_counts=True)
        start = picked(values, np.where(counts == self.shape[axis], first, -1))
        others = np.setdiff1d(np.arange(len(lines)), first[counts == self.shape[axis]])
        found, length = (
            extreme_at(ufunc, start, picked(values, others), [asarray(line[others])], 0),
            self.shape[1 - axis],
        )
        at, shape = [used], [length]
        if self.legacy:
            at.insert(axis, 0 * used)
            shape.insert(axis, 1)
        return self.from_entries(found, at, shape, "coo", self.legacy)

    def max(self, axis: int | None = None) -> Any:
        return self._extreme(np.maximum, axis)

    def min(self, axis: int | None = None) -> Any:
        return self._extreme(np.minimum, axis)

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_refusal, "< <= > >= == !=".split())  # type: ignore[assignment]
    __rtruediv__, __len__ = _refusal("division by it"), _refusal("len()")
    __hash__ = object.__hash__


def _laid_out(pattern: Pattern, values: Array) -> Array:
    """A value for each of a pattern's `coords`, in the order in which it stores them."""
    return summed(pattern.size, values, pattern.places)


def _entrywise(ufunc: np.ufunc) -> Callable[[SparseMatrix], SparseMatrix]:
    return lambda self: self._entrywise(ufunc)


def _ufunc_call(ufunc: np.ufunc, *args: Any, **kwargs: object) -> object:
    """NumPy takes a sparse matrix for one object, and so calls its method of the function's name."""
    if len(args) == 1 and isinstance(args[0], SparseMatrix) and not kwargs:
        if ufunc.__name__ in (*ENTRYWISE.split(), "absolute", "conjugate", "negative"):
            return args[0]._entrywise(ufunc)
        raise args[0]._refused(f"np.{ufunc.__name__}")
    return _usual_ufunc_call(ufunc, *args, **kwargs)


_usual_ufunc_call = table.ENTRIES[id(np.ufunc.__call__)][1]
table.register(np.ufunc.__call__, _ufunc_call)
for _name in ENTRYWISE.split():
    setattr(SparseMatrix, _name, _entrywise(getattr(np, _name)))
for _name in "sum", "mean", "max", "min", "transpose":
    intercept(getattr(np, _name), SparseMatrix, getattr(SparseMatrix, _name))
for _name in "shape", "ndim", "real", "imag":
    intercept(getattr(np, _name), SparseMatrix, operator.attrgetter(_name))
for _method in SparseMatrix.__rmul__, SparseMatrix.__rmatmul__:  # a traced array looks these up for anything sparse
    table.register(_method, _method)
table.register(scipy.sparse.issparse, lambda x: is_sparse(x))
table.register(scipy.sparse.isspmatrix, lambda x: isinstance(x, SparseMatrix) and x.legacy)
for _format in FORMATS:
    table.register(
        getattr(scipy.sparse, f"isspmatrix_{_format}"),
        lambda x, _format=_format: isinstance(x, SparseMatrix) and x.legacy and x.format == _format,
    )
