"""Methods that move values about and compute nothing. pandas runs them on codes that say which value is which."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.pandas_.structure import (
    PROPERTIES,
    Column,
    Frame,
    Table,
    as_table,
    decided,
    method,
    refusal,
)
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced
from gradfuse.compiler.tracing.python import exposing, hooks
from gradfuse.compiler.tracing.tables import Labels
from gradfuse.compiler.tracing.tracer import Tracer

_FIRST = 7.0 * 2**50  # floats hold each whole number from here on for a long way, and no measurement comes this close
_MOVERS = (
    "add_prefix add_suffix align asfreq at_time between_time drop droplevel filter get head melt pivot reindex "
    "reindex_like rename rename_axis reorder_levels repeat reset_index set_axis set_index sort_index squeeze swaplevel "
    "tail take to_dict to_frame to_period to_timestamp transpose truncate tz_convert tz_localize unstack xs iterrows "
    "itertuples items keys"
)
_OVER_GAPS = "bfill combine_first ffill first_valid_index last_valid_index stack"  # what they do depends on the NaNs


class Codes:
    """With `gaps`, a missing value's code is NaN, and each call checks that the same ones are missing."""

    def __init__(self, gaps: bool = False) -> None:
        self._gaps, self._arrays, self._starts = gaps, list[Array](), [0]

    def _codes(self, array: Array) -> Any:
        shape = tuple(map(operator.index, array.shape))
        codes = _FIRST + self._starts[-1] + np.arange(np.prod(shape), dtype=float).reshape(shape)
        self._arrays.append(fresh(array))
        self._starts.append(self._starts[-1] + np.size(codes))
        return np.where(decided(np.isnan(array)), np.nan, codes) if self._gaps and array.dtype.kind in "fc" else codes

    def encoded(self, value: Any) -> Any:
        """pandas' own object, with a code in place of each traced value."""
        if isinstance(value := exposing.replacement(hooks.latest(value)), Column):
            return pd.Series(self._codes(value.array), value.index, name=value.name)
        if isinstance(value, Frame):
            if value._block is not None:
                return pd.DataFrame(self._codes(value.array), value.index, value.columns)
            parts = (self._codes(part) if isinstance(part, Tracer) else part for part in value.parts)
            return pd.DataFrame(dict(enumerate(parts)), value.index).set_axis(value.columns, axis=1)
        if isinstance(value, dict):
            return {key: self.encoded(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.encoded, value))
        return self._codes(asarray(value))[()] if is_traced(value) else value

    def calling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of the user's functions, for pandas to call."""
        routed = hooks.route(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.encoded(routed(*self.decoded(args), **self.decoded(kwargs)))

        call.__name__ = getattr(function, "__name__", "function")  # which may become a label
        return call

    def _places(self, codes: Any) -> tuple[Any, Any]:
        places = np.asarray(codes, float) - _FIRST
        found = (places >= 0) & (places < self._starts[-1])
        return np.where(found, places, 0).astype(np.intp), found

    def _values(self, codes: Any) -> Any:
        """The traced array that these floats stand for; themselves if none is a code."""
        places, found = self._places(codes)
        if not found.any():
            return codes
        owners = np.searchsorted(self._starts, places, "right") - 1
        used, ranks = np.unique(owners[found], return_inverse=True)
        offsets = np.cumsum([0, *np.diff(self._starts)[used]])
        places[found] += offsets[ranks] - np.take(self._starts, used[ranks])
        arrays = [self._arrays[owner].reshape(-1) for owner in used]
        pool = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        if found.all() and (np.diff(flat := places.ravel()) == 1).all():
            return fresh(pool[flat[0] : flat[-1] + 1].reshape(places.shape))[()]
        picked = pool[np.where(found, places, 0)]
        rest = np.where(found, 0, codes).astype(pool.dtype if pool.dtype.kind in "fc" else float)
        return picked if found.all() else np.where(found, picked, rest)

    def _part(self, series: Any) -> Any:
        if series.dtype == object:  # numbers among text, as in a row
            cells = series.to_numpy(copy=True)
            for position in np.flatnonzero([isinstance(cell, float) for cell in cells]):
                cells[position] = self.decoded(cells[position])
            return pd.array(cells, object)
        found = self._values(series.to_numpy(float, na_value=np.nan)) if series.dtype.kind == "f" else None
        return found if isinstance(found, Tracer) else series.array

    def decoded(self, value: Any) -> Any:
        if isinstance(value, pd.Series | pd.DataFrame):
            return self._table(value)
        if isinstance(value, dict):
            return {key: self.decoded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(self.decoded, value))
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, Iterator):
            return map(self.decoded, value)
        is_float = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype == float)
        return self._values(value) if is_float else value

    def _table(self, value: Any) -> Any:
        for level in (axis.get_level_values(i) for axis in value.axes for i in range(axis.nlevels)):
            if level.dtype.kind == "f" and self._places(level)[1].any():
                raise refusal("making labels of traced floats")
        if value.ndim == 1:
            if isinstance(part := self._part(value), Tracer):
                return Column(part, Labels(value.index), value.name)
            return pd.Series(part, value.index, value.dtype, value.name)
        if value.size and (value.dtypes == np.float64).all() and self._places(value)[1].any(axis=0).all():
            return Frame(self._values(value.to_numpy()), Labels(value.index), value.columns)
        parts = [self._part(series) for _, series in value.items()]
        return Frame(parts, Labels(value.index), value.columns) if any(map(is_traced, parts)) else value


