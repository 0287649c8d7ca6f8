"""Where a sparse matrix has its entries. SciPy works that out, on a matrix whose values are their own numbers."""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from gradfuse.compiler.ir import Array

Plain: TypeAlias = Any  # one of SciPy's own sparse arrays or matrices
FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
ITEMWISE = "dok", "lil"  # these have no array of values, and keep no zeros
_HELD_AS = {"dok": "coo", "lil": "csr"}
_PATTERNS: weakref.WeakValueDictionary[object, Pattern] = weakref.WeakValueDictionary()


def class_of(format: str, legacy: bool) -> Any:
    return getattr(scipy.sparse, f"{format}_{'matrix' if legacy else 'array'}")


def _structure(matrix: Plain) -> tuple[Array, ...]:
    if matrix.format == "coo":
        return tuple(matrix.coords)
    return (matrix.offsets,) if matrix.format == "dia" else (matrix.indices, matrix.indptr)


class Pattern:
    """A format, and the position of each value that it stores. Equal patterns are one object, so loops can carry them.

    `legacy` marks the matrix classes, for which `*` is the matrix product. `held` has the format's index arrays.
    """

    def __init__(self, held: Plain, format: str) -> None:
        self.held, self.format, self.legacy = held.copy(), format, scipy.sparse.isspmatrix(held)
        self.shape: tuple[int, ...] = tuple(map(int, held.shape))
        self.size: int = held.data.size
        self.held.data = np.arange(1, self.size + 1).reshape(held.data.shape)

    @staticmethod
    def split(matrix: Plain, format: str | None = None) -> tuple[Pattern, Array]:
        """A matrix's pattern, and its values in a vector. With `format`, the pattern is that of a conversion."""
        format = format or matrix.format
        held = matrix.asformat(_HELD_AS.get(format, format))
        if format == "dok" and not held.has_canonical_format:
            held = held.copy()
            held.sum_duplicates()
        if format == "lil" and not held.has_sorted_indices:
            held = held.sorted_indices()
        digests = tuple((x.dtype, hashlib.sha256(x.tobytes()).digest()) for x in _structure(held))
        key = type(held), format, held.shape, held.data.shape, digests
        if (pattern := _PATTERNS.get(key)) is None:
            pattern = _PATTERNS[key] = Pattern(held, format)
        return pattern, held.data.reshape(-1)

    def holding(self, values: Array, format: str | None = None) -> Plain:
        """A new matrix of SciPy's with this pattern."""
        matrix = self.held.copy()
        matrix.data = values.reshape(matrix.data.shape)
        if self.format == "dok":  # as SciPy says, whatever their order
            matrix.has_canonical_format = True
        return matrix.asformat(format or self.format)

    def numbered(self, first: int = 1, format: str | None = None) -> Plain:
        return self.holding(np.arange(first, first + self.size), format)

    def ones(self) -> Plain:
        """In floats, whose sums and products can neither cancel nor wrap round."""
        return self.holding(np.ones(self.size), _HELD_AS.get(self.format))

    @functools.cached_property
    def _entries(self) -> Plain:
        return self.held.tocoo()

    @functools.cached_property
    def coords(self) -> tuple[Array, ...]:
        return tuple(axis.astype(np.intp) for axis in self._entries.coords)

    @functools.cached_property
    def places(self) -> Array:
        """Which of the values each of the `coords` belongs to. DIA also stores some that lie outside the matrix."""
        return self._entries.data - 1

    def flat(self, coords: tuple[Array, ...]) -> Array:
        """One number for each position."""
        return sum((axis * math.prod(self.shape[i + 1 :]) for i, axis in enumerate(coords[:-1])), coords[-1])

    @functools.cached_property
    def index(self) -> tuple[Array, Array]:
        """The `flat` positions in rising order, and their `places`. One more, past them all, ends every search."""
        keys = self.flat(self.coords)
        order = np.argsort(keys, kind="stable")
        return np.append(keys[order], math.prod(self.shape)), np.append(self.places[order], -1)

    @functools.cached_property
    def repeats(self) -> bool:
        """Whether some position has several values, which add up."""
        return not np.diff(self.index[0]).all()

    def find(self, coords: tuple[Array, ...]) -> Array:
        """The place of the value at each position, or -1."""
        (keys, places), wanted = self.index, self.flat(coords)
        at = np.searchsorted(keys, wanted)
        return np.where(keys[at] == wanted, places[at], -1)


def meetings(left: Array, right: Array) -> tuple[Array, Array]:
    """All the pairs (i, j) for which `left[i] == right[j]`."""
    order = np.argsort(right, kind="stable")
    first, last = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    mine = np.repeat(np.arange(len(left)), last - first)
    return mine, order[np.arange(len(mine)) + (last - np.cumsum(last - first))[mine]]
