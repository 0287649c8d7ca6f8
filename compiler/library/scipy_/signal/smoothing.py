"""Local polynomial fits, trend removal and the analytic signal."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from scipy import signal

from gradfuse.compiler.errors import BadTypeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.ndimage.filters import convolve1d
from gradfuse.compiler.ops.fourier import multiplicity
from gradfuse.compiler.tracing.define import Operand, as_axis, as_size, cast, concrete, implements, inexact


@implements(signal.savgol_filter)
def savgol_filter(
    x: Array,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: Operand = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Array:
    if x.dtype.kind == "c" or mode not in ("mirror", "constant", "nearest", "interp", "wrap"):
        raise unhandled("scipy.signal.savgol_filter", f"mode={mode!r} on {x.dtype}")
    x, half = np.moveaxis(inexact(x), axis, -1), window_length // 2
    taps = signal.savgol_coeffs(window_length, polyorder, deriv)
    if mode != "interp":
        y = convolve1d(x, taps, mode=mode, cval=cval)
    else:
        require(x.shape[-1] >= window_length, "the window must not be longer than the signal")
        # Near each end the result is a fixed linear map of one window.
        fit = signal.savgol_filter(np.eye(window_length), window_length, polyorder, deriv).astype(x.dtype)
        y, steps = convolve1d(x, taps, mode="constant"), np.arange(window_length)
        y[..., steps[:half]] = x[..., steps] @ fit[:, :half]
        y[..., steps[:half] - half] = x[..., steps - window_length] @ fit[:, window_length - half :]
    return np.moveaxis(cast(y / delta**deriv, x.dtype) if deriv else y, -1, axis)


def _without_line(x: Array) -> Array:
    t = cast(np.arange(x.shape[-1], like=x), np.finfo(x.dtype).dtype)
    t, x = t - t.mean(), x - x.mean(-1, keepdims=True)
    return x - (x @ t / np.maximum(t @ t, 0.5))[..., None] * t  # t @ t is at least 0.5, but 0 for one point


@implements(signal.detrend)
def detrend(data: Array, axis: int = -1, type: str = "linear", bp: Any = 0) -> Array:
    if type in ("constant", "c"):
        return data - data.mean(axis, keepdims=True)
    if type not in ("linear", "l"):
        raise unhandled("scipy.signal.detrend", f"type={type!r}")
    x, cuts = np.moveaxis(inexact(data), axis, -1), sorted(set(np.ravel(concrete(bp, "bp")).tolist()) - {0})
    for cut in cuts:
        require(cut > 0 and x.shape[-1] >= cut, "the breakpoints must lie within the data")
    bounds = [None, *(cut for cut in cuts if cut != x.shape[-1]), None]
    return np.moveaxis(
        np.concatenate([_without_line(x[..., a:b]) for a, b in itertools.pairwise(bounds)], -1), -1, axis
    )


@implements(signal.hilbert)
def hilbert(x: Array, N: Any = None, axis: int = -1) -> Array:
    if x.dtype.kind == "c":
        raise BadTypeError("hilbert cannot take complex values", "Pass the real part.")
    x = np.moveaxis(inexact(x), as_axis(axis, x.ndim), -1)
    n = x.shape[-1] if N is None else as_size(N)
    return np.moveaxis(np.fft.ifft(np.fft.rfft(x, n) * multiplicity(n, x), n), -1, axis)
