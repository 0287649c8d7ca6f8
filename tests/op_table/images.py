import numpy as np
from scipy import ndimage

from op_table import Case, between, real

MODES = "reflect", "mirror", "nearest", "wrap", "constant"


def filters(x, w, cval):
    return (
        [ndimage.convolve(x, w, mode=mode, cval=cval, origin=(-1, 1)) for mode in MODES],
        ndimage.correlate(x, w * (1 + 2j)),
        ndimage.convolve(x * 1j, w * (1 + 2j), None, "wrap"),
        ndimage.correlate(x, w[0], axes=[0], origin=1),
        ndimage.correlate1d(x, w.ravel(), 0, origin=2),
        ndimage.convolve1d(x, w[:, 0], output=np.float64, mode="mirror", origin=-1),
    )


def smoothing(x, sigma):
    return (
        ndimage.gaussian_filter(x, sigma),
        ndimage.gaussian_filter(x, (0, 0.8), order=(0, 3), mode="nearest", truncate=2),
        ndimage.gaussian_filter1d(x, sigma, 0, 1, radius=2),
        ndimage.gaussian_laplace(x, 0.6, mode=["wrap", "constant"], truncate=3),
        ndimage.gaussian_gradient_magnitude(x, 0.6),
        ndimage.uniform_filter(x, (2, 3), mode="constant", cval=1.5),
        ndimage.uniform_filter1d(x, 4, origin=1),
        ndimage.laplace(x),
        ndimage.sobel(x, 0, mode="constant", cval=2.0),
        ndimage.prewitt(x),
    )


def resampling(x, at, by):
    return (
        ndimage.map_coordinates(x, at),
        ndimage.map_coordinates(x, at, order=1, mode="grid-constant", cval=by[0]),
        ndimage.map_coordinates(x, [at[0], at[1]], order=0, mode="reflect"),
        ndimage.shift(x, by, order=1, mode="nearest"),
        ndimage.shift(x, by[0], order=2, mode="grid-wrap"),
    )


CASES = [
    Case("filters", filters, real(4, 5), real(2, 3), real()),
    Case("smoothing", smoothing, real(4, 5), between(0.7, 0.8)),
    Case("resampling", resampling, real(4, 5), between(-1, 4, 2, 12), real(2)),
]
