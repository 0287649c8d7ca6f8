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
from gradfuse.compiler.tracing.define import asarray, full
from gradfuse.compiler.tracing.trace import current

_WHOLE = 1 << 44  # a piece's length, in the narrowest intervals
_LEAST_SHARE = 1 / 64  # of the tolerance, that any interval may use
_GRADED, _UNPROBED, _FINEST = _WHOLE >> 4, _WHOLE >> 10, _WHOLE >> 18  # widths from which an end is treated apart
_HALVED, _PLAIN, _JUMP = range(3)  # what becomes of an interval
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


class _Interval(NamedTuple):
    """Pieces lie end to end, each of length `_WHOLE`."""

    start: Array
    width: Array

    @property
    def piece(self) -> Array:
        return self.start // _WHOLE

    def at(self, share: Array) -> Array:
        """The part of the way through the piece."""
        return (self.start % _WHOLE + self.width * share) / _WHOLE

    def ends(self, widest: int) -> tuple[Array, Array]:
        """Whether it is this narrow and at the start of its piece, and whether at the end."""
        narrow = self.width <= widest
        return narrow & (self.start % _WHOLE == 0), narrow & ((self.start + self.width) % _WHOLE == 0)


class _Findings(NamedTuple):
    sums: _Sums
    has_jump: Array = False
    is_finest: Array = False  # rounding would spoil a narrower one


