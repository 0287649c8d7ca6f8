"""Calls in which one of pandas' objects meets a traced value, and writes of traced values to such objects."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import pandas as pd

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.library.pandas_ import elements, groups, indexing, moving, windows  # noqa: F401
from gradfuse.compiler.library.pandas_.moving import Codes, moved
from gradfuse.compiler.library.pandas_.structure import Column, Table, as_table, is_numeric, refusal
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.python import exposing, hooks
from gradfuse.compiler.tracing.tables import Labels, is_labelled
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

# NumPy hands these to the method of a Series, so they follow pandas.
_METHODS = "sum prod mean std var min max amin amax any all argmin argmax cumsum cumprod clip round around transpose"
_DELEGATED = {id(getattr(np, name)): name for name in f"{_METHODS} take repeat squeeze".split()}
_ALIASES = {"amin": "min", "amax": "max", "around": "round"}
_REDUCERS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_MOVERS = (pd.concat, pd.DataFrame, pd.Series, pd.DataFrame.from_dict, pd.DataFrame.from_records, pd.melt)
_INDEXERS = {"_LocIndexer": "loc", "_AtIndexer": "loc", "_iLocIndexer": "iloc", "_iAtIndexer": "iloc"}


def _example(value: object) -> Any:
    """A plain value of the same type and shape."""
    if isinstance(value, Table):
        return pd.Series(_example(value.array)) if isinstance(value, Column) else pd.DataFrame(_example(value.array))
    if is_traced(value):
        array = asarray(value)
        return np.ones(tuple(map(operator.index, array.shape)), array.dtype)[()]
    return value.copy() if isinstance(value, np.ndarray) else value


def _series(
    data: Any = None, index: Any = None, dtype: npt.DTypeLike | None = None, name: Any = None, **rest: Any
) -> Any:
    if isinstance(data, Table | Tracer) and data.ndim == 1 and index is None:  # then no label is read
        labels = data.labels if isinstance(data, Column) else Labels(pd.RangeIndex(len(data)))
        return Column(fresh(asarray(data, dtype)), labels, getattr(data, "name", None) if name is None else name)
    made = moved(pd.Series, data, moving.as_key(index), name=name)
    return made if dtype is None or np.dtype(dtype) == object else made.astype(dtype)


def _frame(data: Any = None, index: Any = None, columns: Any = None, dtype: Any = None, **rest: Any) -> Any:
    made = moved(pd.DataFrame, data, moving.as_key(index), columns)
    return made if dtype is None else made.astype(dtype)


def _with_function(function: Callable[..., Any], holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of a plain object that calls a function of the user's, which may give traced values."""
    codes = Codes()
    given = [codes.calling(x) if callable(x) else x for x in args]
    return codes.decoded(
        function(holder, *given, **{k: codes.calling(x) if k == "func" else x for k, x in kwargs.items()})
    )


