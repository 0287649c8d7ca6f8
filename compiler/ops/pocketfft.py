"""Fourier transforms of the last axis, written out for C as calls to NumPy's own loops.

Those work on vectors only across lines, and set up tables in each call. So a few long lines are first folded into
many short ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, DType
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.elementwise import COMPLEX
from gradfuse.compiler.ops.ufunc_calls import has_ufuncs, through_ufunc


def if_found(transform: Callable[..., Array]) -> Callable[..., Array | None]:
    """A transform stays a NumPy call if NumPy has no loops that C can use."""
    names = "fft", "ifft", "rfft", "rfft_odd", "irfft"
    return lambda *x, **params: transform(*x, **params) if has_ufuncs("numpy.fft", *names) else None


def scale_of(norm: str, inverse: bool, n: Dim, like: Array) -> Array:
    power = 0.5 if norm == "ortho" else int((norm == "backward") == inverse)
    return (1 / (np.ones_like(like, float, shape=()) * n) ** power).astype(np.finfo(like.dtype).dtype)


def _loop(name: str, x: Array, scale: Array, length: Dim, dtype: DType) -> Array:
    return through_ufunc("numpy.fft", name, "n,->m", (x, scale), (((length,), dtype),))


def _rows_to_fold(x: Array, n: Dim) -> int:
    """A factor of n near its root, or 0 if the lines are better left whole."""
    few = x.node.type.elements < tuning.C_FEW_TRANSFORMS * x.node.type._replace(shape=x.shape[-1:]).elements
    if not isinstance(n, int) or n < tuning.C_FOLDED_TRANSFORM or not few:
        return 0
    return next((k for k in range(math.isqrt(n), math.isqrt(n) // 8, -1) if n % k == 0), 0)


def _turns(steps: Array, n: int, inverse: bool, dtype: DType) -> Array:
    angles = steps * (2 * math.pi / n)
    return COMPLEX(np.cos(angles), np.sin(angles) if inverse else -np.sin(angles)).astype(dtype)


def _count(n: int, like: Array) -> Array:
    return np.arange(n, like=like).astype(float)


def transformed(x: Array, scale: Array, inverse: bool) -> Array:
    x, n = x.astype(np.result_type(x.dtype, 1j)), x.shape[-1]
    if not (rows := _rows_to_fold(x, n)):
        return _loop("ifft" if inverse else "fft", x, scale, n, x.dtype)
    columns = transformed(x.reshape((*x.shape[:-1], rows, n // rows)).mT, scale, inverse)
    turned = columns.mT * _turns(_count(rows, x)[:, None] * _count(n // rows, x), n, inverse, x.dtype)
    return transformed(turned, np.ones_like(scale), inverse).mT.reshape(x.shape)


def _untangled(z: Array, turns: Array) -> Array:
    """Between half a spectrum and the transform of a real line's pairs, taken as complex numbers."""
    mirror = np.conjugate(z[..., ::-1])
    return z + mirror + turns * (z - mirror)


def real_transformed(x: Array, norm: str) -> Array:
    n, dtype, scale = x.shape[-1], np.result_type(x.dtype, 1j), scale_of(norm, False, x.shape[-1], x)
    if not isinstance(n, int):  # NumPy has one loop for even lengths and another for odd ones
        return transformed(x, scale, False)[..., : n // 2 + 1]
    if n % 2 or not _rows_to_fold(x, n // 2):
        return _loop("rfft_odd" if n % 2 else "rfft", x, scale, n // 2 + 1, dtype)
    z = transformed(COMPLEX(x[..., ::2], x[..., 1::2]), scale / 2, False)
    turns = _turns(_count(n // 2 + 1, x), n, False, dtype)
    half = _untangled(np.concatenate([z, z[..., :1]], -1), COMPLEX(turns.imag, -turns.real))
    return _with_real_ends(half)


def _with_real_ends(half: Array) -> Array:
    k = _count(half.shape[-1], half)
    return COMPLEX(half.real, np.where((k == 0) | (k == half.shape[-1] - 1), 0, half.imag))


def real_restored(x: Array, n: Dim, norm: str) -> Array:
    scale = scale_of(norm, True, n, x)
    if not isinstance(n, int) or n % 2 or not _rows_to_fold(x, n // 2):
        return _loop("irfft", x, scale, n, np.finfo(x.dtype).dtype)
    turns = _turns(_count(n // 2 + 1, x), n, True, x.dtype)
    z = transformed(_untangled(_with_real_ends(x), COMPLEX(-turns.imag, turns.real))[..., :-1], scale, True)
    return np.moveaxis(np.stack([z.real, z.imag]), 0, -1).reshape((*x.shape[:-1], n))
