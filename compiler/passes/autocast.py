"""Mixed precision: the matrix products of float32 arrays run in a narrow type, and all else stays as it is."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Graph, Node, Type
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.devices import NARROW, NARROWED
from gradfuse.compiler.ops.elementwise import CAST


def _is_matrix_product(node: Node) -> bool:
    """A sum of squares or a scaling is a contraction too, but gains nothing."""
    if not isinstance(node.op, Contract) or node.dtype != np.float32:
        return False
    left, right, result = map(set, terms(node.params["spec"]))
    return bool(left - result) and left != right


def autocast(graph: Graph, to: str) -> Graph:
    made: dict[Node, Node] = {}

    def narrowed(node: Node, reader: Node) -> Node:
        """Before any views, so that those of one array share a cast, and its windows are not copied out."""
        if node not in made:
            narrow, is_view = Type(node.shape, NARROWED), node.op.view and node.op is not PART and node.ndim
            if is_view and node.inputs[0].type.elements <= node.type.elements:
                inputs = narrowed(node.inputs[0], reader), *node.inputs[1:]
                made[node] = Node(node.op, inputs, node.params, narrow, reader)
            else:
                made[node] = Node(NARROW, (node,), {"to": to}, narrow, reader)
        return made[node]

    def rule(_: Node, node: Node) -> Node | None:
        if not _is_matrix_product(node):
            return None
        inputs = tuple(narrowed(x, node) for x in node.inputs)
        product = Node(node.op, inputs, node.params, Type(node.shape, NARROWED), node)
        return CAST.node(product, tag=node, dtype=node.dtype)

    return graph.rewritten(rule)
