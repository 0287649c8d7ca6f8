"""Reading and writing the parts of a sparse matrix."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.library.scipy_.sparse import assembly
from gradfuse.compiler.library.scipy_.sparse.assembly import Write, along, as_pair, in_range, is_whole, positions
from gradfuse.compiler.library.scipy_.sparse.entries import picked, totals
from gradfuse.compiler.library.scipy_.sparse.known import decided
from gradfuse.compiler.library.scipy_.sparse.pattern import ITEMWISE
from gradfuse.compiler.library.scipy_.sparse.stored import READ_WHILE_ASSEMBLED, Stored, as_dense, is_sparse
from gradfuse.compiler.tracing.define import asarray, cast, concrete, full, is_traced
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.trace import current


@dataclasses.dataclass(eq=False)
class Unread(StandIn):
    """`matrix[key] + change`, while the matrix is being assembled. It can be written back with no need to read it."""

    matrix: Indexed
    key: object
    change: Array = None
    _noun, _advice = "an entry of a sparse matrix", ""

    def __post_init__(self) -> None:
        self.writes = len(self.matrix._log)

    def _refused(self, what: str) -> NoReturn:
        raise Unstageable(READ_WHILE_ASSEMBLED, at_first=True)

    def __add__(self, other: object) -> Unread:
        if isinstance(other, Unread) or self.writes != len(self.matrix._log):
            self._refused("")
        change = self.matrix.of(other).toarray() if is_sparse(other) else as_dense(other)
        return Unread(self.matrix, self.key, change if self.change is None else self.change + change)

    def __sub__(self, other: Any) -> Unread:
        return self.__add__(-(other if is_sparse(other) else as_dense(other)))

    __radd__ = __add__


def _plain(item: Any) -> Any:
    """A part of an index, as SciPy can take it."""
    if isinstance(item, slice):
        return slice(*(concrete(end, "an index") for end in (item.start, item.stop, item.step)))
    if isinstance(item, tuple):
        return tuple(map(_plain, item))
    if isinstance(item, Stored):
        return Stored._no_operator(item)
    return decided(item)[0][()] if is_traced(item) else item


def _is_zero(value: Any) -> bool:
    if is_traced(value):
        node = as_dense(value).node
        return not node.shape and current().is_constant(node) and not current().example(node)
    return not np.any(value)


def is_whole_number(item: object) -> bool:
    return isinstance(item, int | np.integer) or (getattr(item, "shape", None) == () and item.dtype.kind in "iu")  # type: ignore[attr-defined]


class Indexed(Stored):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if self.is_being_assembled() and not self._shared:
            return Unread(self, key)
        if self.ndim == 2 and isinstance(key, tuple) and len(key) == 2 and all(map(is_whole_number, key)):
            self._require("__getitem__")
            return self._element(*positions(key, self.shape))
        items = key if isinstance(key := _plain(key), tuple) else (key, slice(None))
        # LIL and DOK would look at every position of a block, where CSR looks at every entry.
        block = self.ndim == 2 and not any(map(is_whole_number, items)) and any(np.ndim(x) != 1 for x in items)
        return self.rearranged(lambda x: x[key], self, format="csr" if block and self.format in ITEMWISE else None)

    def _require(self, method: str) -> None:
        if self.format in ("dia", "bsr") or (self.format == "coo" and self.legacy):
            action = "is not subscriptable" if method == "__getitem__" else "does not support item assignment"
            raise TypeError(f"'{self.format}_{'matrix' if self.legacy else 'array'}' object {action}")

    def _element(self, *coords: Array) -> Array:
        matrix = self.distinct()
        pattern = matrix.pattern
        if not is_traced(coords):
            return picked(matrix._values, pattern.find(tuple(map(in_range, coords, self.shape))))[()]
        for axis, length in zip(coords, self.shape):
            require((axis >= -length) & (axis < length), "an index is outside the matrix")
        wanted = pattern.flat(tuple(asarray(axis) % length for axis, length in zip(coords, self.shape)))
        keys, values = asarray(pattern.index[0]), picked(matrix._values, pattern.index[1])
        exact = np.float64 if pattern.index[0][-1] < 2**53 else np.int64  # only a search of floats has a C form
        at = np.searchsorted(cast(keys, exact), cast(wanted, exact))
        return np.where(keys[at] == wanted, values[at], self.dtype.type(0))[()]

    def __iter__(self) -> Any:
        if self.format == "dok":
            return iter(self.keys())
        return map((self if self.format in ("csr", "lil") else self.tocsr()).__getitem__, range(self.shape[0]))

    def getrow(self, i: int) -> Self:
        return self.rearranged(lambda matrix: matrix.getrow(_plain(i)), self)  # type: ignore[no-any-return]

    def getcol(self, j: int) -> Self:
        return self.rearranged(lambda matrix: matrix.getcol(_plain(j)), self)  # type: ignore[no-any-return]

    def get(self, key: tuple[int, int], default: float = 0.0) -> Any:
        if self.format != "dok" or not _is_zero(default):
            raise self._refused(".get, unless it is a DOK and the default is 0")
        return self[key]

    def keys(self) -> list[tuple[int, ...]]:
        if self.format != "dok":
            raise AttributeError("keys")
        return list(zip(*(axis.tolist() for axis in self.pattern.coords)))

    def items(self) -> list[tuple[tuple[int, ...], Array]]:
        return list(zip(self.keys(), self._values))

    def updated(self, key: object, update: Callable[[Any, Any], object], other: object) -> object:
        """What an augmented assignment writes back."""
        blind = update in (operator.add, operator.sub) and (not is_sparse(other) or current().journal is not None)
        return update(Unread(self, key) if blind else self[key], other)

    def __setitem__(self, key: Any, value: Any) -> None:  # type: ignore[override]
        self._require("__setitem__")
        if self.ndim != 2:
            raise self._refused("assignment, unless it has two axes")
        items = as_pair(key)
        if isinstance(value, Unread):
            at = positions(key, self.shape)
            unchanged = value.matrix is self and value.writes == len(self._log) and value.change is not None
            if not unchanged or not (value.key is key or assembly.same_positions(at, positions(value.key, self.shape))):
                value._refused("")
            if self.dtype.kind not in "fc" and value.change.dtype.kind in "fc":  # each sum is rounded
                self[key] = self._element(*at) + value.change
            else:
                self._write(Write.ADD, *at, value.change)
        elif is_sparse(value):
            self._write_block(key, self.of(value))
        elif not _is_zero(value):
            self._write(Write.SET, *positions(key, self.shape), value)
        elif is_whole(items[1]) or is_whole(items[0]):
            axis = int(not is_whole(items[1]))
            lines = along(items[axis], self.shape[axis])
            at = (lines, lines * 0)[:: -1 if axis else 1]
            self._log_write(Write.ZERO_COLUMN if axis else Write.ZERO_ROW, *at, full(lines.shape, 0, self.dtype))
        else:
            self._write(Write.ZERO, *positions(key, self.shape), 0)

    def _write_block(self, key: Any, block: Self) -> None:
        """The cost follows the entries, however large the block is."""
        items = as_pair(key)
        rows, columns = map(along, items, self.shape)
        outer = any(isinstance(item, slice) for item in items) or (rows.shape[1:] == (1,) and columns.ndim > 0)
        outer = outer and columns.shape[:-1] in ((), (1,)) and block.shape == (rows.size, columns.size)
        if not outer or is_traced((rows, columns)) or self.is_being_assembled():
            return self._write(Write.SET, *positions(key, self.shape), block.toarray())
        rows, columns = in_range(rows.ravel(), self.shape[0]), in_range(columns.ravel(), self.shape[1])
        (values, i, j), old = block.distinct().entries(), self.pattern.coords
        inside = np.isin(old[0], rows) & np.isin(old[1], columns)
        self._write(Write.ZERO, old[0][inside], old[1][inside], 0)
        last = [np.zeros(length, int) for length in self.shape]  # of a line that is named twice, the last counts
        last[0][rows], last[1][columns] = np.arange(len(rows)), np.arange(len(columns))
        counts = np.flatnonzero((last[0][rows[i]] == i) & (last[1][columns[j]] == j))
        self._write(Write.SET, rows[i[counts]], columns[j[counts]], picked(values, counts))

    def _write(self, write: Write, rows: Array, columns: Array, value: object) -> None:
        values = cast(as_dense(value), self.dtype)
        if values.shape != rows.shape:
            lengths = [[n for n in x.shape if n != 1] for x in (values, rows)]
            values = values.reshape(rows.shape) if lengths[0] == lengths[1] else np.broadcast_to(values, rows.shape)
        if not rows.size:
            return
        if not is_traced((rows, columns)):
            rows, columns = in_range(rows, self.shape[0]), in_range(columns, self.shape[1])
            direct = not self._log and self._coords is None and not self._pattern.repeats
            drops = write is Write.ZERO and self.format in ITEMWISE
            if direct and not drops and (places := self._pattern.find((rows, columns))).min() >= 0:
                self._values[places] = self._values[places] + values if write is Write.ADD else values
                return
        self._log_write(write, rows, columns, values)

    def _log_write(self, write: Write, rows: Array, columns: Array, values: Array) -> None:
        if self._shared:
            self._settle()
        self._touch()
        self._log.append(assembly.record(write, rows, columns, values))

    def add_entries(self, values: Array, rows: Array, columns: Array) -> None:
        self._log_write(Write.SUM, rows, columns, cast(values, self.dtype))

    def setdiag(self, values: Array, k: int = 0) -> None:
        rows, columns = assembly.diagonal_positions(self.shape, k)
        write, values = Write.ZERO if _is_zero(values) else Write.SET, as_dense(values)
        if not rows.size or values.ndim > 1:
            raise ShapeError(
                f"values of shape {values.shape} do not fit diagonal {k} of a matrix of shape {self.shape}"
            )
        count = min(len(rows), len(values)) if values.ndim else len(rows)
        self._write(write, rows[:count], columns[:count], values[:count] if values.ndim else values)

    def diagonal(self, k: int = 0) -> Array:
        at = assembly.diagonal_positions(self.shape, k)
        values, rows, columns = self.entries()
        if not is_traced(rows):
            return self._element(*at)
        length = len(at[0])
        return totals(length + 1, values, np.where(columns - rows == k, np.minimum(rows, columns), length))[:length]

    def trace(self, offset: int = 0) -> Array:
        return self.diagonal(offset).sum()
