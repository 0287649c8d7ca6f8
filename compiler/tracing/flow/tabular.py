"""Reading a pandas object at a row that differs from step to step of a loop."""

from __future__ import annotations

import collections
import sys
from typing import Any, NoReturn

import numpy as np

from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.tracing.define import asarray, is_counted
from gradfuse.compiler.tracing.flow.holes import Deferred
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.tables import is_frame
from gradfuse.compiler.tracing.trace import current

_DATE_FIELDS = frozenset("year quarter month day hour minute dayofyear day_of_year dayofweek days_in_month".split())
_BY_POSITION = {"_iLocIndexer": True, "_iAtIndexer": True, "_LocIndexer": False, "_AtIndexer": False}


def is_pandas(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def is_column(value: object) -> bool:
    pandas = sys.modules["pandas"]
    return isinstance(value, pandas.Series | pandas.Index) and not isinstance(value, pandas.MultiIndex)


def is_numeric(column: Any) -> bool:
    return is_column(column) and isinstance(column.dtype, np.dtype) and column.dtype.kind in "bif"


def _refuse() -> NoReturn:
    raise Unstageable("it reads something other than a number from a table's row")


class _Partial(context.Symbolic):
    """Stands for an object of pandas', as long as only numbers are read from it."""

    def __eq__(self, *_: object) -> NoReturn:
        _refuse()

    __hash__ = __bool__ = __repr__ = __format__ = __iter__ = __len__ = __eq__  # type: ignore[assignment]


class _Unread(Deferred):
    """A string in a row, say. Most loops never look at it."""

    def resolved(self) -> object:
        _refuse()


class _Date(_Partial):
    def __init__(self, dates: Any, position: Array) -> None:
        self._dates, self._position = dates, position

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return item(getattr(self._dates, name), self._position) if name in _DATE_FIELDS else _refuse()


def _element(column: Any, position: Array) -> Array:
    return current().lift(column.to_numpy())[position] if is_numeric(column) else _refuse()


def item(column: Any, position: Array) -> object:
    """As iterating gives it, which is as a Python number."""
    if column.dtype.kind == "M":
        return _Date(sys.modules["pandas"].DatetimeIndex(column), position)
    return _element(column, position).item() if is_numeric(column) else _Unread()


def _cell(column: Any, position: Array) -> object:
    """As a subscript gives it."""
    return item(column, position) if column.dtype.kind == "M" else _element(column, position)


def as_tuple(frame: Any, position: Array, index: bool = True, name: str | None = "Pandas") -> tuple[object, ...]:
    """A row of `itertuples`."""
    columns = [("Index", frame.index)] * index + list(frame.items())
    values = tuple(item(column, position) for _, column in columns)
    if name is None:
        return values
    kind: Any = collections.namedtuple(name, [key for key, _ in columns], rename=True)  # type: ignore[misc]
    return tuple.__new__(kind, values)


class Row(_Partial):
    """The Series that holds a frame's row."""

    def __init__(self, frame: Any, position: Array) -> None:
        self._frame, self._position = frame, position

    def __getitem__(self, name: object) -> Array:
        frame = self._frame
        if not isinstance(name, str) or name not in frame.columns:
            _refuse()
        value, dtype = _cell(frame[name], self._position), frame.iloc[:0].to_numpy().dtype
        return asarray(value, dtype) if dtype.kind in "bif" else value

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refuse() if hasattr(sys.modules["pandas"].Series, name) else self[name]


def _position(index: Any, label: Array) -> Array:
    """Where a label is, in an index that counts up by one."""
    if not is_numeric(index) or not len(index) or not np.array_equal(index, index[0] + np.arange(len(index))):
        raise Unstageable("it looks up labels in an index that is not a run of whole numbers")
    trace, position = current(), label - int(index[0]) if index[0] else label
    form = trace.indices.of(position.node)
    if form.least() < 0 or form.most() >= len(index):
        trace.guard(((position >= 0) & (position < len(index))).node, True, "a label is not in the index")
    return position


def read(holder: Any, key: Any) -> object:
    """`series[i]`, `frame.iloc[i]`, `frame.at[i, name]` and their kin. None for any other subscript."""
    row, *column = key if type(key) is tuple and len(key) == 2 else (key,)
    kind = type(holder).__name__
    if not is_counted(row) or any(type(x) not in (int, str) for x in column):
        return None
    if kind not in _BY_POSITION:
        if column or not is_column(holder):
            return None
        return _cell(holder, _position(holder.index, row) if hasattr(holder, "iloc") else row)
    table = holder.obj
    position = row if _BY_POSITION[kind] else _position(table.index, row)
    if column:
        table = (table.iloc if _BY_POSITION[kind] else table.loc)[:, column[0]]
    return Row(table, position) if is_frame(table) else _cell(table, position)
