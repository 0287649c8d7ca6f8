"""Where a function reads only eigenvalues, any signs will do for the vectors that its derivative needs."""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.linalg.spectral import EIGH, EIGVALSH


def free_signs(graph: Graph) -> Graph:
    if EIGH not in graph.ops:
        return graph
    signed = {node.inputs[0] for node in graph.nodes if node.op is PART and node.params["index"]}

    def freed(old: Node, node: Node) -> Node | None:
        return EIGVALSH.node(*node.inputs, tag=node, **node.params) if old.op is EIGH and old not in signed else None

    return graph.rewritten(freed)
