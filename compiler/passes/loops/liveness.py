"""What a graph's outputs need, seen through its loops and conditionals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.scan import SCAN


def live_inputs(graph: Graph, outputs: Iterable[int]) -> set[int]:
    """The positions of the inputs that these outputs, or the pinned nodes, depend on."""
    live = {graph.outputs[i] for i in outputs}
    results: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node in live or node.pinned:
            if node.op is PART:
                results[node.inputs[0]].add(node.params["index"])
            live.update(node.inputs[i] for i in needed_inputs(node, results[node]))
    return {i for i, node in enumerate(graph.inputs) if node in live}


def needed_inputs(node: Node, results: Collection[int]) -> set[int]:
    """The positions of the inputs that these results depend on. A loop's carries are both."""
    if node.op is COND:
        return {0} | {i + 1 for arm in node.bodies for i in live_inputs(arm, results)}
    if node.op is not SCAN:
        return set(range(len(node.inputs)))
    carries, wanted = set(range(node.params["carries"])), {*results, *[0] * ("count" in node.params)}
    while not (found := live_inputs(node.params["body"], wanted)) & carries <= wanted:
        wanted |= found & carries
    return found | (wanted & carries)
