"""The fast form of a gradient: plain products, and one finiteness test at the end in place of one for each.

The backward pass is linear in the cotangent, so a NaN from 0 * inf cannot vanish on its way to a gradient.
Where one turns up, the generated function starts again with the careful `forward` and `backward`.
"""

from __future__ import annotations

from gradfuse.compiler.ir import Graph, Node, Op
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ABSORBING_DIVIDE, ABSORBING_MULTIPLY, DIVIDE, MULTIPLY
from gradfuse.compiler.passes.loops.tidy import in_bodies
from gradfuse.compiler.passes.rewriting import rewrite

_PLAIN: dict[Op, Op] = {ABSORBING_MULTIPLY: MULTIPLY, ABSORBING_DIVIDE: DIVIDE, ABSORBING_CONTRACT: CONTRACT}


def downstream(graph: Graph, changed: set[Node]) -> set[int]:
    """The positions of the outputs that these nodes reach."""
    reached = set(changed)
    for node in graph.nodes if changed else ():
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return {position for position, node in enumerate(graph.outputs) if node in reached}


def _absorbs(node: Node) -> bool:
    if node.op is SCAN:
        return any(map(_absorbs, node.params["body"].nodes))
    return node.op in _PLAIN and node.origin.backward


def _plain(_: Node, node: Node) -> Node | None:
    if node.op is SCAN or not _absorbs(node):
        return None
    params = {key: value for key, value in node.params.items() if key != "both"}
    return Node(_PLAIN[node.op], node.inputs, params, node.type, node.origin)


def relax(graph: Graph, doubtful: set[int]) -> Graph:
    """Adds the outputs that now need the test to `doubtful`."""
    changed = set(filter(_absorbs, graph.nodes))
    doubtful |= downstream(graph, changed)
    return in_bodies(lambda part: rewrite(part, _plain))(graph) if changed else graph
