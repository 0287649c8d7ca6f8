"""Rewrites that are written in NumPy on traced arrays, as derivative rules are."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradfuse.compiler.ir import Array, Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.tracing.trace import Trace


def retraced(
    graph: Graph, chosen: Callable[[Node], object], rule: Callable[[Node, list[Array]], Array | Sequence[Array] | None]
) -> Graph:
    """Replace each chosen node by `rule(node, inputs)`, which gives a sequence for a node with several results."""
    trace = Trace(implied=True)
    results: dict[Node, Sequence[Array]] = {}

    def replaced(original: Node, node: Node) -> Node | None:
        if node.op is PART:
            found = results.get(original.inputs[0])
            return None if found is None else trace.lift(found[node.params["index"]]).node
        if not chosen(node):
            return None
        trace.tag, pinned = node, len(trace.pinned)
        result = rule(node, [trace.wrap(source) for source in node.inputs])
        if result is None:
            return None
        if not node.type.several_results:
            return trace.lift(result).node
        results[original] = result
        # What is pinned keeps its place. Anything else is placed where it is first read.
        return trace.pinned[-1] if len(trace.pinned) > pinned else trace.lift(result[0]).node

    with trace.active():
        return graph.rewritten(replaced)
