"""np.linalg, apart from its norms and plain products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_._matrices import MatrixShapeError, matrices, solved, square
from gradfuse.compiler.ops.linalg.common import adjoint, hermitian, identity, real_dtype
from gradfuse.compiler.ops.linalg.general import DETERMINANT, INVERSE, INVERSE_OR_NAN, SLOGDET, SOLVE
from gradfuse.compiler.ops.linalg.orthogonal import PSEUDO_INVERSE, QR, SVD
from gradfuse.compiler.ops.linalg.spectral import EIG, EIGH
from gradfuse.compiler.ops.linalg.triangular import CHOLESKY
from gradfuse.compiler.tracing.define import (
    Operand,
    as_size,
    asarray,
    cast,
    fresh,
    full,
    implements,
    inexact,
    promote,
)

_hermitian = hermitian  # which some of NumPy's parameters are called too
_UNSET: Any = object()


@functools.cache
def _named(function: str) -> Callable[..., tuple[Array, ...]]:
    """The named tuple that a function returns, for which NumPy has no public name."""
    return type(getattr(np.linalg, function)(np.eye(1)))


@implements(np.linalg.cholesky)
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    return CHOLESKY(square(a).mT).mT if upper else CHOLESKY(square(a))


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    return solved(SOLVE, square(a), inexact(b))


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    return INVERSE(square(a))


@implements(np.linalg.det)
def det(a: Array) -> Array:
    return DETERMINANT(square(a))


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    return _named("slogdet")(*SLOGDET(square(a)))


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ShapeError(f"UPLO must be 'L' or 'U', not {UPLO!r}", "Name the triangle to read.")
    return _named("eigh")(*EIGH(square(a), UPLO=UPLO.upper()))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return eigh(a, UPLO)[0]  # the gradient needs the vectors


@implements(np.linalg.eig)
def eig(a: Array) -> Any:
    w, v = EIG(square(a))
    narrows = a.dtype.kind != "c" and np.isrealobj(np.linalg.eigvals(np.ones((1, 1))))
    if narrows and np.all(w.imag == 0):  # NumPy decides on the values, so each call checks this decision
        w, v = w.real, v.real
    return _named("eig")(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    return eig(a)[0]


def _hermitian_svd(a: Array) -> tuple[Array, Array, Array]:
    w, u = eigh(a)
    order = np.argsort(np.abs(w))[..., ::-1]
    w, u = np.take_along_axis(w, order, -1), np.take_along_axis(u, order[..., None, :], -1)
    return u, np.abs(w), adjoint(np.where(w[..., None, :] < 0, -u, u))


@implements(np.linalg.svd)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    result = _hermitian_svd(a) if hermitian else SVD(matrices(a), full_matrices=bool(full_matrices and compute_uv))
    return _named("svd")(*result) if compute_uv else result[1]


@implements(np.linalg.svdvals)
def svdvals(x: Array, /) -> Array:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise unhandled("np.linalg.qr", f"mode={mode!r}")
    q, r = QR(matrices(a), mode="complete" if mode == "complete" else "reduced")
    return r if mode == "r" else _named("qr")(q, r)


def truncated_inverse(a: Array, relative: Any, absolute: Any = 0) -> tuple[Array, Array, Array]:
    """The pseudo-inverse, the rank and the singular values. A relative tolerance of None is size times epsilon."""
    u, s, vh = SVD(a, full_matrices=False)
    if relative is None:
        relative = sizes.larger(*a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    kept = s > (absolute + asarray(relative) * s.max(-1, initial=0))[..., None]
    if kept.shape != s.shape:
        raise unhandled("a pseudo-inverse", "more tolerances than matrices")
    return PSEUDO_INVERSE(a, u, s, vh, kept), kept.sum(-1), s


@implements(np.linalg.pinv)
def pinv(a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Array:
    if rcond is not None and rtol is not _UNSET:
        raise ShapeError("rtol and rcond cannot both be set", "Pass one of them.")
    tolerance = rcond if rcond is not None else 1e-15 if rtol is _UNSET else rtol
    return truncated_inverse(_hermitian(square(a)) if hermitian else matrices(a), tolerance)[0]


def least_squares(a: Array, b: Array, cutoff: Any) -> tuple[Array, Array, Array, Array]:
    """The solution, each column's squared residual, the rank and the singular values."""
    if a.ndim != 2 or b.ndim not in (1, 2) or not sizes.agree(a.shape[0], b.shape[0]):
        raise MatrixShapeError(f"shapes {a.shape} and {b.shape} do not make one least-squares problem")
    inverse, rank, s = truncated_inverse(a, cutoff)
    x = inverse @ b
    error = b - a @ x
    return x, (error.conj() * error).real.sum(0), rank, s


