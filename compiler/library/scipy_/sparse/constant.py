"""A constant sparse matrix, in any format, with traced values; and solving. The matrix is never made dense."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse
import scipy.sparse.linalg

from gradfuse.compiler.errors import GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_.sparse.triplets import Triplets, is_sparse
from gradfuse.compiler.ops.linalg.sparse import SPARSE_PRODUCT, SPARSE_SOLVE, TRIPLET_SOLVE
from gradfuse.compiler.tracing.define import asarray, cast, implements, operand

_FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
_CLASSES = [getattr(scipy.sparse, f"{format}_{kind}") for format in _FORMATS for kind in ("array", "matrix")]


def methods(name: str) -> list[Any]:
    return list(dict.fromkeys(getattr(cls, name) for cls in _CLASSES))


def _refused(what: str) -> GradfuseError:
    return GradfuseError(
        f"{what} cannot be traced", "Multiply a constant sparse matrix by a dense vector or matrix with @."
    )


def _arrays(matrix: Any, dtype: npt.DTypeLike) -> tuple[Any, Any, Any]:
    rows = matrix.tocsr()
    return rows.data.astype(dtype, copy=False), rows.indices, rows.indptr.astype(rows.indices.dtype, copy=False)


def _product(matrix: Any, x: Array, transposed: bool) -> Array:
    """matrix @ x, or matrix.T @ x."""
    if matrix.ndim > 2 or x.ndim not in (1, 2):
        raise _refused(f"a product of a sparse array of shape {matrix.shape} and an array of shape {x.shape}")
    if matrix.ndim == 1:
        return _product(matrix.reshape(1, -1), x, False)[0]
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    if not sizes.agree(shape[not transposed], x.shape[0]):
        raise ShapeError(f"a sparse matrix of shape {shape} does not line up with an axis of length {x.shape[0]}")
    x = cast(x, np.result_type(matrix.dtype, x.dtype))
    result = SPARSE_PRODUCT(
        *_arrays(matrix, x.dtype), x if x.ndim == 2 else x[:, None], shape=shape, transposed=transposed
    )
    return result if x.ndim == 2 else result[:, 0]


@implements(*methods("__matmul__"), *methods("dot"))
def matmul(self: Any, other: object) -> Any:
    return Triplets.of(self) @ other if is_sparse(other) else _product(self, asarray(other), False)


@implements(*methods("__rmatmul__"))
def reflected_matmul(self: Any, other: object) -> Any:
    return other @ Triplets.of(self) if is_sparse(other) else _product(self, asarray(other).T, True).T


def _require_matrix_class(matrix: Any) -> None:
    if not isinstance(matrix, scipy.sparse.spmatrix):
        raise _refused("an elementwise product that makes a sparse array of traced values")


@implements(*methods("__mul__"))
def multiply(self: Any, other: object) -> Any:
    if is_sparse(other) or not operand(other).ndim:
        return Triplets.of(self) * other
    _require_matrix_class(self)
    return matmul(self, other)


@implements(*methods("__truediv__"))
def divide(self: Any, other: Array) -> Any:
    return Triplets.of(self) / other


@implements(*methods("__rmul__"))
def reflected_multiply(self: Any, other: object) -> Any:
    if is_sparse(other) or not operand(other).ndim:
        return Triplets.of(self).__rmul__(other)
    _require_matrix_class(self)
    return reflected_matmul(self, other)


@implements(scipy.sparse.linalg.spsolve)
def spsolve(A: Any, b: Array, permc_spec: str | None = None, use_umfpack: bool = True) -> Array:
    """The options choose only how the same solution is found."""
    if not is_sparse(A):
        raise GradfuseError("spsolve can be traced only with a sparse matrix", "Use np.linalg.solve.")
    if b.ndim not in (1, 2) or A.shape != (A.shape[0],) * 2 or not sizes.agree(A.shape[0], b.shape[0]):
        raise ShapeError(f"a system of shape {A.shape} cannot have a right-hand side of shape {b.shape}")
    b = cast(b, np.result_type(np.promote_types(A.dtype, np.float32), b.dtype))
    columns = b if b.ndim == 2 else b[:, None]
    if isinstance(A, Triplets):
        x = TRIPLET_SOLVE(cast(A._values, b.dtype), A._rows, A._columns, columns, transposed=False)
    else:
        x = SPARSE_SOLVE(*_arrays(A, b.dtype), columns, transposed=False)
    return x[:, 0] if sizes.is_static(x.shape[1:]) and x.shape[1] == 1 else x
