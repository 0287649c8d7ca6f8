"""Inputs, constants, guards and the other primitives that compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.ir import UNTAGGED, Array, DType, Node, Op, Tag, Type, Writer
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.rows import repeated

_HASHED_BYTES = 4096


class Data:
    """A frozen array, equal to another of the same dtype, shape and bytes: 0.0, -0.0, 0 and False all differ."""

    __slots__ = ("_hash", "array", "key")

    def __init__(self, value: object) -> None:
        array: Array = value if isinstance(value, np.generic) else np.asarray(value)
        raw = array.tobytes()
        self.key: tuple[DType, tuple[int, ...], bytes] = array.dtype, array.shape, raw
        self.array: Array = np.frombuffer(raw, array.dtype).reshape(array.shape) if array.ndim else array[()]
        self._hash = hash(
            raw if len(raw) < _HASHED_BYTES else (array.shape, raw[:: 1 + 2 * (len(raw) // _HASHED_BYTES)])
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.key == other.key

    def __repr__(self) -> str:
        return str(self.array.tolist()) if self.array.size <= 6 else "..."


class Input(Op):
    def infer(self, *, type: Type) -> Type:
        return type

    def new(self, type: Type, name: str = "") -> Node:
        return Node(self, (), {}, type, UNTAGGED, name)

    def standing_for(self, node: Node, type: Type | None = None) -> Node:
        """An input that is called what a node is."""
        return Node(self, (), {}, type or node.type, Tag(about=node.about), node.name)

    def like(self, example: Node, name: str = "") -> Node:
        """An input whose example is this node's, which is computed only if a decision needs it."""
        return Node(self, (example,), {}, example.type, UNTAGGED, name)

    def evaluate(self, example: Any) -> Any:
        return example


class Constant(Op):
    def infer(self, *, data: Data) -> Type:
        return Type(data.array.shape, data.array.dtype)

    def evaluate(self, *, data: Data) -> Any:
        return data.array

    def may_overflow(self, node: Node) -> bool:
        return not node.ndim and node.type.inexact and bool(np.isinf(node.params["data"].array))

    def of(self, value: object, dtype: npt.DTypeLike | None = None, tag: Tag = UNTAGGED) -> Node:
        return self.node(tag=tag, data=Data(np.asarray(value, dtype)))


class SizeValue(Op):
    """A symbolic size as a number."""

    def infer(self, *, size: Any) -> Type:
        return Type((), np.dtype(np.int64))

    def evaluate(self, *, size: int) -> Any:
        return np.int64(size)

    def render(self, writer: Writer, node: Node) -> str:
        return syntax.call("np.int64", writer.literal(node.params["size"]))


class Part(Op):
    """One result of a node that has several."""

    view = True

    def infer(self, x: Type, *, index: int) -> Type:
        return x.parts[index]

    def evaluate(self, x: Any, *, index: int) -> Any:
        return x[index]


class Identity(Op):
    """A mark for the adjoint's benefit, which the passes then remove."""

    view = True

    def __init__(self, name: str, passes_gradient: bool) -> None:
        super().__init__(name, linear=passes_gradient)
        self.passes_gradient = passes_gradient

    def infer(self, x: Type) -> Type:
        return x

    def evaluate(self, x: Any) -> Any:
        return x

    def vjp(self, i: int, g: Array, out: Array, x: Array) -> Array:
        return g

    def differentiable(self, node: Node, i: int) -> bool:
        return self.passes_gradient

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs)


class DerivedAs(Identity):
    """The value of its first input, with the derivatives of its second."""

    def infer(self, x: Type, *other: Type) -> Type:
        return x

    def evaluate(self, x: Array, *other: Array) -> Array:
        return x

    def vjp(self, i: int, g: Array, *values: Array) -> Array:
        return g

    def differentiable(self, node: Node, i: int) -> bool:
        return i == 1

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*(repeated(x, one, size) for x, one in zip(inputs, node.inputs)))


class PathError(ValueError):
    """These arguments take the function down another path than the one that was compiled."""


class Guard(Op):
    """Stops a call unless a value is what it was when Python based a decision on it. `by` says whose Python."""

    def infer(self, x: Type, *, expected: Data, message: str, by: str = "") -> Type:
        return Type((), np.dtype(bool))

    def evaluate(self, x: Any, *, expected: Data, message: str, by: str = "") -> Any:
        if not np.array_equal(x, expected.array, equal_nan=True):
            raise PathError(message)
        return np.True_

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(np.all(inputs[0] == node.params["expected"].array), **node.params | {"expected": Data(True)})

    def pinned(self, node: Node) -> bool:
        return True


INPUT = Input("input")
CONSTANT = Constant("constant")
SIZE = SizeValue("size")
PART = Part("part")
IDENTITY = Identity("identity", passes_gradient=True)
STOP_GRADIENT = Identity("stop_gradient", passes_gradient=False)
DERIVED_AS = DerivedAs("derived_as", passes_gradient=False)
GUARD = Guard("guard")


def part(node: Node, index: int, name: str = "") -> Node:
    return Node(PART, (node,), {"index": index}, node.type.parts[index], node, name)


def value_of(node: Node) -> Any:
    """The value of a constant, else None."""
    return node.params["data"].array if node.op is CONSTANT else None


def fill_value(node: Node) -> Array:
    """The scalar that a constant, or a broadcast constant, holds everywhere; else None."""
    value = value_of(node.inputs[0] if node.op.fills else node)
    return value if value is None or not value.ndim else value.flat[0] if value.size == 1 else None
