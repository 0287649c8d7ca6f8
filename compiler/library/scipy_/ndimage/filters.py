"""Linear filters of images."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.scipy_._sliding import slide
from gradfuse.compiler.ops.elementwise import NORM_ROOT
from gradfuse.compiler.tracing.define import as_axes, as_axis, asarray, cast, concrete, implements, is_traced

PAD_MODES = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


def image_function(function: Callable[..., Array]) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Register a function that has SciPy's parameters but `output`, and that gets an inexact `input`."""
    signature = inspect.signature(function)

    def decorate(body: Callable[..., Array]) -> Callable[..., Array]:
        @implements(function)
        def traced(*args: Any, **kwargs: object) -> Array:
            given = signature.bind(*args, **kwargs).arguments
            given.update(given.pop("kwargs", {}))
            x, output = asarray(given.pop("input")), given.pop("output", None)
            if output is not None and not isinstance(output, type | str | np.dtype):
                raise unhandled(f"scipy.ndimage.{function.__name__}", "an array as output=")
            dtype = x.dtype if output is None else np.dtype(output)
            if dtype.kind not in "fc":  # rounded in SciPy's own way, and without a gradient
                return as_it_stands(function, *args, **kwargs)
            result = body(cast(x, np.result_type(x.dtype, dtype)), **given)
            return cast(result, np.result_type(dtype, 1j) if result.dtype.kind == "c" else dtype)

        return traced

    return decorate


def for_each(value: Any, count: int) -> list[Any]:
    """One value for every axis, from one for all or a sequence."""
    values = list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else [value] * count
    if len(values) != count:
        raise ShapeError(f"{len(values)} values were given for {count} axes")
    return values


def _filter(x: Array, weights: Any, axes: Any, mode: Any, cval: Any, origin: Any, flip: bool, sparse: bool) -> Array:
    w = asarray(weights)
    if w.ndim != len(axes) or w.size == 0:
        raise ShapeError(f"weights of shape {w.shape} cannot filter {len(axes)} axes")
    if not isinstance(mode, str) or mode not in PAD_MODES:
        raise unhandled("a filter", f"mode={mode!r}")
    origins = dict(zip(axes, map(operator.index, for_each(origin, len(axes)))))
    if w.dtype.kind == "c":
        x, w = cast(x, np.result_type(x.dtype, 1j)), w if flip else np.conjugate(w)
    w = np.expand_dims(cast(w, x.dtype), [axis for axis in range(x.ndim) if axis not in axes])
    before = [k // 2 + origins.get(axis, 0) for axis, k in enumerate(w.shape)]
    after = [k - 1 - n for k, n in zip(w.shape, before)]
    if any(n < 0 for n in before + after):
        raise ShapeError(f"origin={origin} lies outside the weights", "Use an origin nearer to 0.")
    if x.size == 0:
        return x
    if flip:
        w, before, after = np.flip(w), after, before
    return slide(x, w, before, after, PAD_MODES[mode], cval, sparse)


def _along(
    x: Array, weights: Any, axis: int = -1, mode: Any = "reflect", cval: Any = 0.0, origin: int = 0, flip: bool = False
) -> Array:
    return _filter(x, weights, [as_axis(axis, x.ndim)], mode, cval, origin, flip, sparse=False)


def _over(
    x: Array,
    weights: Any,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    axes: Any = None,
    flip: bool = False,
) -> Array:
    axes = as_axes(axes, x.ndim)
    # With every axis named, SciPy takes no notice of their order. Nor does it read what lies under a zero weight.
    return _filter(x, weights, range(x.ndim) if len(axes) == x.ndim else axes, mode, cval, origin, flip, sparse=True)


image_function(ndimage.correlate1d)(_along)
convolve1d = image_function(ndimage.convolve1d)(functools.partial(_along, flip=True))
image_function(ndimage.correlate)(_over)
image_function(ndimage.convolve)(functools.partial(_over, flip=True))


def _gaussian_weights(sigma: Any, order: int, radius: int) -> Array:
    z = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * z * z)
    # The derivatives of the bell are Hermite polynomials times the bell; correlating cancels their signs.
    previous, hermite = 0.0, 1.0
    for n in range(order):
        previous, hermite = hermite, z * hermite - n * previous
    return bell / bell.sum() * (hermite / sigma**order) if order else bell / bell.sum()


