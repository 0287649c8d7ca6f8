"""Work on a transposed array in the order in which it lies in memory, as NumPy does, and transpose the result."""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import BROADCAST, TRANSPOSE, inverse
from gradfuse.compiler.passes.builder import Builder


def _strided_order(node: Node) -> tuple[int, ...] | None:
    """The transposition that all of a node's largest inputs have, if that moves the last axis."""
    most = max(source.type.elements for source in node.inputs)
    large = [source for source in node.inputs if source.type.elements == most and source.op is not BROADCAST]
    orders = {source.params["axes"] if source.op is TRANSPOSE else None for source in large}
    order = orders.pop() if len(orders) == 1 else None
    whole = isinstance(node.op, Reduce) or all(source.shape == node.shape for source in large)
    return order if order is not None and whole and order[-1] != len(order) - 1 else None


def sink_transposes(graph: Graph) -> Graph:
    if not any(node.op is TRANSPOSE for node in graph.nodes):
        return graph
    b = Builder()

    def sunk(old: Node, node: Node) -> Node | None:
        b.tag = node
        order = _strided_order(node) if isinstance(node.op, Elementwise | Reduce) else None
        if order is None:
            return b.simplified(node) if node is not old else None
        if isinstance(node.op, Reduce):
            reduced = tuple(sorted(order[axis] for axis in node.params["axes"]))
            result, kept = (
                b.make(node.op, node.inputs[0].inputs[0], axes=reduced),
                [a for a in order if a not in reduced],
            )
            order = tuple(map(sorted(kept).index, kept))
        else:
            padded = (b.reshape(x, (1,) * (node.ndim - x.ndim) + x.shape) if x.ndim else x for x in node.inputs)
            inputs = (b.make(TRANSPOSE, x, axes=inverse(order)) if x.ndim else x for x in padded)
            result = b.make(node.op, *inputs, **node.params)
        result.name = result.name or node.name
        return b.make(TRANSPOSE, result, axes=order)

    return graph.rewritten(sunk)
