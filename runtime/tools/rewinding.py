"""All the state that a function can reach, kept so that each of its calls can start from it, and leave it as it was."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.origin import is_library
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.python.rewrite import nested_code
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.eager.taping import private_copy

_MISSING = object()
_ATOMS = int, float, complex, str, bytes, type(None), np.generic
_PLAIN_DATA = "scipy", "sklearn"  # libraries whose objects are safe to put back attribute by attribute


def _same(old: Iterable[object], new: Iterable[object]) -> bool:
    old, new = list(old), list(new)
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


class Rewinder:
    """State is put back in place, so every alias of it sees that. Iterators, files and the like cannot be."""

    def __init__(self, fn: Callable[..., Nested], args: tuple[Nested, ...]) -> None:
        self._home = _package(getattr(program.unwrapped(fn), "__module__", None))
        self._undo: list[Callable[[], object]] = []
        self._names: set[str] = set()  # all that the code seen so far could read or write in a module
        self._modules: dict[int, tuple[dict[str, object], set[str]]] = {}  # with the names that are already kept
        seen: dict[int, object] = {}
        torch = getattr(sys.modules.get("torch"), "default_generator", None)
        stack: list[object] = [fn, args, torch]
        self._keep(np.random.get_state, np.random.set_state)
        self._keep(random.getstate, random.setstate)
        while stack:
            if not isinstance(value := stack.pop(), _ATOMS) and id(value) not in seen:
                seen[id(value)] = value
                stack += [*self._contents(value), *self._attributes(value)]
            if not stack:
                stack += self._globals()

    def __call__(self, function: Callable[..., Nested], /, *args: Nested) -> Nested:
        """The result of a call, which shares no array with the state."""
        with self.rewinding():
            return trees.map_leaves(private_copy, function(*trees.map_leaves(private_copy, args)))

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        try:
            yield
        finally:
            for undo in self._undo:
                undo()

    def _is_users(self, name: str | None) -> bool:
        """Whether a module is the user's. Of installed packages, only the function's own counts."""
        module = sys.modules.get(name or "")
        file = getattr(module, "__file__", None) or ""
        if is_library(name or "", file) or (not file and _package(name) in sys.stdlib_module_names):
            return False
        return "-packages" not in file or _package(name) == self._home

    def _keep(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._undo.append(functools.partial(put, get()))

    def _keep_slot(
        self, get: Callable[[], object], put: Callable[[object], object], remove: Callable[[], object]
    ) -> object:
        """One variable, which may be unbound."""

        def read() -> object:
            with contextlib.suppress(AttributeError, KeyError, ValueError):
                return get()
            return _MISSING

        old = read()
        self._undo.append(lambda: read() is old or (remove() if old is _MISSING else put(old)))
        return old

    def _keep_attribute(self, holder: object, name: str) -> object:
        return self._keep_slot(
            lambda: object.__getattribute__(holder, name),
            lambda old: object.__setattr__(holder, name, old),
            lambda: object.__delattr__(holder, name),
        )

    def _keep_items(self, holder: Any, items: Callable[[], Iterable[Any]], fill: Callable[[Any], object]) -> list[Any]:
        old = list(items())

        def undo() -> None:
            if not _same(old, items()):
                holder.clear()
                fill(old)

        self._undo.append(undo)
        return old

    def _keep_array(self, values: np.ndarray[Any, Any]) -> None:
        old = values.copy()
        if values.flags.writeable:  # and it is written only if it has changed, as it may be a mapped file
            self._undo.append(lambda: values.tobytes() == old.tobytes() or values.__setitem__(..., old))

    def _contents(self, value: Any) -> Iterable[object]:
        """Keep what a value holds other than in attributes, and return the objects among that."""
        if isinstance(value, np.ndarray):
            self._keep_array(value)
            return value.flat if value.dtype == object else ()
        if isinstance(value, dict):
            return self._keep_items(
                value,
                lambda: (part for pair in value.items() for part in pair),
                lambda old: list(map(value.__setitem__, old[::2], old[1::2])),
            )
        if isinstance(value, list | collections.deque | set):
            return self._keep_items(value, value.__iter__, value.update if isinstance(value, set) else value.extend)
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, bytearray | array.array):
            self._keep(lambda: value[:], lambda old: value == old or value.__setitem__(slice(None), old))
        elif isinstance(value, np.random.Generator):
            return [value.bit_generator]
        elif isinstance(value, np.random.BitGenerator):
            self._keep(lambda: value.state, lambda old: setattr(value, "state", old))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._keep(value.getstate, value.setstate)
        elif isinstance(value, _classes("numpy.random", "RandomState") + _classes("torch", "Generator")):
            self._keep(value.get_state, value.set_state)
        elif isinstance(value, _classes("pandas", "Series", "DataFrame")):
            self._keep(value.copy, lambda old: value.equals(old) or value.__init__(old.copy()))
        elif isinstance(value, types.CellType):
            return [self._keep_attribute(value, "cell_contents")]
        return self._behind(value)

    def _behind(self, value: Any) -> Iterable[object]:
        """What calling a value may reach."""
        if isinstance(value, types.FunctionType):
            if self._is_users(value.__globals__.get("__name__")):
                names = {name for code in nested_code(value.__code__) for name in code.co_names}
                self._names |= names
                self._modules.setdefault(id(value.__globals__), (value.__globals__, set()))
                imported = [sys.modules[name] for name in names if name in sys.modules]
                return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *imported]
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, property):
            return [value.fget, value.fset]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, functools.cached_property):
            return [value.func]
        elif isinstance(value, Compiled):
            return [value._dispatcher.fn]
        own = getattr(value, "__dict__", {}) if callable(value) or isinstance(value, classmethod) else {}
        return [own.get("__wrapped__"), own.get("_rules"), getattr(value, "__func__", None) if own else None]

    def _attributes(self, value: object) -> Iterable[object]:
        """Keep the attributes of one of the user's objects or classes, and return what they hold."""
        if isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                self._modules.setdefault(id(vars(value)), (vars(value), set()))
            return ()
        if isinstance(value, type):
            return self._keep_class(value) if self._is_users(value.__module__) else ()
        cls = type(value)
        data = _package(cls.__module__) in _PLAIN_DATA or isinstance(
            value, types.SimpleNamespace | argparse.Namespace | collections.UserDict | collections.UserList
        )
        if not data and not self._is_users(cls.__module__):
            return ()
        members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        return [cls, getattr(value, "__dict__", None), *(self._keep_attribute(value, name) for name in slots)]

    def _keep_class(self, cls: type) -> list[object]:
        old = dict(vars(cls))

        def undo() -> None:
            for name in vars(cls).keys() - old.keys():
                delattr(cls, name)
            for name, member in old.items():
                if vars(cls).get(name, _MISSING) is not member:
                    setattr(cls, name, member)

        self._undo.append(undo)
        return [*cls.__bases__, *(member for name, member in old.items() if name[:2] != "__" or callable(member))]

    def _globals(self) -> list[object]:
        found = []
        for namespace, kept in self._modules.values():
            for name in self._names - kept:
                if name[:2] != "__":
                    methods = namespace.__getitem__, namespace.__setitem__, namespace.__delitem__
                    found.append(self._keep_slot(*(functools.partial(method, name) for method in methods)))
            kept |= self._names
        return found


def _classes(module: str, *names: str) -> tuple[type[Any], ...]:
    """Classes of a library that the user may not have imported."""
    return tuple(getattr(sys.modules[module], name) for name in names) if sys.modules.get(module) else ()
