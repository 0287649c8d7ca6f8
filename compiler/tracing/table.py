"""The table from NumPy's and SciPy's functions, by identity, to their traced forms."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradfuse.compiler import versions
from gradfuse.compiler.tracing.tables import is_labelled

Handler: TypeAlias = Callable[..., Any]

FALLBACK = object()  # its handler takes (function, args, kwargs) for any function that has none
OPERATOR = object()  # its handler takes (ufunc, *operands) for Python's operators
ROUTE = object()  # its handler takes any callable, and returns what routed code calls in its place
LABELLED = object()  # its handler takes (function, args, kwargs) for any call that involves pandas
COLUMN = object()  # its handler takes (array, labels), and returns a traced column
NEW_COLUMN = object()  # its handler takes (frame, key, value) for `frame[key] = traced`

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


def call(function: object, /, *args: object, **kwargs: object) -> Any:
    """The traced form of `function(*args, **kwargs)`."""
    if function is not ROUTE and "pandas" in sys.modules:
        theirs = str(getattr(function, "__module__", "")).startswith("pandas")
        if theirs or any(map(is_labelled, (*args, *kwargs.values()))):
            return ENTRIES[id(LABELLED)][1](function, args, kwargs)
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
    return unbound if isinstance(unbound, types.FunctionType) else function
