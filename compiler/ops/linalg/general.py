"""Solves, inverses and determinants of general square matrices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.c_forms import Routine, by_lapack, on_small
from gradfuse.compiler.ops.elementwise import absorb
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import (
    as_real_blocks,
    from_real_rows,
    identity,
    in_double,
    keep_zeros,
    like_first,
    like_last,
    outer_sum,
    real_dtype,
)


def solve_cotangent(a: Array, g: Array) -> Array:
    return keep_zeros(np.linalg.solve(a, g), g, -2)


def inverse_or_nan(a: Array) -> Array:
    """np.linalg.inv, with NaN for a singular matrix, whose result may yet be discarded."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.inv(a)
    singular = (np.linalg.slogdet(a).sign == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a)))


def products_without(s: Array, left_out: Array) -> Array:
    """The product of the rest of s for each mask in `left_out`. Dividing would fail at a zero."""
    return np.where(left_out, 1, np.expand_dims(s, tuple(range(-left_out.ndim, -1)))).prod(-1)


def rotations(a: Array) -> tuple[Array, Array, Array, Array]:
    """a's SVD, and a factor to restore the determinant's phase, which is NaN if a is not finite."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    return u, s, vh, np.where(finite, np.linalg.det(u @ vh)[..., None, None], np.nan)


def cofactors(a: Array, determinant: Array) -> Array:
    """The gradient of the determinant, which also exists where the inverse does not."""
    if np.all(abs(determinant) >= np.finfo(a.dtype).tiny):
        result = np.asarray(determinant)[..., None, None] * np.linalg.inv(a).mT
        if np.isfinite(result).all():
            return result
    u, s, vh, phase = rotations(a)
    return phase * ((u * products_without(s, np.eye(a.shape[-1], dtype=bool))[..., None, :]) @ vh).conj()


def cofactor_slope(a: Array, h: Array) -> Array:
    """The change in a's cofactors along h."""
    u, s, vh, phase = rotations(a)
    eye = np.eye(a.shape[-1], dtype=bool)
    minors = products_without(s, eye[:, None] | eye) * ~eye
    turned = u.conj().mT @ h @ vh.conj().mT
    change = eye * (minors @ np.diagonal(turned, 0, -2, -1)[..., None]) - minors * turned.mT
    return keep_zeros(phase * (u.conj() @ change @ vh.conj()), h, (-2, -1))


def _solve_vjp(i: int, g: Array, x: Array, a: Array, b: Array) -> Array:
    d_b = SOLVE_COTANGENT(a.mT, g)
    return d_b if i else outer_sum(-d_b, x)


def _inverse_vjp(i: int, g: Array, out: Array, a: Array) -> Array:
    return -(out.mT @ g @ out.mT)


def _slogdet_vjp(i: int, g: tuple[Array, Array], out: tuple[Array, Array], a: Array) -> Array:
    d_sign, weight = g
    if d_sign is not None and a.dtype.kind == "c":
        turn = 1j * np.imag(d_sign * out[0])
        weight = turn if weight is None else weight + turn
    return None if weight is None else weight[..., None, None] * INVERSE_OR_NAN(a).mT


def _slope_vjp(i: int, g: Array, out: Array, a: Array, h: Array) -> Array:
    if i:
        return COFACTOR_SLOPE(a, g)

    def trace(x: Array) -> Array:
        return np.trace(x, 0, -2, -1)[..., None, None]

    inverse = INVERSE(a)  # so the determinant's third derivative raises at a singular matrix
    p, q = inverse @ h, inverse @ g
    mixed = (p @ q + q @ p - trace(p) * q - trace(q) * p) @ inverse
    return DETERMINANT(a)[..., None, None] * (mixed + (trace(p) * trace(q) - trace(p @ q)) * inverse).mT


def _cofactors_vjp(i: int, g: Array, out: Array, a: Array, determinant: Array) -> Array | None:
    """The determinant is passed only to save work: the slope in `a` is the whole slope."""
    if i or a.shape[-1] not in (2, 3):
        return None if i else COFACTOR_SLOPE(a, g)
    if a.shape[-1] == 2:
        return g[..., ::-1, ::-1] * np.array([[1, -1], [-1, 1]], g.dtype)

    def term(down: int, right: int) -> Array:
        return absorb(np.roll(g, (down, right), (-2, -1)), np.roll(a, (-down, -right), (-2, -1)))

    return term(1, 1) + term(-1, -1) - term(1, -1) - term(-1, 1)


def _solved(a: Array, b: Array) -> Array | None:
    if a.dtype.kind != "c":
        return None
    return from_real_rows(SOLVE(as_real_blocks(a), np.concatenate([b.real, b.imag], -2)), a.shape[-1])


def _inverted(a: Array) -> Array:
    return SOLVE(a, np.zeros_like(a) + identity(a))


def _from_logarithm(a: Array) -> Array:
    sign, logarithm = SLOGDET(a.astype(np.promote_types(a.dtype, np.float64)))
    return (sign * np.exp(logarithm)).astype(a.dtype)


def _usual_cofactors(a: Array, determinant: Array) -> Usually:
    ordinary = (abs(determinant) >= np.finfo(a.dtype).tiny ** 0.5) & (abs(determinant) <= np.finfo(a.dtype).max ** 0.5)
    return Usually(lambda a, determinant: determinant[..., None, None] * INVERSE(a).mT, unless=~ordinary)


def _solver(function: Callable[[Array, Array], Array]) -> Kernel:
    routines = *on_small("solve", "transposed"), Routine("solve", ("transposed",), copies=1, home="call", lapack=True)
    return Kernel(function, like_last, _solve_vjp, core=(2, 2), columns=True, routines=routines, written_out=_solved)


def _inverter(function: Callable[[Array], Array]) -> Kernel:
    return Kernel(function, like_first, _inverse_vjp, core=(2,), routines=on_small("inverse"), written_out=_inverted)


SOLVE, SOLVE_COTANGENT = _solver(np.linalg.solve), _solver(solve_cotangent)
INVERSE, INVERSE_OR_NAN = _inverter(np.linalg.inv), _inverter(inverse_or_nan)
DETERMINANT = Kernel(
    np.linalg.det,
    lambda a: Type(a.shape[:-2], a.dtype),
    lambda i, g, out, a: g[..., None, None] * COFACTORS(a, out),
    core=(2,),
    routines=on_small("determinant"),
    written_out=_from_logarithm,
)
SLOGDET: Kernel = Kernel(
    np.linalg.slogdet,
    lambda a: Type.several([Type(a.shape[:-2], a.dtype), Type(a.shape[:-2], real_dtype(a.dtype))]),
    _slogdet_vjp,
    core=(2,),
    routines=(*on_small("slogdet"), by_lapack("slogdet")),
    written_out=lambda a: in_double(SLOGDET, a),
    holomorphic=False,
)
COFACTORS: Kernel = Kernel(
    cofactors, like_first, _cofactors_vjp, core=(2, 0), routines=on_small("cofactors"), written_out=_usual_cofactors
)
COFACTOR_SLOPE: Kernel = Kernel(cofactor_slope, like_first, _slope_vjp, core=(2, 2))
