"""Slices whose position is a run-time value, as in a loop's body: `x[i, j : j + 3]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type, Writer
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.indexing import PUT_SLICE, SLICE, WHOLE, Index, Span
from gradfuse.compiler.ops.rows import lined_up, repeated, varies
from gradfuse.compiler.ops.shape import zeros_like


class At(NamedTuple):
    """An item of an index that takes the next position from the inputs: one element, or `length` from there on."""

    length: int | None = None
    step: int = 1


def placed(index: Index, positions: Sequence[Any]) -> Index:
    """An index with numbers for its positions. An item whose position is None stays as it is."""
    rest = iter(positions)

    def item(at: object) -> Any:
        if not isinstance(at, At) or (start := next(rest)) is None:
            return at
        return (
            int(start) if at.length is None else Span(int(start), int(start) + (at.length - 1) * at.step + 1, at.step)
        )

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
            stop = syntax.binary(start, "+", str((item.length - 1) * item.step + 1))
            items.append(f"{start} : {stop}" + f" : {item.step}" * (item.step != 1))
    return syntax.subscript(x, *items)


class SliceAt(Op):
    view = True
    discards = True

    def infer(self, x: Type, *positions: Type, index: Index) -> Type:
        return SLICE.infer(x, index=placed(index, [0] * len(positions)))

    def evaluate(self, x: Any, *positions: object, index: Index) -> Any:
        return SLICE.evaluate(x, index=placed(index, positions))

    def vjp(self, i: int, g: Array, out: Array, x: Array, *positions: Array, index: Index) -> Array:
        return PUT_AT(zeros_like(x), g, *positions, index=index, add=True)

    def render(self, writer: Writer, node: Node, x: str, *positions: str) -> str:
        return _render(writer, x, node.params["index"], positions)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        if any(map(varies, inputs[1:], node.inputs[1:])):
            return None
        return self(*inputs, index=(WHOLE, *node.params["index"]))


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
        if any(map(varies, positions, node.inputs[2:])):
            return None
        value = lined_up(value, node.inputs[1], SLICE_AT.infer(node.type, *positions, index=index).ndim)
        x = repeated(x, node.inputs[0], size)
        return self(x, value, *positions, index=(WHOLE, *index), add=node.params["add"])


SLICE_AT = SliceAt("slice_at", linear=True)
PUT_AT = PutAt("put_at", linear=True)
