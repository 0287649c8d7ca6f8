"""The singular value and QR decompositions, and the pseudo-inverse."""

from __future__ import annotations

import functools

import numpy as np

from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.ops.c_forms import by_lapack
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import adjoint, conjugating, diagonal_matrix, hermitian, in_double, real_dtype
from gradfuse.compiler.ops.linalg.freedom import (
    UNLESS_ARBITRARY,
    leading_columns,
    phase_slopes,
    row_mask,
    with_real_entries,
)
from gradfuse.compiler.ops.linalg.ties import over_gaps
from gradfuse.compiler.ops.linalg.triangular import SOLVE_TRIANGULAR


def pseudo_inverse(a: Array, u: Array, s: Array, vh: Array, kept: Array) -> Array:
    """The pseudo-inverse of a, from the singular values that are kept."""
    return vh.conj().mT @ (np.divide(1, s, out=np.zeros_like(s), where=kept)[..., None] * u.conj().mT)


def scipy_svd(a: Array, full_matrices: bool, driver: str) -> tuple[Array, ...]:
    """The vectors' signs depend on the driver and on the precision that it works in."""
    import scipy.linalg

    if not a.size:
        return np.linalg.svd(a, full_matrices)
    results = [scipy.linalg.svd(x, full_matrices, lapack_driver=driver) for x in a.reshape(-1, *a.shape[-2:])]
    return tuple(np.reshape(parts, a.shape[:-2] + parts[0].shape) for parts in zip(*results))


def _svd_type(a: Type, *, full_matrices: bool, **params: object) -> Type:
    *batch, m, n = a.shape
    k = sizes.smaller(m, n)
    u, vh = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    parts = (u, a.dtype), ((k,), real_dtype(a.dtype)), (vh, a.dtype)
    return Type.several(Type((*batch, *shape), dtype) for shape, dtype in parts)


def _with_phases(u: Array, d_u: Array, v: Array, d_v: Array) -> Array:
    """The gradient in v, given how the common phase of each pair of complex vectors is chosen."""
    slopes = phase_slopes(u, d_u) + phase_slopes(v, d_v)
    m, n = u.shape[-2], v.shape[-2]
    if sizes.is_static((m, n)) and m >= n:  # the reduction to a real bidiagonal matrix leaves this row alone
        return with_real_entries(d_v, v, row_mask(v, 0), slopes)
    return UNLESS_ARBITRARY(np.concatenate([d_u, d_v], -2), slopes)[..., m:, :]


@conjugating
def _svd_vjp(i: int, g: tuple[Array, ...], out: tuple[Array, ...], a: Array, **params: object) -> Array:
    s, d_s = out[1], g[1]
    u, d_u = leading_columns(out[0], g[0], s.shape[-1])
    v, d_v = leading_columns(adjoint(out[2]), None if g[2] is None else adjoint(g[2]), s.shape[-1])
    if d_u is None and d_v is None:
        return (u * np.where(s == 0, 0, d_s)[..., None, :]) @ adjoint(v)  # like abs, slope 0 at 0
    d_u, d_v = (np.zeros_like(x) if d_x is None else d_x for x, d_x in ((u, d_u), (v, d_v)))
    if a.dtype.kind == "c":
        d_v = _with_phases(u, d_u, v, d_v)
    left, right = adjoint(u) @ d_u, adjoint(v) @ d_v
    both, opposed, sums = left + right, left - right, s[..., None, :] + s[..., None]
    # Rotating u with v is singular at equal values, and rotating them against each other only at zeros.
    scale = np.abs(left) + np.abs(right)
    middle = 0.5 * over_gaps(both, scale, s, d_s, sides=(d_u, d_v))
    middle = middle + np.where(sums == 0, 0, 0.5 * (opposed - adjoint(opposed)) / nonzero_or_one(sums))
    if d_s is not None:  # a used value of 0 has scaled its vectors' gradients away
        middle = UNLESS_ARBITRARY(middle, np.where(s == 0, d_s, 0)[..., None])
    result = u @ (middle if d_s is None else middle + diagonal_matrix(d_s))

    def outside(x: Array, d_x: Array, inside: Array) -> Array:
        """The part of a gradient that leads out of the space of the vectors."""
        zero, rest = s[..., None, :] == 0, d_x - x @ inside
        return UNLESS_ARBITRARY(np.where(zero, 0, rest / nonzero_or_one(s)[..., None, :]), np.where(zero, rest, 0))

    result = (result if u.shape[-2] == s.shape[-1] else result + outside(u, d_u, left)) @ adjoint(v)
    return result if v.shape[-2] == s.shape[-1] else result + u @ adjoint(outside(v, d_v, right))


