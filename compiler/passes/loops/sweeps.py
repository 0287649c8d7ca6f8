"""The part of an array that a loop's index sweeps through, a row for each step."""

from __future__ import annotations

from typing import NamedTuple

from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.basic import CONSTANT, SIZE, value_of
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT
from gradfuse.compiler.ops.indexing import SLICE, WHOLE, Index, Span
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At, is_safe, keeps_axis
from gradfuse.compiler.ops.shape import TRANSPOSE, inverse
from gradfuse.compiler.passes.builder import Builder


def _line(loop: Loop, node: Node, b: Builder) -> tuple[Node, int] | None:
    """A position as its value at the first step, and how far each step moves it."""
    if node.op is CONSTANT or node in loop.invariants:
        return loop.invariants.get(node, node), 0
    if node.op is SIZE:
        return (node, 0) if loop.body.own_sizes.isdisjoint(node.size_names()) else None
    if (steps := loop.sequences.get(node)) is not None:
        return (steps.inputs[0], steps.params["step"]) if steps.op is RANGE else None
    if node.op not in (ADD, SUBTRACT, MULTIPLY, NEGATIVE):
        return None
    lines = [line for source in node.inputs if (line := _line(loop, source, b))]
    if len(lines) < len(node.inputs):
        return None
    starts, slopes = zip(*lines)
    if node.op is MULTIPLY and any(slopes):
        factor = None if all(slopes) else value_of(starts[slopes.index(0)])
        return None if factor is None else (b.make(MULTIPLY, *starts), sum(slopes) * int(factor))
    return b.make(node.op, *starts), int(node.op.evaluate(*slopes))


class Swept(NamedTuple):
    """A moving slice for all of a loop's steps, which lie along its axis `axis`, and backward if `falls`."""

    items: Index
    positions: list[Node]
    axis: int
    falls: bool

    def order(self, ndim: int) -> tuple[int, ...]:
        return self.axis, *(axis for axis in range(ndim) if axis != self.axis)


def sweep_of(loop: Loop, node: Node, b: Builder) -> Swept | None:
    """None unless the steps go evenly along one axis of the node's array, and stay inside it."""
    if not is_safe(node) or not loop.body.own_sizes.isdisjoint(node.size_names()):
        return None
    lines = [line for source in node.inputs[1 + node.op.updates :] if (line := _line(loop, source, b))]
    places = [axis for axis, item in enumerate(node.params["index"]) if isinstance(item, At)]
    moving = [i for i, (_, slope) in enumerate(lines) if slope]
    if len(lines) < len(places) or len(moving) != 1:
        return None
    index, positions, (start, slope) = list(node.params["index"]), [start for start, _ in lines], lines[moving[0]]
    axis = places[moving[0]]
    if index[axis].length is not None:
        return None
    if slope < 0:
        last = b.make(ADD, _as_node(loop.length, start, b), b.constant(-1, start))
        positions[moving[0]] = b.make(ADD, start, b.make(MULTIPLY, b.constant(slope, start), last))
    index[axis] = At(loop.length, abs(slope), "inside")
    before = sum(map(keeps_axis, index[:axis]))
    return Swept(tuple(index), positions, before, slope < 0)


def _as_node(size: Dim, like: Node, b: Builder) -> Node:
    return b.make(SIZE, size=size) if isinstance(size, sizes.Size) else b.constant(size, like)


def _flipped(rows: Node, b: Builder) -> Node:
    return b.make(SLICE, rows, index=(Span(step=-1), *[WHOLE] * (rows.ndim - 1)))


def swept(loop: Loop, node: Node, b: Builder) -> Node | None:
    """What a read of an invariant gives in all the steps, as a view."""
    array = loop.invariants.get(node.inputs[0]) if node.op is SLICE_AT else None
    array = node.inputs[0] if node.op is SLICE_AT and node.inputs[0].op is CONSTANT else array
    if array is None or (found := sweep_of(loop, node, b)) is None:
        return None
    rows = b.make(SLICE_AT, array, *found.positions, index=found.items)
    rows = b.make(TRANSPOSE, rows, axes=found.order(rows.ndim)) if found.axis else rows
    return _flipped(rows, b) if found.falls else rows


def filled(array: Node, rows: Node, found: Swept, add: bool, b: Builder) -> Node:
    """An array after each step has written its row."""
    rows = _flipped(rows, b) if found.falls else rows
    rows = b.make(TRANSPOSE, rows, axes=inverse(found.order(rows.ndim))) if found.axis else rows
    return b.make(PUT_AT, array, rows, *found.positions, index=found.items, add=add)
