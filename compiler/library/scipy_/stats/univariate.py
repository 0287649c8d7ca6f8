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
from gradfuse.compiler.library.scipy_.stats import continuous, derived, discrete
from gradfuse.compiler.library.scipy_.stats.family import Family, Formula
from gradfuse.compiler.library.scipy_.stats.frozen import Frozen, held
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced

_NAMES = {type(getattr(stats, name)): name for name in (*continuous.FAMILIES, *discrete.FAMILIES)}
# The values below and above the support.
_TAILS = {"cdf": (0.0, 1.0), "sf": (1.0, 0.0), "logcdf": (-np.inf, 0.0), "logsf": (0.0, -np.inf)}
_SHARED = (*_TAILS, "ppf", "isf")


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


def family_of(dist: Any) -> Family:
    """Ours, whose formulas keep their slopes far into the tails; else the one that SciPy's own methods make."""
    name = _NAMES.get(type(dist))
    if name is None or (dist.a, dist.b) != (getattr(stats, name).a, getattr(stats, name).b):
        return derived.family(dist)
    return discrete.FAMILIES.get(name) or continuous.FAMILIES[name]


def parameters(dist: Any, /, *args: Any, **kwargs: Any) -> tuple[list[Array], Array, Array]:
    """The shapes, the location and the scale."""
    shapes, loc, scale = dist._parse_args(*args, **kwargs)
    loc, scale, *shapes = map(_array, (loc, scale, *shapes))
    if any(value.dtype.kind == "c" for value in (loc, scale, *shapes)):
        raise unhandled(f"scipy.stats.{dist.name}", "complex values")
    return [shape.astype(float) for shape in shapes], loc, scale


def is_invalid(family: Family, shapes: list[Array], scale: Array) -> Array:
    checks = [shape > 0 for shape in shapes] if family.valid is None else [family.valid(*shapes)]
    return _any(*[np.logical_not(check) for check in (*checks, scale > 0)])


@np.errstate(all="ignore")
def evaluate(method: str, dist: Any, /, *args: Any, **kwargs: Any) -> Array:
    family, whole = family_of(dist), isinstance(dist, stats.rv_discrete)
    keyword = "q" if method in ("ppf", "isf") else "k" if whole else "x"
    x, *args = args or (kwargs.pop(keyword),)  # type: ignore[assignment]
    shapes, loc, scale = parameters(dist, *args, **kwargs)
    if (x := _array(x)).dtype.kind == "c":
        raise unhandled(f"scipy.stats.{dist.name}.{method}", "complex values")
    z, scale = _standardised(x, loc, scale), scale.astype(float)
    low, high = family.support(*shapes) if callable(family.support) else family.support

    if method == "pmf":
        result = _mass(family, z, shapes, low, high)
    elif method not in _SHARED:
        result = _log_density(family, z, shapes, low, high, whole)
        result = result if _is_plain(scale, 1) else result - np.log(scale)
        # Where the density is 0 its logarithm has no slope to multiply that by.
        result = np.where(result == -np.inf, 0, np.exp(result)) if method == "pdf" else result
    elif method in _TAILS:
        formula, (below, above) = derived.completed(dist, family, method), _TAILS[method]
        result = _unless(z >= high, above, formula(np.floor(z) if whole else z, *shapes))
        result = _unless(z < low if whole else z <= low, below, result)
    else:
        ends = (low, high) if method == "ppf" else (high, low)
        result = _quantile(derived.completed(dist, family, method), x.astype(float), shapes, ends, scale) + loc

    invalid = is_invalid(family, shapes, scale)
    if whole and method == "logcdf":  # here alone, SciPy lets the end of the support outrank invalid parameters
        invalid = invalid & ~(z >= high)
    return fresh(asarray(_unless(invalid, np.nan, result)))


METHODS: dict[str, Callable[..., Any]] = {}  # each takes the distribution, and then what SciPy's does
_FIRST_TAKES = {"moment": "order", "interval": "confidence"} | dict.fromkeys(_SHARED, "x")
_FIRST_TAKES |= dict.fromkeys(("pdf", "logpdf", "pmf", "logpmf"), "x")
_FROZEN = type(stats.norm()), type(stats.poisson(1))


def _bound(method: str, dist: Any, args: Any, kwargs: Any, /, *given: Any, **named: Any) -> Any:
    """A frozen distribution's method."""
    if method in _FIRST_TAKES:
        return METHODS[method](dist, *given, *named.values(), *args, **kwargs)
    if method == "expect":
        shapes, loc, scale = dist._parse_args(*args, **kwargs)
        return METHODS[method](dist, *given[:1] or [named.pop("func", None)], shapes, loc, scale, *given[1:], **named)
    options = dict(zip({"stats": ["moments"], "rvs": ["size", "random_state"]}.get(method, ()), given))
    return METHODS[method](dist, *args, **kwargs, **options, **named)


def _freeze(dist: Any, /, *args: Any, **kwargs: object) -> Frozen:
    dist._parse_args(*args, **kwargs)
    methods = {name: functools.partial(_bound, name, dist, args, kwargs) for name in METHODS if hasattr(dist, name)}
    return Frozen(dist.name, methods | {"dist": dist, "args": args, "kwds": kwargs})


def register(method: str, form: Callable[..., Any]) -> None:
    def of_frozen(frozen: Any, /, *args: Any, **kwargs: object) -> Any:
        return _bound(method, frozen.dist, held(frozen, "args"), held(frozen, "kwds"), *args, **kwargs)

    METHODS[method] = form
    for owners, handler in ((stats.rv_continuous, stats.rv_discrete), form), (_FROZEN, of_frozen):
        for owner in (owner for owner in owners if hasattr(owner, method)):
            table.register(getattr(owner, method), handler)


for _method in "pdf", "logpdf", "pmf", "logpmf", *_SHARED:
    register(_method, functools.partial(evaluate, _method))
table.register(stats.rv_continuous.__call__, _freeze)
table.register(stats.rv_continuous.freeze, _freeze)
