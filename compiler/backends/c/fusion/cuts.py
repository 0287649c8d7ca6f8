"""How the blocks of one loop divide the buffers of a nest, and whether they are independent."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.places import Affine, Buffer, Element, reach
from gradfuse.compiler.backends.c.steps import Mapped, Nest
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.elementwise import ADD

# Beside a `Strip`: each block reads all of a buffer; adds to a copy of its own; or uses it in some other way.
WHOLE, SUMMED, TANGLED = "whole", "summed", "tangled"


class Strip(NamedTuple):
    """Position i of the loop touches `scale * i + least` to `scale * i + most` on this axis of a buffer."""

    axis: int
    scale: Any
    least: Any
    most: Any


def _stay_within(part: Affine, loop: int, space: Shape) -> bool:
    """Whether the other loops move an index by less than one step of this one, as when an axis has been split."""
    others = Affine(0, tuple(pair for pair in part.terms if pair[0] != loop))
    if not others.terms:
        return True
    step, span = part.factor(loop), reach(others, space)
    return type(step) is int and span is not None and span[0] >= 0 and span[1] < step


def _cut(element: Element, loop: int, space: Shape) -> Any:
    """How the blocks of a loop divide a buffer: a `Strip` if each has a part of its own."""
    moving = [(axis, part) for axis, part in enumerate(element.index) if loop in part.loops()]
    if not moving:
        return WHOLE
    axis, part = moving[0]
    if len(moving) > 1 or not _stay_within(part, loop, space):
        return TANGLED
    return Strip(axis, part.factor(loop), part.constant, part.constant)


def _sums_fit(nest: Nest, target: Buffer, frugal: bool) -> bool:
    """Whether each task may have its own copy of an array that it adds to."""
    if target.type.dtype.kind != "f" or not sizes.is_static(target.shape):
        return False
    slight = not frugal and not nest.is_product and tuning.C_WORK_PER_SUM * target.type.elements <= nest.points
    return target.type.nbytes <= (tuning.C_SUM_BYTES if not slight else tuning.C_LARGEST_SUM_BYTES)


def _neighbourly(a: object, b: object) -> Any:
    """The cut of an array that is added to at two distances from a block, as in the adjoint of a stencil."""
    if type(a) is not Strip or type(b) is not Strip or (a.axis, a.scale) != (b.axis, b.scale):
        return TANGLED
    if not sizes.is_static((a.least, a.most, b.least, b.most)):
        return TANGLED
    both = a._replace(least=min(a.least, b.least), most=max(a.most, b.most))
    return both if both.most - both.least <= tuning.C_WIDEST_HALO else TANGLED


def cuts_of(nest: Nest, loop: int, frugal: bool) -> dict[Buffer, Any] | None:
    """How blocks divide each of a nest's buffers, or None if they would not be independent."""
    if loop not in nest.cuts:
        nest.cuts[loop] = None if isinstance(nest, Mapped) and nest.alone else _cuts(nest, loop, frugal)
    return nest.cuts[loop]


def _cuts(nest: Nest, loop: int, frugal: bool) -> dict[Buffer, Any] | None:
    found: dict[Buffer, Any] = {}

    def note(buffer: Buffer, cut: object) -> None:
        old = found.setdefault(buffer, cut)
        only_added = buffer not in nest.reads and all(s.adds for s in nest.statements if s.target.buffer is buffer)
        found[buffer] = cut if old == cut else _neighbourly(old, cut) if only_added else TANGLED

    for statement in nest.statements:
        for element in statement.read:
            note(element.buffer, _cut(element, loop, nest.space))
        target, cut = statement.target, _cut(statement.target, loop, nest.space)
        summed = cut in (WHOLE, TANGLED) and statement.combine is ADD and _sums_fit(nest, target.buffer, frugal)
        note(target.buffer, SUMMED if summed else cut)
    found = {buffer: cut for buffer, cut in found.items() if buffer in nest.buffers}
    if any(found[buffer] in (WHOLE, TANGLED) for buffer in nest.writes):
        return None
    if nest.is_product and any(
        cut == WHOLE and x.type.nbytes > tuning.C_BLOCK_MATRIX_BYTES for x, cut in found.items()
    ):
        return None  # it does better whole, on threads of its own
    if nest.product and nest.product.symmetric and TANGLED in found.values():
        deep = nest.points >= tuning.C_SYMMETRIC_DEPTH * nest.statements[0].target.buffer.type.elements
        return None if deep else found  # blocks of rows would each compute both triangles
    return found


def halo(cut: object) -> int:
    """How far a block reaches into its neighbours' parts."""
    return int(cut.most - cut.least) if type(cut) is Strip and cut.most != cut.least else 0
