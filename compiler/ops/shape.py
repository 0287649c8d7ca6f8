"""Primitives that rearrange elements."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, Axes, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.elementwise import broadcast_labels
from gradfuse.compiler.ops.rows import lined_up, repeated


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def inverse(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of old axes and of new axes that hold the same elements. Axes of length 1 are in none."""
    sides = [[(axis, sizes.typical(size)) for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups: list[tuple[list[int], list[int]]] = []
    products = [1, 1]
    while sides[0] or sides[1]:
        if products[0] == products[1] and sides[0] and sides[1]:
            groups.append(([], []))
        elif not groups:
            return []
        side = 0 if sides[0] and (products[0] <= products[1] or not sides[1]) else 1
        axis, size = sides[side].pop(0)
        groups[-1][side].append(axis)
        products[side] *= size
    return groups


def render_reshape(writer: Writer, x: str, old: Shape, new: Shape) -> str:
    if old == new:
        return x
    if not old:
        return syntax.call("np.full", writer.literal(new), x)
    if without_ones(old) != without_ones(new):
        return syntax.method(x, "reshape", *map(writer.literal, new)) if new else syntax.method(x, "ravel") + "[0]"
    items, rest = [], list(old)
    for size in new:
        while size != 1 and rest[0] == 1:
            items.append("0")
            rest.pop(0)
        kept = bool(rest) and rest[0] == size
        items.append(":" if kept else "None")
        rest = rest[kept:]
    items += ["0"] * len(rest)
    if items[:2] == [":", ":"] and items[-1] != ":":
        items = ["...", *itertools.dropwhile(":".__eq__, items)]
    return syntax.subscript(x, *items)


def render_transpose(x: str, axes: tuple[int, ...], method: str = "transpose") -> str:
    moved = [axis for i, axis in enumerate(axes) if axis != i]
    if not moved:
        return x
    if len(axes) == 2:
        return f"{syntax.operand(x)}.T"
    if moved == [len(axes) - 1, len(axes) - 2]:
        return f"{syntax.operand(x)}.mT"
    return syntax.method(x, method, *map(str, axes))


class Reshape(Op):
    view = True

    def infer(self, x: Type, *, shape: Shape) -> Type:
        if without_ones(x.shape) != without_ones(shape) and not sizes.agree(sizes.count(x.shape), sizes.count(shape)):
            raise ShapeError(f"an array of shape {x.shape} cannot be reshaped to {shape}")
        return Type(shape, x.dtype)

    def evaluate(self, x: Any, *, shape: Shape) -> Any:
        return np.reshape(x, shape)[()]

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, shape: Shape) -> Array:
        return RESHAPE(g, shape=x.shape)

    def render(self, writer: Writer, node: Node, x: str) -> str:
        return render_reshape(writer, x, node.inputs[0].shape, node.shape)

    def axes(self, node: Node) -> Axes:
        old = node.inputs[0].shape
        groups = reshape_groups(old, node.shape)
        kept = {a[0]: b[0] for a, b in groups if len(a) == len(b) == 1 and old[a[0]] == node.shape[b[0]]}
        result = tuple(axis if axis in kept.values() else None for axis in range(node.ndim))
        return Axes((tuple(map(kept.get, range(len(old)))),), result)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs, shape=(size, *node.shape))


class Transpose(Op):
    view = True

    def infer(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        return Type(tuple(x.shape[axis] for axis in axes), x.dtype)

    def evaluate(self, x: Any, *, axes: tuple[int, ...]) -> Any:
        return np.transpose(x, axes)

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, axes: tuple[int, ...]) -> Array:
        return TRANSPOSE(g, axes=inverse(axes))

    def render(self, writer: Writer, node: Node, x: str) -> str:
        return render_transpose(x, node.params["axes"])

    def axes(self, node: Node) -> Axes:
        return Axes((tuple(range(node.ndim)),), node.params["axes"])

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs, axes=(0, *(axis + 1 for axis in node.params["axes"])))


class Broadcast(Op):
    """Also how a filled array is written: as the broadcast of a scalar."""

    view = fills = True

    def infer(self, x: Type, *, shape: Shape) -> Type:
        if x.ndim > len(shape) or not all(a == 1 or sizes.agree(a, b) for a, b in zip(x.shape[::-1], shape[::-1])):
            raise ShapeError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
        return Type(shape, x.dtype)

    def evaluate(self, x: Any, *, shape: Shape) -> Any:
        return np.broadcast_to(x, shape)[()]  # type: ignore[arg-type]

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, shape: Shape) -> Array:
        return g

    def render(self, writer: Writer, node: Node, x: str) -> str:
        return syntax.call("np.broadcast_to", x, writer.literal(node.shape)) if node.ndim else x

    def render_owned(self, writer: Writer, node: Node, x: str) -> str:
        """The result as a new array, where one is needed anyway."""
        shape = writer.literal(node.shape[0] if node.ndim == 1 else node.shape)
        dtype = [] if node.dtype == np.float64 else [syntax.dtype_name(node.dtype)]
        value = value_of(node.inputs[0])
        if value is not None and not any(value.tobytes()):
            return syntax.call("np.zeros", shape, *dtype)
        return syntax.call("np.full", shape, x, *dtype)

    def axes(self, node: Node) -> Axes:
        return Axes((broadcast_labels(node.inputs[0].shape, node.shape),), tuple(range(node.ndim)))

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(lined_up(inputs[0], node.inputs[0], node.ndim), shape=(size, *node.shape))


