"""Transforms, distances, filters and splines at their hard points."""

import itertools

import numpy as np
import pytest
from scipy import fft, integrate, interpolate, ndimage, signal
from scipy.spatial.distance import cdist, pdist, squareform

import gradfuse as gf

RNG = np.random.default_rng(0)
B, A = signal.butter(2, 0.3)
KERNEL = RNG.standard_normal((3, 2))
CLOSE = {"rtol": 1e-10, "atol": 1e-10}


def value(fn, *args):
    return gf.compile(fn, *args, argnums=None)(*args)


NAMED = {
    "fft": lambda x: np.fft.ifft(np.fft.fftshift(np.fft.fft2(x)) * np.fft.fftfreq(len(x))[:, None], 8, 0).real,
    "rfft": lambda x: np.fft.irfft(np.fft.rfft(x.T) * np.fft.rfftfreq(len(x), 0.5), len(x)) * x.T,
    "dct": lambda x: fft.idst(fft.dct(x, axis=0), 1, axis=0),
    "distances": lambda x: squareform(pdist(x)) * cdist(x, x + 1, "cosine"),
    "convolve": lambda x: signal.convolve(x, KERNEL, "same") * x + signal.correlate(x, KERNEL, "valid").sum(),
    "with itself": lambda x: signal.correlate(x[:, 0], x[:, 1]),
    "fftconvolve": lambda x: signal.fftconvolve(x, KERNEL, "same") * x,
    "convolve2d": lambda x: signal.convolve2d(x, KERNEL, "same", "symm") * x,
    "lfilter": lambda x: signal.lfilter(B * x[0, 0], A, x, 0) * x + signal.lfilter(B, A, x, 0, x[[0, 1]])[1].sum(),
    "filtfilt": lambda x: signal.filtfilt(B, A, x, 0) * x,
    "smoothing": lambda x: (
        signal.savgol_filter(x, 5, 2, axis=0) * signal.detrend(x, 0) * abs(signal.hilbert(x, axis=0))
    ),
    "gaussian": lambda x: ndimage.gaussian_filter(x, 1.0) * x,
    "simpson": lambda x: integrate.simpson(x, np.cumsum(np.exp(x[:, 0])), axis=0) + integrate.simpson(x[:, 1]),
    "trapezoid": lambda x: integrate.cumulative_trapezoid(x, axis=0, initial=0) * x,
}


@pytest.mark.parametrize("name", NAMED)
def test_named_length(name):
    def loss(x):
        return np.sum(np.sin(NAMED[name](x)))

    compiled = gf.compile(loss, gf.spec(("n", 3), "float64"))
    for n in 11, 14:
        x = RNG.standard_normal((n, 3))
        found, gradient = compiled.value_and_grad(x)
        np.testing.assert_allclose(found, loss(x), **CLOSE)
        np.testing.assert_allclose(gradient, gf.eager.value_and_grad(loss)(x)[1], **CLOSE)


@pytest.mark.parametrize("options", [{}, {"w": [1.0, 0.0]}, {"metric": "minkowski", "p": 0.5}, {"metric": "mahal"}])
def test_coincident_points_have_slope_zero(options):
    options = {"VI": np.eye(2), **options} if options.get("metric") == "mahal" else options
    gradient = gf.compile(lambda x: cdist(x, x, **options).sum(), np.eye(2)).grad(np.ones((2, 2)))
    np.testing.assert_array_equal(gradient, 0)


def test_close_points_far_from_the_origin():
    x = np.array([[1e9, -1e9], [1e9 + 3 / 1024, -1e9 + 4 / 1024]])
    found, gradient = gf.compile(lambda x: pdist(x).sum(), x).value_and_grad(x)
    assert found == 5 / 1024
    np.testing.assert_allclose(gradient, [[-0.6, -0.8], [0.6, 0.8]], rtol=1e-14)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: signal.convolve(x, w, "valid")[:4],
        lambda w, x: signal.correlate2d(np.stack([x, x]), w[None], "same")[:, :4],
        lambda w, x: ndimage.convolve1d(x, w)[:4],
        lambda w, x: signal.lfilter(w, w[::-1], x)[:4],
        lambda w, x: cdist(w[:, None], x[:, None])[:, :4],
    ],
)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_discarded_results_stay_silent(fn, bad):
    w, x = np.array([0.2, -0.3, 1.0]), RNG.standard_normal(10)
    gradient = gf.compile(lambda w, x: fn(w, x).sum(), w, x, argnums=(0, 1)).grad
    expected = gradient(w, x)
    x[-1] = bad
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(np.concatenate(gradient(w, x)), np.concatenate(expected), **CLOSE)


