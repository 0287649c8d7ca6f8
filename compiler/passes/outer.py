"""A sum of outer products as one matrix product, so that a large gradient is written once."""

from __future__ import annotations

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.contract import CONTRACT
from gradfuse.compiler.ops.elementwise import ADD, MULTIPLY
from gradfuse.compiler.ops.shape import STACK
from gradfuse.compiler.passes.builder import Builder


def join_outer_products(graph: Graph) -> Graph:
    large = {x for x in graph.nodes if x.ndim == 2 and x.backward and x.type.elements >= tuning.OUTER_ELEMENTS}
    if not large:
        return graph
    users, b = graph.users(), Builder()
    terms: dict[Node, list[tuple[Node, Node]]] = {}  # each column and row, for the sums that are made of nothing else

    def rule(old: Node, node: Node) -> Node | None:
        if old not in large or node.dtype.kind != "f":
            return None
        b.tag, (rows, columns) = node, node.shape
        for column, row in (node.inputs, node.inputs[::-1]) if node.op is MULTIPLY else ():
            if column.shape == (rows, 1) and row.shape in ((1, columns), (columns,)):
                terms[old] = [(b.reshape(column, (rows,)), b.reshape(row, (columns,)))]
        private = (x in terms and x.shape == node.shape and len(users[x]) == 1 for x in old.inputs)
        if node.op is not ADD or not all(private):
            return None
        terms[old] = terms[old.inputs[0]] + terms[old.inputs[1]]
        return b.make(CONTRACT, *(b.make(STACK, *side) for side in zip(*terms[old])), spec="ij,ik->jk")

    return graph.rewritten(rule)
