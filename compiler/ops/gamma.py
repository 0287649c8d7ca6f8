"""The error and gamma functions without SciPy, for code that takes them from `math`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradfuse.compiler.ir import Array, Node
from gradfuse.compiler.ops.c_forms import Form, helper
from gradfuse.compiler.ops.elementwise import Elementwise


def on_each(function: Callable[[float], float], x: Array) -> Array:
    """A function from `math` on each element, with inf for its poles and overflows."""

    def total(value: float) -> float:
        try:
            return function(value)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(total, otypes=[float])(x) if np.ndim(x) else np.float64(total(x))


def math_erf(x: Array) -> Array:
    return on_each(math.erf, x)


def math_erfc(x: Array) -> Array:
    return on_each(math.erfc, x)


def math_gamma(x: Array) -> Array:
    return on_each(math.gamma, x)


def math_lgamma(x: Array) -> Array:
    return on_each(math.lgamma, x)


def polygamma(x: Array, order: int) -> Array:
    """A derivative of the digamma function, for real or complex x."""
    reflected = np.real(x) < 0
    z = np.where(reflected, 1 - x, x).astype(np.result_type(x, np.float64))
    # Step up to where the asymptotic series is exact to rounding.
    steps = np.arange(12 + order)
    far = z + len(steps)
    total = ((1 / (z[..., None] + steps)) ** (order + 1)).sum(-1) + (1 / far) ** (order + 1) / 2
    for k, bernoulli in enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 1):
        total += bernoulli * math.comb(2 * k + order - 1, order) / (2 * k) * (1 / far) ** (2 * k + order)
    total += (1 / far) ** order / order if order else -np.log(far)
    result = (-1) ** (order + 1) * math.factorial(order) * total
    if reflected.any():
        polynomial = np.array([np.pi, 0.0])  # the derivatives of pi * cot(pi * x) are polynomials in the cotangent
        for _ in range(order):
            polynomial = np.polymul(np.polyder(polynomial), [-np.pi, 0.0, -np.pi])
        cotangent = 1 / np.tan(np.pi * np.where(reflected, x - np.rint(np.real(x)), 0.5))
        result = np.where(reflected, (-1) ** order * result - np.polyval(polynomial, cotangent), result)
    return np.asarray(result, np.result_type(x))[()]


def erf_slope(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


class Polygamma(Elementwise):
    def c_form(self, node: Node) -> Form | None:
        name = {0: "psi", 1: "trigamma"}.get(node.params["order"])
        return helper(name, 60) if name and node.dtype.kind == "f" else None


POLYGAMMA: Elementwise = Polygamma(polygamma, lambda g, out, x, order: g * POLYGAMMA(x, order=order + 1))
MATH_ERF = Elementwise(
    math_erf, lambda g, out, x: g * erf_slope(x), on_floats=math.erf, c=helper("erf", 30), saturates=True
)
MATH_ERFC = Elementwise(
    math_erfc, lambda g, out, x: -g * erf_slope(x), on_floats=math.erfc, c=helper("erfc", 30), saturates=True
)
MATH_GAMMA = Elementwise(math_gamma, lambda g, out, x: g * out * POLYGAMMA(x, order=0), overflows=True)
MATH_LGAMMA = Elementwise(math_lgamma, lambda g, out, x: g * POLYGAMMA(x, order=0), c=helper("lgamma", 70))
