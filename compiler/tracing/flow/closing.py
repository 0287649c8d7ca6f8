"""The node of a loop whose body has been traced, and the state that it leaves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Node, sizes
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.control.counts import INDEX, RANGE
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ADD, MULTIPLY, SUBTRACT
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow import aliases, lists, regions, variables
from gradfuse.compiler.tracing.flow.carrying import Carrying, Leaf, front, length_key
from gradfuse.compiler.tracing.flow.holes import UNSET, Nest, filled, holes
from gradfuse.compiler.tracing.flow.journal import Memory
from gradfuse.compiler.tracing.flow.lists import Rows
from gradfuse.compiler.tracing.flow.regions import Trial
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.kinds import peek
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

CONSTANTS = "it computes only constants"
_SHARED = "an array that it changes in place has two names"


def _multiplies(node: Node, carry: Node, grown: bool = False, depth: int = 4) -> bool:
    """Whether a carry's next value is a product of the carry, or a sum that holds one."""
    if node is carry or not depth or node.op not in (ADD, SUBTRACT, MULTIPLY):
        return node is carry and grown
    grown = grown or (node.op is MULTIPLY and all(value_of(source) not in (1, -1) for source in node.inputs))
    return any(_multiplies(source, carry, grown, depth - 1) for source in node.inputs)


