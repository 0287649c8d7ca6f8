"""scipy.stats."""

import numpy as np
from scipy import stats

from op_table import Case, between, definite, positive, real

TAILS = "cdf sf logcdf logsf"
COUNTS = np.array([1, 2, 3])
CAPTURED = stats.gamma(np.array([2.0, 3.0]), scale=0.5)
CAPTURED_NORMAL = stats.multivariate_normal([0.5, 1], [[2, 0.5], [0.5, 1]])


def calls(names, methods):
    bound = [getattr(getattr(stats, name), method) for name in names.split() for method in methods.split()]
    return lambda *args: [method(*args) for method in bound]


def continuous(names, *shapes, tails=TAILS, quantiles="ppf isf", x=(1.2, 1.9)):
    """At points that are inside every support. Each method takes loc and scale in the same way."""
    direct, inverse = calls(names, f"logpdf {tails}"), calls(names, quantiles)
    return Case(names, lambda x, *s: direct(x, *s) + inverse(x / 2.1, *s), between(*x, 2), *shapes)


def discrete(name, *shapes, tails=TAILS):
    return Case(name, lambda *s: calls(name, f"logpmf pmf {tails}")(COUNTS, *s), *shapes)


def simplex(x):
    x = x.astype(float)
    return x / x.sum(0)


CASES = [
    Case("loc and scale", calls("norm", f"logpdf pdf ppf isf {TAILS}"), between(0.1, 0.9, 3), real(2, 1), positive()),
    Case(
        "frozen",
        lambda x, mu, sd: [
            stats.norm(mu, sd).logpdf(x),
            stats.t(df=sd, loc=mu).cdf([0.0, 1.0]),
            stats.poisson.freeze(sd).logpmf(k=COUNTS),
            stats.expon.pdf(x=x, scale=sd),
            CAPTURED.logpdf(x),
            CAPTURED.sf(x),
        ],
        positive(2),
        real(),
        positive(),
    ),
    continuous("cauchy laplace logistic gumbel_r", x=(0.1, 1.9)),
    continuous("expon rayleigh halfcauchy halfnorm"),
    continuous("uniform", x=(0.1, 0.9)),
    continuous("lognorm weibull_min pareto", positive()),
    continuous("gamma chi2 invgamma t", positive(), tails="cdf sf"),
    continuous("genpareto genextreme", between(-0.4, 0.4, 2), tails="cdf sf"),
    continuous("beta f", positive(), positive(), tails="cdf sf", x=(0.1, 0.9)),
    continuous("truncnorm", between(-1, 1, 2), between(2, 3)),
    continuous("skewnorm invgauss", positive(), quantiles=""),
    continuous("vonmises", positive(), tails="", quantiles=""),
    discrete("poisson", positive()),
    discrete("binom", np.array(5), between(0.2, 0.8)),
    discrete("nbinom", positive(), between(0.2, 0.8)),
    discrete("geom", between(0.2, 0.8)),
    discrete("betabinom", np.array(5), positive(), positive(), tails=""),
    Case("bernoulli", lambda p: calls("bernoulli", "logpmf pmf cdf sf")([0, 1], p), between(0.2, 0.8)),
    Case(
        "multivariate_normal",
        lambda x, mean, cov: [
            stats.multivariate_normal.logpdf(x, mean, cov),
            stats.multivariate_normal(mean, cov=cov[0, 0]).pdf(x[0]),
            stats.multivariate_normal.logpdf(x[:, 0], cov=cov[0, 0]),
            stats.multivariate_normal.logpdf(x[None], mean, np.diagonal(cov)),
            stats.multivariate_t.logpdf(x, mean, cov, df=cov[1, 1].astype(float)),
            stats.multivariate_t(shape=cov, df=4).pdf(x),
            CAPTURED_NORMAL.logpdf(x),
        ],
        real(3, 2),
        real(2),
        definite(2, 2),
    ),
    Case(
        "simplex",
        lambda x, alpha: [
            stats.dirichlet.logpdf(simplex(x), alpha),
            stats.dirichlet(alpha).pdf(simplex(x)[:2, 0]),
            stats.multinomial.logpmf(COUNTS, 6, simplex(x).T),
            stats.multinomial(6, simplex(alpha)).pmf([COUNTS, COUNTS + 1]),
        ],
        positive(3, 2),
        positive(3),
    ),
    Case(
        "moments",
        lambda x: [
            stats.zscore(x, ddof=1),
            stats.skew(x),
            stats.skew(x, None, bias=False, keepdims=True),
            stats.kurtosis(x, 1, fisher=False),
            stats.kurtosis(x, bias=False),
            stats.moment(x, [0, 1, 3]),
            stats.moment(x, 2, axis=1, center=0.5),
            stats.sem(x),
        ],
        real(5, 4),
    ),
    Case(
        "means",
        lambda x, y: [
            stats.entropy(x),
            stats.entropy(x, y, base=2, axis=1),
            stats.gmean(x),
            stats.gmean(x, axis=1, weights=y),
            stats.hmean(x, None),
            stats.hmean(x[0], weights=y),
            *stats.pearsonr(x[0], y),
            stats.pearsonr(x, x * y, axis=1, alternative="less").pvalue,
        ],
        positive(3, 5),
        positive(5),
    ),
]
