"""`np.polyval` and its kin, which list the highest power first, and `np.poly1d`."""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.foreign import as_written
from gradfuse.compiler.library.numpy_.creation import arange
from gradfuse.compiler.library.numpy_.sets import trim_zeros
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, implements, inexact, is_traced
from gradfuse.compiler.tracing.trace import current


def require_full_degree(leading: Array) -> None:
    """NumPy drops a leading coefficient of 0, and its gradient with it. So each call checks that there is none."""
    current().guard(
        leading.any().node,
        True,
        "the leading coefficient of this polynomial is 0, so NumPy would drop it and lose its gradient; "
        "use np.convolve and np.polyval on the coefficients, which keep their length",
    )


def _coefficients(p: Any) -> Array:
    return np.atleast_1d(asarray(p._coeffs if isinstance(p, np.poly1d) else p))  # type: ignore[attr-defined]


def _like(result: Array, *sources: Any) -> Any:
    return TracedPoly1d(result) if any(isinstance(p, np.poly1d) for p in sources) else result


def _vector(p: Any) -> Array:
    """The coefficients as `np.poly1d` takes them: a plain polynomial loses its leading zeros."""
    c = _coefficients(p if is_traced(p) or isinstance(p, np.poly1d) else np.poly1d(p))
    if c.ndim != 1:
        raise ShapeError(f"a polynomial needs a vector of coefficients, not an array of shape {c.shape}")
    return c


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    c = _coefficients(p)
    x = x if isinstance(x, np.poly1d) else asarray(x)
    if isinstance(x, np.poly1d):
        x = TracedPoly1d(x)
        return functools.reduce(lambda y, term: y * x + term, c[1:], TracedPoly1d(c[:1]))
    if isinstance(c.shape[0], sizes.Size) and c.ndim == 1:
        x = x.astype(np.result_type(x, c))
        return x[..., None] ** arange(c.size)[::-1].astype(x.dtype) @ c
    return functools.reduce(lambda y, term: y * x + term, c, np.zeros_like(x))


def _aligned(ufunc: np.ufunc, a1: Any, a2: Any) -> Any:
    pair = _coefficients(a1), _coefficients(a2)
    length = sizes.larger(*[c.shape[0] for c in pair])
    return _like(ufunc(*[c if c.shape[0] == length else np.pad(c, (length - c.size, 0)) for c in pair]), a1, a2)


