"""scipy.special where central differences cannot tell: tails, poles, removable singularities and refusals."""

import math
import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest
from scipy import special as sp

import gradfuse as gf


def slope(fn, *args, argnum=0):
    return gf.grad(lambda *xs: np.sum(fn(*xs)), argnums=argnum)(*args)


def exact(fn, *args, argnum=0):
    with mp.workdps(60):
        return float(mp.re(mp.diff(fn, [mp.mpf(a) for a in args], [int(i == argnum) for i in range(len(args))])))


def voigt(x, sigma, gamma):
    z = (gamma - 1j * x) / (sigma * mp.sqrt(2))
    return mp.exp(z * z) * mp.erfc(z) / (sigma * mp.sqrt(2 * mp.pi))


ONE_ARGUMENT = {
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)), [-1e9, -1e4, -40, -1, 0, 8]),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), [-800, 0, 100]),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), [-5, 0, 29, 31, 1e8]),
    "dawsn": (lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), [-1e6, 0, 29, 31]),
    "exprel": (lambda x: mp.expm1(x) / x, [-1e4, -1, 0, 1e-9, 0.99, 705]),
    "rgamma": (mp.rgamma, [-3, -2.5, -1, 0, 1e-9, 5]),
    "zeta": (mp.zeta, [-7.5, -2, -1, -0.4, 0, 0.5, 1.001, 30]),
    "ellipk": (mp.ellipk, [-1e4, -0.26, 0, 1e-9, 0.999]),
    "ellipe": (mp.ellipe, [-1e4, 0, 1e-9, 0.24, 0.999]),
    "j1": (lambda x: mp.besselj(1, x), [0, 1e-9, -20]),
    "i1": (lambda x: mp.besseli(1, x), [0, -3, 700]),
}


@pytest.mark.parametrize("name", ONE_ARGUMENT)
def test_slopes_in_tails_and_at_special_points(name):
    reference, points = ONE_ARGUMENT[name]
    found = slope(getattr(sp, name), np.array(points, float))
    np.testing.assert_allclose(found, [exact(reference, x) for x in points], rtol=1e-10)


SEVERAL_ARGUMENTS = {
    "gammainc": (
        lambda a, x: mp.gammainc(a, 0, x, regularized=True),
        [(1e-3, 1e-30), (1e-3, 0.9), (0.01, 1.02), (0.5, 1e-8), (1, 2), (3, 4.01), (50, 5), (2000, 1990), (2000, 2050)],
    ),
    "gammaincc": (lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True), [(0.2, 300), (30, 200)]),
    "betainc": (
        lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
        [(0.01, 0.02, 0.4), (0.01, 500, 1e-3), (500, 0.1, 0.99), (2, 3, 1e-12), (2, 3, 0.99999), (300, 400, 0.43)],
    ),
    "stdtr": (
        lambda df, t: mp.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True) / 2,
        [(0.3, -2), (4, -1e-6), (4, -1e5), (300, -1.5), (30, -20)],
    ),
    "boxcox": (
        lambda x, p: mp.expm1(p * mp.log(x)) / (p or mp.mpf(1e-99)) if p else mp.log(x),
        [(3, 0), (3, 1e-9), (0.1, -4)],
    ),
    "inv_boxcox": (lambda y, p: mp.exp(mp.log1p(p * y) / p if p else y), [(2, 0), (2, 1e-9), (2, 0.0049), (2, 3)]),
    "binom": (mp.binomial, [(2, 4), (0, 1), (5, 0), (3, -1), (-1.5, 2), (1e3, 3)]),
    "poch": (mp.rf, [(0, 2), (-1, 3.5), (4, 0.5)]),
    "zeta": (mp.zeta, [(1.01, 0.1), (3, 50), (25, 2)]),
    "voigt_profile": (voigt, [(1, 1e-4, 0.5), (3, 0.01, 0.5), (1, 1, 1e-3), (500, 1, 1)]),
}


