"""Calls in which a pandas object meets a traced value, and DataFrames that are given traced columns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.library.columns import Column, aligned, as_column, refusal
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tables import Labels, is_frame, is_labelled
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

# NumPy hands these to the method of a Series, so they follow pandas.
_METHODS = "sum prod mean std var min max amin amax any all argmin argmax cumsum cumprod clip round around transpose"
_DELEGATED = {id(getattr(np, name)): name for name in f"{_METHODS} take repeat argsort squeeze flip".split()}
_ALIASES = {"amin": "min", "amax": "max", "around": "round"}
_REDUCERS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}


def _values(value: object) -> Any:
    return value.array_ if isinstance(value, Column) else value


def _product(a: Any, b: Any) -> Any:
    """`a @ b`, which aligns the axis that it sums over."""
    inner = [
        Labels(x.axes[axis]) if is_frame(x) else as_column(x).labels for x, axis in ((a, 1), (b, 0)) if is_labelled(x)
    ]
    if len(inner) == 2 and not inner[0].matches(inner[1]):
        raise refusal("a product of pandas objects whose labels differ")
    result = asarray(a) @ asarray(b)
    if not is_frame(a) and not is_frame(b):
        return result
    if result.ndim != 1:
        raise refusal("a product that gives a DataFrame")
    return Column(result, Labels(a.index if is_frame(a) else b.columns))


def _elementwise(key: object, ufunc: np.ufunc, inputs: Any, kwargs: dict[str, Any]) -> Any:
    if ufunc is np.matmul and not kwargs:
        return _product(*inputs)
    written = any(map(is_labelled, _as_tuple(kwargs.get("out"))))
    if ufunc.signature or written or set(kwargs) - {"dtype", "out"} or len(inputs) > ufunc.nin:
        raise refusal(f"this call of {ufunc.__name__} on a pandas object")
    inputs = [as_column(x) if is_labelled(x) else x for x in inputs]
    first = next(x for x in inputs if isinstance(x, Column))
    values = [aligned(first.labels, x) for x in inputs]
    if key is table.OPERATOR:  # pandas takes a NumPy scalar as a Python one
        values = [x.item() if getattr(x, "shape", None) == () else x for x in values]
    result = table.call(key, ufunc, *values, **kwargs)
    whole = ufunc in (np.floor_divide, np.remainder) and result.dtype.kind != "f"
    if whole and not (type(values[1]) is int and values[1]):  # pandas gives floats if any divisor is zero
        raise refusal("dividing a column of integers by integers that may be zero")
    return tuple(map(first.like, result)) if ufunc.nout > 1 else first.like(result)


def _as_tuple(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _series(
    data: Any = None, index: Any = None, dtype: npt.DTypeLike | None = None, name: Any = None, copy: Any = None
) -> Column:
    pandas = sys.modules["pandas"]
    labels = None if index is None else Labels(pandas.Index(index))
    if is_labelled(data):
        labels = labels or as_column(data).labels
        data = aligned(labels, data)
    array = asarray(data, dtype)
    if array.ndim != 1 or (index is not None and len(index) != len(array)):
        raise refusal(f"a Series of values of shape {array.shape} with this index")
    return Column(fresh(array), labels or Labels(pandas.RangeIndex(len(array))))


def _pandas_call(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    if function is sys.modules["pandas"].Series:
        return _series(*args, **kwargs)
    if name in ("isna", "notna") and len(args) == 1 and isinstance(args[0], Tracer):
        return np.isnan(args[0]) if name == "isna" else ~np.isnan(args[0])
    if args and is_frame(args[0]) and name == "dot":
        return _product(*args, **kwargs)
    if len(args) == 1 and is_frame(args[0]) and name == "assign" and not any(map(callable, kwargs.values())):
        frame = args[0].copy()
        for key, value in kwargs.items():
            hooks.Items(frame)[key] = value
        return frame
    method = "." in getattr(function, "__qualname__", "") and not name.startswith("__set")
    if args and is_labelled(args[0]) and not is_frame(args[0]) and (method or name in ("isna", "notna")):
        return getattr(as_column(args[0]), name)(*args[1:], **kwargs)
    raise refusal(f"pandas' {name} with a traced value")


def _call(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call through the table that has a pandas object or a traced column among its arguments."""
    if function is np.ufunc:
        function, args = getattr(np.ufunc, args[1]), (args[0], *args[2:])
    if function is table.OPERATOR or function is np.ufunc.__call__:
        return _elementwise(function, args[0], args[1:], kwargs)
    if function is np.ufunc.reduce and args[0] in _REDUCERS:
        return getattr(as_column(args[1]), _REDUCERS[args[0]])(*args[2:], **{"skipna": False} | kwargs)
    if function is np.ufunc.accumulate:
        return as_column(args[1]).like(args[0].accumulate(asarray(args[1]), *args[2:], **kwargs))
    if function in (isinstance, type) and isinstance(args[0], Column):
        args[0].labels.need_series()
        return function(sys.modules["pandas"].Series(dtype=float), *args[1:])
    if name := _DELEGATED.get(id(function)):
        args = args or (kwargs.pop("a"),)
        if is_labelled(args[0]):
            names = {"a_min": "lower", "a_max": "upper", "min": "lower", "max": "upper"}
            options = {names.get(key, key): value for key, value in kwargs.items()}
            options = {"ddof": 0} | options if name in ("std", "var") else options
            return getattr(as_column(args[0]), _ALIASES.get(name, name))(*args[1:], **options)
    if str(getattr(function, "__module__", "")).startswith("pandas"):
        return _pandas_call(function, args, kwargs)
    result = table.call_plain(function, *map(_values, args), **{key: _values(value) for key, value in kwargs.items()})
    if isinstance(result, Tracer) and result.ndim and _keeps_labels(function, args, kwargs):
        first, *others = [as_column(x) for x in (*args, *kwargs.values()) if is_labelled(x)]
        for other in others:
            aligned(first.labels, other)
        return first.like(result)
    return result


