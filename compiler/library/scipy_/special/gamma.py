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
from gradfuse.compiler.library.scipy_.special.gaps import psi_gap
from gradfuse.compiler.library.scipy_.special.rules import define
from gradfuse.compiler.ops.basic import fill_value
from gradfuse.compiler.ops.c_forms import helper
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.gamma import POLYGAMMA
from gradfuse.compiler.ops.ufunc_calls import has_ufuncs, through_ufunc
from gradfuse.compiler.tracing.define import Operand, asarray, cast, concrete, implements, inexact

psi = special.psi


def trigamma(x: Array) -> Array:
    return POLYGAMMA(x, order=1) if x.dtype.kind == "c" else zeta(2, x)


def _rgamma_slope(x: Array) -> Array:
    """By reflection, which is regular at the zeros."""
    turn = math.pi * x
    return special.gamma(1 - x) * (np.cos(turn) - psi(1 - x) * np.sin(turn) / math.pi)


def _near_pole(x: Array) -> Array:
    gap = abs(x - np.minimum(np.rint(x.real), 0))
    return (gap == 0) | ((gap < 0.1) & (x.real > -100))  # further out, the reflection overflows


def _in_divisor(out: Array, rest: Array, x: Array) -> Array:
    """The slope in x of out = rest / gamma(x)."""
    pole = _near_pole(x)
    return np.where(pole, rest * _rgamma_slope(np.where(pole, x, 0)), -out * psi(np.where(pole, 1, x)))


def _in_both(out: Array, rest: Array, below: Array, above: Array, gap: Array) -> Array:
    """The slope of out = rest / gamma(below), where `rest` has the factor gamma(above), as both move together.

    `gap` is psi(above) - psi(below).
    """
    vanishes = _near_pole(below) & ~_near_pole(above)
    reflected = out * psi(np.where(vanishes, above, 1)) + rest * _rgamma_slope(np.where(vanishes, below, 0))
    return np.where(vanishes, reflected, out * gap)


def _beta_in_one(out: Array, one: Array, other: Array) -> Array:
    rest = special.gamma(one) * special.gamma(np.where(_near_pole(one + other), other, 1))
    return _in_both(out, rest, one + other, one, -psi_gap(one, other))


def _binom_in_one(out: Array, n: Array, one: Array, other: Array) -> Array:
    """The slope in `one` of out = n! / (one! other!)."""
    return _in_divisor(out, special.poch(other + 1, one), one + 1)


def _binom_in_n(out: Array, n: Array, k: Array) -> Array:
    return _in_both(out, special.poch(k + 1, n - k), n - k + 1, n + 1, psi_gap(n - k + 1, k))


def _hurwitz_in_s(s: Array, q: Array) -> Array:
    """The slope of the Euler-Maclaurin formula, term by term."""
    s, q = cast(s, float), cast(q, float)
    points = q[..., None] + np.arange(12.0)
    far = q + 12
    log, rising, slope = np.log(far), s / far, 1 / far
    tail = -far / (s - 1) * (log + 1 / (s - 1)) - log / 2
    for k, bernoulli in enumerate(special.bernoulli(14)[2::2], 1):
        tail = tail + bernoulli / math.factorial(2 * k) * (slope - rising * log)
        factor = (s + 2 * k - 1) / far * ((s + 2 * k) / far)
        rising, slope = rising * factor, slope * factor + rising * ((2 * s + 4 * k - 1) / far / far)
    return far**-s * tail - (np.log(points) * points ** -s[..., None]).sum(-1)


def _riemann_slope(g: Array, out: Array, s: Array) -> Array:
    if s.dtype.kind == "c":
        raise unhandled("scipy.special.zeta", "a gradient through a complex argument")
    left = s < -0.5  # where the formula cancels, so take the functional equation
    t = np.where(left, 1 - s, s)
    slope, turn = _hurwitz_in_s(t, asarray(1.0)), math.pi / 2 * t
    value = RIEMANN_ZETA(t)
    inner = np.cos(turn) * (slope + value * (psi(t) - math.log(2 * math.pi))) - math.pi / 2 * np.sin(turn) * value
    return g * np.where(left, -2 * np.exp(special.gammaln(t) - t * math.log(2 * math.pi)) * inner, slope)


def _hurwitz_in_c(s: Array, q: Array) -> Array:
    s, q = np.broadcast_arrays(s, q)
    if fill_value(s.node) == 2 and q.dtype.kind == "f":
        return POLYGAMMA(q, order=1)
    found = q.dtype.kind == "f" and has_ufuncs("scipy.special", "zeta")
    return through_ufunc("scipy.special", "zeta", ",->", (s, q), (((), q.dtype),)) if found else None


define(special.gamma, lambda out, x: out * psi(x), overflows=True)
define(special.gammaln, lambda out, x: psi(x), c=helper("gammaln", 70))
define(special.loggamma, lambda out, x: psi(x))
define(special.rgamma, lambda out, x: _in_divisor(out, 1, x))
define(special.psi, lambda out, x: trigamma(x), c=helper("psi", 60))
Elementwise(special.gammasgn, None)
define(special.beta, _beta_in_one, lambda out, a, b: _beta_in_one(out, b, a))
define(special.betaln, lambda out, a, b: -psi_gap(a, b), lambda out, a, b: -psi_gap(b, a))
define(special.binom, _binom_in_n, lambda out, n, k: _binom_in_one(out, n, k, n - k) - _binom_in_one(out, n, n - k, k))
define(
    special.poch,
    lambda out, z, m: _in_both(out, special.gamma(z + m), z, z + m, psi_gap(z, m)),
    lambda out, z, m: out * psi(z + m),
)
HURWITZ_ZETA: Elementwise = define(
    special.zeta,
    lambda out, s, q: _hurwitz_in_s(s, q),
    lambda out, s, q: -s * HURWITZ_ZETA(s + 1, q),
    name="hurwitz_zeta",
    written_out=_hurwitz_in_c,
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
