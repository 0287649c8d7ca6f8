"""The elementwise layers of `gf.nn`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradfuse._operands import floats, laid_out_like, one_of
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.gradfuse_.custom import custom_vjp
from gradfuse.compiler.ops.activations import FIRST_MAXIMUM

_FAR = 40.0  # beyond it gelu is x or 0, even in float64
_DENSITY = 1 / math.sqrt(2 * math.pi)  # of the normal distribution, at 0
_STEEPNESS, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

# NumPy has no erfc. By item size: k, and a Chebyshev fit of (z + k) exp(z^2 / 2) P(Z > z) in (z - k) / (z + k), highest
# power first, on the z for which that probability does not underflow. Each is good to its dtype's rounding.
_TAIL_FITS = {
    4: (4.0, (
        -0.00012555839, 0.00018899652, 0.0015668817, -0.0035209728, -0.0075254026, 0.060406186, -0.1865233, 0.3871367,
        -0.60789657, 0.75528514,
    )),
    8: (5.0, (
        2.2061860857956886e-09, 7.573702456952603e-09, -1.0623937439932971e-08, -6.65400740125251e-08,
        4.385236079192329e-08, 4.343124300104718e-07, -3.376318795644607e-07, -2.770264894685992e-06,
        3.981274923141603e-06, 1.6681694446690882e-05, -4.976288868029808e-05, -5.937586780212169e-05,
        0.0005448990707733159, -0.0007978693739469138, -0.0029933767701593532, 0.020795066797416595,
        -0.06911863870640436, 0.16502036617051113, -0.31353315667129955, 0.49530561596997386, -0.6653825028900567,
        0.769193049750063,
    )),
}  # fmt: skip


def _with_slope(function: Callable[[Array], Array], slope: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """An elementwise function with a derivative in closed form. What the two share is computed once."""
    ruled = custom_vjp(function)
    ruled.defvjp(lambda x: (function(x), x), lambda x, g: (g * slope(x),))
    return ruled


def _logistic_slope(x: Array) -> Array:
    y = _logistic(x)
    return y * (1 - y)


_logistic = _with_slope(lambda x: 1 / (1 + np.exp(-x)), _logistic_slope)


def _normal_tail(x: Array) -> tuple[Array, Array, Array]:
    """z = |x|, exp(-z^2 / 2), and the ratio of P(Z > z) to that."""
    k, coefficients = _TAIL_FITS[min(x.dtype.itemsize, 8)]
    z = np.minimum(abs(x), _FAR)
    t = (z - k) / (z + k)
    fit = coefficients[0]
    for coefficient in coefficients[1:]:
        fit = fit * t + coefficient
    return z, np.exp(-0.5 * (z * z)), fit / (z + k)


def _gelu_value(x: Array) -> Array:
    z, bell, ratio = _normal_tail(x)
    return np.maximum(x, 0) - z * ratio * bell


def _gelu_slope(x: Array) -> Array:
    z, bell, ratio = _normal_tail(x)
    mirrored = (ratio - _DENSITY * z) * bell  # the slope at -z; that at z is 1 minus it
    return mirrored + (x > 0) * (1 - 2 * mirrored)


def _gelu_curvature(x: Array) -> Array:
    square = np.clip(x, -_FAR, _FAR) ** 2
    return _DENSITY * np.exp(-0.5 * square) * (2 - square)


def _tanh_gate(x: Array) -> tuple[Array, Array]:
    """`x` within the range that matters, and (1 + tanh(u)) / 2 as sigmoid(2u), which does not cancel."""
    near = np.clip(x, -_FAR, _FAR)
    return near, _logistic(near * (_STEEPNESS + _STEEPNESS * _CUBIC * (near * near)))


def _tanh_gelu_slope(x: Array) -> Array:
    near, gate = _tanh_gate(x)
    return gate + gate * (1 - gate) * near * (_STEEPNESS + 3 * _STEEPNESS * _CUBIC * (near * near))


_GELUS = {
    "none": _with_slope(_gelu_value, _with_slope(_gelu_slope, _gelu_curvature)),
    "tanh": _with_slope(lambda x: np.maximum(x, -_FAR) * _tanh_gate(x)[1], _tanh_gelu_slope),
}


def relu(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0."""
    (x,) = floats("relu", x)
    return laid_out_like(x, FIRST_MAXIMUM(x.dtype.type(0), x))


@np.errstate(all="ignore")
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    (x,) = floats("sigmoid", x)
    return laid_out_like(x, _logistic(x))


@np.errstate(all="ignore")
def gelu(x: Array, approximate: str = "none") -> Array:
    """x times the normal distribution function of x, or with `approximate="tanh"` the form that GPT-2 uses."""
    one_of("approximate", approximate, *_GELUS)
    (x,) = floats("gelu", x)
    return laid_out_like(x, _GELUS[approximate](x))
