"""Medians and quantiles. Equal values share the gradient of the rank that falls among them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.numpy_.moments import aligned_weights
from gradfuse.compiler.ops.order import ARGSORT, EVEN_TIES
from gradfuse.compiler.ops.reduce import kept_shape
from gradfuse.compiler.tracing.define import Operand, as_axes, asarray, cast, full, implements, inexact
from gradfuse.compiler.tracing.kinds import outcome

# Hyndman and Fan's alpha and beta, for the methods that interpolate.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _closest_observation(n: Any, q: Array) -> Array:
    rank = n * q - 1 - 0.5
    return np.floor(rank) + (rank % 2 != 1)


# The rank of quantile q among n values. A rank that is not whole lies between two of them.
_PICKING: dict[str, Callable[[Any, Array], Array]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": _closest_observation,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_BLENDING: dict[str, Callable[[Any, Array], Array]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: 0.5 * (np.ceil(n * q - 1) + np.floor(n * q - 1) + 1),
    **{
        name: functools.partial(lambda alpha, beta, n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1, *constants)
        for name, constants in _CONTINUOUS.items()
    },
}


class Sample:
    """The values along some axes, in order along the last one. Ranks have shape (..., number of ranks)."""

    def __init__(self, a: Array, axis: AxisLike, skip_nan: bool) -> None:
        self.shape, self.axes = a.shape, tuple(sorted(as_axes(axis, a.ndim)))
        self.batch = tuple(size for i, size in enumerate(a.shape) if i not in self.axes)
        rows = self.rows(a)
        self.count, self.broken = rows.shape[-1], None
        if a.dtype.kind in "fc":
            missing = np.isnan(rows)
            if skip_nan:
                rows, self.count = np.where(missing, np.nan, rows), np.sum(~missing, -1, keepdims=True)
            else:
                self.broken = missing.any(-1, keepdims=True)
        self.order = ARGSORT(rows)
        self.values = EVEN_TIES(np.take_along_axis(rows, self.order, -1))
        if a.dtype.kind in "fc" and (a.size == 0 or isinstance(rows.shape[-1], sizes.Size)):  # rank 0 of nothing
            self.values = np.concatenate([self.values, full((*self.batch, 1), np.nan, a.dtype)], -1)
        self.last = (
            sizes.larger(self.count - 1, 0)
            if isinstance(self.count, int | sizes.Size)
            else np.maximum(self.count - 1, 0)
        )

    def rows(self, a: Array) -> Array:
        moved = np.moveaxis(a, self.axes, range(len(self.batch), a.ndim))
        return moved.reshape((*self.batch, sizes.count(self.shape[i] for i in self.axes)))

    def at(self, ranks: Array) -> Array:
        ranks = cast(asarray(ranks), np.intp)
        return np.take_along_axis(self.values, ranks, -1) if ranks.ndim > 1 else self.values[..., ranks.reshape(-1)]

    def finished(self, result: Array, leading: sizes.Shape, keepdims: bool) -> Array:
        result = result if self.broken is None else np.where(self.broken, np.nan, result)
        shape = kept_shape(self.shape, self.axes) if keepdims else self.batch
        return np.moveaxis(result, -1, 0).reshape((*leading, *shape))


def _median(function: Any, skip_nan: bool) -> None:
    @implements(function)
    def median(a: Array, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
        sample = Sample(inexact(a), axis, skip_nan)
        low, high = sample.last // 2, (sample.last + 1) // 2
        result = sample.at(low)
        if not isinstance(low, int):
            result = np.where(asarray(low) == high, result, (result + sample.at(high)) / 2)
        elif low != high:
            result = (result + sample.at(high)) / 2
        return sample.finished(result, (), keepdims)


def _weighted_ranks(sample: Sample, q: Array, weights: Array) -> Array:
    require(np.isfinite(weights) & (weights >= 0), "the weights of a quantile must be finite and not negative")
    totals = np.take_along_axis(sample.rows(weights), sample.order, -1).cumsum(-1, np.float64)
    total = totals.max(-1, keepdims=True, initial=0)
    require((total > 0) | (asarray(sample.count) == 0), "the weights of a quantile must not all be zero")
    cdf = cast(totals / total, q.dtype)[..., None, :]
    skips = bool(np.quantile([0, 1], 0, method="inverted_cdf", weights=[0, 1]))  # NumPy 2.1 does not
    return np.sum((cdf < q[:, None]) | ((cdf == 0) & skips), -1)


def _blended(sample: Sample, ranks: Array, last: Array, dtype: npt.DTypeLike) -> Array:
    # Not np.clip, which would halve the slope in q at either end.
    ranks = np.where(ranks < 0, 0, np.where(ranks > last, last, ranks))
    low = np.minimum(np.floor(ranks), np.maximum(last - 1, 0))  # at the top, the slope in q is the last interval's
    a, b = cast(sample.at(low), dtype), cast(sample.at(np.minimum(low + 1, last)), dtype)
    fraction = cast(ranks - low, dtype)
    # An infinite neighbour that has no weight must not turn the result into NaN.
    a, b = np.where((fraction == 1) & np.isinf(a), b, a), np.where((fraction == 0) & np.isinf(b), a, b)
    # From the nearer end, as NumPy does, so that each end is met exactly.
    return np.where(fraction < 0.5, a + (b - a) * fraction, b - (b - a) * (1 - fraction))


def _quantile(function: Any, whole: int, skip_nan: bool) -> None:
    @implements(function)
    def quantile(
        a: Array,
        q: Operand,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Array | None = None,
    ) -> Array:
        if a.dtype.kind == "c":
            raise BadTypeError("complex values have no quantiles", "Take the real part or the modulus.")
        if method not in _PICKING | _BLENDING or (weights is not None and method != "inverted_cdf"):
            what = f"method={method!r}" + ("" if weights is None else " with weights")
            raise ShapeError(f"np.{function.__name__} has no {what}", "Check the method's name.")
        # The result's dtype differs between versions of NumPy, so ask this one.
        zero = np.zeros((1,) * q.ndim, q.dtype)
        options = {} if weights is None else {"weights": np.ones((2, 2))}
        probe = functools.partial(function, np.ones((2, 2), a.dtype), axis=None if axis is None else 0, method=method)
        dtype = outcome(lambda weak: probe(zero.item() if weak else zero, **options).dtype, q.weak)
        method = "lower" if method == "linear" and whole == 1 and q.dtype.kind != "f" else method  # 0 or 1
        fractions = inexact(q).reshape(-1)
        fractions = fractions if whole == 1 else fractions / whole
        require((fractions >= 0) & (fractions <= 1), f"q must lie between 0 and {whole}")

        sample = Sample(a, axis, skip_nan)
        count, last = (cast(asarray(n), fractions.dtype) for n in (sample.count, sample.last))
        if weights is not None:
            weights = np.broadcast_to(aligned_weights(weights, a, axis), a.shape)
            ranks = _weighted_ranks(sample, fractions, np.where(np.isnan(a), 0, weights) if skip_nan else weights)
            result = sample.at(np.minimum(ranks, last))
        elif method in _PICKING:
            result = sample.at(np.clip(_PICKING[method](count, fractions), 0, last))
        else:
            result = _blended(sample, _BLENDING[method](count, fractions), last, np.result_type(dtype, 1.0))
        return cast(sample.finished(result, q.shape, keepdims), dtype)


_median(np.median, skip_nan=False)
_median(np.nanmedian, skip_nan=True)
_quantile(np.quantile, 1, skip_nan=False)
_quantile(np.nanquantile, 1, skip_nan=True)
_quantile(np.percentile, 100, skip_nan=False)
_quantile(np.nanpercentile, 100, skip_nan=True)
