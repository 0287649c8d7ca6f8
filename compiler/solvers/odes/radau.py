"""The three-stage Radau IIA method for stiff problems, after Hairer and Wanner, section IV.8."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import EPSILON, NO, YES, Derivative, Function, staged
from gradfuse.compiler.solvers.linear import corrected, linear
from gradfuse.compiler.solvers.matrices import Matrices
from gradfuse.compiler.solvers.odes.marching import (
    MOST_GROWTH,
    MOST_SHRINKING,
    SAFETY,
    Attempt,
    Rates,
    System,
    rms,
    within,
)
from gradfuse.compiler.tracing.define import full

_MOST_ITERATIONS = 6
_FOLLOWED = 0.3  # a last change to a derivative, in tolerances, that cannot mislead the error control
_TIMES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
_ERRORS = np.array([-13 - 7 * 6**0.5, -13 + 7 * 6**0.5, -1]) / 3
_POWERS = _TIMES[:, None] ** np.arange(1, 4)
_POLYNOMIAL = np.linalg.inv(_POWERS)
_WEIGHTS = _POWERS / np.arange(1, 4) @ np.linalg.inv(_POWERS / _TIMES[:, None])


def _decoupling() -> Array:
    """The basis in which the stages' equations fall into a real system and a complex one."""
    values, vectors = np.linalg.eig(_WEIGHTS)
    real, paired = (vectors[:, i] / vectors[2, i] for i in (np.argmin(abs(values.imag)), np.argmax(values.imag)))
    return np.stack([real.real, paired.real, paired.imag], 1)


_BASIS = _decoupling()
_TO_BASIS = np.linalg.inv(_BASIS)
_BLOCKS = _TO_BASIS @ np.linalg.inv(_WEIGHTS) @ _BASIS


class _Factors(NamedTuple):
    jacobian: Array
    real: Array
    paired: Array  # the complex system as a real one
    h: Array  # that they were factorised for, or 0 if they are to be made anew

    @staticmethod
    def of(system: System, slopes: Array, h: Array) -> _Factors:
        blocks, factored = -slopes[..., None, None], system.matrices.factored
        return _Factors(
            slopes, factored(blocks, _BLOCKS[:1, :1] / h), factored(blocks * np.eye(2), _BLOCKS[1:, 1:] / h), h
        )

    def solved(self, system: System, b: Array) -> Array:
        return system.matrices.solved(self.real, b.reshape(-1, system.unknowns)).reshape(b.shape)

    def all_solved(self, system: System, b: Array) -> Array:
        pairs = system.matrices.solved(self.paired, b[1:].T.reshape(-1, 2 * system.unknowns)).reshape(-1, 2)
        return np.concatenate([self.solved(system, b[:1]), pairs.T])


class _Last(NamedTuple):
    """The last step that was accepted. Before the first, h is 0."""

    t: Array
    h: Array
    tried: Array  # its first h
    error: Array
    y: Array
    polynomial: Array


class _Memory(NamedTuple):
    factors: _Factors
    last: _Last
    stale: Array  # the Jacobian is to be made anew
    current: Array  # it was made at this step's start
    rejected: Array
    tried: Array  # this step's first h, or 0


@staged
def _at_stages(function: Rates, t: Array, h: Array, states: Array) -> Array:
    return np.array([function(t + part * h, state) for part, state in zip(_TIMES, states)])


@staged
def _collocate(system: System, t: Array, y: Array, h: Array, moves: Array, factors: _Factors) -> tuple[Array, ...]:
    """Simplified Newton iteration for how far each stage is from y. Also its count, its rate and its success."""
    rtol = np.min(system.rtol)
    goal, scale = np.maximum(10 * EPSILON / rtol, np.minimum(0.03, np.sqrt(rtol))), system.scale(y, y)
    decoupled, before, rate = _TO_BASIS @ moves, np.float64(np.inf), np.float64(0)
    count, hopeful, settled, done, n = 0, YES, NO, NO, system.unknowns
    extra = 0  # iterations for the state's further copies, which can only follow the first
    while hopeful & ~done & (extra < _MOST_ITERATIONS):
        change = factors.all_solved(
            system, _TO_BASIS @ _at_stages(system.rates, t, h, y + moves) - _BLOCKS @ decoupled / h
        )
        if settled:
            extra += 1
        else:
            size = rms(change[:, :n] / scale[:n])
            rate, before, count = size / before, size, count + 1
            hopeful = (rate < 1) & (rate ** (1.0 + _MOST_ITERATIONS - count) / (1 - rate) * size <= goal)
            settled = hopeful & ((size == 0) | ((count > 1) & (rate / (1 - rate) * size < goal)))
        done = settled if y.shape[0] == n else settled & (rms(change / scale) < _FOLLOWED)
        decoupled = decoupled + change
        moves = _BASIS @ decoupled
    return moves, count + extra // 2, rate, done


