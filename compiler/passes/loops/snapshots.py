"""A loop that appends a large array in only some steps keeps those, and not a row for every step."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Graph, Node, interpret, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, part
from gradfuse.compiler.ops.control.cond import conditional
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ADD, CAST
from gradfuse.compiler.ops.indexing import GATHER, WHOLE
from gradfuse.compiler.ops.moving import PUT_AT, At
from gradfuse.compiler.ops.opaque import NONZERO
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.loops.tidy import prune


def _picks_rows(node: Node) -> bool:
    """Whether it is `rows[np.flatnonzero(mask)]`, both being stacked by one loop."""
    if node.op is not GATHER or node.params["axis"] or [x.op for x in node.inputs] != [PART, NONZERO]:
        return False
    rows, mask = node.inputs[0], node.inputs[1].inputs[0]
    if (loop := rows.inputs[0]).op is not SCAN or mask.op is not PART or mask.inputs[0] is not loop or mask.ndim != 1:
        return False
    stacked = min(x.params["index"] for x in (rows, mask)) >= loop.params["carries"] and not loop.params["reverse"]
    return stacked and rows.type.nbytes >= tuning.SNAPSHOT_BYTES * SCAN.repeats(loop)


def _written(test: Node, kept: Node, row: Node, count: Node, tag: Node) -> Node:
    own = tuple(INPUT.standing_for(x) for x in (kept, row, count))
    put = PUT_AT.node(*own, index=(At(lies="inside"), *[WHOLE] * row.ndim), add=False, tag=tag)
    arms = (Graph(own, [*own, put], (put,)), (kept, row, count)), (Graph(own[:1], own[:1], own[:1]), (kept,))
    return conditional(test, arms, tag)


def _compressed(graph: Graph, picked: Node) -> Graph:
    """The loop runs twice: once for the mask alone, and then to fill an array of that many rows."""
    rows, there = picked.inputs
    old, loop = rows.inputs[0], Loop.of(rows.inputs[0])
    carries, body = len(loop.carries), loop.body
    row, test = (body.outputs[x.params["index"]] for x in (rows, there.inputs[0]))
    counter = loop.copied()
    prune(counter, set(), {there.inputs[0].params["index"] - carries})
    mask = part(counter.node(), len(counter.carries))
    zero, first = (CONSTANT.of(0, x.dtype, picked) for x in (picked, there))
    blank = BROADCAST.node(zero, shape=picked.shape, tag=picked)
    kept, count = loop.carry(blank, picked.name), loop.carry(first, "count")
    written, taken = _written(test, kept, row, count, row), CAST.node(test, dtype=count.dtype, tag=row)
    loop.next |= {kept: part(written, 0), count: ADD.node(count, taken, tag=row)}
    loop.steps += [written, loop.next[kept], taken, loop.next[count]]
    new = {there: there.on((mask,)), old: loop.node()}
    new[picked] = part(new[old], carries, picked.name)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node is old:
            nodes += [mask.inputs[0], mask, new[there], zero, first, blank, new[old], new[picked]]
        elif node not in new:
            new[node] = node.on(tuple([new[source] for source in node.inputs]))
            if node.op is PART and node.inputs[0] is old and node.params["index"] >= carries:
                new[node] = part(new[old], node.params["index"] + 2, node.name)
            nodes.append(new[node])
    return dce(Graph(graph.inputs, nodes, tuple(new[output] for output in graph.outputs)))


def keep_snapshots(graph: Graph) -> Graph:
    while {SCAN, NONZERO} <= graph.ops and (picked := next(filter(_picks_rows, graph.nodes), None)):
        graph = _compressed(graph, picked)
    return graph


def count_known_masks(graph: Graph) -> Graph:
    """A mask that follows from a loop's index alone has a known count, which is a better bound than its length."""
    bounds = sizes.BOUNDS.get() or {}
    for node in graph.nodes if NONZERO in graph.ops else ():
        if node.op is NONZERO and node.params["name"] in bounds:
            mask = Graph.reaching((), node.inputs)
            if RANGE in mask.ops and mask.ops.isdisjoint((INPUT, SCAN)) and not mask.free_sizes:
                values: dict[Node, Array] = {}
                interpret.evaluate(node.inputs, values, {})
                bounds[node.params["name"]] = int(np.count_nonzero(values[node.inputs[0]]))
    return graph
