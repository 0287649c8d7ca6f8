"""Fourier, cosine and sine transforms over the last axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ops.kernel import Kernel

OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def resized(x: Array, n: int) -> Array:
    """The last axis cut, or filled with zeros, to length n."""
    result = np.zeros((*x.shape[:-1], n), x.dtype)
    result[..., : x.shape[-1]] = x[..., :n]
    return result


def resize(x: Array, n: object) -> Array:
    return x if x.shape[-1] == n else RESIZED(x, n=n)


def positions(n: Any, like: Array) -> Array:
    """0 to n - 1, as a constant unless n is a named size."""
    return np.arange(n) if isinstance(n, int) else np.arange(n, like=like)


def multiplicity(n: Any, like: Array) -> Array:
    """How often each term of a half spectrum occurs in the whole one."""
    k = positions(n // 2 + 1, like)
    return np.where((k == 0) | (2 * k - n == 0), 1, 2).astype(np.finfo(like.dtype).dtype)


def _symmetric(function: Any, rank: int) -> Kernel:
    """A complex transform. Its matrix is symmetric, so it is its own transpose."""
    kernel: Kernel = Kernel(
        function,
        lambda x, norm: Type(x.shape, np.result_type(x.dtype, 1j)),
        lambda i, g, out, x, norm: kernel(g, norm=norm),
        core=(rank,),
    )
    return kernel


def _rfft_vjp(i: int, g: Array, out: Array, x: Array, norm: str) -> Array:
    n = x.shape[-1]
    return IRFFT(np.conjugate(g) * (1 / multiplicity(n, g)), n=n, norm=OPPOSITE_NORM[norm])


def _irfft_vjp(i: int, g: Array, out: Array, x: Array, n: object, norm: str) -> Array:
    return np.conjugate(RFFT(g, norm=OPPOSITE_NORM[norm])) * multiplicity(n, g)


def orthogonal_transform(x: Array, sine: bool, kind: int) -> Array:
    """The orthogonal cosine or sine transform of a type from 1 to 4."""
    import scipy.fft

    return (scipy.fft.dst if sine else scipy.fft.dct)(x, kind, norm="ortho")


TRANSPOSED_KIND = {1: 1, 2: 3, 3: 2, 4: 4}

RESIZED: Kernel = Kernel(
    resized,
    lambda x, n: Type((*x.shape[:-1], n), x.dtype),
    lambda i, g, out, x, n: resize(g, x.shape[-1]),
    core=(1,),
    discards=True,
)
FFT, IFFT = _symmetric(np.fft.fft, 1), _symmetric(np.fft.ifft, 1)
FFT2, IFFT2 = _symmetric(np.fft.fft2, 2), _symmetric(np.fft.ifft2, 2)
RFFT = Kernel(
    np.fft.rfft,
    lambda x, norm: Type((*x.shape[:-1], x.shape[-1] // 2 + 1), np.result_type(x.dtype, 1j)),
    _rfft_vjp,
    core=(1,),
)
# It takes exactly n // 2 + 1 complex terms, and drops the imaginary parts of those that occur once.
IRFFT = Kernel(
    np.fft.irfft,
    lambda x, n, norm: Type((*x.shape[:-1], n), np.finfo(x.dtype).dtype),
    _irfft_vjp,
    core=(1,),
    discards=True,
)
ORTHOGONAL_TRANSFORM: Kernel = Kernel(
    orthogonal_transform,
    lambda x, sine, kind: x,
    lambda i, g, out, x, sine, kind: ORTHOGONAL_TRANSFORM(g, sine=sine, kind=TRANSPOSED_KIND[kind]),
    core=(1,),
)
