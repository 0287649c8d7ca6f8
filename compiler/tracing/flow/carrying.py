"""A loop's body, traced until it is known what each step hands to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Node, sizes
from gradfuse.compiler.ops.control.counts import INDEX
from gradfuse.compiler.ops.indexing import WHOLE
from gradfuse.compiler.ops.moving import SLICE_AT, At
from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow import aliases, lists, regions, variables
from gradfuse.compiler.tracing.flow.holes import UNSET, Conflict, Hole, essence, filled, holes
from gradfuse.compiler.tracing.flow.indices import Form
from gradfuse.compiler.tracing.flow.journal import Memory, Slot
from gradfuse.compiler.tracing.flow.lists import Earlier, LookBack, Rows
from gradfuse.compiler.tracing.flow.regions import Trial
from gradfuse.compiler.tracing.flow.sources import Source
from gradfuse.compiler.tracing.flow.staging import Restart, Site, Unstageable
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_MOST_PASSES = 12


@dataclass(eq=False)
class Leaf:
    """One array or number that is carried, in one pass over the body. `array` shows the body's input `node`."""

    hole: Hole
    first: object
    node: Node
    array: Tracer
    last: object = UNSET
    origins: list[Leaf] = field(default_factory=list)  # those whose array `last` may be

    @property
    def cell(self) -> Cell:
        return self.array._view.cell


@dataclass(eq=False)
class Carried:
    """What a slot, or one of a list's last places, holds from step to step.

    With `unread`, the body finds that in its place: the value before the loop is of another kind than those after.
    Where even those differ in kind, nothing is carried.
    """

    first: object
    template: object
    name: str = ""
    unread: Conflict | None = None
    last: object = None
    leaves: list[Leaf] = field(default_factory=list)


@dataclass
class Appended:
    items: list[object]
    first: list[object]
    new: list[object] = field(default_factory=list)
    tail: list[Carried] = field(default_factory=list)  # the last items, which the body reads
    earlier: Earlier | None = None

    @property
    def each(self) -> int | None:
        """How many items a step appends, if that is always the same."""
        return None if any(isinstance(piece, Rows) for piece in self.new) else len(self.new)


def front(hole: Hole, length: sizes.Dim) -> tuple[object, ...]:
    """The part of a shrinking carry that is in use."""
    assert hole.shrinks is not None
    return tuple(At(length, 1, "inside") if axis == hole.shrinks[0] else WHOLE for axis in range(len(hole.shape)))


def length_key(hole: Hole) -> tuple[sizes.Dim, sizes.Dim]:
    """Equal for carries that start as long as each other, and shrink alike."""
    assert hole.shrinks is not None
    return hole.shape[hole.shrinks[0]], hole.shrinks[1]


