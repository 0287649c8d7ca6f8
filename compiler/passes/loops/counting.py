"""Loops in the form that checkpoints need: of a length that is known when they start, and with no index array."""

from __future__ import annotations

from dataclasses import replace

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import CONSTANT, PART, STOP_GRADIENT, part
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ADD
from gradfuse.compiler.passes.loops.tidy import prune


def _counter(loop: Loop) -> Node:
    """An open loop that only counts its steps."""
    counter = loop.copied()
    prune(counter, set(), set())
    for group in counter.carries, counter.invariants:
        group.update({inside: STOP_GRADIENT.node(x, tag=x) for inside, x in group.items() if x.type.inexact})
    return counter.node()


def counted(graph: Graph) -> Graph:
    if SCAN not in graph.ops:
        return graph
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    added: dict[Node, int] = {}  # carries, by loop
    for old in graph.nodes:
        node = old.on(tuple([new[source] for source in old.inputs]))
        if old.op is PART and old.inputs[0] in added and old.params["index"] >= old.inputs[0].params["carries"]:
            node = part(node.inputs[0], old.params["index"] + added[old.inputs[0]], old.name)
        elif old.op is SCAN and not old.params["reverse"]:
            loop = Loop.of(node)
            if loop.open:
                counter = _counter(loop)
                nodes += [*(x for x in counter.inputs if x.op is STOP_GRADIENT and x not in node.inputs), counter]
            for index, steps in list(loop.sequences.items()):
                if steps.op is RANGE:
                    step = CONSTANT.of(steps.params["step"], steps.dtype, old)
                    loop.carries[index], loop.next[index] = (
                        loop.sequences.pop(index).inputs[0],
                        ADD.node(index, step, tag=old),
                    )
                    loop.steps += [step, loop.next[index]]
            node, added[old] = replace(loop, open=False).node(), len(loop.carries) - old.params["carries"]
        nodes.append(node)
        new[old] = node
    return Graph(graph.inputs, nodes, tuple(new[output] for output in graph.outputs))
