"""`gf.checkpoint`: the backward pass computes a marked region's inner values again, just before it reads them."""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.rewriting import rewrite


def again(node: Node, inputs: tuple[Node, ...]) -> Node:
    """A second computation of a forward node."""
    origin = node.origin._replace(recomputed=True, region=0)
    return Node(node.op, inputs, node.params, node.type, origin, node.name)


def recompute_regions(graph: Graph) -> Graph:
    """Must follow the last CSE, which would undo it."""
    inner = {n for n in graph.nodes if n.origin.region and not n.origin.backward and n.inputs and not n.op.pinned(n)}
    if not inner:
        return graph
    inner -= set(graph.outputs)
    for node in graph.nodes:
        if not node.origin.backward:
            inner -= {source for source in node.inputs if source.origin.region != node.origin.region}
    now: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}

    def copy(target: Node) -> Node:
        stack = [target]
        while stack:
            missing = [source for source in stack[-1].inputs if source in inner and source not in copies]
            if missing:
                stack += missing
            elif (node := stack.pop()) not in copies:
                copies[node] = again(node, tuple(copies.get(source) or now[source] for source in node.inputs))
        return copies[target]

    def reading_copies(old: Node, node: Node) -> Node:
        if old.origin.backward:
            node = node.on(tuple(copy(a) if a in inner else b for a, b in zip(old.inputs, node.inputs)))
        now[old] = node
        return node

    return dce(rewrite(graph, reading_copies))
