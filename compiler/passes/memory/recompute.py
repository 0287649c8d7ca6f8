"""`gf.checkpoint`: the backward pass computes a marked call's inner values again, just before it reads them."""

from __future__ import annotations

from gradfuse.compiler.ir import RECOMPUTED, Graph, Node
from gradfuse.compiler.passes.cleanup import dce


def again(node: Node, inputs: tuple[Node, ...]) -> Node:
    """A second computation of a forward node."""
    return Node(node.op, inputs, node.params, node.type, node.in_phase(RECOMPUTED), node.name)


def recompute_checkpointed(graph: Graph) -> Graph:
    """Must follow the last CSE, which would undo it."""
    inner = {n for n in graph.nodes if n.checkpoint and not n.backward and n.inputs and not n.pinned}
    if not inner:
        return graph
    inner -= set(graph.outputs)
    for node in graph.nodes:
        if not node.backward:
            inner -= {source for source in node.inputs if source.checkpoint != node.checkpoint}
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
        if old.backward:
            node = node.on(tuple(copy(a) if a in inner else b for a, b in zip(old.inputs, node.inputs)))
        now[old] = node
        return node

    return dce(graph.rewritten(reading_copies))
