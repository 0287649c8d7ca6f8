"""Relative errors, and a gradient held against central differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array

_EVERY_ELEMENT = 16  # a larger parameter is probed along random directions instead
_DIRECTIONS = 3
_STEPS = 1e-6, 1e-8, 1e-4, 1e-10, 1e-2  # the later ones only where a kink or rounding spoils the first
_SINGLE_STEPS = 4e-3, 1e-3, 2e-2, 2e-4  # for a function that can only be run in single precision
_LONG_STEPS = 1e-2, 4e-3, 1e-3  # for a slope that is lost in the rounding of the value at short ones
_BLUR = 0.01  # differences tell nothing if they are less certain than this share of the gradient


class Comparison(NamedTuple):
    error: float
    sharp: bool  # whether a wrong gradient would have shown


def double(x: object) -> Array:
    array = np.asarray(x)
    return array.astype(np.result_type(array, np.float64)) if array.dtype.kind in "fc" else array.copy()


def norm(x: object) -> float:
    """The 2-norm, scaled so that the squares neither overflow nor underflow."""
    magnitudes = np.abs(double(x) + 0.0)
    top = float(magnitudes.max(initial=0))
    return top * float(np.linalg.norm(magnitudes / top)) if 0 < top < math.inf else top


def relative_error(found: object, expected: object, floor: float) -> float:
    ours, theirs = double(found) + 0.0, double(expected) + 0.0
    if ours.shape != theirs.shape:
        return math.inf
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    gap = norm(np.where(same, 0, ours - theirs))
    error = gap and gap / max(norm(np.where(np.isfinite(theirs), theirs, 0)), floor, 1e-300)
    return math.inf if math.isnan(error) else error


def _directions(x: Array, rng: np.random.Generator) -> Iterator[Array]:
    units = (1, 1j) if x.dtype.kind == "c" else (1,)
    sizes = np.where(np.isfinite(x), np.abs(x), 0)
    scale = norm(sizes) / math.sqrt(max(x.size, 1)) or 1.0
    if x.size <= _EVERY_ELEMENT:
        return (scale * unit * row.reshape(x.shape) for row in np.eye(x.size) for unit in units)
    return (scale * unit * rng.standard_normal(x.shape) for _ in range(_DIRECTIONS) for unit in units)


def _along(at: Callable[[float], float], slope: float, scale: float, bound: float, single: bool) -> Comparison:
    """The error of one slope relative to `scale`, at the step that suits it best."""
    steps, eps = (
        (_SINGLE_STEPS, float(np.finfo(np.float32).eps) / 4) if single else (_STEPS, float(np.finfo(float).eps))
    )

    def difference(step: float) -> tuple[float, float]:
        high, low = at(step), at(-step)
        rounding = 4 * eps * (abs(high) + abs(low)) / max(step, steps[0])
        return (high - low) / (2 * step), rounding

    best = math.inf
    for step in steps:
        found, rounding = difference(step)
        best = min(best, abs(found - slope) / (scale + rounding / bound + 1e-300))  # a NaN is never smaller
        if best <= bound:
            break
    if best > bound or rounding < _BLUR * scale:
        return Comparison(best, True)
    slopes, roundings = zip(*map(difference, _LONG_STEPS))
    doubt, gap = 10 * float(np.ptp(slopes)) + roundings[0], abs(slopes[0] - slope)
    if gap > max(doubt, _BLUR * scale):
        return Comparison(gap / max(scale, abs(slopes[0])), True)
    return Comparison(best, doubt < _BLUR * scale)


def compare(at: Callable[[Array], float], x: Array, g: Array, floor: float, bound: float, single: bool) -> Comparison:
    """The largest error, along any direction, of `g` as the gradient of `at` at `x`."""
    found, size = [], max(norm(g), floor)
    for direction in _directions(x, np.random.default_rng(0)):
        slope, length = float(np.sum(g * direction).real), norm(direction) / math.sqrt(np.count_nonzero(direction))
        found.append(_along(lambda step: at(x + step * direction), slope, size * length, bound, single))  # noqa: B023
    sharp = any(one.sharp for one in found) and bound * floor < _BLUR * norm(g)
    return Comparison(max((one.error for one in found), default=0.0), sharp)
