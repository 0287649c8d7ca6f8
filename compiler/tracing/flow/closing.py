"""The node of a loop whose body has been traced, and the state that it leaves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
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

CONSTANTS, ENDLESS = "it computes only constants", "it never ends"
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
        surely = self._runs and not isinstance(plan.length, sizes.Size)  # so Python can take the one step
        if (trial.value is False and surely) or (plan.source is None and trial.value is True):
            raise Unstageable(ENDLESS if trial.value else "it stops in its first step")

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
        flag = trace.lift(goes_on).node
        return {trace.input(flag.type, name="goes_on"): flag, index.node: after.node}

    def _nexts(self) -> dict[Node, Node]:
        plan, trace = self._plan, self._trace
        found = {
            node: self._trial.writes.cells[c].node if c in self._trial.writes.cells else node
            for c, node in plan.inside.items()
        }
        lengths: dict[Node, sizes.Dim] = {}
        for leaf in plan.leaves:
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
        own, used = {id(leaf.cell) for leaf in plan.leaves}, [leaf for leaf in plan.leaves if leaf.node in read]
        firsts = {leaf: store for leaf in used if (store := aliases.store_of(leaf.first)) is not None}
        lasts = {leaf: store for leaf in used if (store := aliases.store_of(leaf.last)) is not None}
        items = [store for stores in self._items for store in stores]

        def is_shared(leaf: Leaf, store: aliases.Store) -> bool:
            others = (*items, *(other for holder, other in lasts.items() if holder is not leaf))
            old = (self._is_old(twin) for key, twin in aliases.with_twins(store).items() if key not in own)
            return any(aliases.overlap(store, other) for other in others) or any(old)

        shared = {leaf for leaf, store in lasts.items() if is_shared(leaf, store)}
        shared |= {leaf for appended in plan.lists.values() for value in appended.tail for leaf in value.leaves}
        for _ in lasts:
            shared |= {leaf for leaf in lasts if not shared.isdisjoint(leaf.origins)}
        for leaf, first in firsts.items():
            if self._is_changed(first):
                twice = any(aliases.overlap(first, other) for holder, other in firsts.items() if holder is not leaf)
                if first in written or twice or leaf not in plan.changed:
                    raise Unstageable(_SHARED, at_first=True)
        if any((leaf in shared and leaf.cell in written) or self._is_changed(lasts.get(leaf)) for leaf in used):
            raise Unstageable(_SHARED)
        if any(self._is_changed(store) for stores in self._items for store in stores):
            raise Unstageable("it appends an array that it goes on to change in place")

    def _is_changed(self, store: aliases.Store | None) -> bool:
        return any(isinstance(x, Cell) and x in self._plan.cells for x in aliases.with_twins(store).values())

    def _is_old(self, store: aliases.Store) -> bool:
        return self._trial.journal.is_old(store)

    def _require_worth(self, node: Node) -> None:
        trace, steps = self._trace, SCAN.repeats(node)
        constant = all(map(trace.is_constant, node.inputs)) and not node.parameter_sizes()
        # Python's steps would leave no plain values in a matrix that is traced already.
        constant = constant and not any(holder.varies() for holder in self._trial.journal.composites())
        if constant and not trace.staging.ours and (self._is_open or SCAN.cost(node) <= tuning.CONSTANT_LOOP_SECONDS):
            raise Unstageable(CONSTANTS)
        if isinstance(self._plan.length, int) and steps <= tuning.MOST_EXACT_STEPS:
            for leaf in (leaf for leaf in self._plan.leaves if leaf.node.type == INDEX and peek(leaf.hole.weak)):
                if isinstance(leaf.last, Tracer) and _multiplies(leaf.last.node, leaf.node):
                    raise Unstageable("a Python int that it multiplies may outgrow 64 bits")

    def _may_be(self, leaf: Leaf) -> list[aliases.Store | None]:
        """The arrays that Python might leave in a carry's place."""
        passed = list(leaf.origins)
        for other in passed:
            passed += [origin for origin in other.origins if origin not in passed]
        firsts = [other.first for other in passed + [leaf] * (not self._runs)]
        return [aliases.store_of(x) for x in (*firsts, *(other.last for other in (leaf, *passed)))]

    def _together(self) -> set[tuple[Leaf, Leaf]]:
        """The carries that may be one array after the loop."""
        arrays = [leaf for leaf in self._plan.leaves if not peek(leaf.hole.scalar)]
        own, pairs = {id(leaf.cell) for leaf in arrays}, list(itertools.permutations(arrays, 2))

        def meet(a: Leaf, b: Leaf) -> bool:
            """In what a step makes, or in an older array that it assigns."""
            last, reached = aliases.store_of(a.last), aliases.with_twins(*self._may_be(b))
            old = (x for key, x in aliases.with_twins(last).items() if key not in own and self._is_old(x))
            return aliases.overlap(last, aliases.store_of(b.last)) or any(id(store) in reached for store in old)

        before = {(a, b) for a, b in pairs if aliases.overlap(aliases.store_of(a.first), aliases.store_of(b.first))}
        after = {(a, b) for a, b in pairs if meet(a, b) or meet(b, a)}
        for _ in arrays:
            known = before | after
            after |= {(a, b) for a, b in pairs if not known.isdisjoint(itertools.product(a.origins, b.origins))}
        return after if self._runs else after | before

    def _leave(self, results: dict[Node, Node], rows: Iterator[Node]) -> None:
        plan, trace, site = self._plan, self._trace, self._plan.site
        stores: list[tuple[Tracer, Sequence[aliases.Store | None]]] = []
        left_by: list[Leaf] = []  # the first of those

        def after(leaf: Leaf) -> Tracer:
            node = results[leaf.node]
            node.name = leaf.node.name
            if leaf.hole.shrinks:
                length = results[plan.lengths[key := length_key(leaf.hole)]]
                trace.indices.bound(length, [trace.indices.of(0)], [trace.indices.of(key[0])])
                index = front(leaf.hole, trace.measure(length))
                node = trace.add(SLICE_AT, (node, trace.constant(np.int64(0))), {"index": index})
            stores.append((array := leaf.hole.holding(node), self._may_be(leaf)))
            left_by.append(leaf)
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
                array._view.writable = not any(map(self._is_old, aliases.with_twins(*found).values()))
                stores.append((array, found))
            mask = None if piece.mask is None else trace.wrap(next(rows))
            runs.setdefault(key, []).append((replace(piece, arrays=arrays, mask=mask, site=site), counted))
        for key, run in runs.items():
            appended = plan.lists[key]
            regions.store_items(appended.items, [*appended.first, lists.flattened(run, site)], site)
        own, together = {id(leaf.cell) for leaf in plan.leaves}, self._together()
        aliases.entangle(
            stores,
            lambda store: id(store) not in own and self._is_old(store),
            lambda i, j: j >= len(left_by) or (left_by[i], left_by[j]) in together,
            site,
        )
