"""What sums up a distribution in one variable: moments, entropy, intervals and the likelihood of a sample."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from scipy import stats

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.stats.derived import each, ends, expected, first_that_traces, flat, own
from gradfuse.compiler.library.scipy_.stats.frozen import held, unsupported
from gradfuse.compiler.library.scipy_.stats.univariate import evaluate, family_of, is_invalid, parameters, register
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured.generators import is_generator
from gradfuse.compiler.tracing.define import as_shape, asarray, fresh, is_traced
from gradfuse.compiler.tracing.python import hooks, protocols

_KINDS = "mvsk"


class Standard:
    """A distribution at some shapes, with its location and scale set apart."""

    def __init__(self, dist: Any, /, *args: Any, **kwargs: Any) -> None:
        self.dist, self.family = dist, family_of(dist)
        self.shapes, self.loc, self.scale = parameters(dist, *args, **kwargs)
        self.raw = functools.cache(self._raw)

    def checked(self, value: Array) -> Array:
        shape = np.broadcast_shapes(*map(np.shape, (value, self.loc, self.scale)))
        invalid = is_invalid(self.family, self.shapes, self.scale)
        return fresh(asarray(np.where(invalid, np.nan, np.broadcast_to(value, shape))))

    def mean_of(self, function: Any) -> Array:
        def one(*shapes: Array) -> Array:
            return expected(self.dist, self.family, function, ends(self.dist, self.family, *shapes), *shapes)

        return each(one, *self.shapes)

    def _given(self, kind: str) -> Array:
        """The mean, variance, skewness or kurtosis, or a TypeError if the class has no formula for it."""
        method, options = own(self.dist, "_stats"), {"moments": kind} if self.dist._stats_has_moments else {}
        if method is None:
            raise TypeError

        def formula(*shapes: Array) -> Array:
            if (found := hooks.use(method(*shapes, **options)[_KINDS.index(kind)])) is None:
                raise TypeError
            return found

        return flat(formula)(*self.shapes)

    def _raw(self, order: int) -> Array:
        """The mean of a power."""

        def by_kinds() -> Array:
            if order > len(_KINDS):
                raise TypeError
            found = [self._given(kind) for kind in _KINDS[:order]]
            mean, variance, skewness, kurtosis = (*found, 0, 0, 0)[:4]
            central = [1, 0, variance, skewness * variance**1.5, (kurtosis + 3) * variance**2]
            return _shifted(central[: order + 1], mean)

        method = own(self.dist, "_munp")
        by_method = method and (lambda: flat(functools.partial(method, order))(*self.shapes))
        return first_that_traces(by_kinds, by_method, lambda: self.mean_of(lambda x, log: x**order)) if order else 1.0

    def statistic(self, kind: str) -> Array:
        def by_powers() -> Array:
            raw = [self.raw(order) for order in range(_KINDS.index(kind) + 2)]
            if kind == "m":
                return raw[1]
            variance, central = _shifted(raw[:3], -raw[1]), _shifted(raw, -raw[1])
            return variance if kind == "v" else central / variance**1.5 if kind == "s" else central / variance**2 - 3

        found = first_that_traces(lambda: self._given(kind), by_powers)
        return self.checked(
            found * self.scale + self.loc if kind == "m" else found * self.scale**2 if kind == "v" else found
        )


def _shifted(moments: list[Array], shift: Array) -> Array:
    """The highest moment of `x + shift`, from those of `x`."""
    order = len(moments) - 1
    return sum(math.comb(order, k) * moment * shift ** (order - k) for k, moment in enumerate(moments))


def _stats(dist: Any, /, *args: Any, moments: str = "mv", **kwargs: Any) -> Any:
    standard = Standard(dist, *args, **kwargs)
    found = tuple(standard.statistic(kind) for kind in _KINDS if kind in moments)
    return found if len(found) > 1 else found[0]


def _moment(dist: Any, /, order: int, *args: Any, **kwargs: Any) -> Array:
    standard, order = Standard(dist, *args, **kwargs), operator.index(order)
    if not is_traced(standard.loc) and not np.any(standard.loc):  # a lower moment may be infinite
        return standard.checked(standard.raw(order) * standard.scale**order)
    return standard.checked(_shifted([standard.raw(k) * standard.scale**k for k in range(order + 1)], standard.loc))


def _entropy(dist: Any, /, *args: Any, **kwargs: Any) -> Array:
    standard, method = Standard(dist, *args, **kwargs), own(dist, "_entropy")
    by_method = method and (lambda: each(lambda *shapes: np.reshape(method(*shapes), ()), *standard.shapes))
    found = first_that_traces(by_method, lambda: standard.mean_of(lambda x, log: -log))
    return standard.checked(found + np.log(standard.scale))


def _support(dist: Any, /, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    standard = Standard(dist, *args, **kwargs)
    support = standard.family.support
    support = support(*standard.shapes) if callable(support) else support
    return tuple(standard.checked(end * standard.scale + standard.loc) for end in support)


def _interval(dist: Any, /, confidence: Any, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
    share = asarray(confidence)
    require(~((share < 0) | (share > 1)), "the confidence must be from 0 to 1")
    return tuple(evaluate("ppf", dist, (1 + side * share) / 2, *args, **kwargs) for side in (-1, 1))


def _expect(
    dist: Any,
    /,
    func: Any = None,
    args: Any = (),
    loc: Any = 0,
    scale: Any = 1,
    lb: Any = None,
    ub: Any = None,
    **rest: Any,
) -> Array:
    if isinstance(dist, stats.rv_discrete) or rest.keys() - {"conditional"}:
        raise unhandled(f"scipy.stats.{dist.name}.expect", "a discrete distribution, or options for quad")
    family, function = family_of(dist), hooks.route(func or (lambda x: x))
    shapes = [asarray(shape, float) for shape in args]
    low, high = (end if x is None else (x - loc) / scale for x, end in zip((lb, ub), ends(dist, family, *shapes)))
    total = expected(dist, family, lambda x, log: function(x * scale + loc), (low, high), *shapes)
    return (
        total / expected(dist, family, lambda x, log: 1.0, (low, high), *shapes) if rest.get("conditional") else total
    )


def _nnlf(dist: Any, /, theta: Any, x: Any) -> Array:
    log = evaluate("logpmf" if isinstance(dist, stats.rv_discrete) else "logpdf", dist, x, *theta)
    shapes, _, scale = parameters(dist, *theta)
    return np.where(is_invalid(family_of(dist), shapes, scale), np.inf, -np.sum(log, 0))[()]


def _rvs(dist: Any, /, *args: Any, size: Any = None, random_state: Any = None, **kwargs: Any) -> Array:
    """By the class's own method, whose draws are traced. The default one is the quantile of a uniform draw."""
    if random_state is None:
        random_state = held(dist, "_random_state")
    elif not is_generator(random_state):
        random_state = hooks.route(np.random.RandomState)(random_state)
    standard = Standard(dist, *args, **kwargs)
    shapes, loc, scale = standard.shapes, standard.loc, standard.scale
    require(~asarray(is_invalid(standard.family, shapes, scale)) | (scale == 0), "a parameter is out of range")
    shape = sizes.broadcast(*map(np.shape, (loc, scale, *shapes))) if size is None else as_shape(size)
    if own(dist, "_rvs"):
        given = (
            x if x.dtype.kind != "f" or not info.integrality else x.astype(int)
            for x, info in zip(shapes, dist._shape_info())
        )
        found = protocols.routed(type(dist)._rvs)(dist, *given, size=shape, random_state=random_state)
    else:
        found = evaluate("ppf", dist, hooks.route(random_state.uniform)(size=shape), *shapes)
    found = asarray(hooks.use(found) * scale + loc)
    return (found.astype(np.int64) if isinstance(dist, stats.rv_discrete) else found)[()]


def _refused(method: str, dist: Any, /, *args: Any, **kwargs: Any) -> None:
    raise unsupported(dist.name, method)


register("stats", _stats)
register("mean", functools.partial(_stats, moments="m"))
register("var", functools.partial(_stats, moments="v"))
register("std", lambda *args, **kwargs: np.sqrt(_stats(*args, moments="v", **kwargs)))
register("median", lambda dist, *args, **kwargs: evaluate("ppf", dist, 0.5, *args, **kwargs))
for _form in _moment, _entropy, _support, _interval, _expect, _nnlf, _rvs:
    register(_form.__name__[1:], _form)
table.register(stats.rv_continuous.fit, functools.partial(_refused, "fit"))
table.register(stats.rv_discrete.expect, functools.partial(_refused, "expect"))
