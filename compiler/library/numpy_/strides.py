"""Stride tricks, and questions about memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler import sizes
from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.numpy_.shapes import view
from gradfuse.compiler.ops.windows import WINDOWS
from gradfuse.compiler.tracing.define import as_axis, as_shape, implements


@implements(np.lib.stride_tricks.sliding_window_view, view=True)
def sliding_window_view(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    if writeable:
        raise unhandled("sliding_window_view", "writeable=True")
    widths = as_shape(window_shape)
    axes = [as_axis(a, x.ndim) for a in (range(x.ndim) if axis is None else as_shape(axis))]
    if len(axes) != len(widths):
        raise ShapeError(f"a window of shape {widths} does not match {len(axes)} axes", "Give a width for each axis.")
    left = list(x.shape)
    for along, width in zip(axes, widths):
        if sizes.is_static((width, left[along])) and not 0 <= width <= left[along]:
            raise ShapeError(f"a window of shape {widths} does not fit in an array of shape {x.shape}")
        left[along] -= width - 1
    return view(x, WINDOWS, writable=False, window_shape=widths, axis=tuple(along - x.ndim for along in axes))
