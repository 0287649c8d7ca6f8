"""Thinner tapes for C, where a few additions cost less than writing an array to memory and reading it back."""

from __future__ import annotations

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import CONSTANT, PART
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, ROLL
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.memory.recompute import again


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return node.op.slowness == 1 and node.dtype.kind in "fb"
    return node.op in (CONSTANT, SLICE, ROLL, RESHAPE, BROADCAST)


def _steps_to(row: Node, known: set[Node]) -> set[Node] | None:
    """The cheap steps that give a row from known values, or None if there are no such, or too many."""
    found, stack = set(), [row]
    while stack:
        node = stack.pop()
        if node not in known and node not in found:
            found.add(node)
            stack += node.inputs
            if not _is_cheap(node) or sum(step.op is not CONSTANT for step in found) > tuning.C_REDONE_STEPS:
                return None
    return found


def _thinned(sweep: Loop, forward: Node, private: set[Node]) -> None:
    """Have a reverse loop compute again what it can of the rows that only it reads."""
    loop, outputs = Loop.of(forward), forward.params["body"].outputs
    rows = {
        outputs[array.params["index"]]: inside
        for inside, array in sweep.sequences.items()
        if array.op is PART and array.inputs[0] is forward and array.params["index"] >= len(loop.carries)
    }
    copies: dict[Node, Node] = {}
    replaced: dict[Node, Node] = {}
    steps: list[Node] = []

    def copy(node: Node) -> Node:
        if node not in copies:
            feed, outer = (
                (sweep.sequence, loop.sequences) if node in loop.sequences else (sweep.invariant, loop.invariants)
            )
            copies[node] = feed(outer[node])
        return copies[node]

    for row in filter(rows.__contains__, loop.body.nodes):
        droppable = row.ndim and sweep.sequences[rows[row]] in private and row.inputs
        needed = _steps_to(row, {*copies, *loop.sequences, *loop.invariants}) if droppable else None
        if needed is None:
            copies[row] = rows[row]
            continue
        for node in filter(needed.__contains__, loop.steps):
            copies[node] = again(node, tuple(map(copy, node.inputs)))
            steps.append(copies[node])
        replaced[rows[row]] = copies[row]
    body = sweep.body
    new = {node: node for node in (*body.inputs, *steps)} | replaced
    for node in sweep.steps:
        new[node] = node.on(tuple(new[source] for source in node.inputs))
    sweep.sequences = {inside: array for inside, array in sweep.sequences.items() if inside not in replaced}
    nodes = [*steps, *(new[node] for node in sweep.steps)]
    sweep.body = Graph(body.inputs, nodes, tuple(new[node] for node in body.outputs))


def thin_tapes(graph: Graph) -> Graph:
    sweeps = [node for node in graph.nodes if node.op is SCAN and node.backward]
    if not sweeps:
        return graph
    users, outputs = graph.users(), set(graph.outputs)

    def thinned(old: Node, node: Node) -> Node | None:
        if old not in sweeps:
            return None
        private = {
            new
            for array, new in zip(old.inputs, node.inputs)
            if array.op is PART
            and users[array] == [old]
            and array not in outputs
            and array.type.nbytes >= tuning.C_THINNED_TAPE_BYTES
        }
        sweep = Loop.of(node)
        for forward in dict.fromkeys(array.inputs[0] for array in sweep.sequences.values() if array in private):
            if forward.op is SCAN and SCAN.length(forward.params) == sweep.length:
                _thinned(sweep, forward, private)
        return sweep.node() if private else None

    return dce(graph.rewritten(thinned))
