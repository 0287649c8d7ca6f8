"""Linear systems, and the factorisations that serve to solve them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import scipy.linalg

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_ import linalg
from gradfuse.compiler.library.numpy_._matrices import matrices, solved, square
from gradfuse.compiler.ops.linalg.common import adjoint, conjugate, hermitian, identity, real_dtype, triangle
from gradfuse.compiler.ops.linalg.elimination import LU_FACTOR, ROW_ORDER, SOLVE_BANDED, permuted, shifted, unpacked
from gradfuse.compiler.ops.linalg.triangular import SOLVE_TRIANGULAR
from gradfuse.compiler.tracing.define import asarray, cast, concrete, implements


def floats(*values: Any) -> list[Array]:
    """The values in the dtype that SciPy picks for LAPACK, where short integers go to single precision."""
    arrays = [asarray(value) for value in values]
    dtype = np.result_type(*[np.promote_types(x.dtype, np.float32) for x in arrays])
    return [cast(x, dtype) for x in arrays]


def _transposition(trans: Any, function: str) -> int:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise unhandled(function, f"trans={trans!r}")
    return "NTC".index(trans) if isinstance(trans, str) else int(trans)


@implements(scipy.linalg.solve_triangular)
def solve_triangular(
    a: Array,
    b: Array,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    a, b = floats(a, b)
    a, trans = square(a), _transposition(trans, "scipy.linalg.solve_triangular")
    options = {"lower": bool(lower) != bool(trans), **({"unit": True} if unit_diagonal else {})}
    return solved(functools.partial(SOLVE_TRIANGULAR, **options), adjoint(a) if trans == 2 else a.mT if trans else a, b)


@implements(scipy.linalg.cholesky)
def cholesky(a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return linalg.cholesky(np.atleast_2d(*floats(a)), upper=not lower)


@implements(scipy.linalg.cho_factor)
def cho_factor(a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """SciPy promises nothing about the other triangle, and leaves a's entries there."""
    factor = cholesky(a, lower)
    return factor + triangle(cast(np.atleast_2d(a), factor.dtype), not lower, strict=True), lower


@implements(scipy.linalg.cho_solve)
def cho_solve(c_and_lower: Any, b: Array, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    factor, b = floats(c_and_lower[0], b)
    sides = np.unique(concrete(c_and_lower[1], "which triangle to read"))  # SciPy gives one for each matrix
    if len(sides) != 1:
        raise unhandled("scipy.linalg.cho_solve", "both lower and upper factors")

    def solver(c: Array, x: Array) -> Array:
        return SOLVE_TRIANGULAR(adjoint(c), SOLVE_TRIANGULAR(c, x, lower=True), lower=False)

    return solved(solver, square(factor) if sides[0] else adjoint(square(factor)), b)


def _as_assumed(a: Array, structure: str | None, lower: bool) -> Array:
    """The matrix that the entries which SciPy reads stand for."""
    if structure in (None, "gen", "general", "banded"):
        return a
    if structure in ("sym", "symmetric"):
        return triangle(a, lower) + triangle(a, lower, strict=True).mT
    if structure in ("her", "hermitian"):
        return hermitian(a, lower)
    if structure in ("lower triangular", "upper triangular"):
        return triangle(a, structure == "lower triangular")
    if structure in ("diagonal", "tridiagonal"):
        width = int(structure == "tridiagonal")
        return np.triu(np.tril(a, width), -width)
    raise ShapeError(f"{structure!r} is not a structure that SciPy knows", "Check assume_a.")


@implements(scipy.linalg.solve)
def solve(
    a: Array,
    b: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    a, b = floats(np.atleast_2d(a), np.atleast_1d(b))
    if transposed and a.dtype.kind == "c":
        raise unhandled("scipy.linalg.solve", "transposed=True for complex values")
    if assume_a in ("pos", "positive definite"):
        return cho_solve((cholesky(a, lower), lower), b)
    a = _as_assumed(square(a), assume_a, lower)
    return linalg.solve(a.mT if transposed else a, b)


@implements(scipy.linalg.inv)
def inv(
    a: Array, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Array:
    a = square(*floats(a))
    if assume_a in ("pos", "positive definite"):
        return solve(a, asarray(identity(a), a.dtype), lower, assume_a=assume_a)
    return linalg.inv(_as_assumed(a, assume_a, lower))


@implements(scipy.linalg.det)
def det(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return linalg.det(cast(a, np.promote_types(a.dtype, np.float64)))


@implements(scipy.linalg.lu_factor)
def lu_factor(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return LU_FACTOR(matrices(*floats(a)))


@implements(scipy.linalg.lu)
def lu(
    a: Array, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Array, ...]:
    packed, swaps = lu_factor(a)
    lower, upper = unpacked(packed)
    if permute_l:
        return permuted(lower, swaps, inverse=True), upper
    order = ROW_ORDER(swaps, rows=a.shape[-2], inverse=True)
    if p_indices:
        return cast(order, np.int32), lower, upper
    return cast(order[..., None] == np.arange(a.shape[-2], like=a), real_dtype(packed.dtype)), lower, upper


@implements(scipy.linalg.lu_solve)
def lu_solve(lu_and_piv: Any, b: Array, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    (packed, b), trans = floats(lu_and_piv[0], b), _transposition(trans, "scipy.linalg.lu_solve")

    def solver(factors: Array, x: Array) -> Array:
        swaps = np.broadcast_to(asarray(lu_and_piv[1]), factors.shape[:-1])
        if not trans:
            x = SOLVE_TRIANGULAR(factors, permuted(x, swaps), lower=True, unit=True)
            return SOLVE_TRIANGULAR(factors, x, lower=False)
        factors = adjoint(factors) if trans == 2 else factors.mT
        x = SOLVE_TRIANGULAR(factors, SOLVE_TRIANGULAR(factors, x, lower=True), lower=False, unit=True)
        return permuted(x, swaps, inverse=True)

    return solved(solver, square(packed), b)


@implements(scipy.linalg.solve_banded)
def solve_banded(
    l_and_u: Any, ab: Array, b: Array, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    (ab, b), (below, above) = floats(ab, b), map(int, l_and_u)
    if not sizes.agree(matrices(ab).shape[-2], below + above + 1):
        raise ShapeError(f"{below} bands below and {above} above need {below + above + 1} rows, not {ab.shape[-2]}")
    return solved(functools.partial(SOLVE_BANDED, below=below, above=above), ab, b)


@implements(scipy.linalg.solveh_banded)
def solveh_banded(
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Array:
    width = int(matrices(ab).shape[-2]) - 1
    if lower:
        middle, below = ab[..., :1, :], ab[..., 1:, :]
        above = conjugate(shifted(below[..., ::-1, :], np.arange(-width, 0)))
    else:
        above, middle = ab[..., :-1, :], ab[..., -1:, :]
        below = conjugate(shifted(above[..., ::-1, :], np.arange(1, width + 1)))
    ab, b = floats(np.concatenate([above, middle.real, below], -2), b)
    return solved(functools.partial(SOLVE_BANDED, below=width, above=width, definite=True), ab, b)
