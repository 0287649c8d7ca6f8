"""Loops under a memory budget: keep the carries at a few steps, in place of every step's values.

The steps between checkpoints are run again on the binomial schedule of Griewank and Walther's Revolve. Where the
free slots can hold all that is left of a segment, it is run once more and kept whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gradfuse.compiler.ir import RECOMPUTED, Graph, Node, Params, Type, sizes
from gradfuse.compiler.ops.basic import INPUT, PART, part
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.control.segments import REVOLVE, SEGMENTS, STEPS
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.loops.tidy import prune
from gradfuse.compiler.passes.memory.recompute import again


@functools.lru_cache(maxsize=64)
def reach(slots: int, repeats: int, ratio: float) -> int:
    """The most steps that these slots can reverse, if none is passed over more than `repeats` times."""
    if not repeats:
        return 1 + int(ratio * slots)
    return sum((1 + int(ratio * k)) * math.comb(slots - k + repeats - 1, slots - k) for k in range(slots + 1))


def next_stop(start: int, end: int, free: int, ratio: float) -> int:
    """The step for the next checkpoint, with `free` slots left; `end` if all of [start, end) can be kept."""
    if end - start <= reach(free, 0, ratio):
        return end
    if free == 1:
        return end - 1
    repeats = 1
    while reach(free, repeats, ratio) < end - start:
        repeats += 1
    return start + max(1, min(reach(free, repeats - 1, ratio), end - start - reach(free - 1, repeats - 1, ratio)))


def repeated_steps(length: int, slots: int, ratio: float) -> int:
    """How many steps are run beyond the forward pass: each is run again once, and those out of reach once more."""
    if slots == 2:
        return length * (length + 1) // 2
    total, repeats = length, 1
    while (beyond := length - reach(slots - 1, repeats, ratio)) > 0:
        total, repeats = total + beyond, repeats + 1
    return total


def held_bytes(values: Iterable[Node]) -> int:
    """What it takes to hold these values in a Python tuple, in a list."""
    return 64 + sum(value.type.nbytes + (152 if value.ndim else 32) for value in values)


def tape_bytes(loop: Loop, rows: list[Node]) -> int:
    """What one step adds to a tape. A carry whose next value is there too is the same array as a step earlier."""
    return held_bytes(row for row in rows if loop.next.get(row) not in rows)


class Pair:
    """A loop that keeps values for its reverse sweep, and that sweep. With `copies`, no two rows share an array."""

    def __init__(self, forward: Node, backward: Node, tape: list[int], copies: bool) -> None:
        self.forward, self.backward, self.tape = forward, backward, tape
        body, carries = forward.params["body"], forward.params["carries"]
        self.length = sizes.typical(forward.params["length"])
        self.state_bytes = 96 + held_bytes(body.inputs[:carries])
        rows = [body.outputs[index] for index in tape]
        self.step_bytes = held_bytes(rows) if copies else tape_bytes(Loop.of(forward), rows)


def find_pairs(graph: Graph, copies: bool = False) -> list[Pair]:
    users, outputs, pairs = graph.users(), set(graph.outputs), []
    for node in graph.nodes:
        if node.op is SCAN and not node.params["reverse"] and "length" in node.params:
            rows = [p for p in users[node] if p.params["index"] >= node.params["carries"] and p not in outputs]
            readers = {p: set(users[p]) for p in rows if all(u.op is SCAN and u.params["reverse"] for u in users[p])}
            if len(sweeps := set().union(*readers.values())) == 1:
                sweep = sweeps.pop()
                first = sweep.params["carries"]
                others = sweep.inputs[:first] + sweep.inputs[first + sweep.params["sequences"] :]
                pair = Pair(node, sweep, sorted(p.params["index"] for p in readers if p not in others), copies)
                # Checkpoints of a large carry, such as an array being filled, would take more than they save.
                if pair.length * pair.step_bytes > 4 * pair.state_bytes + pair.step_bytes:
                    pairs.append(pair)
    return [pair for pair in pairs if sum(other.backward is pair.backward for other in pairs) == 1]


class _Segment:
    """Builds a graph over one segment, and lists the outer values that feed it and whether each is cut."""

    def __init__(self, state: Iterable[Node] = ()) -> None:
        self.state = [INPUT.standing_for(carry) for carry in state]
        self.fed: dict[Node, tuple[Node, bool]] = {}

    def feed(self, outer: Node, cut: bool) -> Node:
        inside = INPUT.new(Type((STEPS, *outer.shape[1:]), outer.dtype) if cut else outer.type, outer.name)
        self.fed[inside] = outer, cut
        return inside

    def loop(self, loop: Loop, firsts: list[Node], tape: dict[Node, Node] | None = None) -> Node:
        return replace(
            loop,
            length=STEPS,
            carries=dict(zip(loop.carries, firsts, strict=True)),
            sequences={row: (tape or {}).get(row) or self.feed(array, True) for row, array in loop.sequences.items()},
            invariants={inside: self.feed(value, False) for inside, value in loop.invariants.items()},
        ).node()

    def graph(self, node: Node) -> Graph:
        return Graph.reaching((*self.state, *self.fed), [part(node, i) for i in range(len(node.type.parts))])


def _only(node: Node, rows: list[int], recomputed: bool) -> Loop:
    """A loop with all its carries and only these results."""
    loop = Loop.of(node)
    if recomputed:
        loop.body = loop.body.everywhere(
            lambda body: body.rewritten(lambda _, n: again(n, n.inputs) if n.inputs else None)
        )
        loop.tag = node.in_phase(RECOMPUTED)
    prune(loop, set(loop.carries), {index - len(loop.carries) for index in rows})
    return loop


def revolve(graph: Graph, slots: dict[Pair, int]) -> Graph:
    by_forward, by_backward = {pair.forward: pair for pair in slots}, {pair.backward: pair for pair in slots}
    loops: dict[Pair, tuple[Node, Node, list[int]]] = {}  # the loop, what takes its place, and the results of that

    def schedule(pair: Pair) -> Params:
        ratio = math.floor(1000 * pair.state_bytes / pair.step_bytes) / 1000
        return {"length": pair.forward.params["length"], "slots": slots[pair], "ratio": ratio}

    def forward(pair: Pair, node: Node) -> Node:
        kept = [index for index in range(len(node.type.parts)) if index not in pair.tape]
        loop = _only(node, kept[node.params["carries"] :], recomputed=False)
        segment = _Segment(loop.carries)
        body = segment.graph(segment.loop(loop, segment.state))
        room = Type((slots[pair] * pair.state_bytes,), np.dtype(np.uint8))
        new = SEGMENTS.node(
            *loop.carries.values(),
            *(outer for outer, _ in segment.fed.values()),
            tag=node,
            body=body,
            carries=len(loop.carries),
            cut=tuple(cut for _, cut in segment.fed.values()),
            results=Type.several([*(node.type.parts[index] for index in kept), room]),
            seconds=SCAN.cost(node),
            **schedule(pair),
        )
        loops[pair] = node, new, kept
        return new

    def backward(pair: Pair, old: Node, node: Node) -> Node:
        primal, stored, kept = loops[pair]
        plain, taping, sweep = (
            _only(primal, [], recomputed=True),
            _only(primal, pair.tape, recomputed=True),
            Loop.of(node),
        )
        advance, segment = _Segment(plain.carries), _Segment([*plain.carries, *sweep.carries])
        moved = advance.graph(advance.loop(plain, advance.state))
        redone = segment.loop(taping, segment.state[: len(plain.carries)])
        tape = {
            row: part(redone, len(plain.carries) + pair.tape.index(source.params["index"]), source.name)
            for row, source in Loop.of(old).sequences.items()
            if source.op is PART and source.inputs[0] is pair.forward and source.params["index"] in pair.tape
        }
        body = segment.graph(segment.loop(sweep, segment.state[len(plain.carries) :], tape))
        params = schedule(pair)
        repeats = repeated_steps(pair.length, params["slots"], params["ratio"]) / pair.length
        fed = [*advance.fed.values(), *segment.fed.values()]
        return REVOLVE.node(
            part(stored, len(kept), "checkpoints"),
            *sweep.carries.values(),
            *(outer for outer, _ in fed),
            tag=node,
            advance=moved,
            body=body,
            carries=len(sweep.carries),
            cut=tuple(cut for _, cut in fed),
            results=node.type,
            seconds=SCAN.cost(node) + repeats * SCAN.cost(primal),
            repeated=repeats * SCAN.cost(primal),
            **params,
        )

    def replaced(old: Node, node: Node) -> Node | None:
        if old.op is PART and (pair := by_forward.get(old.inputs[0])) is not None:
            _, new, kept = loops[pair]
            index = old.params["index"]
            return part(new, len(kept) if index in pair.tape else kept.index(index))  # checkpoints replace the tape
        if old in by_forward:
            return forward(by_forward[old], node)
        return backward(by_backward[old], old, node) if old in by_backward else None

    return dce(graph.rewritten(replaced))
