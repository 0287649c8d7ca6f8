"""B-splines: the basis, sums over it on any number of axes, and the coefficients that pass through given values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.numpy_.sampled import piece_of
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, full

Condition = tuple[int, Array]  # the order of a derivative at one end, and its value


class Basis(NamedTuple):
    """The k + 1 functions that are not zero at each point, along a last axis."""

    numbers: Array
    values: Array


def basis(t: Array, k: int, at: Array, nu: int = 0) -> Basis:
    """By de Boor's recurrence. Past either end, the last piece goes on."""
    find = piece_of if k - nu > 1 else np.searchsorted
    first = asarray(find(t[k + 1 : t.shape[0] - k - 1], at, "right"))[..., None]
    knots, x = t[first + np.arange(1, 2 * k + 1)], at[..., None]
    values, zero = np.where(np.isnan(x), np.nan, float(nu <= k)), full(x.shape, 0.0)
    for degree in range(1, k + 1):
        left, right = knots[..., k - degree : k], knots[..., k : k + degree]
        weight = np.where(right == left, 0, values / nonzero_or_one(right - left))
        down, up = (-degree, degree) if degree > k - nu else (right - x, x - left)
        values = np.concatenate([weight * down, zero], -1) + np.concatenate([zero, weight * up], -1)
    return Basis(first + np.arange(k + 1), values)


def combined(c: Array, bases: Sequence[Basis]) -> Array:
    """The sum over one basis for each leading axis of `c`. The points of the bases broadcast together."""
    count, rest = len(bases), (None,) * (c.ndim - len(bases))
    places = [(..., *[None] * axis, slice(None), *[None] * (count - axis - 1)) for axis in range(count)]
    terms = c[tuple(found.numbers[place] for found, place in zip(bases, places))]
    for found, place in zip(bases, places):
        terms = terms * found.values[(*place, *rest)]
    return terms.sum(tuple(range(-c.ndim, count - c.ndim)))


def clamped(x: Array, inner: Array, k: int) -> Array:
    return np.concatenate([np.repeat(x[:1], k + 1), inner, np.repeat(x[-1:], k + 1)])


def not_a_knot(x: Array, k: int) -> Array:
    """Knots that give as many coefficients as there are points: the points, or for an even degree their midpoints."""
    require(x.shape[0] > k, f"a spline of degree {k} needs at least {k + 1} points")
    choices, spare = x if k % 2 else (x[1:] + x[:-1]) / 2, (k + 1) // 2
    return clamped(x, choices[spare : choices.shape[0] - spare], k)


def through(t: Array, k: int, x: Array, y: Array, ends: Sequence[Sequence[Condition]] = ((), ())) -> Array:
    """The coefficients of the spline with the values `y`, along its first axis, at `x`."""
    before, after = (
        [(basis(t, k, at, nu), np.broadcast_to(value, y[:1].shape)) for nu, value in conditions]
        for at, conditions in zip((x[:1], x[-1:]), ends)
    )
    rows, wanted = zip(*before, (basis(t, k, x), y), *after)
    numbers, values = (np.concatenate(parts) for parts in zip(*rows))
    count = numbers.shape[0]
    require(count == t.shape[0] - k - 1, "the points and end conditions must be as many as the coefficients")
    band = k + np.arange(count)[:, None] - numbers
    require((band >= 0) & (band <= 2 * k), "the knots must interleave with the points")
    matrix = full((2 * k + 1, count), 0.0).copy()
    matrix[band, numbers] = values
    sides = np.concatenate(wanted).reshape(count, sizes.count(y.shape[1:]))
    return table.call(linalg.solve_banded, (k, k), matrix, sides).reshape(count, *y.shape[1:])
