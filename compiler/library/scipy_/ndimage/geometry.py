"""Moving a whole image, and finding its centre.

Coordinates are summed in SciPy's order, since rounding decides whether a point on the edge lies inside.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from scipy import ndimage, special

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import AxisLike, ShapeLike
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.ndimage.filters import for_each, image_function
from gradfuse.compiler.library.scipy_.ndimage.resampling import sample
from gradfuse.compiler.tracing.define import as_axes, asarray, cast, concrete, implements, inexact, is_traced


def _grid(shape: Any) -> list[Array]:
    return [asarray(steps) for steps in np.indices(tuple(map(operator.index, shape)), float, sparse=True)]


def _mapped(matrix: Array, offset: Any, shape: ShapeLike) -> list[Array]:
    grid = _grid(shape)
    return [sum((steps * m for steps, m in zip(grid, row)), start) for row, start in zip(matrix, offset)]


@image_function(ndimage.affine_transform)
def affine_transform(
    x: Array,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    matrix, n = asarray(matrix, np.float64), x.ndim
    shape = x.shape if output_shape is None else output_shape
    if matrix.shape in ((n, n + 1), (n + 1, n + 1)):
        require(matrix[n:] == np.eye(n + 1)[n], "the last row of a homogeneous matrix must be 0, ..., 0, 1")
        matrix, offset = matrix[:n, :n], matrix[:n, n]
    offset = [asarray(start, np.float64) for start in for_each(offset, n)]
    if matrix.shape == (n, len(shape)):
        at = _mapped(matrix, offset, shape)
    elif matrix.shape == (n,) == (len(shape),):
        at = [(steps + start / m) * m for steps, start, m in zip(_grid(shape), offset, matrix)]
    else:
        raise ShapeError(f"a matrix of shape {matrix.shape} cannot map {len(shape)} axes to {n}")
    return sample(x, at, order, mode, cval, prefilter)


@image_function(ndimage.rotate)
def rotate(
    x: Array,
    angle: Any,
    axes: AxisLike = (1, 0),
    reshape: bool = True,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    axes = sorted(as_axes(axes, x.ndim))
    if len(axes) != 2 or np.ndim(angle):
        raise ShapeError("an image is rotated by one angle, in the plane of two axes")
    x = np.moveaxis(x, axes, (-2, -1))
    angle = asarray(angle) if is_traced(angle) else angle
    c, s = special.cosdg(angle), special.sindg(angle)
    matrix = asarray([[c, s], [-s, c]], np.float64)
    before = after = np.array([operator.index(n) for n in x.shape[-2:]])
    if reshape:
        corners = matrix @ (before[:, None] * [[0, 0, 1, 1], [0, 1, 0, 1]])
        after = concrete(cast(np.ptp(corners, axis=1) + 0.5, np.intp), "the shape of a rotated image")
    at = _mapped(matrix, (before - 1) / 2 - matrix @ ((after - 1) / 2), after)
    planes = [sample(plane, at, order, mode, cval, prefilter) for plane in x.reshape(-1, *x.shape[-2:])]
    return np.moveaxis(np.stack(planes).reshape(*x.shape[:-2], *after.tolist()), (-2, -1), axes)


@image_function(ndimage.zoom)
def zoom(
    x: Array,
    zoom: Any,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    grid_mode: bool = False,
) -> Array:
    factors = [concrete(factor, "a zoom factor") for factor in for_each(zoom, x.ndim)]
    if prefilter and all(factor == 1 for factor in factors):
        return x
    if grid_mode and x.dtype.kind == "c":  # SciPy overlooks the option there
        raise unhandled("scipy.ndimage.zoom", "grid_mode=True and a complex image")
    before = list(map(operator.index, x.shape))
    after = [round(n * factor) for n, factor in zip(before, factors)]
    less, half = (0, 0.5) if grid_mode else (1, 0.0)
    ratios = [(n - less) / (m - less) if m != less else 1.0 for n, m in zip(before, after)]
    at = [(steps + half) * ratio - half for steps, ratio in zip(_grid(after), ratios)]
    return sample(x, at, order, mode, cval, prefilter)


@implements(ndimage.center_of_mass)
def center_of_mass(input: Array, labels: Array | None = None, index: Any = None) -> Any:
    def centre(mass: Array) -> tuple[Array, ...]:
        return tuple(np.sum(mass * steps) / np.sum(mass) for steps in _grid(mass.shape))

    x = inexact(input)
    if labels is None:
        return centre(x)
    if index is None:
        return centre(np.where(labels > 0, x, 0))
    index = asarray(index)
    if index.ndim > 1:
        raise unhandled("scipy.ndimage.center_of_mass", f"an index of shape {index.shape}")
    if not index.ndim:
        return centre(np.where(labels == index, x, 0))
    return [centre(np.where(labels == label, cast(x, np.float64), 0)) for label in index]
