"""The picture of a sparse result's pattern."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.tracing.patterns import Pattern

_MOST_CELLS = 240  # each way


class Picture(NamedTuple):
    name: str
    title: str
    width: int
    height: int
    path: str


def picture(name: str, pattern: Pattern) -> Picture:
    """In a large matrix a cell stands for a block, and is filled if that has any entry."""
    down, across = (math.ceil(size / _MOST_CELLS) or 1 for size in pattern.shape)
    height, width = math.ceil(pattern.shape[0] / down), math.ceil(pattern.shape[1] / across)
    rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.starts.array))
    filled = np.zeros((height, width + 2), np.int8)
    filled[rows // down, pattern.indices.array // across + 1] = 1
    runs = np.argwhere(np.diff(filled)).reshape(-1, 4)
    path = "".join(f"M{start} {row}H{stop}v1H{start}z" for row, start, _, stop in runs)
    cell = f"; a cell is {down} by {across} of those places" if down * across > 1 else ""
    return Picture(name, f"{pattern}{cell}", width, height, path)
