"""The error function and its relatives."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.special.rules import define, define_several, polynomial
from gradfuse.compiler.ops.c_forms import helper
from gradfuse.compiler.ops.gamma import erf_slope

_ROOT_2, _ROOT_PI, _ROOT_2PI = math.sqrt(2), math.sqrt(math.pi), math.sqrt(2 * math.pi)
_FAR = 30  # from here, seven terms of the asymptotic series are exact to rounding


def _density(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / _ROOT_2PI


def _asymptotic(x: Array, far: Array, sign: int) -> Array:
    """The sum of (2k - 1)!! (sign / 2x²)^k over k > 0, where `far` holds."""
    w = sign / 2 * (1 / np.where(far, x, _FAR)) ** 2
    return w * polynomial(w, [1, 3, 15, 105, 945, 10395, 135135])


def _erfcx_slope(out: Array, x: Array) -> Array:
    far = (abs(x) > _FAR) & (x.real >= 0)  # where the closed form cancels
    return 2 / _ROOT_PI * np.where(far, _asymptotic(x, far, -1), _ROOT_PI * x * out - 1)


def _dawsn_slope(out: Array, x: Array) -> Array:
    far = abs(x.real) - abs(x.imag) > _FAR
    return np.where(far, -_asymptotic(x, far, 1), 1 - 2 * x * out)


def _log_ndtr_slope(out: Array, x: Array) -> Array:
    left = x.real < 0  # where the density and the integral underflow together
    tail = 2 / _ROOT_2PI / special.erfcx(np.where(left, x, 0) / -_ROOT_2)
    return np.where(left, tail, _density(x) * np.exp(-np.where(left, 0, out)))


def _voigt_slopes(x: Array, sigma: Array, gamma: Array) -> tuple[Array, Array]:
    """The profile is the real part of a function of u = gamma - ix and sigma. These are that function's slopes."""
    u = gamma - 1j * x
    narrow = sigma < 1e-3 * abs(u)  # nearly Cauchy's profile, so expand in sigma
    s, v = np.where(narrow, 1, sigma), 1 / np.where(narrow, u, 1)
    z, r = u / (_ROOT_2 * s), (sigma * v) ** 2
    value = special.erfcx(z)
    slope = _erfcx_slope(value, z)
    return (
        np.where(narrow, v * v * polynomial(r, [-1, 3, -15]) / math.pi, slope / (2 * _ROOT_PI * s * s)),
        np.where(
            narrow, sigma * v**3 * polynomial(r, [-2, 12, -90]) / math.pi, -(value + z * slope) / (_ROOT_2PI * s * s)
        ),
    )


def owens_t_in_a(h: Array, a: Array) -> Array:
    return np.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a))


define(special.erf, lambda out, x: erf_slope(x), c=helper("erf", 30), saturates=True)
define(special.erfc, lambda out, x: -erf_slope(x), c=helper("erfc", 30), saturates=True)
define(special.erfi, lambda out, x: 2 / _ROOT_PI * np.exp(x * x))
define(special.erfcx, _erfcx_slope, c=helper("erfcx", 50))
define(special.erfinv, lambda out, y: _ROOT_PI / 2 * np.exp(out * out))
define(special.erfcinv, lambda out, y: -_ROOT_PI / 2 * np.exp(out * out))
define(special.dawsn, _dawsn_slope)
define(special.wofz, lambda out, z: -1j * _erfcx_slope(out, -1j * z))
# An infinite argument, such as the last edge of a histogram, drops out.
define(special.ndtr, lambda out, x: _density(x), discards=True, c=helper("ndtr", 50))
define(special.log_ndtr, _log_ndtr_slope, discards=True, c=helper("log_ndtr", 90))
define(special.ndtri, lambda out, p: _ROOT_2PI * np.exp(0.5 * out * out))
define(special.ndtri_exp, lambda out, y: 1 / _log_ndtr_slope(y, out), overflows=True, saturates=True)
define(
    special.owens_t,
    lambda out, h, a: -0.5 * _density(h) * special.erf(a * h / _ROOT_2),
    lambda out, h, a: owens_t_in_a(h, a),
)
define(
    special.voigt_profile,
    lambda out, *inputs: _voigt_slopes(*inputs)[0].imag,
    lambda out, *inputs: _voigt_slopes(*inputs)[1].real,
    lambda out, *inputs: _voigt_slopes(*inputs)[0].real,
)
define_several(special.fresnel, lambda out, x: (np.sin(math.pi / 2 * x * x), np.cos(math.pi / 2 * x * x)))
