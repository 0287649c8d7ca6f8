"""Questions about values. No gradient passes through an answer, and none needs a guard."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.tracing.define import Operand, cast, implements, result_type


@implements(np.isclose)
def isclose(a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False) -> Array:
    b = b if b.dtype.kind in "fc" else b * 1.0 if b.weak else cast(b, result_type(b, 1.0))
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.allclose)
def allclose(a: Operand, b: Operand, *args: Any, **kwargs: Any) -> Array:
    return isclose(a, b, *args, **kwargs).all()


def _infinite(function: Callable[..., Array], value: float) -> None:
    @implements(function)
    def infinite(x: Array) -> Array:
        if x.dtype.kind == "c":
            raise BadTypeError("a complex infinity has no sign", "Test the real and imaginary parts.")
        return x == value


_infinite(np.isposinf, np.inf)
_infinite(np.isneginf, -np.inf)


@implements(np.isreal)
def isreal(x: Array) -> Array:
    return x.imag == 0


@implements(np.iscomplex)
def iscomplex(x: Array) -> Array:
    return x.imag != 0


@implements(np.isin)
def isin(
    element: Array, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Array:
    tests = list(test_elements) if isinstance(test_elements, range) else test_elements
    return as_it_stands(np.isin, element, tests, assume_unique, invert, kind=kind)


if hasattr(np, "in1d"):  # until NumPy 2.4

    @implements(np.in1d)
    def in1d(ar1: Array, ar2: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None) -> Array:
        return isin(ar1.ravel(), ar2, assume_unique, invert, kind=kind)


for _function in np.array_equal, np.array_equiv:
    implements(_function)(functools.partial(as_it_stands, _function))