def _keeps_labels(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a NumPy or SciPy function gives a pandas object here, as `polyval` does. Only trying it can tell."""
    if not str(getattr(function, "__module__", "")).startswith(("numpy", "scipy")) or "out" in kwargs:
        return False

    def stand_in(value: object) -> Any:
        if isinstance(value, Column):
            return sys.modules["pandas"].Series(stand_in(value.array_))
        if is_traced(value):
            array = asarray(value)
            return np.ones(array.shape, array.dtype)[()]
        return value.copy() if isinstance(value, np.ndarray) else value

    if any(map(inspect.isroutine, (*args, *kwargs.values()))):
        return False
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        given, keywords = list(map(stand_in, args)), {key: stand_in(value) for key, value in kwargs.items()}
        with context.untraced():
            return is_labelled(function(*given, **keywords))
    return False


@functools.cache
def _guarded(cls: type) -> type:
    """The class that a frame has while it holds traced columns, so that no alias or library can read it stale."""

    def state(frame: Any) -> tuple[Any, dict[Any, Column]]:
        return current().memo[_guarded, id(frame)]  # type: ignore[no-any-return]

    def refuse(*_: Any) -> Any:
        raise GradfuseError(
            "this DataFrame holds a traced column, so it can only be read and assigned one column at a time",
            'Take the columns out first, as in df["name"], or keep the traced values in a variable.',
        )

    def getitem(frame: Any, key: object) -> Any:
        plain, traced = state(frame)
        if not isinstance(key, str | int):
            refuse()
        return traced[key].copy() if key in traced else plain[key]

    def setitem(frame: Any, key: object, value: object) -> None:
        plain, traced = state(frame)
        if not isinstance(key, str | int) or plain.columns.nlevels > 1 or not plain.columns.is_unique:
            refuse()
        if is_traced(value):
            labels = Labels(plain.index)
            array = asarray(aligned(labels, value))
            if array.ndim and array.shape != (len(plain),):
                raise refusal(f"assigning values of shape {array.shape} to a column of length {len(plain)}")
            traced[key] = Column(fresh(np.broadcast_to(array, len(plain))), labels)
        else:
            plain[key] = value
            traced.pop(key, None)

    def getattribute(frame: Any, name: str) -> Any:
        if name in ("__class__", "__getitem__", "__setitem__"):
            return object.__getattribute__(frame, name)
        plain, traced = state(frame)
        if name == "index":
            return plain.index
        return getitem(frame, name) if (name in traced or name in plain) and not hasattr(cls, name) else refuse()

    members = {"__getitem__": getitem, "__setitem__": setitem, "__getattribute__": getattribute, "__setattr__": refuse}
    return type(cls.__name__, (cls,), members | {"__module__": __name__, "__slots__": ()})


def _assign(frame: Any, key: object, value: object) -> None:
    trace = current()
    cls: Any = type(frame)
    if (_guarded, id(frame)) not in trace.memo:
        if hooks.watching(frame):
            raise GradfuseError("a traced column cannot be stored in a captured DataFrame", "Work on a .copy() of it.")
        trace.memo[_guarded, id(frame)] = frame.copy(), {}
        object.__setattr__(frame, "__class__", _guarded(cls))
        trace.cleanups.append(lambda: object.__setattr__(frame, "__class__", cls))
    frame[key] = value


table.register(table.LABELLED, _call)
table.register(table.NEW_COLUMN, _assign)
