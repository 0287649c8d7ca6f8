"""Constant folding, common-subexpression elimination and dead-code elimination."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, INPUT, PART, Identity
from gradfuse.compiler.ops.control.custom import CUSTOM
from gradfuse.compiler.ops.elementwise import ADD, MULTIPLY, Elementwise
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.passes.rewriting import rewrite

_SMALL = 1024  # elements: a larger constant is made only from constants at least as large


def _constant_value(node: Node) -> Any:
    if node.op is CONSTANT:
        return node.params["data"].array
    if node.op is BROADCAST and node.inputs[0].op is CONSTANT and sizes.is_static(node.shape):
        return np.broadcast_to(node.inputs[0].params["data"].array, node.shape)
    return None


def folded(node: Node) -> Node | None:
    """A node of constants as a constant, unless that would only make the module larger."""
    if not node.inputs or node.inputs[0].op not in (CONSTANT, BROADCAST) or node.op is BROADCAST or node.type.parts:
        return None
    if (node.op.view or isinstance(node.op, Elementwise)) and any(source.op is BROADCAST for source in node.inputs):
        return None  # `simplify` keeps it a broadcast
    values = [_constant_value(source) for source in node.inputs]
    if any(value is None for value in values) or not sizes.is_static(node.shape):
        return None
    stored = max((source.type.elements for source in node.inputs if source.op is CONSTANT), default=0)
    if node.op is GUARD or node.type.elements > max(_SMALL, 0 if node.op.view or node.op.updates else stored):
        return None
    if sizes.names_in(tuple(node.params.values())):
        return None
    try:
        with np.errstate(all="ignore"):
            return CONSTANT.of(node.op.evaluate(*values, **node.params), node.dtype, node.origin)
    except (IndexError, ValueError):  # it is for the call to raise
        return None


def fold(graph: Graph) -> Graph:
    return rewrite(graph, lambda _, node: folded(node))


def cse(graph: Graph) -> Graph:
    """Merge equal nodes. Constants are equal by dtype and bytes, so 0.0 and -0.0, or 1 and 1.0, stay apart."""
    seen: dict[Any, Node] = {}

    def first(_: Node, node: Node) -> Node | None:
        if node.op is INPUT:
            return None
        inputs: Any = frozenset(node.inputs) if node.op is ADD or node.op is MULTIPLY else node.inputs
        if node.origin.recomputed:  # it is there on purpose
            return None
        if node.op is GUARD:
            return seen.setdefault((GUARD, inputs, node.params["expected"]), node)
        return seen.setdefault((node.op, inputs, *sorted(node.params.items())), node)

    return rewrite(graph, first)


def dce(graph: Graph) -> Graph:
    """Also leaves one node for each result of a node with several, as generated code has one name for it."""
    seen: dict[Any, Node] = {}
    if any(node.op is PART for node in graph.nodes):
        graph = rewrite(graph, lambda _, n: seen.setdefault((n.inputs, n.params["index"]), n) if n.op is PART else None)
    live = {*graph.outputs, *graph.inputs}
    for node in reversed(graph.nodes):
        if node in live or node.op.pinned(node):
            live.add(node)
            live.update(node.inputs)
    return Graph(graph.inputs, [node for node in graph.nodes if node in live], graph.outputs)


def drop_marks(graph: Graph) -> Graph:
    """Remove the marks that only the adjoint reads."""

    def unmarked(_: Node, node: Node) -> Node | None:
        if node.op is PART and node.inputs[0].op is CUSTOM:
            return node.inputs[0].inputs[node.params["index"]]  # type: ignore[no-any-return]
        return node.inputs[0] if isinstance(node.op, Identity) else None

    return rewrite(graph, unmarked)