@staged
def _partition(
    examine: Callable[[_Interval], _Findings],
    goal: Callable[[Array, Array], Array],
    shape: tuple[Array, ...],
    most: int,
) -> tuple[_Sums, Array]:
    """Halve each interval until it is accurate, from left to right, which needs no stack. Past `most`, none is halved.

    Returns the sums, and each interval's start, width and fate. `goal` takes a total and a size, and
    `shape` has the number of pieces, and that of the rows and their elements.
    """
    total, error, size = np.zeros(shape[1:]), np.zeros(shape[1]), np.zeros(shape[1])
    start, width, count, allowed, intervals = np.int64(0), np.int64(_WHOLE), 0, np.zeros(shape[1]), []
    while start < shape[0] * _WHOLE:
        (here, has_jump, is_finest), whole = examine(_Interval(start, width)), width == _WHOLE
        allowed = np.maximum(np.where(whole, 0, allowed), goal(total + here.total, size + here.size))
        share = np.maximum(width / _WHOLE / shape[0], _LEAST_SHARE)
        small = here.error <= np.maximum(share * allowed, 50 * EPSILON * here.size)
        accurate = is_finest | np.all(small & ~(whole & here.saturated))
        taken = (accurate & np.logical_not(has_jump)) | (width == 1) | (count >= most)
        intervals.append(
            np.stack([start, width, np.where(taken, np.where(has_jump & (width == 1), _JUMP, _PLAIN), _HALVED)])
        )
        if taken:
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
        """Of the number of a piece, and the part of the way through it. An infinite limit is at 0."""

        def integrand(piece: Array, part: Array) -> Array:
            a, b = self.edges[piece], self.edges[piece + 1]
            outward, finite = np.where(np.isinf(b), np.sign(b), np.sign(a)), np.isfinite(a) & np.isfinite(b)
            near, span = np.where(np.isinf(a), b, a), np.where(finite, b, 0) - np.where(finite, a, 0)
            far = np.where(finite, 0, 1 / part)
            x = near + np.where(finite, span * part, outward * (far - 1))
            return as_reals(self.function(x)) * np.where(finite, span, np.where(a < b, 1, -1) * far * far)

        return Function.of(integrand, np.int64(0), 0.5)

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if not self.is_plain:
            return None
        integrand, like = self._integrand(), self.function.graph.outputs[0].type

        def examine(interval: _Interval) -> _Findings:
            values = mapped(lambda part: integrand(interval.piece, part)[None], interval.at(self._rule.nodes))
            return _Findings(_sums(self._rule, values * (interval.width / _WHOLE)))

        def goal(total: Array, size: Array) -> Array:
            return np.maximum(self.epsabs, self.epsrel * _norm(total))

        # Near its limit, it is for SciPy to say whether that is passed.
        shape = self.edges.shape[0] - 1, 1, integrand.graph.outputs[0].shape[0]
        found = _partition(examine, goal, shape, self.most // 2)[0]
        converged = np.all(found.error <= goal(found.total, found.size)) & ~found.saturated
        return converged, {"x": from_reals(found.total[0], like), "error": found.error[0]}

    def _is_exact(self, interval: _Interval) -> Array:
        """Whether nodes can come as near to the piece's start as they like, with no rounding."""
        a, b = held(self.edges)[interval.piece], held(self.edges)[interval.piece + 1]
        return (a == 0) | np.isinf(a) | np.isinf(b)

    def _graded(self, integrand: Callable[[Array, Array], Array], interval: _Interval) -> Array:
        """The values for the rule. At an end of the piece, which may be singular, the nodes are drawn toward it."""
        (first, last), nodes = interval.ends(_GRADED), self._rule.nodes
        form = np.where(first, np.where(self._is_exact(interval), 1, 2), np.where(last, 3, 0))
        shares = asarray(np.stack([nodes, nodes**6, nodes**2, 1 - (1 - nodes) ** 2]))[form]
        stretch = asarray(np.stack([nodes**0, 6 * nodes**5, 2 * nodes, 2 * (1 - nodes)]))[form]
        values = mapped(lambda part: integrand(interval.piece, part), interval.at(shares))
        return np.where(np.isfinite(values), values, 0) * (stretch * (interval.width / _WHOLE))[:, None, None]

    def _goal(self, total: Array, size: Array) -> Array:
        return held(np.maximum(self.epsabs, np.maximum(self.epsrel, 1e-13) * size))

    def _chosen(self, integrand: Function, switches: Function | None, derivative: Derivative) -> tuple[_Sums, Array]:
        """Intervals that are accurate for the integral, and for its derivative in one direction."""
        both, sides = derivative.probed(integrand), held(switches)

        def examine(interval: _Interval) -> _Findings:
            # A limit and a singular point at it may move together, which the direction cannot know.
            unprobed = np.logical_or(*interval.ends(_UNPROBED)) & np.array([[False], [True]])
            values = np.where(unprobed, 0, self._graded(lambda *at: np.stack(both(*at)), interval))
            jumps = sides is not None and np.any(crossings(*(sides(interval.piece, interval.at(x)) for x in (0, 1))))
            first, last = interval.ends(_FINEST)
            return _Findings(_sums(self._rule, values), jumps, last | (first & ~self._is_exact(interval)))

        most = max(self.most, _MOST_INTERVALS) * (1 if sides is None else _WHOLE.bit_length())  # each takes that many
        return _partition(examine, self._goal, (self.edges.shape[0] - 1, 2, *integrand.graph.outputs[0].shape), most)

    def _over(self, integrand: Function, interval: _Interval) -> Array:
        with current().checkpointed():  # most integrals have one interval, and a tape for it costs more than it saves
            values = self._graded(lambda *at: integrand(*at)[None], interval)
            return np.sum(self._rule.weights[:, None] * values[:, 0], 0)

    @staged
    def _summed(self, integrand: Function, switches: Function | None, intervals: Array, order: int) -> Array:
        total = full(integrand.graph.outputs[0].shape, 0.0)
        for row in intervals:
            interval = _Interval(row[0], row[1])
            if switches is not None and row[2] == _JUMP:
                total = total + _across(integrand, switches, interval, np.zeros_like(total), order)
            elif row[2] == _PLAIN:
                total = total + self._over(integrand, interval)
        return total

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        integrand = self._integrand()
        if not any(map(derivative.moves, integrand.captures)):
            return {"x": found["x"]}
        switches = switches_of(integrand, derivative, (False, False))
        sums, intervals = self._chosen(integrand, switches, derivative)
        slack = 100 * self._goal(sums.total, sums.size) + 1e-6 * sums.size
        agrees = _norm(sums.total[0] - as_reals(found["x"])) <= slack[0]
        total = self._summed(integrand, switches, intervals, derivative.order)
        return {"x": from_reals(doubted(total, {FAILED: ~(agrees & np.all(sums.error <= slack))}), found["x"])}


def _across(integrand: Function, switches: Function, interval: _Interval, nothing: Array, order: int) -> Array:
    def rates(part: Array, _: Array) -> Array:
        value = integrand(interval.piece, part)
        return np.where(np.isfinite(value), value, 0)

    def sides(part: Array, _: Array) -> Array:
        return switches(interval.piece, part)

    return across(rates, sides, interval.at(0), nothing, interval.at(1), nothing, order)
