"""Incomplete elliptic integrals, and Jacobi's functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.rules import define
from gradfuse.compiler.tracing.define import implements, inexact, promote

_SMALL = 1e-5  # below this parameter the closed forms cancel, and two terms of a series are exact enough


def _delta(phi: Array, m: Array) -> Array:
    return np.sqrt(1 - m * np.sin(phi) ** 2)


def _in_m(phi: Array, m: Array, first: float, second: float, closed: Array) -> Array:
    squares = phi / 2 - np.sin(2 * phi) / 4
    fourths = 3 * phi / 8 - np.sin(2 * phi) / 4 + np.sin(4 * phi) / 32
    return np.where(
        abs(m) < _SMALL, first * squares + second * m * fourths, closed / np.where(abs(m) < _SMALL, 1, 2 * m)
    )


def _first_in_m(out: Array, phi: Array, m: Array) -> Array:
    closed = (special.ellipeinc(phi, m) - m * np.sin(2 * phi) / (2 * _delta(phi, m))) / (1 - m) - out
    return _in_m(phi, m, 1 / 2, 3 / 4, closed)


def amplitude(u: Any, m: Any) -> Any:
    import scipy.special

    return scipy.special.ellipj(u, m)[3]


define(special.ellipkinc, lambda out, phi, m: 1 / _delta(phi, m), _first_in_m)
define(
    special.ellipeinc,
    lambda out, phi, m: _delta(phi, m),
    lambda out, phi, m: _in_m(phi, m, -1 / 2, -1 / 4, out - special.ellipkinc(phi, m)),
)
define(special.ellipkm1, lambda out, p: (out - special.ellipe(1 - p) / p) / (2 * (1 - p)))
_AMPLITUDE = define(
    amplitude, lambda out, u, m: _delta(out, m), lambda out, u, m: -_delta(out, m) * _first_in_m(u, out, m)
)


@implements(special.ellipj)
def ellipj(u: Array, m: Array) -> tuple[Array, ...]:
    phi = _AMPLITUDE(*np.broadcast_arrays(*promote(inexact(u), m)))
    return np.sin(phi), np.cos(phi), _delta(phi, m), phi
