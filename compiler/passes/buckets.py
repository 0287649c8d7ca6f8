"""Gradients are averaged in buckets. Each starts once its last gradient is there, and is waited for late."""

from __future__ import annotations

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Type
from gradfuse.compiler.ops.basic import GUARD, part
from gradfuse.compiler.ops.control.boxes import BOXED
from gradfuse.compiler.ops.devices import AVERAGE, FINISH_AVERAGING, START_AVERAGING


def with_averages(graph: Graph, first: int) -> Graph:
    """Mark the outputs from `first` on."""
    marks = [AVERAGE.node(x, tag=x) for x in graph.outputs[first:]]
    return Graph(graph.inputs, [*graph.nodes, *marks], (*graph.outputs[:first], *marks))


def _buckets(marks: list[Node]) -> list[list[Node]]:
    buckets: list[list[Node]] = []
    most = -(-len(marks) // tuning.FEWEST_BUCKETS)
    for mark in marks:
        last = buckets[-1] if buckets else []
        if (
            0 < len(last) < most
            and last[0].dtype == mark.dtype
            and sum(x.type.nbytes for x in last) < tuning.BUCKET_BYTES
        ):
            last.append(mark)
        else:
            buckets.append([mark])
    return buckets


def bucketed(graph: Graph) -> Graph:
    waiting: set[Node] = set()  # the marks whose gradients need no other's average, and all that follows from them
    marks, late_sizes = [], set[str]()
    for node in graph.nodes:
        follows = not waiting.isdisjoint(node.inputs) or not late_sizes.isdisjoint(node.size_names())
        marks += [node] if node.op is AVERAGE and not follows else []
        if follows or node.op is AVERAGE:
            waiting.add(node)
            late_sizes.update(node.found_sizes())
    if not marks:
        return graph
    early = [node for node in graph.nodes if node not in waiting]
    position = {node: float(i) for i, node in enumerate(early)}
    # Ranks that take other paths have other graphs, and agree only on the order of the parameters.
    may_differ = any(node.op is GUARD for node in graph.walk())
    marks = marks[::-1] if may_differ else sorted(marks, key=lambda mark: position[mark.inputs[0]])
    averages: dict[Node, Node] = {}
    finishes, ready = [], max(map(position.__getitem__, graph.inputs), default=0.0)
    if may_differ:
        ready = max((position[node] for node in early if node.pinned), default=ready)
    for bucket in _buckets(marks):
        gradients = tuple(mark.inputs[0] for mark in bucket)
        ready = max(ready, *(position[x] for x in gradients))
        start = Node(START_AVERAGING, gradients, {}, BOXED, early[int(ready)], "bucket")
        position[start] = ready + 0.5
        shapes = {"shapes": tuple(x.shape for x in bucket)}
        finish = Node(FINISH_AVERAGING, (start,), shapes, Type.several(x.type for x in bucket), bucket[-1])
        parts = {mark: part(finish, i, mark.name) for i, mark in enumerate(bucket)}
        averages |= parts
        finishes += [finish, *parts.values()]
    nodes = [*sorted(position, key=position.__getitem__), *finishes, *(node for node in graph.nodes if node in waiting)]
    return bucketed(Graph(graph.inputs, nodes, graph.outputs).rewritten(lambda old, _: averages.get(old)))
