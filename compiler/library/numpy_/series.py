"""`np.polynomial`: power, Chebyshev, Legendre, Hermite and Laguerre series, mostly through NumPy's own source."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import polyutils

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_written
from gradfuse.compiler.library.numpy_.polynomials import require_full_degree
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import Operand, as_axis, asarray, fresh, implements, inexact, is_traced

_FAMILIES = {
    "poly": ("polynomial", "Polynomial"),
    "cheb": ("chebyshev", "Chebyshev"),
    "leg": ("legendre", "Legendre"),
    "herm": ("hermite", "Hermite"),
    "herme": ("hermite_e", "HermiteE"),
    "lag": ("laguerre", "Laguerre"),
}
_AS_WRITTEN = "val val2d val3d grid2d grid3d vander vander2d vander3d der add sub mul mulx pow fit"


@implements(polyutils.trimseq, view=True)
def trimseq(seq: Array) -> Array:
    if seq.shape[0] not in (0, 1):
        require_full_degree(seq[-1])
    return seq


def _integral(function: Callable[..., Array]) -> Any:
    """NumPy does not lengthen a constant that is 0, which would lose its gradient."""
    as_written(function)
    source = table.ENTRIES[id(function)][1]

    def integral(c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Array:
        c = np.atleast_1d(asarray(c))
        axis = as_axis(axis, c.ndim)
        if c.shape[axis] != 1:
            return source(c, m, k, lbnd, scl, axis)
        return np.delete(source(np.concatenate([c, np.zeros_like(c)], axis), m, k, lbnd, scl, axis), -1, axis)

    @implements(function)
    def checked(c: Array, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Array:
        if m and np.atleast_1d(c).shape[axis] == 1:
            require_full_degree(c)
        return integral(c, m, k, lbnd, scl, axis)

    return integral


def _line(function: Callable[..., Array]) -> None:
    slope = function(0, 1).tolist()

    @implements(function)
    def line(off: Operand, scl: Any) -> Array:
        if not is_traced(scl) and scl == 0:
            return asarray([off])
        require_full_degree(asarray(scl))
        return asarray([off + scl * slope[0] if slope[0] else off, scl * slope[1]])


def _vector(values: Any) -> Array:
    array = np.atleast_1d(inexact(values))
    if array.ndim != 1 or array.size == 0:
        raise ShapeError(f"a series needs a vector that is not empty, not an array of shape {array.shape}")
    return fresh(array)


class TracedSeries:
    """Mixed into a series class, so that it holds traced coefficients. NumPy's methods then work through `_add` etc."""

    plain: Any
    _val: Any

    def __init__(self, coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> None:
        def interval(ends: Any, default: Any) -> Any:
            return _vector(ends) if is_traced(ends) else self.plain(0, default if ends is None else ends).domain

        self.coef, self._symbol = _vector(coef), symbol
        self.domain, self.window = interval(domain, self.plain.domain), interval(window, self.plain.window)

    def __call__(self, arg: Any) -> Any:
        offset, scale = polyutils.mapparms(self.domain, self.window)
        return self._val(
            offset + scale * (_traced(arg) if isinstance(arg, tuple(_TRACED)) else asarray(arg)), self.coef
        )

    def _get_coefficients(self, other: object) -> Any:
        if isinstance(other, self.plain):
            other = _traced(other)
        return self.plain._get_coefficients(self, other)

    def __repr__(self) -> str:
        return f"{self.plain.__name__}({self.coef})"

    __str__ = __repr__


def _through_table(function: Callable[..., Array]) -> Any:
    return staticmethod(lambda *args, **kwargs: table.call(function, *args, **kwargs))


def _family(prefix: str, module: Any, plain: Any) -> None:
    as_written(*[getattr(module, prefix + name) for name in _AS_WRITTEN.split()])
    _line(getattr(module, prefix + "line"))
    names = "val", "der", "add", "sub", "mul", "pow", "roots"
    members = {f"_{name}": _through_table(getattr(module, prefix + name)) for name in names}
    members |= {"_int": staticmethod(_integral(getattr(module, prefix + "int"))), "plain": plain}
    traced = type(plain.__name__, (TracedSeries, plain), members | {"__module__": __name__})
    table.register(plain, traced)
    _TRACED[plain] = traced


def _traced(series: Any) -> Any:
    cls = next(_TRACED[cls] for cls in type(series).__mro__ if cls in _TRACED)
    return cls(series.coef, series.domain, series.window, series.symbol)


_TRACED: dict[type, Any] = {}
for _prefix, (_module, _class) in _FAMILIES.items():
    _family(_prefix, importlib.import_module(f"numpy.polynomial.{_module}"), getattr(np.polynomial, _class))
table.register(np.polynomial.Polynomial.__call__, lambda self, arg: _traced(self)(arg))
as_written(np.polynomial.polynomial.polyvalfromroots, polyutils.mapdomain, polyutils.mapparms)
as_written(np.polynomial.Polynomial.fit.__func__)  # type: ignore[attr-defined]
