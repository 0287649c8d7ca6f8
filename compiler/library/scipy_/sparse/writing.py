"""Traced values that are written into one of SciPy's own sparse matrices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import scipy.sparse

from gradfuse.compiler.errors import GradfuseError, ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.sparse.constant import methods
from gradfuse.compiler.library.scipy_.sparse.triplets import Triplets
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, is_traced, writable
from gradfuse.compiler.tracing.python import exposing
from gradfuse.compiler.tracing.trace import current


def _over_its_data(matrix: Any) -> Triplets | None:
    """A stand-in that shares the shadow of `matrix.data`, and so sees later writes."""
    if not scipy.sparse.issparse(matrix) or matrix.format not in ("csr", "csc", "coo") or matrix.ndim != 2:
        return None
    pattern = matrix.coords if matrix.format == "coo" else (matrix.indices, matrix.indptr)
    if is_traced(pattern):
        return None
    coo = matrix.tocoo(copy=False)
    return Triplets(asarray(matrix.data), coo.row, coo.col, coo.shape, scipy.sparse.isspmatrix(matrix))


def _diagonal(shape: Any, values: Array, k: int) -> tuple[Array, Array, Array]:
    """The values, rows and columns that `setdiag` writes."""
    values, length = asarray(values), min(shape[0] + min(k, 0), shape[1] - max(k, 0))
    if length <= 0 or values.ndim > 1:
        raise ShapeError(f"values of shape {values.shape} do not fit diagonal {k} of a matrix of shape {shape}")
    values = values[:length] if values.ndim else np.broadcast_to(values, (length,))
    rows = np.arange(operator.index(values.shape[0])) - min(k, 0)
    return values, rows, rows + k


class _Rebuilt(Triplets):
    """What replaces a matrix that gains entries."""

    __slots__ = ()

    def setdiag(self, values: Array, k: int = 0) -> None:
        values, rows, columns = _diagonal(self.shape, values, k)
        stays = (self._columns - self._rows != k) | (self._rows > rows.max(initial=-1))
        self._values = np.concatenate([self._values[stays], values.astype(self.dtype)])
        self._rows = np.concatenate([self._rows[stays], rows])
        self._columns = np.concatenate([self._columns[stays], columns])


def _setdiag(matrix: Any, values: Array, k: int = 0) -> None:
    filled = exposing.holds_shadow(matrix)
    if not filled and not is_traced(values):
        matrix.setdiag(values, k)
        return
    if matrix.format in ("csr", "csc"):
        values, rows, columns = _diagonal(matrix.shape, values, k)
        coo = matrix.tocoo(copy=False)
        places = np.flatnonzero((coo.col - coo.row == k) & (coo.row <= rows.max(initial=-1)))
        if np.array_equal(coo.row[places], rows):  # SciPy then writes in place too
            writable(matrix.data)[places] = values
            return
    if filled:
        raise GradfuseError(
            "a sparse matrix of traced values cannot gain entries", "Set the diagonal first, or add a diagonal matrix."
        )
    old = Triplets.of(matrix)
    new = _Rebuilt(old._values, old._rows, old._columns, old.shape, old._legacy)
    new.setdiag(values, k)
    current().shadows.objects[id(matrix)] = matrix, new


exposing.STAND_INS.append(_over_its_data)
exposing.WRITERS.add("setdiag")
for _method in methods("setdiag"):
    table.register(_method, _setdiag)
    table.EAGER.add(id(_method))
