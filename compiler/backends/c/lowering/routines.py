"""Factorisations and solves, as calls to the routines of `factorisations.h`."""

from __future__ import annotations

import functools
import importlib.util

from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.places import Buffer, product
from gradfuse.compiler.backends.c.steps import Address, Code, Extent
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.shape import TRANSPOSE


@functools.cache
def has_scipy() -> bool:
    try:
        return importlib.util.find_spec("scipy") is not None
    except ValueError:  # it is blocked
        return False


def _routine(node: Node) -> Routine:
    assert isinstance(node.op, Kernel) and node.op.routine is not None
    return node.op.routine


def has_form(node: Node) -> bool:
    if not isinstance(node.op, Kernel) or not node.op.routine or not node.params.keys() <= set(node.op.routine.flags):
        return False
    alike = all(source.dtype == node.dtype and source.shape[:-1] == node.shape[:-1] for source in node.inputs)
    square = node.ndim >= 2 and node.inputs[0].shape[-1] == node.shape[-2]
    return alike and square and node.dtype.kind == "f" and has_scipy()


def operands(node: Node) -> list[Node]:
    """A node's inputs, less a transposition that the routine can do for itself."""
    first, last = node.inputs[0], node.ndim - 1
    swapped = first.op is TRANSPOSE and first.params["axes"] == (*range(last - 1), last, last - 1)
    return [first.inputs[0] if swapped and "transposed" in _routine(node).flags else first, *node.inputs[1:]]


def call(node: Node, result: Buffer, inputs: list[Buffer]) -> Code:
    """Each takes the number of matrices, the result's rows and columns, the arrays, and its flags."""
    routine, flags = _routine(node), node.params | {"transposed": operands(node)[0] is not node.inputs[0]}
    given = *map(Extent, (product(node.shape[:-2]), *node.shape[-2:])), *map(Address, (result, *inputs))
    name = f"{routine.name}_{c.type_name(node.dtype)}"
    asked = runtime.ask(name, *given, *(int(flags.get(flag, False)) for flag in routine.flags))
    code = Code(c.Do(asked), writes=[result], tag=node, fixed=False, title=name)
    code.scratch = routine.copies * sum(8 * x.type.elements + 256 for x in node.inputs)
    return code
