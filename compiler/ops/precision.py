"""Long sums in single precision, which lose digits unless they are added pairwise or in double precision."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, DType, sizes


def drifts(dtype: DType, lengths: Sequence[sizes.Dim], most: int = tuning.LONG_SUM) -> bool:
    """Whether a running total over axes of these lengths may lose too much."""
    unbounded = (isinstance(size, sizes.Size) and not size.bounded for size in lengths)
    return dtype.char in "fF" and (any(unbounded) or math.prod(map(sizes.typical, lengths)) > most)


def doubled(dtype: DType) -> DType:
    return np.result_type(dtype, np.float64)


def in_double(x: Array) -> Array:
    return x.astype(doubled(x.dtype))
