"""Piecewise polynomials over traced arrays."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.numpy_.sampled import piece_of
from gradfuse.compiler.tracing.define import asarray, fresh


def column(values: Array, like: Array) -> Array:
    """`values` with an axis of length 1 for each axis of `like` but its first."""
    return values.reshape((*values.shape, *[1] * (like.ndim - 1)))


def placed(values: Array, count: int, axis: int) -> Array:
    """`values` with its first `count` axes, which are those of the points, moved to `axis`."""
    return np.moveaxis(values, range(count), range(axis, axis + count))


def _horner(c: Array, t: Array) -> Array:
    total = c[0]
    for coefficient in c[1:]:
        total = total * t + coefficient
    return total


@dataclass(frozen=True, eq=False)
class Piecewise:
    """Stands for a PPoly, with the same attributes. `c[k, i]` is for interval i, with the highest power first."""

    c: Array
    x: Array
    extrapolate: Any
    axis: int

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Array:
        at, ends = asarray(x, np.float64), self.x
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            at = ends[0] + (at - ends[0]) % (ends[-1] - ends[0])
        sign = np.sign(ends[-1] - ends[0])  # the breakpoints may descend
        find = piece_of if self.c.shape[0] - nu > 2 else np.searchsorted  # a spline's derivatives may jump
        piece = find(sign * ends[1:-1], sign * at, "right")
        values = _horner(self.derivative(nu, upward=False).c[:, piece], column(at - ends[piece], self.c[0]))
        undefined = np.isnan(at) if extrapolate else ~((sign * at >= sign * ends[0]) & (sign * at <= sign * ends[-1]))
        return fresh(
            placed(np.where(column(undefined, self.c[0]), np.nan, values), at.ndim, self.axis),
            name="scipy.interpolate.PPoly",
        )

    def derivative(self, nu: int = 1, *, upward: bool = True) -> Piecewise:
        if operator.index(nu) < 0 and not upward:
            raise ShapeError("the order of a derivative must not be negative", "Use antiderivative().")
        if nu <= 0:
            return self.antiderivative(-nu)
        factors = np.array([math.perm(power, nu) for power in range(self.c.shape[0] - 1, nu - 1, -1)], float)
        return replace(self, c=self.c[:-nu] * column(factors, self.c) if factors.size else np.zeros_like(self.c[:1]))

    def antiderivative(self, nu: int = 1) -> Piecewise:
        if operator.index(nu) <= 0:
            return self.derivative(-nu) if nu else self
        c, widths = self.c / column(np.arange(self.c.shape[0], 0, -1), self.c), column(np.diff(self.x), self.c[0])
        areas = _horner(c, widths) * widths
        starts = np.concatenate([np.zeros_like(areas[:1]), np.cumsum(areas[:-1], 0)])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return replace(self, c=np.concatenate([c, starts[None]]), extrapolate=extrapolate).antiderivative(nu - 1)

    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Array:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            raise unhandled("PPoly.integrate", "a periodic polynomial")
        primitive = self.antiderivative()
        return primitive(b, 0, extrapolate) - primitive(a, 0, extrapolate)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in ("extend", "roots", "solve"):
            raise AttributeError(name)
        raise unhandled("a spline", f"the method {name}")


def from_bspline(spline: Any) -> Piecewise:
    """A plain BSpline, by its derivatives at the start of each interval."""
    k = spline.k
    # A last interval of width 0 is kept, as it gives the value at the end.
    ends = np.append(np.unique(spline.t[k : -k - 1]), spline.t[-k - 1])
    c = [np.moveaxis(spline(ends[:-1], nu), spline.axis, 0) / math.factorial(nu) for nu in range(k, -1, -1)]
    return Piecewise(asarray(np.stack(c)), asarray(ends), spline.extrapolate, spline.axis)
