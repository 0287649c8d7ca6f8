"""The continuous distributions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special as sp

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.gaussian import owens_t_in_a
from gradfuse.compiler.library.scipy_.special.incomplete import t_log_density
from gradfuse.compiler.library.scipy_.special.logistic import log1p_over
from gradfuse.compiler.library.scipy_.stats.family import Family, Formula
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.tracing.define import asarray

_LOG_2, _LOG_PI, _LOG_2PI, _ROOT_2 = math.log(2), math.log(math.pi), math.log(2 * math.pi), math.sqrt(2)
_POSITIVE, _UNIT = (0, np.inf), (0, 1)


def _symmetric(log_density: Formula, cdf: Formula, ppf: Formula, logcdf: Formula | None = None) -> Family:
    return Family(
        log_density,
        cdf=cdf,
        sf=lambda x, *shapes: cdf(-x, *shapes),
        logcdf=logcdf,
        logsf=None if logcdf is None else lambda x, *shapes: logcdf(-x, *shapes),
        ppf=ppf,
        isf=lambda q, *shapes: -ppf(q, *shapes),
    )


def _by_hazard(
    log_density: Formula, hazard: Formula, inverse: Formula, support: Any = _POSITIVE, **rest: Any
) -> Family:
    """From the cumulative hazard, -log(sf), and its inverse."""
    return Family(
        log_density,
        cdf=lambda *args: -np.expm1(-hazard(*args)),
        logsf=lambda *args: -hazard(*args),
        ppf=lambda q, *shapes: inverse(-np.log1p(-q), *shapes),
        isf=lambda q, *shapes: inverse(-np.log(q), *shapes),
        support=support,
        **rest,
    )


def _by_reverse_hazard(log_density: Formula, hazard: Formula, inverse: Formula, **rest: Any) -> Family:
    """From -log(cdf) and its inverse."""
    return Family(
        log_density,
        logcdf=lambda *args: -hazard(*args),
        sf=lambda *args: -np.expm1(-hazard(*args)),
        ppf=lambda q, *shapes: inverse(-np.log(q), *shapes),
        isf=lambda q, *shapes: inverse(-np.log1p(-q), *shapes),
        **rest,
    )


def _normal(x: Array) -> Array:
    return -0.5 * x**2 - _LOG_2PI / 2


def _cauchy(x: Array) -> Array:
    return -2 * np.log(np.hypot(1, x)) - _LOG_PI


def _cauchy_ppf(q: Array) -> Array:
    nearer = np.where(q < 0.5, q, q - 1)
    return np.where(abs(nearer) < 0.25, -1 / np.tan(math.pi * nearer), np.tan(math.pi * (q - 0.5)))


def _gamma(x: Array, a: Array) -> Array:
    return sp.xlogy(a - 1, x) - x - sp.gammaln(a)


def _f(x: Array, n: Array, m: Array) -> Array:
    constant = n / 2 * np.log(n / m) - sp.betaln(n / 2, m / 2)
    return sp.xlogy(n / 2 - 1, x) - (n + m) / 2 * np.log1p(n / m * x) + constant


def _f_ppf(q: Array, n: Array, m: Array) -> Array:
    return m / n * sp.betaincinv(n / 2, m / 2, q) / sp.betainccinv(m / 2, n / 2, q)


def _genpareto(x: Array, c: Array) -> Array:
    end = np.where(c == -1, 0, np.copysign(np.inf, -1 - c))
    return np.where(c * x == -1, end, -(c + 1) * log1p_over(c, x))


def _genextreme(x: Array, c: Array) -> Array:
    log_hazard = -log1p_over(-c, x)
    end = (c * x == 1) | np.isinf(x)
    return np.where(end, np.where((c == 1) & (x == 1), 0, -np.inf), (1 - c) * log_hazard - np.exp(log_hazard))


def _log_ndtr(x: Array) -> Array:
    """An infinite bound passes no gradient."""
    return np.where(np.isinf(x), np.where(x > 0, 0, -np.inf), sp.log_ndtr(x))


def _log_mass(low: Array, high: Array) -> Array:
    """Of the standard normal, taken in the left tail, where nothing cancels."""
    flip = low > 0
    low, high = _log_ndtr(np.where(flip, -high, low)), _log_ndtr(np.where(flip, -low, high))
    return high + np.log(-np.expm1(low - high))


def _truncnorm_quantile(log_below: Array, log_above: Array, a: Array, b: Array) -> Array:
    mass = _log_mass(a, b)
    left, right = np.logaddexp(_log_ndtr(a), log_below + mass), np.logaddexp(_log_ndtr(-b), log_above + mass)
    return np.where(left < right, 1, -1) * sp.ndtri_exp(np.where(left < right, left, right))


def _invgauss_tail(x: Array, mu: Array, sign: int) -> Array:
    root = np.sqrt(x)
    main, mirrored = sp.log_ndtr(sign * (x / mu - 1) / root), 2 / mu + sp.log_ndtr(-(x / mu + 1) / root)
    return main + np.log1p(sign * np.exp(mirrored - main))


def skewnorm_cdf(x: Array, a: Array) -> Array:
    """SciPy's own, because the closed form cancels in the light tail."""
    from scipy import stats

    return stats.skewnorm.cdf(x, a)


