"""float64 scalars as Python floats, for functions that do a lot of scalar arithmetic."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.elementwise import DIVIDE, SQUARE, Elementwise
from gradfuse.compiler.ops.indexing import SLICE

_FLOAT64 = np.dtype(np.float64)


def is_float(node: Node) -> bool:
    return not node.type.shape and node.type.dtype == _FLOAT64


def worthwhile(graph: Graph) -> bool:
    def operations(part: Graph) -> float:
        loops = (node for node in part.nodes if node.op.bodies and node.op.structure == "loop")
        inside = sum(node.op.repeats(node) * operations(body) for node in loops for body in node.bodies)
        return inside + sum(isinstance(node.op, Elementwise) and is_float(node) for node in part.nodes)

    return operations(graph) >= tuning.FLOAT_OPERATIONS


def has_form(node: Node) -> bool:
    if node.op is SLICE:
        return all(isinstance(item, int) for item in node.params["index"])
    if not isinstance(node.op, Elementwise):
        return False
    return (node.op.on_floats is not None or node.op is SQUARE) and all(map(is_float, node.inputs))


def render(writer: Writer, node: Node, inputs: list[str]) -> str:
    """A float node as Python arithmetic."""
    op = node.op
    if op is SLICE:
        return syntax.method(inputs[0], "item", *map(str, node.params["index"]))
    if op is SQUARE:
        return syntax.binary(inputs[0], "*", inputs[0])
    assert isinstance(op, Elementwise) and op.on_floats is not None
    if op.on_floats == "symbol" or (op is DIVIDE and value_of(node.inputs[1])):
        return op.render(writer, node, *inputs)
    return syntax.call(writer.function(op.on_floats), *inputs)