class Contiguous(Op):
    """A copy in C order, which the passes ask for where strides would slow the ops that follow."""

    def infer(self, x: Type) -> Type:
        return x

    def evaluate(self, x: Any) -> Any:
        return np.array(x, order="C")

    def render(self, writer: Writer, node: Node, x: str) -> str:
        return syntax.method(x, "copy")

    def axes(self, node: Node) -> Axes:
        return Axes((tuple(range(node.ndim)),), tuple(range(node.ndim)))


def all_but(axis: int, node: Node) -> Axes:
    """The axes of an op that works along one axis of its inputs, and maps over the others."""
    labels = tuple(None if i == axis else i for i in range(node.ndim))
    return Axes((labels,) * len(node.inputs), labels)


class Concatenate(Op):
    def infer(self, *inputs: Type, axis: int) -> Type:
        first = inputs[0]
        for x in inputs[1:]:
            others = (pair for i, pair in enumerate(zip(first.shape, x.shape)) if i != axis)
            if x.ndim != first.ndim or not all(sizes.agree(a, b) for a, b in others):
                raise ShapeError(f"shapes {first.shape} and {x.shape} cannot be joined along axis {axis}")
        total = sum(x.shape[axis] for x in inputs)
        return Type((*first.shape[:axis], total, *first.shape[axis + 1 :]), first.dtype)

    def evaluate(self, *inputs: Any, axis: int) -> Any:
        return np.concatenate(inputs, axis)

    def vjps(self, g: Array, out: Array, *inputs: Array, axis: int) -> list[Array]:
        ends = list(itertools.accumulate((x.shape[axis] for x in inputs), initial=0))
        return [g[(slice(None),) * axis + (slice(start, stop),)] for start, stop in itertools.pairwise(ends)]

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        axis = node.params["axis"]
        return syntax.call("np.concatenate", syntax.tuple_of(list(inputs)), **({"axis": str(axis)} if axis else {}))

    def axes(self, node: Node) -> Axes:
        return all_but(node.params["axis"], node)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*(repeated(x, one, size) for x, one in zip(inputs, node.inputs)), axis=node.params["axis"] + 1)


class Stack(Op):
    """Equal shapes joined along a new first axis: `np.array([a, b])`."""

    def infer(self, *inputs: Type) -> Type:
        first = inputs[0]
        for x in inputs[1:]:
            if x.ndim != first.ndim or not all(map(sizes.agree, first.shape, x.shape)):
                raise ShapeError(f"shapes {first.shape} and {x.shape} cannot be stacked")
        return Type((len(inputs), *first.shape), first.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.array(inputs)

    def vjps(self, g: Array, out: Array, *inputs: Array) -> list[Array]:
        return list(g)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        return f"np.array([{', '.join(inputs)}])"

    def axes(self, node: Node) -> Axes:
        labels = tuple(range(1, node.ndim))
        return Axes((labels,) * len(node.inputs), (None, *labels))

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*(repeated(x, one, size) for x, one in zip(inputs, node.inputs))).swapaxes(0, 1)


class Roll(Op):
    def infer(self, x: Type, *, shift: Any, axis: int) -> Type:
        return x

    def evaluate(self, x: Any, *, shift: int, axis: int) -> Any:
        return np.roll(x, shift, axis)

    def vjp(self, i: int, g: Array, out: Array, x: Array, *, shift: Any, axis: int) -> Array:
        return ROLL(g, shift=-shift, axis=axis)

    def render(self, writer: Writer, node: Node, x: str) -> str:
        shift, axis = node.params["shift"], node.params["axis"]
        size = node.shape[axis]
        if not (x.isidentifier() and sizes.is_static((shift, size)) and 0 < abs(shift) < size):
            return syntax.call("np.roll", x, writer.literal(shift), str(axis))
        # np.roll spends several microseconds in Python before it copies anything.
        halves = [syntax.subscript(x, *[":"] * axis, cut) for cut in (f"{-shift}:", f":{-shift}")]
        return CONCATENATE.render(writer, node, *halves)

    def axes(self, node: Node) -> Axes:
        return all_but(node.params["axis"], node)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs, shift=node.params["shift"], axis=node.params["axis"] + 1)


RESHAPE = Reshape("reshape", linear=True)
TRANSPOSE = Transpose("transpose", linear=True)
BROADCAST = Broadcast("broadcast", linear=True)
CONTIGUOUS = Contiguous("contiguous", linear=True)
CONCATENATE = Concatenate("concatenate", linear=True)
STACK = Stack("stack", linear=True)
ROLL = Roll("roll", linear=True)


def zeros_like(x: Array) -> Array:
    """Traced zeros of a traced array's type."""
    return x._trace().apply(BROADCAST, (np.zeros((), x.dtype),), {"shape": x.shape})
