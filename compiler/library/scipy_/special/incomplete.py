"""The incomplete gamma and beta functions, Student's distribution function, and their inverses.

A slope in a shape parameter is the integral of the density times its score. Over all of the line that is 0, so it is
taken over the tail that leads away from the mode, in a variable in which the density is log-concave. Such integrals,
with powers of the scores, are closed under differentiation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.gamma import trigamma
from gradfuse.compiler.library.scipy_.special.gaps import psi_gap
from gradfuse.compiler.library.scipy_.special.rules import define
from gradfuse.compiler.ops.elementwise import Elementwise, absorb, nonzero_or_one
from gradfuse.compiler.tracing.define import cast, implements


def tail_integral(integrand: Callable[[Array], Array], start: Array, step: Array, decay: Array) -> Array:
    """The integral up to `start` from the infinity that `step` points to, by a double exponential rule.

    `step` is the integrand's scale at `start`. Far away, it falls at least as fast as exp(-decay * distance).
    """
    slowest = np.min(decay, initial=1.0, where=decay > 1e-30)
    nodes = np.arange(-36, 10 * math.log(200 / slowest)) / 10
    total = np.zeros(np.shape(step))
    for t in np.array_split(nodes, min(1 + total.size // 500, len(nodes))):
        distance = np.exp(t - np.exp(-t))
        values = integrand(start + np.multiply.outer(distance, step))
        total += np.tensordot(distance * (1 + np.exp(-t)) / 10, values, 1)
    return np.where(np.isinf(start), 0.0, -step * total)[()]


def gamma_tail(a: Array, u: Array, upper: Array, power: int) -> Array:
    """The gamma density of u = log(x) times a power of its score, integrated up to u from one end."""
    from scipy import special

    constant, mean = special.gammaln(a), special.psi(a)

    def integrand(v: Array) -> Array:
        return np.exp(a * v - np.exp(v) - constant) * (v - mean) ** power

    with np.errstate(all="ignore"):
        x = np.exp(u)
        return tail_integral(integrand, u, np.where(upper, 1, -1) / (1 + abs(a - x) + np.sqrt(x)), a)


def beta_tail(a: Array, b: Array, u: Array, upper: Array, powers: tuple[int, int]) -> Array:
    """The beta density of u = logit(x) times powers of its two scores, integrated up to u from one end."""
    from scipy import special

    constant, both = special.betaln(a, b), special.psi(a + b)
    mean_a, mean_b = special.psi(a) - both, special.psi(b) - both

    def integrand(v: Array) -> Array:
        log_x, log_y = special.log_expit(v), special.log_expit(-v)
        return np.exp(a * log_x + b * log_y - constant) * (log_x - mean_a) ** powers[0] * (log_y - mean_b) ** powers[1]

    with np.errstate(all="ignore"):
        x, y = special.expit(u), special.expit(-u)
        step = np.where(upper, 1, -1) / (1 + abs(a * y - b * x) + np.sqrt((a + b) * x * y))
        return tail_integral(integrand, u, step, np.minimum(a, b))


def _gamma_tail_in_a(g: Array, out: Array, a: Array, u: Array, upper: Array, power: int) -> Array:
    slope = GAMMA_TAIL(a, u, upper, power=power + 1)
    return g * (slope - power * trigamma(a) * GAMMA_TAIL(a, u, upper, power=power - 1) if power else slope)


def _gamma_tail_in_u(g: Array, out: Array, a: Array, u: Array, upper: Array, power: int) -> Array:
    slope = np.exp(a * u - np.exp(u) - special.gammaln(a)) * (u - special.psi(a)) ** power
    return g * np.where(np.isinf(u), 0, slope)


def _beta_tail_in_shape(which: int) -> Callable[..., Array]:
    def rule(g: Array, out: Array, *inputs: Array, powers: tuple[int, int]) -> Array:
        def moved(position: int, by: int) -> Array:
            return BETA_TAIL(*inputs, powers=tuple(p + by * (i == position) for i, p in enumerate(powers)))

        slope, shared = moved(which, 1), trigamma(inputs[0] + inputs[1])
        for position, power in enumerate(powers):
            if power:
                score_slope = shared - trigamma(inputs[which]) if position == which else shared
                slope = slope + power * score_slope * moved(position, -1)
        return g * slope

    return rule


def _beta_tail_in_u(g: Array, out: Array, a: Array, b: Array, u: Array, upper: Array, powers: tuple[int, int]) -> Array:
    logs = special.log_expit(u), special.log_expit(-u)
    slope = np.exp(a * logs[0] + b * logs[1] - special.betaln(a, b))
    for shape, log, power in zip((a, b), logs, powers):
        slope = slope * (log - special.psi(shape) + special.psi(a + b)) ** power if power else slope
    return g * np.where(np.isinf(u), 0, slope)


GAMMA_TAIL: Elementwise = Elementwise(gamma_tail, _gamma_tail_in_a, _gamma_tail_in_u, None, discards=True)
BETA_TAIL: Elementwise = Elementwise(
    beta_tail, _beta_tail_in_shape(0), _beta_tail_in_shape(1), _beta_tail_in_u, None, discards=True
)


def _in_double(slope: Callable[..., Array]) -> Callable[..., Array]:
    """The logarithms of these densities are small differences of large terms."""
    return lambda *inputs: slope(*[cast(x, float) for x in inputs])


def _at_end(distance: Array, power: Array) -> Array:
    """A density's factor `distance ** power` at the end of its support, where a logarithm has no slope; else 1."""
    return np.where(distance == 0, distance, 1) ** power


