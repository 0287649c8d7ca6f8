"""scipy.stats at the edges of supports and of valid parameters, and what is refused."""

import numpy as np
import pytest
from scipy import special, stats

import gradfuse as gf

POINTS = np.array([-np.inf, -30, -1, 0, 1e-3, 0.5, 1, 2, 2.5, 5, 6, 30, np.inf, np.nan])
LEVELS = np.array([-0.1, 0, 1e-6, 0.3, 0.5, 0.9, 1, 1.1, np.nan])
ONE, TWO = [(0.5,), (1,), (3,), (0,), (-1,), (np.nan,)], [(0.5, 2), (1, 1), (2, 0.5), (0, 1), (1, -1)]
CHANCES = [0, 0.3, 1, 1.5, np.nan]
SHAPES = {
    **dict.fromkeys(
        ["norm", "expon", "cauchy", "halfcauchy", "halfnorm", "laplace", "logistic", "uniform", "gumbel_r", "rayleigh"],
        [()],
    ),
    **dict.fromkeys(
        ["lognorm", "gamma", "invgamma", "chi2", "weibull_min", "pareto", "invgauss", "vonmises", "poisson"], ONE
    ),
    **dict.fromkeys(["genextreme", "genpareto", "skewnorm"], [*ONE, (-2,), (-0.5,)]),
    **dict.fromkeys(["beta", "f"], TWO),
    **dict.fromkeys(["bernoulli", "geom"], [(p,) for p in CHANCES]),
    **dict.fromkeys(["binom", "nbinom"], [(n, p) for n in (5, 2.5, 0) for p in CHANCES]),
    "t": [*ONE, (np.inf,)],
    "truncnorm": [(-1, 2), (0, np.inf), (-np.inf, 1), (20, 40), (2, 1)],
    "betabinom": [(5, *pair) for pair in TWO],
}
WITHOUT = {
    "vonmises": "cdf sf logcdf logsf ppf isf",
    "betabinom": "cdf sf logcdf logsf",
    "invgauss": "ppf isf",
    "skewnorm": "ppf isf",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SHAPES)
def test_values_are_scipys_everywhere(name):
    dist = getattr(stats, name)
    whole = isinstance(dist, stats.rv_discrete)
    methods = ("logpmf pmf" if whole else "logpdf pdf ppf isf") + " cdf sf logcdf logsf"
    methods = [method for method in methods.split() if method not in WITHOUT.get(name, "").split()]
    shapes = list(np.array(SHAPES[name], float).T[..., None])
    place = [np.array([0.0, 1.0])[:, None, None]] if whole else [0.0, np.array([1.0, 2.0, -1.0])[:, None, None]]

    def fn(x, q, *rest):
        return [getattr(dist, method)(q if method in ("ppf", "isf") else x, *rest) for method in methods]

    args = POINTS, LEVELS, *shapes, *place
    for method, found, wanted in zip(methods, gf.compile(fn, *args, argnums=None)(*args), fn(*args)):
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-14, strict=True, err_msg=method)


@pytest.mark.parametrize("name", ["gamma", "lognorm", "weibull_min", "pareto", "invgamma", "genpareto", "invgauss"])
@pytest.mark.parametrize("method", ["logpdf", "pdf", "cdf", "logsf"])
def test_masked_elements_leak_nothing(name, method):
    function = getattr(getattr(stats, name), method)

    def loss(p, x, signs):
        values = function(x, p[0] * signs, p[1], p[2])
        return np.sum(np.where(np.isfinite(values), values, 0))

    p = np.array([1.5, 0.25, 0.75])
    mixed = gf.grad(loss)(p, np.array([2, -1, 0.25 - 1e-9, np.nan, 2, np.inf]), np.array([1, 1, 1, 1, np.nan, 1]))
    np.testing.assert_allclose(mixed, gf.grad(loss)(p, np.array([2.0]), np.ones(1)))


def test_a_density_that_starts_at_zero():
    def response(p, t):
        return stats.gamma.pdf(t, p[0], scale=p[1]).sum()

    p = np.array([6.0, 0.9])
    np.testing.assert_allclose(gf.grad(response)(p, np.arange(5.0)), gf.grad(response)(p, np.arange(1.0, 5)))


def test_masses_at_the_ends_of_their_parameters():
    k = np.arange(3)
    np.testing.assert_allclose(gf.grad(lambda p: stats.binom.pmf(k, 4, p).sum())(np.zeros(3)), [-4, 4, 0])
    np.testing.assert_allclose(gf.grad(lambda mu: stats.poisson.pmf(k, mu).sum())(np.zeros(3)), [-1, 1, 0])
    assert gf.grad(lambda mu: stats.poisson.logpmf(0, mu))(0.0) == -1


