"""float64 scalars as Python floats, for functions that do a lot of scalar arithmetic.

They are several times faster than NumPy's, but raise where those give inf or NaN. These forms do not.
"""

from __future__ import annotations

import math

import numpy as np

from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.elementwise import DIVIDE, SQUARE, Elementwise
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.syntax import Writer

_WORTHWHILE = 48  # scalar operations
_FLOAT64 = np.dtype(np.float64)
_NEVER_RAISE = frozenset({"add", "subtract", "multiply", "negative"})


def is_float(node: Node) -> bool:
    return not node.type.shape and node.type.dtype == _FLOAT64


def worthwhile(graph: Graph) -> bool:
    def operations(part: Graph) -> int:
        loops = (node for node in part.nodes if "length" in node.params and "body" in node.params)
        inside = sum(sizes.typical(node.params["length"]) * operations(node.params["body"]) for node in loops)
        return inside + sum(isinstance(node.op, Elementwise) and is_float(node) for node in part.nodes)

    return operations(graph) >= _WORTHWHILE


def divide(a: float, b: float) -> float:
    return a / b if b else float(np.divide(a, b))


def exp(x: float) -> float:
    return math.exp(x) if x < 709.0 else float(np.exp(x))


def log(x: float) -> float:
    return math.log(x) if x > 0.0 else float(np.log(x))


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0.0 else float(np.sqrt(x))


def sin(x: float) -> float:
    return math.sin(x) if x - x == 0.0 else float(np.sin(x))


def cos(x: float) -> float:
    return math.cos(x) if x - x == 0.0 else float(np.cos(x))


def tanh(x: float) -> float:
    return math.tanh(x)


_FORMS = {function.__name__: function for function in (divide, exp, log, sqrt, sin, cos, tanh)}


def has_form(node: Node) -> bool:
    if node.op is SLICE:
        return all(isinstance(item, int) for item in node.params["index"])
    return (node.op.name in _NEVER_RAISE or node.op.name in _FORMS or node.op is SQUARE) and all(
        map(is_float, node.inputs)
    )


def render(writer: Writer, node: Node, inputs: list[str]) -> str:
    """A float node as Python arithmetic."""
    op = node.op
    if op is SLICE:
        return syntax.method(inputs[0], "item", *map(str, node.params["index"]))
    if op.name in _NEVER_RAISE or (op is DIVIDE and value_of(node.inputs[1])):
        return op.render(writer, node, *inputs)
    if op is SQUARE:
        return syntax.binary(inputs[0], "*", inputs[0])
    return syntax.call(writer.function(_FORMS[op.name]), *inputs)
