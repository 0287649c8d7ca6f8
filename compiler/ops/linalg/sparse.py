"""Products and solves with a sparse matrix: a constant one in the CSR format, or traced values with their places."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import like_last


def sparse_matrix(data: Array, indices: Array, starts: Array, shape: tuple[int, int], transposed: bool) -> Any:
    """The matrix is a constant, so along any batch axes it only repeats."""
    import scipy.sparse

    arrays = tuple(x[(0,) * (x.ndim - 1)] for x in (data, indices, starts))
    return scipy.sparse.csc_array(arrays, shape[::-1]) if transposed else scipy.sparse.csr_array(arrays, shape)


def by_columns(function: Any, x: Array, rows: int) -> Array:
    """A linear map of the columns of one matrix, for a stack of them."""
    if not x.size or not rows:
        return np.zeros((*x.shape[:-2], rows, x.shape[-1]), x.dtype)
    if x.ndim == 2:
        return function(x)
    columns = np.moveaxis(x, -2, 0)
    return np.moveaxis(function(columns.reshape(len(columns), -1)).reshape(rows, *columns.shape[1:]), 0, -2).copy()


def sparse_product(
    data: Array, indices: Array, starts: Array, x: Array, shape: tuple[int, int], transposed: bool
) -> Array:
    return by_columns(lambda y: sparse_matrix(data, indices, starts, shape, transposed) @ y, x, shape[transposed])


@functools.lru_cache(4)
def sparse_factors(data: bytes, indices: bytes, starts: bytes, dtype: npt.DTypeLike, index_dtype: Any) -> Any:
    """Factorising costs far more than solving, and the backward pass and later calls have the same matrix."""
    import scipy.sparse.linalg

    arrays = np.frombuffer(data, dtype), np.frombuffer(indices, index_dtype), np.frombuffer(starts, index_dtype)
    try:
        return scipy.sparse.linalg.splu(sparse_matrix(*arrays, (len(arrays[2]) - 1,) * 2, False).tocsc())
    except RuntimeError as error:
        raise np.linalg.LinAlgError("Singular matrix") from error


def sparse_solve(data: Array, indices: Array, starts: Array, b: Array, transposed: bool) -> Array:
    def solve(columns: Array) -> Array:
        raw = [x[(0,) * (x.ndim - 1)].tobytes() for x in (data, indices, starts)]
        return sparse_factors(*raw, data.dtype, indices.dtype).solve(columns, "T" if transposed else "N")

    return by_columns(solve, b, b.shape[-2])


def triplet_solve(values: Array, rows: Array, columns: Array, b: Array, transposed: bool) -> Array:
    import scipy.sparse

    x = np.empty(b.shape, b.dtype)
    for i in np.ndindex(b.shape[:-2]):
        a = scipy.sparse.csr_array((values[i], (rows[i], columns[i])), (b.shape[-2],) * 2)
        x[i] = sparse_solve(a.data, a.indices, a.indptr, b[i], transposed)
    return x


def _product_type(
    data: Type, indices: Type, starts: Type, x: Type, *, shape: tuple[int, int], transposed: bool
) -> Type:
    return Type((*x.shape[:-2], shape[transposed], x.shape[-1]), x.dtype)


def _product_vjp(i: int, g: Array, out: Array, *inputs: Array, shape: tuple[int, int], transposed: bool) -> Array:
    return SPARSE_PRODUCT(*inputs[:3], g, shape=shape, transposed=not transposed)


def _solve_vjp(i: int, g: Array, out: Array, *inputs: Array, transposed: bool) -> Array:
    return SPARSE_SOLVE(*inputs[:3], g, transposed=not transposed)


def _triplet_solve_vjp(i: int, g: Array, out: Array, *inputs: Array, transposed: bool) -> Array:
    pulled = TRIPLET_SOLVE(*inputs[:3], g, transposed=not transposed)
    if i == 3:
        return pulled
    rows, columns = (inputs[2], inputs[1]) if transposed else inputs[1:3]
    return -np.sum(
        np.take_along_axis(pulled, rows[..., None], -2) * np.take_along_axis(out, columns[..., None], -2), -1
    )


SPARSE_PRODUCT = Kernel(sparse_product, _product_type, _product_vjp, core=(1, 1, 1, 2), discards=True, columns=True)
SPARSE_SOLVE = Kernel(sparse_solve, like_last, _solve_vjp, core=(1, 1, 1, 2), columns=True)
TRIPLET_SOLVE = Kernel(triplet_solve, like_last, _triplet_solve_vjp, core=(1, 1, 1, 2), columns=True)