def _pandas_call(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    first: Any = args[0] if args else None
    if (handler := table.lookup(function)) is not None:
        return handler(*args, **kwargs)
    if function is pd.Series or function is pd.DataFrame:
        return (_series if function is pd.Series else _frame)(*args, **kwargs)
    if function in _MOVERS:
        return moved(function, *args, **kwargs)
    if name in ("isna", "notna") and isinstance(first, Tracer):
        return np.isnan(first) if name == "isna" else ~np.isnan(first)
    if name.startswith("is_") and len(args) == 1:
        return function(_example(first))
    if name == "to_numeric" and isinstance(first, Table | Tracer):
        return first
    if type(first).__name__ in _INDEXERS and name == "__getitem__":
        return getattr(as_table(first.obj), _INDEXERS[type(first).__name__])[args[1]]
    calls_back = name in ("apply", "transform", "aggregate", "map") and not is_traced(first)
    is_numbers = is_labelled(first) and all(
        map(is_numeric, as_table(first.to_frame() if first.ndim == 1 else first).parts)
    )
    if calls_back and not (is_numbers and name in ("apply", "map")):
        return _with_function(function, first, args[1:], kwargs)
    if is_labelled(first) and hasattr(first, name):
        return getattr(as_table(first), name)(*args[1:], **kwargs)
    if name == "pipe":
        return hooks.route(args[1])(first, *args[2:], **kwargs)
    traced = [x for x in (*args, *kwargs.values()) if isinstance(x, Table | Tracer)]
    if traced and all(x.ndim < 2 and x.dtype.kind in "biu" for x in traced):  # a mask or positions
        return function(*map(moving.as_key, args), **{key: moving.as_key(x) for key, x in kwargs.items()})
    if isinstance(first, Tracer) and not any(map(is_labelled, (*args, *kwargs.values()))):  # its own Python may serve
        with contextlib.suppress(GradfuseError, TypeError):
            return table.call_plain(function, *args, **kwargs)
    raise refusal(f"pandas' {name} with a traced value")


def _delegated(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = {"a_min": "lower", "a_max": "upper", "min": "lower", "max": "upper"}
    options = {names.get(key, key): value for key, value in kwargs.items()}
    options = {"ddof": 0} | options if name in ("std", "var") else options
    if args[0].ndim > 1 and len(args) == 1 and name in _METHODS.split()[:12]:
        options = {"axis": None} | options
    return getattr(as_table(args[0]), _ALIASES.get(name, name))(*args[1:], **options)


def _values(value: object) -> Any:
    return value.values if isinstance(value, Table) else value


def _call(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call through the table that has one of pandas' objects or a traced table among its arguments."""
    args = tuple(map(exposing.replacement, args))
    if function is np.ufunc:
        function, args = getattr(np.ufunc, args[1]), (args[0], *args[2:])
    if function is table.OPERATOR or function is np.ufunc.__call__:
        ufunc, *inputs = args
        if ufunc is np.matmul and not kwargs:
            return elements.product(*inputs)
        out = kwargs.get("out")
        written = any(map(is_labelled, out if isinstance(out, tuple) else [out]))
        if ufunc.signature or written or set(kwargs) - {"dtype", "out"} or len(inputs) > ufunc.nin:
            raise refusal(f"this call of {ufunc.__name__} on one of pandas' objects")
        return elements.elementwise(function, ufunc, inputs, **kwargs)
    if function is np.ufunc.reduce and args[0] in _REDUCERS:
        return getattr(as_table(args[1]), _REDUCERS[args[0]])(*args[2:], **{"skipna": False} | kwargs)
    if function is np.ufunc.accumulate:
        return as_table(args[1]).like(args[0].accumulate(asarray(args[1]), *args[2:], **kwargs))
    if function in (isinstance, type) and isinstance(args[0], Table):
        args[0].labels.need_series()
        return function(args[0].kind(dtype=float), *args[1:])
    if function is len and isinstance(args[0], Table):
        return args[0].shape[0]
    if name := _DELEGATED.get(id(function)):
        args = args or (kwargs.pop("a"),)
        if is_labelled(args[0]):
            return _delegated(name, args, kwargs)
    if str(getattr(function, "__module__", "")).startswith("pandas"):
        return _pandas_call(function, args, kwargs)
    result = table.call_plain(function, *map(_values, args), **{key: _values(value) for key, value in kwargs.items()})
    if isinstance(result, Tracer) and result.ndim and _keeps_labels(function, args, kwargs):
        first, *others = [as_table(x) for x in (*args, *kwargs.values()) if is_labelled(x)]
        if not all(first.labels.matches(other.labels) for other in others):
            raise refusal("this function of tables whose labels differ")
        return first.like(result)
    return result


def _keeps_labels(function: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a NumPy or SciPy function gives one of pandas' objects here, as `polyval` does. Only trying can tell."""
    if not str(getattr(function, "__module__", "")).startswith(("numpy", "scipy")) or "out" in kwargs:
        return False
    if any(map(inspect.isroutine, (*args, *kwargs.values()))):
        return False
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        given, keywords = list(map(_example, args)), {key: _example(value) for key, value in kwargs.items()}
        with context.untraced():
            return is_labelled(function(*given, **keywords))
    return False


@functools.cache
def _retired(cls: type) -> type:
    """The class that a table has while a traced one stands for it, so that no library can read it stale."""

    def refuse(*_: Any) -> Any:
        raise GradfuseError(
            f"this {cls.__name__} holds traced values, and is read by code that gradfuse cannot see into",
            'Take the columns out first, as in df["name"], or keep the traced values in a variable.',
        )

    def getattribute(self: Any, name: str) -> Any:
        return type(self) if name == "__class__" else {} if name == "__dict__" else refuse()

    members = {"__getattribute__": getattribute, "__setattr__": refuse, "__module__": cls.__module__, "__slots__": ()}
    return type(cls.__name__, (cls,), members)


def _replaced(plain: Any) -> Any:
    """The traced table that takes a plain one's place from now on. The plain one stays as it is."""
    trace, cls = current(), type(plain)
    if isinstance(found := exposing.replacement(plain), Table):
        return found
    if trace.journal is not None and trace.journal.is_old(plain):
        raise Unstageable(f"it changes a {cls.__name__}")
    hooks.note_arguments(plain)
    trace.shadows.objects[id(plain)] = plain, as_table(plain)
    object.__setattr__(plain, "__class__", _retired(cast(Hashable, cls)))
    trace.cleanups.append(lambda: object.__setattr__(plain, "__class__", cls))
    return exposing.replacement(plain)


def _written(holder: Any, *operands: object) -> Any:
    name = _INDEXERS.get(type(holder).__name__)
    plain = holder.obj if name else holder
    if not isinstance(plain, pd.Series | pd.DataFrame) or not (is_traced(operands) or exposing.is_replaced(plain)):
        return None
    return getattr(_replaced(plain), name) if name else _replaced(plain)


def _in_place(name: str, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_replaced(plain), name)(*args, **kwargs)


for _cls, _name in (pd.DataFrame, "insert"), (pd.DataFrame, "update"), (pd.Series, "update"):
    table.register(getattr(_cls, _name), functools.partial(_in_place, _name))
exposing.WRITTEN.append(_written)
table.register(table.LABELLED, _call)
table.register(table.COLUMN, Column)
