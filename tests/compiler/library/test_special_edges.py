"""The rules of the special functions against mpmath, to second order: at the edges of their domains, and inside."""

import math

import mpmath as mp
import numpy as np
import pytest
from scipy import special as sp
from scipy import stats

import gradfuse as gf


def log_abs(function):
    return lambda *xs: mp.log(abs(function(*xs)))


def lower_gamma(a, x):
    return x**a * mp.rgamma(a + 1) * mp.hyp1f1(a, a + 1, -x)


def lower_beta(a, b, x):
    return x**a * mp.hyp2f1(a, 1 - b, a + 1, x) / (a * mp.beta(a, b))


def boxcox(x, p):
    return mp.log(x) * mp.hyp1f1(1, 2, p * mp.log(x))


def inverse(function, guess):
    return lambda *xs: mp.findroot(lambda x: function(*xs[:-1], x) - xs[-1], guess(*map(float, xs)))


def with_first(*fixed):
    return lambda ours, theirs, *rest: (lambda x: ours(*fixed, x), lambda x: theirs(*map(mp.mpf, fixed), x), *rest)


POLES = [-4 + 1e-9, -2 - 1e-13, -1e-12, 1e-12]
ZEROS = [-3, -1, 0, *POLES]
NEAR_0 = [0, 1e-9, -1e-9]

