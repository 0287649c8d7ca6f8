"""The derivatives of an ODE's solution: those of steps that are chosen for them, and then held fixed.

The solver's own steps would not do, since a state at rest allows long steps while its derivatives change quickly.
So one integration, whose error control also covers the derivative in one direction, chooses the steps, and a second,
which is an ordinary loop over those, is differentiated.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import (
    EPSILON,
    Derivative,
    Function,
    Record,
    held,
    probe,
    staged,
    valued,
)
from gradfuse.compiler.solvers.linear import doubted
from gradfuse.compiler.solvers.matrices import Matrices
from gradfuse.compiler.solvers.odes.marching import Keep, Method, Steps, System, Verdict, Watch, march
from gradfuse.compiler.solvers.odes.radau import RADAU
from gradfuse.compiler.solvers.odes.runge_kutta import RK45, WARY_RK45
from gradfuse.compiler.solvers.plans import later
from gradfuse.compiler.solvers.switches import across, crossings, switches_of, troubles
from gradfuse.compiler.tracing.define import full

_MOST_CROSSINGS = 20  # with no step to speak of between them, past which a solution is taken to slide along a switch
_LEAST_ATOL = 1e-14  # for a derivative, which may well be 0 throughout


@dataclasses.dataclass(frozen=True, eq=False)
class Flow(Record):
    """A real problem that runs forward in time. If `stiff` is None, that is found out on the way."""

    rates: Function
    t: Array
    y: Array
    rtol: Array
    atol: Array
    longest: Array
    stiff: bool | None
    matrices: Matrices

    def system(self) -> System:
        n, rates = self.y.shape[0], self.rates

        def jacobian(t: Array, y: Array) -> Array:
            return self.matrices.jacobian(lambda x: rates(t, x), y[:n])

        return System(rates, jacobian, self.matrices, n, self.rtol, self.atol, self.longest)

    def probed(self, derivative: Derivative) -> tuple[System, Array]:
        """The system of the state and its derivative in one direction, and its first state."""
        fixed, n, both = held(self), self.y.shape[0], derivative.probed(self.rates, 1)

        def rates(t: Array, state: Array) -> Array:
            return np.concatenate(both(t, state[:n], state[n:]))

        first = probe(fixed.y, -1) if derivative.moves(self.y) else np.zeros_like(fixed.y)
        rtol, atol = (x + np.zeros_like(first) for x in (fixed.rtol, fixed.atol))
        tolerances: dict[str, Array] = {
            "rtol": np.concatenate([rtol, rtol]),
            "atol": np.concatenate([atol, np.maximum(atol, _LEAST_ATOL)]),
        }
        return fixed.system()._replace(rates=rates, **tolerances), np.concatenate([fixed.y, first])


class _Bracket(NamedTuple):
    sides: Array
    y: Array
    beyond: Array  # a time by which a switch has been crossed, or inf
    width: Array  # of the step that may cross it
    count: Array


class _Bisection(Watch):
    """Closes in on each switch, until the step across it is all but empty."""

    notes = 1

    def __init__(self, switches: Function, flow: Flow, method: Method) -> None:
        self._rates = None if method.is_implicit else flow.rates
        self._switches, self._share = switches, np.maximum(1e-3 * np.min(flow.rtol), 1e-12)

    def start(self, t: Array, y: Array) -> _Bracket:
        return _Bracket(self._switches(t, y), y, np.float64(np.inf), np.float64(0), np.int64(0))

    def limit(self, memory: _Bracket, t: Array) -> Array:
        return np.where(memory.beyond - t > memory.width, (t + memory.beyond) / 2, memory.beyond)

    def judge(self, memory: _Bracket, t: Array, later: Array, y: Array) -> Verdict:
        sides, fresh = self._switches(later, y), np.maximum(self._share * (later - t), 8 * EPSILON * abs(later))
        crosses, width = np.any(crossings(memory.sides, sides)), np.where(memory.beyond < np.inf, memory.width, fresh)
        # An explicit step's stages may cross and turn back.
        ahead = self._switches(later, memory.y + (later - t) * self._rates(t, memory.y)) if self._rates else sides
        keeps = ~(crosses | np.any(crossings(memory.sides, ahead))) | (later - t <= width)
        beyond = np.where(keeps, np.where(crosses | (later >= memory.beyond), np.inf, memory.beyond), later)
        sides, y = np.where(keeps, sides, memory.sides), np.where(keeps, y, memory.y)
        count = np.where(keeps & (later - t > 100 * width), 0, memory.count + (keeps & crosses))
        memory = _Bracket(sides, y, beyond, width, count)
        return Verdict(memory, keeps, memory.count > _MOST_CROSSINGS, (np.where(crosses, 1.0, 0.0),))


@staged
def _replayed(method: Method, flow: Flow, switches: Function | None, steps: Steps, stops: Array, order: int) -> Array:
    """Each step writes to the row of the stop that it heads for, so the last to do so has landed on it."""
    y, n = flow.y, flow.y.shape[0]
    found = full((stops.shape[0], n), 0.0) + y
    rows: Array = np.searchsorted(stops, steps.ends)
    for i, (t, end, row) in enumerate(zip(steps.starts, steps.ends, rows)):
        states: Array = steps.kept[i].reshape(-1, n) if method.is_implicit or switches is not None else None
        if states is not None:  # so that the solve need not be repeated, and each switch is on the same side
            y = valued(states[0], y)
        if switches is not None and steps.notes[i, 0] > 0:
            y = across(flow.rates, switches, t, y, end, states[-1], order)
        else:
            y = method.replayed(flow.rates, flow.matrices, t, y, end - t, None if states is None else states[1:], order)
        found[row] = y
    return found


@staged
def _doubts(derivative: Derivative, flow: Flow, steps: Steps) -> dict[str, Array]:
    found, n = full(2, False), flow.y.shape[0]
    for i in np.flatnonzero(steps.notes[:, 0] > 0):
        states = steps.kept[i].reshape(-1, n)
        found = found | troubles(derivative, flow.rates, steps.starts[i], states[0], steps.ends[i], states[-1])
    return {
        "two jumps that move apart happen at the same time": found[0],
        "the solution slides along a switch": found[1],
    }


def _by(method: Method, derivative: Derivative, flow: Flow, stops: Array) -> tuple[Array, Array]:
    switches, n = switches_of(flow.rates, derivative, (False, True)), flow.y.shape[0]
    watch = Watch() if switches is None else _Bisection(held(switches), held(flow), method)
    states = Keep((1 + method.inner) * n, lambda y, step: [y[:n], step.inner[:, :n]])
    keep = states if method.is_implicit or switches is not None else Keep()
    system, first = flow.probed(derivative)
    steps = march(method, system, (flow.t, first, None), stops, watch, keep)
    found = _replayed(method, flow, switches, steps, stops, derivative.order)
    short = np.max(steps.ends, initial=-np.inf) < np.where(stops[-1] > flow.t, stops[-1], -np.inf)
    doubts = {"the derivative's own integration has failed": short & ~steps.gave_up}
    return doubted(found, doubts | ({} if switches is None else _doubts(derivative, flow, steps))), steps.gave_up


def _stiffly(derivative: Derivative, flow: Flow, stops: Array) -> Array:
    return _by(RADAU, derivative, flow, stops)[0]


@staged
def states_at(derivative: Derivative, flow: Flow, stops: Array) -> Array:
    """Rows that have the derivatives of the states at these sorted times. Of equal times, only the first has."""
    methods: dict[bool | None, Method] = {True: RADAU, False: RK45, None: WARY_RK45}
    found, gave_up = _by(methods[flow.stiff], derivative, flow, stops)
    if flow.stiff is None and gave_up:
        found = later(_stiffly, [found.node.type], flow, stops)[0]
    return found
