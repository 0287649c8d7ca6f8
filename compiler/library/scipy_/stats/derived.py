"""A distribution from the methods that its class defines, such as `_pdf`: SciPy's own, or those of a user's subclass.

What the class leaves out, or has only as compiled code, follows from its density.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from scipy import integrate, stats

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, sizes
from gradfuse.compiler.library.foreign import searched
from gradfuse.compiler.library.scipy_.stats.family import Family, Formula
from gradfuse.compiler.library.scipy_.stats.frozen import unsupported
from gradfuse.compiler.ops.basic import DERIVED_AS, STOP_GRADIENT
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, is_traced
from gradfuse.compiler.tracing.flow import gathering
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current

_TOLERANCE = 1e-9
_NEGLIGIBLE, _MOST_TERMS = 1e-15, 1 << 20  # of a sum over masses
_CIRCULAR = ("vonmises",)
_NEWTON_STEPS = 2  # from the exact answer, which makes three orders of derivative exact


def own(dist: Any, name: str) -> Callable[..., Any] | None:
    """A method that the class has defined for itself, routed."""
    base = stats.rv_discrete if isinstance(dist, stats.rv_discrete) else stats.rv_continuous
    is_own = getattr(getattr(dist, name), "__func__", None) is not getattr(base, name)
    return functools.partial(call, dist, name) if is_own else None


def call(dist: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with current().routing():
        return hooks.use(hooks.route(getattr(dist, name))(*args, **kwargs))


def _lacks_rule(node: Node) -> bool:
    varying = (i for i, x in enumerate(node.inputs) if x.type.inexact and not current().is_constant(x))
    return any(node.op.differentiable(node, i) and not node.op.has_rule(i) for i in varying)


def first_that_traces(*forms: Callable[[], Any] | None) -> Any:
    """The result of the first form that has a derivative; else that of the last."""
    *others, last = filter(None, forms)
    for form in others:
        attempt = Recording()
        try:
            result = form()
            outputs = [asarray(x).node for x in (result if type(result) is tuple else [result]) if is_traced(x)]
            if not any(map(_lacks_rule, Graph.since(attempt.start, outputs)[0])):
                return result
        except (GradfuseError, TypeError):
            pass
        attempt.abandon()
    return last()


def flat(formula: Formula) -> Formula:
    """SciPy gives its methods vectors of one length."""

    def apply(*args: Array) -> Array:
        shape: Any = sizes.broadcast((), *map(np.shape, args))
        result = formula(*(np.broadcast_to(x, shape).astype(float).reshape(-1) for x in args))
        return np.broadcast_to(result, cast(int, sizes.count(shape))).reshape(shape)[()]

    return apply


def each(function: Callable[..., Array], *args: Array) -> Array:
    """A function of numbers, over arrays."""
    arrays = np.broadcast_arrays(*(asarray(x, float) for x in args))
    if not arrays or not arrays[0].ndim:
        return function(*(x[()] for x in arrays))
    with current().routing():
        found = gathering.mapped(lambda row: function(*row), np.stack(arrays, -1).reshape(-1, len(arrays)))
    return asarray(found).reshape(arrays[0].shape)


def family(dist: Any) -> Family:
    hooks.note_arguments(dist)
    density = "_pmf" if isinstance(dist, stats.rv_discrete) else "_pdf"
    if not own(dist, density) and not own(dist, f"_log{density[1:]}"):
        raise unsupported(dist.name, density[1:])
    return Family(
        flat(functools.partial(call, dist, f"_log{density[1:]}")),
        functools.partial(call, dist, "_get_support"),
        dist._support_mask.__name__ == "_open_support_mask",
        functools.partial(call, dist, "_argcheck"),
    )


def ends(dist: Any, family: Family, *shapes: Array) -> tuple[Array, Array]:
    """Between which the density integrates to 1."""
    if dist.name in _CIRCULAR:
        return -np.pi, np.pi
    return family.support(*shapes) if callable(family.support) else family.support  # type: ignore[no-any-return]


def expected(dist: Any, family: Family, function: Formula, limits: tuple[Array, Array], *shapes: Array) -> Array:
    """The integral of `function(x, log density)` against the density, at one value of each shape."""

    def integrand(x: Array) -> Array:
        log = family.log_density(x, *shapes)
        return np.where(STOP_GRADIENT(asarray(log)) > -700, function(x, log) * np.exp(log), 0)[()]

    if isinstance(dist, stats.rv_discrete):
        k = _counts(dist, *shapes)
        return np.sum(np.where((k >= limits[0]) & (k <= limits[1]), integrand(k), 0))
    with current().routing():
        return table.call(integrate.quad, integrand, *limits, epsabs=_TOLERANCE, epsrel=_TOLERANCE, limit=200)[0]


def _counts(dist: Any, *shapes: Array) -> Array:
    """The whole numbers that hold all but a negligible mass. How many is a power of two, so that it seldom changes."""
    low, high = (_exact_quantile(dist, method, _NEGLIGIBLE, *shapes) for method in ("ppf", "isf"))
    count = current().decide((2 ** np.ceil(np.log2(np.max(high - low) + 1))).astype(int).node)
    if not 0 < count <= _MOST_TERMS:
        raise GradfuseError("the masses of this distribution fall off too slowly to be summed")
    return low + np.arange(count).reshape(-1, *[1] * low.ndim)


def _tail(dist: Any, family: Family, upper: bool, x: Array, *shapes: Array) -> Array:
    def integral(x: Array, *shapes: Array) -> Array:
        low, high = ends(dist, family, *shapes)
        x = x if dist.name in _CIRCULAR else np.clip(x, low, high)
        x = np.floor(x) + upper if isinstance(dist, stats.rv_discrete) else x
        return expected(dist, family, lambda x, log: 1.0, (x, high) if upper else (low, x), *shapes)

    def by(name: str, then: Formula = lambda p: p) -> Callable[[], Array] | None:
        method = own(dist, name)
        return method and (lambda: then(flat(method)(x, *shapes)))

    mine, other = ("_sf", "_cdf") if upper else ("_cdf", "_sf")
    return first_that_traces(by(mine), by(other, lambda p: 1 - p), lambda: each(integral, x, *shapes))


def quantiles(name: str, method: str, q: Any, *shapes: Any) -> Any:
    import scipy.stats

    return getattr(getattr(scipy.stats, name), method)(q, *shapes)


def _exact_quantile(dist: Any, method: str, *args: Array) -> Array:
    """SciPy's value, with no derivative."""
    name: str = dist.name
    if type(getattr(stats, name, None)) is not type(dist):
        raise unsupported(name, method)
    return searched(quantiles, name, method, *(STOP_GRADIENT(asarray(x)) for x in args))


