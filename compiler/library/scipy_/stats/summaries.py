"""Descriptive statistics."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import special, stats

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.tracing.define import as_axes, asarray, cast, concrete, implements, inexact, promote


def _sample(a: Array, function: str, nan_policy: str) -> Array:
    if nan_policy != "propagate":
        raise unhandled(f"scipy.stats.{function}", f"nan_policy={nan_policy!r}")
    if a.dtype.kind == "c":
        raise unhandled(f"scipy.stats.{function}", "complex values")
    return np.atleast_1d(inexact(a))


def _count(a: Array, axis: AxisLike) -> Array:
    return asarray(sizes.count(a.shape[i] for i in as_axes(axis, a.ndim)), a.dtype)


def _reduced(result: Array, axis: AxisLike, keepdims: bool) -> Array:
    return result if keepdims else np.squeeze(result, as_axes(axis, result.ndim))


def _standard_moment(a: Array, order: int, axis: AxisLike) -> Array:
    """NaN where the spread is no more than rounding."""
    mean = a.mean(axis, keepdims=True)
    variance, moment = (((a - mean) ** power).mean(axis, keepdims=True) for power in (2, order))
    return np.where(variance <= (np.finfo(a.dtype).eps * mean) ** 2, np.nan, moment / variance ** (order / 2))


def _average(a: Array, axis: AxisLike, weights: Array | None, keepdims: bool) -> Array:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    a, weights = np.broadcast_arrays(*promote(a, weights))
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def _normalised(p: Array, axis: AxisLike) -> Array:
    total = p.sum(axis, keepdims=True)
    # The entropy's slope at a 0 is infinite, and must not reach the other elements through the total.
    return p / np.where(p == 0, STOP_GRADIENT(total), total)


@implements(stats.entropy)
def entropy(
    pk: Array,
    qk: Array | None = None,
    base: Any = None,
    axis: AxisLike = 0,
    *,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Array:
    pk = _sample(pk, "entropy", nan_policy)
    if qk is None:
        terms = special.entr(_normalised(pk, axis))
    else:
        terms = special.rel_entr(*[_normalised(p, axis) for p in np.broadcast_arrays(*promote(pk, qk))])
    total = terms.sum(axis, keepdims=keepdims)
    return total if base is None else total / math.log(concrete(base, "the base of entropy"))


@implements(stats.zscore)
def zscore(a: Array, axis: AxisLike = 0, ddof: Any = 0, nan_policy: str = "propagate") -> Array:
    a = _sample(a, "zscore", nan_policy)
    mean, spread = a.mean(axis, keepdims=True), a.std(axis, ddof=ddof, keepdims=True)
    return np.where(spread <= abs(np.finfo(a.dtype).eps * mean), np.nan, (a - mean) / spread)


@implements(stats.skew)
def skew(
    a: Array, axis: AxisLike = 0, bias: bool = True, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Array:
    a = _sample(a, "skew", nan_policy)
    result, n = _standard_moment(a, 3, axis), _count(a, axis)
    return _reduced(result if bias else result * np.where(n > 2, np.sqrt((n - 1) * n) / (n - 2), 1), axis, keepdims)


@implements(stats.kurtosis)
def kurtosis(
    a: Array,
    axis: AxisLike = 0,
    fisher: bool = True,
    bias: bool = True,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Array:
    a = _sample(a, "kurtosis", nan_policy)
    result, n = _standard_moment(a, 4, axis), _count(a, axis)
    if not bias:
        result = np.where(n > 3, ((n * n - 1) * result - 3 * (n - 1) ** 2) / (n - 2) / (n - 3) + 3, result)
    return _reduced(result - 3 if fisher else result, axis, keepdims)


@implements(stats.moment)
def moment(
    a: Array,
    order: Any = 1,
    axis: AxisLike = 0,
    nan_policy: str = "propagate",
    *,
    center: Array | None = None,
    keepdims: bool = False,
) -> Array:
    a, order = _sample(a, "moment", nan_policy), concrete(order, "the order of a moment")
    if np.ndim(order):
        stacked = np.stack([moment(a, one, axis, center=center, keepdims=keepdims) for one in order])
        return cast(stacked, stats.moment(np.arange(3).astype(a.dtype), [2, 3]).dtype)  # it varies with the version
    if order != int(order) or order < 0:
        raise unhandled("scipy.stats.moment", "an order that is not a count")
    centred = a - (a.mean(axis, keepdims=True) if center is None else cast(center, a.dtype))
    return (0 * centred if order == 1 and center is None else centred ** int(order)).mean(axis, keepdims=keepdims)


@implements(stats.sem)
def sem(a: Array, axis: AxisLike = 0, ddof: Any = 1, nan_policy: str = "propagate", *, keepdims: bool = False) -> Array:
    a = _sample(a, "sem", nan_policy)
    return a.std(axis, ddof=ddof, keepdims=keepdims) / np.sqrt(_count(a, axis))


@implements(stats.gmean)
def gmean(
    a: Array,
    axis: AxisLike = 0,
    dtype: npt.DTypeLike | None = None,
    weights: Any = None,
    *,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Array:
    a, weights = _sample(asarray(a, dtype), "gmean", nan_policy), None if weights is None else asarray(weights, dtype)
    return np.exp(_average(np.log(a), axis, weights, keepdims))


@implements(stats.hmean)
def hmean(
    a: Array,
    axis: AxisLike = 0,
    dtype: npt.DTypeLike | None = None,
    *,
    weights: Any = None,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Array:
    a, weights = _sample(asarray(a, dtype), "hmean", nan_policy), None if weights is None else asarray(weights, dtype)
    return 1 / _average(np.where(a < 0, np.nan, 1 / a), axis, weights, keepdims)


class PearsonRResult(NamedTuple):
    statistic: Array
    pvalue: Array

    @property
    def correlation(self) -> Array:
        return self.statistic


@implements(stats.pearsonr)
def pearsonr(x: Array, y: Array, *, alternative: str = "two-sided", axis: AxisLike = 0) -> PearsonRResult:
    x, y = (_sample(v, "pearsonr", "propagate") for v in promote(x, y))
    x, y = (x.ravel(), y.ravel()) if axis is None else (x, y)
    axis = axis or 0
    if x.ndim != y.ndim or x.shape[axis] in (0, 1) or y.shape[axis] in (0, 1):
        raise ShapeError(f"pearsonr cannot correlate shapes {x.shape} and {y.shape} along axis {axis}")
    if alternative not in ("two-sided", "less", "greater"):
        raise unhandled("scipy.stats.pearsonr", f"alternative={alternative!r}")

    def unit(v: Array) -> Array:
        centred = v - v.mean(axis, keepdims=True)
        centred = centred / STOP_GRADIENT(abs(centred)).max(axis, keepdims=True)  # so that no square overflows
        constant = np.ptp(v, axis, keepdims=True) == 0
        return np.where(constant, np.nan, centred / np.sqrt((centred**2).sum(axis, keepdims=True)))

    r, shape = (unit(x) * unit(y)).sum(axis), _count(x, axis) / 2 - 1
    r = np.where(abs(r) > 1, np.sign(r), r)
    lower = {"two-sided": -abs(r), "less": r, "greater": -r}[alternative]
    tail = special.betainc(shape, shape, (1 + lower) / 2) * (2 if alternative == "two-sided" else 1)
    return PearsonRResult(r, np.where((shape == 0) & (r == r), 1, tail))
