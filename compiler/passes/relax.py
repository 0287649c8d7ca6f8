"""The fast form of a gradient: plain products, and one finiteness test at the end in place of one for each.

The backward pass is linear in the cotangent, so a NaN from 0 * inf cannot vanish on its way to a gradient.
Where one turns up, the generated function starts again with the careful `forward` and `backward`.
"""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node


def downstream(graph: Graph, changed: set[Node]) -> set[int]:
    """The positions of the outputs that these nodes reach."""
    reached = set(changed)
    for node in graph.nodes if changed else ():
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return {position for position, node in enumerate(graph.outputs) if node in reached}


def _absorbs(node: Node) -> bool:
    if node.op.passes_nan:
        return any(_absorbs(inner) for body in node.bodies for inner in body.nodes)
    return node.op.plain is not None and node.backward


def _plain(_: Node, node: Node) -> Node | None:
    if node.op.plain is None or not node.backward:
        return None
    params = {key: value for key, value in node.params.items() if key != "both"}
    return Node(node.op.plain, node.inputs, params, node.type, node)


def relax(graph: Graph, doubtful: set[int]) -> Graph:
    """Adds the outputs that now need the test to `doubtful`."""
    if not any(op.plain or op.passes_nan for op in graph.ops):
        return graph
    doubtful |= downstream(graph, set(filter(_absorbs, graph.nodes)))
    return graph.everywhere(lambda part: part.rewritten(_plain), into=lambda op: op.passes_nan)
