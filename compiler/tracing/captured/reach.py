"""Captured state that code which is not routed could read. No hook tells what it does read, so all of it is watched."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import is_installed, is_library, is_users
from gradfuse.compiler.tracing.captured.generators import is_generator
from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.captured.watch import Watch, receiver
from gradfuse.compiler.tracing.python import rewrite
from gradfuse.compiler.tracing.trace import current


@functools.lru_cache(maxsize=256)
def _assigned_first(code: types.CodeType) -> set[str]:
    """The outer names that code assigns before it loads them."""
    uses = [(i.argval, i.opname) for i in dis.get_instructions(code) if i.opname.endswith(("GLOBAL", "DEREF"))]
    return {name for name, first in dict(reversed(uses)).items() if first.startswith("STORE")}


def note_outer(function: types.FunctionType, name: str, hide: bool = False) -> Any:
    """Watch one of a function's free or global variables, and return what the function should see."""
    watch = current().watch
    assert watch is not None
    holder: Any = function.__globals__
    key: object = (name,)
    get: Callable[[Any], Any] = operator.methodcaller("get", name, MISSING)
    if name in function.__code__.co_freevars and function.__closure__:
        key = ".cell_contents"
        holder, get = (
            function.__closure__[function.__code__.co_freevars.index(name)],
            operator.attrgetter("cell_contents"),
        )
    watch.root(holder, "")
    if not hide and name not in _assigned_first(function.__code__):  # no hook will tell when it is read
        watch.accesses.read(holder, key)
    with contextlib.suppress(ValueError):  # a cell that is not yet filled
        value = get(holder)
        return value if isinstance(value, context.Symbolic) else watch.step(holder, key, get, name, value, hide)
    return MISSING


def is_users_namespace(value: object) -> bool:
    """Whether this is a module or a class of the user's."""
    if not isinstance(value, type | types.ModuleType):
        return False
    name = value.__module__ if isinstance(value, type) else value.__name__
    module = sys.modules.get(name) if isinstance(value, type) else value
    file = getattr(module, "__file__", None) or ""
    return not is_library(name, file) and bool(file or name not in sys.stdlib_module_names)


def _module_of(value: types.FunctionType | type | types.ModuleType) -> str:
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__module__ if isinstance(value, type) else value.__name__


def _wrapped(value: object) -> list[Any]:
    """What a container holds, or the functions behind a method, descriptor or decorator."""
    if isinstance(value, list | tuple | set | dict):
        return list(dict.values(value) if isinstance(value, dict) else value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property | functools.partial):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    own = getattr(value, "__dict__", {}) if callable(value) and not isinstance(value, type) else {}
    return [own.get("__wrapped__"), *(own["registry"].values() if "dispatch" in own and "registry" in own else ())]


def _members(watch: Watch, holder: object, names: frozenset[str]) -> list[Any]:
    """Watch those of a module's, class's or object's own attributes that have these names, and that no more appear."""
    present = names & vars(holder).keys()
    if not isinstance(holder, types.FunctionType):
        watch.fact(holder, names, lambda new: names & vars(new).keys() == present)
    special = [n for n, value in vars(holder).items() if isinstance(holder, type) and n[:2] == "__" and is_users(value)]
    for name in present:
        watch.accesses.read(holder, f".{name}")
    return [
        watch.step(holder, ("vars", name), lambda new, name=name: vars(new)[name], f".{name}", vars(holder)[name])  # type: ignore[misc]
        for name in sorted({*present, *special})
        if not isinstance(vars(holder)[name], context.Symbolic)
    ]


def note_unrouted(function: Any, *arguments: object) -> None:
    """Watch all that a function could read, and that the functions and methods which it could call could read."""
    watch, memo = current().watch, current().memo
    if watch is None:
        return
    given = [value for value in arguments if watch.knows(value)]
    if (key := ("unrouted", function, *map(id, given))) in memo:
        return
    memo[key] = None
    stack: list[Any] = [function, *given]
    holders = []
    seen: dict[int, Any] = {}
    names: set[str] = set()
    while stack:
        while stack:
            if id(value := stack.pop()) in seen:
                continue
            seen[id(value)] = value
            watch.whole(value)
            if isinstance(value, list | dict | set | np.ndarray):
                watch.accesses.read(value)
            stack += _wrapped(value)
            if isinstance(value, types.FunctionType | type | types.ModuleType) and is_installed(_module_of(value)):
                continue
            if is_users(value) and rewrite.HOOKS not in value.__code__.co_freevars:
                for code in rewrite.nested_code(value.__code__):
                    names |= {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
                    stack += [sys.modules[name] for name in code.co_names if name in sys.modules]  # it may import them
                stack += [note_outer(value, name) for name in sorted(rewrite.outer_names(value.__code__))]
            elif is_users_namespace(value):
                stack += getattr(value, "__bases__", ()) if isinstance(value, type) else ()
                watch.root(value, value.__name__)
            elif is_users_namespace(type(value)):
                stack.append(type(value))
            elif not isinstance(value, types.SimpleNamespace):
                continue
            if watch.knows(value) and hasattr(value, "__dict__"):
                holders.append(value)
        wanted = frozenset(names)
        current().may_draw |= "random" in names or any(is_generator(receiver(value)) for value in seen.values())
        stack = [item for holder in holders for item in _members(watch, holder, wanted) if id(item) not in seen]
