"""Triangular solves and Cholesky's factorisation.

LAPACK wants Fortran order, so the kernels hand it the transposed problem, which needs no copy of a C array.
"""

from __future__ import annotations

import functools

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.c_forms import Routine, on_small
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import (
    adjoint,
    conjugate,
    conjugating,
    each_matrix,
    half_triangle,
    hermitian,
    keep_zeros,
    like_first,
    like_last,
    outer_sum,
    scipy_routine,
    triangle,
)

_SMALL = 12  # a stack of matrices up to this size is faster in NumPy's own loop than in one LAPACK call for each
_HALVED = 96


def solve_triangular(a: Array, b: Array, lower: bool, unit: bool = False, cotangent: bool = False) -> Array:
    """Solve a @ x = b, reading one triangle of a. With `unit`, its diagonal counts as ones."""
    trtrs = scipy_routine("trtrs", a.dtype)
    if trtrs is None or not b.size or (a.ndim > 2 and a.shape[-1] <= _SMALL):
        order = slice(None, None, -1 if lower else 1)  # LU never pivots in an upper triangle
        upper = np.triu(a[..., order, order], int(unit))
        if unit:
            upper += np.eye(a.shape[-1], dtype=a.dtype)
        x = np.ascontiguousarray(np.linalg.solve(upper, b[..., order, :])[..., order, :])
    elif a.ndim > 2:
        x = each_matrix(functools.partial(solve_triangular, lower=lower, unit=unit), a, b)
    else:
        flip = not a.flags.f_contiguous
        x, info = trtrs(a.T if flip else a, b, lower != flip, flip, unit)
        if info:
            raise np.linalg.LinAlgError("Singular matrix")
    return keep_zeros(x, b, -2) if cotangent else x


def cholesky(a: Array) -> Array:
    """np.linalg.cholesky(a), which also works in double precision throughout."""
    double = np.promote_types(a.dtype, np.float64)
    potrf = scipy_routine("potrf", double) if a.ndim == 2 and a.size else None
    if potrf is None:
        return np.linalg.cholesky(a)
    upper, info = potrf(a.T)
    if info:
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return upper.T.astype(a.dtype, copy=False)


def gradient_by_halves(factor: Array, g: Array) -> Array:
    """`cholesky_gradient` of a large real matrix, with a third of the work, and most of that in plain products."""
    k, gemm = len(g) // 2, scipy_routine("gemm", g.dtype)
    result, across = np.zeros_like(g, order="C"), factor[k:, :k]
    result[k:, k:] = corner = cholesky_gradient(factor[k:, k:], g[k:, k:])
    below = gemm(-1.0, across.T, (corner + corner.T).T, 1.0, g[k:, :k].T)
    below = scipy_routine("trsm", g.dtype)(1.0, factor[:k, :k].T, below, overwrite_b=True)
    result[k:, :k] = below.T
    result[:k, :k] = cholesky_gradient(factor[:k, :k], gemm(-1.0, across.T, below, 1.0, g[:k, :k].T, trans_b=True).T)
    return result


def cholesky_gradient(factor: Array, g: Array) -> Array:
    """The gradient in the lower triangle of a, from the gradient g in factor = cholesky(a)."""
    trmm, size = scipy_routine("trmm", g.dtype), g.shape[-1]
    if trmm is None or not g.size or (g.ndim > 2 and size <= 2 * _SMALL):
        half = np.tril(factor.conj().mT @ np.tril(g))
        np.einsum("...ii->...i", half)[...] *= 0.5
        inverse = np.linalg.inv(factor.mT).mT
        result = inverse.conj().mT @ (half + half.conj().mT) @ inverse
    elif g.ndim > 2:
        return each_matrix(cholesky_gradient, factor, g)
    elif size > _HALVED and g.dtype.kind == "f":
        return gradient_by_halves(factor, g)
    else:
        middle = trmm(1.0, factor.T, np.tril(g).T, side=1, trans_a=2, overwrite_b=True)
        inverse, _ = scipy_routine("trtri", g.dtype)(factor.T)
        congruence = scipy_routine("hegst" if g.dtype.kind == "c" else "sygst", g.dtype)
        result = congruence(middle, inverse, itype=2, overwrite_a=True)[0].T
    result = np.tril(result)
    diagonal = np.einsum("...ii->...i", result)
    diagonal[...] = 0.5 * diagonal.real
    return result if np.isfinite(diagonal).all() else keep_zeros(result, g, (-2, -1))


def _solve_vjp(
    i: int, g: Array, x: Array, a: Array, b: Array, *, lower: bool, unit: bool = False, cotangent: bool = False
) -> Array:
    d_b = SOLVE_TRIANGULAR(a.mT, g, lower=not lower, cotangent=True, **({"unit": True} if unit else {}))
    return d_b if i else triangle(outer_sum(-d_b, x), lower, strict=unit)


def _gradient_vjp(i: int, h: Array, out: Array, factor: Array, g: Array) -> Array:
    left = SOLVE_TRIANGULAR(factor, hermitian(h), lower=True, cotangent=True)
    middle = half_triangle(SOLVE_TRIANGULAR(factor, adjoint(left), lower=True, cotangent=True))
    return np.tril(factor @ middle if i else np.tril(g) @ adjoint(middle) - (out + adjoint(out)) @ adjoint(left))


_FLAGS = "transposed", "lower", "unit", "cotangent"
SOLVE_TRIANGULAR = Kernel(
    solve_triangular,
    like_last,
    _solve_vjp,
    core=(2, 2),
    discards=True,
    columns=True,
    routines=(*on_small("solve_triangular", *_FLAGS), Routine("solve_triangular", _FLAGS, home="call", lapack=True)),
)
CHOLESKY = Kernel(
    cholesky,
    like_first,
    lambda i, g, out, a: conjugate(CHOLESKY_GRADIENT(out, conjugate(g))),
    core=(2,),
    discards=True,
    holomorphic=False,
    routines=(*on_small("cholesky"), Routine("cholesky", copies=1, home="call")),
)
CHOLESKY_GRADIENT: Kernel = Kernel(
    cholesky_gradient,
    like_first,
    conjugating(_gradient_vjp),
    core=(2, 2),
    discards=True,
    holomorphic=False,
    routines=(*on_small("cholesky_gradient"), Routine("cholesky_gradient", home="call")),
)