def _gaussian_along(
    x: Array,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    radius: Any = None,
) -> Array:
    sigma = asarray(sigma, np.float64) if is_traced(sigma) else float(sigma)
    if radius is None:  # a traced sigma decides the filter's length, so that is guarded
        reach = truncate * sigma + 0.5
        radius = int(concrete(cast(reach, np.int64), "the radius") if is_traced(reach) else reach)
    if operator.index(radius) < 0 or order < 0:
        raise ShapeError("the radius and the order of a Gaussian filter must not be negative", "Check sigma.")
    return _along(x, _gaussian_weights(sigma, order, operator.index(radius)), axis, mode, cval)


def _gaussian(
    x: Array,
    sigma: Any,
    order: Any = 0,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    axes = as_axes(axes, x.ndim)
    for axis, width, n, edge, reach in zip(axes, *(for_each(v, len(axes)) for v in (sigma, order, mode, radius))):
        if width > 1e-15:
            x = _gaussian_along(x, width, axis, n, edge, cval, truncate, reach)
    return x


def _uniform_along(
    x: Array, size: int, axis: int = -1, mode: Any = "reflect", cval: Any = 0.0, origin: int = 0
) -> Array:
    return _along(x, np.ones(max(size, 0)), axis, mode, cval, origin) / int(size)


image_function(ndimage.gaussian_filter1d)(_gaussian_along)
image_function(ndimage.gaussian_filter)(_gaussian)
image_function(ndimage.uniform_filter1d)(_uniform_along)


@image_function(ndimage.uniform_filter)
def uniform_filter(
    x: Array, size: Any = 3, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Array:
    axes = as_axes(axes, x.ndim)
    for axis, n, edge, shift in zip(axes, *(for_each(v, len(axes)) for v in (size, mode, origin))):
        n = concrete(n, "the size of a filter")
        x = _uniform_along(x, int(n), axis, edge, cval, shift) if n > 1 else x
    return x


def _edges(x: Array, axis: int = -1, mode: Any = "reflect", cval: Any = 0.0, *, smoothing: list[int]) -> Array:
    axis, modes = as_axis(axis, x.ndim), for_each(mode, x.ndim)
    x = _along(x, [-1, 0, 1], axis, modes[axis], cval)
    for other in range(x.ndim):
        x = x if other == axis else _along(x, smoothing, other, modes[other], cval)
    return x


image_function(ndimage.sobel)(functools.partial(_edges, smoothing=[1, 2, 1]))
image_function(ndimage.prewitt)(functools.partial(_edges, smoothing=[1, 1, 1]))


@image_function(ndimage.laplace)
def laplace(x: Array, mode: Any = "reflect", cval: Any = 0.0, axes: Any = None) -> Array:
    axes = as_axes(axes, x.ndim)
    terms = [_along(x, [1, -2, 1], axis, edge, cval) for axis, edge in zip(axes, for_each(mode, len(axes)))]
    return functools.reduce(operator.add, terms) if terms else x


def _derivatives(x: Array, sigma: Any, order: int, mode: Any, axes: Any, **options: object) -> list[Array]:
    """The Gaussian's derivative along each axis. Each has one mode, for all the axes that it smooths."""
    axes = as_axes(axes, x.ndim)
    widths = dict(zip(sorted(axes) if len(axes) == x.ndim else axes, for_each(sigma, len(axes))))
    sigmas = [widths.get(axis, 0) for axis in range(x.ndim)]
    return [
        _gaussian(x, sigmas, [order * (other == axis) for other in range(x.ndim)], edge, **options)
        for axis, edge in zip(axes, for_each(mode, len(axes)))
    ]


@image_function(ndimage.gaussian_laplace)
def gaussian_laplace(x: Array, sigma: Any, mode: Any = "reflect", axes: Any = None, **options: object) -> Array:
    terms = _derivatives(x, sigma, 2, mode, axes, **options)
    return functools.reduce(operator.add, terms) if terms else x


@image_function(ndimage.gaussian_gradient_magnitude)
def gaussian_gradient_magnitude(
    x: Array, sigma: Any, mode: Any = "reflect", axes: Any = None, **options: object
) -> Array:
    if axes is not None or not x.ndim:
        raise unhandled("scipy.ndimage.gaussian_gradient_magnitude", "axes=, or on a scalar")
    return NORM_ROOT(functools.reduce(operator.add, map(np.square, _derivatives(x, sigma, 1, mode, None, **options))))
