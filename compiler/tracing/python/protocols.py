"""What Python and NumPy do with objects behind the scenes, done here so that the methods which they call are routed."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import is_users
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.define import is_traced
from gradfuse.compiler.tracing.table import PLAIN_TYPES, class_of

_DEPTH = 3  # how far into an object its traced values are looked for
_DISPATCHED = type(np.sum)


def routed(function: Any) -> Any:
    """A function of any origin whose Python must run, since what it is given holds traced values."""
    is_plain = isinstance(function, types.FunctionType)
    return table.call(table.SOURCE if is_plain else table.ROUTE, function)


def special(value: object, name: str) -> Callable[..., Any] | None:
    """A special method, bound and routed, if it is not a library's that has a traced form."""
    if isinstance(value, context.Disguised):
        return value.member(name) if hasattr(value.kind, name) else None  # type: ignore[no-any-return]
    method = getattr(type(value), name, None)
    return functools.partial(routed(method), value) if is_users(method) else None


def carries(value: object, depth: int = _DEPTH) -> bool:
    """Whether a value is traced, or is a dict, a closure or an object that holds one that is."""
    if type(value) in PLAIN_TYPES or isinstance(value, np.ndarray | context.Symbolic):
        return is_traced(value)
    if not depth or isinstance(value, type | types.ModuleType) or type(value).__module__.startswith("pandas"):
        return False
    if isinstance(value, list | tuple):
        return any(carries(item, depth) for item in value if type(item) not in (int, float, str))
    if isinstance(value, types.FunctionType):
        return any(carries(cell, depth) for cell in value.__closure__ or ())
    if isinstance(value, types.MethodType):
        return carries(value.__self__, depth)
    parts = [*kept.attributes_of(value).values(), *(dict.values(value) if isinstance(value, dict) else ())]
    return is_traced(value) or carries(parts, depth - 1)


def construct(cls: Any, /, *args: object, **kwargs: object) -> Any:
    """`type.__call__`."""
    new = cls.__new__
    instance = new(cls) if new is object.__new__ else _method(new)(cls, *args, **kwargs)
    if not issubclass(made := class_of(instance), cls) or made.__init__ is object.__init__:  # type: ignore[misc]
        return instance
    _method(made.__init__)(instance, *args, **kwargs)  # type: ignore[misc]
    return instance


def _method(function: Any) -> Any:
    return routed(function) if isinstance(function, types.FunctionType) else function


def operands(values: Sequence[object], depth: int = 2) -> Iterator[object]:
    for value in values:
        if type(value) in (list, tuple):
            yield from operands(value, depth - 1) if depth else ()  # type: ignore[arg-type]
        elif type(value) not in PLAIN_TYPES and not isinstance(value, type):
            yield value


def _overriding(values: Sequence[object], name: str) -> list[object]:
    """One of each class that has its own say, in NumPy's order: subclasses first, and else from left to right."""
    found: list[object] = []
    for value in operands(values):
        cls = class_of(value)
        if cls not in map(class_of, found) and (table.is_subclassed(value) or is_users(getattr(cls, name, None))):
            place = next((i for i, other in enumerate(found) if issubclass(cls, class_of(other))), len(found))
            found.insert(place, value)
    return found


def overridden(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """A NumPy call that is handed to a class of the user's, or of a library's such as one for units. Else None."""
    given: tuple[object, ...]
    if function is np.ufunc or function is table.OPERATOR or getattr(function, "__objclass__", None) is np.ufunc:
        ufunc, *inputs = args
        method = inputs.pop(0) if function is np.ufunc else getattr(function, "__name__", "__call__")
        if method == "__call__" and inputs[ufunc.nin :]:
            inputs, kwargs = inputs[: ufunc.nin], kwargs | {"out": tuple(inputs[ufunc.nin :])}
        elif method in ("reduce", "accumulate"):
            inputs, kwargs = inputs[:1], dict(zip(("axis", "dtype", "out"), inputs[1:])) | kwargs
        out, kwargs = kwargs.get("out"), {key: value for key, value in kwargs.items() if key != "out"}
        kwargs |= {} if out is None or out is ... else {"out": out if type(out) is tuple else (out,)}
        name, given = "__array_ufunc__", (ufunc, method, *inputs)
        takers = _overriding([x for x in inputs if type(x) not in (list, tuple)] + [kwargs.get("out")], name)
    elif type(function) is _DISPATCHED:
        takers = _overriding([*args, *kwargs.values()], name := "__array_function__")
        given, kwargs = (function, tuple(map(class_of, takers)), tuple(args), kwargs), {}
    else:
        return None

    def call() -> Any:
        for taker in takers:
            method = special(table.disguised(taker), name)
            if method is not None and (result := method(*given, **kwargs)) is not NotImplemented:
                return result
        classes = " and ".join(class_of(taker).__name__ for taker in takers)
        raise BadTypeError(f"{given[0].__name__} is not implemented for these {classes} operands")  # type: ignore[attr-defined]

    return call if takers else None


table.register(table.OVERRIDDEN, overridden)
