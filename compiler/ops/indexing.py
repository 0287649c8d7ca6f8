"""Primitives that read or write part of an array: by slices, or by integer arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, Axes, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape, Size
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.elementwise import absorb, broadcast_labels
from gradfuse.compiler.ops.precision import drifts, in_double
from gradfuse.compiler.ops.rows import lined_up, repeated, varies
from gradfuse.compiler.ops.shape import BROADCAST, zeros_like


class Span(NamedTuple):
    """A hashable slice. A symbolic bound counts from the start."""

    start: Any = None
    stop: Any = None
    step: int = 1

    @staticmethod
    def of(picked: range, size: Dim) -> Span:
        """The one way to write these positions of an axis, so that equal slices compare equal."""
        if not picked:
            return Span(0, 0)
        step = picked.step if len(picked) > 1 else 1
        start = None if picked[0] == (0 if step > 0 else size - 1) else picked[0]
        return Span(start, picked[-1] + (1 if step > 0 else -1) if 0 <= picked[-1] + step < size else None, step)

    def length(self, size: Dim) -> Dim:
        if self == WHOLE:
            return size
        if sizes.is_static((size, self.start, self.stop)):
            return len(range(size)[slice(*self)])
        low, high = (0, size) if self.step > 0 else (-1, size - 1)

        def clamp(bound: Dim | None, default: Dim) -> Dim:
            if bound is None:
                return default
            if not isinstance(bound, Size) and bound < 0:
                return sizes.larger(size + bound, low)
            return sizes.smaller(bound, high)

        if self.step > 0:
            # A start past the end, or a stop before the start, needs no clamp. So `v[1:]` is as long as `v[:-1]`.
            first = self.start if type(self.start) is int and self.start > 0 else clamp(self.start, low)
            reach = (size + self.stop if type(self.stop) is int and self.stop < 0 else clamp(self.stop, high)) - first
        else:
            reach = clamp(self.start, high) - clamp(self.stop, low)
        return sizes.larger((reach + abs(self.step) - 1) // abs(self.step), 0)

    def source(self, writer: Writer) -> str:
        start, stop = ("" if bound is None else writer.literal(bound) for bound in (self.start, self.stop))
        return f"{start}:{stop}" if self.step == 1 else f"{start}:{stop}:{self.step}"

    def __repr__(self) -> str:
        return ":".join("" if part is None else str(part) for part in self[: 2 if self.step == 1 else 3])


WHOLE = Span()
Index: TypeAlias = "tuple[Any, ...]"  # for each axis, a Span or an integer


def sliced_shape(shape: Shape, index: Index) -> Shape:
    return tuple(item.length(size) for item, size in zip(index, shape) if isinstance(item, Span))


def as_key(index: Index) -> tuple[Any, ...]:
    return tuple(slice(*item) if isinstance(item, Span) else item for item in index)


def render_slice(writer: Writer, x: str, index: Index) -> str:
    items = [item.source(writer) if isinstance(item, Span) else writer.literal(item) for item in index]
    if len(items) > 2 and set(items[:-1]) == {":"} and items[-1] != ":":
        items = ["...", items[-1]]
    return syntax.subscript(x, *items)


def _slice_labels(index: Index) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
    whole = tuple(axis if isinstance(item, Span) and item == WHOLE else None for axis, item in enumerate(index))
    return whole, tuple(label for label, item in zip(whole, index) if isinstance(item, Span))


def _check_fits(value: Type, shape: Shape) -> None:
    try:
        BROADCAST.infer(value, shape=shape)
    except ShapeError:
        raise ShapeError(f"a value of shape {value.shape} cannot be assigned to a part of shape {shape}") from None


class Slice(Op):
    view = True
    discards = True

    def infer(self, x: Type, *, index: Index) -> Type:
        return Type(sliced_shape(x.shape, index), x.dtype)

    def evaluate(self, x: Any, *, index: Index) -> Any:
        return x[as_key(index)]

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, index: Index) -> Array:
        return PUT_SLICE(zeros_like(x), g, index=index, add=True)

    def render(self, writer: Writer, node: Node, x: str) -> str:
        return render_slice(writer, x, node.params["index"])

    def axes(self, node: Node) -> Axes:
        whole, result = _slice_labels(node.params["index"])
        return Axes((whole,), result)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs, index=(WHOLE, *node.params["index"]))


def composed(shape: Shape, outer: Index, index: Index) -> Index | None:
    """The one index that does `x[outer][index]`; None if a size is symbolic."""
    if sizes.names_in((shape, outer, index)):
        return None
    rest, items = iter(as_key(index)), []
    for item, size in zip(outer, shape):
        picked = range(size)[slice(*item)][next(rest)] if isinstance(item, Span) else item
        items.append(Span.of(picked, size) if isinstance(picked, range) else picked)
    return tuple(items)


class PutSlice(Op):
    """`x` with `x[index] = value`, or with `x[index] += value`."""

    updates = True
    discards = True

    def infer(self, x: Type, value: Type, *, index: Index, add: bool) -> Type:
        _check_fits(value, sliced_shape(x.shape, index))
        return x

    def evaluate(self, x: Any, value: object, *, index: Index, add: bool) -> Any:
        result, key = np.array(x), as_key(index)
        result[key] = result[key] + value if add else value
        return result

    def vjp(self, i: int, g: Array, out: Array, x: Array, value: Array, *, index: Index, add: bool) -> Array:
        if i == 1:
            return SLICE(g, index=index)
        return g if add else PUT_SLICE(g, np.zeros((), g.dtype), index=index, add=False)

    def render_update(self, writer: Writer, node: Node, target: str, *inputs: str) -> list[str]:
        part = render_slice(writer, target, node.params["index"])
        return [f"{part} {'+=' if node.params['add'] else '='} {inputs[0]}"]

    def axes(self, node: Node) -> Axes:
        whole, part = _slice_labels(node.params["index"])
        shape = sliced_shape(node.shape, node.params["index"])
        value = tuple(None if axis is None else part[axis] for axis in broadcast_labels(node.inputs[1].shape, shape))
        return Axes((whole, value), whole)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        index = node.params["index"]
        value = lined_up(inputs[1], node.inputs[1], len(sliced_shape(node.shape, index)))
        return self(repeated(inputs[0], node.inputs[0], size), value, index=(WHOLE, *index), add=node.params["add"])


def _gathered_shape(x: Type, indices: tuple[Type, ...], axis: int) -> Shape:
    return (*x.shape[:axis], *sizes.broadcast(*[i.shape for i in indices]), *x.shape[axis + len(indices) :])


def _by_row(indices: Sequence[Array], ones: Sequence[Node], size: Any) -> list[Array]:
    """Indices that differ from row to row, lined up, and before them one that picks the row."""
    ndim = max(one.ndim for one in ones)
    rows = np.arange(size, like=indices[0]).reshape((size, *[1] * ndim))
    return [rows, *(lined_up(index, one, ndim) for index, one in zip(indices, ones))]


class Gather(Op):
    """`x[:, i, j]`: integer arrays on adjacent axes, from `axis` on."""

    discards = True

    def infer(self, x: Type, *indices: Type, axis: int) -> Type:
        return Type(_gathered_shape(x, indices, axis), x.dtype)

    def evaluate(self, x: Any, *indices: object, axis: int) -> Any:
        return x[(slice(None),) * axis + indices]

    def vjp(self, i: int, g: Array, out: Array, x: Array, *indices: Array, axis: int) -> Array:
        picks = sizes.broadcast(*[index.shape for index in indices])
        if drifts(g.dtype, picks) and x.node.type.elements <= max(g.node.type.elements, tuning.LONG_SUM):
            x, g = in_double(x), in_double(g)
        return SCATTER(zeros_like(x), g, *indices, axis=axis, add=True)

    def render(self, writer: Writer, node: Node, x: str, *indices: str) -> str:
        axis = node.params["axis"]
        text = syntax.subscript(x, *[":"] * axis, *indices)
        is_view = node.ndim and not any(index.ndim for index in node.inputs[1:])
        return text + ".copy()" if is_view else text

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        (x, *indices), axis = inputs, node.params["axis"]
        if not any(map(varies, indices, node.inputs[1:])):
            return self(x, *indices, axis=axis + 1)
        rows, *indices = _by_row(indices, node.inputs[1:], size)
        if varies(x, node.inputs[0]):
            x, indices = np.moveaxis(x, 0, axis), [rows, *indices]
        return np.moveaxis(self(x, *indices, axis=axis), axis, 0)


def add_rows(target: Array, index: Array, rows: Array) -> None:
    """np.add.at(target, index, rows), through the one-dimensional form, which is many times faster."""
    if target.flags.c_contiguous and target.size:
        width = target.size // len(target)
        flat = index.astype(np.intp)[..., None] * width + np.arange(width)
        np.add.at(target.reshape(-1), flat.ravel(), np.broadcast_to(rows, index.shape + target.shape[1:]).ravel())
    else:
        np.add.at(target, index, rows)


class Scatter(Op):
    """`x` with `x[:, i, j] = value`, where the last write wins, or with `np.add.at`."""

    updates = True
    discards = True

    def infer(self, x: Type, value: Type, *indices: Type, axis: int, add: bool) -> Type:
        _check_fits(value, _gathered_shape(x, indices, axis))
        return x

    def evaluate(self, x: Any, value: Any, *indices: Any, axis: int, add: bool) -> Any:
        result, key = np.array(x), (slice(None),) * axis + indices
        if add:
            np.add.at(result, key, value)
        else:
            result[key] = value
        return result

    def vjp(self, i: int, g: Array, out: Array, x: Array, value: Array, *indices: Array, axis: int, add: bool) -> Array:
        if i == 0:
            return g if add else SCATTER(g, np.zeros((), g.dtype), *indices, axis=axis, add=False)
        picked = GATHER(g, *indices, axis=axis)
        shape = sizes.broadcast(*[index.shape for index in indices])
        if add or not shape:
            return picked
        # Write each position's number the same way: those that read back their own number won.
        numbers = np.arange(sizes.count(shape), like=g).reshape(shape)  # type: ignore[arg-type]
        slots = np.zeros_like(g, np.int64, shape=x.shape[axis : axis + len(indices)])
        won = GATHER(SCATTER(slots, numbers, *indices, axis=0, add=False), *indices, axis=0) == numbers
        return absorb(won.reshape(shape + (1,) * (x.ndim - axis - len(indices))), picked)

    def scratch(self, node: Node) -> int:
        picked = Type(
            _gathered_shape(node.type, tuple(x.type for x in node.inputs[2:]), node.params["axis"]), node.dtype
        )
        return (8 * picked.elements + picked.nbytes) * bool(node.params["add"])  # `add_rows` spells out every position

    def render_update(self, writer: Writer, node: Node, target: str, *inputs: str) -> list[str]:
        value, *indices = inputs
        axis, index = node.params["axis"], node.inputs[2]
        if not node.params["add"] or not any(i.ndim for i in node.inputs[2:]):
            return [
                f"{syntax.subscript(target, *[':'] * axis, *indices)} {'+=' if node.params['add'] else '='} {value}"
            ]
        if axis == 0 and len(indices) == 1 and (node.ndim > 1 or index.ndim > 1):
            return [syntax.call(writer.function(add_rows), target, indices[0], value)]
        key = syntax.tuple_of(["slice(None)"] * axis + indices) if axis or len(indices) > 1 else indices[0]
        return [syntax.call("np.add.at", target, key, value)]

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        (x, value, *indices), axis, add = inputs, node.params["axis"], node.params["add"]
        ndim = len(_gathered_shape(node.type, tuple(index.type for index in node.inputs[2:]), axis))
        x, value = repeated(x, node.inputs[0], size), lined_up(value, node.inputs[1], ndim)
        if not any(map(varies, indices, node.inputs[2:])):
            return self(x, value, *indices, axis=axis + 1, add=add)
        # The rows' axis joins the indexed ones, which must be adjacent.
        value = np.moveaxis(value[(None,) * (ndim + 1 - value.ndim)], 0, axis)
        result = self(np.moveaxis(x, 0, axis), value, *_by_row(indices, node.inputs[2:], size), axis=axis, add=add)
        return np.moveaxis(result, axis, 0)


SLICE = Slice("slice", linear=True)
PUT_SLICE = PutSlice("put_slice", linear=True)
GATHER = Gather("gather", linear=True)
SCATTER = Scatter("scatter", linear=True)