def _pinv_type(a: Type, *factors: Type) -> Type:
    return Type((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)


def _at_constant_rank(g: Array, p: Array, a: Array) -> Array:
    """Golub and Pereyra's rule, bracketed so that a tall matrix makes no large square one."""
    ph, gh = adjoint(p), adjoint(g)
    inner = p @ gh
    return (gh - a @ inner) @ (p @ ph) + ph @ (inner - inner @ (p @ a) - adjoint(inner))


@conjugating
def _pinv_vjp(i: int, g: Array, p: Array, a: Array, u: Array, s: Array, vh: Array, kept: Array) -> Array:
    """In terms of the inverse itself, which unlike the vectors is smooth at repeated values."""
    if i:
        return None
    tall = sizes.typical(a.shape[-2]) >= sizes.typical(a.shape[-1])
    usual = _at_constant_rank(g, p, a) if tall else adjoint(_at_constant_rank(adjoint(g), adjoint(p), adjoint(a)))
    # That is exact if the dropped values are 0. This is what each pair of a kept and a dropped one adds.
    pairs = kept[..., None] & ~kept[..., None, :]
    large, ratio = np.where(pairs, s[..., None], 1), np.where(pairs, s[..., None, :], 0)
    ratio = ratio / large
    weight, turned = ratio / (1 - ratio * ratio) / large / large, vh @ g @ u
    middle = turned * (weight + weight.mT) + adjoint(turned) * (weight * ratio + (weight * ratio).mT)
    return usual + u @ middle @ vh


def _qr_type(a: Type, *, mode: str) -> Type:
    *batch, m, n = a.shape
    k = m if mode == "complete" else sizes.smaller(m, n)
    return Type.several([Type((*batch, m, k), a.dtype), Type((*batch, k, n), a.dtype)])


@conjugating
def _qr_vjp(i: int, g: tuple[Array, Array], out: tuple[Array, Array], a: Array, **params: object) -> Array:
    k = sizes.smaller(*a.shape[-2:])
    q, d_q = leading_columns(out[0], np.zeros_like(out[0]) if g[0] is None else g[0], k)
    r = out[1][..., :k, :k]
    d_r = np.zeros_like(out[1][..., :k, :]) if g[1] is None else np.triu(g[1][..., :k, :])
    if wide := a.shape[-1] != k:
        d_q = d_q + a[..., k:] @ adjoint(d_r[..., k:])
    total = d_q + q @ hermitian(r @ adjoint(d_r[..., :k]) - adjoint(d_q) @ q)
    result = adjoint(SOLVE_TRIANGULAR(r, adjoint(total), lower=False, cotangent=True))
    return np.concatenate([result, q @ d_r[..., k:]], -1) if wide else result


def _from_factors(a: Array, u: Array, s: Array, vh: Array, kept: Array) -> Array:
    return adjoint(vh) @ (np.where(kept, 1 / s, 0)[..., None] * adjoint(u))


_SVD_IN_C = by_lapack(
    "svd",
    only=lambda node: node.params.get("driver", "gesdd") == "gesdd",
    sizes=lambda node: (*node.type.parts[0].shape[-2:], node.type.parts[2].shape[-2]),
)
_QR_IN_C = by_lapack("qr", sizes=lambda node: node.type.parts[0].shape[-2:])
SVD, SCIPY_SVD = (
    Kernel(svd, _svd_type, _svd_vjp, core=(2,), holomorphic=False, reverse_only=True, routines=(_SVD_IN_C,))
    for svd in (np.linalg.svd, scipy_svd)
)
PSEUDO_INVERSE = Kernel(
    pseudo_inverse, _pinv_type, _pinv_vjp, core=(2, 2, 1, 2, 1), holomorphic=False, written_out=_from_factors
)
QR = Kernel(np.linalg.qr, _qr_type, _qr_vjp, core=(2,), holomorphic=False, routines=(_QR_IN_C,))
for _op in SVD, QR:
    _op.written_out = functools.partial(in_double, _op)
