"""Sampling an image between its pixels, with B-splines of order 0 to 5."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from scipy import ndimage

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_.ndimage.filters import PAD_MODES, for_each, image_function
from gradfuse.compiler.tracing.define import asarray, cast

_MARGIN = 12  # what SciPy adds before it filters, in the modes for which its filter has no exact boundary


def _coefficients(x: Array, order: int, mode: str) -> Array:
    """The spline that passes through the pixels. Along each axis that is a fixed linear map."""
    for axis, n in enumerate(x.shape):
        matrix = ndimage.spline_filter1d(np.eye(n), order, mode=mode).astype(np.finfo(x.dtype).dtype)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    return x


def _folded(at: Array, n: int, mode: str) -> Array:
    """The place inside an axis that stands for `at`."""
    if mode in ("nearest", "grid-constant") or n == 1:
        return np.clip(at, 0, n - 1)
    if mode == "grid-wrap":
        return at % n
    period, turn = (2 * n, 2 * n - 1) if PAD_MODES[mode] == "symmetric" else (2 * n - 2, 2 * n - 2)
    at = (at if period == 2 * n else abs(at)) % period
    return np.where(at >= n, turn - at, at)


def _basis(t: Array, order: int) -> list[Array]:
    """The B-splines that are not 0 at a fraction t of the way through a cell, by de Boor's recurrence."""
    weights = [np.ones_like(t)]
    for k in range(1, order + 1):
        rising = [0, *((t + (k - 1 - j)) * w for j, w in enumerate(weights))]
        falling = [*((j + 1 - t) * w for j, w in enumerate(weights)), 0]
        weights = [(a + b) / k for a, b in zip(rising, falling)]
    return weights


def _taps(at: Array, n: int, order: int, mode: str) -> tuple[Array, Array]:
    """The pixels that each coordinate reads and their weights, along a new first axis."""
    if mode == "wrap" and n > 1:  # the first and last pixels coincide
        at = np.where(at < 0, n - 1 - (-at) % (n - 1), np.where(at > n - 1, at % (n - 1), at))
    elif not order and PAD_MODES[mode] in ("symmetric", "reflect"):  # halves round up after the reflection
        at = np.where((mode == "mirror") & (at < 0) & (-at % max(2 * n - 2, 1) > n - 1), at, _folded(at, n, mode))
    at = at if order % 2 else at + 0.5
    cell = np.floor(at)
    if order == 1 and mode in ("constant", "wrap"):  # the slope at the last pixel is the one from inside
        cell = np.minimum(cell, n - 2)
    offsets = np.arange(order + 1).reshape(-1, *[1] * at.ndim) - order // 2
    return cast(np.where(np.isfinite(cell), cell, 0), np.intp) + offsets, np.stack(_basis(at - cell, order))


def sample(x: Array, coordinates: list[Array], order: int, mode: str, cval: Any, prefilter: bool) -> Array:
    if order not in range(6) or mode not in PAD_MODES:
        raise unhandled("spline interpolation", f"order={order} and mode={mode!r}")
    if not sizes.is_static(x.shape) or not x.size:
        raise unhandled("spline interpolation", f"an image of shape {x.shape}")
    cval = asarray(cval, x.dtype)
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            x = np.pad(x, _MARGIN, "edge") if mode == "nearest" else np.pad(x, _MARGIN, constant_values=cval)
            coordinates = [at + _MARGIN for at in coordinates]
        x = _coefficients(x, order, mode)
    pixels, weights, outside = [], [], []
    for axis, (at, n) in enumerate(zip(coordinates, x.shape)):
        pixel, weight = _taps(at, n, order, mode)
        pixel = np.expand_dims(pixel, [other for other in range(x.ndim) if other != axis])
        reached = pixel if mode == "grid-constant" else at
        outside.append(~((reached >= 0) & (reached <= n - 1)))
        pixels.append(_folded(pixel, n, mode))
        weights.append(cast(weight, np.finfo(x.dtype).dtype))
    values, beyond = x[tuple(pixels)], functools.reduce(operator.or_, outside)
    values = np.where(beyond, cval, values) if mode == "grid-constant" else values
    for remaining, weight in zip(range(x.ndim - 1, -1, -1), weights):
        values = np.sum(values * np.expand_dims(weight, list(range(1, 1 + remaining))), 0)
    return np.where(beyond, cval, values) if mode == "constant" else values


@image_function(ndimage.map_coordinates)
def map_coordinates(
    x: Array, coordinates: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Array:
    at = asarray(coordinates, np.float64)
    if at.ndim < 2 or at.shape[0] != x.ndim:
        raise ShapeError(f"coordinates of shape {at.shape} do not fit an image of shape {x.shape}")
    return sample(x, list(at), order, mode, cval, prefilter)


@image_function(ndimage.shift)
def shift(
    x: Array, shift: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Array:
    grid = [
        np.arange(n, like=x).reshape([-1 if a == axis else 1 for a in range(x.ndim)]) for axis, n in enumerate(x.shape)
    ]
    at = [steps - asarray(by, np.float64) for steps, by in zip(grid, for_each(shift, x.ndim))]
    return sample(x, at, order, mode, cval, prefilter)
