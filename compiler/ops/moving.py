"""Slices whose position is a run-time value, as in a loop's body: `x[i, j : j + 3]`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SCATTER, SLICE, WHOLE, Index, Span
from gradfuse.compiler.ops.rows import lined_up, repeated, varies
from gradfuse.compiler.ops.shape import zeros_like


class At(NamedTuple):
    """An item of an index that takes the next position from the inputs: one element, or `length` from there on.

    One element's position is checked, and may count from the end, unless it is known to lie `inside` its axis.
    """

    length: Dim | None = None
    step: int = 1
    lies: Literal["anywhere", "inside"] = "anywhere"  # not a bool, with which it could equal a `Span`


def is_safe(node: Node) -> bool:
    """Whether a moving slice is known to lie inside its array."""
    return all(
        item.lies == "inside" if isinstance(item, At) else isinstance(item, Span) or sizes.is_static((item, size))
        for item, size in zip(node.params["index"], node.inputs[0].shape)
    )


def same_place(a: Node, b: Node) -> bool:
    same = a.inputs[1 + a.op.updates :] == b.inputs[1 + b.op.updates :]
    return same and bool(a.params["index"] == b.params["index"])


def keeps_axis(item: object) -> bool:
    return isinstance(item, Span) or (isinstance(item, At) and item.length is not None)


def nested(
    outer: Index, first: Sequence[Node], inner: Index, second: Sequence[Node]
) -> tuple[Index, list[Node]] | None:
    """One index and its positions for `x[outer][inner]`, if each axis is cut by only one of them."""
    items, given, index, positions = iter(inner), (iter(first), iter(second)), [], []
    for item in outer:
        other = next(items) if keeps_axis(item) else WHOLE
        side = isinstance(item, Span) and item == WHOLE
        if not side and not (isinstance(other, Span) and other == WHOLE):
            return None
        index.append(other if side else item)
        positions += [next(given[side])] if isinstance(index[-1], At) else []
    return tuple(index), positions


def moving_shape(shape: Shape, index: Index) -> Shape:
    lengths = (
        item.length(size) if isinstance(item, Span) else item.length if isinstance(item, At) else None
        for item, size in zip(index, shape)
    )
    return tuple(length for length in lengths if length is not None)


def placed(index: Index, positions: Sequence[Any]) -> Index:
    """An index with numbers for its positions. An item whose position is None stays as it is."""
    rest = iter(positions)

    def item(at: object) -> Any:
        if not isinstance(at, At) or (start := next(rest)) is None:
            return at
        return int(start) if at.length is None else Span(int(start), int(start) + at.length * at.step, at.step)

    return tuple(map(item, index))


def _render(writer: Writer, x: str, index: Index, positions: Sequence[str]) -> str:
    rest, items = iter(positions), []
    for item in index:
        if not isinstance(item, At):
            items.append(item.source(writer) if isinstance(item, Span) else writer.literal(item))
        elif item.length is None:
            items.append(next(rest))
        else:
            start = next(rest)
            reach = syntax.Expr(writer.literal(item.length * item.step if item.step != 1 else item.length), syntax.SUM)
            bounds = ["", reach] if start == "0" else [start, f"{syntax.operand(start, syntax.SUM)} + {reach}"]
            items.append((":" if start == "0" else " : ").join(bounds + [str(item.step)] * (item.step != 1)))
    return syntax.subscript(x, *items)


def is_gathered(node: Node) -> bool:
    """Whether a moving slice that differs from row to row can be one gather: its whole axes must come last."""
    items = itertools.dropwhile(lambda item: not isinstance(item, Span), node.params["index"])
    return all(isinstance(item, Span) and item == WHOLE for item in items)


def _numbered(size: Dim, like: Array) -> Array:
    return np.arange(size, like=like)  # type: ignore[arg-type]


def _spelled_out(node: Node, rows: list[Array], positions: Sequence[Array]) -> list[Array]:
    """Index arrays for a moving slice in every row. They broadcast to the rows, and the axes that have a length."""
    items = [item for item in node.params["index"] if not isinstance(item, Span)]
    ndim, rest = sum(isinstance(item, At) and item.length is not None for item in items), iter(positions)
    found, later = [row[(..., *[None] * ndim)] for row in rows], ndim
    for item in items:
        start = next(rest)[(..., *[None] * ndim)] if isinstance(item, At) else positions[0]._trace().lift(item)
        if isinstance(item, At) and item.length is not None:
            later -= 1
            start = start + item.step * _numbered(item.length, start)[(..., *[None] * later)]
        found.append(start)
    return found


class SliceAt(Op):
    view = True
    discards = True

    def infer(self, x: Type, *positions: Type, index: Index) -> Type:
        return Type(moving_shape(x.shape, index), x.dtype)

    def evaluate(self, x: Any, *positions: object, index: Index) -> Any:
        return SLICE.evaluate(x, index=placed(index, positions))

    def vjp(self, i: int, g: Array, out: Array, x: Array, *positions: Array, index: Index) -> Array:
        return PUT_AT(zeros_like(x), g, *positions, index=index, add=True)

    def render(self, writer: Writer, node: Node, x: str, *positions: str) -> str:
        return _render(writer, x, node.params["index"], positions)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        x, *positions = inputs
        if not any(map(varies, positions, node.inputs[1:])):
            return self(*inputs, index=(WHOLE, *node.params["index"]))
        rows = [_numbered(size, x)] if varies(x, node.inputs[0]) else []
        return GATHER(x, *_spelled_out(node, rows, positions), axis=0) if is_gathered(node) else None


class PutAt(Op):
    updates = True
    discards = True

    def infer(self, x: Type, value: Type, *positions: Type, index: Index, add: bool) -> Type:
        return x

    def evaluate(self, x: Any, value: object, *positions: object, index: Index, add: bool) -> Any:
        return PUT_SLICE.evaluate(x, value, index=placed(index, positions), add=add)

    def vjp(self, i: int, g: Array, out: Array, x: Array, value: Array, *at: Array, index: Index, add: bool) -> Array:
        if i == 1:
            return SLICE_AT(g, *at, index=index)
        return g if add else PUT_AT(g, np.zeros((), g.dtype), *at, index=index, add=False)

    def render_update(self, writer: Writer, node: Node, target: str, *inputs: str) -> list[str]:
        part = _render(writer, target, node.params["index"], inputs[1:])
        return [f"{part} {'+=' if node.params['add'] else '='} {inputs[0]}"]

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        (x, value, *positions), index = inputs, node.params["index"]
        value = lined_up(value, node.inputs[1], len(moving_shape(node.shape, index)))
        x, add = repeated(x, node.inputs[0], size), node.params["add"]
        if not any(map(varies, positions, node.inputs[2:])):
            return self(x, value, *positions, index=(WHOLE, *index), add=add)
        if not is_gathered(node):
            return None
        return SCATTER(x, value, *_spelled_out(node, [_numbered(size, x)], positions), axis=0, add=add)

    def for_rows(self, node: Node, x: Array, values: Array, *positions: Array) -> Array:
        """`x` after this update for each row in turn. Some position must vary by row."""
        values = lined_up(values, node.inputs[1], len(moving_shape(node.shape, node.params["index"])))
        return SCATTER(x, values, *_spelled_out(node, [], positions), axis=0, add=node.params["add"])


SLICE_AT = SliceAt("slice_at", linear=True)
PUT_AT = PutAt("put_at", linear=True)
