"""Weighted averages, covariances and correlations."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library._require import require
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import COMPLEX
from gradfuse.compiler.tracing.define import as_axes, asarray, cast, full, implements, result_type


def _fits(shape: sizes.Shape, other: sizes.Shape) -> bool:
    return len(shape) == len(other) and all(map(sizes.agree, shape, other))


def aligned_weights(weights: Array, a: Array, axis: AxisLike) -> Array:
    """Weights of the shape of `a`, or of its reduced axes in the order given, made to broadcast against `a`."""
    if _fits(weights.shape, a.shape):
        return weights
    axes = as_axes(axis, a.ndim)
    if not _fits(weights.shape, tuple(a.shape[i] for i in axes)):
        raise ShapeError(f"weights of shape {weights.shape} do not fit axis={axis} of an array of shape {a.shape}")
    return np.moveaxis(weights[(..., *[None] * (a.ndim - len(axes)))], range(len(axes)), axes)


@implements(np.average)
def average(
    a: Array, axis: Any = None, weights: Array | None = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        total = sizes.count(a.shape[i] for i in as_axes(axis, a.ndim))
    else:
        dtype = result_type(a, weights) if a.dtype.kind in "fc" else result_type(a, weights, np.float64)
        weights = cast(aligned_weights(weights, a, axis), dtype)
        total = weights.sum(axis, keepdims=keepdims)
        mean = (a * weights).sum(axis, keepdims=keepdims) / total
    return (mean, full(mean.shape, total, mean.dtype)) if returned else mean


def _observation_weights(weights: Array, name: str, count: Any) -> Array:
    if not _fits(weights.shape, (count,)):
        raise ShapeError(f"{name} of shape {weights.shape} do not fit {count} observations")
    require(~(weights < 0), f"{name} cannot be negative")
    if name == "fweights":
        require(weights == np.round(weights), "fweights must be whole numbers")
    return cast(weights, float)


@implements(np.cov)
def cov(
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array | None = None,
    aweights: Array | None = None,
    *,
    dtype: npt.DTypeLike | None = None,
) -> Array:
    given = [m] if y is None else [m, y]
    if any(part.ndim > 2 for part in given):
        raise ShapeError("a covariance takes arrays of at most two dimensions")
    dtype = result_type(*given, np.float64) if dtype is None else dtype
    x, *others = (np.atleast_2d(cast(part, dtype)) for part in given)
    # NumPy 2.2 began to read a single row as one observation of many variables.
    single_row_stays = m.ndim < 2 or (x.shape[0] == 1 and np.lib.NumpyVersion(np.__version__) < "2.2.0")
    x = x if rowvar or single_row_stays else x.T
    if others:
        x = np.concatenate([x, others[0] if rowvar or others[0].shape[0] == 1 else others[0].T])
    ddof = int(not bias) if ddof is None else ddof

    weights, free = None, asarray(x.shape[1] - ddof)
    if fweights is not None:
        weights = _observation_weights(fweights, "fweights", x.shape[1])
        free = weights.sum() - ddof
    if aweights is not None:
        aweights = _observation_weights(aweights, "aweights", x.shape[1])
        weights = aweights if weights is None else weights * aweights
        free = weights.sum() - ddof * np.sum(weights * aweights) / weights.sum()
    centred = cast(x - average(x, 1, weights, keepdims=True), dtype)
    products = centred @ (centred if weights is None else centred * weights).T.conj()
    result = cast(products / np.maximum(free, 0), products.dtype)
    return result.reshape(()) if result.shape == (1, 1) else result


def _within_one(x: Array) -> Array:
    """Only rounding takes a correlation past 1, so the clip must not touch its derivatives."""
    return x + STOP_GRADIENT(np.clip(x, -1, 1) - x)


@implements(np.corrcoef)
def corrcoef(x: Array, y: Array | None = None, rowvar: bool = True, *, dtype: npt.DTypeLike | None = None) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return COMPLEX(_within_one(c.real), _within_one(c.imag)) if c.dtype.kind == "c" else _within_one(c)
