"""Hypergeometric functions, orthogonal polynomials, exponential and elliptic integrals, and Lambert's W."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.rules import define, define_several
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import concrete, implements


def _lowered(function: Callable[..., Array], n: Array, *rest: Any) -> Array:
    """A polynomial of degree n - 1, which is 0 if n is."""
    return np.where(n == 0, 0, function(np.where(n == 0, 0, n - 1), *rest))


def _elliptic_slope(m: Array, factor: float, a: float, numerator: Array) -> Array:
    near = abs(m) < 0.25  # where numerator / 2m cancels
    series = factor * special.hyp2f1(a, 1.5, 2, np.where(near, m, 0))
    return np.where(near, series, numerator / (2 * np.where(near, 1, m)))


def _expn_slope(out: Array, n: Array, x: Array) -> Array:
    return np.where(n == 0, -out * (1 + 1 / x), -special.expn(abs(n - 1), x))


define(special.hyp0f1, "v", lambda out, v, z: special.hyp0f1(v + 1, z) / v)
define(special.hyp1f1, "a", "b", lambda out, a, b, x: np.where(a == 0, 0, a / b * special.hyp1f1(a + 1, b + 1, x)))
define(
    special.hyp2f1,
    *"abc",
    lambda out, a, b, c, z: np.where(a * b == 0, 0, a * b / c * special.hyp2f1(a + 1, b + 1, c + 1, z)),
)

define(
    special.eval_gegenbauer,
    "n",
    "alpha",
    lambda out, n, alpha, x: 2 * alpha * _lowered(special.eval_gegenbauer, n, alpha + 1, x),
)
define(
    special.eval_legendre, "n", lambda out, n, x: _lowered(special.eval_gegenbauer, np.where(n < 0, -n - 1, n), 1.5, x)
)
define(special.eval_chebyt, "n", lambda out, n, x: abs(n) * _lowered(special.eval_gegenbauer, abs(n), 1.0, x))
define(special.eval_hermite, "n", lambda out, n, x: 2 * n * _lowered(special.eval_hermite, n, x))
define(special.eval_hermitenorm, "n", lambda out, n, x: n * _lowered(special.eval_hermitenorm, n, x))
define(special.eval_laguerre, "n", lambda out, n, x: -_lowered(special.eval_genlaguerre, n, 1.0, x))
define(
    special.eval_genlaguerre,
    "n",
    "alpha",
    lambda out, n, alpha, x: -_lowered(special.eval_genlaguerre, n, alpha + 1, x),
)

define(special.expi, lambda out, x: np.exp(x) / x)
define(special.exp1, lambda out, x: -np.exp(-x) / x)
define(special.expn, "n", _expn_slope)
define_several(special.sici, lambda out, x: (table.call(special.spherical_jn, 0, x), np.cos(x) / x))

define(special.ellipk, lambda out, m: _elliptic_slope(m, math.pi / 8, 1.5, special.ellipe(m) / (1 - m) - out))
define(special.ellipe, lambda out, m: _elliptic_slope(m, -math.pi / 8, 0.5, out - special.ellipk(m)))

LAMBERTW = define(special.lambertw, lambda out, z, k, tol: np.exp(-out) / (1 + out), "k")


@implements(special.lambertw)
def lambertw(z: Array, k: Any = 0, tol: Any = 1e-8) -> Array:
    return LAMBERTW(z, np.asarray(concrete(k, "the branch of lambertw"), "long"), tol=float(tol))
