"""`rolling`, `expanding` and `ewm`, of a table or of each of its groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.pandas_.groups import WINDOWS, Deferring, Grouped
from gradfuse.compiler.library.pandas_.ranges import Groups, Ranges, recurrence, taken
from gradfuse.compiler.library.pandas_.structure import Table, as_table, gaps_of, method
from gradfuse.compiler.tracing.define import is_traced

_STATISTICS = frozenset("sum mean min max var std median quantile skew kurt".split())


class Windowed(Deferring):
    """`make(plain, **changes)` takes options that replace the user's."""

    def __init__(self, owner: Table | Grouped, name: str, options: dict[str, Any]) -> None:
        self._owner, self._name, self._options = owner, name, options
        self._grouping: Callable[[Any], Any] = owner._make if isinstance(owner, Grouped) else lambda plain: plain
        whole, chosen = (owner._table, owner._chosen) if isinstance(owner, Grouped) else (owner, None)
        super().__init__(whole, self._window, chosen)

    def _window(self, plain: Any) -> Any:
        return getattr(self._grouping(plain), self._name)(**self._options)

    @functools.cached_property
    def _groups(self) -> Groups:
        return self._owner.members if isinstance(self._owner, Grouped) else Groups(np.zeros(len(self._table), int), 1)

    def _ranges(self, name: str, options: dict[str, Any]) -> Ranges:
        """pandas finds the first and the last row of each window."""
        windows = self.over(self._groups.ranks(), lambda plain: getattr(self._grouping(plain), name)(**options))
        first, last = (found.to_numpy(float) for found in (windows.min(), windows.max()))
        return Ranges(np.nan_to_num(first).astype(int), np.nan_to_num(last + 1).astype(int), self._groups.order)