def _gamma_density(a: Array, x: Array) -> Array:
    rest = np.exp(special.xlogy(a - 1, nonzero_or_one(x)) - x - special.gammaln(a))
    return np.where(np.isinf(x), 0, _at_end(x, a - 1) * rest)


def _gammainc_in_a(a: Array, x: Array) -> Array:
    return GAMMA_TAIL(a, np.log(x), x > a + 1, power=1)


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    logs = special.xlogy(a - 1, nonzero_or_one(x)) + special.xlog1py(b - 1, np.where(x == 1, 0, -x))
    return absorb(_at_end(x, a - 1) * _at_end(1 - x, b - 1), np.exp(logs - special.betaln(a, b)))


def _beta_score(a: Array, b: Array, u: Array, powers: tuple[int, int]) -> Array:
    return BETA_TAIL(a, b, u, u > np.log((a + 1) / (b + 1)), powers=powers)


def t_log_density(df: Array, t: Array) -> Array:
    normal = np.isinf(df)
    df = np.where(normal, 1, df)
    constant = np.log(special.poch(df / 2, 0.5)) - np.log(math.pi * df) / 2
    return np.where(normal, -0.5 * t * t - math.log(2 * math.pi) / 2, constant - (df + 1) / 2 * np.log1p(t * t / df))


def _stdtr_in_df(df: Array, t: Array) -> Array:
    score = _beta_score(df / 2, np.float64(0.5), np.log(df) - 2 * np.log(abs(np.where(t == 0, 1, t))), (1, 0))
    at_zero = t * psi_gap(df / 2, np.float64(0.5)) / 2  # 0, but with the right slope in t
    density = np.exp(t_log_density(df, t))
    slope = np.where(t == 0, density * at_zero, -np.sign(t) / 4 * score) - t * density / (2 * df)
    return np.where(np.isinf(df) | np.isinf(t), 0, slope)


def _distribution(function: Callable[..., Array], inverse: Any, sign: int, *slopes: Callable[..., Array]) -> None:
    """`sign` times these are the slopes of `function`. The last is the density, and the inverse's follow."""
    *in_shapes, density = map(_in_double, slopes)

    def implicit(slope: Callable[..., Array]) -> Callable[..., Array]:
        def rule(x: Array, *inputs: Array) -> Array:
            moving = slope(*inputs[:-1], x)
            return -moving / np.where((inputs[-1] == 0) | (inputs[-1] == 1), 1, density(*inputs[:-1], x))

        return rule

    # An infinite argument, such as the last edge of a histogram, drops out.
    define(
        function, *[lambda out, *v, f=f: f(*v) if sign > 0 else -f(*v) for f in (*in_shapes, density)], discards=True
    )
    define(inverse, *map(implicit, in_shapes), lambda x, *inputs: sign / density(*inputs[:-1], x))


_BETA_SLOPES = (
    lambda a, b, x: _beta_score(a, b, special.logit(x), (1, 0)),
    lambda a, b, x: _beta_score(a, b, special.logit(x), (0, 1)),
    _beta_density,
)
_distribution(special.gammainc, special.gammaincinv, 1, _gammainc_in_a, _gamma_density)
_distribution(special.gammaincc, special.gammainccinv, -1, _gammainc_in_a, _gamma_density)
_distribution(special.betainc, special.betaincinv, 1, *_BETA_SLOPES)
_distribution(special.betaincc, special.betainccinv, -1, *_BETA_SLOPES)
_distribution(special.stdtr, special.stdtrit, 1, _stdtr_in_df, lambda df, t: np.exp(t_log_density(df, t)))
implements(special.chdtr)(lambda v, x: special.gammainc(v / 2, x / 2))
implements(special.chdtrc)(lambda v, x: special.gammaincc(v / 2, x / 2))
implements(special.chdtri)(lambda v, p: 2 * special.gammainccinv(v / 2, p))
implements(special.fdtr)(lambda dfn, dfd, x: special.betainc(dfn / 2, dfd / 2, dfn * x / (dfd + dfn * x)))
implements(special.fdtrc)(lambda dfn, dfd, x: special.betainc(dfd / 2, dfn / 2, dfd / (dfd + dfn * x)))
