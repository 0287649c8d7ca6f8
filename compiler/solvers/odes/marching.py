"""Adaptive steps, by any method. States are flat and real, and time runs forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import EPSILON, NO, YES, Function, staged, traced_once
from gradfuse.compiler.solvers.matrices import Matrices
from gradfuse.compiler.tracing.define import full

Rates = Callable[[Array, Array], Array]

SAFETY, MOST_SHRINKING, MOST_GROWTH = 0.9, 0.2, 10.0


class System(NamedTuple):
    """A state is one or more copies of the unknowns, end to end. `jacobian` is the first's, and serves for all."""

    rates: Rates
    jacobian: Rates
    matrices: Matrices
    unknowns: int
    rtol: Array
    atol: Array
    longest: Array

    def scale(self, y: Array, after: Array) -> Array:
        return self.atol + np.maximum(abs(y), abs(after)) * self.rtol


class Attempt(NamedTuple):
    accepted: Array
    y: Array
    rates: Array
    polynomial: Array  # within the step, the state has moved by the sum of row k times (the part done) ** (k + 1)
    inner: Array  # the states that differentiating the step needs, as rows; the last is y
    h: Array  # to try next
    memory: Any
    gives_up: Array = False


class Method(Protocol):
    error_order: int
    is_implicit: bool
    degree: int  # of its polynomial
    inner: int  # rows

    def start(self, system: System, y: Array) -> Any:
        """What it remembers from one attempt to the next."""

    def attempt(self, system: System, t: Array, y: Array, rates: Array, h: Array, memory: Any) -> Attempt: ...

    def replayed(
        self, rates: Function, matrices: Matrices, t: Array, y: Array, h: Array, inner: Array, order: int
    ) -> Array:
        """An accepted step, with its derivatives up to this order."""


class Verdict(NamedTuple):
    memory: Any
    keeps: Array
    halts: Array
    notes: tuple[Array, ...]  # for the step's row


class Watch:
    """What has a say in steps that are accurate enough."""

    notes = 0

    def start(self, t: Array, y: Array) -> Any:
        return ()

    def limit(self, memory: Any, t: Array) -> Array:
        return np.inf

    def judge(self, memory: Any, t: Array, later: Array, y: Array) -> Verdict:
        return Verdict(memory, True, False, ())


class Keep(NamedTuple):
    """What is kept of a step, from its first state: `size` numbers in all.

    With `times`, only the steps that hold one of those, or that have a note, are kept.
    """

    size: int = 0
    of: Callable[[Array, Attempt], list[Array]] = lambda y, step: []
    times: Array | None = None

    def parts(self, y: Array, step: Attempt) -> list[Array]:
        return [x.ravel() for x in self.of(y, step)]

    def is_due(self, t: Array, later: Array, notes: tuple[Array, ...]) -> Array:
        if self.times is None:
            return YES
        return (np.searchsorted(self.times, later, "right") > np.searchsorted(self.times, t)) | (sum(notes) > 0)


class Steps(NamedTuple):
    """A row for each step that is kept."""

    starts: Array
    ends: Array
    counts: Array  # of the steps since the last row
    notes: Array
    kept: Array
    reached: Array  # the last stop, or where the watch has halted
    gave_up: Array


def rms(x: Array) -> Array:
    return np.sqrt(np.mean(x * x))


def within(x: Array, low: float, high: Array) -> Array:
    """NaN goes to `low`."""
    return np.where(x > low, np.minimum(x, high), low)


def first_step(method: Method, system: System, t: Array, y: Array, rates: Array, span: Array) -> Array:
    """Hairer, Nørsett and Wanner, section II.4."""
    scale = system.scale(y, y)
    size, speed = rms(y / scale), rms(rates / scale)
    h = np.minimum(np.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), span)
    change = np.maximum(speed, rms((system.rates(t + h, y + h * rates) - rates) / scale) / h)
    accurate = np.where(change > 1e-15, (0.01 / change) ** (1 / (method.error_order + 1)), np.maximum(1e-6, h * 1e-3))
    return np.minimum(np.minimum(100 * h, accurate), span)


@staged
def march(
    method: Method,
    system: System,
    start: tuple[Array, Array, Array | None],
    stops: Array,
    watch: Watch,
    keep: Keep,
) -> Steps:
    """From a time, a state and perhaps a first step, with a step that ends on each of the sorted `stops`."""
    t, y, h = start
    end, rates = stops[-1], system.rates(t, y)
    h = first_step(method, system, t, y, rates, end - t) if h is None else h
    memory, watched = method.start(system, y), watch.start(t, y[: system.unknowns])
    attempt = traced_once(lambda *at: method.attempt(system, *at), t, y, rates, h, memory)
    goes_on, halted, gave_up, rows, due = (t < end) & (h > 0), NO, NO, [], YES
    while goes_on:
        row, count, due = full((3 + watch.notes + keep.size,), 0.0), 0, NO
        while goes_on & ~due:
            h = np.minimum(h, system.longest)
            later = np.minimum(np.minimum(t + h, stops[np.searchsorted(stops, t, "right")]), watch.limit(watched, t))
            step = attempt(t, y, rates, later - t, memory)
            memory, gave_up = step.memory, gave_up | step.gives_up
            h = np.where(step.accepted & (later < t + h), np.maximum(h, step.h), step.h)  # a stop does not slow it
            if step.accepted:
                verdict = watch.judge(watched, t, later, step.y[: system.unknowns])
                watched, halted = verdict.memory, halted | verdict.halts
                if verdict.keeps:
                    count, due = count + 1, keep.is_due(t, later, verdict.notes)
                    if due:
                        row = np.concatenate([np.stack([t, later, count, *verdict.notes]), *keep.parts(y, step)])
                    t, y, rates = later, step.y, step.rates
            goes_on = (t < end) & (h > 10 * EPSILON * abs(t)) & ~halted & ~gave_up
        rows.append(row)
    table, notes = np.array(rows), 3 + watch.notes
    table = table[: table.shape[0] - np.where(due, 0, 1)]
    return Steps(
        table[:, 0], table[:, 1], table[:, 2], table[:, 3:notes], table[:, notes:], (t >= end) | halted, gave_up
    )
