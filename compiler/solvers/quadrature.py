"""Adaptive Gauss-Kronrod quadrature, and the derivatives of an integral.

Each piece of the range is mapped onto [0, 1], so that limits are parameters of the integrand like any other.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.calls import Fields, Problem
from gradfuse.compiler.solvers.functions import (
    EPSILON,
    Derivative,
    Function,
    as_reals,
    from_reals,
    held,
    mapped,
    staged,
)
from gradfuse.compiler.solvers.linear import FAILED, doubted
from gradfuse.compiler.solvers.switches import across, crossings, switches_of
from gradfuse.compiler.tracing.define import asarray

_WHOLE = 1 << 44  # a piece's length, in the narrowest intervals
_LEAST_SHARE = 1 / 64  # of the tolerance, that any interval may use
_GRADED = _WHOLE // 16  # a narrower interval at a piece's end has its nodes drawn toward that, in case it is singular
_UNPROBED = _WHOLE // 1024
_MOST_INTERVALS = 2000  # for a derivative, unless SciPy is allowed more


class _Rule(NamedTuple):
    """On [0, 1]. `errors` are the Kronrod weights less the Gauss weights."""

    nodes: Array
    weights: Array
    errors: Array


@functools.cache
def _kronrod(n: int) -> _Rule:
    """The further nodes are the roots of a polynomial that is orthogonal, under Legendre's n-th, to all lower ones."""
    gauss, plain = legendre.leggauss(n)
    x, w = legendre.leggauss(2 * n + 2)
    values = legendre.legvander(x, n + 1)
    products = values[:, : n + 1].T * (w * values[:, n]) @ values
    further = legendre.legroots([*np.linalg.solve(products[:, :-1], -products[:, -1]), 1])
    nodes = np.sort(np.concatenate([gauss, further]))
    weights = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, np.eye(2 * n + 1)[0])
    return _Rule((nodes + 1) / 2, weights, weights - np.insert(plain / 2, np.arange(n + 1), 0))


class _Sums(NamedTuple):
    """By row: the integrals, the error, the integral of the magnitude, and whether the error is only a guess."""

    total: Array
    error: Array
    size: Array
    saturated: Array


def _norm(x: Array) -> Array:
    return abs(x[..., 0]) if x.shape[-1] == 1 else np.sqrt(np.sum(x * x, -1))


def _sums(rule: _Rule, values: Array) -> _Sums:
    """`values` has axes for the node, the row and the element. The estimate of the error is QUADPACK's."""
    weights = rule.weights[:, None, None]
    total, size = np.sum(weights * values, 0), _norm(np.sum(weights * abs(values), 0))
    spread, raw = _norm(np.sum(weights * abs(values - total), 0)), _norm(np.sum(rule.errors[:, None, None] * values, 0))
    ratio = np.minimum(np.where(spread == 0, 0, 200 * raw / spread), 1)
    return _Sums(total, np.maximum(spread * ratio * np.sqrt(ratio), 50 * EPSILON * size), size, ratio == 1)


def _nodes(rule: _Rule, start: Array, width: Array, graded: bool) -> tuple[Array, Array]:
    """An interval's nodes in its piece, and how much each stretches the rule."""
    low, part, stretch = start % _WHOLE, rule.nodes, 1.0
    if graded:
        first, last = (width <= _GRADED) & (low == 0), (width <= _GRADED) & (low + width == _WHOLE)
        stretch = np.where(first, 4 * part**3, np.where(last, 4 * (1 - part) ** 3, 1))
        part = np.where(first, part**4, np.where(last, 1 - (1 - part) ** 4, part))
    return (low + width * part) / _WHOLE, stretch * width / _WHOLE * np.ones_like(rule.nodes)


@staged
def _partition(
    sums: Callable[[Array, Array], _Sums],
    jumps: Callable[[Array, Array], Array],
    goal: Callable[[_Sums], Array],
    shape: tuple[int, int, int],
    most: int,
) -> tuple[_Sums, Array]:
    """Halve each interval until it is accurate, from left to right, which needs no stack. Past `most`, none is halved.

    Returns the sums, and each interval's start, width and whether it has a jump. `shape` has the number of pieces, and
    that of the rows and their elements.
    """
    total, error, size = np.zeros(shape[1:]), np.zeros(shape[1]), np.zeros(shape[1])
    start, width, count, allowed, intervals = np.int64(0), np.int64(_WHOLE), 0, np.zeros(shape[1]), []
    while start < shape[0] * _WHOLE:
        here, broken, whole = sums(start, width), jumps(start, width), width == _WHOLE
        so_far = goal(_Sums(total + here.total, error, size + here.size, False))
        allowed = np.where(whole, so_far, np.maximum(allowed, so_far))
        share = np.maximum(width / _WHOLE / shape[0], _LEAST_SHARE)
        accurate = np.all(
            (here.error <= np.maximum(share * allowed, 50 * EPSILON * here.size)) & ~(whole & here.saturated)
        )
        if (accurate & ~broken) | (width == 1) | (count >= most):
            intervals.append(np.stack([start, width, np.where(broken & (width == 1), 1, 0)]))
            total, error, size = total + here.total, error + here.error, size + here.size
            start, count = start + width, count + 1
            width = np.minimum(start & -start, _WHOLE)
        else:
            width = width // 2
    return _Sums(total, error, size, count >= most), np.array(intervals)


