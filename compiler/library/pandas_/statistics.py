"""Methods that sum up rows or columns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.pandas_.moving import aligned, moved
from gradfuse.compiler.library.pandas_.structure import (
    Column,
    Frame,
    Table,
    as_axis,
    as_table,
    decided,
    gaps_of,
    is_numeric,
    method,
    refusal,
)
from gradfuse.compiler.tracing.define import asarray, inexact
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import Labels


def _count(x: Array, axis: int | None) -> Array:
    return np.sum(~np.isnan(x), axis)


def _shape_of(power: int, x: Array, axis: int | None) -> Array:
    """The skewness or the excess kurtosis, each corrected for bias."""
    n, centred = _count(x, axis), x - np.nanmean(x, axis, keepdims=True)
    second, higher = np.nanmean(centred**2, axis), np.nanmean(centred**power, axis)
    ratio = higher / second ** (power / 2)
    skew = power == 3
    found = (
        np.sqrt(n * (n - 1)) / (n - 2) * ratio if skew else ((n + 1) * (ratio - 3) + 6) * (n - 1) / (n - 2) / (n - 3)
    )
    return np.where(n < power, np.nan, np.where(second == 0, 0, found))


def _at_least(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axis: int | None, min_count: int = 0) -> Array:
        return np.where(_count(x, axis) < min_count, np.nan, function(x, axis))[()] if min_count else function(x, axis)

    return reduce


# Each takes (x, axis, **options), and skips NaN.
REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": _at_least(np.nansum),
    "prod": _at_least(np.nanprod),
    "mean": lambda x, axis: np.nanmean(x, axis),
    "median": lambda x, axis: np.nanmedian(x, axis),
    "min": lambda x, axis: np.nanmin(x, axis),
    "max": lambda x, axis: np.nanmax(x, axis),
    "argmin": lambda x, axis: np.nanargmin(x, axis),
    "argmax": lambda x, axis: np.nanargmax(x, axis),
    "var": lambda x, axis, ddof=1: np.nanvar(x, axis, ddof=ddof),
    "std": lambda x, axis, ddof=1: np.nanstd(x, axis, ddof=ddof),
    "sem": lambda x, axis, ddof=1: np.nanstd(x, axis, ddof=ddof) / np.sqrt(_count(x, axis)),
    "skew": functools.partial(_shape_of, 3),
    "kurt": functools.partial(_shape_of, 4),
    "kurtosis": functools.partial(_shape_of, 4),
    "quantile": lambda x, axis, q=0.5, interpolation="linear": np.nanquantile(x, q, axis, method=interpolation),
    "any": lambda x, axis: np.any((x != 0) & (x == x), axis),
    "all": lambda x, axis: np.all(x, axis),
    "count": _count,
}


def _numeric(self: Any, only: bool) -> Any:
    if not only or not isinstance(self, Frame):
        return self
    return self.chosen([j for j, part in enumerate(self.parts) if is_numeric(part)])


def _reduce(name: str, self: Table, axis: Any = 0, skipna: bool = True, numeric_only: bool = False, **rest: Any) -> Any:
    if name == "count" and isinstance(self, Frame) and not numeric_only:
        return self.notna().sum(axis)
    self = _numeric(self, numeric_only)
    options = {key: value for key, value in rest.items() if value is not None and key != "keepdims"}
    if name in ("std", "var") and "ddof" not in options:
        self.labels.need_series()
    x, along = self.array, None if axis is None else as_axis(self, axis)
    if not skipna and name in ("sum", "prod", "mean", "min", "max"):
        result = getattr(np, name)(x, along)
    else:
        result = REDUCTIONS[name](x, along, **options)
        result = result if skipna else np.where(np.isnan(x).any(along), np.nan, result)[()]
    if self.ndim == 1 or along is None:
        return result
    return Column(result, self.labels if along else Labels(self.columns))


for _name in REDUCTIONS.keys() - {"quantile"}:
    method(_name)(functools.partial(_reduce, _name))


@method()
def quantile(
    self: Table, q: Any = 0.5, axis: Any = 0, numeric_only: bool = False, interpolation: str = "linear"
) -> Any:
    each = functools.partial(_reduce, "quantile", self, axis, True, numeric_only, interpolation=interpolation)
    return _listed(self, list(q), [each(q=one) for one in q]) if np.ndim(q) else each(q=q)


def _listed(self: Table, names: list[Any], results: list[Any]) -> Any:
    """Several reductions of one table, as the rows of another."""
    if self.ndim == 1:
        return Column(asarray(results), Labels(pd.Index(names)), self.name)
    return moved(lambda rows: pd.concat(rows, axis=1, keys=names).T, results)


@method("agg", "aggregate")
def aggregate(self: Table, func: Any, **options: Any) -> Any:
    if isinstance(func, dict):
        results = {name: (self[name] if self.ndim > 1 else self).agg(how) for name, how in func.items()}
        return moved(pd.DataFrame if any(isinstance(how, list) for how in func.values()) else pd.Series, results)
    if isinstance(func, list | tuple):
        return _listed(self, [getattr(how, "__name__", how) for how in func], [aggregate(self, how) for how in func])
    if isinstance(func, str):
        return getattr(self, func)(**options)
    return hooks.route(func)(self, **options) if self.ndim == 1 else self.apply(func, **options)


@method()
def describe(self: Table) -> Any:
    self = _numeric(self, True)
    quartiles = [self.quantile(q) for q in (0.25, 0.5, 0.75)]
    results = [self.count(), self.mean(), self.std(), self.min(), *quartiles, self.max()]
    return _listed(self, ["count", "mean", "std", "min", "25%", "50%", "75%", "max"], results)


def _label_of(name: str, self: Table, axis: Any = 0) -> Any:
    along = as_axis(self, axis)
    labels = self.axes[along][decided(REDUCTIONS[name](self.array, along))[()]]
    return labels if self.ndim == 1 else pd.Series(labels, self.axes[1 - along])


method("idxmin")(functools.partial(_label_of, "argmin"))
method("idxmax")(functools.partial(_label_of, "argmax"))


def _pairwise(x: Array, scaled: bool, least: int | None, ddof: int) -> Array:
    """The covariances or the correlations of columns, each over the rows that both have."""
    if (gaps := gaps_of(x := inexact(x))) is None:
        found = np.corrcoef(x, rowvar=False) if scaled else np.cov(x, rowvar=False, ddof=ddof)
        return found.reshape(x.shape[1], -1) * (1 if len(x) >= (least or 1) else np.nan)
    present, z = (~gaps).astype(x.dtype), np.where(gaps, 0, x - np.nanmean(x, 0))
    counts, sums = present.T @ present, z.T @ present
    products, squares = z.T @ z - sums * sums.T / counts, (z**2).T @ present - sums**2 / counts
    found = products / (np.sqrt(squares * squares.T) if scaled else counts - ddof)
    return np.where(counts < max(least or 1, 2), np.nan, found)


def _related(self: Table, other: Any, scaled: bool, least: int | None, ddof: int, numeric_only: bool) -> Any:
    if isinstance(self, Column):
        pair = aligned(self, as_table(other), join="inner")
        return _pairwise(np.stack([column.array for column in pair], axis=1), scaled, least, ddof)[0, 1]
    self = _numeric(self, numeric_only)
    if ddof != 1 and gaps_of(self.array) is not None:  # pandas then ignores it
        ddof = 1
    return Frame(_pairwise(self.array, scaled, least, ddof), Labels(self.columns), self.columns)


@method()
def cov(self: Table, other: Any = None, *, min_periods: Any = None, ddof: int = 1, numeric_only: bool = False) -> Any:
    return _related(self, other, False, min_periods if self.ndim == 1 or other is None else other, ddof, numeric_only)


@method()
def corr(self: Table, *args: Any, method: str = "pearson", min_periods: int = 1, **options: Any) -> Any:
    other = options.pop("other", args[0] if args else None) if self.ndim == 1 else None
    if (*args[2 - self.ndim :], method)[0] != "pearson":
        raise refusal("a correlation of ranks")
    return _related(self, other, True, min_periods, 1, options.get("numeric_only", False))


method("autocorr")(lambda self, lag=1: self.corr(self.shift(lag)))


@method()
def corrwith(self: Frame, other: Any) -> Any:
    names = [name for name in self.columns if other.ndim == 1 or name in other.columns]
    found = {name: as_table(self[name]).corr(other if other.ndim == 1 else other[name]) for name in names}
    return moved(pd.Series, found).reindex(self.columns if other.ndim == 1 else self.columns.union(other.columns))