def if_overdetermined(residuals: Array, a: Array, rank: Array) -> Array:
    """The residuals if `a` is tall and of full rank, else none: a length that depends on values."""
    (m, n), residuals = a.shape, np.atleast_1d(residuals)
    if sizes.is_static(a.shape) and m <= n:
        return residuals[:0]
    return residuals[np.broadcast_to((rank == n) & (rank < m), residuals.shape)]


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: Any = None) -> tuple[Array, ...]:
    a, b = promote(inexact(a), inexact(b))
    dtype, double = a.dtype, np.promote_types(a.dtype, np.float64)  # NumPy solves in double precision
    if rcond is not None:
        rcond = np.where((rcond <= 0) | (rcond >= 1), np.finfo(double).eps / 2, rcond)  # as LAPACK reads it
    x, residuals, rank, s = least_squares(cast(a, double), cast(b, double), rcond)
    residuals = if_overdetermined(cast(residuals, real_dtype(dtype)), a, rank)
    return cast(x, dtype), residuals, cast(rank, np.int32), cast(s, real_dtype(dtype))


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Array, tol: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None) -> Array:
    if tol is not None and rtol is not None:
        raise ShapeError("tol and rtol cannot both be set", "Pass one of them.")
    if A.ndim < 2:
        return cast(np.any(A != 0), np.intp)
    s = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is None:
        tol = s.max(-1, initial=0) * (sizes.larger(*A.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol)
    return (s > asarray(tol)[..., None]).sum(-1)


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    if p in (None, 2, -2):
        s = svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        ratio = np.linalg.matrix_norm(x, ord=p) * np.linalg.matrix_norm(INVERSE_OR_NAN(square(x)), ord=p)
    return np.where(np.isnan(ratio) & ~np.isnan(x).any((-2, -1)), np.inf, ratio)


@implements(np.linalg.matrix_power, view=True)
def matrix_power(a: Array, n: Any) -> Array:
    square(a)
    if isinstance(n, float):
        raise BadTypeError("a matrix power's exponent must be an integer", "Use expm and logm for other powers.")
    n = int(as_size(n))
    if n == 0:
        return fresh(full(a.shape, identity(a), a.dtype), [a])
    squares = [a if n > 0 else inv(a)]
    while len(squares) < abs(n).bit_length():
        squares.append(squares[-1] @ squares[-1])
    return functools.reduce(np.matmul, [x for bit, x in enumerate(squares) if abs(n) >> bit & 1])


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Array:
    factors = [asarray(x) for x in arrays]
    if len(factors) < 2:
        raise ShapeError("multi_dot needs at least two arrays", "Pass a list of them.")
    if len(factors) == 2:
        return np.dot(*factors)
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise MatrixShapeError("multi_dot takes matrices, with vectors only at the ends")
    ends = [x.shape[side] if x.ndim == 2 else 1 for x, side in ((factors[0], 0), (factors[-1], 1))]
    edges = [sizes.typical(size) for size in (ends[0], *(x.shape[0] for x in factors[1:]), ends[1])]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The cost of the product of factors[i:j], and where to split it."""
        costs = ((cheapest(i, k)[0] + cheapest(k, j)[0] + edges[i] * edges[k] * edges[j], k) for k in range(i + 1, j))
        return min(costs, default=(0, i))

    def product(i: int, j: int) -> Array:
        split = cheapest(i, j)[1]
        return factors[i] if j == i + 1 else product(i, split) @ product(split, j)

    return product(0, len(factors))


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind <= 0:
        raise ShapeError(f"ind must be positive, not {ind}", "Give the number of axes that are summed over.")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return inv(a.reshape(sizes.count(rows), sizes.count(columns))).reshape(columns + rows)


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Any = None) -> Array:
    a = a if axes is None else np.moveaxis(a, tuple(axes), tuple(range(-len(axes), 0)))
    rows, columns = a.shape[: b.ndim], a.shape[b.ndim :]
    return solve(a.reshape(sizes.count(rows), sizes.count(columns)), b.reshape(-1)).reshape(columns)


@implements(np.linalg.trace)
def trace(x: Array, /, *, offset: int = 0, dtype: npt.DTypeLike | None = None) -> Array:
    return np.trace(x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal, view=True)
def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    return np.diagonal(x, offset, -2, -1)


@implements(np.linalg.cross)
def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    if not (sizes.agree(x1.shape[axis], 3) and sizes.agree(x2.shape[axis], 3)):
        raise ShapeError(f"np.linalg.cross takes vectors of length 3, not shapes {x1.shape} and {x2.shape}")
    return np.cross(x1, x2, axis=axis)
