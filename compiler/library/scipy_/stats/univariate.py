"""The methods of the distributions in one variable: loc and scale, the support, and invalid parameters.

What is not traced stays plain NumPy, so the checks of constant parameters cost nothing in a call.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.stats import continuous, discrete
from gradfuse.compiler.library.scipy_.stats.family import Family, Formula
from gradfuse.compiler.library.scipy_.stats.frozen import Frozen, held, unsupported
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced

_NAMES = {type(getattr(stats, name)): name for name in (*continuous.FAMILIES, *discrete.FAMILIES)}
# The values below and above the support.
_TAILS = {"cdf": (0.0, 1.0), "sf": (1.0, 0.0), "logcdf": (-np.inf, 0.0), "logsf": (0.0, -np.inf)}
_SHARED = (*_TAILS, "ppf", "isf")
_REFUSED = "rvs stats entropy moment median mean var std interval support expect fit nnlf"


def _array(value: object) -> Array:
    return asarray(value) if is_traced(value) else np.asarray(value)


def _is_plain(value: Any, number: Any) -> bool:
    """Whether a value is known, while tracing, to be this one number."""
    return not is_traced(value) and np.ndim(value) == 0 and bool(value == number)


def _unless(condition: Array, fill: Any, value: Array) -> Array:
    return value if not is_traced(condition) and not np.any(condition) else np.where(condition, fill, value)


def _any(*conditions: Array) -> Array:
    return functools.reduce(operator.or_, [c for c in conditions if not _is_plain(c, False)] or [np.False_])


def _log_density(family: Family, x: Array, shapes: list[Array], low: Array, high: Array, whole: bool) -> Array:
    k = np.floor(x) if whole else x
    outside = _any(
        x <= low if family.open else not _is_plain(low, -np.inf) and x < low,
        x >= high if family.open else not _is_plain(high, np.inf) and x > high,
        whole and k < x,
    )
    return _unless(outside, -np.inf, family.log_density(k, *shapes))


def _mass(family: Family, k: Array, shapes: list[Array], low: Array, high: Array) -> Array:
    log = _log_density(family, k, shapes, low, high, True)
    inside = (k >= low) & (k <= high) & (k == np.floor(k))
    vanishing = 0.0 if family.vanishing is None else np.where(inside, family.vanishing(np.floor(k), *shapes), 0)
    return np.where(log == -np.inf, vanishing, np.exp(log))


def _quantile(formula: Formula, q: Array, shapes: list[Array], ends: tuple[Array, Array], scale: Array) -> Array:
    inner = _unless((q < 0) | (q > 1), np.nan, formula(q, *shapes) * scale)
    for at, end in enumerate(ends):
        inner = _unless(q == at, np.where(np.isinf(end), end, end * scale), inner)
    return inner


def _standardised(x: Array, loc: Array, scale: Array) -> Array:
    """In the dtype that SciPy uses, since rounding decides what is inside the support."""
    x = x.astype(np.result_type(x.dtype, loc.dtype)) if _is_plain(loc, 0) else x - loc
    return (x if _is_plain(scale, 1) else x / scale).astype(float)


def _name(dist: Any, method: str) -> str:
    name = _NAMES.get(type(dist))
    if name is None or (dist.a, dist.b) != (getattr(stats, name).a, getattr(stats, name).b):
        raise unsupported(dist.name, method)
    return name


def evaluate(method: str, dist: Any, /, *args: Any, **kwargs: Any) -> Array:
    name = _name(dist, method)
    whole = name in discrete.FAMILIES
    family = (discrete if whole else continuous).FAMILIES[name]
    keyword = "q" if method in ("ppf", "isf") else "k" if whole else "x"
    x, *args = args or (kwargs.pop(keyword),)  # type: ignore[assignment]
    shapes, loc, scale = dist._parse_args(*args, **kwargs)
    x, loc, scale, *shapes = map(_array, (x, loc, scale, *shapes))
    if any(value.dtype.kind == "c" for value in (x, loc, scale, *shapes)):
        raise unhandled(f"scipy.stats.{name}.{method}", "complex values")
    shapes = [shape.astype(float) for shape in shapes]
    z, scale = _standardised(x, loc, scale), scale.astype(float)
    low, high = family.support(*shapes) if callable(family.support) else family.support

    if method == "pmf":
        result = _mass(family, z, shapes, low, high)
    elif method not in _SHARED:
        result = _log_density(family, z, shapes, low, high, whole)
        result = result if _is_plain(scale, 1) else result - np.log(scale)
        # Where the density is 0 its logarithm has no slope to multiply that by.
        result = np.where(result == -np.inf, 0, np.exp(result)) if method == "pdf" else result
    elif (formula := family.formula(method)) is None:
        raise unsupported(name, method)
    elif method in _TAILS:
        below, above = _TAILS[method]
        result = _unless(z >= high, above, formula(np.floor(z) if whole else z, *shapes))
        result = _unless(z < low if whole else z <= low, below, result)
    else:
        ends = (low, high) if method == "ppf" else (high, low)
        result = _quantile(formula, x.astype(float), shapes, ends, scale) + loc

    checks = [shape > 0 for shape in shapes] if family.valid is None else [family.valid(*shapes)]
    invalid = _any(*[~check for check in (*checks, scale > 0)])
    if whole and method == "logcdf":  # here alone, SciPy lets the end of the support outrank invalid parameters
        invalid = invalid & ~(z >= high)
    return fresh(asarray(_unless(invalid, np.nan, result)))


def _bound(method: str, dist: Any, args: Any, kwargs: Any) -> Callable[..., Array]:
    def call(*given: Any, **named: Any) -> Array:
        (x,) = *given, *named.values()
        with np.errstate(all="ignore"):
            return evaluate(method, dist, x, *args, **kwargs)

    return call


def _freeze(dist: Any, /, *args: Any, **kwargs: object) -> Frozen:
    name = _name(dist, "freeze")
    dist._parse_args(*args, **kwargs)
    densities = ("pmf", "logpmf") if name in discrete.FAMILIES else ("pdf", "logpdf")
    return Frozen(name, {method: _bound(method, dist, args, kwargs) for method in (*densities, *_SHARED)})


def _register(cls: type, frozen_cls: type, method: str) -> None:
    def of_frozen(frozen: Any, /, *args: Any, **kwargs: object) -> Array:
        return _bound(method, frozen.dist, held(frozen, "args"), held(frozen, "kwds"))(*args, **kwargs)

    table.register(getattr(cls, method), np.errstate(all="ignore")(functools.partial(evaluate, method)))
    table.register(getattr(frozen_cls, method), of_frozen)


def _refuse(method: str, dist: Any, /, *args: Any, **kwargs: object) -> None:
    raise unsupported(getattr(dist, "dist", dist).name, method)


for _cls, _frozen, _density in (
    (stats.rv_continuous, type(stats.norm()), "pdf"),
    (stats.rv_discrete, type(stats.poisson(1)), "pmf"),
):
    for _method in _density, f"log{_density}", *_SHARED:
        _register(_cls, _frozen, _method)
    table.register(_cls.__call__, _freeze)
    table.register(_cls.freeze, _freeze)
    for _owner in _cls, _frozen, *_NAMES:
        for _method in _REFUSED.split():
            if hasattr(_owner, _method):
                table.register(getattr(_owner, _method), functools.partial(_refuse, _method))
