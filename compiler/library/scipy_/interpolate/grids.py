"""Interpolation on rectangular grids, built from traced values, or built earlier and called on them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import interpolate

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.library.scipy_.interpolate.basis import basis, combined, not_a_knot, through
from gradfuse.compiler.library.scipy_.interpolate.splines import double, samples
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, implements
from gradfuse.compiler.tracing.python import hooks

_DEGREES = {"linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}


def _fitted(grid: Sequence[Array], values: Array, degrees: Sequence[int]) -> tuple[list[Array], Array]:
    """The knots and coefficients of the product of splines through the values."""
    knots = [not_a_knot(x, k) for x, k in zip(grid, degrees)]
    for axis, (x, t, k) in enumerate(zip(grid, knots, degrees)):
        if k > 1:
            values = np.moveaxis(through(t, k, x, np.moveaxis(values, axis, 0)), 0, axis)
    return knots, values


def _coordinates(xi: object, count: int) -> list[Array]:
    if isinstance(xi, tuple) and len(xi) > 1:
        points = np.stack(np.broadcast_arrays(*(asarray(x, np.float64) for x in xi)), -1)
    else:
        points = asarray(xi[0] if isinstance(xi, tuple) else xi, np.float64)
        points = points.reshape(-1, count) if points.ndim == 1 else points
    if points.shape[-1:] != (count,):
        raise ShapeError(f"points of shape {points.shape} do not fit a grid of {count} axes")
    return [points[..., axis] for axis in range(count)]


@dataclass(frozen=True, eq=False)
class Grid(StandIn):
    """Stands for a RegularGridInterpolator."""

    grid: tuple[Array, ...]
    _values: Array
    method: str
    bounds_error: bool
    fill_value: object
    _spline: tuple[list[Array], Array] | None = None  # SciPy's own fit, which its iterative solver leaves inexact

    _noun, _advice = "a RegularGridInterpolator", "Call it, or build another."

    def _is(self, cls: type) -> bool:
        return issubclass(interpolate.RegularGridInterpolator, cls)

    def _inside(self, points: list[Array], method: str, nu: Sequence[int] | None) -> Array:
        require(nu is None or method not in ("linear", "nearest"), f"the method {method} gives no derivatives")
        if method == "nearest":
            pairs = [basis(not_a_knot(x, 1), 1, at) for x, at in zip(self.grid, points)]
            return self._values[tuple(numbers[..., 0] + (weights[..., 1] > 0.5) for numbers, weights in pairs)]
        if method not in _DEGREES:
            raise unhandled("scipy.interpolate.RegularGridInterpolator", f"method={method!r}")
        k, orders = _DEGREES[method], [0] * len(points) if nu is None else map(operator.index, nu)
        knots, c = (method == self.method and self._spline) or _fitted(self.grid, self._values, [k] * len(points))
        return combined(c, [basis(t, k, at, order) for t, at, order in zip(knots, points, orders, strict=True)])

    def __call__(self, xi: object, method: str | None = None, *, nu: Sequence[int] | None = None) -> Array:
        points = _coordinates(xi, len(self.grid))
        values = self._inside(points, method or self.method, nu)
        outside = np.any(np.stack([(at < x[0]) | (at > x[-1]) for x, at in zip(self.grid, points)]), 0)
        unknown, rest = np.any(np.isnan(np.stack(points)), 0), (..., *[None] * (values.ndim - outside.ndim))
        if self.bounds_error:
            require(~(outside | unknown), "a point lies outside the grid")
            return fresh(values)
        if self.fill_value is not None:
            values = np.where(outside[rest], asarray(self.fill_value), values)
        return fresh(np.where(unknown[rest], np.nan, values))


@implements(interpolate.RegularGridInterpolator)
def regular_grid(
    points: Sequence[object],
    values: Array,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: object = np.nan,
) -> Grid:
    hooks.note_arguments(*points)
    grid = []
    for axis, x in enumerate(map(asarray, points)):
        if x.ndim == 1 and x[0] > x[-1]:
            x, values = x[::-1], np.flip(values, axis)
        grid.append(samples(x, values, axis)[0])
    return Grid(tuple(grid), double(values).copy(), method, bounds_error, fill_value)


@implements(interpolate.interpn)
def interpn(
    points: Sequence[object],
    values: Array,
    xi: object,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: object = np.nan,
) -> Array:
    if method in ("pchip", "splinef2d"):
        return as_it_stands(interpolate.interpn, points, values, xi, method, bounds_error, fill_value)
    return regular_grid(points, values, method, bounds_error, fill_value)(xi)


def _captured_grid(f: Any) -> Grid:
    fit = getattr(f, "_spline", None)
    hooks.note_arguments(*f.grid)
    spline = fit and (list(map(asarray, fit.t)), asarray(fit.c))
    return Grid(tuple(map(asarray, f.grid)), double(asarray(f.values)), f.method, f.bounds_error, f.fill_value, spline)


@dataclass(frozen=True, eq=False)
class Surface(StandIn):
    """Stands for a BivariateSpline. A point outside it counts as the nearest one on its edge."""

    _knots: list[Array]
    _c: Array
    degrees: tuple[int, int]

    _noun, _advice = "a BivariateSpline", "Call it, or use ev()."

    def _is(self, cls: type) -> bool:
        return issubclass(interpolate.RectBivariateSpline, cls)

    def ev(self, xi: object, yi: object, dx: int = 0, dy: int = 0) -> Array:
        bases = []
        for t, k, at, nu in zip(self._knots, self.degrees, (xi, yi), (dx, dy)):
            require(0 <= nu < k, "the order of a derivative must be below the degree of the spline")
            at, low, high = asarray(at, np.float64), t[k], t[-k - 1]
            bases.append(basis(t, k, np.where(at < low, low, np.where(at > high, high, at)), nu))
        return fresh(combined(self._c, bases))

    def __call__(self, x: object, y: object, dx: int = 0, dy: int = 0, grid: bool = True) -> Array:
        if not grid:
            return self.ev(x, y, dx, dy)
        rows, columns = np.ravel(asarray(x)), np.ravel(asarray(y))
        require(np.all(np.diff(rows) >= 0) & np.all(np.diff(columns) >= 0), "the points of a grid must be in order")
        return self.ev(rows[:, None], columns, dx, dy)


@implements(interpolate.RectBivariateSpline)
def rect_bivariate_spline(x: Array, y: Array, z: Array, *, kx: int = 3, ky: int = 3) -> Surface:
    require(z.ndim == 2 and z.dtype.kind != "c", "z must be a real matrix")
    grid = [samples(np.ravel(points), z, axis)[0] for axis, points in enumerate((x, y))]
    return Surface(*_fitted(grid, double(z).copy(), (kx, ky)), (kx, ky))


def _captured_surface(f: Any) -> Surface:
    (*knots, c), degrees = map(asarray, f.tck), f.degrees
    return Surface(knots, c.reshape([len(t) - k - 1 for t, k in zip(knots, degrees)]), degrees)


table.register(interpolate.RegularGridInterpolator.__call__, lambda f, *a, **k: _captured_grid(f)(*a, **k))
table.register(interpolate.BivariateSpline.__call__, lambda f, *a, **k: _captured_surface(f)(*a, **k))
table.register(interpolate.BivariateSpline.ev, lambda f, *a, **k: _captured_surface(f).ev(*a, **k))
