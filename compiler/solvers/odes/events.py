"""Events, for our own solvers: which steps have one, and where."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import Function, Record, staged
from gradfuse.compiler.solvers.odes.marching import Steps, Verdict, Watch
from gradfuse.compiler.tracing.define import full


@dataclasses.dataclass(frozen=True, eq=False)
class Event(Record):
    """The solve ends at its `most`-th time."""

    function: Function
    direction: float
    most: float


class Events(Watch):
    """A step's notes say which events it has."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events, self.notes = events, len(events)
        self._directions, self._most = np.array([(event.direction, event.most) for event in events], float).T

    def start(self, t: Array, y: Array) -> tuple[Array, Array]:
        """Each event's value, and how often it has happened."""
        return np.stack([event.function(t, y) for event in self._events]), np.zeros(self.notes)

    def judge(self, memory: tuple[Array, Array], t: Array, later: Array, y: Array) -> Verdict:
        (before, counts), after = memory, self.start(later, y)[0]
        rises, falls = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
        has = np.where((rises & (self._directions >= 0)) | (falls & (self._directions <= 0)), 1.0, 0.0)
        return Verdict((after, counts + has), True, np.any(counts + has >= self._most), tuple(has))


@staged
def times_of(event: Event, steps: Steps, which: Array, state: Callable[[Array, Array], Array]) -> Array:
    """The event's time in each of these steps, by bisection to the last bit. `state` takes a step and a time."""
    found = full(which.shape, 0.0)
    for i in range(which.shape[0]):
        step = which[i]
        low, high = steps.starts[step], steps.ends[step]
        first, middle = np.sign(event.function(low, state(step, low))), (low + high) / 2
        while (first != 0) & (low < middle) & (middle < high):
            same = np.sign(event.function(middle, state(step, middle))) == first
            low, high = np.where(same, middle, low), np.where(same, high, middle)
            middle = (low + high) / 2
        found[i] = np.where(first == 0, low, high)
    return found
