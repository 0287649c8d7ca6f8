"""Work that does not depend on the step before moves out of its loop, and is done for all the steps at once.

What only a sum or an array being filled needs goes after the loop. If nothing else is left, so does the loop.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff.batching import batch, for_all
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE, part
from gradfuse.compiler.ops.contract import Contract
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ADD, NEGATIVE, SUBTRACT, WHERE, Elementwise
from gradfuse.compiler.ops.indexing import GATHER, SLICE
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, is_gathered, is_safe, moving_shape, same_place
from gradfuse.compiler.ops.reduce import SUM, Reduce
from gradfuse.compiler.ops.rows import lined_up, varies
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, RESHAPE, STACK, TRANSPOSE
from gradfuse.compiler.passes.builder import Builder
from gradfuse.compiler.passes.cleanup import cse, dce
from gradfuse.compiler.passes.loops import sweeps
from gradfuse.compiler.passes.loops.branches import as_selects, can_select
from gradfuse.compiler.passes.loops.tidy import has_loops, prune
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.tracing.trace import Trace

_MOVERS = frozenset({CONSTANT, SIZE, SLICE, GATHER, RESHAPE, TRANSPOSE, BROADCAST, STACK, CONCATENATE})


class Policy(NamedTuple):
    """`all_it_can` where any step of a loop is slow, as in Python. Else only what vectors do much faster moves."""

    all_it_can: bool
    fewest_steps: int = tuning.FEWEST_SPREAD


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    return set(Graph.reaching((), nodes).nodes)


def _is_slow(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.slowness > 1


def _with_selects(body: Graph, chosen: Collection[Node]) -> Graph:
    results: dict[Node, list[Node]] = {}

    def selected(old: Node, node: Node) -> Node | None:
        if old in chosen:
            results[old] = as_selects(node)
        return results[old.inputs[0]][old.params["index"]] if old.op is PART and old.inputs[0] in results else None

    return dce(simplify(cse(body.rewritten(selected)), final=False)) if chosen else body


def _following(loop: Loop, carry: Node) -> list[Node] | None:
    """The steps that a carry reaches, unless it reaches more than its own next value."""
    reached = {carry: None}
    for step in loop.steps:
        if not reached.keys().isdisjoint(step.inputs):
            reached[step] = None
    others = [*loop.rows, *(after for other, after in loop.next.items() if other is not carry)]
    return list(reached)[1:] if loop.next[carry] in reached and reached.keys().isdisjoint(others) else None


def _increment(carry: Node, steps: list[Node], after: Node) -> Node | None:
    """What a step adds to a carry that it only adds to."""
    zero = CONSTANT.of(0, carry.dtype, after)
    added = {carry: zero}
    for step in steps:
        a, b = step.inputs[-2:] if len(step.inputs) > 1 else (carry, carry)
        if step.type != carry.type or carry.dtype.kind == "b":
            return None
        if step.op is WHERE and a in added and b in added:
            added[step] = WHERE.node(step.inputs[0], added[a], added[b], tag=step)
        elif step.op in (ADD, SUBTRACT) and (a in added) != (b in added) and (a in added or step.op is ADD):
            so_far, term = (added[a], b) if a in added else (added[b], a)
            first = term if step.op is ADD else NEGATIVE.node(term, tag=step)
            added[step] = first if so_far is zero else step.op.node(so_far, term, tag=step)
        else:
            return None
    return added[after]


class _Fission:
    def __init__(self, loop: Loop, policy: Policy) -> None:
        self.loop, self._policy, self._b = loop, policy, Builder(final=False)
        self._b.tag = loop.tag
        self._own, self._steps = loop.body.own_sizes, max(sizes.typical(loop.length), 1)
        whole = loop.body
        selectable = [step for step in loop.steps if step.op is COND and can_select(step) and self._is_cheap(step)]
        loop.body = _with_selects(whole, selectable)
        self._sort_carries()
        loop.body = whole
        serial = self._needed()
        loop.body = _with_selects(whole, [step for step in selectable if step not in serial])
        self._sort_carries()

    def _is_cheap(self, cond: Node) -> bool:
        """Whether vectors of both arms beat one arm at a time."""
        forms = (x.op.c.get("f") for arm in cond.bodies for x in arm.walk() if isinstance(x.op, Elementwise))
        return self._policy.all_it_can or sum(form.cost for form in forms if form) <= tuning.C_SELECTED_COST

    def _read_as_at_first(self) -> None:
        """A step that reads only the part of an array that it alone writes finds there what the loop began with."""
        loop, users, reads = self.loop, self.loop.body.users(), dict[Node, Node]()
        for carry, put in loop.next.items():
            if put.op is PUT_AT and put.inputs[0] is carry and not users[put] and self._fits(put.inputs[1]):
                others = [x for x in users[carry] if x is not put]
                if all(x.op is SLICE_AT and same_place(x, put) for x in others) and sweeps.sweep_of(loop, put, self._b):
                    reads |= {x: x.on((loop.invariant(loop.carries[carry]), *x.inputs[1:])) for x in others}
        if reads:
            loop.body = loop.body.rewritten(lambda old, _: reads.get(old))

    def _sort_carries(self) -> None:
        self._read_as_at_first()
        loop = self.loop
        self.sums: dict[Node, Node] = {}  # each with what a step adds
        self.fills: dict[Node, list[Node]] = {}  # each with the updates of a step
        for carry in list(loop.carries)[loop.open :]:
            if not (steps := _following(loop, carry)):
                continue
            if self._only_fills(carry, steps):
                self.fills[carry] = steps
            elif (term := _increment(carry, steps, loop.next[carry])) and self._fits(term):
                self.sums[carry] = term

    def _only_fills(self, carry: Node, steps: list[Node]) -> bool:
        chained = all(x.op is PUT_AT and x.inputs[0] is before for x, before in zip(steps, [carry, *steps]))
        if (
            not chained
            or steps[-1] is not self.loop.next[carry]
            or {carry, *steps} & {y for x in steps for y in x.inputs[1:]}
        ):
            return False
        if len(steps) > 1 and not all(x.params["add"] for x in steps):
            return False
        return all(
            self._fits(x.inputs[1]) and self._own.isdisjoint(x.size_names()) and self._can_fill(x) for x in steps
        )

    def _can_fill(self, put: Node) -> bool:
        if sweeps.sweep_of(self.loop, put, self._b):
            return True
        if all(x in self.loop.invariants or x.op is CONSTANT for x in put.inputs[2:]):
            return bool(put.params["add"]) and (self.loop.runs or is_safe(put))
        return self._policy.all_it_can and is_gathered(put)

    def _fits(self, node: Node) -> bool:
        elements = node.type.elements
        small = elements <= tuning.SPREAD_ROW and self._steps * elements <= tuning.SPREAD_ELEMENTS
        return small and self._own.isdisjoint(sizes.names_in(node.type))

    def _can_move(self, node: Node) -> bool:
        if node.op is SLICE_AT:
            known = is_gathered(node) or sweeps.swept(self.loop, node, self._b) is not None
        else:
            known = node.op in _MOVERS or isinstance(node.op, Elementwise | Reduce | Contract)
            known |= isinstance(node.op, Kernel) and not (node.bodies or node.type.parts) and self._policy.all_it_can
        return known and (not node.inputs or self._fits(node)) and self._own.isdisjoint(node.size_names())

    def _needed(self) -> set[Node]:
        """What the other carries need, step by step."""
        loop = self.loop
        ends = [after for carry, after in loop.next.items() if carry not in self.sums and carry not in self.fills]
        return _ancestors([*ends, *(step for step in loop.steps if step.pinned)])

    def results(self) -> tuple[Node | None, list[Node]] | None:
        """What is left of the loop, and the values that take the place of its results."""
        loop, carries = self.loop, list(self.loop.carries)
        wanted = [*self.sums.values(), *(x for steps in self.fills.values() for put in steps for x in put.inputs[1:])]
        graph = Graph.reaching((), [*wanted, *loop.rows])
        steps = [node for node in graph.nodes if node.op is not INPUT]
        serial = self._needed()
        serial |= _ancestors(step for step in steps if not self._can_move(step))
        moved = [
            step
            for step in _in_order([*wanted, *loop.rows])
            if step.op is not INPUT and (step not in serial or not step.inputs)
        ]
        read = dict.fromkeys(x for x in (*(y for step in moved for y in step.inputs), *wanted) if x not in moved)
        if not all(self._fits(x) or x in loop.invariants for x in read):
            return None
        early = self._early(serial)
        scattered = any(x.op is SLICE_AT and not sweeps.sweep_of(loop, x, self._b) for x in moved)
        if (serial or scattered) and not (self._policy.all_it_can or early or any(map(_is_slow, moved))):
            return None
        if not (early or self.sums or self.fills or any(step.inputs for step in moved)):
            return None
        outside = {**loop.sequences, **loop.invariants}
        outside |= self._batched(early, outside)
        rows, kept = (
            list(loop.rows),
            [x for x in dict.fromkeys([*read, *loop.rows]) if x not in outside and x not in moved],
        )
        firsts, loop.rows = dict(loop.carries), kept
        loop.body = loop.body.rewritten(lambda old, _: self._fed(old, outside) if old in early else None)
        stays = {carry for carry in carries if carry not in self.sums and carry not in self.fills}
        prune(loop, stays, set(range(len(kept))))
        new = loop.node() if serial else None
        outside |= {x: part(new, len(loop.carries) + i, x.name) for i, x in enumerate(kept) if new}
        outside |= self._batched([step for step in moved if step not in outside], outside)
        found = [
            part(new, list(loop.carries).index(carry))
            if new and carry in stays
            else self._finished(carry, firsts[carry], outside)
            for carry in carries
        ]
        return new, found + [for_all(outside[row], row, loop.length) for row in rows]

    def _early(self, serial: set[Node]) -> list[Node]:
        """The steps that the loop needs and that can be done before it."""
        loop, found = self.loop, dict[Node, None]()
        known = {*loop.sequences, *loop.invariants}
        for step in loop.steps if loop.sequences else ():
            if step in serial and known.issuperset(step.inputs) and self._can_move(step):
                known.add(step)
                found[step] = None
        # Sums of indices cost no more than the sequence that would bring them.
        worth = [x for x in found if x.inputs and (x.dtype.kind != "i" or x.op is SLICE_AT)]
        worth = worth if self._policy.all_it_can else list(filter(_is_slow, worth))
        return [x for x in _in_order(worth) if x in found]

    def _fed(self, step: Node, outside: dict[Node, Node]) -> Node | None:
        if not step.inputs or not varies(outside[step], step) or (step.dtype.kind == "i" and step.op is not SLICE_AT):
            return None
        return self.loop.sequence(outside[step], step.name)

    def _batched(self, steps: list[Node], outside: dict[Node, Node]) -> dict[Node, Node]:
        given = dict(outside)
        for step in steps:
            self._b.tag = step
            if step.op is SLICE_AT and (rows := sweeps.swept(self._whole, step, self._b)) is not None:
                given[step] = rows
        nodes = [step for step in steps if step not in given]
        found = batch(Graph(tuple(given), nodes, tuple(steps)), list(given.values()), self.loop.length)
        return dict(zip(steps, found))

    def _finished(self, carry: Node, first: Node, outside: dict[Node, Node]) -> Node:
        b, length, trace = self._b, self.loop.length, self._trace

        def total(term: Node, shape: sizes.Shape) -> Node:
            rows = lined_up(trace.wrap(for_all(outside[term], term, length)), term, len(shape))
            return b.make(SUM, rows.node, axes=(0,))

        if carry in self.sums:
            b.tag = self.sums[carry]
            return b.make(ADD, first, total(self.sums[carry], carry.shape))
        for put in self.fills[carry]:
            b.tag, value, shape = put, put.inputs[1], moving_shape(carry.shape, put.params["index"])
            positions = [outside[x] for x in put.inputs[2:]]
            with trace.standing_for(put):
                if found := sweeps.sweep_of(self._whole, put, b):
                    rows = lined_up(trace.wrap(outside[value]), value, len(shape)).node
                    first = sweeps.filled(first, b.spread(rows, (length, *shape)), found, put.params["add"], b)
                elif not any(map(varies, positions, put.inputs[2:])):
                    first = b.make(PUT_AT, first, total(value, shape), *positions, **put.params)
                else:
                    first = PUT_AT.for_rows(put, *map(trace.wrap, (first, outside[value], *positions))).node
        return first

    def run(self) -> tuple[Node | None, list[Node]] | None:
        self._trace, self._whole = Trace(implied=True), self.loop.copied()
        self._trace.tag = self.loop.tag
        with self._trace.active():
            return self.results()


def _in_order(outputs: Iterable[Node]) -> list[Node]:
    """All that these need, each after its inputs. A rewrite may have left serial numbers out of order."""
    placed: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        if missing := [source for source in stack[-1].inputs if source not in placed]:
            stack += missing[::-1]
        else:
            placed[stack.pop()] = None
    return list(placed)


def spread(graph: Graph, policy: Policy) -> Graph:
    """For the loops of one graph. Those inside them should have had their turn."""
    results: dict[Node, list[Node]] = {}

    def split(old: Node, node: Node) -> Node | None:
        if old.op is PART and old.inputs[0] in results:
            return results[old.inputs[0]][old.params["index"]]
        if old.op is not SCAN or node.params["reverse"] or SCAN.repeats(node) < policy.fewest_steps:
            return None
        if (found := _Fission(Loop.of(node), policy).run()) is None:
            return None
        results[old] = found[1]
        return found[0]

    return dce(graph.rewritten(split)) if has_loops(graph) else graph
