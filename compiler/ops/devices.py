"""Ops that only the PyTorch back end writes: rounding to a narrow type, and averaging over processes."""

from __future__ import annotations

from contextvars import ContextVar

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type
from gradfuse.compiler.ir.sizes import Dim

NARROWED = np.dtype(np.float16)  # NumPy has no bfloat16, so this stands for either

# Whether the gradients that the function being traced takes are averaged, as those of a whole training step are.
AVERAGING = ContextVar("gradfuse_averaging", default=False)


class Average(Op):
    """Marks a gradient as one to average. It is pinned, because a constant may differ from rank to rank."""

    def infer(self, x: Type) -> Type:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def pinned(self, node: Node) -> bool:
        return True

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*inputs)


NARROW = Op("narrow")
AVERAGE = Average("average")
START_AVERAGING = Op("start_averaging")
FINISH_AVERAGING = Op("finish_averaging")
