"""Fourier, cosine and sine transforms over the last axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.pocketfft import if_found, real_restored, real_transformed, scale_of, transformed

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


def _resized_by_slices(x: Array, n: Dim) -> Array:
    kept = sizes.smaller(n, x.shape[-1])
    if kept == n:
        return x[..., :kept]
    return np.concatenate([x[..., :kept], np.zeros_like(x, shape=(*x.shape[:-1], n - kept))], -1)


def _symmetric(function: Any, rank: int, inverse: bool) -> Kernel:
    """A complex transform. Its matrix is symmetric, so it is its own transpose."""

    def written_out(x: Array, norm: str) -> Array:
        x = transformed(x, scale_of(norm, inverse, x.shape[-1], x), inverse)
        return x if rank == 1 else transformed(x.mT, scale_of(norm, inverse, x.shape[-2], x), inverse).mT

    kernel: Kernel = Kernel(
        function,
        lambda x, norm: Type(x.shape, np.result_type(x.dtype, 1j)),
        lambda i, g, out, x, norm: kernel(g, norm=norm),
        core=(rank,),
        written_out=if_found(written_out),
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


def _by_real_transform(x: Array, sine: bool, kind: int) -> Array | None:
    """Types 2 and 3, from a real transform of twice the length. A sine transform is a cosine one, turned round."""
    n = x.shape[-1]
    if kind not in (2, 3) or x.dtype.kind != "f" or not isinstance(n, int):
        return None
    k = np.arange(n)
    turns = (np.sqrt(np.where(k, 2, 1) / n) * np.exp(-0.5j * np.pi * k / n)).astype(np.result_type(x.dtype, 1j))
    signs = ((-1.0) ** k).astype(x.dtype)
    if kind == 2:
        found = (RFFT(resize(x * signs if sine else x, 2 * n), norm="backward")[..., :n] * turns).real
        return found[..., ::-1] if sine else found
    spectrum = (x[..., ::-1] if sine else x) * (turns.conj() / np.where(k, 2, 1).astype(x.dtype))
    found = IRFFT(resize(spectrum, n + 1), n=2 * n, norm="forward")[..., :n]
    return found * signs if sine else found


TRANSPOSED_KIND = {1: 1, 2: 3, 3: 2, 4: 4}

RESIZED: Kernel = Kernel(
    resized,
    lambda x, n: Type((*x.shape[:-1], n), x.dtype),
    lambda i, g, out, x, n: resize(g, x.shape[-1]),
    core=(1,),
    discards=True,
    written_out=_resized_by_slices,
)
FFT, IFFT = _symmetric(np.fft.fft, 1, False), _symmetric(np.fft.ifft, 1, True)
FFT2, IFFT2 = _symmetric(np.fft.fft2, 2, False), _symmetric(np.fft.ifft2, 2, True)
RFFT = Kernel(
    np.fft.rfft,
    lambda x, norm: Type((*x.shape[:-1], x.shape[-1] // 2 + 1), np.result_type(x.dtype, 1j)),
    _rfft_vjp,
    core=(1,),
    written_out=if_found(real_transformed),
)
# It takes exactly n // 2 + 1 complex terms, and drops the imaginary parts of those that occur once.
IRFFT = Kernel(
    np.fft.irfft,
    lambda x, n, norm: Type((*x.shape[:-1], n), np.finfo(x.dtype).dtype),
    _irfft_vjp,
    core=(1,),
    discards=True,
    written_out=if_found(real_restored),
)
ORTHOGONAL_TRANSFORM: Kernel = Kernel(
    orthogonal_transform,
    lambda x, sine, kind: x,
    lambda i, g, out, x, sine, kind: ORTHOGONAL_TRANSFORM(g, sine=sine, kind=TRANSPOSED_KIND[kind]),
    core=(1,),
    written_out=_by_real_transform,
)
