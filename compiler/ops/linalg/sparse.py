"""Products with a constant sparse matrix in the CSR format, and solves with one that is given by its entries."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NoReturn, TypeAlias

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Node, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import like_first, like_last

Options: TypeAlias = tuple[tuple[str, object], ...]  # keywords for SciPy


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


@functools.cache
def kept_factors() -> dict[object, tuple[Any, bool]]:
    """By a digest of its matrix, each factorisation and whether its transpose has been used. The latest is last."""
    return {}


def sparse_factors(values: Array, rows: Array, columns: Array, size: int, transposed: bool, options: Options) -> Any:
    """SuperLU's factors, or None if the matrix is singular.

    Factorising costs far more than solving, so those of a forward pass are kept for its backward pass, up to 2**25
    entries. Once that has run, all but a few are dropped.
    """
    import hashlib

    import scipy.sparse.linalg

    digest, kept = hashlib.sha256(), kept_factors()
    for array in values, rows, columns:
        digest.update(np.ascontiguousarray(array).data)
    if (found := kept.pop(key := (digest.digest(), values.dtype, size, options), None)) is None:
        older = list(kept.items())[::-1]
        room = 0 if any(used for _, (_, used) in older[:1]) else 2**25
        for age, (other, (factors, _)) in enumerate(older):
            room -= 2**13 + (factors.nnz if factors else 0)
            if age >= 3 and room < 0:
                kept.pop(other, None)
        settings: dict[str, Any] = dict(options)
        matrix = scipy.sparse.csc_array((values, (rows, columns)), (size, size))
        try:
            found = scipy.sparse.linalg.splu(matrix, **settings | {"options": dict(settings.get("options", ()))}), False
        except RuntimeError:
            found = None, False
    kept[key] = found[0], transposed
    return found[0]


def sparse_singular(values: Array, rows: Array, columns: Array, size: int, options: Options) -> Array:
    found = np.empty(values.shape[:-1], bool)
    for i in np.ndindex(found.shape):
        found[i] = sparse_factors(values[i], rows[i], columns[i], size, False, options) is None
    return found[()]


def sparse_solve(
    values: Array, rows: Array, columns: Array, b: Array, transposed: bool, options: Options, warns: bool
) -> Array:
    """Values in the same place add up. The solution for a singular matrix is NaN."""
    import scipy.sparse.linalg

    x = np.full(b.shape, np.nan, b.dtype)
    for i in np.ndindex(b.shape[:-2]) if b.size else ():
        if factors := sparse_factors(values[i], rows[i], columns[i], b.shape[-2], transposed, options):
            x[i] = factors.solve(b[i], "T" if transposed else "N")
        elif warns:
            warnings.warn("Matrix is exactly singular", scipy.sparse.linalg.MatrixRankWarning, stacklevel=2)
    return x


def sparse_pivots(values: Array, rows: Array, columns: Array, size: int, options: Options) -> Array:
    found = np.full((*values.shape[:-1], size), np.nan, values.dtype)
    for i in np.ndindex(values.shape[:-1]):
        if factors := sparse_factors(values[i], rows[i], columns[i], size, False, options):
            found[i] = factors.U.diagonal()
    return found


def sparse_pivot_slopes(values: Array, rows: Array, columns: Array, weights: Array, options: Options) -> Array:
    """The entries of inv(U) @ diag(weights) @ inv(L) that face the matrix's own, a block of columns at a time."""
    from scipy.sparse.linalg import spsolve_triangular

    found, size = np.full(values.shape, np.nan, values.dtype), weights.shape[-1]
    for i in np.ndindex(values.shape[:-1]):
        if factors := sparse_factors(values[i], rows[i], columns[i], size, True, options):
            lower, upper, row, column = factors.L, factors.U, factors.perm_r[rows[i]], factors.perm_c[columns[i]]
            for start in range(0, size, 128):
                block = np.eye(size, min(128, size - start), -start, values.dtype)
                block = spsolve_triangular(lower, block, unit_diagonal=True) * weights[i][:, None]
                here = np.flatnonzero(row // 128 == start // 128)
                found[i][here] = spsolve_triangular(upper, block, lower=False)[column[here], row[here] - start]
    return found


def _product_type(
    data: Type, indices: Type, starts: Type, x: Type, *, shape: tuple[int, int], transposed: bool
) -> Type:
    return Type((*x.shape[:-2], shape[transposed], x.shape[-1]), x.dtype)


def _product_vjp(i: int, g: Array, out: Array, *inputs: Array, shape: tuple[int, int], transposed: bool) -> Array:
    return SPARSE_PRODUCT(*inputs[:3], g, shape=shape, transposed=not transposed)


def _solve_vjp(i: int, g: Array, out: Array, *inputs: Array, transposed: bool, options: Options, warns: bool) -> Array:
    pulled = SPARSE_SOLVE(*inputs[:3], g, transposed=not transposed, options=options, warns=False)
    if i == 3:
        return pulled
    rows, columns = (inputs[2], inputs[1]) if transposed else inputs[1:3]
    return -np.sum(
        np.take_along_axis(pulled, rows[..., None], -2) * np.take_along_axis(out, columns[..., None], -2), -1
    )


def _product_extents(node: Node) -> tuple[Dim, ...] | None:
    _, indices, _, x = node.inputs
    return (*node.params["shape"], x.shape[-1]) if x.ndim == 2 and indices.dtype == np.int32 else None


def _singular_type(values: Type, *places: Type, **params: object) -> Type:
    return Type(values.shape[:-1], np.dtype(bool))


def _pivots_type(values: Type, *places: Type, size: int, options: Options) -> Type:
    return Type((*values.shape[:-1], size), values.dtype)


def _pivots_vjp(i: int, g: Array, out: Array, *inputs: Array, size: int, options: Options) -> Array:
    return _PIVOT_SLOPES(*inputs, g * out, options=options)


def _pivot_slopes_vjp(*args: object, **params: object) -> NoReturn:
    raise GradfuseError(
        "the diagonal of splu's U has only a first derivative, in reverse mode", "Use np.linalg.slogdet if it is small."
    )


SPARSE_PRODUCT = Kernel(
    sparse_product,
    _product_type,
    _product_vjp,
    core=(1, 1, 1, 2),
    discards=True,
    columns=True,
    routines=(Routine("sparse_product", ("transposed",), extents=_product_extents),),
)
SPARSE_SOLVE = Kernel(sparse_solve, like_last, _solve_vjp, core=(1, 1, 1, 2), columns=True)
SPARSE_PIVOTS = Kernel(sparse_pivots, _pivots_type, _pivots_vjp, core=(1, 1, 1))
_PIVOT_SLOPES = Kernel(sparse_pivot_slopes, like_first, _pivot_slopes_vjp, core=(1, 1, 1, 1))
SPARSE_SINGULAR = Kernel(sparse_singular, _singular_type, None, core=(1, 1, 1))
