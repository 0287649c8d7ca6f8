"""What a function read from outside its arguments, so that a later call can tell whether that has changed.

Each read is a step from an earlier one: a global, then its attribute, then that one's item. An array or float
that is followed becomes a hidden input; any other value is compiled in, and compared on each call.
"""

from __future__ import annotations

import collections
import hashlib
import operator
import sys
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfuse.compiler.origin import is_library
from gradfuse.compiler.trees import Static

_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
_BY_IDENTITY = (types.FunctionType, types.ModuleType, type, np.ufunc)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_LARGE_BYTES = 1 << 16  # comparing a larger array on each call would cost more than folding it saves
_LIBRARY_DEPTH = 2  # how far into a library's object, such as a spline or a sparse matrix, its data is looked for


def same_atom(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and repr(old) == repr(new))


def _belongs_to_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
    return is_library(module, getattr(value, "__file__", None) or "" if isinstance(value, types.ModuleType) else "")


@dataclass
class Read:
    parent: int  # the read that gave the holder; -1 for a root
    get: Callable[[Any], Any]
    holds: Callable[[Any], bool]
    path: tuple[Hashable, ...]
    label: str
    alias: int = -1  # an earlier read that must give this very object


class Watch:
    """`follow` holds the paths that have been seen to change; None makes no hidden inputs at all.

    A `snapshot` is seldom compared, so it keeps digests of arrays rather than copies.
    """

    def __init__(self, follow: set[tuple[Hashable, ...]] | None = None, snapshot: bool = False) -> None:
        self.follow, self._snapshot = follow, snapshot
        self.reads: list[Read] = []
        self.hidden: dict[int, Any] = {}  # read -> the traced input that stands for it
        self.make_input: Callable[[Any, str], Any] | None = None
        self.volatile = ""  # state that the function both changes and reads: no call can reuse this trace
        self._values: list[Any] = []
        self._index: dict[int, int] = {}
        self._steps: dict[tuple[Any, ...], int] = {}
        self._whole: set[int] = set()
        self._written: dict[tuple[int, Any], bool] = {}  # (holder, key) -> whether the old value went into the new

    def knows(self, value: Any) -> bool:
        return id(value) in self._index

    def root(self, value: Any, label: str) -> None:
        if not self.knows(value) and not isinstance(value, _ATOMS):
            self._add(Read(-1, lambda _: value, lambda _: True, (id(value),), label), value)

    def _add(self, read: Read, value: Any) -> int:
        if not isinstance(value, _ATOMS):
            self._index.setdefault(id(value), len(self.reads))
        self.reads.append(read)
        self._values.append(value)
        return len(self.reads) - 1

    def step(self, holder: Any, key: Any, get: Callable[[Any], Any], label: str, value: Any, hide: bool = False) -> Any:
        """Note that `get(holder)` gave `value`, and return what the function should see."""
        if (updated := self._written.get((id(holder), key))) is not None:
            self.volatile = self.volatile or (label if updated else "")
            return value
        parent = self._index[id(holder)]
        position = self._steps.get((parent, key))
        if position is None:
            above = self.reads[parent]
            read = Read(parent, get, self._test(value), (*above.path, key), (above.label + label).lstrip("."))
            if not isinstance(value, _ATOMS):
                read.alias = self._index.get(id(value), -1)
            position = self._steps[parent, key] = self._add(read, value)
            if isinstance(value, types.MethodType):
                self.step(value, ".__self__", operator.attrgetter("__self__"), "", value.__self__)
            if hide and isinstance(value, float) and read.path in (self.follow or ()):
                read.holds = lambda new: type(new) is type(value)
                self._hide(position)
        if isinstance(value, float) and position in self.hidden and not hide:
            self.reads[position].holds = self._test(value)
        return self.hidden[position] if hide and isinstance(value, float) and position in self.hidden else value

    @staticmethod
    def _test(value: Any) -> Callable[[Any], bool]:
        if isinstance(value, _ATOMS):
            return lambda new: same_atom(value, new)
        if isinstance(value, np.ndarray):
            kind = type(value), value.shape, value.dtype
            return lambda new: type(new) is kind[0] and (new.shape, new.dtype) == kind[1:]
        if isinstance(value, types.MethodType):
            return lambda new: getattr(new, "__func__", None) is value.__func__
        if isinstance(value, _CONTAINERS) or not (isinstance(value, _BY_IDENTITY) or callable(value)):
            return lambda new: type(new) is type(value)
        return lambda new: new is value or Static(new) == Static(value)

    def _hide(self, position: int) -> None:
        assert self.make_input is not None
        self.hidden[position] = self.make_input(self._values[position], self.reads[position].label)

    def wrote(self, holder: Any, key: Any, updated: bool) -> None:
        self._written.setdefault((id(holder), key), updated)

    def use(self, value: Any) -> Any:
        """Note that the function may read all of a captured array or container, and return what it should see."""
        position = self._index[id(value)]
        if type(value) is np.ndarray and self.follow is not None and id(value) not in self._whole:
            large = value.nbytes >= _LARGE_BYTES and value.dtype.kind in "fc"
            moving = self.reads[position].path in self.follow and value.dtype.kind in "biufc"
            if position not in self.hidden and (large or moving):
                self._hide(position)
            if position in self.hidden:
                return self.hidden[position]
        if isinstance(value, (np.ndarray, *_CONTAINERS)) or _belongs_to_library(value):
            self.whole(value, objects=False)
        return value

    def whole(self, value: Any, objects: bool = True) -> None:
        """Compare all that can be reached from a captured value. The user's own objects count only with `objects`."""
        stack = [(value, _LIBRARY_DEPTH)]
        while stack:
            item, depth = stack.pop()
            if isinstance(item, _ATOMS + _BY_IDENTITY) or id(item) in self._whole or not self.knows(item):
                continue
            library = _belongs_to_library(item)
            if objects or library or isinstance(item, _CONTAINERS):
                self._whole.add(id(item))
                if library and not isinstance(item, (np.ndarray, *_CONTAINERS)):
                    depth -= 1
                stack += [(child, depth) for child in self._contents(item, depth >= 0)]

    def _contents(self, item: Any, deeper: bool) -> list[Any]:
        position = self._index[id(item)]
        above = self.reads[position]

        def compare(holds: Callable[[Any], bool]) -> None:
            self._add(Read(position, lambda same: same, holds, above.path, above.label), None)

        if (id(item), None) in self._written:
            self.volatile = self.volatile or above.label
        if isinstance(item, np.ndarray):
            contents = self._fingerprint(item)
            compare(lambda new: bool(self._fingerprint(new) == contents))
        elif hasattr(type(item), "to_numpy"):
            parts = list(map(self._fingerprint, (item, *getattr(item, "axes", ()))))
            compare(lambda new: list(map(self._fingerprint, (new, *getattr(new, "axes", ())))) == parts)
        elif isinstance(item, set | frozenset):
            members = frozenset(item)
            compare(lambda new: bool(new == members))
        elif isinstance(item, list | tuple | dict | collections.deque):
            keys = list(item.keys()) if isinstance(item, dict) else list(range(len(item)))
            compare(lambda new: list(new.keys()) == keys if isinstance(new, dict) else len(new) == len(keys))
            return [self.step(item, (k,), operator.itemgetter(k), f"[{k!r}]", item[k]) for k in keys]
        elif deeper and not is_library("", _file_of(type(item))) or isinstance(item, types.SimpleNamespace):
            names = [*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())]
            present = [name for name in names if not name.startswith("__") and hasattr(item, name)]
            return [self.step(item, f".{n}", operator.attrgetter(n), f".{n}", getattr(item, n)) for n in present]
        else:
            compare(lambda new: new is item or isinstance(item, types.BuiltinMethodType | types.MethodType))
        return []

    def _fingerprint(self, value: Any) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return array.shape, repr(array.tolist())
        return array.shape, hashlib.sha256(array.tobytes()).digest() if self._snapshot else array.tobytes()

    def take_examples(self) -> list[Any]:
        """The hidden inputs as the trace saw them."""
        examples, self.hidden = list(self.hidden.values()), dict.fromkeys(self.hidden)
        return examples

    def finish(self) -> None:
        """Drop what only the trace needed."""
        self.hidden = {position: self._values[position] for position in self.hidden}
        self.make_input = None
        for table in self._values, self._index, self._steps, self._whole, self._written:
            table.clear()

    def replay(self) -> list[Any] | Read:
        """The hidden inputs as they are now, or the first read that gives something else."""
        values: list[Any] = []
        for read in self.reads:
            try:
                value = read.get(values[read.parent] if read.parent >= 0 else None)
            except (LookupError, AttributeError, ValueError, TypeError):
                return read
            if not read.holds(value) or (read.alias >= 0 and value is not values[read.alias]):
                return read
            values.append(value)
        if self.volatile:
            return Read(-1, id, bool, (), self.volatile)
        return [values[position] for position in self.hidden]


def _file_of(cls: type) -> str:

    return getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