@pytest.mark.parametrize("name", ["genextreme", "genpareto", "skewnorm"])
def test_a_shape_of_zero(name):
    dist = getattr(stats, name)

    def fn(c):
        return dist.logpdf(1.3, c) + dist.cdf(0.7, c)

    assert gf.grad(fn)(0.0) == pytest.approx((fn(1e-5) - fn(-1e-5)) / 2e-5, rel=1e-7)


def test_infinite_bounds():
    def fn(p):
        mu, sd = p
        bins = stats.logistic.cdf(np.array([-np.inf, 0, np.inf]), mu, sd)
        return np.log(bins[1:] - bins[:-1]).sum() + stats.truncnorm.logpdf(1.0, -mu / sd, (np.inf - mu) / sd, mu, sd)

    p = np.array([0.4, 1.3])
    np.testing.assert_allclose(gf.grad(fn)(p), [(fn(p + h) - fn(p - h)) / 2e-6 for h in 1e-6 * np.eye(2)], rtol=1e-7)


def test_entropy_with_an_empty_bin():
    gradient = gf.grad(stats.entropy)(np.array([0.0, 1.0, 3.0]))
    np.testing.assert_allclose(gradient, [np.inf, *gf.grad(stats.entropy)(np.array([1.0, 3.0]))])


def test_a_captured_distribution_is_followed():
    mean = np.zeros(2)
    priors = {"one": stats.norm(mean, 1.0), "two": stats.multivariate_normal(np.zeros(2))}
    gradient = gf.grad(lambda x: priors["one"].logpdf(x).sum() + priors["two"].logpdf(x))
    np.testing.assert_allclose(gradient(np.ones(2)), [-2, -2])
    mean[:] = 3
    np.testing.assert_allclose(gradient(np.ones(2)), [1, 1])
    priors["one"] = stats.laplace()
    np.testing.assert_allclose(gradient(np.ones(2)), [-2, -2])
    priors["two"] = stats.multivariate_normal(np.ones(2))
    np.testing.assert_allclose(gradient(np.ones(2)), [-1, -1])


def test_any_number_of_rows():
    def fn(w, x):
        density = stats.multivariate_normal.logpdf(x, w, np.eye(2) + 0.5) + stats.gamma.cdf(x[:, 0], w[0])
        return density.sum() + special.logsumexp(x * w) + stats.skew(x @ w, bias=False)

    w, x = np.array([1.5, 0.5]), np.random.default_rng(0).uniform(size=(7, 2))
    np.testing.assert_allclose(gf.compile(fn, w, gf.spec(("n", 2), "float64")).grad(w, x), gf.grad(fn)(w, x))


class Shifted(type(stats.norm)):
    def _logpdf(self, x):
        return super()._logpdf(x - 1)


SHIFTED = Shifted(name="shifted")


@pytest.mark.parametrize(
    "fn",
    [
        SHIFTED.logpdf,
        stats.levy.logpdf,
        lambda x: stats.levy(x).pdf(1.0),
        lambda x: stats.vonmises.cdf(x, 1.0),
        lambda x: x * stats.poisson.ppf(0.9, x),
        stats.gamma.entropy,
        lambda x: stats.norm(x).expect(),
    ],
)
def test_through_scipys_own_code(fn):
    expected = fn(0.5), (fn(0.5 + 1e-5) - fn(0.5 - 1e-5)) / 2e-5
    np.testing.assert_allclose(gf.value_and_grad(lambda x: fn(x))(0.5), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: stats.nct.pdf(x, 3, 1), "nct.pdf"),
        (lambda x: stats.gamma.rvs(x), "no derivative in its argument shape"),
        (lambda x: stats.multivariate_normal.cdf([x, x], [0, 0]), "multivariate_normal.cdf"),
        (lambda x: stats.multivariate_normal.logpdf([x, x], cov=np.ones((2, 2)), allow_singular=True), "definite"),
        (lambda x: stats.skew([x, x], nan_policy="omit"), "nan_policy"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.grad(fn)(0.5)


def test_dirichlet_checks_the_simplex():
    with pytest.raises(ValueError, match="simplex"):
        gf.grad(lambda x: stats.dirichlet.logpdf(x, [2.0, 3.0]))(np.array([0.5, 0.6]))
