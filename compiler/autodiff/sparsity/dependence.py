"""Which elements depend on which: a graph with a number for each element, and its closure.

Sets are formed only at the end, and only for elements that are read twice. So a running total, or a sum that is
broadcast and then mostly dropped, costs no more than the elements that it has.
"""

from __future__ import annotations

import os
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array

Matrix: TypeAlias = Any  # a `csr_array` of bools

NOTHING = 0  # the number of every element that depends on no source
_BYTES_PER_ENTRY = 64  # while a pattern is coloured and compiled


def pattern_of(rows: Array, columns: Array, shape: tuple[int, int]) -> Matrix:
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


class DensityError(GradfuseError):
    """A pattern with too many entries."""


class Dependence:
    """The sources have the numbers from 1 on."""

    def __init__(self, sources: int) -> None:
        self._sources, self._count = sources, sources + 1
        self._edges: list[tuple[Array, Array]] = []  # from readers to what they read
        self._pairs: list[tuple[int, int]] = []  # the same one by one, which is quicker in a loop of scalars

    def new(self, shape: tuple[int, ...]) -> Array:
        first = self._count
        self._count += int(np.prod(shape))
        return np.arange(first, self._count).reshape(shape)

    def link(self, readers: Array, read: Array) -> None:
        readers, read = np.broadcast_arrays(readers, read)
        self._edges.append((readers[read != NOTHING], read[read != NOTHING]))

    def united(self, a: Array, b: Array) -> Array:
        """Element by element."""
        if not a.ndim and not b.ndim:
            if NOTHING in (a, b) or a == b:
                return a if b == NOTHING else b
            self._pairs += (self._count, int(a)), (self._count, int(b))
            self._count += 1
            return np.int64(self._count - 1)
        a, b = np.broadcast_arrays(a, b)
        result, both = np.maximum(a, b), (a != b) & (a != NOTHING) & (b != NOTHING)
        result[both] = new = self.new((int(np.count_nonzero(both)),))
        self._edges += (new, a[both]), (new, b[both])
        return result

    def gathered(self, x: Array, axes: tuple[int, ...]) -> Array:
        """All along these axes, which then have length 1."""
        if all(x.shape[axis] == 1 for axis in axes):
            return x
        result = self.new(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
        self.link(result, x)
        return np.where(np.any(x != NOTHING, axes, keepdims=True), result, NOTHING)

    def pattern(self, results: Array, most: int | None) -> Matrix:
        """For each of these elements, the sources that it depends on. There may be no more than `most` in all."""
        rows, top = self.new(results.shape), self.new(())
        self.link(rows, results)
        self.link(top, rows)
        readers, read = map(np.concatenate, zip(*self._edges, np.array(self._pairs, int).reshape(-1, 2).T))
        graph = pattern_of(readers, read, (self._count,) * 2)
        reached = np.zeros(self._count, bool)
        reached[csgraph.breadth_first_order(graph, int(top), return_predecessors=False)] = True
        reached[top] = False
        part = csgraph.connected_components(graph, connection="strong")[1]  # a loop of unknown length makes cycles
        needed = reached[readers] & (part[readers] != part[read])
        readers, read = pattern_of(part[readers[needed]], part[read[needed]], graph.shape).nonzero()
        return _closure(readers, read, part[1 : 1 + self._sources], part[rows], self._count, _Sets(self._sources, most))


def _closure(readers: Array, read: Array, sources: Array, results: Array, count: int, sets: _Sets) -> Matrix:
    kept = np.bincount(read, minlength=count) != 1
    kept[sources] = kept[results] = True
    owner = np.arange(count)  # the element that takes over what each reads
    owner[read[~kept[read]]] = readers[~kept[read]]
    while not kept[owner].all():
        owner = owner[owner]
    reads = pattern_of(owner[readers[kept[read]]], read[kept[read]], (count, count))
    waiting, read_by = np.diff(reads.indptr), reads.T.tocsr()
    place, done = np.zeros(count, np.int32), sources
    place[sources] = np.arange(1, len(sources) + 1)
    empty = np.flatnonzero((waiting == 0) & (np.diff(read_by.indptr) > 0) & (place == 0))
    done = np.concatenate([done, empty])
    while len(done):
        later, times = np.unique(read_by[done].indices, return_counts=True)
        waiting[later] -= times
        done = later[waiting[later] == 0]
        parts = reads[done]
        place[done] = sets.unions(place[parts.indices], parts.indptr)
    return sets.rows(place[results])


class _Sets:
    """Sets of sources, as the rows of a matrix that grows. The first is empty, and then each source has its own."""

    def __init__(self, sources: int, most: int | None) -> None:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_ENTRY
        self._width, self._count, self._most = sources, sources + 1, min(most or room, room, 2**31 // 8 - 1)
        self._starts = np.concatenate([[0], np.arange(sources + 1)]).astype(np.int32)
        self._members, self._ones = np.arange(sources, dtype=np.int32), np.ones(sources, bool)

    def _matrix(self) -> Matrix:
        # Its constructor would copy, or read, the whole of each array.
        matrix, size = scipy.sparse.csr_array((1, self._width), dtype=bool), self._starts[self._count]
        matrix.data, matrix.indices, matrix.indptr = (
            self._ones[:size],
            self._members[:size],
            self._starts[: self._count + 1],
        )
        matrix._shape = self._count, self._width
        return matrix

    def _require_room(self, entries: int) -> None:
        if entries > self._most:
            raise DensityError(
                f"the sparsity pattern has at least {entries:,} entries, which is too many for this machine's memory",
                "Something, such as a sum or a norm, ties most results to most arguments. Use gf.jvp or gf.hvp.",
            )

    def _lengths(self, rows: Array) -> Array:
        return (self._starts[rows + 1] - self._starts[rows]).astype(np.int64)

    def unions(self, rows: Array, starts: Array) -> Array:
        """Add the union of each run of these rows. Returns where those are."""
        if not len(rows):
            return rows
        self._require_room(int(np.maximum.reduceat(self._lengths(rows), starts[:-1]).sum()))
        picked = scipy.sparse.csr_array(
            (np.ones(len(rows), bool), rows, starts.astype(np.int32)), (len(starts) - 1, self._count)
        )
        new, size, first = picked @ self._matrix(), int(self._starts[self._count]), self._count
        self._require_room((size + new.nnz) // 8)
        self._members = _extended(self._members, size, new.indices)
        self._starts = _extended(self._starts, first + 1, new.indptr[1:] + size)
        self._ones = self._ones if len(self._ones) == len(self._members) else np.ones(len(self._members), bool)
        self._count += len(starts) - 1
        return np.arange(first, self._count)

    def rows(self, rows: Array) -> Matrix:
        self._require_room(int(self._lengths(rows).sum()))
        return self._matrix()[rows].sorted_indices()


def _extended(array: Array, used: int, new: Array) -> Array:
    if used + len(new) > len(array):
        array = np.concatenate([array[:used], np.empty(used + 2 * len(new), array.dtype)])
    array[used : used + len(new)] = new
    return array
