"""The pass that applies the rules of `algebra` and `structure`."""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.passes import algebra, structure  # noqa: F401  (they register their rules)
from gradfuse.compiler.passes.builder import Builder


def simplify(graph: Graph, final: bool = True) -> Graph:
    builder = Builder(final)

    def apply(_: Node, node: Node) -> Node:
        builder.tag = node
        return builder.simplified(node) if node.inputs else node

    return graph.rewritten(apply)