# Our function, mpmath's, the edges, and the range from which further points are drawn.
CASES = {
    "gamma": (sp.gamma, mp.gamma, [*POLES, -20.5, 160], (-5, 5)),
    "gammaln": (sp.gammaln, log_abs(mp.gamma), [*POLES, -1e6 - 0.5], (-5, 5)),
    "math.lgamma": (math.lgamma, log_abs(mp.gamma), POLES, (-5, 5)),
    "psi": (sp.psi, mp.digamma, [*POLES, -300.5, 1e15], (-5, 5)),
    "rgamma": (sp.rgamma, mp.rgamma, [*ZEROS, -100, 150], (-5, 5)),
    "beta": (sp.beta, mp.beta, [(1e15, 2), (0.5, 1e12), (1e-9, 3), (2.5, -2.5), (-0.5, -1.5 + 1e-12)], (0.1, 5)),
    "betaln": (sp.betaln, log_abs(mp.beta), [(1e15, 2), (0.5, 1e12), (1e-12, 3), (1e9, 1e9), (-2.5, 1)], (0.1, 5)),
    "poch": (
        sp.poch,
        mp.rf,
        [(1e15, 0.5), (3, 1e-12), (3, 0), (0, 2), (-1, 3.5), (-2 + 1e-13, 0.5), (1e-12, 200 / 9)],
        (0.1, 5),
    ),
    "poch in z": (lambda z: sp.poch(z, 2.0), lambda z: z * (z + 1), [-4, -2, *ZEROS, -300, 1e15], (-5, 5)),
    "poch falling": (lambda z: sp.poch(z, -2.0), lambda z: 1 / ((z - 1) * (z - 2)), [-4, *ZEROS], (3, 5)),
    "binom": (
        sp.binom,
        mp.binomial,
        [(1e15, 2), (1e12, 2.5), (2, 4), (0, 1), (5, 0), (3, -1), (3, 4 + 1e-12), (400, 3)],
        (0.1, 5),
    ),
    "binom in n": (
        lambda n: sp.binom(n, 3.0),
        lambda n: n * (n - 1) * (n - 2) / 6,
        [0, 2, 1e-12, -0.5, -2 + 1e-9],
        (0, 9),
    ),
    "zeta": (sp.zeta, mp.zeta, [-7.5, -2, -0.5, 0, 1e-9, 1.001, 30], (1.1, 5)),
    "hurwitz": (sp.zeta, mp.zeta, [(1.01, 0.1), (3, 1e6)], (1.1, 5)),
    "gammainc": (sp.gammainc, lower_gamma, [(1e-3, 0.9), (2, 1e-12), (1, 1e-12), (200, 190)], (0.1, 5)),
    **{f"gammainc {a}": with_first(a)(sp.gammainc, lower_gamma, [0, 1e-200, 1e-12], (0, 5)) for a in (1.0, 2.0, 3.0)},
    "betainc": (sp.betainc, lower_beta, [(0.01, 0.02, 0.4), (1, 1, 1e-6), (2, 3, 0.9999)], (0.1, 0.9)),
    "betainc 1": with_first(1.0, 2.0)(sp.betainc, lambda a, b, x: 1 - (1 - x) ** 2, [0, 1, 1e-200], (0, 1)),
    "betainc 2": with_first(2.0, 1.0)(sp.betainc, lambda a, b, x: x**2, [0, 1, 1e-200], (0, 1)),
    "gammaincinv": (sp.gammaincinv, inverse(lower_gamma, sp.gammaincinv), [(2, 1e-9)], (0.3, 0.9)),
    "stdtr": (
        sp.stdtr,
        lambda n, t: 0.5 + t * mp.rf(n / 2, 0.5) * mp.hyp2f1(0.5, (n + 1) / 2, 1.5, -t * t / n) / mp.sqrt(mp.pi * n),
        [(4, 0), (4, 1e-6), (0.3, -2), (1e4, 1)],
        (0.5, 5),
    ),
    "erf": (sp.erf, mp.erf, [0, 8], (-3, 3)),
    "erfc": (sp.erfc, mp.erfc, [0, 25], (-3, 3)),
    "erfi": (sp.erfi, mp.erfi, [0, 20], (-3, 3)),
    "erfcx": (sp.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), [-20, 0, 12, 29, 31, 1e8], (-3, 3)),
    "dawsn": (sp.dawsn, lambda x: x * mp.hyp1f1(1, 1.5, -x * x), [-1e6, 0, 12, 29, 31], (-3, 3)),
    "erfinv": (sp.erfinv, mp.erfinv, [0, 1 - 1e-12], (-1, 1)),
    "ndtr": (sp.ndtr, mp.ncdf, [-35, 0, 8], (-3, 3)),
    "log_ndtr": (sp.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [-1e9, -1e4, -43, -42, 0, 8], (-3, 3)),
    "ndtri": (sp.ndtri, lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), [1e-12, 0.5, 1 - 1e-12], (0, 1)),
    "expit": (sp.expit, mp.sigmoid, [-700, 0, 40], (-3, 3)),
    "log_expit": (sp.log_expit, lambda x: -mp.log1p(mp.exp(-x)), [-40, 0, 700], (-3, 3)),
    "logit": (sp.logit, lambda p: mp.log(p / (1 - p)), [1e-12, 0.5, 1 - 1e-12], (0, 1)),
    "exprel": (sp.exprel, lambda x: mp.hyp1f1(1, 2, x), [*NEAR_0, -1e4, -1, 1, 700], (-3, 3)),
    "entr": (sp.entr, lambda x: -x * mp.log(x), [1e-12, 1e12], (0, 3)),
    "xlogy": (sp.xlogy, lambda x, y: x * mp.log(y), [(0, 2), (2, 1e-12), (0, 1)], (0, 3)),
    "xlog1py": (sp.xlog1py, lambda x, y: x * mp.log1p(y), [(0, 2), (0, 0)], (0, 3)),
    "rel_entr": (sp.rel_entr, lambda x, y: x * mp.log(x / y), [(1e-12, 1), (1e12, 1e12)], (0, 3)),
    "kl_div": (sp.kl_div, lambda x, y: x * mp.log(x / y) - x + y, [(1e-12, 1), (1e12, 1e12 + 1e5)], (0, 3)),
    "huber": (sp.huber, lambda d, r: r * r / 2 if abs(r) < d else d * (abs(r) - d / 2), [(1, 0)], (0, 3)),
    "pseudo_huber": (sp.pseudo_huber, lambda d, r: d * (mp.hypot(d, r) - d), [(1, 0), (1, 1e-3), (0.1, 100)], (0, 3)),
    "boxcox": (sp.boxcox, boxcox, [(3, 0), (3, 1), (1, 2), (3, 1e-9), (1e-9, -4)], (0, 3)),
    "boxcox1p": (sp.boxcox1p, lambda x, p: boxcox(1 + x, p), [(0, 0), (2, 1), (1e-6, 2)], (0, 3)),
    "inv_boxcox": (
        sp.inv_boxcox,
        lambda y, p: mp.exp(y * mp.hyp2f1(1, 1, 2, -p * y)),
        [(2, 0), (0, 1), (2, 1), (2, 1e-9)],
        (0, 0.9),
    ),
    "j0": (sp.j0, mp.j0, NEAR_0, (-9, 9)),
    "j1": (sp.j1, mp.j1, NEAR_0, (-9, 9)),
    "y1": (sp.y1, lambda x: mp.bessely(1.0000000000000002, x), [1e-9], (0, 9)),
    "i0": (sp.i0, lambda x: mp.besseli(0, x), [*NEAR_0, 700], (-9, 9)),
    "np.i0": (np.i0, lambda x: mp.besseli(0, x), [*NEAR_0, 25, 700], (-9, 9)),
    "i1": (sp.i1, lambda x: mp.besseli(1, x), [*NEAR_0, 700], (-9, 9)),
    "i0e": (sp.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [1e-9, 1e3, -1e6, 1e12], (-9, 9)),
    "i1e": (sp.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [1e-9, 1e3, -1e6, 1e12], (-9, 9)),
    "k0e": (sp.k0e, lambda x: mp.besselk(0, x) * mp.exp(x), [1e3, 1e12], (200, 300)),
    "k1e": (sp.k1e, lambda x: mp.besselk(1, x) * mp.exp(x), [1e3, 1e12], (200, 300)),
    "jv": with_first(2.0)(sp.jv, mp.besselj, NEAR_0, (0, 9)),
    "iv": with_first(1.0)(sp.iv, mp.besseli, NEAR_0, (0, 9)),
    "kv": with_first(1.5)(sp.kv, mp.besselk, [1e-9, 600], (0, 9)),
    "ive": with_first(2.5)(sp.ive, lambda v, x: mp.besseli(v, x) * mp.exp(-x), [1e-9, 1e8], (0, 9)),
    "kve": with_first(2.5)(sp.kve, lambda v, x: mp.besselk(v, x) * mp.exp(x), [1e-9, 1e8], (0, 9)),
    "spherical_jn": with_first(1)(sp.spherical_jn, lambda n, x: x * mp.hyp0f1(2.5, -x * x / 4) / 3, NEAR_0, (-9, 9)),
    "sinc": (np.sinc, mp.sincpi, [*NEAR_0, 1], (-3, 3)),
    "airy": (lambda x: sp.airy(x)[0], mp.airyai, [0, 50], (-9, 9)),
    "si": (lambda x: sp.sici(x)[0], mp.si, NEAR_0, (-9, 9)),
    "fresnel": (lambda x: sp.fresnel(x)[0], mp.fresnels, NEAR_0, (-3, 3)),
    "expi": (sp.expi, mp.ei, [1e-12, -700, 700], (-3, 3)),
    "exp1": (sp.exp1, mp.e1, [1e-12, 700], (0, 3)),
    "expn": with_first(3)(sp.expn, lambda n, x: (mp.exp(-x) * (1 - x) + x * x * mp.e1(x)) / 2, [1e-12], (0, 3)),
    "ellipk": (sp.ellipk, mp.ellipk, [*NEAR_0, -1e9, 0.25, 1 - 1e-12], (-1, 1)),
    "ellipe": (sp.ellipe, mp.ellipe, [*NEAR_0, -1e9, 0.25, 1 - 1e-12], (-1, 1)),
    "lambertw": (lambda x: sp.lambertw(x).real, mp.lambertw, [*NEAR_0, -0.3678, 1e100], (0, 9)),
    "hyp0f1": with_first(1.5)(sp.hyp0f1, mp.hyp0f1, NEAR_0, (-9, 9)),
    "hyp1f1": with_first(-1.0, 2.5)(sp.hyp1f1, mp.hyp1f1, [*NEAR_0, 800], (-9, 9)),
    "hyp2f1": with_first(0.5, -1.0, 2.5)(sp.hyp2f1, mp.hyp2f1, [*NEAR_0, 1], (-1, 1)),
    "legendre": with_first(5)(sp.eval_legendre, lambda n, x: (63 * x**5 - 70 * x**3 + 15 * x) / 8, [-1, 0, 1], (-1, 1)),
    "chebyt": with_first(4)(sp.eval_chebyt, lambda n, x: 8 * x**4 - 8 * x**2 + 1, [-1, 0, 1], (-1, 1)),
    "nbinom": (
        lambda n: stats.nbinom.logpmf(4, n, 1 - 2.0**-44),
        lambda n: mp.log(mp.rf(n, 4)) + n * mp.log(1 - 2.0**-44),
        [3e13, 1e-9],
        (0, 9),
    ),
    "betabinom": (
        lambda a, b: stats.betabinom.logpmf(2, 5, a, b),
        lambda a, b: mp.log(mp.rf(a, 2) * mp.rf(b, 3) / mp.rf(a + b, 5)),
        [(1e12, 3e12), (1e12, 2)],
        (0, 9),
    ),
    "dirichlet": (
        lambda a: stats.dirichlet.logpdf([1 - 2.0**-44, 2.0**-44], np.stack([a, 2.0])),
        lambda a: mp.log(a * (a + 1)) + a * mp.log(1 - 2.0**-44),
        [3e13],
        (1, 9),
    ),
    "multivariate_t": (
        lambda n: stats.multivariate_t.logpdf([2.0, 1], np.zeros(2), np.eye(2), n),
        lambda n: -(n + 2) / 2 * mp.log1p(5 / n),
        [1e6],
        (1, 9),
    ),
    "t": (
        lambda n: stats.t.logpdf(2.0, n),
        lambda n: mp.log(mp.rf(n / 2, 0.5) / mp.sqrt(n)) - (n + 1) / 2 * mp.log1p(4 / n),
        [1e-3, 1e6],
        (0, 9),
    ),
}


