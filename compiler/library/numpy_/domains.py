"""Functions whose result is real or complex as the values require. That choice is guarded."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing.define import cast, implements


def _widened(x: Array, beyond_one: bool = False) -> Array:
    """`x` as a complex array if any element is negative or, with `beyond_one`, outside [-1, 1]."""
    if x.dtype.kind == "c" or not np.any(abs(x) > 1 if beyond_one else x < 0):
        return x
    return cast(x, np.result_type(x.dtype, np.complex64))


def _on_any_domain(name: str, beyond_one: bool) -> None:
    @implements(getattr(np.emath, name))
    def function(x: Array) -> Array:
        return getattr(np, name)(_widened(x, beyond_one))


for _name in "sqrt", "log", "log2", "log10", "arccos", "arcsin", "arctanh":
    _on_any_domain(_name, beyond_one=_name.startswith("arc"))


@implements(np.emath.logn)
def logn(n: Array, x: Array) -> Array:
    return np.log(_widened(x)) / np.log(_widened(n))


@implements(np.emath.power)
def power(x: Array, p: Array) -> Array:
    return np.power(_widened(x), p * 1.0 if p.dtype.kind == "i" and np.any(p < 0) else p)


@implements(np.real_if_close, view=True)
def real_if_close(a: Array, tol: Any = 100) -> Array:
    if a.dtype.kind != "c":
        return a
    return a.real if np.all(abs(a.imag) < (np.finfo(a.dtype).eps * tol if tol > 1 else tol)) else a
