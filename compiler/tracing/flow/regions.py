"""Running the user's code on trial, from a state that is then put back."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import NamedTuple, TypeVar

from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.tracing.captured.watch import same_atom
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow import errors, lists
from gradfuse.compiler.tracing.flow.holes import Templates
from gradfuse.compiler.tracing.flow.journal import Journal, Memory, Slot, Writes
from gradfuse.compiler.tracing.flow.lists import seen as seen
from gradfuse.compiler.tracing.flow.staging import Prepare, Restart, Site, Unstageable
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.python.expressions import OWN
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current

T = TypeVar("T")

_MOST_CHANGES = 64


def site_of(function: FunctionType) -> Site:
    return Site(function.__code__, origin.caller())


class Trial(NamedTuple):
    """`error` is what a `raise` statement of the user's ended it with."""

    value: object
    writes: Writes
    journal: Journal
    error: BaseException | None


def on_trial(compute: Callable[[], object], functions: Sequence[FunctionType]) -> Trial:
    """Run `compute`, which calls `functions`, and undo what it writes."""
    trace, staging, value, error = current(), current().staging, None, None
    journal = Journal(trace.journal, functions, lambda x: bool(hooks.watching(x)), trace.shadows)
    journal.catching, checked = trace.catching, len(staging.checks)
    stale = set(staging.stale)
    for cell in (cell for function in functions for cell in function.__closure__ or ()):
        journal.touch(cell)
    trace.journal, since = journal, trace.since
    trace.since = journal.start
    try:
        value = compute()
        for key in (staging.stale.keys() - stale) & journal.at_end.keys():  # only a cell can be stale on one path
            if not trace.shadows.covers(array := staging.stale.pop(key)[0]):
                raise journal.promotion(array)
        staging.check(checked)
    except Exception as failure:
        if staging.ours:
            raise
        if failure is not staging.raised and not (staging.loops and errors.is_misspelling(failure)):
            cause = failure.cause if isinstance(failure, GradfuseError) else f"{type(failure).__name__}: {failure}"
            place = origin.of_exception(failure)
            raise Unstageable(f"{place.label}: {cause}" if place.line else cause, at_first=True) from None
        error = failure
    finally:
        trace.journal, trace.since = journal.outer, since
        told = journal.undo()
    return Trial(value, Writes() if error else told(), journal, error)


@contextlib.contextmanager
def tentatively() -> Iterator[Recording]:
    """A recording, of which nothing stays in the trace if the block fails."""
    recording = Recording()
    try:
        yield recording
    except BaseException:
        recording.forget()
        raise


def staged(site: Site, attempt: Callable[[], T]) -> T:
    """Attempt to put a site in the graph, and again after each change of form that it asks for."""
    trace, staging = current(), current().staging
    undo: list[Callable[[], object]] = []
    staging.open.append(site)
    staging.tried = True
    try:
        while True:
            try:
                result = attempt()
            except Prepare as request:
                if trace.journal is not None and trace.journal.is_old(request.holder):
                    raise
                undo.append(request.change())
                if len(undo) > _MOST_CHANGES:
                    raise Unstageable("it keeps changing the form of a list") from None
            except Restart as restart:
                if restart.site != site or site in staging.open[:-1]:
                    raise
                raise Unstageable(restart.reason, at_first=True) from None
            else:
                staging.used = True
                return result
    except (Unstageable, GradfuseError) as failure:
        while undo:
            undo.pop()()
        if staging.ours:
            raise failure if isinstance(failure, GradfuseError) else GradfuseError(failure.reason) from None
        raise failure if isinstance(failure, Unstageable) else Unstageable(failure.cause, at_first=True) from None
    finally:
        staging.open.pop()


def templates(journals: Sequence[Journal], carried: bool) -> Templates:
    return Templates(seen, lambda value: any(journal.is_old(value) for journal in journals), carried)


def held(slot: Slot) -> object:
    """What a slot holds. If that is the caller's, the trace now depends on it."""
    value = slot.get()
    if (watch := hooks.watching(slot.holder)) and isinstance(value, int | float) and not slot.is_variable:
        get: Callable[..., object] = operator.getitem if slot.is_item else getattr
        if watch.kept.held(slot.holder, slot.key, slot.is_item) is value:
            watch.require(slot.holder, lambda new: same_atom(value, get(new, slot.key)))
    return value


def store(slot: Slot, value: object) -> None:
    if (journal := current().journal) is not None:
        journal.touch(slot.holder)
    slot.put(value)


def store_cell(cell: Cell, memory: Memory) -> None:
    if (journal := current().journal) is not None:
        journal.writing(cell)
    memory.put(cell)
    memory.node.name = memory.node.name or cell.name


def store_items(items: list[object], new: Sequence[object], site: Site) -> None:
    if (journal := current().journal) is not None:
        journal.touch(items)
    items[:] = new
    lists.view_of(items, site)


@contextlib.contextmanager
def with_cells(writes: Writes) -> Iterator[None]:
    """Arrays as a trial left them."""
    before = {cell: Memory(cell.node, cell.conflict) for cell in writes.cells}
    for cell, memory in writes.cells.items():
        memory.put(cell)
    try:
        yield
    finally:
        for cell, memory in before.items():
            memory.put(cell)


def name_of(slot: Slot, functions: Sequence[FunctionType]) -> str:
    """The user's name for a slot."""
    if not slot.is_variable:
        return slot.key if isinstance(slot.key, str) else ""
    cells = (pair for f in functions for pair in zip(f.__code__.co_freevars, f.__closure__ or ()))
    name = next((name for name, cell in cells if cell is slot.holder), "")
    return name.removeprefix(OWN).rstrip("0123456789") if name.startswith(OWN) else name.strip("_")
