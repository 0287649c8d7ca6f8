"""`for` and `while`: as one node if the body can be traced once for all steps, and else step by step in Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from gradfuse.compiler import origin, tuning
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, now, sizes
from gradfuse.compiler.tracing.flow import regions, sources
from gradfuse.compiler.tracing.flow.branches import branch, negated, test
from gradfuse.compiler.tracing.flow.carrying import Carrying
from gradfuse.compiler.tracing.flow.closing import CONSTANTS, ENDLESS, Closing
from gradfuse.compiler.tracing.flow.sources import Source
from gradfuse.compiler.tracing.flow.staging import Site, Unstageable
from gradfuse.compiler.tracing.ledger import LoopMarks
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current

_MOST_PEELED = 2  # steps that may run on their own first, as when a variable starts as None
_MOST_ENDLESS = 10_000  # steps of a `while` whose test no step changes, since it may read a clock


class LengthError(GradfuseError):
    """A loop that can be neither traced once nor unrolled."""


def _staged(plan: Callable[[], Carrying], site: Site, starts: Array = True) -> Unstageable | None:
    staging = current().staging
    staging.announce(f"tracing the loop at {site.origin.label}")
    if reason := staging.objection(site):
        return Unstageable(reason)
    staging.loops += 1
    try:
        regions.staged(site, lambda: plan().settle(lambda *traced: Closing(starts, *traced).run()))
    except Unstageable as failure:
        return failure
    finally:
        staging.loops -= 1
    return None


def _give_up(site: Site, reason: str) -> None:
    if reason != CONSTANTS:  # which another call of the same function need not
        current().staging.failed(site, reason)


def _unrolled(site: Site, reason: str, starts: list[int], run: Callable[[], None]) -> None:
    staging, start = current().staging, current().room
    staging.announce(f"unrolling the loop at {site.origin.label}: {reason}")
    try:
        run()
    except GradfuseError as error:
        if current().room >= 0 or reason in ("", ENDLESS) or not staging.enabled or isinstance(error, LengthError):
            raise
        raise LengthError(
            f"{error.cause}, since the loop at {site.origin.label} cannot be traced once for all its steps: {reason}",
            "Change that, or raise max_nodes.",
        ) from None
    for marks in current().loops[-1:]:
        if marks.origin == site.origin and marks.times[0] > starts[-1]:
            marks.times[:0] = starts[:-1]  # the steps that ran on their own
    if current().room < start:
        staging.unrolled.append((site.origin, reason))


def reported(items: Iterable[object]) -> Iterator[object]:
    """The items of a loop that cannot be rewritten. If it is long, it counts as unrolled."""
    trace, place, count = current(), origin.caller(), 0
    start = trace.room
    for count, item in enumerate(items, 1):  # noqa: B007
        yield item
    if count >= tuning.FEWEST_STEPS and start - trace.room >= count:
        trace.staging.unrolled.append((place, "it is in a generator, or a comprehension that Python must run itself"))


def _unless(stopped: FunctionType, body: FunctionType, site: Site, run: Callable[[], object]) -> None:
    """Run steps of a loop that may have stopped, which only the call knows."""

    def arm() -> None:
        for cell in body.__closure__ or ():
            hooks.latest(cell)
        run()

    branch(stopped(), None, arm, site._replace(code=stopped.__code__))


def _in_python(
    items: Iterable[object], body: FunctionType, stopped: FunctionType | None, site: Site, known: bool
) -> None:
    """If the items are `known`, taking one has no effect, and so may be done for a step that is not reached."""
    halt = False
    for item in hooks.loop(items):
        if halt is False or stopped is None:
            body(item)
        else:
            _unless(stopped, body, site, lambda: body(item))  # noqa: B023
        if stopped is not None and (halt := test(stopped()) if known else bool(stopped())) is True:
            return


def _mark_peeled(site: Site, starts: list[int]) -> None:
    """Note where the steps that ran on their own start, and then the rest, so that a diagnosis can number them."""
    if len(starts) > 1:
        current().loops.append(LoopMarks(site.origin, [*starts, now()]))


def _has_step(length: sizes.Dim, done: int, failure: Unstageable) -> bool:
    """Whether a loop has a step left that can run on its own. If calls differ in that, it takes a guard."""
    trace = current()
    if trace.indices.of(length).least() > done:
        return True
    left = trace.lift(length) > done
    if not trace.has_example(left.node) and (done or trace.varies_with(left.node) != {"size"}):
        return False
    trace.staging.reasons[trace.here().origin] = f"its first step runs on its own, because {failure.reason}"
    try:
        return bool(left)
    except GradfuseError:  # it depends on a named size
        return False


def each(iterable: Any, body: FunctionType, stopped: FunctionType | None = None) -> None:
    """`stopped` reads the flag that `break` and `return` set, if the body has either."""
    trace, site, done = current(), regions.site_of(body), 0
    source = sources.source_of(iterable) if trace.staging.enabled else None
    starts = [now()]
    length = 0 if source is None else source.length()
    reason = "only Python can run over its items" if source is None else f"it has only {length} steps"

    def rest() -> Source:
        assert source is not None
        return source._replace(first=source.first + done * source.step) if done else source

    def step(index: Array) -> object:
        body(rest().item(index))
        return True if stopped is None else negated(stopped())

    while source is not None and (not isinstance(length, int) or length - done >= trace.staging.fewest_steps):
        if (failure := _staged(lambda: Carrying(site, step, [body, step], rest()), site)) is None:  # type: ignore[list-item]
            return _mark_peeled(site, starts)
        reason = failure.reason
        if not failure.at_first or done == _MOST_PEELED or not _has_step(length, done, failure):
            _give_up(site, reason)
            break
        body(source.item(rest().first))
        done += 1
        starts.append(now())
        if stopped is not None and test(stopped()) is not False:
            _unless(stopped, body, site, lambda: each(rest(), body, stopped))
            return _mark_peeled(site, starts)
    if not isinstance(length, int) and not trace.has_example(trace.lift(length).node):
        if trace.journal is not None:
            raise Unstageable(reason)
        raise LengthError(
            f"a concrete size is needed here, since the loop cannot be traced once for all its steps: {reason}",
            "Change that, or give the size as a number.",
        )
    items = sources.plain(rest() if done else iterable)
    known = source is not None or type(iterable) in (list, tuple)
    _unrolled(site, reason, starts, lambda: _in_python(items, body, stopped, site, known))


def repeat(condition: FunctionType, body: FunctionType, stopped: FunctionType | None = None) -> None:
    trace, site = current(), regions.site_of(body)

    def step(_: object = None) -> Array:
        body()
        if stopped is None:
            return test(condition())
        return test(branch(stopped(), lambda: False, condition, site._replace(code=stopped.__code__)))

    def in_python(goes_on: Array) -> None:
        for done in hooks.loop(itertools.count()):
            if reason == ENDLESS and done == _MOST_ENDLESS and not trace.catching:
                raise LengthError("this loop never ends", "Make a step change what its test reads, or add a break.")
            if type(goes_on) is not bool and trace.journal is not None:  # on a path not taken, it might never end
                raise Unstageable(reason)
            if not goes_on:
                return
            goes_on = step()

    goes_on, reason, starts = test(condition()), "", [now()]
    for done in range(_MOST_PEELED + 1) if trace.staging.enabled else ():
        if goes_on is False or not (
            failure := _staged(lambda: Carrying(site, step, [body, condition], None), site, goes_on)
        ):
            return _mark_peeled(site, starts)
        reason = failure.reason
        if not failure.at_first or done == _MOST_PEELED or (goes_on is not True and trace.journal is not None):
            _give_up(site, reason)
            break
        trace.staging.reasons[site.origin] = f"its first step runs on its own, because {reason}"
        goes_on = bool(goes_on) and step()
        starts.append(now())
    _unrolled(site, reason, starts, lambda: in_python(goes_on))
