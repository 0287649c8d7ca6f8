"""Which nodes a derivative passes through."""

from __future__ import annotations

from collections.abc import Iterable

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ir.op import Activity
from gradfuse.compiler.ops.basic import PART


def activity_of(node: Node, active: set[Node]) -> Activity | None:
    return node.op.activity(node, [source in active for source in node.inputs])


def active_nodes(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes that a change in the sources reaches by way of derivatives."""
    active = set(sources)
    results: dict[Node, list[bool]] = {}
    for node in nodes:
        for i, source in enumerate(node.inputs):
            if source in active and node.op.differentiable(node, i):
                if node.op.bodies and (found := activity_of(node, active)):
                    results[node] = found.results
                if node.op is not PART or source not in results or results[source][node.params["index"]]:
                    active.add(node)
                break
    return active


def active_inputs(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """The sources, and the inputs that they reach of the bodies at any depth."""
    found = set(sources)
    active = active_nodes(graph.nodes, found) if any(op.bodies for op in graph.ops) else found
    for node in (node for node in graph.nodes if node.op.bodies):
        activity = activity_of(node, active)
        for body in node.bodies:
            found |= active_inputs(body, (x for x in body.inputs if activity is None or x in activity.inside))
    return found