class Carrying:
    """`step(index)` runs the body, and says whether the loop goes on. With no `source`, that alone ends it."""

    def __init__(
        self, site: Site, step: Callable[[Array], object], functions: Sequence[FunctionType], source: Source | None
    ) -> None:
        self.site, self.source, self._step, self._functions, self._trace = site, source, step, functions, current()
        self.length = source and source.length()
        self.slots: dict[Slot, Carried] = {}
        self.lists: dict[int, Appended] = {}
        self.cells: dict[Cell, Restart | None] = {}  # the older arrays that are written in place, or put in doubt
        self.inside: dict[Cell, Node] = {}  # the body's input for each of them
        self.changed: list[Leaf] = []  # those whose array is written in place, in this step or a later one
        self.lengths: dict[tuple[sizes.Dim, sizes.Dim], Node] = {}

    def settle(self, close: Callable[[Carrying, Recording, Trial], None]) -> None:
        for _ in range(_MOST_PASSES):
            with regions.tentatively() as recording:
                before = self._plan()
                try:
                    trial = self._pass()
                except LookBack as request:
                    self._look_back(request)
                else:
                    self._learn(trial, recording)
                    self._follow_arrays(trial, settled=self._plan() == before)
                    if self._plan() == before:
                        return close(self, recording, trial)
                recording.forget()
        raise Unstageable("the types of what it carries keep changing", at_first=True)

    @property
    def values(self) -> list[Carried]:
        return [*self.slots.values(), *(value for appended in self.lists.values() for value in appended.tail)]

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for value in self.values for leaf in value.leaves]

    def _plan(self) -> Hashable:
        values = tuple((essence(value.template), value.unread is None) for value in self.values)
        return values, tuple(x.each for x in self.lists.values()), tuple(x is None for x in self.cells.values())

    def _new_index(self) -> Tracer:
        trace, source = self._trace, self.source
        index = trace.input(INDEX)
        if source is None:
            trace.indices.bound(index, [Form()], [])
        else:
            first, stop = (trace.indices.of(trace.lift(end).node) for end in (source.first, source.stop))
            last = [stop.minus(1 if source.step > 0 else -1)]
            if isinstance(self.length, int):
                last = [first.plus((self.length - 1) * source.step)]
            elif source.step > 0 and first.least() >= 0:
                last.append(stop.unclamped().minus(1))
            trace.indices.bound(index, *([first], last)[:: 1 if source.step > 0 else -1])
        return trace.wrap(index, weak=True)

    def _entering(self, value: Carried) -> object:
        """What the body finds in a place."""
        trace, value.leaves = self._trace, []
        firsts = regions.templates((), carried=True).leaves(value.template, value.first)
        for hole, first in zip(holes(value.template), firsts):
            node = shown = trace.input(hole.type, name=value.name)
            if hole.shrinks:
                if (key := length_key(hole)) not in self.lengths:
                    self.lengths[key] = trace.input(INDEX, name="length")
                    trace.indices.bound(self.lengths[key], [Form()], [trace.indices.of(key[0])])
                index = front(hole, trace.measure(self.lengths[key]))
                shown = trace.add(SLICE_AT, (node, trace.constant(np.int64(0))), {"index": index})
            value.leaves.append(Leaf(hole, first, node, hole.holding(shown)))
            aliases.follow_kinds(value.leaves[-1].array, [first])
        arrays = (leaf.array for leaf in value.leaves)
        found = filled(value.template, arrays, lambda made: aliases.keep_unchanged(made, self.site))
        return value.unread or variables.settled(found)

    def _pass(self) -> Trial:
        trace, self.index, self.lengths = self._trace, self._new_index(), {}
        self.inside = {cell: trace.input(cell.node.type, name=cell.name) for cell in self.cells}
        checked, entering = len(trace.staging.checks), {value: self._entering(value) for value in self.values}
        slots = {slot: slot.get() for slot in self.slots}
        cells = {cell: Memory(cell.node, cell.conflict) for cell in self.cells}

        def step() -> object:
            goes_on = self._step(self.index)
            for appended in (appended for appended in self.lists.values() if appended.tail):
                last = lists.TracedList(appended.items, self.site).last(len(appended.tail))
                for value, item in zip(appended.tail, last or ()):
                    value.last = item
            trace.staging.check(checked)
            return goes_on

        try:
            for slot, value in self.slots.items():
                regions.store(slot, entering[value])
            for cell, node in self.inside.items():
                regions.store_cell(cell, Memory(node, self.cells[cell]))
            for appended in self.lists.values():
                appended.earlier = Earlier(self._earlier(appended))
                regions.store_items(appended.items, [appended.earlier, *map(entering.get, appended.tail)], self.site)
            trial = regions.on_trial(step, self._functions)
        finally:
            for slot, before in slots.items():
                slot.put(before)
            for cell, memory in cells.items():
                memory.put(cell)
            for appended in self.lists.values():
                regions.store_items(appended.items, appended.first, self.site)
        if trial.error is not None:
            raise Unstageable("each of its steps raises", at_first=True)
        for slot, value in self.slots.items():
            value.last = trial.writes.slots.get(slot, entering[value])
        for key, appended in self.lists.items():
            appended.new = trial.writes.appended.get(key, ([], []))[1]
        return trial

    def _earlier(self, appended: Appended) -> Array | None:
        if appended.each is None or any(isinstance(x, Earlier) and x.length is None for x in appended.first):
            return None
        source, steps = self.source, self.index
        if source is not None:
            steps = steps - source.first if source.step > 0 else source.first - steps
            steps = steps if abs(source.step) == 1 else steps // abs(source.step)
        return steps * appended.each + lists.TracedList(appended.first, self.site).length - len(appended.tail)

    def _look_back(self, request: LookBack) -> None:
        appended = next((x for x in self.lists.values() if x.earlier is request.earlier), None)
        if appended is None:
            raise request
        first, count = lists.TracedList(appended.first, self.site), len(appended.tail) + request.count
        if count > tuning.LONGEST_TAIL:
            raise Unstageable("it reads far back in a list that it appends to")
        if not first.is_traced and len(appended.first) < count:
            raise Unstageable("it reads further back in a list than that goes at first", at_first=True)
        items = [first[-back] for back in range(count, len(appended.tail), -1)]
        appended.tail[:0] = [Carried(item, lists.item_templates().covering(UNSET, item)) for item in items]

    def _learn(self, trial: Trial, recording: Recording) -> None:
        """Widen the plan to cover what a pass has written."""
        self.templates = regions.templates([trial.journal], carried=True)
        for key, (items, new) in trial.writes.appended.items():
            self.lists.setdefault(key, Appended(items, list(items), new))
        for slot, last in trial.writes.slots.items():
            if slot not in self.slots and regions.seen(first := regions.held(slot)) is not regions.seen(last):
                self.slots[slot] = Carried(first, first, regions.name_of(slot, self._functions), last=last)
        inner = {name for node in recording.pinned for name in node.found_sizes()}
        for slot, value in self.slots.items():
            if slot.identity in self.lists:
                raise Unstageable("it both changes and lengthens a list")
            if slot.is_variable:
                self._widen_variable(value, inner)
            elif value.first is MISSING or value.last is MISSING:
                raise Unstageable(f"it adds or removes {slot.key!r}", at_first=True)
            else:
                self._widen(value, inner)
        for appended in self.lists.values():
            for value in appended.tail:
                self._widen(value, inner)
        own = {leaf.cell for leaf in self.leaves}
        for cell, memory in trial.writes.cells.items():
            if cell not in own:
                self.cells[cell] = self.cells.get(cell) or memory.conflict

    def _follow_arrays(self, trial: Trial, settled: bool) -> None:
        """The first steps write to the arrays that were there before the loop, and later ones may not."""
        own = {id(leaf.cell): leaf for leaf in self.leaves}
        for value in self.values if settled else ():
            for leaf, last in zip(value.leaves, self.templates.leaves(value.template, value.last)):
                leaf.last = last
                leaf.origins = [own[key] for key in aliases.with_twins(aliases.store_of(last)) if key in own]
        self.changed = [leaf for leaf in self.leaves if leaf.cell in trial.writes.cells]
        for leaf in self.changed:
            self.changed += [origin for origin in leaf.origins if origin not in self.changed]
            first = aliases.store_of(leaf.first)
            for store in aliases.with_twins(first).values():
                if isinstance(store, Cell):
                    self.cells[store] = aliases.shared(self.site)
                elif store is first:
                    raise trial.journal.promotion(store)
                else:
                    self._trace.staging.stale[id(store)] = store, aliases.shared(self.site)

    def _widen(self, value: Carried, inner: set[str]) -> None:
        template = self.templates.covering(value.template, value.last)
        if any(inner & sizes.names_in(hole.shape) for hole in holes(template)):
            raise Unstageable("it leaves an array whose size differs from step to step")
        value.template = template

    def _widen_variable(self, value: Carried, inner: set[str]) -> None:
        """Most variables that a body assigns are its own, and what they held before does not matter."""
        if isinstance(value.first, Conflict):
            value.unread, value.first, value.template = value.first, MISSING, MISSING
        while value.template is not UNSET or not value.unread:
            if variables.is_doubtful(value.first) or variables.is_doubtful(value.last):
                value.template = variables.as_maybe(value.template)
                value.first = variables.as_maybe(value.first)
            try:
                if isinstance(value.last, Conflict):
                    value.unread, value.template = value.last, UNSET
                    return
                value.last = variables.as_maybe(value.last) if variables.is_doubtful(value.first) else value.last
                return self._widen(value, inner)
            except Unstageable as failure:
                value.first, value.template = MISSING, UNSET if value.unread else MISSING
                value.unread = Conflict(Restart(self.site, failure.reason))
