"""Code that is not routed would read a plain array in place of its shadow, wherever in its arguments that lies."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_CODE = (type, types.ModuleType, types.FunctionType, context.Symbolic)
_SIMPLE = frozenset({Tracer, int, float, np.float64})
STAND_INS: list[Callable[[Any], Any]] = []  # each makes the stand-in for one kind of object, and None for others
WRITTEN: list[Callable[..., Any]] = []  # each gives the stand-in that a write to one kind of object goes to, or None
WRITERS: set[str] = set()  # methods of such objects whose traced forms write to the object itself


@functools.lru_cache(maxsize=1024)
def _is_opaque(module: str) -> bool:
    return module.partition(".")[0] in ("scipy", "pandas", "torch")


def is_opaque(value: object) -> bool:
    """Whether this is an object of a library's, whose compiled code reads the arrays that it holds."""
    return _is_opaque(type(value).__module__)


def replacement(holder: Any) -> Any:
    """What has replaced a library's object for good, if anything; else the value."""
    objects = current().shadows.objects
    return objects[id(holder)][1] if id(holder) in objects else holder


def is_replaced(holder: object) -> bool:
    return id(holder) in current().shadows.objects


def holds_shadow(value: object) -> bool:
    shadows, opaque = current().shadows, is_opaque(value)

    def skip(item: object) -> bool:  # a table's strings could be millions
        return isinstance(item, types.FunctionType) or (
            opaque and isinstance(item, np.ndarray) and item.dtype == object
        )

    return any(map(shadows.covers, kept.within(value, skip)))


def stand_in(holder: Any) -> Any:
    """What takes the place of a library's object that holds traced values; else the value."""
    if not is_opaque(holder) or not current().shadows:
        return holder
    if (found := replacement(holder)) is not holder or not holds_shadow(holder):
        return found
    table.load_pending()
    for make in STAND_INS:
        if (made := make(holder)) is not None:
            return made
    if type(holder).__module__.startswith("scipy"):  # its own Python is then traced
        _expose(holder)
        if not holds_shadow(holder):
            return holder
    raise GradfuseError(
        f"traced values were written into an array that this {type(holder).__name__} holds, and it cannot read them",
        "Fill the array first, and then make the object from it.",
    )


def _expose(holder: Any) -> None:
    """Put stand-ins in place of an object's arrays, for code that is not routed and would read the plain ones."""
    trace = current()
    for name, old in kept.attributes(holder).items() if trace.shadows else ():
        for key, item in list(old.items()) if type(old) is dict else ():
            if isinstance(item, np.ndarray) and (shadow := trace.shadows.find(item)) is not None:
                old[key] = shadow  # type: ignore[index]
                trace.cleanups.append(functools.partial(operator.setitem, old, key, item))
        if isinstance(old, np.ndarray) and (shadow := trace.shadows.find(old)) is not None:
            kept.put_attribute(holder, name, shadow)
            trace.cleanups.append(functools.partial(kept.put_attribute, holder, name, old))


def written(holder: object, *operands: object) -> Any:
    """The stand-in that takes a write to a library's object, if the object itself cannot."""
    if not is_opaque(holder) and not isinstance(holder, context.Composite):
        return None
    table.load_pending()
    return next((found for find in WRITTEN if (found := find(holder, *operands)) is not None), None)


def call(function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    if not current().shadows or (not kwargs and _SIMPLE.issuperset(map(type, args))):
        return function(*args, **kwargs)
    with _exposed(*args, *kwargs.values()) as seen:
        return function(*seen[: len(args)], **dict(zip(kwargs, seen[len(args) :])))


@contextlib.contextmanager
def _exposed(*values: Any) -> Iterator[list[Any]]:
    """The values, with shadows in place of the plain arrays all through them for as long as the block runs."""
    shadows = current().shadows
    undo: list[Callable[[], object]] = []
    seen: dict[int, tuple[object, object]] = {}

    def swap(get: Callable[[], object], put: Callable[[Any], object], old: object) -> None:
        if (new := visit(old)) is not old:
            put(new)
            undo.append(lambda: put(old) if get() is new else None)

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value if (found := shadows.find(value)) is None else found
        if isinstance(value, (*_CODE, int, float, str)):
            return value
        if id(value) in seen:
            return seen[id(value)][1]
        if is_opaque(value):
            return stand_in(value)
        seen[id(value)] = value, value
        if isinstance(value, tuple):
            items = list(map(visit, value))
            if any(new is not old for new, old in zip(items, value)):
                seen[id(value)] = value, tuple.__new__(type(value), items)
            return seen[id(value)][1]
        if isinstance(value, dict | list | collections.deque | np.ndarray):
            target: Any = value.flat if isinstance(value, np.ndarray) else value
            for key, item in list(dict.items(value) if isinstance(value, dict) else enumerate(target)):
                swap(functools.partial(_item, target, key), functools.partial(target.__setitem__, key), item)
        for name, item in kept.attributes(value).items():
            get = functools.partial(getattr, value, name, None)
            swap(get, functools.partial(kept.put_attribute, value, name), item)
        return value

    try:
        yield [visit(value) if holds_shadow(value) else value for value in values]
    finally:
        while undo:
            undo.pop()()


def _item(holder: Any, key: object) -> object:
    with contextlib.suppress(LookupError):
        return holder[key]
    return None