def exact(function, point):
    """The gradient and the Hessian, side by side, by central differences that cancel 60 digits of 110."""
    with mp.workdps(110):
        point, count = [mp.mpf(x) for x in point], len(point)
        steps = [mp.mpf(10) ** -30 * max(1, abs(x)) for x in point]

        def at(i, one, j, other):
            moves = (one * (k == i) + other * (k == j) for k in range(count))
            return mp.re(function(*(x + h * move for x, h, move in zip(point, steps, moves))))

        found = np.zeros((count, count + 1))
        for i, j in zip(*np.triu_indices(count)):
            a, b, c, d = (at(i, one, j, other) for one in (2, -2) for other in (1, -1))
            found[i, j + 1] = found[j, i + 1] = (a - b - c + d) / (8 * steps[i] * steps[j])
            if i == j:
                found[i, 0] = (b - c) / (2 * steps[i])
        return found


@pytest.mark.filterwarnings("ignore:.* encountered")
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    ours, theirs, edges, inside = CASES[name]
    edges = np.reshape(edges, (len(edges), -1))
    points = [*edges.astype(float), *np.random.default_rng(0).uniform(*inside, (2, edges.shape[1]))]
    both = gf.jacobian(lambda p: (gf.grad(lambda p: ours(*p))(p),) * 2, has_aux=True)
    for point in points:
        hessian, gradient = both(point)
        np.testing.assert_allclose(np.c_[gradient, hessian], exact(theirs, point), 1e-7, 1e-40, err_msg=f"at {point}")
