"""An initial value problem, with the fields of SciPy's results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ops.control.deferred import SOLVER_STEPS
from gradfuse.compiler.solvers.calls import Fields, Problem
from gradfuse.compiler.solvers.functions import (
    NO,
    Derivative,
    Function,
    Map,
    as_reals,
    from_reals,
    held,
    mapped,
    packed,
    valued,
)
from gradfuse.compiler.solvers.linear import FAILED, doubted, tied
from gradfuse.compiler.solvers.odes.events import Event, Events, times_of
from gradfuse.compiler.solvers.odes.marching import Keep, Method, Steps, Watch, march
from gradfuse.compiler.solvers.odes.paths import Flow, states_at
from gradfuse.compiler.solvers.odes.radau import RADAU
from gradfuse.compiler.solvers.odes.runge_kutta import RK23, RK45, WARY_RK45, shifted
from gradfuse.compiler.solvers.switches import delay_of
from gradfuse.compiler.tracing.define import asarray, full

_STIFF = {"RK23": False, "RK45": False, "DOP853": False, "Radau": True, "BDF": True, "LSODA": None}
_OWN: dict[str, Method] = {"RK23": RK23, "RK45": RK45, "Radau": RADAU}
_TIGHT = 1e-6  # from this rtol down, any method gives what LSODA does
_MESSAGES = "The solver successfully reached the end of the integration interval.", "A termination event occurred."


def nodes_within(degree: int) -> Array:
    """Where each step is sampled for dense output, from 0 to 1."""
    return (1 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2


def _sample_times(knots: Array, degree: int) -> Array:
    part = nodes_within(degree)
    return (knots[:-1, None] * (1 - part) + knots[1:, None] * part).ravel()


def _merged(a: Array, b: Array) -> Array:
    """Two sorted arrays as one."""
    whole = np.concatenate([a, b])
    whole[np.arange(a.shape[0], like=a) + np.searchsorted(b, a, "left")] = a
    whole[np.arange(b.shape[0], like=b) + np.searchsorted(a, b, "right")] = b
    return whole


@dataclasses.dataclass(frozen=True, eq=False)
class InitialValue(Problem):
    """The states in "y" are rows. With no `times`, "t" holds the ends of the steps.

    For dense output, "samples" holds the states at `degree` + 1 times between each two "knots". `most` limits the
    steps from one time to the next, and then times may repeat.
    """

    rates: Function
    start: Array
    end: Array
    y: Array
    method: str
    rtol: Array
    atol: Array
    times: Array | None = None
    events: tuple[Event, ...] = ()
    longest: Array = np.inf
    first: Array | None = None
    degree: int = 0
    cuts: Array | None = None  # further knots
    most: int | None = None
    is_plain: bool = True  # it has no option that only SciPy knows

    reads: ClassVar[tuple[str, ...]] = ("t", "t_events", "knots", "status")

    @property
    def way(self) -> Array:
        return held(np.where(self.end < self.start, -1.0, 1.0))

    def square(self) -> Function | None:
        return None if _STIFF[self.method] is False else self.rates

    def _forward(self, function: Function, signed: bool = False) -> Function:
        """A function of time that runs forward and of real states."""
        way = self.way

        def forward(t: Array, y: Array) -> Array:
            value = function(way * t, from_reals(y, self.y))
            return way * as_reals(value) if signed else value

        return Function.of(forward, 0.0, as_reals(self.y))

    def _flow(self) -> Flow:
        twice = self.y.dtype.kind == "c"
        rtol, atol = (held(np.concatenate([x, x]) if twice and np.ndim(x) else x) for x in (self.rtol, self.atol))
        rtol, t = np.maximum(rtol, 100 * np.finfo(float).eps), held(self.way * self.start)
        rates = self._forward(self.rates, signed=True)
        return Flow(rates, t, as_reals(self.y), rtol, atol, held(self.longest), _STIFF[self.method], self.matrices)

    def _events(self) -> list[Event]:
        return [dataclasses.replace(event, function=self._forward(event.function)) for event in self.events]

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        flow, way, order = self._flow(), self.way, derivative.order
        if derivative.moves(self.start):
            delay = valued(0.0, way * self.start)
            flow = dataclasses.replace(flow, y=shifted(flow.rates, flow.t + delay, flow.y, -delay, order))
        times = way * (held(self.times) if "t" not in found else found["t"])
        reached = np.max(np.where(times == times, times, flow.t), initial=-np.inf)  # a failed solve leaves NaN
        asked = {"y": np.where(times == times, times, reached)} if {"t", "y"}.intersection(wanted) else {}
        ending = [i for i, event in enumerate(self.events) if event.most < np.inf and self.times is None and asked]
        read = [i for i in range(len(self.events)) if {f"t_events {i}", f"y_events {i}"}.intersection(wanted)]
        asked |= {f"y_events {i}": way * found[f"t_events {i}"] for i in sorted({*ending, *read})}
        asked |= {"samples": _sample_times(way * found["knots"], self.degree)} if "samples" in wanted else {}
        first, *others = asked.values()
        stops = functools.reduce(_merged, others, np.concatenate([flow.t[None], first]))
        table = doubted(states_at(derivative, flow, stops), {FAILED: found["status"] < 0})
        states = {name: table[np.searchsorted(stops, at)] for name, at in asked.items()}

        delays, events = {}, self._events()
        for i in sorted({*ending, *read}):
            margin, name = events[i].function, f"y_events {i}"
            delay, speed = mapped(lambda t, y: delay_of(margin, flow.rates, t, y, order), asked[name], states[name])  # noqa: B023
            flat = np.any(speed == 0)
            delay = delay if derivative.moves(delay) else tied(delay, flat, derivative)
            delays[name] = doubted(delay, {"an event's function has no slope where it passes zero": flat})
        if "y" in asked:
            delays["y"] = self._delays(found, asked, delays, ending)
        for name, delay in delays.items():
            if derivative.moves(delay):
                states[name] = mapped(
                    functools.partial(shifted, flow.rates, order=order), asked[name], states[name], delay
                )
        fields = {name: from_reals(rows, self.y) for name, rows in states.items()}
        return fields | {"t" + name[1:]: way * delay for name, delay in delays.items()}

    def _delays(self, found: Fields, asked: Fields, delays: Fields, ending: Sequence[int]) -> Array:
        """How the times of "y" move. Those that the solver has chosen stay put."""
        times, way = asked["y"], self.way
        if self.times is not None:
            return valued(np.zeros_like(times), way * self.times[: times.shape[0]])
        last = np.where(found["status"] == 0, way * self.end, 0)
        taken = found["status"] != 1
        for name in (f"y_events {i}" for i in ending):
            ends = ~taken & (asked[name] == times[-1])
            last, taken = last + np.sum(np.where(ends, delays[name], 0)), taken | np.any(ends)
        index = np.arange(times.shape[0], like=times)
        moves = np.where(index == 0, way * self.start, np.where(index == times.shape[0] - 1, last, 0))
        return valued(np.zeros_like(times), moves)

    def _watch(self) -> Watch:
        return Events(self._events()) if self.events else Watch()

    def knots(self) -> Array:
        """The ends of steps within which a polynomial can follow the solution's derivatives."""
        flow = self._flow()
        system, first = flow.probed(Derivative(1, frozenset(packed(self)[1])))
        method, end = RK45 if flow.stiff is False else RADAU, (self.way * self.end)[None]
        return self.way * march(method, system, (flow.t, first, None), end, self._watch(), Keep()).ends

    def _own_method(self, wanted: Collection[str]) -> Method | None:
        if SOLVER_STEPS in (sizes.BOUNDS.get() or ()):  # a budget would have to allow for all of our steps' rows
            return None
        if not self.is_plain or self.y.dtype.kind == "c" or 0 in self.y.shape:
            return None
        tight = isinstance(self.rtol, float) and self.rtol <= _TIGHT
        if self.method == "LSODA" and tight and self.times is not None and not (self.events or self.degree):
            return WARY_RK45
        return _OWN.get(self.method)

    def _is_valid(self, flow: Flow, end: Array, times: Array | None) -> Array:
        valid = (end > flow.t) & np.all(self.rtol >= flow.rtol) & np.all(flow.atol >= 0) & (flow.longest > 0)
        if self.first is not None:
            valid = valid & (self.first <= end - flow.t)
        if times is None:
            return valid
        rising = times[1:] > times[:-1] if self.most is None else times[1:] >= times[:-1]
        return valid & np.all(rising) & np.all((times >= flow.t) & (times <= end))

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if (method := self._own_method(wanted)) is None:
            return None
        flow, way, n = self._flow(), self.way, self.y.shape[0]
        end, times = way * self.end, None if self.times is None else way * self.times
        valid = self._is_valid(flow, end, times)
        start, stops = (flow.t, flow.y, self.first), np.where(valid, end, flow.t)[None]
        keep = Keep((1 + method.degree) * n, lambda y, step: [y, step.polynomial], None if self.degree else times)
        steps = march(method, flow.system(), start, stops, self._watch(), keep)
        valid = valid & steps.reached
        # A last row of zeros lets a solve that has failed at once be read like any other.
        starts, ends, kept = (np.concatenate([x, full((1, *x.shape[1:]), 0.0)]) for x in (*steps[:2], steps.kept))

        def state(step: Array, t: Array) -> Array:
            rows = kept[step].reshape((*step.shape, 1 + method.degree, n))
            part, total = ((t - starts[step]) / (ends[step] - starts[step]))[..., None], 0
            for k in reversed(range(rows.shape[-2])):
                total = total * part + rows[..., k, :]
            return total

        fields, last = self._found_events(steps, state, end)
        knots = np.concatenate([flow.t[None], np.minimum(steps.ends, last)])
        if self.degree:
            fields |= self._sampled(knots, lambda at: state(np.searchsorted(steps.ends, at), at))
        if times is None:
            times = knots
        elif any(event.most < np.inf for event in self.events):
            times = times[times <= last]
            valid = valid & (asarray(times.shape[0]) > 0)
        if self.most is not None:  # near that limit, it is for SciPy to say whether it has been passed
            valid = valid & np.all(steps.counts <= self.most // 3)
        halted = fields.pop("halted", False)
        texts = [np.frombuffer(text.encode().ljust(len(_MESSAGES[0]), b"\0"), np.uint8) for text in _MESSAGES]
        verdict = {"success": True, "status": np.where(halted, 1, 0), "message": np.where(halted, texts[1], texts[0])}
        return valid, fields | verdict | {"t": way * times, "y": state(np.searchsorted(steps.ends, times), times)}

    def _sampled(self, knots: Array, states: Map) -> Fields:
        if self.cuts is not None:
            cuts = self.way * self.cuts
            after = knots[np.minimum(np.searchsorted(knots, cuts), knots.shape[0] - 1)]
            knots = _merged(knots, cuts[cuts < after])
        return {"knots": self.way * knots, "samples": states(_sample_times(knots, self.degree))}

    def _found_events(self, steps: Steps, state: Array, end: Array) -> tuple[Fields, Array]:
        """Their fields, and the time at which the solve ends."""
        events, found, fields, halted = self._events(), [], Fields(), NO
        for i, event in enumerate(events):
            which = np.flatnonzero(steps.notes[:, i] > 0)
            found.append((which, times := times_of(event, steps, which, state)))
            final = np.arange(times.shape[0], like=times) + 1 >= event.most
            end, halted = (
                np.minimum(end, np.min(np.where(final, times, np.inf), initial=np.inf)),
                halted | np.any(final),
            )
        for i, (which, times) in enumerate(found):
            which, times = which[times <= end], times[times <= end]
            fields |= {f"t_events {i}": self.way * times, f"y_events {i}": state(which, times)}
        return fields | {"halted": halted}, end
