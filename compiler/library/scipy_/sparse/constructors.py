"""Building a sparse matrix from traced values."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import ShapeLike
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.sparse.triplets import Triplets
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, concrete, implements, inexact


def _compressed(format: str, data: Array, indices: Any, starts: Any) -> tuple[Array, Array, int]:
    indices, starts = asarray(indices), asarray(starts)
    valid = (starts[0] == 0) & (starts[-1] == data.size) & np.all(starts[1:] >= starts[:-1])
    require(valid, "indptr must rise from 0 to the number of values")
    major = np.searchsorted(starts, np.arange(len(data)), side="right") - 1
    return (major, indices, len(starts) - 1) if format == "csr" else (indices, major, len(starts) - 1)


def _build(
    format: str, legacy: bool, arg1: Any, shape: Any = None, dtype: npt.DTypeLike | None = None, copy: bool = False
) -> Triplets:
    if isinstance(arg1, Triplets) and (shape is None or tuple(shape) == arg1.shape):
        values = asarray(arg1._values, dtype).copy()
        return Triplets(values, arg1._rows, arg1._columns, arg1.shape, legacy)
    if not isinstance(arg1, tuple):
        raise unhandled(f"a {format} matrix", "anything but (data, (row, col)) or (data, indices, indptr)")
    data = asarray(arg1[0], dtype)
    lengths: list[Any] = [None, None] if shape is None else list(shape)
    if data.ndim == 1 and len(arg1) == 3 and format != "coo":
        rows, columns, count = _compressed(format, data, *arg1[1:])
        if lengths[format == "csc"] not in (None, count):
            raise ShapeError(f"an indptr of length {count + 1} does not fit the shape {shape}")
        lengths[format == "csc"] = count
    elif data.ndim == 1 and len(arg1) == 2 and len(arg1[1]) == len(lengths) == 2:
        rows, columns = map(asarray, arg1[1])
    else:
        raise unhandled(f"a {format} matrix", "anything but a vector of values with rows and columns")
    if not rows.shape == columns.shape == data.shape:
        raise ShapeError(f"{data.shape} values do not match {rows.shape} rows and {columns.shape} columns")
    shape = [operator.index(at.max()) + 1 if n is None else n for at, n in zip((rows, columns), lengths)]
    require((rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1]), "an index is outside the matrix")
    shares = not copy and (format == "coo" or len(arg1) == 3)  # then SciPy sees later writes to the values
    return Triplets(data if shares else data.copy(), rows, columns, shape, legacy)


def _banded(bands: list[Array], offsets: list[int], shape: ShapeLike, legacy: bool) -> Triplets:
    """Each band starts at the edge of the matrix."""
    if len(set(offsets)) < len(offsets):
        raise ShapeError(f"an offset is repeated in {offsets}")
    rows = np.concatenate([np.arange(len(band)) + max(-k, 0) for band, k in zip(bands, offsets)])
    columns = rows + np.repeat(offsets, list(map(len, bands)))
    return Triplets(np.concatenate(bands), rows, columns, shape, legacy)


def _offsets(offsets: Any, count: int) -> list[int]:
    found: list[int] = np.atleast_1d(concrete(offsets, "an offset")).tolist()
    if len(found) != count:
        raise ShapeError(f"{count} diagonals do not match {len(found)} offsets")
    return found


def _diags(
    legacy: bool,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: npt.DTypeLike | None = None,
) -> Triplets:
    if not np.ndim(offsets) and (diagonals := asarray(diagonals)).ndim < 2:
        diagonals = [diagonals]
    bands = [np.atleast_1d(inexact(band) if dtype is None else asarray(band, dtype)) for band in diagonals]
    offsets = _offsets(offsets, len(bands))
    m, n = (len(bands[0]) + abs(offsets[0]),) * 2 if shape is None else map(operator.index, shape)
    for i, (band, k) in enumerate(zip(bands, offsets)):
        length = min(m + k, n - k, m, n)
        if length < 0 or band.ndim != 1 or 1 != len(band) < length:
            raise ShapeError(f"a diagonal of shape {band.shape} does not fit offset {k} of a {m} by {n} matrix")
        bands[i] = np.broadcast_to(band[:length], (length,))
    return _banded(bands, offsets, (m, n), legacy)


@implements(scipy.sparse.spdiags)
def spdiags(data: Array, diags: Any, m: Any = None, n: Any = None, format: str | None = None) -> Triplets:
    """Here a value's place in its row of `data` is its column."""
    data = np.atleast_2d(data)
    m, n = (data.shape[1],) * 2 if m is None else m if n is None else (m, n)
    offsets = _offsets(diags, len(data))
    return _banded([band[max(k, 0) : max(min(n, m + k), 0)] for band, k in zip(data, offsets)], offsets, (m, n), True)


table.register(scipy.sparse.diags, functools.partial(_diags, True))
table.register(scipy.sparse.diags_array, functools.partial(_diags, False))
for _format in "coo", "csr", "csc":
    for _kind in "array", "matrix":
        table.register(
            getattr(scipy.sparse, f"{_format}_{_kind}"), functools.partial(_build, _format, _kind == "matrix")
        )
