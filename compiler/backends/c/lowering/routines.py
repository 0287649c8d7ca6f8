"""Factorisations and solves, as calls to the routines of `factorisations.h`."""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

from gradfuse.compiler.backends.c.lowering.forms import c_type
from gradfuse.compiler.backends.c.places import Buffer, product
from gradfuse.compiler.backends.c.steps import Line
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops.shape import TRANSPOSE


class _Routine(NamedTuple):
    name: str
    flags: tuple[str, ...] = ()
    copies: int = 0  # of its inputs, in double precision, that it makes


_ROUTINES = {
    "cholesky": _Routine("cholesky", copies=1),
    "cholesky_gradient": _Routine("cholesky_gradient"),
    "solve_triangular": _Routine("solve_triangular", ("transposed", "lower", "unit", "cotangent")),
    "solve": _Routine("solve", ("transposed",), 1),
    "solve_cotangent": _Routine("solve", ("transposed",), 1),
}


@functools.cache
def has_scipy() -> bool:
    try:
        return importlib.util.find_spec("scipy") is not None
    except ValueError:  # it is blocked
        return False


def has_form(node: Node) -> bool:
    if node.op.name not in _ROUTINES or not node.params.keys() <= set(_ROUTINES[node.op.name].flags):
        return False
    alike = all(source.dtype == node.dtype and source.shape[:-1] == node.shape[:-1] for source in node.inputs)
    square = node.ndim >= 2 and node.inputs[0].shape[-1] == node.shape[-2]
    return alike and square and node.dtype.kind == "f" and has_scipy()


def operands(node: Node) -> list[Node]:
    """A node's inputs, less a transposition that the routine can do for itself."""
    first, last = node.inputs[0], node.ndim - 1
    swapped = first.op is TRANSPOSE and first.params["axes"] == (*range(last - 1), last, last - 1)
    return [first.inputs[0] if swapped and "transposed" in _ROUTINES[node.op.name].flags else first, *node.inputs[1:]]


def call(node: Node, result: Buffer, inputs: list[Buffer]) -> Line:
    """Each takes the number of matrices, the result's rows and columns, the arrays, and its flags."""
    routine, flags = _ROUTINES[node.op.name], node.params | {"transposed": operands(node)[0] is not node.inputs[0]}
    given = product(node.shape[:-2]), *node.shape[-2:], result, *inputs
    words = [f"{{{i}}}" for i in range(len(given))] + [str(int(flags.get(flag, False))) for flag in routine.flags]
    text = f"gf->{routine.name}_{c_type(node.dtype)}(call, {', '.join(words)});"
    line = Line(text, *given, writes=[result], origin=node.origin, fixed=False)
    line.scratch = routine.copies * sum(8 * x.type.elements + 256 for x in node.inputs)
    return line
