"""Move a short inner axis outward. NumPy pays for each run of the innermost axis, so runs of 3 are slow."""

from __future__ import annotations

from collections import defaultdict

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.contract import CONTRACT, canonical, terms
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import BROADCAST, CONTIGUOUS, TRANSPOSE
from gradfuse.compiler.passes.builder import Builder


def _space(node: Node) -> sizes.Shape | None:
    """The shape that a node iterates over, if it can do so in any order."""
    if isinstance(node.op, Elementwise):
        return node.shape
    if isinstance(node.op, Reduce):
        return node.inputs[0].shape
    if node.op is CONTRACT:
        left, right, result = terms(node.params["spec"])
        if set(left) & set(right) & set(result):  # a matrix product has no shared axis left, and BLAS takes any order
            return (
                node.inputs[0].shape
                if set(right) <= set(left)
                else node.inputs[1].shape
                if set(left) <= set(right)
                else None
            )
    return None


def _order(shape: sizes.Shape, short: int) -> tuple[int, ...] | None:
    lengths = list(map(sizes.typical, shape))
    if (
        len(shape) < 2
        or not sizes.is_static(shape)
        or not 1 < lengths[-1] <= short
        or sizes.count(lengths) < tuning.LAID_OUT_ELEMENTS
    ):
        return None
    longest = max(reversed(range(len(shape))), key=lengths.__getitem__)
    if lengths[longest] < tuning.LONGER_AXIS * lengths[-1]:
        return None
    return (*(axis for axis in range(len(shape)) if axis != longest), longest)


def _has_short_runs(node: Node, shape: sizes.Shape) -> bool:
    if not isinstance(node.op, Elementwise):
        return True
    return any(x.type.elements > 1 and (x.ndim < 2 or x.shape[-2:] != shape[-2:]) for x in node.inputs)


def _clusters(spaces: dict[Node, sizes.Shape]) -> list[list[Node]]:
    """Nodes that iterate over one shape, and hand each other arrays of that shape."""
    leader = {node: node for node in spaces}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node, shape in spaces.items():
        for source in node.inputs:
            if source.shape == shape == spaces.get(source, shape) and source.op is not BROADCAST:
                leader.setdefault(source, source)
                leader[find(source)] = find(node)
    found = defaultdict(list)
    for node in spaces:
        found[find(node)].append(node)
    return list(found.values())


def _chosen(graph: Graph, short: int) -> dict[Node, sizes.Shape]:
    """The nodes to transpose: those of each cluster that has more slow steps than it would need copies."""
    if all(node.ndim < 2 for node in graph.nodes):
        return {}
    spaces = {node: shape for node in graph.nodes if (shape := _space(node)) and _order(shape, short)}
    users = graph.users() if spaces else {}
    chosen: dict[Node, sizes.Shape] = {}
    for cluster in sorted(_clusters(spaces), key=lambda cluster: -len(spaces[cluster[0]])):
        shape, members = spaces[cluster[0]], set(cluster)
        entering = {x for node in cluster for x in node.inputs if x.shape == shape and x not in members}
        copied = [x for x in entering if x not in chosen and x.op is not BROADCAST]
        leaving = [n for n in cluster if n.shape == shape and (n in graph.outputs or not members.issuperset(users[n]))]
        if sum(_has_short_runs(node, shape) for node in cluster) > len(copied) + len(leaving):
            chosen |= dict.fromkeys(cluster, shape)
    return chosen


def layout(graph: Graph, short: int = 0) -> Graph:
    short = short or tuning.SHORT_AXIS
    chosen, b = _chosen(graph, short), Builder()

    def arranged(x: Node, axes: tuple[int, ...]) -> Node:
        return b.make(CONTIGUOUS, b.make(TRANSPOSE, x, axes=axes))

    def transposed(old: Node, node: Node) -> Node | None:
        b.tag = node
        if old not in chosen:
            return b.simplified(node) if node is not old else None
        order = _order(chosen[old], short)
        assert order is not None
        if isinstance(node.op, Elementwise):
            padded = (b.reshape(x, (1,) * (node.ndim - x.ndim) + x.shape) if x.ndim else x for x in node.inputs)
            result = b.make(node.op, *(arranged(x, order) if x.ndim else x for x in padded), **node.params)
            now, wanted = list(order), sorted(order)
        elif isinstance(node.op, Reduce):
            axes = node.params["axes"]
            result = b.make(node.op, arranged(node.inputs[0], order), axes=tuple(sorted(map(order.index, axes))))
            now = [axis for axis in order if axis not in axes]
            wanted = sorted(now)
        else:
            *labels, kept = terms(node.params["spec"])
            widest = labels[0] if set(labels[1]) <= set(labels[0]) else labels[1]
            left, right, now = ([axis for axis in order if widest[axis] in term] for term in (*labels, kept))
            inputs = (
                arranged(x, tuple(term.index(widest[axis]) for axis in axes))
                for x, term, axes in zip(node.inputs, labels, (left, right))
            )
            result = node.op.node(*inputs, tag=node, spec=canonical(left, right, now))
            wanted = list(map(widest.index, kept))
        result.name = result.name or node.name
        return b.make(TRANSPOSE, result, axes=tuple(map(now.index, wanted)))

    return graph.rewritten(transposed) if chosen else graph
