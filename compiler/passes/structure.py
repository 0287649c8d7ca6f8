"""Rewrites of views, and of reads and writes of parts of arrays."""

from __future__ import annotations

import itertools
from typing import Any

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.basic import GUARD, fill_value, value_of
from gradfuse.compiler.ops.elementwise import ADD, NEGATIVE, SUBTRACT
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SLICE, WHOLE, Index, Span, composed, sliced_shape
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At, placed, same_place
from gradfuse.compiler.ops.shape import (
    BROADCAST,
    CONCATENATE,
    CONTIGUOUS,
    RESHAPE,
    ROLL,
    STACK,
    TRANSPOSE,
    without_ones,
)
from gradfuse.compiler.passes.builder import Builder, rule


def _only_moves_ones(node: Node) -> bool:
    return node.op is RESHAPE and without_ones(node.shape) == without_ones(node.inputs[0].shape)


def _padded(broadcast: Node) -> sizes.Shape:
    """The shape of a broadcast's input, with an axis for each of the result's."""
    return (1,) * (broadcast.ndim - broadcast.inputs[0].ndim) + broadcast.inputs[0].shape


@rule(RESHAPE, TRANSPOSE, SLICE, ROLL)
def _of_a_filled_array(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    may_raise = node.op is SLICE and not sizes.is_static(x.shape)
    if x.op is BROADCAST and not without_ones(x.inputs[0].shape) and not may_raise:
        return b.spread(b.reshape(x.inputs[0], ()), node.shape)
    return None


@rule(RESHAPE)
def _reshape(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if x.op is RESHAPE:
        return b.reshape(x.inputs[0], node.shape)
    if x.op is BROADCAST and _only_moves_ones(node) and x.shape != node.shape:
        small = iter(size for size, whole in zip(_padded(x), x.shape) if whole != 1)
        return b.spread(b.reshape(x.inputs[0], tuple(1 if n == 1 else next(small) for n in node.shape)), node.shape)
    return x if x.shape == node.shape else None


@rule(TRANSPOSE)
def _transpose(b: Builder, node: Node) -> Node | None:
    x, axes = node.inputs[0], node.params["axes"]
    long = [axis for axis in axes if x.shape[axis] != 1]
    if long == sorted(long):
        return b.reshape(x, node.shape)
    if x.op is TRANSPOSE:
        return b.make(TRANSPOSE, x.inputs[0], axes=tuple(x.params["axes"][axis] for axis in axes))
    if x.op is BROADCAST:
        return b.spread(b.make(TRANSPOSE, b.reshape(x.inputs[0], _padded(x)), axes=axes), node.shape)
    if _only_moves_ones(x) and len(long) < x.ndim:  # transposes go first, where they can meet and cancel
        bare = b.reshape(x.inputs[0], without_ones(x.shape))
        return b.reshape(b.make(TRANSPOSE, bare, axes=tuple(map(sorted(long).index, long))), node.shape)
    return None


@rule(BROADCAST)
def _broadcast(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if x.op is BROADCAST:
        return b.spread(x.inputs[0], node.shape)
    return b.reshape(x, node.shape) if _padded(node) == node.shape else None


@rule(CONTIGUOUS)
def _contiguous(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if _only_moves_ones(x):
        return b.reshape(b.make(CONTIGUOUS, x.inputs[0]), node.shape)
    return None if x.op in (TRANSPOSE, SLICE) else x


@rule(CONCATENATE)
def _concatenate(b: Builder, node: Node) -> Node | None:
    return node.inputs[0] if len(node.inputs) == 1 else None


@rule(GATHER)
def _gather(b: Builder, node: Node) -> Node | None:
    x, axis = node.inputs[0], node.params["axis"]
    values = [value_of(index) for index in node.inputs[1:]]
    if any(value is None or value.ndim for value in values) or not sizes.is_static(x.shape):
        return None
    if not all(-size <= value < size for value, size in zip(values, x.shape[axis:])):
        return None
    picked = [int(value) % size for value, size in zip(values, x.shape[axis:])]
    return b.make(SLICE, x, index=(*[WHOLE] * axis, *picked, *[WHOLE] * (x.ndim - axis - len(picked))))


def _ranges(shape: sizes.Shape, index: Index) -> list[Any] | None:
    """What an index picks on each axis, as a range or an int; None if a size is symbolic."""
    if sizes.names_in((shape, index)):
        return None
    return [range(size)[slice(*item) if isinstance(item, Span) else item] for item, size in zip(index, shape)]


def _as_item(picked: Any, size: Dim) -> Any:
    return picked if isinstance(picked, int) else Span.of(picked, size)


def _disjoint(shape: sizes.Shape, first: Index, second: Index) -> bool:
    ranges = _ranges(shape, first), _ranges(shape, second)
    for pair in zip(ranges[0] or (), ranges[1] or ()):
        a, b = ([picked] if isinstance(picked, int) else picked for picked in pair)
        if not a or not b or max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1]):
            return True
    return False


def _last_writer(x: Node, index: Index) -> Node:
    """`x`, less the writes that do not touch `index`."""
    for _ in range(tuning.WRITES_LOOKED_PAST):
        if x.op is not PUT_SLICE or not _disjoint(x.shape, index, x.params["index"]):
            break
        x = x.inputs[0]
    return x


@rule(SLICE)
def _slice(b: Builder, node: Node) -> Node | None:
    x, index = node.inputs[0], node.params["index"]
    if all(isinstance(item, Span) and item == WHOLE for item in index):
        return x
    # Only a value is taken from further back: a read of an older array would keep it from being overwritten.
    writer = _last_writer(x, index)
    if writer.op is PUT_SLICE and writer.params["index"] == index and not writer.params["add"]:
        return b.spread(writer.inputs[1], node.shape)
    if (picked := _ranges(x.shape, index)) is None:
        return None
    if writer.op is BROADCAST:
        shape = _padded(writer)
        small = tuple(item if size != 1 else WHOLE if isinstance(item, Span) else 0 for item, size in zip(index, shape))
        return b.spread(b.make(SLICE, b.reshape(writer.inputs[0], shape), index=small), node.shape)
    if x.op is STACK and isinstance(index[0], int):
        return b.make(SLICE, x.inputs[picked[0]], index=index[1:])
    if x.op is SLICE and (merged := composed(x.inputs[0].shape, x.params["index"], index)) is not None:
        return b.make(SLICE, x.inputs[0], index=merged)
    return None


@rule(PUT_SLICE)
def _put_slice(b: Builder, node: Node) -> Node | None:
    (x, value), index, add = node.inputs, node.params["index"], node.params["add"]
    part = sliced_shape(x.shape, index)
    if value.op is BROADCAST:
        return b.make(PUT_SLICE, x, value.inputs[0], index=index, add=add)
    if part == x.shape and all(item.step > 0 for item in index):
        return b.make(ADD, x, value) if add else b.spread(value, x.shape)
    if add:
        empty = node.backward and fill_value(_last_writer(x, index)) == 0
        return b.make(PUT_SLICE, x, value, index=index, add=False) if empty and b.final else None

    def reads_target(source: Node) -> bool:
        return source.op is SLICE and source.inputs[0] is x and source.params["index"] == index

    if reads_target(value):
        return x
    if x.op is PUT_SLICE and x.params["index"] == index:
        return b.make(PUT_SLICE, x.inputs[0], value, index=index, add=False)
    if value.op is ADD and reads_target(value.inputs[0]):
        return b.make(PUT_SLICE, x, value.inputs[1], index=index, add=True)
    if value.op is PUT_SLICE and reads_target(value.inputs[0]):  # `a[i][j] = v`
        merged = b.make(SLICE, value.inputs[0], index=value.params["index"])
        if merged.op is SLICE and merged.inputs[0] is x:
            return b.make(PUT_SLICE, x, value.inputs[1], index=merged.params["index"], add=value.params["add"])
    return None


@rule(GUARD)
def _guard(b: Builder, node: Node) -> Node | None:
    source = node.inputs[0]
    return source if source.params.get("data") == node.params["expected"] else None


def _known_position(position: Node, item: At, size: Dim) -> int | None:
    """A constant position, unless a plain slice from there could have another shape, or it is for the call to raise."""
    if (value := value_of(position)) is None:
        return None
    if item.length is None:
        return int(value) if isinstance(size, sizes.Size) else int(value) % size if -size <= value < size else None
    return int(value) if sizes.is_static((size, item.length)) else None


@rule(SLICE_AT, PUT_AT)
def _known_positions(b: Builder, node: Node) -> Node | None:
    arrays, positions = node.inputs[: 1 + node.op.updates], node.inputs[1 + node.op.updates :]
    items = [(item, size) for item, size in zip(node.params["index"], arrays[0].shape) if isinstance(item, At)]
    values = [_known_position(position, *item) for position, item in zip(positions, items)]
    moving = [position for position, value in zip(positions, values) if value is None]
    if moving and len(moving) == len(positions):
        return None
    index = placed(node.params["index"], values)
    if not moving and (picked := _ranges(arrays[0].shape, index)) is not None:
        index = tuple(map(_as_item, picked, arrays[0].shape))
    op = node.op if moving else PUT_SLICE if node.op.updates else SLICE
    return b.make(op, *arrays, *moving, **node.params | {"index": index})


def _within(row: Node, index: Index) -> Index | None:
    """One index for a part of a moving slice, if that takes each axis whole or at one position."""
    if row.ndim != sum(isinstance(item, Span) and item == WHOLE for item in row.params["index"]):
        return None
    inner = iter(index)
    return tuple(next(inner) if isinstance(item, Span) else item for item in row.params["index"])


@rule(SLICE)
def _slice_of_moving_slice(b: Builder, node: Node) -> Node | None:
    """A row of an array that is being filled is not copied just to read a part of it."""
    row = node.inputs[0]
    index = _within(row, node.params["index"]) if row.op is SLICE_AT and sizes.is_static(row.shape) else None
    return None if index is None else b.make(SLICE_AT, *row.inputs, index=index)


@rule(SLICE_AT)
def _slice_at(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    return b.spread(x.inputs[1], node.shape) if x.op is PUT_AT and not x.params["add"] and same_place(x, node) else None


@rule(PUT_AT)
def _put_at(b: Builder, node: Node) -> Node | None:
    x, value, *positions = node.inputs
    if value.op is BROADCAST:
        return b.make(PUT_AT, x, value.inputs[0], *positions, **node.params)
    if value.op is SLICE_AT and value.inputs[0] is x and not node.params["add"] and same_place(value, node):
        return x
    if x.op is PUT_AT and not node.params["add"] and same_place(x, node):
        return b.make(PUT_AT, x.inputs[0], value, *positions, **node.params)
    cleared = x.op is PUT_AT and x.backward and not x.params["add"] and fill_value(x.inputs[1]) == 0
    if cleared and b.final and same_place(x, node):
        return b.make(PUT_AT, x.inputs[0], value, *positions, **x.params)
    if value.op in (ADD, SUBTRACT) and not node.params["add"] and node.dtype.kind != "b":
        old, more = value.inputs
        if old.op is SLICE_AT and old.inputs[0] is x and same_place(old, node):
            more = more if value.op is ADD else b.make(NEGATIVE, more)
            return b.make(PUT_AT, x, more, *positions, index=node.params["index"], add=True)
    if value.op is PUT_SLICE and not node.params["add"]:  # `a[i][j] = v`
        row = value.inputs[0]
        same = row.op is SLICE_AT and row.inputs[0] is x and same_place(row, node)
        if same and (index := _within(row, value.params["index"])) is not None:
            return b.make(PUT_AT, x, value.inputs[1], *positions, index=index, add=value.params["add"])
    return None


def _stride(a: Node, b: Node) -> tuple[int, int] | None:
    """The axis and the step, if two values are rows of one array."""
    if a.op is not SLICE or b.op is not SLICE or a.inputs != b.inputs:
        return None
    moved = [(axis, i, j) for axis, (i, j) in enumerate(zip(a.params["index"], b.params["index"])) if i != j]
    if len(moved) != 1:
        return None
    axis, i, j = moved[0]
    rows = type(i) is type(j) is type(a.inputs[0].shape[axis]) is int
    return (axis, j - i) if rows else None


def _as_one_slice(b: Builder, rows: list[Node], axis: int, step: int) -> Node:
    array, index = rows[0].inputs[0], rows[0].params["index"]
    span = Span.of(range(index[axis], index[axis] + step * len(rows), step), array.shape[axis])
    block = b.make(SLICE, array, index=(*index[:axis], span, *index[axis + 1 :]))
    place = sum(isinstance(item, Span) for item in index[:axis])
    return b.make(TRANSPOSE, block, axes=(place, *range(place), *range(place + 1, block.ndim)))


@rule(STACK, CONCATENATE)
def _rows_of_one_array(b: Builder, node: Node) -> Node | None:
    """Evenly spaced rows that are put together again, as after a loop that appends to a list, are one slice."""
    row_shape = node.inputs[0].shape
    if len(node.inputs) < tuning.FEWEST_ROWS or any(x.shape != row_shape for x in node.inputs):
        return None
    runs: list[tuple[list[Node], Any]] = []  # rows, and the stride between them
    for item in (x.inputs[0] if _only_moves_ones(x) else x for x in node.inputs):
        if runs and (stride := _stride(runs[-1][0][-1], item)) and runs[-1][1] in (None, stride):
            runs[-1][0].append(item)
            runs[-1] = runs[-1][0], stride
        else:
            runs.append(([item], None))
    if all(len(rows) < tuning.FEWEST_ROWS for rows, _ in runs):
        return None
    pieces = []
    for is_long, group in itertools.groupby(runs, key=lambda run: len(run[0]) >= tuning.FEWEST_ROWS):
        if is_long:
            pieces += [b.reshape(_as_one_slice(b, rows, *stride), (len(rows), *row_shape)) for rows, stride in group]
        else:
            pieces.append(b.make(STACK, *[b.reshape(item, row_shape) for rows, _ in group for item in rows]))
    stacked, axis = b.make(CONCATENATE, *pieces, axis=0), node.params.get("axis", 0)
    order = (*range(1, axis + 1), 0, *range(axis + 1, stacked.ndim))
    return b.reshape(b.make(TRANSPOSE, stacked, axes=order), node.shape)