def _stage_solve(
    _: Derivative, b: Array, transposed: bool, rates: Function, matrices: Matrices, t: Array, h: Array, states: Array
) -> Array:
    slopes = _at_stages(lambda t, y: matrices.jacobian(lambda x: rates(t, x), y), t, h, states)
    factors = matrices.factored(-h * _WEIGHTS * np.moveaxis(slopes, 0, -1)[..., None, :], np.eye(3), transposed)
    return matrices.solved(factors, b.T.reshape(-1)).reshape(-1, 3).T


class Radau:
    error_order, degree, inner, is_implicit = 3, 3, 3, True

    def start(self, system: System, y: Array) -> _Memory:
        zero = np.float64(0)
        blanks = _Factors(*(full(x.shape, 0.0) for x in _Factors.of(system, system.jacobian(y[0], y), y[0])))
        last = _Last(zero, zero, zero, zero, y, full((3, y.shape[0]), 0.0))
        return _Memory(blanks, last, YES, NO, NO, zero)

    @staged
    def attempt(self, system: System, t: Array, y: Array, rates: Array, h: Array, memory: _Memory) -> Attempt:
        factors, last, stale, current, rejected, tried = memory
        tried = np.where(tried > 0, tried, h)
        if stale | ~(abs(h - factors.h) < 0.19 * factors.h):
            factors = _Factors.of(system, system.jacobian(t, y) if stale else factors.jacobian, h)
        part = ((t + h * _TIMES - last.t) / last.h)[:, None]
        ahead = last.y - y + part * (last.polynomial[0] + part * (last.polynomial[1] + part * last.polynomial[2]))
        moves, count, rate, converged = _collocate(system, t, y, h, np.where(h < 20 * last.h, ahead, 0), factors)
        after, excess = y + moves[-1], _ERRORS @ moves / h
        scale, errors = system.scale(y, after), factors.solved(system, rates + excess)
        if converged & rejected & (rms(errors / scale) > 1):  # the first estimate is too large for stiff parts
            errors = factors.solved(system, system.rates(t, y + errors) + excess)
        error, polynomial = rms(errors / scale), _POLYNOMIAL @ moves
        accepted = converged & (error <= 1)

        trend = np.where((last.h > 0) & (error > 0), h / last.tried * (last.error / error) ** 0.25, 1)
        safety = SAFETY * (2 * _MOST_ITERATIONS + 1) / (2 * _MOST_ITERATIONS + count)
        factor = within(safety * np.minimum(1, trend) * error**-0.25, MOST_SHRINKING, MOST_GROWTH)
        current = current | stale
        stale = np.where(converged, accepted & (count > 2) & (rate > 1e-3), ~current)
        reuses = accepted & ~stale & (factor < 1.2)
        factor = np.where(converged, np.where(reuses, 1, factor), np.where(current, 0.5, 1))
        if accepted:
            last, rates = _Last(t, h, tried, error, y, polynomial), system.rates(t + h, after)
        factors = _Factors(factors.jacobian, factors.real, factors.paired, np.where(reuses, factors.h, 0))
        memory = _Memory(
            factors, last, stale, current & ~accepted, ~accepted & (rejected | converged), np.where(accepted, 0, tried)
        )
        return Attempt(accepted, after, rates, polynomial, y + moves, h * factor, memory)

    def replayed(
        self, rates: Function, matrices: Matrices, t: Array, y: Array, h: Array, inner: Array, order: int
    ) -> Array:
        def residual(states: Array) -> Array:
            return states - y - h * (_WEIGHTS @ _at_stages(rates, t, h, states))

        return corrected(residual, inner, linear(_stage_solve, rates, matrices, t, h, inner), order)[-1]


RADAU = Radau()
