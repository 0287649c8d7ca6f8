"""What a sparse matrix of traced values holds, and how that is read, written and rearranged."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import scipy.sparse

from gradfuse.compiler import origin
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, context, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.library.scipy_.sparse import assembly
from gradfuse.compiler.library.scipy_.sparse.dense import DenseMatrix
from gradfuse.compiler.library.scipy_.sparse.entries import picked, summed, totals
from gradfuse.compiler.library.scipy_.sparse.known import decided, known, may_be_nonzero
from gradfuse.compiler.library.scipy_.sparse.pattern import ITEMWISE, Pattern, Plain, class_of
from gradfuse.compiler.ops.basic import Data
from gradfuse.compiler.tracing import patterns
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow.lists import Earlier, Rows
from gradfuse.compiler.tracing.flow.staging import Prepare, Restart, Site, Unstageable
from gradfuse.compiler.tracing.python import exposing, hooks
from gradfuse.compiler.tracing.trace import current

READ_WHILE_ASSEMBLED = "it reads a sparse matrix to which it adds entries"
_CHANGING = "clear", "pop", "popitem", "set_shape", "setdefault", "update"


def is_sparse(value: object) -> bool:
    return isinstance(value, Stored) or scipy.sparse.issparse(value)


def as_dense(value: object) -> Array:
    return asarray(value.A if isinstance(value, DenseMatrix | np.matrix) else value)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """SciPy's advice on formats is about work that is done here only once."""
    with warnings.catch_warnings(action="ignore", category=scipy.sparse.SparseEfficiencyWarning):
        yield


def _stored_array(name: str) -> property:
    def get(self: Stored) -> Array:
        if self.format in ITEMWISE or not hasattr(self._pattern.held, name):
            raise AttributeError(name)
        found = getattr(self.pattern.held, name)
        for array in found if isinstance(found, tuple) else [found]:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # all matrices with this pattern share it
        return found

    return property(get)