@dataclasses.dataclass(frozen=True, eq=False)
class Integral(Problem):
    """`edges` are the limits, with any break points between. `unbounded` says that one is known to be infinite."""

    function: Function
    edges: Array
    epsabs: Array
    epsrel: Array
    most: int
    unbounded: bool
    is_plain: bool  # it has no option that only SciPy knows

    reads: ClassVar[tuple[str, ...]] = ("x",)

    @property
    def _rule(self) -> _Rule:
        return _kronrod(7 if self.unbounded else 10)

    def _integrand(self) -> Function:
        """Of the number of a piece, and the part of the way through it."""

        def integrand(piece: Array, part: Array) -> Array:
            a, b = self.edges[piece], self.edges[piece + 1]
            outward, finite = np.where(np.isinf(b), np.sign(b), np.sign(a)), np.isfinite(a) & np.isfinite(b)
            near, span = np.where(np.isinf(a), b, a), np.where(finite, b, 0) - np.where(finite, a, 0)
            x = near + np.where(finite, span * part, outward * (1 - part) / part)
            return as_reals(self.function(x)) * np.where(finite, span, np.where(a < b, 1, -1) / (part * part))

        return Function.of(integrand, np.int64(0), 0.5)

    def _values(self, integrand: Callable[[Array, Array], Array], start: Array, width: Array, graded: bool) -> Array:
        parts, stretch = _nodes(self._rule, start, width, graded)
        values = mapped(lambda part: integrand(start // _WHOLE, part), asarray(parts)) * stretch[:, None, None]
        return np.where(np.isfinite(values), values, 0) if graded else values  # a node may round onto a singular end

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if not self.is_plain:
            return None
        integrand, like = self._integrand(), self.function.graph.outputs[0].type

        def sums(start: Array, width: Array) -> _Sums:
            return _sums(self._rule, self._values(lambda *at: integrand(*at)[None], start, width, False))

        def goal(found: _Sums) -> Array:
            return np.maximum(self.epsabs, self.epsrel * _norm(found.total))

        # Near its limit, it is for SciPy to say whether that is passed.
        shape = self.edges.shape[0] - 1, 1, integrand.graph.outputs[0].shape[0]
        found = _partition(sums, lambda *_: np.False_, goal, shape, self.most // 2)[0]
        converged = np.all(found.error <= goal(found)) & ~found.saturated
        return converged, {"x": from_reals(found.total[0], like), "error": found.error[0]}

    def _chosen(
        self, integrand: Function, switches: Function | None, derivative: Derivative
    ) -> tuple[_Sums, Array, Array]:
        """Intervals that are accurate for the integral and for its derivative in one direction, and the tolerance."""
        both = derivative.probed(integrand)

        def jumps(start: Array, width: Array) -> Array:
            if switches is None:
                return np.False_
            return np.any(
                crossings(*(held(switches)(start // _WHOLE, (start % _WHOLE + x) / _WHOLE) for x in (0, width)))
            )

        def sums(start: Array, width: Array) -> _Sums:
            # A limit and a singular point at it may move together, which the direction cannot know.
            at_end = (width <= _UNPROBED) & ((start % _WHOLE == 0) | ((start + width) % _WHOLE == 0))
            values = self._values(lambda *at: np.stack(both(*at)), start, width, True)
            return _sums(self._rule, np.where(at_end & np.array([[False], [True]]), 0, values))

        def goal(found: _Sums) -> Array:
            return held(np.maximum(self.epsabs, np.maximum(self.epsrel, 1e-13) * found.size))

        shape = self.edges.shape[0] - 1, 2, integrand.graph.outputs[0].shape[0]
        found, intervals = _partition(sums, jumps, goal, shape, max(self.most, _MOST_INTERVALS))
        return found, intervals, goal(found)

    @staged
    def _summed(self, integrand: Function, switches: Function | None, intervals: Array, order: int) -> Array:
        total = np.zeros(integrand.graph.outputs[0].shape, like=intervals)
        for interval in intervals:
            start, width = interval[0], interval[1]
            if switches is not None and interval[2] > 0:
                total = total + _across(integrand, switches, start, np.zeros_like(total), order)
            else:
                values = self._values(lambda *at: integrand(*at)[None], start, width, True)
                total = total + np.sum(self._rule.weights[:, None] * values[:, 0], 0)
        return total

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        integrand = self._integrand()
        if not any(map(derivative.moves, integrand.captures)):
            return {"x": found["x"]}
        switches = switches_of(integrand, derivative, (False, False))
        sums, intervals, goal = self._chosen(integrand, switches, derivative)
        slack = 100 * goal + 1e-6 * sums.size
        agrees = _norm(sums.total[0] - as_reals(found["x"])) <= slack[0]
        total = self._summed(integrand, switches, intervals, derivative.order)
        return {"x": from_reals(doubted(total, {FAILED: ~(agrees & np.all(sums.error <= slack))}), found["x"])}


def _across(integrand: Function, switches: Function, start: Array, nothing: Array, order: int) -> Array:
    piece, part, later = start // _WHOLE, start % _WHOLE / _WHOLE, (start % _WHOLE + 1) / _WHOLE

    def rates(part: Array, _: Array) -> Array:
        value = integrand(piece, part)
        return np.where(np.isfinite(value), value, 0)

    return across(rates, lambda part, _: switches(piece, part), part, nothing, later, nothing, order)