def test_tiny_cotangents_are_not_taken_for_zero():
    x = RNG.standard_normal((5, 6))
    gradient = gf.compile(lambda w, scale: scale * ndimage.convolve(x, w).sum(), KERNEL, 1.0).grad
    np.testing.assert_allclose(gradient(KERNEL, 1e-30), 1e-30 * gradient(KERNEL, 1.0), rtol=1e-12)


def test_zero_weights_of_an_image_filter_read_nothing():
    x, cross = RNG.standard_normal((5, 6)), np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    x[2, 2] = np.nan
    np.testing.assert_allclose(value(lambda x: ndimage.convolve(x, cross), x), ndimage.convolve(x, cross), **CLOSE)


def test_traced_sigma_changes_the_radius():
    x = RNG.standard_normal(30)

    def loss(sigma):
        return np.sum(ndimage.gaussian_filter(x, sigma) ** 2)

    run = gf.compile(loss, 1.0).value_and_grad
    for sigma in 0.7, 2.2, 0.0:
        np.testing.assert_allclose(run(sigma)[0], loss(sigma), **CLOSE)


@pytest.mark.parametrize(
    "mode", ["constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap"]
)
def test_resampling_matches_at_every_boundary(mode):
    steps = np.arange(-11, 14, 0.25)
    at = np.stack([steps, RNG.permutation(steps) / 4])
    for order, shape in itertools.product(range(6), [(4, 5), (2, 1)]):

        def sample(x, order=order):
            return (
                ndimage.map_coordinates(x, at, order=order, mode=mode, cval=2.0),
                ndimage.shift(x, (1.5, -0.25), order=order, mode=mode, cval=2.0),
            )

        x = RNG.standard_normal(shape)
        for found, expected in zip(
            gf.eager.value_and_grad(lambda x: (x.sum(), sample(x)), has_aux=True)(x)[0][1], sample(x)
        ):
            np.testing.assert_allclose(found, expected, **CLOSE, err_msg=f"{order=} {shape=}")


def test_nan_in_a_kernel_reaches_only_the_results_that_read_it():
    x, w = np.arange(5.0), np.array([1.0, 2.0, np.nan])
    np.testing.assert_array_equal(value(lambda x, w: signal.convolve(x, w), x, w), signal.convolve(x, w))


@pytest.mark.parametrize("kind", ["linear", "nearest", "nearest-up", "zero", "slinear", "cubic"])
def test_interp1d_at_knots_and_midpoints(kind):
    f, at = interpolate.interp1d(np.arange(5), RNG.standard_normal(5), kind), np.arange(9) / 2
    np.testing.assert_allclose(value(lambda at: f(x=at), at), f(at), **CLOSE)


def test_integers():
    def results(k):
        return signal.convolve(k, k[:2]), signal.convolve2d(k, k, "same"), ndimage.gaussian_filter(k, 1), np.fft.rfft(k)

    k = np.arange(12).reshape(3, 4)
    for found, expected in zip(value(results, k), results(k)):
        np.testing.assert_allclose(found, expected, strict=True)


def test_scipy_checks_hold_in_each_call():
    x = np.array([0.0, 1.0, 2.0, 3.0])
    lookup = gf.compile(lambda y, at: interpolate.interp1d(x, y)(at), x, 0.5)
    with pytest.raises(ValueError, match="range"):
        lookup(x, 4.0)
    weighted = gf.compile(lambda w: pdist(np.eye(4), w=w).sum(), x)
    with pytest.raises(ValueError, match="negative"):
        weighted(-x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.fft.fft(x, norm="unit").real,
        lambda x: np.fft.rfft(x * 1j).real,
        lambda x: np.fft.fft(x, 0).real,
        lambda x: fft.dct(x * 1j, orthogonalize=True).real,
        lambda x: cdist(x, x, "jensenshannon"),
        lambda x: cdist(x, x, radius=2),
        lambda x: signal.convolve(x, x.T, "valid"),
        lambda x: signal.filtfilt(B, A, x, method="gust"),
        lambda x: signal.detrend(x, overwrite_data=True),
        lambda x: ndimage.laplace(x, output=x),
        lambda x: ndimage.grey_dilation(x, 3),
        lambda x: interpolate.interp1d(np.arange(12), x, "quadratic")(0.5),
        lambda x: interpolate.CubicSpline(np.arange(2), x).roots(),
        lambda x: interpolate.BPoly([[1.0], [2.0]], [0, 1])(x),
        lambda x: interpolate.KroghInterpolator([0, 1], [1, 2])(x),
    ],
)
def test_refusals(fn):
    with pytest.raises(gf.GradfuseError):
        gf.compile(lambda x: fn(x).sum(), RNG.uniform(size=(2, 12)))
