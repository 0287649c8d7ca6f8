"""Constant folding, common-subexpression elimination and dead-code elimination."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import RECOMPUTED, Array, Graph, Node, interpret, sizes
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, INPUT, PART, Identity
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.custom import Custom
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.shape import BROADCAST

_FILLED = CONSTANT, BROADCAST
_UNFOLDED = BROADCAST, RANGE, BOX


def _constant_value(node: Node) -> Array | None:
    if node.op is CONSTANT:
        return node.params["data"].array
    if node.op is BROADCAST and node.inputs[0].op is CONSTANT and sizes.is_static(node.shape):
        return np.broadcast_to(node.inputs[0].params["data"].array, node.shape)  # type: ignore[arg-type]
    return None


def folded(node: Node) -> Node | None:
    """A node of constants as a constant, unless that would only make the module larger."""
    if not node.inputs or node.inputs[0].op not in _FILLED or node.op in _UNFOLDED or node.type.several_results:
        return None
    if (node.op.view or isinstance(node.op, Elementwise)) and any(source.op is BROADCAST for source in node.inputs):
        return None  # `simplify` keeps it a broadcast
    values = [_constant_value(source) for source in node.inputs]
    if any(value is None for value in values) or not sizes.is_static(node.shape):
        return None
    stored = max((source.type.elements for source in node.inputs if source.op is CONSTANT), default=0)
    if node.pinned or node.type.elements > max(
        tuning.FOLDED_ELEMENTS, 0 if node.op.view or node.op.updates else stored
    ):
        return None
    if node.parameter_sizes():
        return None
    try:
        with np.errstate(all="ignore"):
            return CONSTANT.of(interpret.step(node, values, {}), node.dtype, node)
    except (IndexError, ValueError):  # it is for the call to raise
        return None


def fold(graph: Graph) -> Graph:
    return graph.rewritten(lambda _, node: folded(node))


def cse(graph: Graph) -> Graph:
    """Merge equal nodes. Constants are equal by dtype and bytes, so 0.0 and -0.0, or 1 and 1.0, stay apart."""
    seen: dict[Hashable, Node] = {}

    def first(_: Node, node: Node) -> Node | None:
        op = node.op
        if op is INPUT or node.phase is RECOMPUTED:  # which is there on purpose
            return None
        if not node.params:
            return seen.setdefault((op, frozenset(node.inputs) if op.commutative else node.inputs), node)
        if op.distinct(node):
            return None
        settings = node.params["data"] if op is CONSTANT else node.params["expected"] if op is GUARD else node.settings
        return seen.setdefault((op, node.inputs, settings), node)

    return graph.rewritten(first)


def dce(graph: Graph) -> Graph:
    """Also leaves one node for each result of a node with several, as generated code has one name for it."""
    seen: dict[Hashable, Node] = {}
    if PART in graph.ops:
        graph = graph.rewritten(
            lambda _, n: seen.setdefault((n.inputs, n.params["index"]), n) if n.op is PART else None
        )
    live = {*graph.outputs, *graph.inputs}
    for node in reversed(graph.nodes):
        if node in live or node.op.pinned(node):
            live.add(node)
            live.update(node.inputs)
    if len(live) == len(graph):
        return graph
    return Graph(graph.inputs, [node for node in graph.nodes if node in live], graph.outputs)


def drop_marks(graph: Graph) -> Graph:
    """Remove the marks that only the adjoint reads."""

    def unmarked(_: Node, node: Node) -> Node | None:
        if node.op is PART and isinstance(node.inputs[0].op, Custom):
            index: int = node.params["index"]
            return node.inputs[0].inputs[index]
        return node.inputs[0] if isinstance(node.op, Identity) else None

    return graph.rewritten(unmarked) if any(isinstance(op, Custom | Identity) for op in graph.ops) else graph