class Stored(StandIn, context.Composite):
    """A pattern, and a traced vector with what SciPy would have in `data`.

    Until the pattern is needed, two things may be outstanding: writes, in `_log`; and positions that only a call
    knows, in `_coords`, where repeated ones add up. `_pattern` then gives just the shape and the format.

    The matrices that `a = a + b` makes in a loop share one log. `_terms` then counts the entries of it that are this
    one's. If that is not all of them when it is read, `_shared` starts the trace again with no sharing.
    """

    __slots__ = ("_coords", "_log", "_pattern", "_shared", "_terms", "_values")
    _noun, _advice = "a sparse matrix", "See docs/sparse.md for what it does support, or make it dense with toarray()."

    def __init__(self, pattern: Pattern, values: Array, coords: tuple[Array, ...] | None = None) -> None:
        self._pattern, self._values, self._coords, self._log = pattern, values, coords, list[Rows]()
        self._shared: Restart | None = None
        self._terms: Array = None

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """Any matrix, sparse or dense, to be read."""
        if isinstance(matrix := exposing.replacement(matrix), cls):
            return matrix
        if not scipy.sparse.issparse(matrix):
            array = as_dense(matrix)
            coords = np.nonzero(may_be_nonzero(array))
            return cls(Pattern.split(scipy.sparse.coo_array((coords[0], coords), array.shape))[0], array[coords])
        if not current().shadows.covers(getattr(matrix, "data", None)):  # else that holds a poison
            hooks.note_arguments(matrix)
        pattern, values = Pattern.split(matrix)
        return cls(pattern, asarray(values if matrix.format in ITEMWISE else matrix.data).reshape(-1))

    @classmethod
    def from_entries(cls, values: Array, coords: Sequence[Array], shape: Any, format: str, legacy: bool) -> Self:
        """In COO it shares `values`. In the other formats, values at one position are added up."""
        if (plain := known(*coords)) is None:
            if shape is None:
                shape = [operator.index(asarray(axis).max()) + 1 for axis in coords]
            traced = tuple(asarray(axis, np.intp).copy() for axis in coords)
            empty, _ = Pattern.split(class_of("coo", legacy)(tuple(map(operator.index, shape))), format)
            for axis, length in zip(traced, empty.shape, strict=True):
                if axis.ndim != 1 or values.ndim != 1 or not sizes.agree(axis.size, values.size):
                    raise ShapeError(f"values of shape {values.shape} do not match indices of shape {axis.shape}")
                require((axis >= 0) & (axis < length), "an index is outside the matrix")
            return cls(empty, values if format == "coo" else values.copy(), traced)
        if values.ndim != 1 or not sizes.agree(values.size, plain[0].size):
            raise ShapeError(f"values of shape {values.shape} do not match indices of shape {plain[0].shape}")
        ones = np.ones(plain[0].size)
        shape = None if shape is None else tuple(map(operator.index, shape))
        matrix = cls(Pattern.split(class_of("coo", legacy)((ones, tuple(plain)), shape))[0], values.reshape(len(ones)))
        return matrix if format == "coo" else matrix._into(matrix._pattern.ones(), format)

    @classmethod
    def filled(cls, array: Array, format: str, legacy: bool) -> Self:
        """With an entry at every position."""
        shape = tuple(map(operator.index, array.shape))
        return cls.from_entries(array.flatten(), list(np.indices(shape).reshape(len(shape), -1)), shape, format, legacy)

    shape = property(lambda self: self._pattern.shape)
    ndim = property(lambda self: len(self.shape))
    format = property(lambda self: self._pattern.format)
    legacy = property(lambda self: self._pattern.legacy)
    dtype = property(lambda self: self._values.dtype)
    reaches = property(lambda self: (self._log,))
    indices, indptr, coords, row, col, offsets, blocksize, has_sorted_indices, has_canonical_format = map(
        _stored_array, "indices indptr coords row col offsets blocksize has_sorted_indices has_canonical_format".split()
    )

    def _is(self, cls: type) -> bool:
        return issubclass(class_of(self.format, self.legacy), cls)

    def _touch(self) -> None:
        """Call this before a change."""
        if (journal := current().journal) is not None:
            journal.touch(self)
            journal.touch(self._log)

    def _become(self, other: Stored) -> None:
        self._touch()
        self._pattern, self._values, self._coords, self._log = other._pattern, other._values, other._coords, other._log
        self._shared = self._terms = None

    def is_being_assembled(self) -> bool:
        """Whether an open loop or arm, which it is older than, has writes in its log."""
        innermost = current().journal
        if not self._log or innermost is None:
            return False
        journals = [journal for journal in innermost.chain() if journal.is_old(self._log)]
        if not journals or isinstance(last := self._log[-1], Earlier):
            return bool(journals)
        return not journals[-1].is_old(last.arrays[3]._view.cell)

    def _settle(self) -> None:
        """Work out the pattern. That is done outside the loops and arms that the matrix is older than."""

        def change() -> Callable[[], None]:
            settled = Stored(self._pattern, self._values)
            if self._coords is not None:
                settled = self.from_entries(self._values, decided(*self._coords), self.shape, self.format, self.legacy)
            if self._shared and not assembly.has_length(self._log, self._terms):
                raise self._shared
            if self._log:
                settled = Stored(*assembly.replayed(settled._pattern, settled._values, self._log))
            self._become(settled)
            return lambda: None  # it means the same in either form

        if self.is_being_assembled():
            raise self._shared or Unstageable(READ_WHILE_ASSEMBLED, at_first=True)
        if (journal := current().journal) is not None and journal.is_old(self):
            raise Prepare(self, change)
        change()

    def _grown(self, other: Stored) -> Self | None:
        """`self + other`, if a loop could carry that only as a log: each step has other positions."""
        trace, site = current(), Site(Stored._grown.__code__, origin.caller())
        if (
            other._coords is None
            or trace.journal is None
            or not trace.staging.restarts
            or site in trace.staging.refused
        ):
            return None
        fits = self.format in ("csr", "csc") and np.can_cast(other.dtype, self.dtype)
        if not fits or all(trace.has_example(axis.node) for axis in other._coords):
            return None

        def share() -> Callable[[], None]:
            self._settle()
            self._shared, self._terms = Restart(site, "a sum of sparse matrices has more than one use"), 0
            return lambda: self._become(self)

        if self._shared is None:
            if trace.journal.is_old(self) and not self.is_being_assembled():
                raise Prepare(self, share)
            return None
        values, rows, columns = other.entries()
        trace.journal.touch(self._log)
        self._log.append(assembly.record(assembly.Write.SUM, rows, columns, asarray(values, self.dtype)))
        result = type(self)(self._pattern, self._values.copy())
        result._log, result._shared, result._terms = self._log, self._shared, self._terms + values.size
        return result

    @property
    def pattern(self) -> Pattern:
        if self._log or self._coords is not None:
            self._settle()
        return self._pattern

    @property
    def data(self) -> Array:
        if self.format in ITEMWISE:
            raise AttributeError("data")
        if self.format == "coo" and not self._log:  # which holds just what it was given
            return self._values
        shape = self.pattern.held.data.shape
        return self._values if len(shape) == 1 else self._values.reshape(shape)

    @data.setter
    def data(self, data: Array) -> None:
        if (data := asarray(data)).shape != self.data.shape:
            raise self._refused(f"replacing its data of shape {self.data.shape} by an array of shape {data.shape}")
        self._touch()
        self._values = data if data.ndim == 1 else data.reshape(-1)

    def entries(self) -> tuple[Array, ...]:
        """The values, and their positions along each axis. Those may be traced, and may be repeated."""
        if self._coords is not None and not self._log:
            return self._values, *self._coords
        pattern = self.pattern
        return picked(self._values, pattern.places), *pattern.coords

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """With a linear function of the values."""
        if self._log:
            self._settle()
        return type(self)(self._pattern, function(self._values), self._coords)

    def _into(self, layout: Plain, format: str | None = None) -> Self:
        """In the pattern of a matrix that has all its positions, each of them once."""
        (pattern, _), own = Pattern.split(layout, format), self.pattern
        return type(self)(pattern, summed(pattern.size, picked(self._values, own.places), pattern.find(own.coords)))

    def distinct(self) -> Self:
        """With one value for each position."""
        return self.canonical() if self.pattern.repeats else self

    def canonical(self) -> Self:
        """With one value for each position, in order."""
        if self.format in ("dia", *ITEMWISE):
            return self
        layout = self.pattern.ones()
        layout.sum_duplicates()
        return self if Pattern.split(layout)[0] is self._pattern else self._into(layout)

    @classmethod
    def rearranged(cls, function: Callable[..., Plain], *matrices: Self, format: str | None = None) -> Any:
        """What a function of SciPy's gives that only moves values about. Here it moves their numbers."""
        parts = [matrix.distinct() for matrix in matrices]
        starts = np.cumsum([1, *(part._pattern.size for part in parts)])
        numbered = [part._pattern.numbered(start, format) for part, start in zip(parts, starts)]
        with quietly():
            result = function(*numbered)
        values = parts[0]._values if len(parts) == 1 else np.concatenate([part._values for part in parts])
        if not scipy.sparse.issparse(result):
            dense = picked(values, np.asarray(result, np.intp) - 1)
            return DenseMatrix(dense) if isinstance(result, np.matrix) else dense
        pattern, numbers = Pattern.split(result, parts[0].format if format else None)
        shares = isinstance(data := getattr(numbered[0], "data", None), np.ndarray) and np.may_share_memory(
            numbers, data
        )
        if shares and np.array_equal(numbers, np.arange(1, starts[-1])):
            return cls(pattern, values)
        return cls(pattern, picked(values, numbers.astype(np.intp) - 1))

    def varies(self) -> bool:
        written = (piece.arrays[3] for piece in self._log if isinstance(piece, Rows))
        return not all(current().is_constant(values.node) for values in (self._values, *written))

    def constant(self) -> Plain | None:
        """As one of SciPy's own, if its values are the same in every call."""
        pattern = self.pattern
        return None if (found := known(self._values)) is None else pattern.holding(found[0].copy())

    def returned(self) -> patterns.Entries:
        if self.ndim != 2:
            raise self._refused("returning one that does not have two axes")
        rows = self.tocsr().canonical()
        layout = patterns.Pattern(
            Data(rows.indices), Data(rows.indptr), self.shape, class_of(self.format, self.legacy).__name__
        )
        return patterns.Entries(rows.data, layout)

    def __getattr__(self, name: str) -> Any:
        reads = name[0] != "_" and name not in _CHANGING and hasattr(class_of(self.format, self.legacy), name)
        found = self.constant() if reads else None
        return super().__getattr__(name) if found is None else getattr(found, name)

    def copy(self) -> Self:
        return self.mapped(lambda values: values.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def astype(self, dtype: npt.DTypeLike, casting: Any = "unsafe", copy: bool = True) -> Self:
        if not copy and self.dtype == dtype:
            return self
        exact = np.dtype(dtype).kind in "fc"  # else repeated values must be added before they are rounded
        return (self if exact else self.distinct()).mapped(lambda values: values.astype(dtype, casting=casting))

    def asformat(self, format: str | None, copy: bool = False) -> Self:
        if format in (None, self.format):
            return self.copy() if copy else self
        if self._coords is not None and not self._log:
            return self.from_entries(self._values, self._coords, self.shape, format or "", self.legacy)
        if self.pattern.repeats and format != "coo":
            return self._into(self._pattern.ones(), format)
        if format in ITEMWISE or self.format in ITEMWISE:  # with no Python object for each entry
            pattern, numbers = Pattern.split(self._pattern.numbered(format=self._pattern.held.format), format)
            return type(self)(pattern, picked(self._values, numbers - 1))
        return self.rearranged(lambda matrix: matrix.asformat(format, copy), self)  # type: ignore[no-any-return]

    def tocsr(self, copy: bool = False) -> Self:
        return self.asformat("csr", copy)

    def tocsc(self, copy: bool = False) -> Self:
        return self.asformat("csc", copy)

    def tocoo(self, copy: bool = False) -> Self:
        return self.asformat("coo", copy)

    def todia(self, copy: bool = False) -> Self:
        return self.asformat("dia", copy)

    def tolil(self, copy: bool = False) -> Self:
        return self.asformat("lil", copy)

    def todok(self, copy: bool = False) -> Self:
        return self.asformat("dok", copy)

    def tobsr(self, blocksize: tuple[int, int] | None = None, copy: bool = True) -> Self:
        return self.rearranged(lambda matrix: matrix.tobsr(blocksize, copy), self)  # type: ignore[no-any-return]

    def toarray(self, order: str | None = None) -> Array:
        array = totals(self.shape, *self.entries())
        return np.asfortranarray(array) if order == "F" else array

    def todense(self, order: str | None = None) -> Array:
        return self._dense(self.toarray(order))

    def _dense(self, array: Array) -> Array:
        return DenseMatrix(array) if self.legacy else array

    def transpose(self, axes: tuple[int, ...] | None = None, copy: bool = False) -> Self:
        if self._coords is not None and not self._log and axes is None:
            layout, _ = Pattern.split(self._pattern.numbered().T)
            return type(self)(layout, self._values.copy() if copy else self._values, self._coords[::-1])
        return self.rearranged(lambda matrix: matrix.transpose(axes, copy), self)  # type: ignore[no-any-return]

    T = property(transpose)

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> Self:
        return self.rearranged(lambda matrix: matrix.reshape(*shape, order=order, copy=copy), self)  # type: ignore[no-any-return]

    def resize(self, *shape: Any) -> None:
        self._become(self.rearranged(lambda matrix: matrix.resize(*shape) or matrix, self))

    def sorted_indices(self) -> Self:
        return self.rearranged(lambda matrix: matrix.sorted_indices(), self)  # type: ignore[no-any-return]

    def sum_duplicates(self) -> None:
        if (canonical := self.canonical()) is not self:
            self._become(canonical)

    def sort_indices(self) -> None:
        if not self.has_sorted_indices:
            self._become(self.sorted_indices())

    def eliminate_zeros(self) -> None:
        """Only zeros that no argument changes are dropped, since any other has a derivative."""
        if self.format not in ("csr", "csc", "coo"):
            return
        pattern = self.pattern
        if not (mask := may_be_nonzero(self._values)).all():
            layout = pattern.holding(np.where(mask, np.arange(1, pattern.size + 1), 0))
            layout.eliminate_zeros()
            self._become(Stored(Pattern.split(layout)[0], picked(self._values, layout.data - 1)))

    def getnnz(self, axis: int | None = None) -> Any:
        held = self.pattern.held
        return held.nnz if axis is None else class_of(held.format, True)(held).getnnz(axis)

    nnz = size = property(getnnz)

    def nonzero(self) -> tuple[Array, ...]:
        values, *coords = self.entries()
        there = np.flatnonzero(values)
        return tuple(asarray(axis, np.int32)[there] for axis in coords)

    def count_nonzero(self) -> Array:
        return np.count_nonzero(self.distinct().entries()[0])
