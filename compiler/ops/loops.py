"""Primitives that hold a sub-graph and run it repeatedly."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler import interpret
from gradfuse.compiler.ir import Graph, Op, Type


class Blocks(Op):
    """A fused region: `body` runs on blocks of `step` along an axis of length `size`, which stay in cache.

    `split` gives that axis for each input, or None for an input that is passed whole. `join` gives it for each
    result, or None for a result that is summed over the blocks. In `body`, the size `block` is a block's length.
    """

    def infer(self, *inputs: Type, body: Graph, size: Any, join: tuple[int | None, ...], **rest: Any) -> Type:
        return Type.several(
            Type(tuple(size if i == axis else n for i, n in enumerate(output.shape)), output.dtype)
            for output, axis in zip(body.outputs, join)
        )

    def evaluate(self, *inputs: Any, body: Graph, size: int, step: int, split: Any, join: Any, block: str) -> Any:
        pieces = []
        for start in range(0, max(size, 1), step):
            cut = slice(start, start + step)
            parts = [x if axis is None else x[(slice(None),) * axis + (cut,)] for x, axis in zip(inputs, split)]
            pieces.append(interpret.run(body, parts))
        return tuple(
            sum(parts) if axis is None else np.concatenate(parts, axis) for parts, axis in zip(zip(*pieces), join)
        )


BLOCKS = Blocks("blocks")