@pytest.mark.parametrize("name", SEVERAL_ARGUMENTS)
def test_slopes_in_every_argument(name):
    reference, points = SEVERAL_ARGUMENTS[name]
    argnums = tuple(range(len(points[0])))
    found = slope(getattr(sp, name), *np.array(points, float).T.copy(), argnum=argnums)
    np.testing.assert_allclose(
        found, [[exact(reference, *p, argnum=i) for p in points] for i in argnums], rtol=1e-9, atol=1e-200
    )


def test_distribution_functions_are_flat_at_their_ends():
    assert slope(lambda a: sp.gammainc(a, np.array([0, np.inf]) / a), 1.5) == 0
    assert slope(lambda a: sp.betainc(a, 2 * a, np.array([0.0, 1.0])), 0.5) == 0
    assert slope(lambda df: sp.stdtr(df, np.array([-np.inf, 0, np.inf])), 3.0) == 0
    assert slope(lambda sd: sp.ndtr(np.array([-np.inf, np.inf]) / sd), 2.0) == 0


def test_logsumexp_rows_without_weight_spoil_nothing():
    mask = np.array([[0, -np.inf], [-np.inf, -np.inf], [0, 0]])
    x = np.arange(6.0).reshape(3, 2)
    value, gradient = gf.value_and_grad(lambda x: sp.logsumexp(sp.logsumexp(x + mask, axis=1)))(x)
    np.testing.assert_allclose(value, sp.logsumexp(x + mask))
    np.testing.assert_allclose(gradient, sp.softmax(x + mask))


@pytest.mark.parametrize("a", [[1e4, 1e4], [-1e4, -1e4], [np.inf, 1], [np.nan, 1], [-np.inf, -np.inf], []])
def test_logsumexp_values(a):
    a = np.array(a, float)
    np.testing.assert_allclose(gf.compile(sp.logsumexp, a, argnums=None)(a), sp.logsumexp(a))


def test_logsumexp_drops_what_has_zero_weight():
    value, gradient = gf.value_and_grad(lambda a: sp.logsumexp(a, b=[0, 2.0]))(np.array([1e4, 1.0]))
    np.testing.assert_allclose([value, *gradient], [1 + math.log(2), 0, 1])


def test_zero_counts_have_no_slope_at_zero_probability():
    counts, p = np.array([0.0, 2.0]), np.array([0.0, 0.5])
    np.testing.assert_array_equal(slope(lambda p: sp.xlogy(counts, p), p), [0, 4])
    np.testing.assert_array_equal(slope(lambda p: sp.xlog1py(counts, p - 1), p), [0, 4])
    np.testing.assert_array_equal(slope(lambda p: sp.rel_entr(counts, p), p), [0, -4])


@pytest.mark.parametrize("function", [sp.eval_legendre, lambda a, x: sp.hyp1f1(a, 2.0, x)])
def test_an_argument_without_a_rule_is_refused(function):
    with pytest.raises(gf.GradfuseError, match="no derivative for scipy.special"):
        slope(function, 1.5, 0.5)


def test_multigammaln_checks_its_domain():
    with pytest.raises(ValueError, match="multigammaln needs"):
        slope(lambda a: sp.multigammaln(a, 3), 0.5)


@pytest.mark.parametrize("x", [-20.3, -0.5, 1e-8, 1.0, 7.0, 1e12])
def test_lgamma_to_third_order(x):
    derivative = math.lgamma
    for order in range(3):
        derivative = gf.grad(derivative)
        assert derivative(x) == pytest.approx(float(mp.polygamma(order, x)), rel=1e-12)


def test_math_functions_need_no_scipy(tmp_path):
    def fn(x):
        return math.erf(x) + math.erfc(2 * x) + math.gamma(x) + math.lgamma(x)

    compiled = gf.compile(fn, 0.7)
    compiled.save(tmp_path / "saved.py")
    script = "import sys; sys.modules['scipy'] = None; import saved; print(float(saved.grad(0.7)))"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
    assert float(printed) == compiled.grad(0.7)
