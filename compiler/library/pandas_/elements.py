"""Methods that give a value for each value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import pandas as pd

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.pandas_.indexing import fitted
from gradfuse.compiler.library.pandas_.moving import Codes, aligned, moved
from gradfuse.compiler.library.pandas_.structure import (
    Column,
    Frame,
    Table,
    as_axis,
    as_table,
    decided,
    method,
    refusal,
)
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, full, is_traced
from gradfuse.compiler.tracing.flow import gathering
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import Labels, is_labelled

_COMPARING = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARING |= {"eq": np.equal, "ne": np.not_equal}  # type: ignore[dict-item]
_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "subtract": np.subtract, "mul": np.multiply, "multiply": np.multiply,
    "div": np.divide, "divide": np.divide, "truediv": np.divide, "floordiv": np.floor_divide, "mod": np.remainder,
    "pow": np.power,
}  # fmt: skip
_PIECEWISE_LINEAR = ("linear", "time", "index", "values", "slinear", "nearest", "zero")


def elementwise(
    key: object, ufunc: np.ufunc, inputs: Any, axis: int | None = None, fill: object = None, **kwargs: Any
) -> Any:
    """A ufunc, or with `key` an operator, whose operands are aligned first."""
    inputs = [as_table(x) if is_labelled(x) else x for x in inputs]
    tables = [i for i, x in enumerate(inputs) if isinstance(x, Table)]
    for i in tables[1:] * (len(tables) - 1):
        inputs[tables[0]], inputs[i] = aligned(inputs[tables[0]], inputs[i], axis)
    first = max((inputs[i] for i in tables), key=lambda x: x.ndim)
    values = [x.array if isinstance(x, Table) else asarray(x) if isinstance(x, list | tuple) else x for x in inputs]
    values = [x[:, None] if axis == 0 and np.ndim(x) == 1 < first.ndim else x for x in values]
    if key is table.OPERATOR:  # pandas takes a NumPy scalar as a Python one
        values = [x.item() if getattr(x, "shape", None) == () else x for x in values]
    if fill is not None:
        both = np.isnan(values[0]) & np.isnan(values[1])
        values = [np.where(np.isnan(x) & ~both, cast(float, fill), x) for x in values]
    result = table.call(key, ufunc, *values, **kwargs)
    whole = ufunc in (np.floor_divide, np.remainder) and result.dtype.kind != "f"
    if whole and not (type(values[1]) is int and values[1]):  # pandas gives floats if any divisor is zero
        raise refusal("dividing a column of integers by integers that may be zero")
    if first.ndim == 1 and any(inputs[i].name != first.name for i in tables):
        first = Column(first.array, first.labels)
    return tuple(map(first.like, result)) if ufunc.nout > 1 else first.like(result)


def _flexible(ufunc: np.ufunc, step: int) -> Callable[..., Any]:
    def apply(self: Table, other: object, axis: Any = "columns", level: Any = None, fill_value: Any = None) -> Any:
        if level is not None:
            self, other = self.align(other, level=level, axis=None if self.ndim == other.ndim else axis)  # type: ignore[attr-defined]
        along = as_axis(self, axis) if self.ndim > 1 else None
        return elementwise(table.OPERATOR, ufunc, (self, other)[::step], along, fill_value)

    return apply


for _name, _ufunc in (_ARITHMETIC | _COMPARING).items():
    method(_name)(_flexible(_ufunc, 1))
    method(f"r{_name}")(_flexible(_ufunc, -1))


@method("dot")
def product(a: Any, b: Any) -> Any:
    """`a @ b`, which aligns the axis that it sums over."""
    a, b = (as_table(x) if is_labelled(x) else asarray(x) for x in (a, b))
    if isinstance(a, Table) and isinstance(b, Table):
        inner = Labels(a.columns) if a.ndim > 1 else a.labels
        if not inner.matches(b.labels):
            if len(inner.read().union(b.index)) > min(len(inner.read()), len(b.index)):
                raise ShapeError("matrices are not aligned", "Give both the same labels along the axis that is summed.")
            b = b.reindex(inner.read())
    result = asarray(a) @ asarray(b)
    if not isinstance(a, Frame) and not isinstance(b, Frame):
        return result
    columns = b.columns if isinstance(b, Frame) else pd.RangeIndex(result.shape[-1])
    rows = a.labels if isinstance(a, Frame) else Labels(columns if result.ndim == 1 else pd.RangeIndex(len(result)))
    return Column(result, rows) if result.ndim == 1 else Frame(result, rows, columns)


def by_column(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """Register a method that a frame with text in it, or a dict of arguments, takes one column at a time."""

    def register(body: Callable[..., Any]) -> Any:
        @functools.wraps(body)
        def call(self: Table, *args: Any, **kwargs: Any) -> Any:
            by_name = args[0] if args and isinstance(args[0], dict) else None
            if not isinstance(self, Frame) or (self.is_numeric and by_name is None):
                return body(self, *args, **kwargs)
            parts = []
            for position, name in enumerate(self.columns):
                column = self.series(position)
                given = [x[name] if is_labelled(x) and name in x else x for x in args]
                if by_name is None or name in by_name:
                    given[: by_name is not None] = [] if by_name is None else [by_name[name]]
                    column = hooks.route(getattr(column, names[0]))(*given, **kwargs)
                parts.append(column.array)
            return Frame(parts, self.labels, self.columns, self.shape[0])

        return method(*names)(call)

    return register


@method()
def to_numpy(self: Table, dtype: npt.DTypeLike | None = None, copy: bool = False) -> Array:
    return self.array.astype(dtype or self.array.dtype)


method("tolist", "to_list")(lambda self: self.array.tolist())
method("item")(lambda self: self.array.item())
method("abs")(lambda self: abs(self))
method("pipe")(lambda self, function, *args, **kwargs: hooks.route(function)(self, *args, **kwargs))
method("infer_objects")(lambda self: self.copy())
by_column("isna", "isnull")(lambda self: self.like(np.isnan(self.array)))
by_column("notna", "notnull")(lambda self: self.like(~np.isnan(self.array)))
by_column("round")(lambda self, decimals=0: self.like(np.round(self.array, decimals)))


@by_column("astype")
def astype(self: Table, dtype: npt.DTypeLike) -> Table:
    if isinstance(dtype, str) and not dtype.islower() or dtype in ("category", "string", "boolean"):
        raise refusal(f"converting traced values to {dtype}")
    return self.like(self.array.astype(dtype))


@by_column("fillna")
def fillna(self: Table, value: object) -> Table:
    x = self.array
    return (
        self.like(np.where(np.isnan(x), fitted(self, value, self.ndim - 1), x)) if x.dtype.kind in "fc" else self.copy()
    )


def _choose(keeps: bool, self: Table, cond: Any, other: Any = np.nan, *, axis: Any = None) -> Table:
    cond, other = (hooks.route(x)(self) if callable(x) else x for x in (cond, other))
    test, other = asarray(fitted(self, cond)), fitted(self, other, as_axis(self, axis))
    if test.dtype != bool:  # labels that the condition lacks
        test = np.where(np.isnan(test), not keeps, test != 0)
    if self.array.dtype == bool and asarray(other).dtype != bool:
        raise refusal("filling a column of bools with values of another kind")
    return self.like(np.where(test, *(self.array, other)[:: 1 if keeps else -1]))


by_column("where")(lambda self, cond, other=np.nan, *, axis=None: _choose(True, self, cond, other, axis=axis))
by_column("mask")(lambda self, cond, other=np.nan, *, axis=None: _choose(False, self, cond, other, axis=axis))


@by_column("replace")
def replace(self: Table, to_replace: Any, value: Any = None) -> Table:
    olds = list(to_replace) if isinstance(to_replace, dict | list | tuple) else [to_replace]
    news = to_replace.values() if isinstance(to_replace, dict) else value
    x = result = self.array
    for old, new in zip(olds, news if np.iterable(news) else [news] * len(olds), strict=True):
        if not isinstance(old, str):
            result = np.where(np.isnan(x) if pd.isna(old) else x == old, new, result)
    return self.like(result)


@method()
def between(self: Column, left: object, right: object, inclusive: str = "both") -> Any:
    above = self >= left if inclusive in ("both", "left") else self > left
    return above & (self <= right if inclusive in ("both", "right") else self < right)


@by_column("clip")
def clip(self: Table, lower: Any = None, upper: Any = None, *, axis: Any = None) -> Table:
    x, (low, high) = self.array, (fitted(self, bound, as_axis(self, axis)) for bound in (lower, upper))
    if low is not None and high is not None and not np.ndim(low) and not np.ndim(high):
        swap = low > high  # pandas puts two numbers in order
        if is_traced(swap):
            low, high = np.where(swap, high, low), np.where(swap, low, high)
        elif swap:
            low, high = high, low
    for bound, ufunc in (low, np.maximum), (high, np.minimum):
        x = x if bound is None else np.where(np.isnan(bound), x, ufunc(x, bound))
    return self.like(x)


@method()
def shift(self: Table, periods: Any = 1, *, fill_value: Any = None, **options: Any) -> Any:
    if options or np.ndim(periods) or (isinstance(self, Frame) and not self.is_numeric):
        options |= {} if fill_value is None else {"fill_value": fill_value}
        return moved(self.kind.shift, self, periods, **options)
    x, count = self.array, min(abs(operator.index(periods)), len(self))
    if not count:
        return self.copy()
    fill = np.nan if fill_value is None else fill_value
    if x.dtype.kind == "b" and not isinstance(fill, bool):
        raise refusal("shifting a column of bools without a bool to fill with")
    dtype = np.result_type(x.dtype, 0.0) if asarray(fill).dtype.kind == "f" else x.dtype
    pad = full((count, *x.shape[1:]), fill, dtype)
    return self.like(np.concatenate([pad, x[:-count]] if periods > 0 else [x[count:], pad]))


@method()
def diff(self: Table, periods: int = 1, **options: Any) -> Any:
    if self.array.dtype.kind not in "fc" and self.array.dtype != np.int64:
        raise refusal(f"the differences of {self.array.dtype} values")
    return self - self.shift(periods, **options)


@method()
def pct_change(self: Table, periods: int = 1, fill_method: None = None) -> Any:
    return self / self.shift(periods) - 1


def _running(ufunc: np.ufunc, neutral: float) -> Callable[..., Table]:
    def run(self: Table, axis: Any = None, skipna: bool = True) -> Table:
        x, along = self.array, as_axis(self, axis)
        if not skipna or x.dtype.kind not in "fc":
            return self.like(ufunc.accumulate(x, along))
        gaps = np.isnan(x)
        return self.like(np.where(gaps, np.nan, ufunc.accumulate(np.where(gaps, neutral, x), along)))

    return run


RUNNING = {"cumsum": (np.add, 0.0), "cumprod": (np.multiply, 1.0)}
RUNNING |= {"cummax": (np.maximum, -np.inf), "cummin": (np.minimum, np.inf)}  # type: ignore[dict-item]
for _name, _row in RUNNING.items():
    method(_name)(_running(*_row))


@method()
def interpolate(self: Table, method: str = "linear", **options: Any) -> Table:
    """pandas interpolates the rows' numbers, which gives how far each gap lies between its neighbours."""
    if method not in _PIECEWISE_LINEAR or as_axis(self, options.get("axis")):
        raise refusal(f"interpolating along columns, or by the method {method!r},")
    x = self.array.reshape(len(self), -1)
    rows = np.where(decided(np.isnan(x)), np.nan, np.arange(len(self))[:, None])
    known = pd.DataFrame(rows, self.index)
    wanted = known.interpolate(method, **options).to_numpy()
    before, after = (np.nan_to_num(side).astype(int) for side in (known.ffill().bfill(), known.bfill().ffill()))
    share = np.nan_to_num((wanted - before) / np.maximum(after - before, 1))
    low, high = (np.take_along_axis(x, side, 0) for side in (before, after))
    between = np.where(np.isnan(wanted), np.nan, low + share.astype(x.dtype) * (high - low))
    return self.like(np.where(np.isnan(rows), between, x).reshape(self.shape))


@method("map")
def map_(self: Table, func: Any) -> Any:
    if not callable(func):
        raise refusal("mapping traced values by a table")
    function = hooks.route(func)
    found = gathering.mapped(lambda x: function(x.item()), self.array.reshape(-1))
    return self.like(asarray(found).reshape(self.shape))


@method()
def apply(self: Table, func: Any, axis: Any = 0, raw: bool = False, args: tuple[Any, ...] = (), **kwargs: Any) -> Any:
    if not callable(func):
        return self.agg(func)
    function = hooks.route(func)
    if isinstance(func, np.ufunc):
        return function(self, *args, **kwargs)
    if isinstance(self, Column):
        return map_(self, lambda x: function(x, *args, **kwargs))
    assert isinstance(self, Frame)
    if as_axis(self, axis) and self.is_numeric and "result_type" not in kwargs:
        names = Labels(self.columns)
        found = gathering.mapped(lambda row: function(row if raw else Column(row, names), *args, **kwargs), self.array)
        if not is_labelled(found[0]) and (result := asarray(found)).ndim == 1:
            return Column(result, self.labels)
    codes = Codes()
    return codes.decoded(codes.encoded(self).apply(codes.calling(func), axis, raw, args=args, **kwargs))


method("transform")(apply)
