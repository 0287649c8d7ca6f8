"""Whole numbers that are known only when a function runs: as sizes, and as the steps of a loop."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type, Writer
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax

INDEX = Type((), np.dtype(np.int64))


class Measure(Op):
    """Makes its input, which is not negative, the size called `name`."""

    def infer(self, x: Type, *, name: str) -> Type:
        return INDEX

    def evaluate(self, x: Array, *, name: str) -> Array:
        return x

    def pinned(self, node: Node) -> bool:
        return True

    def counted(self, node: Node) -> Collection[str]:
        return (node.params["name"],)

    def counts(self, node: Node, value: Array) -> Mapping[str, int]:
        return {node.params["name"]: int(value)}


class Range(Op):
    """`size` numbers from the input on, `step` apart. As a loop's sequence it is the index, and takes no memory."""

    def infer(self, start: Type, *, size: Dim, step: int) -> Type:
        return Type((size,), INDEX.dtype)

    def evaluate(self, start: Array, *, size: int, step: int) -> Array:
        return np.arange(start, start + size * step, step, dtype=np.int64)

    def render(self, writer: Writer, node: Node, start: str) -> str:
        steps = syntax.call("np.arange", writer.literal(node.params["size"]))
        steps = steps if node.params["step"] == 1 else syntax.binary(syntax.number(node.params["step"]), "*", steps)
        return steps if start == "0" else syntax.binary(start, "+", steps)


MEASURE = Measure("measure")
RANGE = Range("range")