class Closing:
    """`starts` is the first test of a `while`."""

    def __init__(self, starts: Array, plan: Carrying, recording: Recording, trial: Trial) -> None:
        self._plan, self._recording, self._trial, self._starts, self._trace = plan, recording, trial, starts, current()
        self._is_open = plan.source is None or trial.value is not True
        self._runs = starts is True and (plan.length is None or self._trace.indices.of(plan.length).least() >= 1)
        self._pieces: list[tuple[int, Rows, bool]] = []  # by list: a step's rows, and whether they have their axis
        self._items: list[list[aliases.Store]] = []  # the memory of each array of those
        if trial.value is False or (plan.source is None and trial.value is True):
            raise Unstageable("it never ends" if trial.value else "it stops in its first step")

    def run(self) -> None:
        plan, trace = self._plan, self._trace
        with regions.with_cells(self._trial.writes):
            flags = self._control()
            nexts = self._nexts()
            rows = list(self._rows())
        counted = [] if self._is_open else [plan.index.node]
        own = [*flags, *nexts, *counted]
        body, captures = self._recording.close(own, [*flags.values(), *nexts.values(), *rows], indices=True)
        if body.own_sizes & sizes.names_in(tuple(row.shape for row in rows)):
            raise Unstageable("what it appends differs in size from step to step")
        read = {source for node in body.nodes for source in node.inputs}.union(body.outputs)
        self._require_no_sharing({node for node, inside in zip(own, body.inputs) if inside in read})
        firsts = self._firsts(list(flags))
        params = {"body": body, "carries": len(firsts), "sequences": len(counted), "reverse": False}
        if self._is_open:
            params["count"] = trace.new_size(self._most_steps())
        else:
            assert plan.source is not None
            params["length"], start = plan.length, trace.lift(plan.source.first).node
            firsts.append(trace.add(RANGE, (start,), {"size": plan.length, "step": plan.source.step}))
        node = SCAN.node(*firsts, *captures, tag=trace.here(), **params)
        self._require_worth(node)
        results = trace.parts(trace.enter(node))[: len(node.type.parts)]
        self._leave(dict(zip(own, results[: len(own) - len(counted)])), iter(results[len(own) - len(counted) :]))

    def _most_steps(self) -> int | None:
        most = math.inf if self._plan.length is None else self._trace.indices.of(self._plan.length).most()
        return int(most) if most < tuning.UNKNOWN_STEPS else None

    def _control(self) -> dict[Node, Node]:
        """The next values of the two carries that take the place of a length."""
        trace, source, index = self._trace, self._plan.source, self._plan.index
        if not self._is_open:
            return {}
        after, goes_on = index + (source.step if source else 1), self._trial.value
        if source is not None:
            goes_on = goes_on & (after < source.stop if source.step > 0 else after > source.stop)
        return {trace.input(goes_on.node.type, name="goes_on"): goes_on.node, index.node: after.node}  # type: ignore[attr-defined]

    def _nexts(self) -> dict[Node, Node]:
        plan, trace = self._plan, self._trace
        found = {
            node: self._trial.writes.cells[c].node if c in self._trial.writes.cells else node
            for c, node in plan.inside.items()
        }
        lengths: dict[Node, sizes.Dim] = {}
        for value in plan.values:
            for leaf, last in zip(value.leaves, plan.templates.leaves(value.template, value.last)):
                leaf.last = last
                after = leaf.node if leaf.last is UNSET else lists.node_of(hooks.use(leaf.last), leaf.hole)
                if leaf.hole.shrinks:
                    length = after.shape[leaf.hole.shrinks[0]]
                    known = lengths.setdefault(plan.lengths[length_key(leaf.hole)], length)
                    if trace.indices.of(known) != trace.indices.of(length):
                        raise Unstageable("arrays that shrink alike at first go on to shrink differently")
                    after = self._padded(leaf, leaf.node, after)
                elif after.shape != leaf.hole.shape:
                    after = trace.add(BROADCAST, (after,), {"shape": leaf.hole.shape})
                found[leaf.node] = after
        return found | {node: trace.lift(lengths[node]).node for node in plan.lengths.values()}

    def _padded(self, leaf: Leaf, whole: Node, part: Node) -> Node:
        assert leaf.hole.shrinks is not None
        params = {"index": front(leaf.hole, part.shape[leaf.hole.shrinks[0]]), "add": False}
        return self._trace.add(PUT_AT, (whole, part, self._trace.constant(np.int64(0))), params)

    def _rows(self) -> Iterator[Node]:
        templates = lists.item_templates()
        for key, appended in self._plan.lists.items():
            for piece in appended.new:
                if not isinstance(piece, Rows):
                    template = templates.covering(UNSET, piece)
                    rows = Rows(template, templates.leaves(template, piece), None, self._plan.site)
                    if not rows.arrays:
                        raise Unstageable("it appends something other than numbers")
                    nests = (
                        x for part, x in templates.parts(template, piece) if isinstance(part, Nest) and part.is_mutable
                    )
                    if any(map(self._trial.journal.is_old, nests)):
                        raise Unstageable("it appends an object that each step shares")
                rows = piece if isinstance(piece, Rows) else rows
                self._pieces.append((key, rows, rows is piece and (rows.mask is None or bool(rows.mask.ndim))))
                for array, hole in zip(rows.arrays, holes(rows.template)):
                    self._items.append([store for store in [aliases.store_of(array)] if store is not None])
                    yield lists.node_of(hooks.use(array), hole)
                yield from [rows.mask.node] if rows.mask is not None else []

    def _firsts(self, flags: list[Node]) -> list[Node]:
        plan, trace, source = self._plan, self._trace, self._plan.source
        starts = self._starts if source is None else self._runs or trace.lift(plan.length) > 0
        found = [trace.lift(x).node for x in (starts, source.first if source else 0)][: len(flags)]
        found += [cell.node for cell in plan.inside]
        found += [
            lists.node_of(hooks.use(leaf.first) if leaf.first is not UNSET else UNSET, leaf.hole)
            for leaf in plan.leaves
        ]
        return found + [trace.lift(whole).node for whole, _ in plan.lengths]

    def _require_no_sharing(self, read: set[Node]) -> None:
        """Each carry is an array of its own. That is wrong if two are one array in Python, and a step changes it."""
        plan, written = self._plan, self._trial.writes.cells
        firsts = Counter(id(aliases.store_of(leaf.first)) for leaf in plan.leaves if leaf.node in read)
        lasts = {leaf: store for leaf in plan.leaves if (store := aliases.store_of(leaf.last)) is not None}
        holders = Counter(id(store) for leaf, store in lasts.items() if leaf.node in read)
        holders.update(id(store) for stores in self._items for store in stores)
        own = {id(leaf.cell): leaf for leaf in plan.leaves}
        shared = {
            leaf
            for leaf, store in lasts.items()
            if holders[id(store)] > 1
            or (isinstance(store, Cell) and store.twins)
            or (id(store) not in own and self._is_old(store))
        }
        shared |= {leaf for appended in plan.lists.values() for value in appended.tail for leaf in value.leaves}
        for _ in lasts:
            shared |= {leaf for leaf, store in lasts.items() if own.get(id(store)) in shared}
        for leaf in (leaf for leaf in plan.leaves if leaf.node in read):
            first = aliases.store_of(leaf.first)
            changed = isinstance(first, Cell) and first in plan.cells
            if changed and (first in written or firsts[id(first)] > 1 or leaf.cell not in written):
                raise Unstageable(_SHARED, at_first=True)
            if (leaf in shared and leaf.cell in written) or self._is_changed(lasts.get(leaf)):
                raise Unstageable(_SHARED)
        if any(self._is_changed(store) for stores in self._items for store in stores):
            raise Unstageable("it appends an array that it goes on to change in place")

    def _is_changed(self, store: aliases.Store | None) -> bool:
        return isinstance(store, Cell) and store in self._plan.cells

    def _is_old(self, store: aliases.Store) -> bool:
        return self._trial.journal.is_old(store)

    def _require_worth(self, node: Node) -> None:
        trace, steps = self._trace, SCAN.repeats(node)
        constant = all(map(trace.is_constant, node.inputs)) and not node.parameter_sizes()
        if constant and (self._is_open or SCAN.cost(node) <= tuning.CONSTANT_LOOP_SECONDS):
            raise Unstageable(CONSTANTS)
        if isinstance(self._plan.length, int) and steps <= tuning.MOST_EXACT_STEPS:
            for leaf in (leaf for leaf in self._plan.leaves if leaf.node.type == INDEX and peek(leaf.hole.weak)):
                if isinstance(leaf.last, Tracer) and _multiplies(leaf.last.node, leaf.node):
                    raise Unstageable("a Python int that it multiplies may outgrow 64 bits")

    def _may_be(self, leaf: Leaf) -> list[aliases.Store]:
        """The arrays that Python might leave in a carry's place."""
        own = {id(other.cell): other for other in self._plan.leaves}
        found, passed = [aliases.store_of(leaf.last)] + [aliases.store_of(leaf.first)] * (not self._runs), []
        while (other := own.get(id(aliases.store_of(leaf.last)))) is not None and other not in passed:
            passed.append(leaf := other)
            found += [aliases.store_of(leaf.first), aliases.store_of(leaf.last)]
        stores = [store for store in found if store is not None]
        return stores + [twin for store in stores for twin, _ in getattr(store, "twins", ())]

    def _leave(self, results: dict[Node, Node], rows: Iterator[Node]) -> None:
        plan, trace, site = self._plan, self._trace, self._plan.site
        stores: list[tuple[Tracer, list[aliases.Store]]] = []

        def after(leaf: Leaf) -> Tracer:
            node = results[leaf.node]
            node.name = leaf.node.name
            if leaf.hole.shrinks:
                length = results[plan.lengths[key := length_key(leaf.hole)]]
                trace.indices.bound(length, [trace.indices.of(0)], [trace.indices.of(key[0])])
                index = front(leaf.hole, trace.measure(length))
                node = trace.add(SLICE_AT, (node, trace.constant(np.int64(0))), {"index": index})
            stores.append((array := leaf.hole.holding(node), self._may_be(leaf)))
            aliases.follow_kinds(array, [leaf.first])
            return array

        for cell, node in plan.inside.items():
            regions.store_cell(cell, Memory(results[node], plan.cells[cell]))
        for slot, value in plan.slots.items():
            sides = [value.last] + [value.first] * (not self._runs)
            nests = (pair for side in sides for pair in plan.templates.parts(value.template, side))
            old = [x for part, x in nests if isinstance(part, Nest) and part.is_mutable and self._is_old(x)]
            for holder in old:
                aliases.keep_unchanged(holder, site)
            left = filled(
                value.template, map(after, value.leaves), (lambda x: aliases.keep_unchanged(x, site)) if old else None
            )
            if isinstance(left, variables.Maybe) and self._runs and variables.as_maybe(value.last).assigned is True:
                left = left.value
            regions.store(slot, value.unread if value.template is UNSET and value.unread else variables.settled(left))
        items, runs = iter(self._items), dict[int, list[tuple[Rows, bool]]]()
        for key, piece, counted in self._pieces:
            arrays = [trace.wrap(next(rows)) for _ in piece.arrays]
            for array, found in zip(arrays, items):
                array._view.writable = not any(map(self._is_old, found))
                stores.append((array, found))
            mask = None if piece.mask is None else trace.wrap(next(rows))
            runs.setdefault(key, []).append((replace(piece, arrays=arrays, mask=mask, site=site), counted))
        for key, run in runs.items():
            appended = plan.lists[key]
            regions.store_items(appended.items, [*appended.first, lists.flattened(run, site)], site)
        aliases.entangle(stores, (store for _, found in stores for store in found if self._is_old(store)), site)
