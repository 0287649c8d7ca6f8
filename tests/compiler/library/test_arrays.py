"""Padding, windows, interpolation, assembly and polynomials: the hard points and the refusals."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import gradfuse as gf


def grad(fn, *args, argnums=0):
    return gf.compile(fn, *args, argnums=argnums).grad(*args)


def value(fn, *args):
    return gf.compile(fn, *args, argnums=None)(*args)


def derivative(fn):
    return lambda x: gf.eager.value_and_grad(lambda y: np.sum(fn(y)))(x)[1]


NAMED = {
    "pad": lambda x: [np.pad(x, (1, 9), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")],
    "pad-computed": lambda x: [
        np.pad(x, 2, "mean", stat_length=2),
        np.pad(x, (0, len(x)), "linear_ramp"),
        np.pad(x, 9, "reflect", reflect_type="odd"),
    ],
    "windows": lambda x: [sliding_window_view(x, 3)],
    "convolve": lambda x: [f([1, 2], x, m) for f in (np.convolve, np.correlate) for m in ("full", "same", "valid")],
    "autocorrelation": lambda x: [np.correlate(x, x, "full"), np.correlate(x, x, "same"), np.correlate(x, x)],
    "interp": lambda x: [np.interp(x, [-1, 0, 2], [3, 1, 2]), np.interp([0.1, 0.7], np.linspace(0, 1, len(x)), x)],
    "grids": lambda x: [np.r_[0, x, 1], np.c_[x, x], *np.meshgrid(x, x), np.linspace(x[0], 2, len(x)), np.tri(len(x))],
    "tapers": lambda x: [x * f(len(x)) for f in (np.hanning, np.hamming, np.blackman, np.bartlett)],
    "triangle": lambda x: [np.outer(x, x)[np.triu_indices(len(x), 1)], np.outer(x, x)[np.diag_indices(len(x))]],
    "mask": lambda x: [np.outer(x, x)[np.mask_indices(len(x), np.tril)]],
    "assembly": lambda x: [np.kron(x, x), np.delete(x, -2), np.insert(x, 1, 5), np.resize(x, 9), np.vander(x, 3)],
    "select": lambda x: [np.piecewise(x, [x > 0], [np.sqrt, np.sin]), np.extract(x > 0, x), np.choose(x > 0, [x, 1])],
    "polynomials": lambda x: [np.polyval(x, 0.3), np.polyder(x), np.polynomial.chebyshev.chebval(x, [1, 2, 3])],
}


@pytest.mark.parametrize("name", NAMED)
def test_named_sizes(name):
    def loss(x):
        results = NAMED[name](x)
        return sum(np.sum(np.sin(r)) for r in results), results

    compiled = gf.compile(loss, gf.spec(("n",), "float64"), has_aux=True)
    for x in np.array([0.5, -1.2, 0.8]), np.sin(np.arange(1.0, 9.0)):
        (_, results), gradient = compiled.value_and_grad(x)
        for found, expected in zip(results, NAMED[name](x), strict=True):
            assert_allclose(found, expected, atol=1e-12, strict=True)
        steps = 1e-6 * np.eye(len(x))
        assert_allclose(gradient, [(loss(x + h)[0] - loss(x - h)[0]) / 2e-6 for h in steps], atol=1e-6)


@pytest.mark.parametrize("mode", ["constant", "edge", "linear_ramp", "mean", "median", "maximum", "reflect", "wrap"])
def test_pad_integers(mode):
    a = np.array([[1, 8, 3], [-4, 7, 2]], np.int32)
    assert_array_equal(value(lambda a: np.pad(a, (2, 5), mode), a), np.pad(a, (2, 5), mode), strict=True)


def test_pad_splits_ties():
    assert_array_equal(grad(lambda x: np.pad(x, 1, "maximum").sum(), np.array([2.0, 0.0, 2.0])), [2, 1, 2])


def test_windows_are_a_view_with_no_scatter():
    def late(x):
        y = x.copy()
        windows = sliding_window_view(y, 2)
        y[0] = 5 * x[2]
        return windows.sum()

    compiled = gf.compile(late, np.ones(3))
    assert_array_equal(compiled.grad(np.ones(3)), [0, 2, 6])
    assert "add.at" not in compiled.source


def test_discarded_outputs_of_a_convolution_are_silent():
    a, v = np.array([np.nan, 1.0, 2.0, 3.0]), np.array([2.0, 5.0])
    for mode, last in ("full", -2), ("valid", -1):
        d_a, d_v = grad(lambda a, v, mode=mode, last=last: np.convolve(a, v, mode)[last], a, v, argnums=(0, 1))
        assert_array_equal(d_a, [0, 0, 5, 2])
        assert_array_equal(d_v, [3, 2])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("xp", "fp"),
    [
        ([0, 1, 1, 2, 2], [1, 2, 5, 3, 7]),
        ([0, 1, 2, 3], [-np.inf, 0, np.inf, np.inf]),
        ([0, 1, 2, 3], [1, np.nan, 2, 4]),
        ([-np.inf, 1, 2, np.inf], [1, 3, 2, 4]),
    ],
)
def test_interp_edges(xp, fp):
    args = np.r_[np.arange(-1, 4, 0.5), np.nan], np.array(xp, float), np.array(fp, float)
    assert_array_equal(value(np.interp, *args), np.interp(*args))


def test_interp_slopes():
    x, fp = np.array([-1, 0, 1, 3, 4.0]), np.array([0, 2, 3.0])
    assert_array_equal(grad(lambda x: np.interp(x, [0, 1, 3], fp).sum(), x), [0, 2, 0.5, 0.5, 0])
    assert_array_equal(grad(lambda fp: np.interp([0.25, 5], [0, 1, 1], fp).sum(), fp), [0.75, 0.25, 1])


def test_sinc_near_zero():
    x = np.array([0, 1e-9, -1e-5])
    assert_allclose(derivative(np.sinc)(x), -(np.pi**2) / 3 * x, rtol=1e-9)
    assert_allclose(derivative(derivative(np.sinc))(x), -(np.pi**2) / 3, rtol=1e-9)


def test_i0_slope_over_its_range():
    special = pytest.importorskip("scipy.special")
    x = np.array([0, 1e-20, -0.3, 7, 24.99, 25, -60, 700])
    assert_allclose(grad(lambda x: np.i0(x).sum(), x), special.i1(x), rtol=1e-13)
    assert_allclose(derivative(derivative(np.i0))(x), special.ivp(0, x, 2), rtol=1e-12)


def test_branches_not_taken_are_silent():
    x = np.array([-1.0, 0.0, 4.0])
    with np.errstate(all="ignore"):
        for fn in (
            lambda x: np.select([x > 0], [np.sqrt(x)]).sum(),
            lambda x: np.choose(x > 0, [0, np.sqrt(x)]).sum(),
            lambda x: np.piecewise(x, [x > 0], [np.sqrt]).sum(),
        ):
            assert_array_equal(grad(fn, x), [0, 0, 0.25])


def test_polynomials_that_start_at_zero_keep_their_gradient():
    c = np.zeros(3)
    assert_array_equal(grad(lambda c: np.poly1d(c)(2.0), c), [4, 2, 1])
    assert_array_equal(grad(lambda c: (np.poly1d(c) * np.poly1d([1, 1])).deriv()(2.0), c), [16, 5, 1])
    assert_array_equal(grad(lambda c: (np.poly1d([1, 2]) + c[0])(2.0), c), [1, 0, 0])
    assert_array_equal(grad(lambda c: np.polynomial.Polynomial(c)(2.0), c), [1, 2, 4])
    assert_array_equal(grad(lambda c: np.polynomial.Polynomial(c[:1]).integ()(2.0), c), [2, 0, 0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda c: np.polymul(c, [1, 2]),
        lambda c: np.poly1d(c).coeffs,
        lambda c: (np.poly1d([1, 2]) * c[0])(1.0),
        lambda c: np.polynomial.polynomial.polyline(1, c[0]),
        lambda c: np.polynomial.chebyshev.chebmul(c, [1, 2]),
        lambda c: np.polynomial.legendre.legint(c[:1]),
    ],
)
def test_a_coefficient_that_numpy_would_drop_is_refused(fn):
    compiled = gf.compile(lambda c: fn(c).sum(), np.ones(3))
    with pytest.raises((gf.GradfuseError, ValueError), match="leading coefficient"):
        compiled.grad(np.zeros(3))


def test_callbacks_on_plain_values_stay_plain():
    def loss(x):
        names = np.vectorize(str.upper)(["a", "bb"])
        return x * len(names[1]) * np.apply_along_axis(np.sum, 0, np.ones((3, 2))).tolist()[0]

    assert grad(loss, 1.0) == 6


def test_flags():
    def layout(x):
        y = 2 * x
        return [
            float(b) for a in (y, y.T, y[:, ::2], y[:1]) for b in (a.flags.c_contiguous, a.flags["F"], np.isfortran(a))
        ]

    x = np.ones((2, 3))
    assert_array_equal(value(lambda x: x[0, 0] * np.array(layout(x)), x), layout(x))


def test_two_dimensional_cross():
    x = np.array([1.0, 2.0, 3.0])
    assert_array_equal(value(lambda x: np.cross(x[:2], x[1:]), x), -1)
    assert_array_equal(value(lambda x: np.cross(x[1:], x), x), [9, -6, 1])


def test_shares_memory():
    def asked(x):
        y = x * 2
        return x.sum() * (np.shares_memory(y, y[1:]) + 2 * np.may_share_memory(x, y))

    assert_array_equal(grad(asked, np.ones(2)), [1, 1])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.pad(x, 1.5), "integers"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), "no mode"),
        (lambda x: np.pad(x[:0], 1, "wrap"), "empty axis"),
        (lambda x: sliding_window_view(x, 5), "does not fit"),
        (lambda x: sliding_window_view(x * 2, 2, writeable=True).fill(0), "read-only"),
        (lambda x: sliding_window_view(x * 2, 2).fill(0), "read-only"),
        (lambda x: as_strided(x, (5,), x.strides), "outside the array"),
        (lambda x: np.shares_memory(x[:2], x[1:]), "two views"),
        (lambda x: (x * 2).resize(2), "in place"),
        (lambda x: np.r_["r", x], "np.matrix"),
        (lambda x: np.delete(x, 4), "out of bounds"),
        (lambda x: np.block([[x], x]), "different depths"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.compile(fn, np.ones(4), argnums=None)
