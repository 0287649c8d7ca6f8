"""Interpolation between scattered points: on triangles, from the nearest, and by radial basis functions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import interpolate, spatial

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import searched
from gradfuse.compiler.library.scipy_.spatial.neighbours import tree
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, concrete, implements, inexact
from gradfuse.compiler.tracing.python import hooks

Interpolant = Callable[..., Array]

_MOST_CUBIC_POINTS = 4000  # each has a column of weights


def _points(given: Any, width: int | None = None) -> Array:
    """Coordinates along a last axis, from such an array or from a tuple with an array for each."""
    if isinstance(given, spatial.Delaunay):
        return asarray(given.points)
    given = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if isinstance(given, tuple):
        return np.stack(np.broadcast_arrays(*(asarray(x, float) for x in given)), -1)
    points = asarray(given, float)
    return points.reshape(-1, width or 1) if points.ndim == 1 else points


def _scale(points: Array, rescale: bool) -> Array:
    extent = np.ptp(points, axis=0)
    return np.where(extent > 0, extent, 1) if rescale else 1.0


@functools.lru_cache(maxsize=4)
def triangulation(points: bytes, width: int) -> Any:
    """Most calls have the same points."""
    import scipy.spatial

    return scipy.spatial.Delaunay(np.frombuffer(points).reshape(-1, width))


def corners_around(points: Any, x: Any) -> Any:
    """The corners of the simplex that each of `x` lies in, and whether it lies in one."""
    mesh = triangulation(points.tobytes(), points.shape[1])
    found = mesh.find_simplex(x)
    return mesh.simplices[found].astype(np.intp), found >= 0


def _trailing(x: Array, values: Array) -> Array:
    return x[(..., *[None] * (values.ndim - 1))]


@implements(interpolate.LinearNDInterpolator)
def linear(points: Any, values: Array, fill_value: Any = np.nan, rescale: bool = False) -> Interpolant:
    points, values = _points(points), inexact(values).copy()
    scale = _scale(points, rescale)

    def at(*xi: Any) -> Array:
        x = _points(xi, points.shape[1])
        corners, inside = searched(corners_around, points / scale, x / scale)
        last = points[corners[..., -1]]
        edges = np.swapaxes(points[corners[..., :-1]] - last[..., None, :], -1, -2)
        shares = np.linalg.solve(edges, (x - last)[..., None])[..., 0]
        shares = np.concatenate([shares, 1 - shares.sum(-1, keepdims=True)], -1)
        found = np.sum(_trailing(shares, values) * values[corners], x.ndim - 1)
        return np.where(_trailing(inside, values), found, fill_value)

    return at


@implements(interpolate.NearestNDInterpolator)
def nearest_value(x: Any, y: Array, rescale: bool = False) -> Interpolant:
    points, values = _points(x), inexact(y).copy()
    scale = _scale(points, rescale)
    return lambda *xi: values[tree(points / scale).query(_points(xi, points.shape[1]) / scale)[1]]


@implements(interpolate.CloughTocher2DInterpolator)
def cubic(
    points: Any, values: Array, fill_value: Any = np.nan, tol: float = 1e-6, maxiter: int = 400, rescale: bool = False
) -> Interpolant:
    """It is linear in the values, so SciPy gives the weight of each."""
    plain, values = concrete(_points(points), "the points of a cubic interpolation"), inexact(values).copy()
    if len(plain) > _MOST_CUBIC_POINTS:
        raise unhandled("CloughTocher2DInterpolator", f"more than {_MOST_CUBIC_POINTS:,} points")
    units = interpolate.CloughTocher2DInterpolator(plain, np.eye(len(plain)), np.nan, min(tol, 1e-10), maxiter, rescale)

    def at(*xi: Any) -> Array:
        weights = units(concrete(_points(xi, 2), "the places of a cubic interpolation"))
        found = np.tensordot(np.nan_to_num(weights), values, 1)
        return np.where(_trailing(np.isnan(weights[..., 0]), values), fill_value, found)

    return at


@implements(interpolate.griddata)
def griddata(
    points: Any, values: Array, xi: Any, method: str = "linear", fill_value: Any = np.nan, rescale: bool = False
) -> Array:
    if (points := _points(points)).shape[1] == 1 and method in ("nearest", "linear", "cubic"):
        fill = "extrapolate" if method == "nearest" else fill_value
        line = table.call(interpolate.interp1d, points[:, 0], values, method, 0, bounds_error=False, fill_value=fill)
        return line(xi[0] if isinstance(xi, tuple) else xi)
    if method == "nearest":
        return nearest_value(points, values, rescale)(xi)
    if method not in ("linear", "cubic"):
        raise unhandled("scipy.interpolate.griddata", f"method={method!r}")
    return (linear if method == "linear" else cubic)(points, values, fill_value, rescale=rescale)(xi)


def _held(plain: Any, name: str) -> Any:
    return hooks.use(hooks.attribute(plain, name))


def _call_plain(plain: Any, *xi: Any) -> Array:
    """SciPy keeps the points as it has rescaled them, and the values flat."""
    x, values = _points(xi, plain.points.shape[1]), asarray(_held(plain, "values"))
    x = x if plain.scale is None else (x - plain.offset) / plain.scale
    if isinstance(plain, interpolate.NearestNDInterpolator):
        return nearest_value(plain.points, values)(x)
    make = linear if isinstance(plain, interpolate.LinearNDInterpolator) else cubic
    return make(plain.points, values.reshape(-1, *plain.values_shape), plain.fill_value)(x)


for _cls in interpolate.LinearNDInterpolator, interpolate.NearestNDInterpolator:
    table.register(_cls.__call__, _call_plain)

# Each kernel as a function of the squared distance, and the least degree of the polynomial that it needs.
_KERNELS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "linear": (lambda s: -np.where(s > 0, np.sqrt(s), 0), 0),
    "thin_plate_spline": (lambda s: np.where(s > 0, s * np.log(s) / 2, 0), 1),
    "cubic": (lambda s: s**1.5, 1),
    "quintic": (lambda s: -(s**2.5), 2),
    "multiquadric": (lambda s: -np.sqrt(s + 1), 0),
    "inverse_multiquadric": (lambda s: 1 / np.sqrt(s + 1), -1),
    "inverse_quadratic": (lambda s: 1 / (s + 1), -1),
    "gaussian": (lambda s: np.exp(-s), -1),
}


def _terms(x: Array, y: Array, kernel: str, epsilon: Array, degree: int) -> tuple[Array, Array]:
    """The kernels around `y`, and the monomials in the box around `y`, at `x`. Both may be stacks."""
    squares = np.sum((x[..., None, :] - y[..., None, :, :]) ** 2, -1) * epsilon**2
    low, high = np.min(y, -2, keepdims=True), np.max(y, -2, keepdims=True)
    z = (x - (high + low) / 2) / np.where(high > low, (high - low) / 2, 1)
    picks = (c for n in range(degree + 1) for c in itertools.combinations_with_replacement(range(y.shape[-1]), n))
    monomials = [np.prod(z[..., np.array(pick, int)], -1, keepdims=True) for pick in picks]
    return _KERNELS[kernel][0](squares), np.concatenate([z[..., :0], *monomials], -1)


@implements(interpolate.RBFInterpolator)
def radial(
    y: Array,
    d: Array,
    neighbors: int | None = None,
    smoothing: Array = 0.0,
    kernel: str = "thin_plate_spline",
    epsilon: Any = None,
    degree: int | None = None,
) -> Interpolant:
    if kernel not in _KERNELS or (epsilon is None and kernel not in list(_KERNELS)[:4]):
        raise ValueError(f"the kernel must be one of {', '.join(_KERNELS)}; the last four need an epsilon")
    settings = kernel, 1.0 if epsilon is None else epsilon, max(_KERNELS[kernel][1], 0) if degree is None else degree
    y, values, smoothing = y.astype(float), inexact(d).reshape(len(y), -1).copy(), np.broadcast_to(smoothing, len(y))

    def fitted(y: Array, values: Array, smoothing: Array) -> Array:
        kernels, monomials = _terms(y, y, *settings)
        top = np.concatenate([kernels + smoothing[..., None] * np.eye(y.shape[-2]), monomials], -1)
        bottom = np.concatenate([monomials.mT, 0 * (monomials.mT @ monomials)], -1)
        wanted = np.concatenate([values, 0 * (monomials.mT @ values)], -2)
        return np.linalg.solve(np.concatenate([top, bottom], -2), wanted)

    coefficients = fitted(y, values, smoothing) if neighbors is None else None

    def at(x: Any) -> Array:
        x = asarray(x, float)
        if neighbors is None:
            return (np.concatenate(_terms(x, y, *settings), -1) @ coefficients).reshape(-1, *d.shape[1:])
        near = tree(y).query(x, list(range(1, min(neighbors, len(y)) + 1)))[1]
        terms = np.concatenate(_terms(x[:, None], y[near], *settings), -1)
        return (terms @ fitted(y[near], values[near], asarray(smoothing)[near])).reshape(-1, *d.shape[1:])

    return at


@implements(interpolate.RBFInterpolator.__call__)
def _call_radial(self: Any, x: Array) -> Array:
    y, d, smoothing, powers = (_held(self, name) for name in ("y", "d", "smoothing", "powers"))
    values, degree = d.view(self.d_dtype).reshape(-1, *self.d_shape), int(powers.sum(1).max(initial=-1))
    return radial(y, values, self.neighbors, smoothing, self.kernel, self.epsilon, degree)(x)
