"""Rewrites of views, and of reads and writes of parts of arrays."""

from __future__ import annotations

import itertools
from typing import Any

from gradfuse.compiler import sizes
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops.basic import GUARD, value_of
from gradfuse.compiler.ops.elementwise import ADD
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SLICE, WHOLE, Index, Span, sliced_shape
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, placed
from gradfuse.compiler.ops.shape import (
    BROADCAST,
    CONCATENATE,
    CONTIGUOUS,
    RESHAPE,
    ROLL,
    STACK,
    TRANSPOSE,
    fill_value,
    without_ones,
)
from gradfuse.compiler.passes.builder import Builder, rule

_LOOK_BACK = 16  # writes that a read looks past
_FEWEST_ROWS = 4  # that are worth a slice of their own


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


def _as_item(picked: Any, size: int) -> Any:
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
    for _ in range(_LOOK_BACK):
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
    if x.op is SLICE and (outer := _ranges(x.inputs[0].shape, x.params["index"])) is not None:
        inner = (slice(*item) if isinstance(item, Span) else item for item in index)
        merged = [part if isinstance(part, int) else part[next(inner)] for part in outer]
        return b.make(SLICE, x.inputs[0], index=tuple(map(_as_item, merged, x.inputs[0].shape)))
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
        empty = node.origin.backward and fill_value(_last_writer(x, index)) == 0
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


@rule(SLICE_AT, PUT_AT)
def _known_positions(b: Builder, node: Node) -> Node | None:
    arrays, positions = node.inputs[: 1 + node.op.updates], node.inputs[1 + node.op.updates :]
    values = [value_of(position) for position in positions]
    moving = [position for position, value in zip(positions, values) if value is None]
    if moving and len(moving) == len(positions):
        return None
    index = placed(node.params["index"], values)
    if not moving and (picked := _ranges(arrays[0].shape, index)) is not None:
        index = tuple(map(_as_item, picked, arrays[0].shape))
    op = node.op if moving else PUT_SLICE if node.op.updates else SLICE
    return b.make(op, *arrays, *moving, **node.params | {"index": index})


def _same_place(a: Node, b: Node) -> bool:
    same = a.inputs[1 + a.op.updates :] == b.inputs[1 + b.op.updates :]
    return same and bool(a.params["index"] == b.params["index"])


@rule(SLICE_AT)
def _slice_at(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    return (
        b.spread(x.inputs[1], node.shape) if x.op is PUT_AT and not x.params["add"] and _same_place(x, node) else None
    )


@rule(PUT_AT)
def _put_at(b: Builder, node: Node) -> Node | None:
    x, value, *positions = node.inputs
    if value.op is BROADCAST:
        return b.make(PUT_AT, x, value.inputs[0], *positions, **node.params)
    if x.op is PUT_AT and not node.params["add"] and _same_place(x, node):
        return b.make(PUT_AT, x.inputs[0], value, *positions, **node.params)
    return None


def _row(node: Node) -> tuple[Node, int, Index] | None:
    """The array, position and further index of a value that is taken from one row."""
    if node.op is SLICE and type(node.params["index"][0]) is int and isinstance(node.inputs[0].shape[0], int):
        return node.inputs[0], node.params["index"][0], node.params["index"][1:]
    return None


@rule(STACK, CONCATENATE)
def _rows_of_one_array(b: Builder, node: Node) -> Node | None:
    """Consecutive rows that are put together again, as after a loop that appends to a list, are one slice."""
    axis = node.params.get("axis", 0)
    items = [x.inputs[0] if node.op is CONCATENATE and _only_moves_ones(x) else x for x in node.inputs]
    if node.op is CONCATENATE and any(x.shape[axis] != 1 for x in node.inputs):
        return None
    runs: list[list[Any]] = []  # each [first item's row, rows in all, step], or [None, the items]
    for item in items:
        row, last = _row(item), runs[-1] if runs else list[Any]([None])
        if row and last[0] and (row[0], row[2]) == (last[0][0], last[0][2]):
            step = row[1] - last[0][1] if len(last[1]) == 1 else last[2]
            if step in (1, -1) and row[1] == last[0][1] + step * len(last[1]):
                last[1].append(item)
                last[2] = step
                continue
        runs.append([row, [item], 0])
    if max(len(run[1]) for run in runs) < _FEWEST_ROWS:
        return None
    row_shape, pieces = node.shape[:axis] + node.shape[axis + 1 :], []
    for is_long, group in itertools.groupby(runs, key=lambda run: len(run[1]) >= _FEWEST_ROWS):
        if not is_long:
            pieces.append(b.make(STACK, *[b.reshape(item, row_shape) for run in group for item in run[1]]))
        for (array, start, rest), members, step in group if is_long else ():
            span = Span.of(range(start, start + step * len(members), step), array.shape[0])
            pieces.append(b.reshape(b.make(SLICE, array, index=(span, *rest)), (len(members), *row_shape)))
    order = (*range(1, axis + 1), 0, *range(axis + 1, node.ndim))
    return b.make(TRANSPOSE, b.make(CONCATENATE, *pieces, axis=0), axes=order)
