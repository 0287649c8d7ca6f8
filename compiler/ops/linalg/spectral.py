"""Eigenvalues and eigenvectors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Facts, Node, Type
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.c_forms import Routine, by_lapack, on_small
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import (
    adjoint,
    conjugating,
    diagonal,
    diagonal_matrix,
    half_triangle,
    in_double,
    like_first,
    real_dtype,
)
from gradfuse.compiler.ops.linalg.freedom import phase_slopes, row_mask, with_real_entries
from gradfuse.compiler.ops.linalg.general import INVERSE, SOLVE_COTANGENT
from gradfuse.compiler.ops.linalg.ties import over_complex_gaps, over_gaps


def scipy_eigh(a: Array, UPLO: str, driver: str) -> tuple[Array, Array]:
    """SciPy's drivers pick other signs than NumPy's does."""
    import scipy.linalg

    values, vectors = np.empty(a.shape[:-1], a.real.dtype), np.empty(a.shape, a.dtype)
    for index in np.ndindex(a.shape[:-2]):
        values[index], vectors[index] = scipy.linalg.eigh(a[index], lower=UPLO == "L", driver=driver)
    return values, vectors


def complex_eig(a: Array) -> tuple[Array, Array]:
    """np.linalg.eig, with a dtype that does not depend on the values."""
    values, vectors = np.linalg.eig(a)
    dtype = np.result_type(a, 1j)
    return values.astype(dtype, copy=False), vectors.astype(dtype, copy=False)


def scipy_eig(a: Array) -> tuple[Array, Array]:
    import scipy.linalg

    dtype = np.result_type(a, 1j)
    values, vectors = np.empty(a.shape[:-1], dtype), np.empty(a.shape, dtype)
    for index in np.ndindex(a.shape[:-2]):
        values[index], vectors[index] = scipy.linalg.eig(a[index])
    return values, vectors


def largest_real_entries(vectors: Array) -> Array:
    """A mask of the entry in each column that LAPACK made real."""
    if not vectors.size:
        return np.zeros(vectors.shape, bool)
    rows = np.where(vectors.imag == 0, abs(vectors), 0).argmax(-2, keepdims=True)
    return np.arange(vectors.shape[-2])[:, None] == rows


def unless_defective(vectors: Array) -> Array:
    """A copy of eigenvectors, with a warning if they are so nearly dependent that half the digits are lost."""
    if vectors.size and np.any(np.linalg.cond(vectors, 1) > np.finfo(vectors.dtype).eps ** -0.5):
        warnings.warn(
            "the gradient may be wrong: it passes through the eigenvalues of a defective matrix, or a repeated root of "
            "a polynomial; use a function of the whole matrix, such as trace, det or expm, or separate the values",
            RuntimeWarning,
            stacklevel=2,
        )
    return vectors.copy()


def _eigh_type(a: Type, **params: object) -> Type:
    return Type.several([Type(a.shape[:-1], real_dtype(a.dtype)), a])


@conjugating
def _eigh_vjp(i: int, g: tuple[Array, Array], out: tuple[Array, Array], a: Array, *, UPLO: str, **_: object) -> Array:
    (d_w, d_v), (w, v) = g, out
    if d_v is None:
        left = v * (2 * d_w)[..., None, :]
    else:
        if a.dtype.kind == "c":  # the reduction to a real tridiagonal matrix leaves this row alone
            d_v = with_real_entries(d_v, v, row_mask(v, 0 if UPLO == "L" else -1), phase_slopes(v, d_v))
        mixing = adjoint(v) @ d_v
        middle = over_gaps(mixing, mixing, w, d_w)
        left = v @ (middle if d_w is None else middle + diagonal_matrix(2 * d_w))
    return half_triangle(left @ adjoint(v), lower=UPLO == "L")


def _eig_type(a: Type) -> Type:
    dtype = np.result_type(a.dtype, 1j)
    return Type.several([Type(a.shape[:-1], dtype), Type(a.shape, dtype)])


@conjugating
def _eig_vjp(i: int, g: tuple[Array, Array], out: tuple[Array, Array], a: Array) -> Array:
    (d_w, d_v), (w, v) = g, out
    basis = adjoint(UNLESS_DEFECTIVE(v))
    if d_v is None:
        return SOLVE_COTANGENT(basis, d_w[..., None] * adjoint(v))
    mixing = adjoint(v) @ with_real_entries(d_v, v, LARGEST_REAL_ENTRIES(v), phase_slopes(v, d_v))
    numerator = mixing - (adjoint(v) @ v) * diagonal(mixing).real[..., None, :]  # each vector keeps length 1
    middle = over_complex_gaps(numerator, mixing, w, d_w)
    return SOLVE_COTANGENT(basis, (middle if d_w is None else middle + diagonal_matrix(d_w)) @ adjoint(v))


def _largest_real(vectors: Array) -> Array:
    rows = np.where(vectors.imag == 0, abs(vectors), 0).argmax(-2, keepdims=True)
    return np.arange(vectors.shape[-2], like=vectors)[:, None] == rows


def _usually_independent(vectors: Array) -> Usually:
    own, inverse = (abs(x).sum(-2).max(-1) for x in (vectors, INVERSE(vectors)))
    return Usually(lambda vectors: vectors, unless=own * inverse > np.finfo(vectors.dtype).eps ** -0.5)


def _eigh(function: Callable[..., Array], *routines: Routine, name: str = "") -> Kernel:
    facts: Facts = {"discards": True, "holomorphic": False, "reverse_only": True}
    return Kernel(function, _eigh_type, _eigh_vjp, core=(2,), name=name, routines=routines, **facts)


def _by_driver(name: str) -> Callable[[Node], bool]:
    return lambda node: bool(node.params["driver"] == name)


_BY_ROTATIONS = on_small("eigh", "UPLO=U", largest=tuning.C_ROTATED_MATRIX, cost=20)
_BY_DIVIDING = by_lapack("eigh", "UPLO=U")
_BY_SCIPY = Routine("scipy_eigh", ("UPLO=U",), copies=3, home="call", lapack=True, only=_by_driver("evr"))
EIGH = _eigh(np.linalg.eigh, _BY_DIVIDING)
# For where only derivatives read the vectors, so that their signs do not matter.
EIGVALSH = _eigh(np.linalg.eigh, *_BY_ROTATIONS, _BY_DIVIDING, name="eigvalsh")
SCIPY_EIGH = _eigh(scipy_eigh, _BY_SCIPY, _BY_DIVIDING._replace(only=_by_driver("evd")))
EIG, SCIPY_EIG = (
    Kernel(eig, _eig_type, _eig_vjp, core=(2,), holomorphic=False, reverse_only=True, routines=(by_lapack("eig"),))
    for eig in (complex_eig, scipy_eig)
)
for _op in EIGH, EIGVALSH, EIG:
    _op.written_out = functools.partial(in_double, _op)
LARGEST_REAL_ENTRIES = Kernel(
    largest_real_entries, lambda v: Type(v.shape, np.dtype(bool)), None, core=(2,), written_out=_largest_real
)
UNLESS_DEFECTIVE = Kernel(unless_defective, like_first, lambda i, g, *_: g, core=(2,), written_out=_usually_independent)
