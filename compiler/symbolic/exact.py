"""NumPy's numbers as SymPy's: exact where a float is the rounding of a simple number."""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import sympy as sp

Formula: TypeAlias = Any  # a SymPy expression or condition

_LARGEST_INTEGER = 2**31
_SIMPLE = 10_000  # the largest product of a simple ratio's two parts
_ROOT_PI, _ROOT_2 = sp.sqrt(sp.pi), sp.sqrt(2)
# What users and derivative rules write: pi / 180, 2 / sqrt(pi), log(2).
_KNOWN = [
    (constant, float(constant))
    for base in (sp.pi, _ROOT_PI, _ROOT_2 * _ROOT_PI, sp.log(2), sp.log(10), _ROOT_2, sp.E, sp.log(2 * sp.pi))
    for constant in (base, 1 / base)
]


def _ratio(value: float, simple: int) -> Fraction | None:
    found = Fraction(value).limit_denominator(simple)
    return found if 0 < abs(found.numerator) * found.denominator <= simple else None


@functools.lru_cache(maxsize=4096, typed=True)
def _real(value: Any) -> Formula:
    rounded, number = type(value), float(value)
    if not np.isfinite(value):
        return sp.Float(number)
    if number.is_integer() and abs(number) <= _LARGEST_INTEGER:
        return sp.Integer(int(number))
    if (ratio := _ratio(number, _SIMPLE)) and rounded(float(ratio)) == value:
        return sp.Rational(ratio)
    if 1 / _SIMPLE < abs(number) < _SIMPLE:
        # A float32 has so few digits that it would be near many such products by chance.
        simple, slack = (360, 2 * abs(np.spacing(value))) if rounded is np.float64 else (4, 0)
        for constant, size in _KNOWN:
            if (ratio := _ratio(number / size, simple)) and abs(rounded(ratio * size) - value) <= slack:
                return sp.Rational(ratio) * constant
    return sp.Float(float(str(value)))  # the digits that a float32 prints with


def exact(value: Any) -> Formula:
    """A NumPy scalar as a formula."""
    if value.dtype.kind == "b":
        return sp.true if value else sp.false
    if value.dtype.kind == "c":
        return _real(value.real) + sp.I * _real(value.imag)
    return _real(value) if value.dtype.kind == "f" else sp.Integer(int(value))
