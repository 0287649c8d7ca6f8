import numpy as np
from scipy import integrate, signal

from op_table import Case, between, positive, real

MODES = "full", "same", "valid"
SOS = signal.butter(3, 0.3, output="sos")


def convolutions(a, b):
    functions = signal.convolve, signal.correlate
    return [f(x, w, mode) for f in functions for mode in MODES for x, w in ((a, b), (b, a))]


def planar(a, b, fill):
    functions = signal.convolve2d, signal.correlate2d
    return (
        [f(a, b, mode, edge) for f in functions for mode in MODES[:2] for edge in ("fill", "wrap", "symm")],
        [f(x, w * (1 + 2j), "valid") for f in functions for x, w in ((a, b), (b, a))],
        signal.convolve2d(b, a, "same", "symm"),
        signal.correlate2d(a, b, fillvalue=fill),
    )


def by_fourier(a, b):
    return (
        [signal.fftconvolve(a, b, mode) for mode in MODES],
        signal.fftconvolve(b, a * 1j, "valid"),
        signal.oaconvolve(a, b[:1], "same", axes=1),
        signal.correlate(a, b * (1 + 1j), "same", "fft"),
    )


def recursive(b, feedback, x, zi):
    a = np.concatenate([b[:1] + 3, feedback])
    return (
        signal.lfilter(b, a, x),
        signal.lfilter(b[:2], a, x * (1 + 1j), axis=0),
        signal.lfilter(b, a, x, zi=zi),
        signal.lfilter(b, a, x[:, :2], zi=zi[:1]),
        signal.lfilter(b, a[:1], x, zi=zi),
        signal.lfilter(b[0], a, x[0]),
    )


def both_ways(b, feedback, x):
    a = np.concatenate([b[:1] + 3, feedback])
    return (
        signal.filtfilt(b, a, x),
        signal.filtfilt(b, a[0], x.T, 0, "even", 4),
        signal.filtfilt(b, a, x, padtype=None),
        signal.sosfiltfilt(SOS, x, padtype="constant"),
    )


def sections(change, x, zi):
    sos = SOS + change * np.array([1, 1, 1, 0, 1, 1])
    return signal.sosfilt(sos, x), signal.sosfilt(sos, x, 0, zi), signal.sosfilt_zi(sos)


def integrals(y, gaps, dx):
    x = np.cumsum(gaps)
    rules = integrate.trapezoid, integrate.simpson, integrate.cumulative_trapezoid, integrate.cumulative_simpson
    return (
        [(f(y[:, :n], x=x[:n]), f(y[0, :n], dx=dx), f(y[:, :n].T, axis=0)) for f in rules for n in (2, 5, 6)],
        integrate.simpson(y.T, np.stack([x, x**2], 1), axis=0),
        integrate.cumulative_trapezoid(y, x, initial=0),
        integrate.cumulative_simpson(y, x=x, initial=dx),
    )


CASES = [
    Case("convolve-1d", convolutions, real(7), real(4)),
    Case("convolve-3d", lambda a, b: convolutions(a, b * (1 + 2j)), real(4, 3, 5), real(2, 3, 1)),
    Case("convolve2d", planar, real(5, 6), real(2, 3), real()),
    Case("fftconvolve", by_fourier, real(5, 8), real(3, 4)),
    Case("lfilter", recursive, positive(4), between(-0.7, 0.7, 2), real(2, 9), real(2, 3)),
    Case("filtfilt", both_ways, positive(3), between(-0.7, 0.7, 2), real(2, 14)),
    Case("sosfilt", sections, between(-0.1, 0.1, 2, 6), real(7, 3), real(2, 2, 3)),
    Case(
        "smoothing",
        lambda x, delta: (
            signal.savgol_filter(x, 5, 2),
            signal.savgol_filter(x.T, 6, 3, 1, delta, 0),
            signal.savgol_filter(x, 5, 2, mode="mirror"),
            signal.detrend(x),
            signal.detrend(x, 0, "constant"),
            signal.detrend(x, bp=[3, 4]),
            signal.hilbert(x),
            signal.hilbert(x, 4, 0),
        ),
        real(3, 9),
        positive(),
    ),
    Case("integrate", integrals, real(2, 6), positive(6), positive()),
]
