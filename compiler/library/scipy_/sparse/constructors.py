"""Building a sparse matrix from traced values."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.sparse.entries import picked
from gradfuse.compiler.library.scipy_.sparse.indexing import is_whole_number
from gradfuse.compiler.library.scipy_.sparse.known import decided, known
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix
from gradfuse.compiler.library.scipy_.sparse.pattern import FORMATS, ITEMWISE, Pattern, Plain, class_of
from gradfuse.compiler.library.scipy_.sparse.stored import as_dense, is_sparse
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, concrete, inexact


def _shape(shape: Any) -> tuple[int, ...] | None:
    return None if shape is None else tuple(map(operator.index, shape))


def _numbers(array: Array) -> Array:
    shape = tuple(map(operator.index, array.shape))
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)


def _laid_over(layout: Plain, values: Array) -> SparseMatrix:
    """A matrix whose `data` is `values` itself."""
    pattern, _ = Pattern.split(layout)
    return SparseMatrix(pattern, values.reshape(-1)[: pattern.size])


def _compressed(format: str, legacy: bool, data: Array, indices: Any, starts: Any, shape: Any) -> SparseMatrix:
    """With indices that only a call knows."""
    indices, starts = asarray(indices), asarray(starts)
    valid = (starts[0] == 0) & (starts[-1] == data.size) & np.all(starts[1:] >= starts[:-1])
    require(valid, "indptr must rise from 0 to the number of values")
    step, major = 1 if format == "csr" else -1, np.searchsorted(starts, np.arange(len(data)), side="right") - 1
    shape = shape or (len(starts) - 1, operator.index(indices.max()) + 1)[::step]
    if shape[format == "csc"] != len(starts) - 1:
        raise ShapeError(f"an indptr of length {len(starts)} does not fit the shape {shape}")
    return SparseMatrix.from_entries(data, (major, indices)[::step], shape, format, legacy)


def _converted(matrix: SparseMatrix, format: str, legacy: bool) -> SparseMatrix:
    """A new object, which shares the values if it can."""
    matrix = matrix.asformat(format).mapped(lambda values: values)
    held = matrix._pattern.held
    matrix._pattern, _ = Pattern.split(class_of(held.format, legacy)(held), format)
    return matrix


def _build(
    format: str,
    legacy: bool,
    arg1: Any,
    shape: Any = None,
    dtype: npt.DTypeLike | None = None,
    copy: bool = False,
    blocksize: tuple[int, int] | None = None,
    *,
    maxprint: int | None = None,
) -> Any:
    cls, shape = class_of(format, legacy), _shape(shape)
    if isinstance(arg1, tuple) and all(map(is_whole_number, arg1)):
        return cls(_shape(arg1), dtype=dtype)
    if not isinstance(arg1, tuple):
        source = SparseMatrix.of(arg1 if is_sparse(arg1) or not legacy else np.atleast_2d(as_dense(arg1)))
        if shape not in (None, source.shape):
            raise ShapeError(f"the shape {shape} is not that of the matrix, {source.shape}")
        source = source.astype(dtype or source.dtype, copy=copy)
        matrix = _converted(source, format, legacy)
    elif format in ITEMWISE:
        raise TypeError(f"{cls.__name__} cannot be made from a tuple of arrays")
    else:
        data = asarray(arg1[0], dtype).copy() if copy else asarray(arg1[0], dtype)
        if format == "dia":
            matrix = _laid_over(cls((_numbers(data), *decided(arg1[1])), shape), data)
        elif len(arg1) == 2:
            matrix = SparseMatrix.from_entries(data, list(arg1[1]), shape, format, legacy)
        elif format == "bsr" or known(*arg1[1:]) is not None:
            structure = decided(*arg1[1:])
            if not sizes.is_static(data.shape):
                data = data.reshape(len(structure[0]), *data.shape[1:])
            matrix = _laid_over(cls((_numbers(data), *structure), shape), data)
        else:
            matrix = _compressed(format, legacy, data, arg1[1], arg1[2], shape)
    return matrix if blocksize is None else matrix.tobsr(blocksize, copy=False)


def _diags(
    legacy: bool,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: npt.DTypeLike | None = None,
) -> SparseMatrix:
    if not np.ndim(offsets) and (diagonals := asarray(diagonals)).ndim < 2:
        diagonals = [diagonals]
    bands = [np.atleast_1d(inexact(band) if dtype is None else asarray(band, dtype)) for band in diagonals]
    starts = np.cumsum([0, *map(len, bands)])
    numbers = [_numbers(band) + start for band, start in zip(bands, starts)]
    make = scipy.sparse.diags if legacy else scipy.sparse.diags_array
    offsets = np.atleast_1d(concrete(offsets, "an offset"))
    pattern, places = Pattern.split(make(numbers, offsets=offsets, shape=_shape(shape), format=format, dtype=np.intp))
    return SparseMatrix(pattern, picked(np.concatenate(bands), places - 1))


def _spdiags(data: Array, diags: Any, m: Any = None, n: Any = None, format: str | None = None) -> SparseMatrix:
    data = np.atleast_2d(asarray(data))
    return _laid_over(scipy.sparse.spdiags(_numbers(data), *decided(diags), m, n), data).asformat(format)


table.register(scipy.sparse.spdiags, _spdiags)
table.register(scipy.sparse.diags, functools.partial(_diags, True))
table.register(scipy.sparse.diags_array, functools.partial(_diags, False))
for _format in FORMATS:
    for _legacy in False, True:
        table.register(class_of(_format, _legacy), functools.partial(_build, _format, _legacy))
