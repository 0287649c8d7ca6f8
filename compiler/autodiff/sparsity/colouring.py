"""Groups of columns, or of rows, that one product can find together."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.autodiff.sparsity.dependence import Matrix, pattern_of
from gradfuse.compiler.ir import Array

_REVERSE_COST = 2  # of a product from the left, in those from the right
_DENSE_SHARE = 4  # where a colour would hold fewer columns than this, each simply gets its own


class Colouring(NamedTuple):
    """The colour of each column and of each row, or -1, and where each entry is among the products.

    Those are laid end to end: the matrix times each colour of columns, and then each colour of rows times the matrix.
    """

    columns: Array
    rows: Array
    places: Array


def entries(pattern: Matrix) -> tuple[Array, Array]:
    return np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr)), pattern.indices.astype(np.int64)


def _lists(pattern: Matrix) -> list[list[int]]:
    members = pattern.indices.tolist()
    return [members[start:stop] for start, stop in itertools.pairwise(pattern.indptr.tolist())]


def _lowest_free(taken: int) -> int:
    return (~taken & (taken + 1)).bit_length() - 1


def _crowded_first(counts: Array) -> list[int]:
    """Otherwise the order is left alone, since on a grid that gives a regular colouring."""
    return np.argsort(counts <= 4 * np.median(counts), kind="stable").tolist()  # type: ignore[no-any-return]


def _apart(pattern: Matrix) -> Array:
    """Greedy colours for the columns, such that no row has one twice."""
    columns = pattern.T.tocsr()
    counts, widest = np.diff(columns.indptr), np.diff(pattern.indptr).max(initial=0)
    colours = np.where(counts > 0, np.cumsum(counts > 0) - 1, -1)
    if widest * _DENSE_SHARE > max(np.count_nonzero(counts), 256) or not widest:
        return colours
    taken, rows_of = [0] * pattern.shape[0], _lists(columns)
    for column in _crowded_first(counts):
        if rows := rows_of[column]:
            seen = 0
            for row in rows:
                seen |= taken[row]
            colours[column] = colour = _lowest_free(seen)
            for row in rows:
                taken[row] |= 1 << colour
    return colours


def _split(rows: Array, columns: Array, costs: tuple[int, int]) -> tuple[int, Array]:
    """Which entries lie in rows so full that they are best found from the other side, and the least cost then."""
    counts = np.bincount(rows)[rows]

    def cost(most: int) -> int:
        full = counts > most
        return int(costs[0] * counts[~full].max(initial=0) + costs[1] * np.bincount(columns[full]).max(initial=0))

    most = min((1 << power for power in reversed(range(int(counts.max(initial=1)).bit_length() + 1))), key=cost)
    return cost(most), counts > most


def general(pattern: Matrix) -> Colouring:
    (rows, columns), (height, width) = entries(pattern), pattern.shape
    (one, full_rows), (other, full_columns) = (
        _split(rows, columns, (1, _REVERSE_COST)),
        _split(columns, rows, (_REVERSE_COST, 1)),
    )
    pulled = full_rows if one <= other else ~full_columns
    across = _apart(pattern_of(rows[~pulled], columns[~pulled], pattern.shape))
    down = _apart(pattern_of(columns[pulled], rows[pulled], (width, height)))
    first = (across.max(initial=-1) + 1) * height
    return Colouring(
        across, down, np.where(pulled, first + down[rows] * width + columns, across[columns] * height + rows)
    )


def symmetric(pattern: Matrix) -> Colouring:
    """Powell and Toint's star colouring: two neighbours of a column share a colour only if its own is lower.

    So each entry can be read in the row of the higher colour. The few full columns come first, and cost one each.
    """
    (rows, columns), size, counts = entries(pattern), pattern.shape[0], np.diff(pattern.indptr)
    colours = np.where(counts > 0, np.cumsum(counts > 0) - 1, -1)
    if pattern.nnz * _DENSE_SHARE <= max(size, 256) ** 2 and pattern.nnz:
        found, around, neighbours = [-1] * size, [0] * size, _lists(pattern)
        for column in (column for column in _crowded_first(counts) if neighbours[column]):
            seen, others = 0, [other for other in neighbours[column] if other != column]
            for other in others:
                seen |= around[other] if (own := found[other]) < 0 else 1 << own | around[other] & ((1 << own) - 1)
            found[column] = _lowest_free(seen)
            for other in others:
                around[other] |= 1 << found[column]
        colours = np.array(found)
    higher = np.where(colours[rows] >= colours[columns], rows, columns)
    return Colouring(colours, np.full(size, -1), np.minimum(colours[rows], colours[columns]) * size + higher)