def as_key(value: Any) -> Any:
    """A mask, or what rows are grouped or matched by, as pandas' own. It cannot be traced floats."""
    if type(value) in (list, tuple):
        return type(value)(map(as_key, value))
    if not isinstance(value, Table | Tracer):
        return value
    array = asarray(value)
    if array.dtype.kind in "fc" and not array._trace().is_constant(array.node):
        raise refusal("grouping, matching or labelling rows by traced floats")
    if isinstance(value, Frame):
        return pd.DataFrame(decided(array), value.index, value.columns)
    return pd.Series(decided(array), value.index, name=value.name) if isinstance(value, Column) else decided(array)[()]


def _named(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from _named(value) if isinstance(value, list) else [getattr(value, "key", value)]


def with_keys(frame: Any, *names: object) -> Any:
    """A table in which the columns of these names, if it has them, are plain."""
    for name in _named(names) if isinstance(frame, Frame) else ():
        if isinstance(name, str | int) and name in frame.columns and isinstance(column := frame[name], Column):
            frame = frame.with_part(name, as_key(column).array)
    return frame


def moved(function: Callable[..., Any], /, *args: Any, gaps: bool = False, **kwargs: Any) -> Any:
    """What a function of pandas' gives, if it only moves values."""
    codes = Codes(gaps)
    return codes.decoded(function(*codes.encoded(args), **codes.encoded(kwargs)))


def _mover(name: str, gaps: bool, self: Table, /, *args: Any, **kwargs: Any) -> Any:
    if name == "set_index":
        self, args = with_keys(self, *args[:1], kwargs.get("keys")), as_key(args)
    elif name == "pivot":
        self = with_keys(self, kwargs.get("index"), kwargs.get("columns"))
    return moved(getattr(self.kind, name), self, *args, gaps=gaps, **kwargs)


for _names, _gaps in (_MOVERS, False), (_OVER_GAPS, True):
    for _name in _names.split():
        method(_name)(functools.partial(_mover, _name, _gaps))
PROPERTIES["T"] = lambda self: self if self.ndim == 1 else self.transpose()


@method()
def merge(left: Any, right: Any, how: str = "inner", on: Any = None, **options: Any) -> Any:
    keys = [on, options.get("left_on"), options.get("right_on")]
    if all(key is None for key in keys) and how != "cross" and not options.get("left_index") and right.ndim > 1:
        keys = [name for name in left.columns if name in right.columns]
    return moved(pd.merge, with_keys(left, keys), with_keys(right, keys), how, on, **options)


@method()
def join(self: Frame, other: Any, on: Any = None, *args: Any, **options: Any) -> Any:
    return moved(pd.DataFrame.join, with_keys(self, on), other, on, *args, **options)


def changed(self: Table, change: Callable[..., object], *args: Any, gaps: bool = False, **kwargs: Any) -> Any:
    """Do what a function of pandas' does to its first argument. Returns what that function returns."""
    after, result = moved(lambda plain, *a, **k: (plain, change(plain, *a, **k)), self, *args, gaps=gaps, **kwargs)
    self.become(after)
    return result


for _name in "insert", "pop":
    method(_name)(lambda self, *args, _name=_name, **kwargs: changed(self, getattr(self.kind, _name), *args, **kwargs))
method("update")(lambda self, *args, **kwargs: changed(self, self.kind.update, *args, gaps=True, **kwargs))


def aligned(a: Table, b: Table, axis: int | None = None, join: str = "outer") -> tuple[Any, Any]:
    """Two tables under the same labels. Of a frame and a column, `axis` says which of the frame's are the column's."""
    pairs = [(a.labels, b.labels)]
    if a.ndim != b.ndim:
        frame, column = (a, b) if a.ndim > 1 else (b, a)
        pairs = pairs if axis == 0 else [(Labels(frame.columns), column.labels)]
    elif a.ndim > 1:
        pairs.append((Labels(a.columns), Labels(b.columns)))
    if all(mine.matches(theirs) for mine, theirs in pairs):
        return a, b
    if a.ndim < b.ndim:
        return aligned(b, a, axis, {"left": "right"}.get(join, join))[::-1]
    return tuple(map(as_table, a.align(b, join=join, axis=None if a.ndim == b.ndim else 1 if axis is None else axis)))
