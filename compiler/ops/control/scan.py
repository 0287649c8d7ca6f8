"""Primitives that hold a sub-graph and run it repeatedly."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Graph, Node, Op, Type, interpret, sizes

STEPS = sizes.Size(f"{sizes.COMPUTED}steps", typical=1)  # the length of a segment of a loop, which is never 0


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

    def cost(self, node: Node) -> float:
        body: Graph = node.params["body"]
        return sizes.typical(node.params["size"]) / int(node.params["step"]) * body.seconds()


class Scan(Op):
    """A loop. Its inputs are the first `carries` values, then `sequences` arrays that give a row to each step, then
    values that every step reads. `body` takes the same, and gives the next carries and a row of each further result.

    `named` holds the named sizes that the body mentions.
    """

    def infer(self, *inputs: Type, body: Graph, carries: int, length: Any, **rest: Any) -> Type:
        stacked = (Type((length, *row.shape), row.dtype) for row in body.outputs[carries:])
        return Type.several([*(carry.type for carry in body.inputs[:carries]), *stacked])

    def evaluate(
        self,
        *inputs: Any,
        body: Graph,
        carries: int,
        sequences: int,
        length: int,
        reverse: bool,
        named: Any,
        **rest: Any,
    ) -> Any:
        state, known = list(inputs[:carries]), dict(named)
        stacked = [np.empty((length, *sizes.substitute(row.shape, known)), row.dtype) for row in body.outputs[carries:]]
        for i in reversed(range(length)) if reverse else range(length):
            rows = [sequence[i] for sequence in inputs[carries : carries + sequences]]
            results = interpret.run(body, [*state, *rows, *inputs[carries + sequences :]], known)
            state = results[:carries]
            for array, row in zip(stacked, results[carries:]):
                array[i] = row
        return (*state, *stacked)

    def pinned(self, node: Node) -> bool:
        return bool(node.params["guarded"])

    def cost(self, node: Node) -> float:
        body: Graph = node.params["body"]
        return sizes.typical(node.params["length"]) * body.seconds()


class Segments(Op):
    """A loop under a memory budget, run a segment of steps at a time: `body` is the loop over the size `steps`.

    Forward, the last result is the checkpoints: the carries at the start of each segment. In reverse they are the
    first input, `advance` moves one of them on, and `body` takes one, redoes its segment and differentiates it.
    There is room for `slots` checkpoints, and for what the backward pass needs of `ratio` steps in the place of each.
    """

    def infer(self, *inputs: Type, results: Type, **rest: Any) -> Type:
        return results

    def pinned(self, node: Node) -> bool:
        return any(step.op.pinned(step) for step in node.params["body"].nodes)

    def cost(self, node: Node) -> float:
        return float(node.params["seconds"])


BLOCKS = Blocks("blocks")
SCAN = Scan("scan")
SEGMENTS = Segments("segments")
REVOLVE = Segments("revolve")
