"""Functions of a matrix as a whole, and Sylvester's equation. They are smooth at repeated eigenvalues."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import (
    as_real_blocks,
    each_matrix,
    from_real_rows,
    like_first,
    like_last,
    real_dtype,
)


def matrix_exp(a: Array) -> Array:
    import scipy.linalg

    return scipy.linalg.expm(a)


def matrix_log(a: Array) -> Array:
    """The logarithm of complex matrices."""
    import scipy.linalg

    return each_matrix(lambda x: scipy.linalg.logm(x if x.imag.any() else x.real).astype(a.dtype), a)


def matrix_root(a: Array) -> Array:
    """The square root of complex matrices. A real one is passed as such, so that a real root is exactly real."""
    import scipy.linalg

    return each_matrix(lambda x: scipy.linalg.sqrtm(x if x.imag.any() else x.real).astype(a.dtype), a)


def solve_sylvester(a: Array, b: Array, q: Array) -> Array:
    """Solve a @ x + x @ b = q."""
    import scipy.linalg

    return each_matrix(lambda a, b, q: scipy.linalg.solve_sylvester(a, b, q) if q.any() else q.copy(), a, b, q)


def balancing_scale(g: Array, a: Array) -> Array:
    """A power of two that brings g to a's size, or to 1 if that is less, so that it does not spoil a's accuracy."""
    sizes = [np.frexp(abs(x).max((-2, -1), keepdims=True, initial=0))[1] for x in (a, g)]
    limit = np.finfo(a.dtype).maxexp - 2
    return np.ldexp(np.ones((), a.real.dtype), np.clip(np.minimum(sizes[0], 0) - sizes[1], -limit, limit))


def _by_blocks(function: Callable[[Array], Array], g: Array, a: Array) -> Array:
    """f([[a, g], [0, a]]) holds f's derivative along g in its corner."""
    size, scale = a.shape[-1], BALANCING_SCALE(g, a)
    rows = np.concatenate([a.mT, g * scale], -1), np.concatenate([np.zeros_like(a), a.mT], -1)
    return function(np.concatenate(rows, -2))[..., :size, size:] / scale


def _log_vjp(i: int, g: Array, out: Array, a: Array) -> Array:
    """As 2 * log(sqrt(a)): in the blocks, rounding would split a negative eigenvalue across the branch cut."""
    root = MATRIX_ROOT(a)
    return SOLVE_SYLVESTER(root.mT, root.mT, 2 * _by_blocks(MATRIX_LOG, g, root))


def _sylvester_vjp(i: int, g: Array, x: Array, a: Array, b: Array, q: Array) -> Array:
    d_q = SOLVE_SYLVESTER(a.mT, b.mT, g)
    return d_q if i == 2 else -(x.mT @ d_q if i else d_q @ x.mT)


def _in_real_blocks(a: Array) -> Array | None:
    n = a.shape[-1]
    return from_real_rows(MATRIX_EXP(as_real_blocks(a))[..., :n], n) if a.dtype.kind == "c" else None


def _balance_by_logarithms(g: Array, a: Array) -> Array:
    g, a = (np.maximum(abs(x.real), abs(x.imag)).max((-2, -1), keepdims=True) for x in (g, a))
    own, other = (np.where((x > 0) & (x < np.inf), np.floor(np.log2(x)) + 1, 0) for x in (a, g))
    limit = np.finfo(a.dtype).maxexp - 2
    return np.exp2(np.clip(np.minimum(own, 0) - other, -limit, limit))


MATRIX_EXP: Kernel = Kernel(
    matrix_exp,
    like_first,
    lambda i, g, out, a: _by_blocks(MATRIX_EXP, g, a),
    core=(2,),
    routines=(Routine("matrix_exp", copies=6, cost=lambda n, _: 3 * n * n * (n + 6)),),
    written_out=_in_real_blocks,
    overflows=True,
    saturates=True,
)
MATRIX_LOG: Kernel = Kernel(matrix_log, like_first, _log_vjp, core=(2,))
MATRIX_ROOT = Kernel(matrix_root, like_first, lambda i, g, out, a: SOLVE_SYLVESTER(out.mT, out.mT, g), core=(2,))
SOLVE_SYLVESTER: Kernel = Kernel(solve_sylvester, like_last, _sylvester_vjp, core=(2, 2, 2))
BALANCING_SCALE = Kernel(
    balancing_scale,
    lambda g, a: Type((*a.shape[:-2], 1, 1), real_dtype(a.dtype)),
    None,
    core=(2, 2),
    written_out=_balance_by_logarithms,
)