class Rolling(Windowed):
    def __getattr__(self, name: str) -> Any:
        if name in ("count", "apply", "first", "last"):
            return functools.partial(self.moved, name, gaps=True)
        return functools.partial(self._statistic, name) if name in _STATISTICS else super().__getattr__(name)

    def _statistic(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ranges, options = self._ranges(self._name, self._options | {"min_periods": 0}), self.options(name, args, kwargs)
        if (least := self._options.get("min_periods")) is None:
            least = window if isinstance(window := self._options.get("window"), int | np.integer) else 1

        def compute(x: Array) -> Array:  # an infinite value counts as a missing one here
            return ranges.reduced(name, x, gaps_of(x, ~np.isfinite(x)), int(least), **options)

        return self.computed(compute, name, *args, **kwargs)

    def _paired(self, other: Any, scaled: bool, ddof: int) -> Any:
        """From the variances of the sum and the difference, over the rows that both have."""
        if other is None or isinstance(self._owner, Grouped) or other.ndim > self._table.ndim:
            raise unhandled("rolling.cov", "groups, or no other column")
        mine, theirs = self._table.add(0 * other, axis=0), (0 * self._table).add(other, axis=0)

        def variance(table: Table) -> Any:
            return Rolling(as_table(table), self._name, self._options).var(ddof=ddof)

        found = (variance(mine + theirs) - variance(mine - theirs)) / 4
        return found / (variance(mine) * variance(theirs)) ** 0.5 if scaled else found

    def cov(self, other: Any = None, ddof: int = 1) -> Any:
        return self._paired(other, False, ddof)

    def corr(self, other: Any = None, ddof: int = 1) -> Any:
        return self._paired(other, True, ddof)


_SMOOTHING: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {  # each one's alpha, and its valid values
    "com": (lambda com: 1 / (1 + com), lambda com: com >= 0),
    "span": (lambda span: 2 / (span + 1), lambda span: span >= 1),
    "halflife": (lambda halflife: -np.expm1(np.log(0.5) / halflife), lambda halflife: halflife > 0),
    "alpha": (lambda alpha: alpha, lambda alpha: (alpha > 0) & (alpha <= 1)),
}


class Exponential(Windowed):
    def __init__(self, owner: Table | Grouped, options: dict[str, Any]) -> None:
        given = {name: value for name in _SMOOTHING if (value := options.get(name)) is not None}
        super().__init__(owner, "ewm", options | {name: 1.0 for name, value in given.items() if is_traced(value)})
        self._is_traced = is_traced(list(given.values()))
        self.over(np.zeros(len(self._table)))  # pandas checks the options
        name, value = given.popitem()
        self._clock = np.arange(len(self._groups.order), dtype=float)
        if (times := options.get("times")) is not None:
            times = pd.DatetimeIndex(times)[self._groups.order]
            self._clock, self._alpha = np.asarray((times - times[0]) / pd.Timedelta(value)), 0.5
        else:
            require(_SMOOTHING[name][1](value), f"{name} is out of range")
            self._alpha = _SMOOTHING[name][0](value if is_traced(value) else float(value))

    def _weights(self, gaps: Array | None, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """For each row: how much of the past's weight it keeps, its own weight, and how many values there have been."""
        groups, options, alpha = self._groups, self._options, self._alpha
        rows = np.arange(shape[0])[:, None]
        start = np.repeat(groups.start, groups.end - groups.start)[:, None]
        adjusts, is_even = options.get("adjust", True), options.get("times") is None
        if gaps is None and is_even and len(groups.start) == 1:
            return 1 - alpha, np.ones((shape[0], 1)) if adjusts else np.where(rows == 0, 1, alpha), rows + 1
        present = np.ones((shape[0], 1), bool) if gaps is None else ~gaps
        last = np.maximum.accumulate(np.where(present, rows, -1))
        last = np.concatenate([last[:1] * 0 - 1, last[:-1]])
        since = self._clock[:, None] - self._clock[rows - 1 if options.get("ignore_na") else last]
        past = np.where(last >= start, (1 - alpha) ** np.maximum(since, 0), 0)
        if not adjusts and is_even:
            # With this one alpha, some releases let a value make up for all the weight that has been lost.
            makes_up = pd.Series([0, np.nan, 1]).ewm(1, adjust=False).mean().iloc[-1] == 0.75
            past = past / (past + np.where(makes_up & (alpha == 0.5), 1 - past, alpha))
        counts = np.cumsum(present, 0)
        counts = counts - np.take_along_axis(counts - present, np.broadcast_to(start, counts.shape), 0)
        return np.where(present, past, 1.0 * (rows > start)), present * (1.0 if adjusts else 1 - past), counts

    def _statistic(self, name: str, bias: bool, x: Array) -> Array:
        x = taken(x, self._groups.order)
        gaps = gaps_of(x, ~np.isfinite(x))
        decay, own, counts = self._weights(gaps, x.shape)
        x = x if gaps is None else np.where(gaps, 0, x)
        least = max(self._options.get("min_periods") or 0, 1)
        weight = np.where(counts > 0, recurrence(decay, own), 1)
        found = mean = recurrence(decay, own * x) / weight
        if name != "mean":
            before = np.concatenate([mean[:1], mean[:-1]])
            found = recurrence(decay, np.where(counts > 1, own * (x - before) * (x - mean), 0)) / weight
            if not bias:
                found, least = found / (1 - recurrence(decay**2, own**2) / weight**2), max(least, 2)
            found = np.where(found > 0, np.sqrt(found), 0) if name == "std" else found
        return taken(np.where(counts >= least, found, np.nan), self._ranges("expanding", {}).end - 1)

    def mean(self, numeric_only: bool = False) -> Any:
        return self.computed(functools.partial(self._statistic, "mean", True), "mean", numeric_only)

    def var(self, bias: bool = False, numeric_only: bool = False) -> Any:
        return self.computed(functools.partial(self._statistic, "var", bias), "var", bias, numeric_only)

    def std(self, bias: bool = False, numeric_only: bool = False) -> Any:
        return self.computed(functools.partial(self._statistic, "std", bias), "std", bias, numeric_only)


def _rolling(owner: Table | Grouped, window: Any, min_periods: Any = None, center: bool = False, **options: Any) -> Any:
    if options.get("win_type"):
        raise unhandled("rolling", "win_type=")
    return Rolling(owner, "rolling", options | {"window": window, "min_periods": min_periods, "center": center})


WINDOWS.update(
    rolling=_rolling,
    expanding=lambda owner, min_periods=1: Rolling(owner, "expanding", {"min_periods": min_periods}),
    ewm=lambda owner, com=None, span=None, **options: Exponential(owner, options | {"com": com, "span": span}),
)
for _name, _make in WINDOWS.items():
    method(_name)(_make)
