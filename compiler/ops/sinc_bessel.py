"""`np.sinc` and `np.i0`, with derivatives of every order that need no SciPy."""

from __future__ import annotations

import math

import numpy as np

from gradfuse.compiler.ir import Array, Node
from gradfuse.compiler.ops.c_forms import Form, helper
from gradfuse.compiler.ops.elementwise import Elementwise


def sinc_derivative(x: Array, order: int) -> Array:
    """A derivative of np.sinc. Near 0, where the closed form cancels, it comes from the Taylor series."""
    y = np.pi * x.astype(np.result_type(x, np.float64))
    near = np.abs(y) < 1
    small, large = np.where(near, y, 0), np.where(near, 1, y)
    series = np.zeros_like(y)
    for power in range(18 + order % 2, -1, -2):
        sign = (-1) ** ((power + order) // 2)
        series = series * small * small + sign / ((power + order + 1) * math.factorial(power))
    waves = np.sin(large), np.cos(large)
    closed = waves[0] / large
    for n in range(1, order + 1):
        closed = ((-1) ** (n // 2) * waves[n % 2] - n * closed) / large
    return (np.pi**order * np.where(near, series * small ** (order % 2), closed)).astype(x.dtype)[()]


def modified_bessel(x: Array, order: int) -> Array:
    """The modified Bessel function of the first kind, from its power series or, past 25, its asymptotic one."""
    size = np.abs(np.asarray(x, np.float64))
    half, large = np.minimum(size, 25) / 2, np.clip(size, 25, 1e4)
    series = tail = np.ones_like(size)
    for k in range(45, 0, -1):
        series = 1 + series * half * half / (k * (k + order))
    for k in range(20, 0, -1):
        tail = 1 + tail * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * large)
    root = np.exp(large / 2)  # squared last, so as not to overflow before the result does
    far = root * tail / np.sqrt(2 * np.pi * large) * root
    result = np.where(size < 25, series * half**order / math.factorial(order), far)
    return (result * np.sign(x) if order % 2 else result).astype(x.dtype)[()]


def _bessel_rule(g: Array, out: Array, x: Array, order: int) -> Array:
    return g * (0.5 * MODIFIED_BESSEL(x, order=abs(order - 1)) + 0.5 * MODIFIED_BESSEL(x, order=order + 1))


def _sinc(x: Array) -> Array:
    angle = np.pi * np.where(x == 0, 1e-20, x)
    return np.sin(angle) / angle


class ModifiedBessel(Elementwise):
    def c_form(self, node: Node) -> Form | None:
        return helper(f"i{node.params['order']}", 80) if node.params["order"] < 2 else None


SINC_DERIVATIVE: Elementwise = Elementwise(
    sinc_derivative, lambda g, out, x, order: g * SINC_DERIVATIVE(x, order=order + 1), written_out=sinc_derivative
)
SINC = Elementwise(np.sinc, lambda g, out, x: g * SINC_DERIVATIVE(x, order=1), written_out=_sinc)
MODIFIED_BESSEL = ModifiedBessel(modified_bessel, _bessel_rule)
I0 = Elementwise(np.i0, lambda g, out, x: g * MODIFIED_BESSEL(x, order=1), name="numpy_i0", c=helper("i0", 80))
