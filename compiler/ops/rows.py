"""What batching rules are written with. `x` stands for the node `one`, and has a new first axis if it varies by row."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Node


def varies(x: Array, one: Node) -> bool:
    return bool(x.ndim > one.ndim)


def lined_up(x: Array, one: Node, ndim: int) -> Array:
    """`x` in a shape that broadcasts against rows of `ndim` axes."""
    if not varies(x, one) or one.ndim == ndim:
        return x
    return x[(slice(None), *[None] * (ndim - one.ndim))]


def repeated(x: Array, one: Node, size: Any) -> Array:
    """`x` with a row for each of `size`, even if they are all the same."""
    return x if varies(x, one) else np.broadcast_to(x, (size, *x.shape))