SKEWNORM_CDF = Elementwise(
    skewnorm_cdf,
    lambda g, out, x, a: g * (2 * np.exp(_normal(x)) * sp.ndtr(a * x)),
    lambda g, out, x, a: g * (-2 * owens_t_in_a(x, a)),
)

FAMILIES = {
    "norm": _symmetric(_normal, sp.ndtr, sp.ndtri, sp.log_ndtr),
    "t": _symmetric(lambda x, df: t_log_density(df, x), lambda x, df: sp.stdtr(df, x), lambda q, df: sp.stdtrit(df, q)),
    "cauchy": _symmetric(_cauchy, lambda x: np.arctan2(1, -x) / math.pi, _cauchy_ppf),
    "laplace": _symmetric(
        lambda x: -abs(x) - _LOG_2,
        lambda x: np.where(x > 0, 1 - np.exp(-x) / 2, np.exp(x) / 2),
        lambda q: np.where(q > 0.5, -np.log(2 - 2 * q), np.log(2 * q)),
    ),
    "logistic": _symmetric(lambda x: sp.log_expit(x) + sp.log_expit(-x), sp.expit, sp.logit, sp.log_expit),
    "expon": _by_hazard(lambda x: -x, lambda x: x, lambda h: h),
    "rayleigh": _by_hazard(lambda x: np.log(x) - x * x / 2, lambda x: x * x / 2, lambda h: np.sqrt(2 * h), open=True),
    "weibull_min": _by_hazard(
        lambda x, c: np.log(c) + sp.xlogy(c - 1, x) - x**c, lambda x, c: x**c, lambda h, c: h ** (1 / c)
    ),
    "pareto": _by_hazard(
        lambda x, b: np.log(b) - (b + 1) * np.log(x),
        lambda x, b: b * np.log(x),
        lambda h, b: np.exp(h / b),
        support=(1, np.inf),
    ),
    "genpareto": _by_hazard(
        _genpareto,
        lambda x, c: log1p_over(c, x),
        lambda h, c: h * sp.exprel(c * h),
        support=lambda c: (0, np.where(c < 0, -1 / c, np.inf)),
        valid=np.isfinite,
    ),
    "gumbel_r": _by_reverse_hazard(lambda x: -x - np.exp(-x), lambda x: np.exp(-x), lambda h: -np.log(h)),
    "genextreme": _by_reverse_hazard(
        _genextreme,
        lambda x, c: np.exp(-log1p_over(-c, x)),
        lambda h, c: -sp.boxcox(h, c),
        support=lambda c: (np.where(c < 0, 1 / c, -np.inf), np.where(c > 0, 1 / c, np.inf)),
        valid=np.isfinite,
    ),
    "lognorm": Family(
        lambda x, s: _normal(np.log(x) / s) - np.log(x) - np.log(s),
        _POSITIVE,
        open=True,
        cdf=lambda x, s: sp.ndtr(np.log(x) / s),
        sf=lambda x, s: sp.ndtr(-np.log(x) / s),
        logcdf=lambda x, s: sp.log_ndtr(np.log(x) / s),
        logsf=lambda x, s: sp.log_ndtr(-np.log(x) / s),
        ppf=lambda q, s: np.exp(s * sp.ndtri(q)),
        isf=lambda q, s: np.exp(-s * sp.ndtri(q)),
    ),
    "gamma": Family(
        _gamma,
        _POSITIVE,
        cdf=lambda x, a: sp.gammainc(a, x),
        sf=lambda x, a: sp.gammaincc(a, x),
        ppf=lambda q, a: sp.gammaincinv(a, q),
        isf=lambda q, a: sp.gammainccinv(a, q),
    ),
    "chi2": Family(
        lambda x, df: _gamma(x / 2, df / 2) - _LOG_2,
        _POSITIVE,
        cdf=lambda x, df: sp.gammainc(df / 2, x / 2),
        sf=lambda x, df: sp.gammaincc(df / 2, x / 2),
        ppf=lambda q, df: 2 * sp.gammaincinv(df / 2, q),
        isf=lambda q, df: 2 * sp.gammainccinv(df / 2, q),
    ),
    "invgamma": Family(
        lambda x, a: -(a + 1) * np.log(x) - sp.gammaln(a) - 1 / x,
        _POSITIVE,
        open=True,
        cdf=lambda x, a: sp.gammaincc(a, 1 / x),
        sf=lambda x, a: sp.gammainc(a, 1 / x),
        ppf=lambda q, a: 1 / sp.gammainccinv(a, q),
        isf=lambda q, a: 1 / sp.gammaincinv(a, q),
    ),
    "beta": Family(
        lambda x, a, b: sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b),
        _UNIT,
        cdf=lambda x, a, b: sp.betainc(a, b, x),
        sf=lambda x, a, b: sp.betaincc(a, b, x),
        ppf=lambda q, a, b: sp.betaincinv(a, b, q),
        isf=lambda q, a, b: sp.betainccinv(a, b, q),
    ),
    "f": Family(
        _f,
        _POSITIVE,
        cdf=lambda x, n, m: sp.betainc(n / 2, m / 2, n * x / (m + n * x)),
        sf=lambda x, n, m: sp.betainc(m / 2, n / 2, m / (m + n * x)),
        ppf=_f_ppf,
        isf=lambda q, n, m: 1 / _f_ppf(q, m, n),
    ),
    "halfcauchy": Family(
        lambda x: _cauchy(x) + _LOG_2,
        _POSITIVE,
        cdf=lambda x: 2 / math.pi * np.arctan(x),
        sf=lambda x: 2 / math.pi * np.arctan2(1, x),
        ppf=lambda q: np.tan(math.pi / 2 * q),
        isf=lambda q: 1 / np.tan(math.pi / 2 * q),
    ),
    "halfnorm": Family(
        lambda x: _normal(x) + _LOG_2,
        _POSITIVE,
        cdf=lambda x: sp.erf(x / _ROOT_2),
        sf=lambda x: 2 * sp.ndtr(-x),
        ppf=lambda q: _ROOT_2 * sp.erfinv(q),
        isf=lambda q: -sp.ndtri(q / 2),
    ),
    "uniform": Family(
        lambda x: 0 * x, _UNIT, cdf=lambda x: x, sf=lambda x: 1 - x, ppf=lambda q: q, isf=lambda q: 1 - q
    ),
    "truncnorm": Family(
        lambda x, a, b: _normal(x) - _log_mass(a, b),
        lambda a, b: (a, b),
        valid=np.less,
        cdf=lambda x, a, b: np.exp(_log_mass(a, x) - _log_mass(a, b)),
        sf=lambda x, a, b: np.exp(_log_mass(x, b) - _log_mass(a, b)),
        logcdf=lambda x, a, b: -np.logaddexp(0, _log_mass(x, b) - _log_mass(a, x)),
        logsf=lambda x, a, b: -np.logaddexp(0, _log_mass(a, x) - _log_mass(x, b)),
        ppf=lambda q, a, b: _truncnorm_quantile(np.log(q), np.log1p(-q), a, b),
        isf=lambda q, a, b: _truncnorm_quantile(np.log1p(-q), np.log(q), a, b),
    ),
    "skewnorm": Family(
        lambda x, a: _LOG_2 + _normal(x) + sp.log_ndtr(np.where(np.isinf(x) & (a == 0), 0, a * x)),
        valid=np.isfinite,
        cdf=lambda x, a: SKEWNORM_CDF(asarray(x), asarray(a)),
        sf=lambda x, a: SKEWNORM_CDF(asarray(-x), asarray(-a)),
    ),
    "invgauss": Family(
        lambda x, mu: -_LOG_2PI / 2 - 1.5 * np.log(x) - (x / mu - 1) ** 2 / (2 * x),
        _POSITIVE,
        open=True,
        logcdf=lambda x, mu: _invgauss_tail(x, mu, 1),
        logsf=lambda x, mu: _invgauss_tail(x, mu, -1),
    ),
    "vonmises": Family(
        # The slope of i0e at 0 is that of its two sides together, so keep to the right one.
        lambda x, kappa: (
            kappa * sp.cosm1(x) - _LOG_2PI - np.log(np.where(kappa == 0, sp.i0(kappa) * np.exp(-kappa), sp.i0e(kappa)))
        ),
        valid=lambda kappa: kappa >= 0,
    ),
}
