"""BFGS, with the line search of Moré and Thuente (1994)."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import EPSILON, NO, YES, length, staged

Objective = Callable[[Array], tuple[Array, Array]]  # a value and a gradient

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's conditions
_MOST_TRIALS = 20
_ROUNDING = 64 * EPSILON  # a part of the value within which only the slope shows progress


class _Point(NamedTuple):
    step: Array
    value: Array
    slope: Array

    def tilted(self, slope: Array) -> _Point:
        return _Point(self.step, self.value - self.step * slope, self.slope - slope)


def _cubic(a: _Point, b: _Point) -> Array:
    """Where the cubic through two points has its minimum; NaN if it has none."""
    theta = 3 * (a.value - b.value) / (b.step - a.step) + a.slope + b.slope
    gamma = np.sign(b.step - a.step) * np.sqrt(theta * theta - a.slope * b.slope)
    return a.step + (gamma - a.slope + theta) / (2 * gamma - a.slope + b.slope) * (b.step - a.step)


@staged
def _next_step(best: _Point, other: _Point, trial: _Point, bracketed: Array, low: Array, high: Array) -> Array:
    span, cubic = trial.step - best.step, _cubic(best, trial)
    secant = trial.step - trial.slope / (trial.slope - best.slope) * span
    onward = np.where(span > 0, high, low)
    if trial.value > best.value:
        quadratic = best.step + best.slope / ((best.value - trial.value) / span + best.slope) / 2 * span
        return np.where(abs(cubic - best.step) <= abs(quadratic - best.step), cubic, (cubic + quadratic) / 2)
    if trial.slope * best.slope < 0:
        return np.where(abs(cubic - trial.step) > abs(secant - trial.step), cubic, secant)
    if abs(trial.slope) >= abs(best.slope):
        return np.where(bracketed, _cubic(trial, other), onward)
    cubic = np.where((cubic - trial.step) * span > 0, cubic, onward)
    step = np.where((abs(cubic - trial.step) < abs(secant - trial.step)) == bracketed, cubic, secant)
    limit = trial.step + 0.66 * (other.step - trial.step)
    inside = np.where(span > 0, np.minimum(limit, step), np.maximum(limit, step))
    return np.where(bracketed, inside, np.minimum(np.maximum(step, low), high))


@staged
def _search(f: Objective, x: Array, way: Array, start: _Point, step: Array) -> tuple[Array, Array, Array, Array]:
    """The step, the value and the gradient there, and whether they meet the strong Wolfe conditions."""
    best, other, required = start, start, _DECREASE * start.slope
    value, gradient = start.value, np.zeros_like(x)
    low, high, width, older = 0 * step, 5 * step, np.float64(np.inf), np.float64(np.inf)
    bracketed, early, found, trials = NO, YES, NO, 0
    while ~found & (step > 0) & (trials < _MOST_TRIALS):
        value, gradient = f(x + step * way)
        trial = _Point(step, value, np.sum(gradient * way))
        enough = value <= start.value + step * required
        level = abs(value - start.value) <= _ROUNDING * abs(start.value)
        found = (enough | level) & (abs(trial.slope) <= -_CURVATURE * start.slope)
        if not found:
            early = early & ~(enough & (trial.slope >= 0))
            tilt = np.where(early & ~enough & (value <= best.value), required, 0)
            a, b = best.tilted(tilt), trial.tilted(tilt)
            step = _next_step(a, other.tilted(tilt), b, bracketed, low, high)
            if b.value > a.value:
                other, bracketed = trial, YES
            elif b.slope * a.slope < 0:
                best, other, bracketed = trial, best, YES
            else:
                best = trial
            if bracketed:
                gap = other.step - best.step
                step = np.where(abs(gap) >= 0.66 * older, best.step + gap / 2, step)
                older, width = width, abs(gap)
                low, high = np.minimum(best.step, other.step), np.maximum(best.step, other.step)
            else:
                low, high = step + 1.1 * (step - best.step), step + 4 * (step - best.step)
        trials += 1
    return step, value, gradient, found


@staged
def bfgs(f: Objective, x: Array, gtol: Array, most: int) -> tuple[Array, Array, Array, Array]:
    """The minimum, the value and the gradient there, and whether it was found."""
    value, gradient = f(x)
    inverse, fall = np.eye(x.shape[0], like=x), length(gradient) / 2
    valid, steps = np.isfinite(value), 0
    while valid & (np.max(abs(gradient)) > gtol) & (steps < most):
        way = -(inverse @ gradient)
        start = _Point(0 * value, value, np.sum(gradient * way))
        first = np.where(fall > _ROUNDING * abs(value), np.minimum(1, -2.02 * fall / start.slope), 1)
        step, after, slopes, valid = _search(f, x, way, start, first)
        moved, change = step * way, slopes - gradient
        scale, image = 1 / np.sum(moved * change), inverse @ change
        weighted = (1 + scale * np.sum(change * image)) * moved - image
        inverse = inverse + scale * (weighted[:, None] * moved - moved[:, None] * image)
        x, fall, value, gradient, steps = x + moved, value - after, after, slopes, steps + 1
    return x, value, gradient, valid & (np.max(abs(gradient)) <= gtol) & (steps < most)
