"""Resampling by Fourier's method."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from scipy import signal

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.tracing.define import asarray, cast, full, implements, inexact, is_traced


def _taper(window: Any, count: int) -> Array:
    """A weight for each frequency, in the order of the transform."""
    if callable(window):
        return asarray(window(np.fft.fftfreq(count)))
    if not hasattr(window, "shape"):
        require(not is_traced(window), "the parameters of a window cannot be traced")
        return asarray(np.fft.fftshift(signal.get_window(window, count)))
    require(window.shape == (count,), "the window must be as long as the signal")
    return asarray(window)


@implements(signal.resample)
def resample(
    x: Array, num: int, t: Array | None = None, axis: int = 0, window: Any = None, domain: str = "time"
) -> Array:
    require(domain in ("time", "freq"), "the domain must be 'time' or 'freq'")
    x, num = np.moveaxis(inexact(x), axis, -1), operator.index(num)
    count = operator.index(x.shape[-1])
    spectrum = np.fft.fft(x) if domain == "time" else x
    if window is not None:
        spectrum = cast(spectrum * _taper(window, count), spectrum.dtype)
    kept = min(count, num)
    shared, half = np.arange(-((kept - 1) // 2), (kept + 1) // 2), kept // 2
    wider = full((*x.shape[:-1], num), 0, spectrum.dtype).copy()
    wider[..., shared] = spectrum[..., shared]
    if kept % 2 == 0:  # the shorter spectrum has one bin for the two highest frequencies
        for frequency in half, -half:
            wider[..., frequency] += spectrum[..., frequency] / (1 if num < count else 2)
    y: Array = np.fft.ifft(wider * (num / count))
    y = np.moveaxis(y.real if domain == "time" and x.dtype.kind == "f" else y, -1, axis)
    return y if t is None else (y, t[0] + (t[1] - t[0]) * (count / num) * np.arange(num))
