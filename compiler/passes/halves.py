"""Splitting a graph into `forward`, which saves values, and `backward`, which reads them."""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.moving import SLICE_AT
from gradfuse.compiler.passes.cleanup import dce


def split(graph: Graph, inputs: int, results: int) -> tuple[Graph, Graph]:
    """The graph's further inputs are cotangents, and its further outputs gradients."""
    later = set(graph.inputs[inputs:])  # even a pinned node must wait, if it reads a cotangent
    for node in graph.nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node)
    first = dce(Graph(graph.inputs[:inputs], [n for n in graph.nodes if n not in later], graph.outputs[:results]))
    computed = set(first.nodes)
    computed |= {node for node in graph.nodes if node.op is PART and node.inputs[0] in computed}

    def is_saved(node: Node) -> bool:
        """Constants and views are free to make again, and then one copy serves all the views of an array."""
        free = node.op in (CONSTANT, SIZE) or (node.op.view and node.op not in (PART, SLICE, SLICE_AT))
        return node in computed and not free

    needed = set(graph.outputs[results:])
    for node in reversed(graph.nodes):
        if node in needed and not is_saved(node):
            needed.update(node.inputs)
    saved = [node for node in graph.nodes if node in needed and is_saved(node)]
    new = {node: INPUT.standing_for(node) for node in saved} | {node: node for node in graph.inputs[inputs:]}
    second_inputs = tuple(new.values())
    for node in graph.nodes:
        if node in needed and node not in new:
            new[node] = node.on(tuple(new[source] for source in node.inputs))
    return (
        Graph(first.inputs, [node for node in graph.nodes if node in computed], (*first.outputs, *saved)),
        Graph(second_inputs, list(new.values()), tuple(new[output] for output in graph.outputs[results:])),
    )
