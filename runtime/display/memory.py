"""The chart of live memory over the schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradfuse.runtime.display.boxes import Box, leaves
from gradfuse.runtime.display.sources import Sources
from gradfuse.runtime.display.text import size

_MOST_BARS = 500


class Bar(NamedTuple):
    held: int
    height: float  # in hundredths of the chart
    role: str
    keys: str
    hint: str


class Chart(NamedTuple):
    bars: list[Bar]
    steps: int
    peak: int
    results: int
    top: int
    limit: float | None  # the height of the budget, with the results on top of it


def chart(boxes: Sequence[Box], sources: Sources, results: int, budget: int | None) -> Chart:
    """In a long schedule a bar stands for several steps, and is as high as the highest."""
    steps = [box for box in boxes if box.held is not None]
    peak = max((box.held or 0 for box in steps), default=0)
    limit = None if budget is None or budget > 3 * peak else budget + results  # far above, it would flatten the bars
    top, stride, bars = max(peak, limit or 0, 1), math.ceil(len(steps) / _MOST_BARS) or 1, []
    for start in range(0, len(steps), stride):
        run = steps[start : start + stride]
        highest = max(run, key=lambda box: box.held or 0)
        held, roles = highest.held or 0, {box.role for box in leaves([highest])}
        role = "both" if {"forward", "backward"} <= roles else min(roles)  # a reverse loop that recomputes is backward
        keys = sources.keys(origin for box in (highest, *leaves(run)) for origin in box.origins)
        bars.append(Bar(held, round(100 * held / top, 2), role, keys, f"{size(held)}: {highest.hint}"))
    return Chart(bars, len(steps), peak, results, top, None if limit is None else round(100 * limit / top, 2))
