"""Eigenvalues, singular values and QR, and what is computed from them."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.numpy_ import linalg, norms
from gradfuse.compiler.library.numpy_._matrices import matrices, same_batch, square
from gradfuse.compiler.library.scipy_.linalg.solvers import cholesky, floats, solve_triangular
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.ops.linalg.common import adjoint, conjugate, hermitian
from gradfuse.compiler.ops.linalg.orthogonal import SCIPY_SVD
from gradfuse.compiler.ops.linalg.spectral import SCIPY_EIG, SCIPY_EIGH
from gradfuse.compiler.tracing.define import asarray, cast, fresh, implements
from gradfuse.compiler.tracing.trace import current


def _generalised_eigh(a: Array, b: Array, lower: bool, kind: int) -> tuple[Array, Array]:
    """By way of b's Cholesky factor, as in LAPACK."""
    a, b = same_batch(*map(square, floats(a, b)))
    factor, a = cholesky(b, True) if lower else adjoint(cholesky(b)), hermitian(a, lower)
    if kind == 1:
        reduced = solve_triangular(factor, adjoint(solve_triangular(factor, a, lower=True)), lower=True)
    else:
        reduced = adjoint(factor) @ a @ factor
    w, v = SCIPY_EIGH(reduced, UPLO="L" if lower else "U", driver="evd")
    return w, factor @ v if kind == 3 else solve_triangular(factor, v, "C", lower=True)


@implements(scipy.linalg.eigh)
def eigh(
    a: Array,
    b: Array | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    driver: str | None = None,
) -> Any:
    if type not in (1, 2, 3) or driver not in (
        None,
        *(("ev", "evd", "evr", "evx") if b is None else ("gv", "gvd", "gvx")),
    ):
        raise unhandled("scipy.linalg.eigh", f"type={type} and driver={driver!r}")
    if b is None:
        w, v = SCIPY_EIGH(square(*floats(a)), UPLO="L" if lower else "U", driver=driver or "evr")
    else:
        w, v = _generalised_eigh(a, b, lower, type)
    if subset_by_index is not None:
        first, last = subset_by_index = [int(index) for index in subset_by_index]
        if not 0 <= first <= last < a.shape[-1]:
            raise ShapeError(f"eigenvalues {first} to {last} are not among those of a matrix of shape {a.shape}")
        w, v = w[..., first : last + 1], v[..., first : last + 1]
    if eigvals_only:
        return w
    if subset_by_index is not None or driver in ("gv", "gvx"):  # these find the vectors another way, with other signs
        given = [STOP_GRADIENT(x) for x in (a, b) if x is not None]
        options = {"lower": lower, "type": type, "subset_by_index": subset_by_index, "driver": driver}
        theirs = as_it_stands(scipy.linalg.eigh, *given, **options)[1]
        v = np.where((conjugate(v) * theirs).real.sum(-2, keepdims=True) < 0, -v, v)
    return w, v


@implements(scipy.linalg.eigvalsh)
def eigvalsh(a: Array, b: Array | None = None, **options: Any) -> Array:
    return eigh(a, b, eigvals_only=True, **options)


@implements(scipy.linalg.eigvals)
def eigvals(a: Array, b: None = None, overwrite_a: bool = False, *, check_finite: bool = True) -> Array:
    if b is not None:
        raise unhandled("scipy.linalg.eigvals", "a second matrix")
    return SCIPY_EIG(square(*floats(a)))[0]


@implements(scipy.linalg.eig)
def eig(
    a: Array,
    b: None = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    if b is not None or left:
        raise unhandled("scipy.linalg.eig", "a second matrix or left eigenvectors")
    w, v = SCIPY_EIG(square(*floats(a)))
    if not right:
        return w
    return w, v.real if a.dtype.kind != "c" and np.all(w.imag == 0) else v


@implements(scipy.linalg.svd)
def svd(
    a: Array,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    if lapack_driver not in ("gesdd", "gesvd"):
        raise unhandled("scipy.linalg.svd", f"lapack_driver={lapack_driver!r}")
    result = SCIPY_SVD(matrices(*floats(a)), full_matrices=bool(full_matrices and compute_uv), driver=lapack_driver)
    return result if compute_uv else result[1]


@implements(scipy.linalg.svdvals)
def svdvals(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return svd(a, compute_uv=False)


@implements(scipy.linalg.qr)
def qr(
    a: Array,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    if mode not in ("full", "qr", "r", "economic"):
        raise unhandled("scipy.linalg.qr", f"mode={mode!r}")
    a, pivots = matrices(*floats(a)), []
    if pivoting:
        pivots = [as_it_stands(scipy.linalg.qr, STOP_GRADIENT(a), mode="r", pivoting=True)[1]]
        a = np.take_along_axis(a, pivots[0][..., None, :], -1)
    q, r = linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r, *pivots) if mode == "r" else (q, r, *pivots)


@implements(scipy.linalg.pinv)
def pinv(a: Array, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    inverse, rank, _ = linalg.truncated_inverse(matrices(*floats(a)), rtol, 0 if atol is None else atol)
    return (inverse, rank) if return_rank else inverse


@implements(scipy.linalg.pinvh)
def pinvh(
    a: Array,
    atol: Any = None,
    rtol: Any = None,
    lower: bool = True,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    return pinv(hermitian(square(*floats(a)), lower), atol=atol, rtol=rtol, return_rank=return_rank)


@implements(scipy.linalg.lstsq)
def lstsq(
    a: Array,
    b: Array,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Array, ...]:
    if lapack_driver not in (None, "gelsd", "gelss"):
        raise unhandled("scipy.linalg.lstsq", f"lapack_driver={lapack_driver!r}")
    a, b = floats(a, b)
    x, residuals, rank, s = linalg.least_squares(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    # One right-hand side has a scalar residual at full rank, so the number of axes hangs on a decision.
    if not (b.ndim == 1 and sizes.typical(a.shape[0]) > sizes.typical(a.shape[1]) and _is_overdetermined(a, rank)):
        residuals = linalg.if_overdetermined(residuals, a, rank)
    return x, residuals, rank, s


def _is_overdetermined(a: Array, rank: Array) -> bool:
    return bool((rank == a.shape[1]) & (rank < a.shape[0]))


@implements(scipy.linalg.norm, view=True)
def norm(
    a: Array, ord: Any = None, axis: AxisLike | None = None, keepdims: bool = False, check_finite: bool = True
) -> Array:
    whole = a.dtype.kind in "fc" and axis is None and not keepdims and 0 not in [sizes.typical(n) for n in a.shape]
    if whole and a.ndim == 1 and ord in (None, 2):  # BLAS scales, so that no square overflows
        top = STOP_GRADIENT(np.abs(a).max(initial=0))
        scale = nonzero_or_one(np.where(np.isfinite(top), top, 1))
        result = scale * norms.norm(a / scale)
    elif whole and a.ndim == 2 and ord in (1, np.inf):
        result = norms.norm(a, ord)
    else:
        return fresh(norms.norm(a, ord, axis, keepdims))
    return current().wrap(cast(asarray(result), np.float64).node, weak=True)  # a Python float, as SciPy gives