@implements(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return _aligned(np.add, a1, a2)


@implements(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return _aligned(np.subtract, a1, a2)


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    result = _like(np.convolve(_vector(a1), _vector(a2)), a1, a2)
    for c in (_vector(p) for p in (a1, a2) if is_traced(p) and not isinstance(result, np.poly1d)):
        if c.size != 1:
            require_full_degree(c[0])
    return result


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> Any:
    rest, divisor = _coefficients(u) + 0.0, _coefficients(v) + 0.0
    rest = rest.astype(np.result_type(rest, divisor))
    count = len(rest) - len(divisor) + 1
    quotient = np.zeros_like(rest, shape=max(count, 1))
    for i in range(count):
        quotient[i] = rest[i] / divisor[0]
        rest[i : i + len(divisor)] -= quotient[i] * divisor
    # NumPy keeps the terms that cancelled if rounding left over 1e-8 of them. Here they are always dropped.
    rest = rest[min(max(count, 0), len(rest) - 1) :]
    if len(rest) > 1:
        require_full_degree(abs(rest[0]) > 1e-8)
    return _like(quotient, u, v), _like(rest, u, v)


def _times(m: Any) -> range:
    if m < 0:
        raise ShapeError(f"the order {m} cannot be negative", "Use np.polyder or np.polyint for the other direction.")
    return range(int(m))


@implements(np.polyder)
def polyder(p: Any, m: Any = 1) -> Any:
    c = _coefficients(p)
    for _ in _times(m):
        c = c[:-1] * arange(c.shape[0] - 1, 0, -1)
    return _like(c, p)


@implements(np.polyint)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    c, constants = _coefficients(p), _coefficients(0.0 if k is None else k)
    for i in _times(m):
        c = np.append(c / arange(c.shape[0], 0, -1), constants[0 if constants.size == 1 else i])
    return _like(c, p)


@implements(np.roots)
def roots(p: Any) -> Array:
    c = inexact(_vector(p))
    require_full_degree(c[0])
    if len(c) == 1:
        return asarray(np.zeros(0))
    found = np.linalg.eigvals(np.vstack([-c[1:] / c[0], np.eye(len(c) - 2, len(c) - 1, dtype=c.dtype)]))
    narrows = c.dtype.kind != "c" and found.dtype.kind == "c"  # from NumPy 2.5 on, eigvals leaves that to its caller
    return found.real if narrows and np.all(found.imag == 0) else found


as_written(np.poly, np.polyfit)


def _operator(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda self, other: function(self, other), lambda self, other: function(other, self)


def _refused(what: str) -> Any:
    def method(*args: Any, **kwargs: object) -> Any:
        raise unhandled("numpy.poly1d", what)

    return method


class TracedPoly1d(np.poly1d):
    """A `np.poly1d` with traced coefficients. It keeps leading zeros, and refuses them where they would show."""

    __array_ufunc__ = None
    _coeffs: Array

    def __init__(self, c_or_r: Any, r: bool = False, variable: str | None = None) -> None:
        c = _vector(np.poly(asarray(c_or_r)) if r else c_or_r)
        self._coeffs = fresh(c) if c.size != 0 else asarray(np.zeros(1, c.dtype))
        self._variable = variable or getattr(c_or_r, "_variable", "x")

    def _shown(self) -> Array:
        if self._coeffs.size != 1:
            require_full_degree(self._coeffs[0])
        return self._coeffs

    def __array_function__(self, function: Callable[..., Array], types: Any, args: Any, kwargs: Any) -> Any:
        if function.__module__ == "numpy" and function.__name__.startswith(("poly", "roots")):
            return table.call(function, *args, **kwargs)
        return NotImplemented

    def __call__(self, val: Any) -> Any:
        return polyval(self, val)

    def __getitem__(self, power: int) -> Any:
        return self._coeffs[-1 - power] if 0 <= power < self._coeffs.size else self._coeffs.dtype.type(0)

    def __neg__(self) -> Any:
        return TracedPoly1d(-self._coeffs)

    def __truediv__(self, other: Any) -> Any:
        whole = isinstance(other, np.poly1d) or np.ndim(other)
        return polydiv(self, other) if whole else TracedPoly1d(self._coeffs / other)

    def __pow__(self, power: Any) -> Any:
        return functools.reduce(operator.mul, [self for _ in _times(operator.index(power))], TracedPoly1d([1]))

    def __repr__(self) -> str:
        return f"poly1d({self._coeffs})"

    coeffs = coefficients = coef = c = property(_shown)
    roots = r = property(roots)
    order = o = property(lambda self: self._shown().size - 1)
    __add__, __radd__ = _operator(polyadd)
    __sub__, __rsub__ = _operator(polysub)
    __mul__, __rmul__ = _operator(polymul)
    __rtruediv__ = _operator(polydiv)[1]
    __setitem__ = _refused("an assignment to a coefficient")
    __eq__ = __ne__ = _refused("a comparison")
    __str__ = __repr__
    deriv, integ = polyder, polyint


def _trim_zeros(filt: Any, *args: Any, **kwargs: Any) -> Array:
    """The operators of a plain `np.poly1d` are not routed, and reach the table only as its constructor trims."""
    if not any(
        frame.f_code is np.poly1d.__init__.__code__ for frame, _ in traceback.walk_stack(inspect.currentframe())
    ):
        return trim_zeros(filt, *args, **kwargs)
    return TracedPoly1d(filt).coeffs


table.register(np.trim_zeros, _trim_zeros)
table.register(np.poly1d, TracedPoly1d)
table.register(np.poly1d.__call__, lambda self, val: polyval(self, val))
table.register(np.poly1d.integ, polyint)
