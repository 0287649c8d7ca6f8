"""The caller's containers and objects as they were, so that no stand-in stays in them when a trace ends."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import context

MISSING = object()
_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, context.Symbolic, context.Tracing)
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), np.float64})
_SEQUENCES = (list, collections.deque)


def within(value: object, skip: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """A value and all the data that it holds, in objects of any kind. Code and its globals are not data."""
    stack, seen = [value], set()
    while stack:
        if type(item := stack.pop()) in _ATOMS or id(item) in seen or skip(item):
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, np.ndarray):
            stack += list(item.flat) if item.dtype == object else ()
        elif isinstance(item, types.FunctionType):
            stack += item.__closure__ or ()
        elif not isinstance(item, _ENDS):
            stack += gc.get_referents(item)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    own = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: slot for items in own for name, slot in items if isinstance(slot, types.MemberDescriptorType)}


def attributes(holder: object) -> dict[str, object]:
    """What an object stores, in its dict and its slots."""
    found: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        found |= vars(holder) if isinstance(holder, type) else object.__getattribute__(holder, "__dict__")
    for name, slot in _slots(type(holder)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(holder)
    return found


def put_attribute(holder: object, name: str, value: object) -> None:
    """Store or remove an attribute, past any `__setattr__`."""
    if isinstance(holder, type | types.CellType):
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)
    elif slot := _slots(type(holder)).get(name):  # type: ignore[arg-type]
        slot.__delete__(holder) if value is MISSING else slot.__set__(holder, value)
    elif value is MISSING:
        del vars(holder)[name]
    else:
        vars(holder)[name] = value


def items_of(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, np.ndarray):
        return list(holder.flat) if holder.dtype == object else None
    return list(holder) if isinstance(holder, (*_SEQUENCES, set)) else None


def attributes_of(holder: object) -> dict[str, object]:
    if not isinstance(holder, types.CellType):
        return attributes(holder)
    with contextlib.suppress(ValueError):  # it is empty
        return {"cell_contents": holder.cell_contents}
    return {}


class Change(NamedTuple):
    """`key` is as a `Watch` has it, or None where a container has grown or shrunk."""

    holder: object
    key: Hashable
    old: object
    undone: bool


class Kept:
    def __init__(self) -> None:
        self._before: dict[int, tuple[object, dict[str, object], Any]] = {}
        self._plain: dict[int, object] = {}  # what is known to hold no stand-in
        self.written: dict[int, tuple[object, dict[str, object], Any]] = {}  # as they were; kept past `restore`

    def note(self, holder: object) -> None:
        """Call this before anything can write to `holder`."""
        if id(holder) not in self._before and type(holder) not in _ATOMS and not isinstance(holder, context.Symbolic):
            self._before[id(holder)] = holder, attributes_of(holder), items_of(holder)
            if isinstance(holder, collections.UserDict | collections.UserList):
                self.note(holder.data)
            for part in holder.maps if isinstance(holder, collections.ChainMap) else ():
                self.note(part)

    def writing(self, holder: object) -> None:
        """Note that the user's own code writes to `holder`, or to an array's numbers."""
        if id(holder) in self.written:
            return
        if isinstance(holder, np.ndarray):
            shadows = getattr(context.ACTIVE.get(), "shadows", None)  # which put back what they cover
            if holder.flags.writeable and not (shadows and shadows.covers(holder)):
                self.written[id(holder)] = holder, {}, holder.copy()
        elif id(holder) in self._before:
            self.written[id(holder)] = self._before[id(holder)]

    def rewind(self) -> None:
        """Undo those writes, plain ones too, so that a function that is run again finds what it found at first."""
        for holder, named, items in reversed(self.written.values()):
            now = attributes_of(holder)
            for name in {*named, *now}:
                if (old := named.get(name, MISSING)) is not now.get(name, MISSING):
                    put_attribute(holder, name, old)
            if isinstance(holder, np.ndarray):
                holder[...] = items
            elif isinstance(holder, dict):
                for key in holder.keys() - items.keys():
                    del holder[key]
                for key, old in items.items():
                    holder[key] = old
            elif isinstance(holder, (*_SEQUENCES, set)):
                holder.clear()
                holder.update(items) if isinstance(holder, set) else holder.extend(items)

    def held(self, holder: object, key: Hashable, is_item: bool) -> object:
        """What an attribute or an item was when the holder was noted."""
        _, named, items = self._before.get(id(holder), (holder, {}, None))
        with contextlib.suppress(LookupError, TypeError):
            return items[key] if is_item else named[str(key)]
        return MISSING

    def restore(self) -> list[Change]:
        """Undo each write that has left a stand-in behind. Other writes stay, as in Python."""
        changes: list[Change] = []
        # Lists come first, so that a new one that is then empty again can stay where it was put.
        for holder, named, items in sorted(self._before.values(), key=lambda entry: not isinstance(entry[0], list)):
            for name, old, undone in self._differences(named, attributes_of(holder)):
                changes.append(Change(holder, f".{name}", old, undone))
                if undone:
                    put_attribute(holder, name, old)
            if isinstance(holder, dict):
                changes += self._restore_dict(holder, items)
            elif items is not None:
                changes += self._restore_sequence(holder, items)
        self._before.clear()
        self._plain.clear()
        return changes

    def _is_traced(self, value: object) -> bool:
        passed = {}
        for item in within(value, lambda item: id(item) in self._plain):
            if isinstance(item, context.Symbolic):
                return True
            passed[id(item)] = item
        self._plain |= passed
        return False

    def _differences(self, before: dict[Any, object], now: dict[Any, object]) -> list[tuple[Any, object, bool]]:
        keys = {id(key): value for key, value in before.items()}  # a traced key can no longer be hashed
        return [
            (key, old, self._is_traced((key, value)))
            for key, value in now.items()
            if (old := keys.get(id(key), MISSING)) is not value
        ]

    def _restore_dict(self, holder: dict[Any, object], before: dict[Any, object]) -> list[Change]:
        found = self._differences(before, holder)
        if any(undone and self._is_traced(key) for key, _, undone in found):
            holder.clear()
            holder.update(before)
            return [Change(holder, None, MISSING, True)]
        for key, old, undone in found:
            if undone:
                holder.pop(key) if old is MISSING else holder.__setitem__(key, old)
        return [Change(holder, (key,), old, undone) for key, old, undone in found]

    def _restore_sequence(self, holder: Any, before: list[object]) -> list[Change]:
        now = items_of(holder)
        moved = [i for i, item in enumerate(now) if i >= len(before) or item is not before[i]]
        undone = self._is_traced([now[i] for i in moved])
        if undone and isinstance(holder, np.ndarray):
            for i in moved:
                holder.flat[i] = before[i]
        elif undone:
            holder.clear()
            holder.update(before) if isinstance(holder, set) else holder.extend(before)
        if len(now) != len(before):
            return [Change(holder, None, MISSING, undone)]
        return [Change(holder, (i,), before[i], undone) for i in moved]
