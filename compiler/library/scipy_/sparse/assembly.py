"""Writes to a sparse matrix, as a log that is replayed at compile time when the matrix is next read.

A write only appends to a list, which a loop or an arm can do while it is traced once. Its positions then come out of
the loop as arrays, and the whole assembly becomes one scatter.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array, Node, sizes
from gradfuse.compiler.library.scipy_.sparse.entries import picked, summed
from gradfuse.compiler.library.scipy_.sparse.known import decided
from gradfuse.compiler.library.scipy_.sparse.pattern import ITEMWISE, Pattern, class_of
from gradfuse.compiler.tracing.define import asarray, is_traced
from gradfuse.compiler.tracing.flow.holes import Hole, Nest
from gradfuse.compiler.tracing.flow.lists import Rows
from gradfuse.compiler.tracing.flow.staging import Site
from gradfuse.compiler.tracing.trace import current


class Write(enum.IntEnum):
    SET = 0
    SUM = 1  # values at a repeated position add up
    ADD = 2  # as `+=` does, for which only the last of them counts
    ADD_MORE = 3  # the later entries of such a statement
    ZERO = 4
    ZERO_ROW = 5
    ZERO_COLUMN = 6


def is_whole(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def along(item: Any, length: int) -> Array:
    """The positions that one part of an index picks: a plain array if they are known."""
    if isinstance(item, slice):
        if is_traced(item):
            return np.arange(length, like=asarray(0))[item]
        return np.arange(*item.indices(length))
    index = asarray(item) if is_traced(item) else np.asarray(item)
    if not isinstance(index, np.ndarray) and (index.dtype == bool or current().is_constant(index.node)):
        (index,) = decided(index)
    if index.dtype == bool:
        if index.shape != (length,):
            raise IndexError(f"a mask of shape {index.shape} does not fit an axis of length {length}")
        return np.flatnonzero(index)
    if (index.dtype.kind not in "iu" and index.size) or index.ndim > 2:
        raise IndexError("an index of a sparse matrix must hold integers, on at most two axes")
    return index.astype(np.intp)


def as_pair(key: Any) -> tuple[Any, Any]:
    if isinstance(key, np.ndarray) and key.dtype == bool and key.ndim == 2:
        key = np.nonzero(key)
    items = list(key) if isinstance(key, tuple) else [key]
    if len(items) > 2 and sum(item is Ellipsis for item in items) == 1:
        items = [item for item in items if item is not Ellipsis]
    if len(items) > 2 or any(item is None for item in items):
        raise IndexError("a sparse matrix has two axes")
    row, column, *_ = (slice(None) if item is Ellipsis else item for item in (*items, ...))
    return row, column


def positions(key: object, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The row and the column of each element that an index picks, in the shape that NumPy would give those."""
    items = as_pair(key)
    rows, columns = map(along, items, shape)
    if any(isinstance(item, slice) for item in items) and rows.ndim == columns.ndim == 1:
        rows = rows[:, None]
    if rows.shape != columns.shape:
        rows, columns = np.broadcast_arrays(
            *(map(asarray, (rows, columns)) if is_traced((rows, columns)) else (rows, columns))
        )
    return rows, columns


def in_range(index: Array, length: int) -> Array:
    """A plain index, counted from the start."""
    if (outside := (index < -length) | (index >= length)).any():
        raise IndexError(f"index ({index[outside][0]}) out of range")
    return np.where(index < 0, index + length, index)


def _same_value(a: Node, b: Node) -> bool:
    alike = a.op is b.op and a.params == b.params and a.type == b.type and (a.inputs or a.params) and not a.op.bodies
    return a is b or bool(alike and len(a.inputs) == len(b.inputs) and all(map(_same_value, a.inputs, b.inputs)))


def same_positions(a: Sequence[Array], b: Sequence[Array]) -> bool:
    return all(_same_value(asarray(x).node, asarray(y).node) for x, y in zip(a, b))


