"""Reading and writing by label and by position."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import pandas as pd

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.pandas_.moving import aligned, as_key, changed, moved
from gradfuse.compiler.library.pandas_.structure import (
    METHODS,
    PROPERTIES,
    Column,
    Frame,
    Table,
    as_table,
    method,
    numbers,
    refusal,
)
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import Labels, is_labelled
from gradfuse.compiler.tracing.tracer import Tracer

_ALL = slice(None)


def fitted(self: Table, value: Any, axis: int | None = 0) -> Any:
    """An operand's values under this table's labels, in a shape that broadcasts with its own."""
    if not is_labelled(value):
        return value
    other = aligned(self, as_table(value), axis, "left")[1]
    return other.array[:, None] if other.ndim < self.ndim and axis == 0 else other.array


def _called(self: Table, key: Any) -> Any:
    return hooks.route(key)(self) if callable(key) else hooks.latest(key)


def _mask(self: Table, key: Any) -> Array | None:
    if getattr(key, "ndim", int(isinstance(key, list))) != 1:
        return None
    if (asarray(key).dtype if is_traced(key) else np.asarray(key).dtype).kind != "b":
        return None
    if not is_labelled(key):
        return fresh(asarray(key)) if is_traced(key) else np.asarray(key)
    if isinstance(key, pd.Series) and self.labels.matches(Labels(key.index)):
        return key.to_numpy()
    return fitted(self, key).reshape(-1).astype(bool)


def _located(index: Any, key: Any, by_label: bool) -> tuple[Any, Any]:
    """The position or the positions that a key picks, and the labels that are left."""
    key = as_key(key)
    if by_label and np.isscalar(key) and index.nlevels == 1 and isinstance(place := index.get_loc(key), int):
        return place, None
    places = pd.Series(np.arange(len(index)), index)
    found = (places.loc if by_label else places.iloc)[key]
    return (found.to_numpy(), found.index) if isinstance(found, pd.Series) else (int(found), None)


def _row(self: Table, position: Any) -> Any:
    if isinstance(self, Column):
        return self.array[position]
    assert isinstance(self, Frame)
    name = None if is_traced(position) else self.index[position]
    if self.is_numeric:
        return Column(fresh(self.array[position]), Labels(self.columns), name)
    return moved(lambda plain: plain.iloc[0], self.rows(np.array([operator.index(position)])))


def _rows(self: Any, key: Any, by_label: bool) -> Any:
    if not isinstance(self, Table):  # a plain column of a frame
        return hooks.Items(self.loc if by_label else self.iloc)[key]
    if isinstance(key, slice) and key == _ALL:
        return self.copy()
    if (mask := _mask(self, key)) is not None:
        return self.rows(mask)
    if by_label:
        places, index = _located(self.index, key, True)
        return _row(self, places) if index is None else self.rows(places, Labels(index))
    if isinstance(key, slice):
        return self.rows(key)
    key = fresh(asarray(key)) if is_traced(key) else np.asarray(key)
    if key.ndim > 1:
        raise refusal("indexing rows with a matrix")
    return self.rows(key) if key.ndim else _row(self, key[()])


def _columns(self: Frame, key: Any, by_label: bool) -> Any:
    places, index = _located(self.columns, key, by_label)
    return self.series(places) if index is None else self.chosen(places, index)


class Indexer:
    """`.loc` or `.iloc`."""

    def __init__(self, table: Table, by_label: bool) -> None:
        self._table, self._by_label, self._name = table, by_label, "loc" if by_label else "iloc"

    def _split(self, key: Any) -> tuple[Any, Any] | None:
        """The keys of the rows and of the columns; None if only pandas can tell which is which."""
        table = self._table
        if table.ndim == 1 or type(key) is not tuple:
            return _called(table, key[0] if type(key) is tuple and len(key) == 1 else key), _ALL
        is_unclear = len(key) != 2 or (self._by_label and table.index.nlevels > 1 and np.isscalar(key[0]))
        return None if is_unclear else (_called(table, key[0]), _called(table, key[1]))

    def __getitem__(self, key: Any) -> Any:
        if (keys := self._split(key)) is None:
            return moved(lambda plain: getattr(plain, self._name)[as_key(key)], self._table)
        chosen = self._table if keys[1] is _ALL else _columns(self._table, keys[1], self._by_label)  # type: ignore[arg-type]
        return _rows(chosen, keys[0], self._by_label)

    def __setitem__(self, key: Any, value: Any) -> None:
        table, keys = self._table, self._split(key)
        name = keys[1] if keys and self._by_label else None
        if isinstance(table, Frame) and isinstance(name, str) and table.columns.nlevels == 1:
            column = table[name] if name in table.columns else pd.Series(np.nan, table.index)
            if column.ndim == 1 and column.dtype.kind == "f" and (new := self._written(as_table(column), keys, value)):
                return table.become(table.with_part(name, new[0]))
        elif isinstance(table, Column) and table.dtype.kind == "f" and (new := self._written(table, keys, value)):
            return table.become(table.like(new[0]))

        def write(plain: Any, value: object) -> None:
            getattr(plain, self._name)[as_key(key if keys is None or keys[1] is _ALL else keys)] = value

        changed(table, write, value)
        return None

    def _written(self, column: Column, keys: Any, value: Any) -> tuple[Array] | None:
        """The column after the two writes that need not know where each value goes: to a cell, and under a mask."""
        row, is_number = keys[0], not is_labelled(value) and not np.ndim(asarray(value) if is_traced(value) else value)
        if (mask := _mask(column, row)) is not None and (is_number or (is_labelled(value) and self._by_label)):
            return (np.where(mask, fitted(column, value), column.array).astype(column.dtype),)
        is_cell = np.isscalar(row) or (isinstance(row, Tracer) and not row.ndim)
        if not is_cell or not is_number or (self._by_label and as_key(row) not in column.index):
            return None
        (array := column.array.copy())[_located(column.index, row, True)[0] if self._by_label else row] = value
        return (array,)


for _names, _by_label in (("loc", "at"), True), (("iloc", "iat"), False):
    PROPERTIES.update(dict.fromkeys(_names, lambda self, _by_label=_by_label: Indexer(self, _by_label)))  # type: ignore[misc]


def _counts_rows(key: object) -> bool:
    return isinstance(key, slice) and all(isinstance(n, int | np.integer | None) for n in (key.start, key.stop))


def _get(self: Table, key: Any) -> Any:
    key = _called(self, key)
    if is_labelled(key) and key.ndim > 1:
        return self.where(key)
    if isinstance(self, Column) or isinstance(key, slice) or _mask(self, key) is not None:
        return _rows(self, key, not _counts_rows(key))
    return _columns(self, key, True)  # type: ignore[arg-type]


def _set(self: Table, key: Any, value: Any) -> None:
    key, value = _called(self, key), hooks.latest(value)
    if is_labelled(key) and key.ndim > 1:
        self.become(self.mask(key, value))
    elif isinstance(self, Column) or isinstance(key, slice) or _mask(self, key) is not None:
        Indexer(self, not _counts_rows(key))[key] = value
    elif isinstance(key, str | int | tuple) and getattr(value, "ndim", 1) < 2 and not _is_bare(self):
        self.become(self.with_part(key, _as_part(self, value)))
    else:
        changed(self, operator.setitem, key, value)


def _is_bare(self: Table) -> bool:
    """Whether a frame takes its rows from the first column that it is given."""
    return bool(self.shape == (0, 0))


def _as_part(self: Table, value: Any) -> Any:
    if not is_traced(value):
        (blank := pd.DataFrame(index=self.index))[0] = value
        return blank[0].array
    rows = Column(asarray(np.zeros_like(asarray(0.0), shape=self.shape[0])), self.labels)
    array = asarray(fitted(rows, value))
    return rows.like(array if array.ndim else np.broadcast_to(array, rows.shape)).array


METHODS.update(__getitem__=_get, __setitem__=_set)


@method()
def assign(self: Frame, **columns: Any) -> Frame:
    self = self.copy()
    for name, value in columns.items():
        self[name] = _called(self, value)
    return self


@method()
def select_dtypes(self: Frame, *args: Any, **kwargs: Any) -> Frame:
    blank = pd.DataFrame({j: pd.Series(dtype=dtype) for j, dtype in enumerate(self.dtypes)})
    return self.chosen(blank.select_dtypes(*args, **kwargs).columns)


@method()
def dropna(self: Table, **options: Any) -> Any:
    if isinstance(self, Column) and not options:
        return self.rows(~np.isnan(self.array))
    return moved(self.kind.dropna, self, gaps=True, **options)


def _order(x: Array, ascending: bool) -> Array:
    """With NaN last, and equal values as they came."""
    return np.argsort(x if ascending else -x.astype(np.result_type(x.dtype, 0.0)), kind="stable")


@method()
def sort_values(
    self: Table, by: Any = None, *, ascending: Any = True, kind: str = "", ignore_index: bool = False
) -> Any:
    names = by if isinstance(by, list) else [by]
    keys = [self] if isinstance(self, Column) else [self[name] for name in names if name in self.columns]
    if not any(isinstance(key, Column) for key in keys):
        return moved(self.kind.sort_values, self, by, ascending=ascending, ignore_index=ignore_index, kind="stable")
    order = None
    for key, rising in reversed(list(zip(keys, np.broadcast_to(ascending, len(keys))))):
        x = key.array if isinstance(key, Column) else asarray(numbers(key.rank().array))
        order = _order(x, rising) if order is None else order[_order(x[order], rising)]
    return self.rows(order, Labels(pd.RangeIndex(len(self))) if ignore_index else None)


def _first(ascending: bool, self: Table, n: int = 5, columns: Any = None) -> Any:
    return sort_values(self, columns, ascending=ascending).iloc[:n]


method("nsmallest")(lambda self, n=5, columns=None: _first(True, self, n, columns))
method("nlargest")(lambda self, n=5, columns=None: _first(False, self, n, columns))
