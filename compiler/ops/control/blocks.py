"""The op of a fused region on the NumPy back end."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, Op, Type, sizes
from gradfuse.compiler.ir.interpret import Runner
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ir.types import Labels


class Blocks(Op):
    """`body` runs on blocks of `step` along an axis of length `size`, which stay in cache.

    `split` gives that axis for each input, or None for an input that is passed whole. `join` gives it for each
    result, or None for a result that is summed over the blocks. In `body`, the size `block` is a block's length.
    """

    bodies = ("body",)
    structure = "fused"

    def infer(self, *inputs: Type, body: Graph, size: Dim, join: Labels, **rest: object) -> Type:
        return Type.several(
            Type(tuple(size if i == axis else n for i, n in enumerate(output.shape)), output.dtype)
            for output, axis in zip(body.outputs, join)
        )

    def evaluate(
        self, *inputs: Array, body: Runner, size: int, step: int, split: Labels, join: Labels, block: str
    ) -> tuple[Array, ...]:
        pieces = []
        for start in range(0, max(size, 1), step):
            cut = slice(start, start + step)
            pieces.append(body(*(x if at is None else x[(slice(None),) * at + (cut,)] for x, at in zip(inputs, split))))
        return tuple(
            sum(parts) if axis is None else np.concatenate(parts, axis) for parts, axis in zip(zip(*pieces), join)
        )

    def own_sizes(self, node: Node) -> Collection[str]:
        return (node.params["block"],)

    def repeats(self, node: Node) -> float:
        return sizes.typical(node.params["size"]) / int(node.params["step"])

    def title(self, node: Node) -> str:
        return f"fused: {node.params['step']} of {node.params['size']} at a time"


BLOCKS = Blocks("blocks")