def _quantile(dist: Any, family: Family, method: str, q: Array, *shapes: Array) -> Array:
    def solved() -> Array:
        x = found = _exact_quantile(dist, method, q, *shapes)
        if isinstance(dist, stats.rv_discrete):
            return found
        tail, sign = (completed(dist, family, "cdf"), 1) if method == "ppf" else (completed(dist, family, "sf"), -1)
        for _ in range(_NEWTON_STEPS):
            x = x - sign * (tail(x, *shapes) - q) * np.exp(-family.log_density(x, *shapes))
        return DERIVED_AS(found, x)

    mine, other = own(dist, f"_{method}"), own(dist, "_isf" if method == "ppf" else "_ppf")
    return first_that_traces(
        mine and (lambda: flat(mine)(q, *shapes)), other and (lambda: flat(other)(1 - q, *shapes)), solved
    )


def completed(dist: Any, family: Family, method: str) -> Formula:
    """The family's formula for a tail or a quantile, or one that is made for it."""
    if (given := family.formula(method)) is not None:
        return given
    if method in ("ppf", "isf"):
        return functools.partial(_quantile, dist, family, method)
    plain = functools.partial(_tail, dist, family, method.endswith("sf"))
    if not method.startswith("log"):
        return plain
    mine = own(dist, f"_{method}")
    return lambda *args: first_that_traces(mine and (lambda: flat(mine)(*args)), lambda: np.log(plain(*args)))
