"""The table from NumPy's and SciPy's functions, by identity, to their traced forms."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradfuse.compiler import versions
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing.tables import is_labelled

Handler: TypeAlias = Callable[..., Any]

FALLBACK = object()  # its handler takes (function, args, kwargs) for any function that has none
OPERATOR = object()  # its handler takes (ufunc, *operands) for Python's operators
ROUTE = object()  # its handler takes any callable, and returns what routed code calls in its place
SOURCE = object()  # its handler takes any Python function, and returns a routed copy
OVERRIDDEN = object()  # its handler takes (function, args, kwargs), and returns what calls an operand's class, or None
DISGUISED = object()  # its handler takes an instance of a subclass of ndarray, and returns a traced one
DISGUISED_LIKE = object()  # its handler takes (array, such an instance), and returns a traced one
DRAWING = object()  # its handler takes (generator, the name of a method, args, kwargs)
SEEDING = object()  # its handler takes (seed, the name of a maker of generators), and returns a state
LABELLED = object()  # its handler takes (function, args, kwargs) for any call that involves pandas
COLUMN = object()  # its handler takes (array, labels, name), and returns a traced column

PLAIN_TYPES = {np.ndarray, np.ufunc, np.float64, float, int, bool, str, type(None)}  # and Tracer, which adds itself
EAGER: set[int] = set()  # functions whose handler runs even if no argument is seen to be traced, such as `sum`
ENTRIES: dict[int, tuple[Any, Handler]] = {}
PENDING: dict[str, str] = {}  # a library's module -> ours, which is imported only once the user has imported theirs


def register(function: object, handler: Handler) -> None:
    ENTRIES[id(function)] = function, handler


def load_pending() -> None:
    for theirs in [name for name in list(PENDING) if name in sys.modules]:
        if ours := PENDING.get(theirs):
            with versions.covering(theirs):
                importlib.import_module(ours)
            PENDING.pop(theirs, None)


def lookup(function: object) -> Handler | None:
    if id(function) not in ENTRIES and not sys.modules.keys().isdisjoint(PENDING):
        load_pending()
    entry = ENTRIES.get(id(function))
    return None if entry is None else entry[1]


def class_of(value: object) -> type:
    return value.kind if isinstance(value, context.Disguised) else type(value)


def is_subclassed(value: object) -> bool:
    """Whether this is of a subclass of ndarray that may compute in its own way."""
    if not isinstance(value, np.ndarray):
        return isinstance(value, context.Disguised)
    return type(value) not in (np.ndarray, np.memmap) and value.dtype.kind in "biufc"


def disguised(value: Any, for_good: bool = False) -> Any:
    """A traced instance in place of a plain one of such a class. `for_good`, it takes over the plain one's memory."""
    is_plain = isinstance(value, np.ndarray) and is_subclassed(value)
    return ENTRIES[id(DISGUISED)][1](value, for_good) if is_plain else value


def call(function: object, /, *args: object, **kwargs: object) -> Any:
    """The traced form of `function(*args, **kwargs)`."""
    if function is ROUTE or function is SOURCE:
        return ENTRIES[id(function)][1](*args)
    is_plain = PLAIN_TYPES.issuperset(map(type, args)) and PLAIN_TYPES.issuperset(map(type, kwargs.values()))
    if not is_plain and (theirs := ENTRIES[id(OVERRIDDEN)][1](function, args, kwargs)):
        return theirs()
    if "pandas" in sys.modules:
        of_pandas = str(getattr(function, "__module__", "")).startswith("pandas")
        if of_pandas or any(map(is_labelled, (*args, *kwargs.values()))):
            return call_plain(LABELLED, function, args, kwargs)
    return call_plain(function, *args, **kwargs)


def call_plain(function: object, /, *args: object, **kwargs: object) -> Any:
    handler = lookup(function)
    return ENTRIES[id(FALLBACK)][1](function, args, kwargs) if handler is None else handler(*args, **kwargs)


def key_of(function: Any) -> Any:
    """What a callable is registered under. For a method or a callable object that is the class's function."""
    if isinstance(function, np.ufunc):
        return np.ufunc.__call__
    if lookup(function) is not None:
        return function
    holder = getattr(function, "__self__", None)
    if holder is not None and not isinstance(holder, types.ModuleType | type):
        return getattr(function, "__func__", None) or getattr(type(holder), function.__name__, function)
    if isinstance(function, types.MethodType) and lookup(function.__func__) is not None:  # a class method
        return function.__func__
    unbound = getattr(type(function), "__call__", None)  # noqa: B004
    return unbound if isinstance(unbound, types.FunctionType) or id(unbound) in ENTRIES else function
