"""The gamma function, and what is made of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.scipy_.special.rules import define
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.gamma import POLYGAMMA
from gradfuse.compiler.tracing.define import Operand, asarray, cast, concrete, implements, inexact

psi = special.psi


def trigamma(x: Array) -> Array:
    return POLYGAMMA(x, order=1) if x.dtype.kind == "c" else zeta(2, x)


def _rgamma_slope(x: Array) -> Array:
    """By reflection, which is regular at the zeros."""
    turn = math.pi * x
    return special.gamma(1 - x) * (np.cos(turn) - psi(1 - x) * np.sin(turn) / math.pi)


def _in_divisor(out: Array, rest: Array, x: Array) -> Array:
    """The slope in x of out = rest / gamma(x)."""
    pole = (x.real <= 0) & (x == np.floor(x.real))
    return np.where(pole, rest * _rgamma_slope(np.where(pole, x, 0)), -out * psi(np.where(pole, 1, x)))


def _binom_in_one(out: Array, n: Array, one: Array, other: Array) -> Array:
    """The slope in `one` of out = n! / (one! other!)."""
    return _in_divisor(out, special.poch(other + 1, one), one + 1)


def _binom_in_n(out: Array, n: Array, k: Array) -> Array:
    return out * psi(n + 1) + _binom_in_one(out, n, n - k, k)


def _hurwitz_in_s(s: Array, q: Array) -> Array:
    """The slope of the Euler-Maclaurin formula, term by term."""
    s, q = cast(s, float), cast(q, float)
    points = q[..., None] + np.arange(12.0)
    far = q + 12
    log, rising, harmonic = np.log(far), s / far, 1 / s
    tail = -far / (s - 1) * (log + 1 / (s - 1)) - log / 2
    for k, bernoulli in enumerate(special.bernoulli(14)[2::2], 1):
        tail = tail + bernoulli / math.factorial(2 * k) * rising * (harmonic - log)
        rising = rising * ((s + 2 * k - 1) / far) * ((s + 2 * k) / far)
        harmonic = harmonic + 1 / (s + 2 * k - 1) + 1 / (s + 2 * k)
    return far**-s * tail - (np.log(points) * points ** -s[..., None]).sum(-1)


def _riemann_slope(g: Array, out: Array, s: Array) -> Array:
    if s.dtype.kind == "c":
        raise unhandled("scipy.special.zeta", "a gradient through a complex argument")
    left = s < -0.5  # where the formula cancels, so take the functional equation
    t = np.where(left, 1 - s, np.where(s == 0, 1e-30, s))
    slope, turn = _hurwitz_in_s(t, asarray(1.0)), math.pi / 2 * t
    value = RIEMANN_ZETA(t)
    inner = np.cos(turn) * (slope + value * (psi(t) - math.log(2 * math.pi))) - math.pi / 2 * np.sin(turn) * value
    return g * np.where(left, -2 * np.exp(special.gammaln(t) - t * math.log(2 * math.pi)) * inner, slope)


define(special.gamma, lambda out, x: out * psi(x), overflows=True)
define(special.gammaln, lambda out, x: psi(x))
define(special.loggamma, lambda out, x: psi(x))
define(special.rgamma, lambda out, x: _in_divisor(out, 1, x))
define(special.psi, lambda out, x: trigamma(x))
Elementwise(special.gammasgn, None)
define(special.beta, lambda out, a, b: out * (psi(a) - psi(a + b)), lambda out, a, b: out * (psi(b) - psi(a + b)))
define(special.betaln, lambda out, a, b: psi(a) - psi(a + b), lambda out, a, b: psi(b) - psi(a + b))
define(special.binom, _binom_in_n, lambda out, n, k: _binom_in_one(out, n, k, n - k) - _binom_in_one(out, n, n - k, k))
define(
    special.poch,
    lambda out, z, m: out * psi(z + m) + _in_divisor(out, special.gamma(z + m), z),
    lambda out, z, m: out * psi(z + m),
)
HURWITZ_ZETA: Elementwise = define(
    special.zeta,
    lambda out, s, q: _hurwitz_in_s(s, q),
    lambda out, s, q: -s * HURWITZ_ZETA(s + 1, q),
    name="hurwitz_zeta",
)
RIEMANN_ZETA: Elementwise = Elementwise(special.zeta, _riemann_slope, name="riemann_zeta")


@implements(special.zeta)
def zeta(x: Operand, q: Operand | None = None) -> Array:
    if q is None:
        return RIEMANN_ZETA(inexact(x))
    dtype = special.zeta(*[v.dtype.type(2).item() if v.weak else np.full(1, 2, v.dtype) for v in (x, q)]).dtype
    return HURWITZ_ZETA(asarray(x, dtype), asarray(q, dtype))


@implements(special.polygamma)
def polygamma(n: Any, x: Array) -> Array:
    n = np.asarray(concrete(n, "the order of polygamma"))
    order = np.where(n == 0, 1, n)
    higher = (-1.0) ** (order + 1) * special.gamma(order + 1.0) * zeta(order + 1, x)
    return higher if n.all() else np.where(n == 0, psi(x), higher)


@implements(special.multigammaln)
def multigammaln(a: Array, d: Any) -> Array:
    d = concrete(d, "the dimension of multigammaln")
    if np.ndim(d) or d != math.floor(d):
        raise unhandled("scipy.special.multigammaln", "a dimension that is not an integer")
    require(~(a <= (d - 1) / 2), "multigammaln needs a > (d - 1) / 2")
    a = inexact(a)
    terms = special.gammaln(a[..., None] - (np.arange(d) / 2).astype(a.dtype))
    return np.float64(d * (d - 1) / 4 * math.log(math.pi)) + terms.sum(-1)


@implements(special.comb)
def comb(N: Array, k: Array, *, exact: bool = False, repetition: bool = False) -> Any:
    if exact:
        return special.comb(
            *[concrete(v, "an argument of an exact comb") for v in (N, k)], exact=True, repetition=repetition
        )
    if repetition:
        return np.where((k == 0) & (N >= 0), 1, special.binom(N + k - 1, k))
    return np.where((k <= N) & (N >= 0) & (k >= 0), special.binom(N, k), 0)


@implements(special.factorial)
def factorial(n: Array, exact: bool = False, extend: str = "zero") -> Array:
    if exact or extend != "zero":
        return as_it_stands(special.factorial, n, exact=exact, **({} if extend == "zero" else {"extend": extend}))
    if n.dtype.kind == "c":
        raise unhandled("scipy.special.factorial", "a complex argument")
    return np.where(n < 0, 0, special.gamma(cast(n, float) + 1))
