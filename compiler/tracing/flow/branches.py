"""An `if` on a traced value: both arms run from the same state, and what they write is merged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array, Graph, Node, Tag, sizes
from gradfuse.compiler.ops.basic import CONSTANT, value_of
from gradfuse.compiler.ops.control.cond import conditional
from gradfuse.compiler.ops.elementwise import WHERE
from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow import aliases, errors, lists, regions, variables
from gradfuse.compiler.tracing.flow.holes import UNSET, Conflict, Hole, Nest, filled, holes
from gradfuse.compiler.tracing.flow.journal import Memory, Slot
from gradfuse.compiler.tracing.flow.lists import Rows, TracedList
from gradfuse.compiler.tracing.flow.regions import Trial
from gradfuse.compiler.tracing.flow.staging import Restart, Site, Unstageable
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Arm = Callable[[], object]


def nothing() -> None:
    pass


def test(value: Any) -> Array:
    """A truth: a bool, or a traced one if calls may differ in it."""
    if type(value) is bool:
        return value
    trace = current()
    if isinstance(value, TracedList | sizes.Size):
        value = (value.length if isinstance(value, TracedList) else value) > 0
    if type(value) is not Tracer or not trace.staging.enabled or value.size != 1:
        return bool(value)
    truth = trace.lift(value).astype(bool).reshape(()) if value.ndim or value.dtype != bool else value
    if trace.is_constant(truth.node):
        return bool(truth)
    return Hole((), truth.dtype, scalar=True, counts=True).holding(truth.node)


def negated(value: object) -> Array:
    truth = test(value)
    return not truth if type(truth) is bool else test(np.logical_not(truth))


def branch(condition: object, then: Arm | None, otherwise: Arm | None, site: Site | None = None) -> object:
    truth, arms = test(condition), (then or nothing, otherwise or nothing)
    if type(truth) is not bool:
        functions = [arm for arm in (then, otherwise) if isinstance(arm, FunctionType)]
        site, staging = site or regions.site_of(functions[0]), current().staging
        reason = staging.objection(site)
        try:
            if reason:
                raise Unstageable(reason)
            result = regions.staged(site, lambda: _Merge(truth, site, functions).run(arms))
            if not isinstance(result, _Survivor):
                return result
            truth = not result.side
        except Unstageable as failure:
            if staging.loops and not current().has_example(truth.node):
                raise
            staging.failed(site, failure.reason)
    return arms[not truth]()


def both(first: object, second: Arm) -> object:
    return branch(first, second, lambda: first)


def either(first: object, second: Arm) -> object:
    return branch(first, lambda: first, second, regions.site_of(second))  # type: ignore[arg-type]


class _Merge:
    def __init__(self, truth: Tracer, site: Site, functions: Sequence[FunctionType]) -> None:
        self._truth, self._site, self._functions, self._trace = truth, site, functions, current()
        self._tag: Tag = self._trace.here()
        self._trials: list[Trial] = []
        self._pinned: list[list[Node]] = []
        self._pairs: dict[tuple[Node, Node], Node | None] = {}  # what the arms give, and the node that has either
        self._arrays: dict[tuple[int, int], tuple[Tracer, Sequence[object]]] = {}  # by the ids of what the arms hold
        self._stores: list[tuple[Tracer, list[aliases.Store | None]]] = []  # with what each arm has

    def run(self, arms: Sequence[Arm]) -> object:
        with regions.tentatively() as recording:
            self._recording = recording
            for arm, outcome in zip(arms, (True, False)):
                self._trace.staging.tested.append((self._truth.node, outcome))
                try:
                    self._trials.append(regions.on_trial(arm, self._functions))
                finally:
                    self._trace.staging.tested.pop()
                self._pinned.append(recording.pinned)
                recording.abandon()
            self._templates = regions.templates([trial.journal for trial in self._trials], carried=False)
            if any(trial.error for trial in self._trials):
                return self._after_error()
            writes = [trial.writes for trial in self._trials]
            cells = {cell: self._cell(cell) for side in writes for cell in side.cells}
            slots = {slot: self._slot(slot) for slot in dict.fromkeys(slot for side in writes for slot in side.slots)}
            appended = {key: items for side in writes for key, (items, _) in side.appended.items()}
            tails = [self._tail([side.appended.get(key, ([], []))[1] for side in writes]) for key in appended]
            value = self._merged(*(trial.value for trial in self._trials))
            self._close()
        for cell, memory in cells.items():
            regions.store_cell(cell, memory())
        for slot, made in slots.items():
            regions.store(slot, new := made())
            if type(new := getattr(new, "value", new) if isinstance(new, variables.Maybe) else new) is Tracer:
                new._view.cell.node.name = new._view.cell.node.name or regions.name_of(slot, self._functions)
        for items, tail in zip(appended.values(), tails):
            regions.store_items(items, [*items, *tail()], self._site)
        result = value()
        aliases.entangle(self._stores, self._is_old, self._together, self._site)
        return result

    def _together(self, i: int, j: int) -> bool:
        return any(map(aliases.overlap, self._stores[i][1], self._stores[j][1]))

    def _is_old(self, value: object) -> bool:
        return any(trial.journal.is_old(value) for trial in self._trials[: 1 if isinstance(value, Cell) else 2])

    def _after_error(self) -> object:
        """An arm that raises is a check. What follows it is the other arm, with no need to merge."""
        trace, side = self._trace, 0 if self._trials[0].error else 1
        error, other, outermost = self._trials[side].error, self._trials[1 - side], None
        assert error is not None
        if trace.journal is not None:
            *_, outermost = trace.journal.chain()
        if other.error and outermost is None:
            raise Unstageable("both of its arms raise")
        if trace.catching:  # compiled code cannot go on in an `except`, so such a call is left to Python
            if not trace.staging.loops or outermost is None or outermost.catching < trace.catching:
                raise Unstageable("one arm raises an exception that the function may catch")
            trace.guard(self._truth.node, np.bool_(side), "this raises an exception that the function may catch")
        else:
            with trace.standing_for(Tag(origin.of_exception(error))):
                self._pinned[side].append(errors.add(error))
            self._recording.abandon()
            self._pinned[1 - side] = []
            self._close()
        return _Survivor(1 - side)

    def _slot(self, slot: Slot) -> Callable[[], object]:
        before = regions.held(slot) if any(slot not in trial.writes.slots for trial in self._trials) else MISSING
        values = [trial.writes.slots.get(slot, before) for trial in self._trials]
        if not slot.is_variable:
            if any(value is MISSING for value in values):
                raise Unstageable(f"only one arm gives a value to {slot.key!r}")
            return self._merged(*values)
        conflict = next((value for value in values if isinstance(value, Conflict)), None)
        try:
            if conflict is None:
                made = self._merged(
                    *(map(variables.as_maybe, values) if any(map(variables.is_doubtful, values)) else values)
                )
                return lambda: variables.settled(made())
        except Unstageable as failure:
            conflict = Conflict(Restart(self._site, failure.reason))
        return lambda: conflict

    def _cell(self, cell: Cell) -> Callable[[], Memory]:
        a, b = (trial.writes.cells.get(cell) or Memory(cell.node, cell.conflict) for trial in self._trials)
        self._pairs.setdefault((a.node, b.node), a.node if a.node is b.node else None)
        return lambda: Memory(self._pairs[a.node, b.node] or a.node, a.conflict or b.conflict)

    def _nodes(self, side: int, leaves: Sequence[object], found: Sequence[Hole]) -> list[Node]:
        with regions.with_cells(self._trials[side].writes):
            self._trace.pinned += self._pinned[side]
            nodes = [lists.node_of(hooks.use(leaf), hole) for leaf, hole in zip(leaves, found)]
            self._pinned[side] = self._recording.pinned
            self._recording.abandon()
        return nodes

    def _merged(self, a: object, b: object) -> Callable[[], object]:
        """What gives `a` or `b`, once the node has been made."""
        template = self._templates.of_both(a, b)
        found, sides = holes(template), [self._templates.leaves(template, value) for value in (a, b)]
        inner = {name for nodes in self._pinned for node in nodes for name in node.found_sizes()}
        if not inner.isdisjoint(sizes.names_in(tuple(hole.shape for hole in found))):
            raise Unstageable("an arm makes an array whose size only it knows")
        pairs = list(zip(*(self._nodes(side, leaves, found) for side, leaves in enumerate(sides))))
        for pair, leaves in zip(pairs, zip(*sides)):
            self._pairs.setdefault(pair, self._known(pair, leaves))
        parts = (part for value in (a, b) for part in self._templates.parts(template, value))
        old = [x for part, x in parts if isinstance(part, Nest) and part.is_mutable and self._is_old(x)]

        def made() -> object:
            for holder in old:
                aliases.keep_unchanged(holder, self._site)
            leaves = map(self._array, found, pairs, zip(*sides))
            return filled(template, leaves, (lambda new: aliases.keep_unchanged(new, self._site)) if old else None)

        return made

    def _known(self, pair: tuple[Node, Node], leaves: Sequence[object]) -> Node | None:
        """The node for a pair that needs no arms."""
        outside = [node.op is CONSTANT or node.serial < self._recording.start for node in pair]
        for node, out, other in zip(pair, outside, leaves[::-1]):
            if out and other is UNSET:
                return node
        if not all(outside) or pair[0].ndim or pair[0].type.inexact:
            return None
        if pair[0].dtype == bool and [value_of(node) for node in pair] == [True, False]:
            return self._truth.node
        return pair[0] if pair[0] is pair[1] else Node(WHERE, (self._truth.node, *pair), {}, pair[0].type, self._tag)

    def _array(self, hole: Hole, pair: tuple[Node, Node], leaves: Sequence[object]) -> Tracer:
        key = id(leaves[0]), id(leaves[1])
        if key not in self._arrays or not hole.shape:
            array = hole.holding(self._pairs[pair] or pair[0])
            self._arrays[key] = array, leaves
            self._stores.append((array, list(map(aliases.store_of, leaves))))
            aliases.follow_kinds(array, leaves)
        return self._arrays[key][0]

    def _tail(self, sides: list[list[object]]) -> Callable[[], list[object]]:
        """What the arms append to one list."""
        if len(sides[0]) == len(sides[1]) and not any(isinstance(x, Rows) for side in sides for x in side):
            merged = [self._merged(a, b) for a, b in zip(*sides)]
            return lambda: [item() for item in merged]
        pieces = [self._optional(piece, side) for side in range(2) for piece in sides[side]]
        return lambda: [piece() for piece in pieces]

    def _optional(self, piece: object, side: int) -> Callable[[], Rows]:
        if not isinstance(piece, Rows):
            template = lists.item_templates().covering(UNSET, piece)
            piece = Rows(template, self._templates.leaves(template, piece), True, self._site)
        if not piece.arrays:
            raise Unstageable("one arm appends something other than numbers")
        mask = (
            np.ones_like(piece.arrays[0], bool, shape=piece.arrays[0].shape[:1]) if piece.mask is None else piece.mask
        )
        blank = np.zeros_like(mask) if np.ndim(mask) else False
        arrays = self._merged(*(tuple(piece.arrays), UNSET)[:: -1 if side else 1])
        flags = self._merged(*(mask, blank)[:: -1 if side else 1])
        return lambda: replace(piece, arrays=list(arrays()), mask=flags())  # type: ignore[call-overload]

    def _close(self) -> None:
        trace, pairs = self._trace, [pair for pair, node in self._pairs.items() if node is None]
        arms: list[tuple[Graph, Sequence[Node]]] = []
        hoisted: list[Node] = []
        for side, pinned in enumerate(self._pinned):
            trace.pinned += pinned
            arms.append(self._recording.close((), [pair[side] for pair in pairs], indices=True))
            hoisted += self._recording.pinned
            self._recording.abandon()
        trace.pinned += hoisted
        if pairs or any(graph.pinned for graph, _ in arms):
            with trace.standing_for(self._tag):
                self._pairs |= zip(pairs, trace.parts(trace.enter(conditional(self._truth.node, arms, self._tag))))


class _Survivor(NamedTuple):
    """The arm that does not raise. It runs again, after the check."""

    side: int
