"""Tracing with conditionals and loops in the graph, and again with those in Python that turn out not to fit."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.ops.basic import GUARD
from gradfuse.compiler.tracing.captured.watch import Reopen, Watch
from gradfuse.compiler.tracing.flow.lists import LookBack
from gradfuse.compiler.tracing.flow.loops import LengthError
from gradfuse.compiler.tracing.flow.staging import Note, Prepare, Restart, Site, Staging, Unstageable

T = TypeVar("T")

_FRAMES_PER_CALL = 8  # each `if` and loop that a call is in adds frames, which plain Python would not count


def attempted(make: Callable[[Staging], T], watch: Watch, announce: Callable[[str], None] | None = None) -> T:
    """What `make` gives, which traces a function and may go on to compile it."""
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: watch.kept.written.clear())
        try:
            return _attempted(make, watch, announce)
        except GradfuseError as error:
            if not error.cause.startswith("RecursionError"):
                raise
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(sys.getrecursionlimit() * _FRAMES_PER_CALL)
        watch.restart()
        return _attempted(make, watch, announce)


def _attempted(make: Callable[[Staging], T], watch: Watch, announce: Callable[[str], None] | None) -> T:
    refused: dict[Site, str] = {}
    made: list[Staging] = []

    def restarted(why_not: str = "") -> T:
        while True:
            made.append(Staging(refused, announce, why_not))
            try:
                return make(made[-1])
            except Restart as restart:
                if restart.site in refused:
                    raise
                refused[restart.site] = restart.reason
                watch.restart()
            except Reopen:
                watch.restart()

    try:
        return restarted()
    except (Restart, Unstageable, Prepare, LookBack) as signal:
        failure: BaseException = signal
    except GradfuseError as error:
        if not made[-1].used or isinstance(error, NameError | LengthError):
            raise
        failure = error
    # Code on a path that no example takes, or that needs plain numbers, may still trace one step at a time.
    watch.restart()
    try:
        return restarted(f"tracing it once failed: {getattr(failure, 'cause', None) or getattr(failure, 'reason', '')}")
    except GradfuseError as error:
        steps = "the trace has passed" in error.cause or "a concrete size" in error.cause or "no values" in error.cause
        raise failure if steps and isinstance(failure, GradfuseError) else error from None


def guards(graph: Graph, staging: Staging) -> list[Note]:
    """The decisions that Python took, each once."""
    found = (node for node in graph.walk() if node.op is GUARD and node.params.get("by"))
    reason = staging.why_not or "Python needs a plain value here"
    return list(dict.fromkeys(Note(node.origin.label, staging.reasons.get(node.origin, reason)) for node in found))


def unrolled(staging: Staging) -> list[Note]:
    """The loops that Python ran, each once."""
    reasons = collections.defaultdict(str, staging.unrolled[::-1])
    places = dict.fromkeys(place for place, _ in staging.unrolled)
    return [Note(place.label, staging.why_not or reasons[place]) for place in places]
