"""The traced form of a pandas Series. What it does not do as pandas would, it refuses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, full, is_traced
from gradfuse.compiler.tracing.tables import Labels, is_frame, is_frozen, is_labelled

REMEDY = "Take the values with .to_numpy(), and go on in NumPy."


def refusal(what: str) -> GradfuseError:
    return GradfuseError(f"{what} cannot be traced", REMEDY)


class _NoAttributeError(GradfuseError, AttributeError):
    """Lets `hasattr` answer."""


def as_column(value: Any) -> Column:
    if isinstance(value, Column):
        return value
    if is_frozen(value):
        what = "a whole DataFrame" if is_frame(value) else f"a column of {value.dtype}"
        raise refusal(f"combining {what} with a traced value")
    return Column(asarray(value.to_numpy()), Labels(value.index))


def aligned(labels: Labels, value: object) -> Any:
    """An operand's values, once it is known that pandas would not reorder them."""
    if not is_labelled(value):
        return value
    column = as_column(value)
    if not labels.matches(column.labels):
        raise GradfuseError(
            "these columns have different indexes, and aligning them cannot be traced",
            "Reindex the data first, or combine them by position with .to_numpy().",
        )
    return column.array_


def _checked(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(self: Column, *args: Any, **kwargs: object) -> Any:
        known = method.__code__.co_varnames[: method.__code__.co_argcount + method.__code__.co_kwonlyargcount]
        for key, value in kwargs.items():
            if key not in known and value is not None and (key, value) not in (("axis", 0), ("axis", "index")):
                raise unhandled(f"Series.{name}", f"{key}={value!r}")
        return method(self, *args, **{key: value for key, value in kwargs.items() if key in known})

    return call


def _method(method: Callable[..., Any]) -> Any:
    return _checked(method, method.__name__)


def _reduction(plain: Any, skipping: Any) -> Any:
    def reduce(self: Column, axis: AxisLike | None = None, skipna: bool = True) -> Any:
        if axis not in (None, 0, "index"):
            raise ShapeError(f"a column has no axis {axis!r}")
        return (skipping if skipna and self.dtype.kind in "fc" else plain)(self.array_)

    return _checked(reduce, plain.__name__)


def _spread(plain: Any, skipping: Any) -> Any:
    def spread(self: Column, *, skipna: bool = True, ddof: int | None = None) -> Any:
        if ddof is None:
            self.labels.need_series()
        return (skipping if skipna else plain)(self.array_, ddof=1 if ddof is None else ddof)

    return _checked(spread, plain.__name__)


def _running(ufunc: np.ufunc, neutral: float) -> Any:
    def run(self: Column, *, skipna: bool = True) -> Column:
        x = self.array_
        if not skipna or x.dtype.kind not in "fc":
            return self.like(ufunc.accumulate(x))
        gaps = np.isnan(x)
        return self.like(np.where(gaps, np.nan, ufunc.accumulate(np.where(gaps, neutral, x))))

    return _checked(run, f"cum{ufunc.__name__}")


def _binary(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    def forward(self: Column, other: object) -> Any:
        return table.call(table.OPERATOR, ufunc, self, other)

    def in_place(self: Column, other: object) -> Any:
        self.array_ = forward(self, other).array_
        return self

    return forward, lambda self, other: table.call(table.OPERATOR, ufunc, other, self), in_place


def _unary(ufunc: np.ufunc) -> Any:
    return lambda self: table.call(table.OPERATOR, ufunc, self)


class _Indexer:
    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __getitem__(self, key: object) -> Any:
        return self._get(key)

    def __setitem__(self, key: object, value: object) -> None:
        raise refusal("assigning through .loc or .iloc of a traced column")


class Column(context.Symbolic):
    __slots__ = ("array_", "labels")
    __array_priority__ = 1000
    __pandas_priority__ = 5000
    ndim = 1

    def __init__(self, array: Array, labels: Labels) -> None:
        self.array_, self.labels = array, labels

    def like(self, array: Array) -> Column:
        if array.ndim != 1 or (isinstance(array.size, int) and isinstance(self.size, int) and array.size != self.size):
            raise ShapeError(f"values of shape {array.shape} do not fit a column of length {self.size}", REMEDY)
        return Column(fresh(array), self.labels)

    def _trace(self) -> Any:
        return self.array_._trace()

    node = property(lambda self: self.array_.node)
    shape = property(lambda self: self.array_.shape)
    size = property(lambda self: self.array_.size)
    dtype = property(lambda self: self.array_.dtype)
    empty = property(lambda self: self.size == 0)
    values = property(lambda self: self.array_)
    index = property(lambda self: self.labels.read())
    T = property(lambda self: self)
    iloc = property(lambda self: _Indexer(self._at))
    loc = property(lambda self: _Indexer(self._labelled))

    def __getattr__(self, name: str) -> Any:
        raise _NoAttributeError(f"a traced pandas column has no .{name}", REMEDY)

    def _at(self, key: Any) -> Any:
        if is_labelled(key) or isinstance(key, tuple) or key is None:
            raise refusal(f"indexing a column by position with a {type(key).__name__}")
        if isinstance(key, list | range) or hasattr(key, "__len__") and np.ndim(key):
            key = fresh(asarray(key))
        found = self.array_[key]
        if found.ndim > 1:
            raise refusal("indexing a column with a matrix")
        return Column(fresh(found), Labels(parent=self.labels, key=key)) if found.ndim else found

    def _mask(self, key: object) -> Any:
        if not (is_labelled(key) or isinstance(key, list) or getattr(key, "ndim", 0) == 1):
            return None
        dtype = asarray(key).dtype if is_traced(key) else np.asarray(key).dtype
        return aligned(self.labels, key) if dtype.kind == "b" else None

    def _labelled(self, key: Any) -> Any:
        if (mask := self._mask(key)) is not None:
            return self._at(mask)
        if isinstance(key, slice):
            return self._at(self.index.slice_indexer(key.start, key.stop, key.step))
        if np.ndim(key) == 0 and not isinstance(key, tuple):
            place = self.index.get_loc(operator.index(key) if is_traced(key) else key)
            if isinstance(place, int | np.integer):
                return self.array_[place]
        elif self.index.is_unique and self.index.nlevels == 1 and np.ndim(key) == 1 and not isinstance(key, tuple):
            if ((places := self.index.get_indexer(np.asarray(key))) >= 0).all():
                return self._at(places)
        raise refusal("looking up labels that are missing, repeated or partial")

    def __getitem__(self, key: object) -> Any:
        if isinstance(key, slice) and all(isinstance(n, int | np.integer | None) for n in (key.start, key.stop)):
            return self._at(key)
        return self._labelled(key)

    def __setitem__(self, key: object, value: Any) -> None:
        if (mask := self._mask(key)) is None or np.ndim(value) or self.dtype.kind != "f":
            raise refusal("assigning to a traced column, other than a number under a mask,")
        self.array_ = np.where(mask, value, self.array_).astype(self.dtype)

    def __len__(self) -> int:
        return len(self.array_)

    def __iter__(self) -> Iterator[Any]:
        yield from self.array_.tolist()

    def __contains__(self, label: Any) -> bool:
        return label in self.index

    def __bool__(self) -> bool:
        raise BadTypeError("the truth of a column is ambiguous", "Use .any() or .all().")

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Any:
        return self.array_.__array__(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        return table.call(np.ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: Callable[..., Array], types: Any, args: Any, kwargs: Any) -> Any:
        return table.call(func, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced column {self.array_.node.type}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @_method
    def to_numpy(self, dtype: npt.DTypeLike | None = None, copy: bool = False) -> Array:
        return self.array_.astype(dtype or self.dtype, copy=copy)

    def tolist(self) -> Any:
        return self.array_.tolist()

    def copy(self, deep: bool = True) -> Column:
        return self.like(self.array_)

    @_method
    def astype(self, dtype: npt.DTypeLike) -> Column:
        if isinstance(dtype, str) and not dtype.islower() or dtype in ("category", "string", "boolean"):
            raise refusal(f"converting a column to {dtype}")
        return self.like(self.array_.astype(dtype))

    def isna(self) -> Column:
        return self.like(np.isnan(self.array_))

    def notna(self) -> Column:
        return self.like(~np.isnan(self.array_))

    def count(self) -> Any:
        return np.sum(~np.isnan(self.array_))

    @_method
    def dropna(self) -> Any:
        return self._at(~np.isnan(self.array_))

    @_method
    def fillna(self, value: object) -> Any:
        return self.where(self.notna(), value) if self.dtype.kind in "fc" else self.copy()

    @_method
    def where(self, cond: Any, other: object = np.nan) -> Column:
        if self.dtype.kind not in "fc" and asarray(other).dtype.kind != self.dtype.kind:
            raise refusal(f"filling a column of {self.dtype} with values of another kind")
        return self.like(np.where(aligned(self.labels, cond), self.array_, aligned(self.labels, other)))

    @_method
    def mask(self, cond: Any, other: object = np.nan) -> Any:
        return self.where(~asarray(aligned(self.labels, cond)), other)

    @_method
    def clip(self, lower: Any = None, upper: Any = None) -> Column:
        x, low, high = self.array_, aligned(self.labels, lower), aligned(self.labels, upper)
        if low is not None and high is not None and not np.ndim(low) and not np.ndim(high):
            swap = low > high  # pandas puts two numbers in order
            if is_traced(swap):
                low, high = np.where(swap, high, low), np.where(swap, low, high)
            elif swap:
                low, high = high, low
        for bound, ufunc in (low, np.maximum), (high, np.minimum):
            x = x if bound is None else np.where(np.isnan(bound), x, ufunc(x, bound))
        return self.like(x)

    @_method
    def shift(self, periods: int = 1, *, fill_value: Any = None) -> Column:
        x, count = self.array_, min(abs(operator.index(periods)), len(self))
        if not count:
            return self.copy()
        fill = np.nan if fill_value is None else fill_value
        if x.dtype.kind == "b" and not isinstance(fill, bool):
            raise refusal("shifting a column of bools without a bool to fill with")
        pad = full(count, fill, np.result_type(x.dtype, 0.0) if asarray(fill).dtype.kind == "f" else x.dtype)
        return self.like(np.concatenate([pad, x[:-count]] if periods > 0 else [x[count:], pad]))

    @_method
    def diff(self, periods: int = 1) -> Any:
        if self.dtype.kind not in "fc" and self.dtype != np.int64:
            raise refusal(f"the differences of a column of {self.dtype}")
        return self - self.shift(periods)

    @_method
    def round(self, decimals: int = 0) -> Column:
        return self.like(np.round(self.array_, decimals))

    sum, prod = _reduction(np.sum, np.nansum), _reduction(np.prod, np.nanprod)
    mean, median = _reduction(np.mean, np.nanmean), _reduction(np.median, np.nanmedian)
    min, max = _reduction(np.min, np.nanmin), _reduction(np.max, np.nanmax)
    argmin, argmax = _reduction(np.argmin, np.nanargmin), _reduction(np.argmax, np.nanargmax)
    any, all = _reduction(np.any, lambda x: np.any((x != 0) & (x == x))), _reduction(np.all, np.all)
    std, var = _spread(np.std, np.nanstd), _spread(np.var, np.nanvar)
    cumsum, cumprod = _running(np.add, 0), _running(np.multiply, 1)
    cummax, cummin = _running(np.maximum, -np.inf), _running(np.minimum, np.inf)

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __matmul__, __rmatmul__ = _binary(np.matmul)[:2]
    __lt__, __le__ = _binary(np.less)[0], _binary(np.less_equal)[0]
    __gt__, __ge__ = _binary(np.greater)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    add, sub, mul = _checked(__add__, "add"), _checked(__sub__, "sub"), _checked(__mul__, "mul")
    div, pow, dot = _checked(__truediv__, "div"), _checked(__pow__, "pow"), __matmul__
    abs, isnull, notnull, to_list, __copy__, __deepcopy__ = __abs__, isna, notna, tolist, copy, copy


table.register(table.COLUMN, Column)