def record(write: Write, rows: Array, columns: Array, values: Array) -> Rows:
    """One statement's writes, for the log. The arrays are of one shape."""
    count = values.size
    steps = np.arange(count) if isinstance(count, int) else np.arange(count, like=values)
    writes = ((steps > 0) * (write is Write.ADD) + int(write)).astype(np.int8)
    arrays = [x.flatten() for x in (writes, rows, columns, values)]
    if current().journal is not None:
        arrays = list(map(asarray, arrays))
    template = Nest(tuple, tuple(range(len(arrays))), tuple(Hole((), x.dtype, scalar=True) for x in arrays))
    return Rows(template, arrays, None, Site(record.__code__, origin.caller()))


def _read(log: Sequence[Rows]) -> tuple[Array, Array, Array, Array, Array]:
    """All that a log holds: the plain writes, rows, columns and mask, and the traced values."""
    pieces = [piece.spread() for piece in log]
    wanted = [[*x.arrays[:3], *([] if x.mask is None else [x.mask])] for x in pieces]
    found = iter(decided(*(x for arrays in wanted for x in arrays if is_traced(x))))
    plain = [[next(found) if is_traced(x) else x for x in arrays] for arrays in wanted]
    plain = [[*arrays, np.ones(len(arrays[0]), bool)][:4] for arrays in plain]
    values = [piece.arrays[3] for piece in pieces]
    values = [x if sizes.is_static(x.shape) else x.reshape(len(own[0])) for x, own in zip(values, plain)]
    writes, rows, columns, mask = map(np.concatenate, zip(*plain))
    return writes, rows, columns, mask, np.concatenate(values)


def has_length(log: Sequence[Rows], length: Array) -> bool:
    return bool(decided(length)[0] == (np.count_nonzero(_read(log)[3]) if log else 0))


def _last(groups: Array, count: int, chosen: Array) -> Array:
    """For each group, the position of its last chosen member, or -1."""
    found = np.full(count, -1)
    found[groups[chosen]] = np.flatnonzero(chosen)
    return found


def replayed(pattern: Pattern, values: Array, log: Sequence[Rows]) -> tuple[Pattern, Array]:
    """The pattern and the values of a matrix after the writes."""
    (height, width), old = pattern.shape, len(pattern.places)
    writes, rows, columns, mask, new = _read(log)
    writes = np.concatenate([np.full(old, Write.SUM), writes[mask]])
    rows = np.concatenate([pattern.coords[0], in_range(rows[mask], height)])
    columns = np.concatenate([pattern.coords[1], in_range(columns[mask], width)])
    sources = np.concatenate([pattern.places, pattern.size + np.flatnonzero(mask)])
    keys, first, entry = np.unique(rows * width + columns, return_index=True, return_inverse=True)

    # A write counts if nothing overwrites it later. In `a[i] += x`, an index that is repeated counts only once.
    times, single = np.arange(len(writes)), writes < Write.ZERO_ROW
    overwritten = np.maximum.reduce(
        [
            _last(entry, len(keys), (writes == Write.SET) | (writes == Write.ZERO))[entry],
            _last(rows, height, writes == Write.ZERO_ROW)[rows],
            _last(columns, width, writes == Write.ZERO_COLUMN)[columns],
        ]
    )
    live = (times >= overwritten) & (writes < Write.ZERO)
    order, statement = np.argsort(entry, kind="stable"), np.cumsum(writes != Write.ADD_MORE)
    live[order[:-1][(np.diff(entry[order]) == 0) & (np.diff(statement[order]) == 0)]] = False

    kept = np.unique(entry[live if pattern.format in ITEMWISE else single])
    kept = kept[np.argsort(first[kept])] if pattern.format in ("dok", "coo") else kept
    matrix = class_of("coo", pattern.legacy)((np.ones(len(kept)), divmod(keys[kept], max(width, 1))), pattern.shape)
    matrix.has_canonical_format = True  # so a DOK keeps the order of insertion
    result, _ = Pattern.split(matrix, pattern.format)
    terms = picked(np.concatenate([values, new]) if pattern.size else new, sources[live])
    return result, summed(result.size, terms, result.find((rows[live], columns[live])))


def diagonal_positions(shape: tuple[int, ...], k: int) -> tuple[Array, Array]:
    rows = np.arange(max(min(shape[0] + min(k := operator.index(k), 0), shape[1] - max(k, 0)), 0)) - min(k, 0)
    return rows, rows + k
