"""Correlation with a boundary, which `signal` and `ndimage` share."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.filters import correlation
from gradfuse.compiler.tracing.define import asarray, cast


def slide(x: Array, w: Array, before: Any, after: Any, mode: Any, fill: Any = 0, sparse: bool = False) -> Array:
    """Correlate `x`, extended as by np.pad, with `w` of the same dtype. With `sparse`, zero weights read nothing."""
    options: Any = {"constant_values": asarray(fill, x.dtype)} if mode == "constant" else {}
    widths = list(zip(before, after))
    padded = x if all(pair == (0, 0) for pair in widths) else np.pad(x, widths, mode, **options)
    flags = {"absorbing": (False, True)} if sparse else {}
    dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(np.int64)
    return cast(correlation(x.ndim)(cast(padded, dtype), cast(w, dtype), rank=x.ndim, **flags), x.dtype)
