"""float64, int64 and bool scalars as Python's own, for functions that do a lot of scalar arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Op, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import SIZE, value_of
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import MEASURE, RANGE
from gradfuse.compiler.ops.elementwise import CAST, DIVIDE, MAXIMUM, MINIMUM, SQUARE, WHERE, Elementwise, for_ufunc
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.moving import SLICE_AT, At

TYPES = {np.dtype(np.float64): "float", np.dtype(np.int64): "int", np.dtype(bool): "bool"}
_COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
_ON_INTS = frozenset(("+", "-", "*", "&", "|", "^"))
_ON_BOOLS: dict[Op, str] = {
    for_ufunc(ufunc): word
    for word, ufuncs in {
        "and": (np.logical_and, np.bitwise_and),
        "or": (np.logical_or, np.bitwise_or),
        "not": (np.logical_not, np.invert),
    }.items()
    for ufunc in ufuncs
}
_BUILTINS: dict[Op, str] = {MAXIMUM: "max", MINIMUM: "min", for_ufunc(np.absolute): "abs"}


def is_plain(node: Node) -> bool:
    return not node.type.shape and node.type.dtype in TYPES


def worthwhile(graph: Graph) -> bool:
    def operations(part: Graph) -> float:
        loops = (node for node in part.nodes if node.op.bodies and node.op.structure == "loop")
        inside = sum(node.op.repeats(node) * operations(body) for node in loops for body in node.bodies)
        floats = (node for node in part.nodes if is_plain(node) and node.dtype.kind == "f")
        return inside + sum(isinstance(node.op, Elementwise) for node in floats)

    steers = any(node.op in (COND, RANGE, MEASURE) or node.op.counted(node) for node in graph.walk())
    return steers or operations(graph) >= tuning.FLOAT_OPERATIONS


def _element(writer: Writer, node: Node, x: str, *positions: str) -> str:
    rest = iter(positions)
    return syntax.method(
        x, "item", *(next(rest) if isinstance(i, At) else writer.literal(i) for i in node.params["index"])
    )


def form_of(node: Node) -> Callable[..., str] | None:
    """`form(writer, node, *inputs)` is a node as Python arithmetic, which must give what NumPy does."""
    op = node.op
    if op is SLICE or op is SLICE_AT:
        return _element
    if op is SIZE:
        return lambda writer, node: syntax.Expr(writer.literal(node.params["size"]), syntax.SUM)
    if op is CAST and node.dtype.kind == node.inputs[0].dtype.kind == "i":
        return lambda _, __, x: syntax.call("int", x)
    if not isinstance(op, Elementwise) or not all(map(is_plain, node.inputs)):
        return None
    kind, divisor = node.inputs[-1].dtype.kind, value_of(node.inputs[-1])
    if op is WHERE:
        return lambda _, __, test, a, b: syntax.choice(test, a, b)
    if op is CAST:
        return (lambda _, __, x: syntax.call(TYPES[node.dtype], x)) if kind != "f" or node.dtype.kind == "b" else None
    if op is SQUARE and kind == "f":
        return lambda _, __, x: syntax.binary(x, "*", x)
    if kind == "b" and op in _ON_BOOLS:
        return lambda _, __, *inputs: syntax.logical(_ON_BOOLS[op], *inputs)
    if op in _BUILTINS and (kind == "i" or len(node.inputs) == 1) and kind != "b":
        return lambda _, __, *inputs: syntax.call(_BUILTINS[op], *inputs)
    whole = kind == "i" and (op.symbol in _ON_INTS or (op.symbol in ("//", "%") and divisor))
    if op.symbol in _COMPARISONS or whole or (kind == "f" and (op.on_floats == "symbol" or (op is DIVIDE and divisor))):
        return op.render
    if kind == "f" and callable(function := op.on_floats) and not node.params:
        return lambda writer, _, *inputs: syntax.call(writer.function(function), *inputs)
    return None
