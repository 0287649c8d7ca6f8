"""Differences of log-gammas and of their derivatives, which cancel if they are taken as written."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.gamma import POLYGAMMA
from gradfuse.compiler.tracing.define import inexact, promote


def polygamma_gap(x: Array, step: Array, order: int) -> Array:
    """polygamma(order, x + step) - polygamma(order, x), also for a small step, and from one pole to another."""
    from scipy import special

    def polygamma(n: int, z: Array) -> Array:
        return (-1) ** (n + 1) * math.factorial(n) * special.zeta(n + 1, z) if n else special.psi(z)

    dtype = np.result_type(x, step)
    x, step = np.asarray(x, float), np.asarray(step, float)
    with np.errstate(all="ignore"):
        sign = np.ones(())
        if (x < 0.5).any():  # by reflection, in which the cotangents of a whole step are equal
            mirrored = (x < 0.5) & (x + step < 0.5) & (step == np.rint(step))
            x, step = np.where(mirrored, 1 - x, x), np.where(mirrored, -step, step)
            sign = np.where(mirrored, (-1) ** order, 1)
        gap = np.asarray(polygamma(order, x + step) - polygamma(order, x))
        small = (abs(step) < 0.01 * np.where(x > 0, x, abs(x - np.rint(x)))) & (step != 0)
        if small.any():  # Taylor's series about the middle
            middle, half = (np.broadcast_to(part, gap.shape)[small] for part in (x + step / 2, step / 2))
            first, *rest = (2 * half**k / math.factorial(k) * polygamma(order + k, middle) for k in (1, 3, 5))
            gap[small] = first + np.nan_to_num(rest, posinf=0, neginf=0).sum(0)
    return (sign * gap).astype(dtype)[()]


def log_rising(x: Array, step: Array) -> Array:
    """gammaln(x + step) - gammaln(x)."""
    from scipy import special

    with np.errstate(all="ignore"):
        result = special.gammaln(x + step) - special.gammaln(x)
        if np.any(huge := (step > 0) & (x > 1e6 * step)):
            result = np.where(huge, special.gammaln(step) - special.betaln(x, step), result)
    return np.asarray(result, np.result_type(x, step))[()]


_SHIFT = 10  # from which the asymptotic series are exact to rounding
_PSI_TAIL = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12


def _term_by_term(x: Array, step: Array) -> Array:
    """`psi_gap` between positive points: the gap of each term of the recurrence and the series has the step's sign."""
    dtype, x, step = np.result_type(x, step), x.astype(float), step.astype(float)
    total = sum(1 / (x + k) / (x + step + k) for k in range(_SHIFT))
    a, b = 1 / (x + _SHIFT), 1 / (x + step + _SHIFT)
    # `between` is the difference of the kth powers of a² and b², over that of the first.
    series, between, power = 0.0, 1.0, 1.0
    for coefficient in _PSI_TAIL:
        series, power = series + coefficient * between, power * b * b
        between = between * a * a + power
    return (np.log1p(step * a) + step * (total + a * b * (0.5 + (a + b) * series))).astype(dtype)


def _usual_gap(x: Array, step: Array, order: int) -> Usually | None:
    if order or "c" in (x.dtype.kind, step.dtype.kind):
        return None
    ordinary = (x > 1e-100) & (step > -0.5 * x) & (x + abs(step) < 1e100)
    return Usually(lambda x, step: _term_by_term(x, step), unless=~ordinary)


def _usual_rising(x: Array, step: Array) -> Usually:
    return Usually(lambda x, step: special.gammaln(x + step) - special.gammaln(x), unless=(step > 0) & (x > 1e6 * step))


def gammaln_gap(x: Array, step: Array) -> Array:
    return LOG_RISING(*map(inexact, promote(x, step)))


def psi_gap(x: Array, step: Array) -> Array:
    """psi(x + step) - psi(x)."""
    return POLYGAMMA_GAP(x, step, order=0)


POLYGAMMA_GAP: Elementwise = Elementwise(
    polygamma_gap,
    lambda g, out, x, step, order: g * POLYGAMMA_GAP(x, step, order=order + 1),
    lambda g, out, x, step, order: g * POLYGAMMA(x + step, order=order + 1),
    formula=lambda sp, x, step, order: sp.polygamma(order, x + step) - sp.polygamma(order, x),
    written_out=_usual_gap,
)
LOG_RISING = Elementwise(
    log_rising,
    lambda g, out, x, step: g * psi_gap(x, step),
    lambda g, out, x, step: g * special.psi(x + step),
    formula=lambda sp, x, step: sp.loggamma(x + step) - sp.loggamma(x),
    written_out=_usual_rising,
)
