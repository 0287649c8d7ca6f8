"""The discrete distributions. Their formulas are given whole numbers."""

from __future__ import annotations

import numpy as np
from scipy import special as sp

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.gaps import gammaln_gap
from gradfuse.compiler.library.scipy_.stats.family import Family


def _is_count(n: Array) -> Array:
    return (n >= 0) & (n == np.floor(n))


def _is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def _log_choose(n: Array, k: Array) -> Array:
    return sp.gammaln(n + 1) - (sp.gammaln(k + 1) + sp.gammaln(n - k + 1))


def _choose(n: Array, k: Array) -> Array:
    """Kept finite, for a factor of 0."""
    return np.minimum(sp.binom(n, k), 1e300)


def _trials(successes: Array, failures: Array, p: Array) -> Array:
    return sp.xlogy(successes, p) + sp.xlog1py(failures, -p)


FAMILIES = {
    "poisson": Family(
        lambda k, mu: sp.xlogy(k, mu) - sp.gammaln(k + 1) - mu,
        (0, np.inf),
        valid=lambda mu: mu >= 0,
        cdf=lambda k, mu: sp.gammaincc(k + 1, mu),
        sf=lambda k, mu: sp.gammainc(k + 1, mu),
        vanishing=lambda k, mu: mu**k * np.exp(-mu) * sp.rgamma(k + 1),
    ),
    "bernoulli": Family(
        lambda k, p: _trials(k, 1 - k, p),
        (0, 1),
        valid=_is_probability,
        cdf=lambda k, p: 1 - p + k,
        sf=lambda k, p: p + k,
        vanishing=lambda k, p: np.where(k == 1, p, 1 - p),
    ),
    "binom": Family(
        lambda k, n, p: _log_choose(n, k) + _trials(k, n - k, p),
        lambda n, p: (0, n),
        valid=lambda n, p: _is_count(n) & _is_probability(p),
        cdf=lambda k, n, p: sp.betaincc(k + 1, n - k, p),
        sf=lambda k, n, p: sp.betainc(k + 1, n - k, p),
        vanishing=lambda k, n, p: p**k * (1 - p) ** (n - k) * _choose(n, k),
    ),
    "nbinom": Family(
        lambda k, n, p: gammaln_gap(n, k) - sp.gammaln(k + 1) + n * np.log(p) + sp.xlog1py(k, -p),
        (0, np.inf),
        valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
        cdf=lambda k, n, p: sp.betainc(n, k + 1, p),
        sf=lambda k, n, p: sp.betaincc(n, k + 1, p),
        vanishing=lambda k, n, p: p**n * (1 - p) ** k * _choose(n + k - 1, k),
    ),
    "geom": Family(
        lambda k, p: sp.xlog1py(k - 1, -p) + np.log(p),
        (1, np.inf),
        valid=lambda p: (p > 0) & (p <= 1),
        cdf=lambda k, p: -np.expm1(k * np.log1p(-p)),
        logsf=lambda k, p: k * np.log1p(-p),
        vanishing=lambda k, p: (1 - p) ** (k - 1) * p,
    ),
    "betabinom": Family(
        lambda k, n, a, b: _log_choose(n, k) + gammaln_gap(a, k) + gammaln_gap(b, n - k) - gammaln_gap(a + b, n),
        lambda n, a, b: (0, n),
        valid=lambda n, a, b: _is_count(n) & (a > 0) & (b > 0),
    ),
}
