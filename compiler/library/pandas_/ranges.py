"""Statistics of runs of rows, which is what groups and windows both are. An array here has a row for each label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.pandas_.statistics import REDUCTIONS
from gradfuse.compiler.tracing.define import asarray, full

State = Sequence[Array]
_EXTREMES = {"min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


def taken(x: Array, places: Any) -> Array:
    """`x[places]`, as a slice if that will do."""
    is_run = len(places) and (np.diff(places) == 1).all()
    return x[places[0] : places[-1] + 1] if is_run else x[places]


def _pooled(a: State, b: State) -> State:
    """The count, the mean and the sum of squared deviations of two samples together."""
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / np.maximum(count, 1)
    return count, a[1] + gap * share, a[2] + b[2] + gap**2 * (a[0] * share)


class Ranges:
    """The rows from each `start` up to its `end`, once the rows have been put in `order`."""

    def __init__(self, start: Any, end: Any, order: Any) -> None:
        self.start, self.end, self.order = start, end, order

    def folded(self, rows: State, combine: Callable[[State, State], State], neutral: Sequence[float]) -> State:
        """Each range is made of blocks whose lengths are powers of two, so nothing is subtracted, or summed often."""
        blocks: State = [taken(x, self.order) for x in rows]
        lengths, place, found = self.end - self.start, self.start, None
        for width in 1 << np.arange(int(lengths.max(initial=1)).bit_length()):
            if width > 1:
                blocks = combine([x[: -width // 2] for x in blocks], [x[width // 2 :] for x in blocks])
            if (has := lengths & width > 0).any() or found is None:
                pieces: State = [taken(x, np.minimum(place, len(x) - 1)) for x in blocks]
                pieces = pieces if has.all() else [np.where(has[:, None], x, e) for x, e in zip(pieces, neutral)]
                found, place = pieces if found is None else combine(found, pieces), place + width * has
        assert found is not None
        return found

    def joined(self, x: Array, ufunc: np.ufunc, neutral: float) -> Array:
        return self.folded([x], lambda a, b: [ufunc(a[0], b[0])], [neutral])[0]

    def total(self, x: Array) -> Array:
        return self.joined(x, np.add, 0)

    def count(self, x: Array, gaps: Array | None) -> Array:
        return (self.end - self.start)[:, None].astype(x.dtype) if gaps is None else self.total((~gaps).astype(x.dtype))

    def squares(self, x: Array, gaps: Array | None) -> Array:
        """The sum of squared deviations from the mean. `x` is 0 in the gaps."""
        ones = np.ones((len(x), 1), x.dtype)
        return self.folded([ones if gaps is None else (~gaps).astype(x.dtype), x, 0 * ones], _pooled, [0, 0, 0])[2]

    def _padded(self, x: Array) -> Array:
        """Each range along the second axis, with NaN past its end."""
        places = self.start[:, None] + np.arange((self.end - self.start).max(initial=1))
        inside = places < self.end[:, None]
        return np.where(inside[..., None], x[self.order[np.where(inside, places, 0)]], np.nan)

    def reduced(self, name: str, x: Array, gaps: Array | None, least: int = 0, **options: Any) -> Array:
        """NaN where there are fewer than `least` values."""

        def filled(value: float) -> Array:
            return x if gaps is None else np.where(gaps, value, x)

        count = self.count(x, gaps)
        if name in ("sum", "mean"):
            found = self.total(filled(0)) if name == "sum" else self.total(filled(0)) / np.maximum(count, 1)
            least = max(least, options.get("min_count", 0), name == "mean")
        elif name in _EXTREMES:
            found, least = self.joined(filled(_EXTREMES[name][1]), *_EXTREMES[name]), max(least, 1)
        elif name in ("var", "std", "sem"):
            ddof = options.get("ddof", 1)
            found, least = self.squares(filled(0), gaps) / np.maximum(count - ddof, 1), max(least, ddof + 1)
            if name != "var":  # with the slope of np.std where all the values are equal
                found = np.where(found > 0, np.sqrt(found / (count if name == "sem" else 1)), 0)
        else:
            found = REDUCTIONS[name](self._padded(filled(np.nan)), 1, **options)
        return found if gaps is None and (count >= least).all() else np.where(count >= least, found, np.nan)


class Groups(Ranges):
    """`codes` has the group of each row, or -1 for one in none."""

    def __init__(self, codes: Any, count: int) -> None:
        self.codes, sizes = codes, np.bincount(codes[codes >= 0], minlength=count)
        end = np.cumsum(sizes)
        super().__init__(end - sizes, end, np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :])

    def total(self, x: Array) -> Array:
        count = len(self.start)
        sums = full((count + 1, x.shape[1]), 0, x.dtype)
        np.add.at(sums, np.where(self.codes < 0, count, self.codes), asarray(x))
        return sums[:count]

    def squares(self, x: Array, gaps: Array | None) -> Array:
        deviations = x - (self.total(x) / np.maximum(self.count(x, gaps), 1))[self.codes]
        return self.total((deviations if gaps is None else np.where(gaps, 0, deviations)) ** 2)

    def spread(self, x: Array) -> Array:
        """For each row, what its group has."""
        return self.blanked(x[self.codes])

    def blanked(self, x: Array) -> Array:
        return np.where((self.codes < 0)[:, None], np.nan, x) if (self.codes < 0).any() else x

    def ranks(self) -> Any:
        """Where each row stands, once they are in order."""
        ranks = np.zeros(len(self.codes), int)
        ranks[self.order] = np.arange(len(self.order))
        return ranks

    def so_far(self) -> Ranges:
        """For each row, its group up to and with it."""
        return Ranges(self.start[np.maximum(self.codes, 0)] * (self.codes >= 0), self.ranks() + 1, self.order)


def recurrence(decay: Array, x: Array) -> Array:
    """`y[t] = decay[t] * y[t - 1] + x[t]`, in as many steps as the length has bits. `decay` may be one number."""
    for width in 1 << np.arange((len(x) - 1).bit_length()):
        if not np.ndim(decay) and isinstance(decay, float) and decay == 0:
            break
        later = decay[width:] if np.ndim(decay) else decay
        x = np.concatenate([x[:width], x[width:] + later * x[:-width]])
        decay = np.concatenate([decay[:width], later * decay[:-width]]) if np.ndim(decay) else decay * decay
    return x
