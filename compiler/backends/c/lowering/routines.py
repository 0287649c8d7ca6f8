"""Kernels as calls to the routines of `lines.h` and `factorisations.h`."""

from __future__ import annotations

import functools
import importlib.util

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.places import Buffer, product
from gradfuse.compiler.backends.c.steps import Address, Code, Extent
from gradfuse.compiler.ir import Node, sizes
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


def _fits(routine: Routine, node: Node, core: tuple[int, ...]) -> bool:
    first, last = node.inputs[0], node.inputs[-1]
    if routine.extents:
        return first.dtype.kind == "f" and routine.extents(node) is not None
    settings = {key for key, value in node.params.items() if (key, value) != ("axis", -1)}
    if first.dtype.kind != "f" or any(x.dtype != first.dtype for x in node.inputs) or settings - set(routine.flags):
        return False
    if core[0] == 1:
        return True
    if any(x.shape[: x.ndim - n] != first.shape[:-2] for x, n in zip(node.inputs, core)) or first.ndim < 2:
        return False
    rows, columns = first.shape[-2:], last.shape[last.ndim - core[-1] :]
    if rows[0] != rows[1] or columns[:1] not in ((), rows[:1]):
        return False
    small = sizes.is_static(rows + columns) and max(rows + columns) <= tuning.C_SMALL_MATRIX
    return small if routine.small else has_scipy()


def routine_of(node: Node) -> Routine | None:
    op = node.op
    return next((x for x in op.routines if _fits(x, node, op.core)), None) if isinstance(op, Kernel) else None


def operands(node: Node, routine: Routine) -> list[Node]:
    """A node's inputs, less a transposition that the routine can do for itself."""
    first, last = node.inputs[0], node.ndim - 1
    swapped = first.op is TRANSPOSE and first.params["axes"] == (*range(last - 1), last, last - 1)
    return [first.inputs[0] if swapped and "transposed" in routine.flags else first, *node.inputs[1:]]


def call(node: Node, routine: Routine, results: list[Buffer], inputs: list[Buffer]) -> Code:
    """Each takes the number of lines or matrices, their size, the last input's columns, the arrays, and its flags."""
    assert isinstance(node.op, Kernel)
    first, last = node.inputs[0], node.inputs[-1]
    flags = {"transposed": operands(node, routine)[0] is not first} | node.params
    extents = [product(last.shape[: last.ndim - node.op.core[-1]]), first.shape[-1], product(last.shape[-1:])]
    if routine.extents:
        extents = [product((size,)) for size in routine.extents(node) or ()]
    given: list[c.Expr] = [*map(Extent, extents), *map(Address, (*results, *inputs))]
    given += [c.integer(int(flags.get(flag, 0))) for flag in routine.flags]
    name = f"{routine.name}_{c.type_name(first.dtype)}"
    line = c.Do(runtime.ask(name, *given)) if routine.lapack else runtime.give_up_if(c.call(name, *given))
    code = Code(line, writes=results, tag=node, fixed=False, title=name)
    code.scratch = routine.copies * sum(8 * x.type.elements + 256 for x in node.inputs)
    return code
