"""Convolution and correlation, directly or by Fourier transform."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft
from scipy import signal

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._sliding import slide
from gradfuse.compiler.tracing.define import as_axes, full, implements, inexact, promote

_BOUNDARIES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "symmetric",
    "symmetric": "symmetric",
}  # fmt: skip


def _check(a: Array, b: Array, mode: str) -> None:
    if mode not in ("full", "same", "valid"):
        raise unhandled("a convolution", f"mode={mode!r}")
    if a.ndim != b.ndim:
        raise ShapeError(f"arrays of shapes {a.shape} and {b.shape} differ in their number of dimensions")


def _second_is_larger(a: Array, b: Array, axes: Any) -> bool:
    """For mode="valid". With named sizes, the order that is typical must hold in each call."""
    swap = any(sizes.typical(a.shape[axis]) < sizes.typical(b.shape[axis]) for axis in axes)
    for axis in axes:
        fits = b.shape[axis] >= a.shape[axis] if swap else a.shape[axis] >= b.shape[axis]
        require(fits, f'mode="valid" needs the {"second" if swap else "first"} array to be the larger along each axis')
    return swap


def _centre(whole: Array, shape: Any) -> Array:
    starts = [(size - n) // 2 for size, n in zip(whole.shape, shape)]
    for axis, (start, n) in enumerate(zip(starts, shape)):
        if not sizes.is_static((start, n)):  # a slice would hide that the length is n
            whole = np.take(whole, np.arange(n, like=whole) + start, axis)
        elif n != whole.shape[axis]:
            whole = whole[(slice(None),) * axis + (slice(start, start + n),)]
    return whole


def _direct(x: Array, w: Array, mode: str, boundary: str = "constant", fill: Any = 0, late: bool = False) -> Array:
    """Correlation. With mode="same" an even kernel has no middle, and `late` picks the later of two results."""
    before = after = [k - 1 if mode == "full" else 0 for k in w.shape]
    if mode == "same":
        before, after = [k // 2 for k in w.shape], [(k - 1) // 2 for k in w.shape]
    return slide(x, w, after, before, boundary, fill) if late else slide(x, w, before, after, boundary, fill)


@implements(signal.fftconvolve, signal.oaconvolve)
def fftconvolve(in1: Array, in2: Array, mode: str = "full", axes: Any = None) -> Array:
    _check(in1, in2, mode)
    if in1.size == 0 or in2.size == 0:
        return full(0, 0.0)
    if axes is not None and not np.size(axes):
        raise ShapeError("there are no axes to convolve over", "Leave axes out, or name one.")
    axes = [axis for axis in as_axes(axes, in1.ndim) if in1.shape[axis] != 1 and in2.shape[axis] != 1]
    if mode == "valid" and _second_is_larger(in1, in2, axes):
        in1, in2 = in2, in1
    if axes:
        real = "c" not in (in1.dtype.kind, in2.dtype.kind)
        forward, inverse = (np.fft.rfftn, np.fft.irfftn) if real else (np.fft.fftn, np.fft.ifftn)
        lengths = [in1.shape[axis] + in2.shape[axis] - 1 for axis in axes]
        fast = [scipy.fft.next_fast_len(n, real) if isinstance(n, int) else n for n in lengths]
        whole = inverse(forward(inexact(in1), fast, axes) * forward(inexact(in2), fast, axes), fast, axes)
        for axis, n, longer in zip(axes, lengths, fast):
            whole = whole if n == longer else whole[(slice(None),) * axis + (slice(n),)]
    else:
        whole = in1 * in2
    if mode == "valid":
        return _centre(whole, [in1.shape[a] - in2.shape[a] + 1 if a in axes else n for a, n in enumerate(whole.shape)])
    return whole if mode == "full" else _centre(whole, in1.shape)


@implements(signal.convolve)
def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    _check(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise unhandled("a convolution", f"method={method!r}")
    x, w = promote(in1, in2)
    if not x.ndim:
        return x * w
    for n in x.shape + w.shape:
        require(n > 0, "an empty array cannot be convolved")
    if mode == "valid" and _second_is_larger(x, w, range(x.ndim)):
        x, w = w, x
    if method == "auto" and sizes.is_static(x.shape + w.shape) and x.dtype.kind in "fc":
        method = signal.choose_conv_method(*(np.broadcast_to(a.dtype.type(0), a.shape) for a in (x, w)), mode)
    if method == "fft" and x.dtype.kind in "fc":
        return fftconvolve(x, w, mode)
    if mode != "valid" and (x.ndim == 1 or w.node.type.elements > x.node.type.elements):
        # np.convolve multiplies no padding, which an inf would turn into NaN. Otherwise, slide the smaller one.
        whole = np.convolve(x, w) if x.ndim == 1 else _direct(w, np.flip(x), "full")
        return whole if mode == "full" else _centre(whole, x.shape)
    return _direct(x, np.flip(w), mode)


def _conjugate(x: Array) -> Array:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@implements(signal.correlate)
def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    return convolve(in1, _conjugate(np.flip(in2)), mode, method)


def _planar(in1: Array, in2: Array, mode: str, boundary: str) -> tuple[Array, Array, bool]:
    _check(in1, in2, mode)
    if in1.ndim != 2:
        raise ShapeError(f"a 2-D convolution cannot take arrays of shapes {in1.shape} and {in2.shape}")
    if boundary not in _BOUNDARIES:
        raise unhandled("a 2-D convolution", f"boundary={boundary!r}")
    x, w = promote(in1, in2)
    return (w, x, True) if mode == "valid" and _second_is_larger(x, w, (0, 1)) else (x, w, False)


@implements(signal.convolve2d)
def convolve2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    x, w, _ = _planar(in1, in2, mode, boundary)
    return _direct(x, np.flip(w), mode, _BOUNDARIES[boundary], fillvalue)


@implements(signal.correlate2d)
def correlate2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    x, w, swapped = _planar(in1, in2, mode, boundary)
    result = _direct(x, _conjugate(w), mode, _BOUNDARIES[boundary], fillvalue, late=True)
    return np.flip(result) if swapped else result
