"""`gf.profile`: the time and memory of a gradient call, and its time by the user's line."""

from __future__ import annotations

import functools
import math
import numbers
import statistics
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.origin import Origin
from gradfuse.runtime import tensors, tracebacks
from gradfuse.runtime.tools.profiling import lines, memory
from gradfuse.runtime.tools.subject import aligned, compiled_form, require_values, run_once, unit_cotangent
from gradfuse.runtime.variant import Options, Variant

_MOST_CALLS = 200  # for each measurement
_MOST_ROWS, _LONGEST_TEXT = 20, 70  # that are printed
_NUMPY_FORM_SECONDS = 3.0  # for one run of a native function's NumPy form, unless the C itself is slow
_SLOWDOWN = 20  # what a measurement may take, in calls of the function
_CHILD_SECONDS = 10.0


class Line(NamedTuple):
    file: str
    line: int
    text: str
    forward_seconds: float
    backward_seconds: float

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


def _duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.{3 if seconds < 999 else 6}g} {unit}"
    return "-"


@dataclass(frozen=True)
class Profile:
    """One gradient call. `lines` has the slowest first, and `notes` says what limits the figures."""

    forward_seconds: float
    backward_seconds: float
    peak_bytes: int | None
    lines: list[Line]
    calls: int
    notes: list[str]

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    def _row(self, forward: float, backward: float, label: str, text: str = "") -> tuple[str, ...]:
        text = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 4] + " ..."
        return f"{(forward + backward) / (self.seconds or 1):.1%}", _duration(forward), _duration(backward), label, text

    def __str__(self) -> str:
        shown, rest = self.lines[:_MOST_ROWS], self.lines[_MOST_ROWS:]
        table: list[tuple[str, ...]] = [("share", "forward", "backward", "line", "")]
        table += [self._row(x.forward_seconds, x.backward_seconds, Origin(*x[:3]).label, x.text) for x in shown]
        forward = self.forward_seconds - sum(line.forward_seconds for line in shown)
        backward = self.backward_seconds - sum(line.backward_seconds for line in shown)
        if rest or forward + backward > self.seconds / 2000:
            more = f"{len(rest):,} more lines, " * bool(rest)
            table.append(self._row(forward, backward, "other", f"{more}checking arguments, packing results"))
        totals = [
            f"forward     {_duration(self.forward_seconds)}",
            f"backward    {_duration(self.backward_seconds)}",
            f"total       {_duration(self.seconds)}, "
            + (f"the median of {self.calls} calls" if self.calls > 1 else "in one call"),
            f"peak bytes  {'not measured' if self.peak_bytes is None else format(self.peak_bytes, ',')}",
        ]
        return "\n".join([*totals, "", *aligned(table, right=(0, 1, 2)), *[""] * bool(self.notes), *self.notes])

    __repr__ = __str__


def _repeated(measure: Callable[[], Any], seconds: float) -> list[Any]:
    """Measurements for about this long, and at least one."""
    end, found = time.perf_counter() + seconds, [measure()]
    while len(found) < _MOST_CALLS and time.perf_counter() < end:
        found.append(measure())
    return found


class _Profiler:
    def __init__(
        self, variant: Variant, options: Options, args: tuple[Any, ...], result: object, seconds: float
    ) -> None:
        self.variant, self.args, self.functions = variant, args, vars(variant.module)
        self.native = variant.text.c_source is not None
        # The one function that does all the work, if there is one; otherwise `forward` and `backward` do.
        self.whole = "value" if options.argnums is None else "" if variant.no_gradient else "value_and_grad"
        self.cotangent = None if options.argnums is None else unit_cotangent(result, options.has_aux)
        self.seconds = seconds / (3 if self.native and self.whole == "value_and_grad" else 2)
        self.notes: list[str] = []

    def _call(self, functions: Mapping[str, Any]) -> Any:
        if self.whole:
            return functions[self.whole](*self.args)
        return functions["backward"](functions["forward"](*self.args)[1], self.cotangent)

    def _timed(self, call: Callable[..., Any], *args: object) -> tuple[float, Any]:
        clock = tensors.clock(self.functions)
        start = clock()
        result = call(*args)
        return clock() - start, result

    def _halves(self) -> tuple[float, float]:
        first, (_, saved) = self._timed(self.functions["forward"], *self.args)
        return first, self._timed(self.functions["backward"], saved, self.cotangent)[0]

    def _backward_share(self, weights: Mapping[lines.Place, float]) -> float:
        if self.whole == "value" or (self.whole and not self.native):
            return sum(weight for place, weight in weights.items() if place.backward) / (sum(weights.values()) or 1)
        if self.whole:
            self._halves()  # this builds them
        forward, backward = map(statistics.median, zip(*_repeated(self._halves, self.seconds)))
        return float(backward / (forward + backward or 1))

    def _weights(self, total: float) -> dict[lines.Place, float]:
        """Seconds by place. Only their ratios are used, so the timed copy's slowness stays out of the totals."""
        copy = lines.TimedCopy(self.variant)
        limit = max(_NUMPY_FORM_SECONDS, _SLOWDOWN * total) if self.native else math.inf
        call = functools.partial(self._call, copy.functions)
        try:
            runs = _repeated(lambda: copy.seconds(call, time.perf_counter() + limit), self.seconds)
            weights = {place: statistics.median(run.get(place, 0.0) for run in runs) for place in runs[0]}
            basis = "their measured times in the NumPy form of the function"
        except lines.OutOfTimeError:
            graph = self.variant.graph  # an unpickled function has only its text
            weights = lines.estimated_seconds(graph) if isinstance(graph, Graph) else {}
            basis = "the compiler's cost model, as the NumPy form is too slow to time"
        if not self.native:
            return weights
        self.notes.append(
            "The totals are measured on the C code. It fuses lines into one loop, so each line's time is an estimate:\n"
            f"each pass is shared among the lines in proportion to {basis}."
        )
        return {place: weight for place, weight in weights.items() if place.origin.file}

    def _peak_bytes(self, total: float) -> int | None:
        call = functools.partial(self._call, self.functions)
        if not self.whole:  # as in `stats`, what `forward` saved is an argument
            saved = self.functions["forward"](*self.args)[1]
            call = functools.partial(self.functions["backward"], saved, self.cotangent)
        peak = memory.peak_bytes(call, _CHILD_SECONDS + _SLOWDOWN * total)
        if tracemalloc.is_tracing():
            self.notes.append("tracemalloc is running, which slows every allocation: stop it for truer times.")
        if peak is None:
            self.notes.append("The peak could not be measured without resetting tracemalloc's own.")
        return peak

    def run(self) -> Profile:
        times = _repeated(lambda: self._timed(self._call, self.functions)[0], self.seconds)
        total = statistics.median(times)
        weights = self._weights(total)
        backward = total * self._backward_share(weights)
        phases = total - backward, backward
        sums = [sum(weight for place, weight in weights.items() if place.backward == late) for late in (False, True)]
        by_line: dict[Origin, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for place, weight in weights.items():
            if place.origin.file and weight:
                by_line[place.origin][place.backward] += phases[place.backward] * weight / sums[place.backward]
        rows = sorted((Line(*place, *pair) for place, pair in by_line.items()), key=lambda line: -line.seconds)
        return Profile(*phases, self._peak_bytes(total), rows, len(times), self.notes)


@tracebacks.shortened
def profile(fn: Callable[..., Any], *args: object, seconds: float = 0.5, **options: object) -> Profile:
    """Measure a gradient call: `forward_seconds`, `backward_seconds`, `peak_bytes`, and the time of each of `lines`.

    `fn` is a compiled function, or a plain one with `gf.compile`'s options. Calls are repeated for about `seconds`,
    and each measurement takes at least one. With `argnums=None` it is the value that is measured.
    """
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
        raise BadTypeError(f"seconds must be a finite number that is not negative, not {seconds!r}", "Try 0.5.")
    require_values(args, "a profile")
    compiled = compiled_form(fn, args, options)
    with np.errstate(all="ignore"):
        variant, result = run_once(compiled, args)[:2]
        return _Profiler(variant, compiled._options, args, result, seconds).run()
