"""What a function read from outside its arguments, so that a later call can tell whether that has changed.

Each read is a step from an earlier one: a global, then its attribute, then that one's item. An array or float
that is followed becomes a hidden input; any other value is compiled in, and compared on each call.
"""

from __future__ import annotations

import array
import collections
import contextvars
import enum
import hashlib
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import Origin, came_installed, is_installed, is_library, is_users, users_frame
from gradfuse.compiler.tracing.captured import carried, thinning
from gradfuse.compiler.tracing.captured.generators import is_generator, state_of
from gradfuse.compiler.tracing.captured.kept import MISSING, Change, Kept, attributes
from gradfuse.compiler.tracing.captured.thinning import Read
from gradfuse.compiler.tracing.foreign_arrays import contents, is_foreign_array
from gradfuse.compiler.tracing.objects import holdings
from gradfuse.compiler.tracing.tables import Sighting, is_frame, is_labelled
from gradfuse.compiler.tracing.trees import Route, Static, Tree, reached

_ATOMS = (int, float, complex, str, bytes, type(None), np.number, np.bool_, np.datetime64, np.dtype, range, slice)
_BY_IDENTITY = (types.FunctionType, types.CodeType, types.ModuleType, type, np.ufunc, enum.Enum)
_BUFFERS = (np.ndarray, np.void, array.array, bytearray, memoryview)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_NAMESPACES = ("SimpleNamespace", "Namespace")
_SEQUENCES = (list, tuple, collections.deque, collections.UserList)
_CONTAINERS = (*_SEQUENCES, dict, set, frozenset)
_LIBRARY_DEPTH = 2  # how far into a library's object, such as a spline or a sparse matrix, its data is looked for


def same_atom(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and repr(old) == repr(new))


def _belongs_to_library(value: object) -> bool:
    return _in_python(type(value)) or is_library(type(value).__module__, "")


def _in_python(cls: type) -> bool:
    """Whether a class is part of Python's standard library."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names and (file is None or is_library("", file))


def receiver(value: object) -> Any:
    """The object that a method is bound to; None for anything else."""
    holder = value.__self__ if isinstance(value, _METHODS) else None
    return None if isinstance(holder, types.ModuleType) else holder


class Reopen(BaseException):
    """The trace must start again, with the parameters of another argument's objects as inputs."""


class Watch:
    """`follow` holds the paths that have been seen to change; None makes no hidden inputs at all.

    A `snapshot` is seldom compared, so it keeps digests of arrays rather than copies.
    """

    def __init__(
        self, follow: set[tuple[Hashable, ...]] | None = None, snapshot: bool = False, warned: bool = False
    ) -> None:
        self.follow, self._snapshot = follow, snapshot
        self.warned = warned  # of state that the function carries to its next call
        self.kept, self.accesses = Kept(), carried.Accesses()
        self.generators: list[tuple[object, bytes]] = []  # the captured ones, as they were when first reached
        self.reads: list[Read] = []
        self.checks: list[tuple[int, Read]] = []  # once the trace has ended, those that each call makes again
        self._fixed: dict[int, Any] = {}  # and the values that those start from
        self._halves: dict[bool, list[tuple[int, Read]]] = {}
        self._is_broad = False  # while all of something is being noted
        self._arguments: dict[Hashable, int] = {}  # the start of a path, and its argument's position
        self.opened: set[int] = set()  # the arguments whose objects' parameters are inputs, though not differentiated
        self._originals: dict[int, object] = {}
        self._returned: set[int] = set()
        self.hidden: dict[int, Any] = {}  # read -> the traced input that stands for it
        self.make_input: Callable[[Any, str], Any] | None = None
        self.volatile = ""  # state that the function both changes and reads: no call can reuse this trace
        self.catches = False  # the function may catch a LinAlgError, which compiled code cannot do
        self._values: list[Any] = []
        self._index: dict[int, int] = {}
        self._steps: dict[tuple[Any, ...], int] = {}
        self._whole: set[int] = set()
        self._fed: list[object] = []  # arrays that were read, and then filled with traced values
        self._facts: set[tuple[int, Any]] = set()
        self._written: dict[tuple[int, Any], bool] = {}  # (holder, key) -> whether the old value went into the new

    def restart(self) -> None:
        """Forget what has been read, and undo what has been written, for another attempt at the same trace."""
        self.kept.rewind()
        vars(self).update(vars(Watch(self.follow, self._snapshot, self.warned)), opened=self.opened)

    def knows(self, value: object) -> bool:
        return id(value) in self._index

    def root(self, value: object, label: str) -> None:
        if not self.knows(value) and not isinstance(value, _ATOMS):
            self._add(Read(-1, lambda _: value, lambda _: True, (id(value),), label), value)

    def label(self, value: object) -> str:
        return self.reads[self._index[id(value)]].label

    def argument(self, value: object, label: str, route: Route, original: object = None) -> None:
        """An object at this place among the arguments of each call. The function may have a copy of the `original`."""
        if isinstance(value, _BY_IDENTITY + _ATOMS):
            return self.root(value, label)
        first, key = value if original is None else original, ("argument", route)
        self._arguments[key] = route[0][1]
        read = Read(
            -1,
            lambda args: first if args is None else reached(args, route),
            lambda new: type(new) is type(first),
            (key,),
            label,
        )
        read.alias = self._index.get(id(value), -1)
        self._add(read, value)
        if original is not None:
            pairs = zip(holdings(value)[1].values(), holdings(original)[1].values())
            self._originals |= {id(copy): old for (_, copy), (_, old) in pairs}
        return None

    def attributes(self, array: object) -> None:
        """Follow the attributes of an argument whose elements are an input, such as its units."""
        self.require(array, lambda new: True)
        for name, value in attributes(array).items():
            self.whole(self.step(array, f".{name}", operator.attrgetter(name), f".{name}", value))

    def note_copy(self, copy: object, original: object) -> None:
        """What is read of the one is checked in the other."""
        if self.knows(original):
            self._know(copy, self._index[id(original)])

    def _know(self, value: object, position: int) -> None:
        if not isinstance(value, _ATOMS) and not self.knows(value):
            self._index[id(value)] = position
            self.kept.note(value)  # which also keeps it alive

    def original(self, value: object) -> object:
        return self._originals.get(id(value), value)

    def open(self, value: object) -> None:
        """Note that a captured object's parameters are needed as leaves. If it is in an argument, so are that one's."""
        position = self._arguments.get(self.reads[self._index[id(value)]].path[0])
        if position is not None and position not in self.opened:
            self.opened.add(position)
            raise Reopen
        self.whole(value)

    def passing(self, generator: object) -> bool:
        """Have each call be given a captured generator, if it can be given anything; else require this one."""
        if self.follow is None:
            self.fact(generator, "is", lambda new: new is generator)
        else:
            self.hidden[self._index[id(generator)]] = generator
        return self.follow is not None

    def _add(self, read: Read, value: object) -> int:
        if not isinstance(value, _ATOMS):
            self._index.setdefault(id(value), len(self.reads))
            self.kept.note(value)
            self.generators += [(value, state_of(value))] if is_generator(value) else []
        read.theirs, read.broad = _is_theirs(), self._is_broad
        self.reads.append(read)
        self._values.append(value)
        return len(self.reads) - 1

    def step(
        self, holder: object, key: object, get: Callable[[Any], Any], label: str, value: Any, hide: bool = False
    ) -> Any:
        """Note that `get(holder)` gave `value`, and return what the function should see."""
        if hide:
            self.accesses.read(holder, key)
        if isinstance(value, context.Symbolic):
            return value
        if (updated := self._written.get((id(holder), key))) is not None:
            if updated and (not _is_theirs() or thinning.is_state(key, value, holder)):
                self.volatile = self.volatile or label
            return value
        parent = self._index[id(holder)]
        position = self._steps.get((parent, key))
        if position is None:
            above = self.reads[parent]
            read = Read(parent, get, self._test(value), (*above.path, key), (above.label + label).lstrip("."))
            read.same = ... if isinstance(value, np.ndarray) else value
            if not isinstance(value, _ATOMS):
                read.alias = self._index.get(id(value), -1)
            position = self._steps[parent, key] = self._add(read, value)
            if receiver(value) is not None:
                self.step(value, ".__self__", operator.attrgetter("__self__"), "", value.__self__)
            if isinstance(value, types.FunctionType) and value.__closure__ and above.path[0] in self._arguments:
                read.holds = lambda new: getattr(new, "__code__", None) is value.__code__  # each object has its own
                for i, cell in enumerate(value.__closure__):
                    self.step(value, ("cell", i), lambda new, i=i: new.__closure__[i], "", cell)  # type: ignore[misc]
            if hide and isinstance(value, float) and read.path in (self.follow or ()):
                read.holds = lambda new: type(new) is type(value)
                self._hide(position)
        self._know(value, position)
        if (read := self.reads[position]).theirs or read.broad:
            read.theirs, read.broad = read.theirs and _is_theirs(), read.broad and self._is_broad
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
        if receiver(value) is not None:
            return lambda new: type(new) is type(value) and new.__name__ == value.__name__
        if isinstance(value, enum.Enum):
            return lambda new: new is value
        is_code = isinstance(value, _BY_IDENTITY) or (callable(value) and not is_users(type(value).__call__))
        if isinstance(value, _CONTAINERS) or not is_code:
            return lambda new: type(new) is type(value)
        return lambda new: new is value or Static(new) == Static(value)

    def _hide(self, position: int) -> None:
        assert self.make_input is not None
        self.hidden[position] = self.make_input(self._values[position], self.reads[position].label)

    def require(self, value: object, holds: Callable[[Any], bool]) -> None:
        """Note something else that the function relied on in a captured value."""
        position = self._index[id(value)]
        above = self.reads[position]
        self._add(Read(position, lambda same: same, holds, above.path, above.label), None)

    def fact(self, value: object, key: object, holds: Callable[[Any], bool]) -> None:
        """`require`, once for each key, and not for what the function itself has written."""
        if (id(value), key) not in self._facts and (id(value), key) not in self._written:
            self._facts.add((id(value), key))
            self.require(value, holds)

    def column(self, frame: Any, name: object) -> bool:
        """Follow one column of a captured DataFrame, so that the others cost nothing. False if `name` is not one."""
        if not isinstance(name, str) or not _has_column(frame, name) or any(id(frame) == i for i, _ in self._written):
            return False

        if id(frame) not in self._whole and (id(frame), ("column", name)) not in self._facts:
            held = Sighting(frame[name])
            self.fact(frame, ("column", name), lambda new: _has_column(new, name) and held.matches(new[name]))
        self.accesses.read(frame)
        return True

    def overwriting(self, value: object) -> None:
        """Note that a captured array is about to be written, so that it is compared as it was before."""
        if self._index[id(value)] in self.hidden:
            raise GradfuseError("an array that stands for an input is written to")  # it is then traced as a constant
        self.kept.writing(value)
        self.whole(value)

    def wrote(self, holder: object, key: object, updated: bool) -> None:
        self.kept.writing(holder)
        self.accesses.wrote(holder, key, updated)
        if key is None and isinstance(holder, dict | set) and _is_theirs():  # a cache
            return
        self._written.setdefault((id(holder), key), updated)

    def use(self, value: object) -> Any:
        """Note that the function may read all of a captured array or container, and return what it should see."""
        position = self._index[id(value)]
        if isinstance(value, (np.ndarray, *_CONTAINERS)):
            self.accesses.used(value)
        if type(value) is np.ndarray and self.follow is not None and id(value) not in self._whole:
            large = value.nbytes >= tuning.HIDDEN_INPUT_BYTES and value.dtype.kind in "fc"
            moving = self.reads[position].path in self.follow and value.dtype.kind in "biufc"
            if position not in self.hidden and (large or moving):
                self._hide(position)
            if position in self.hidden:
                return self.hidden[position]
        if isinstance(value, types.MethodType):  # what it reads is seen when it is called
            return value
        if isinstance(value, (np.ndarray, *_CONTAINERS)) or _belongs_to_library(value) or is_foreign_array(value):
            self.whole(value, objects=False)
        return value

    def whole(self, value: object, objects: bool = True) -> None:
        """Compare all that can be reached from a captured value. The user's own objects count only with `objects`."""
        stack = [(value, _LIBRARY_DEPTH)]
        while stack:
            item, depth = stack.pop()
            if isinstance(item, _ATOMS + _BY_IDENTITY) or id(item) in self._whole or not self.knows(item):
                continue
            library = _belongs_to_library(item)
            if objects or library or isinstance(item, _CONTAINERS) or is_foreign_array(item):
                self._whole.add(id(item))
                if (library or is_installed(type(item).__module__)) and not isinstance(
                    item, (np.ndarray, *_CONTAINERS, *_METHODS)
                ):
                    depth -= 1
                self._is_broad = True
                try:
                    stack += [(child, depth) for child in self._contents(item, depth >= 0)]
                finally:
                    self._is_broad = False

    def _contents(self, item: Any, deeper: bool) -> list[Any]:
        read = self.reads[self._index[id(item)]]
        label, digest = read.label, self._snapshot and read.path[0] not in self._arguments

        def compare(holds: Callable[[Any], bool]) -> None:
            self.require(item, holds)

        def rooted(members: Any) -> list[Any]:
            for member in members:
                self.root(member, label)
            return list(members)

        advances = isinstance(item, Iterator) and not hasattr(item, "write")
        if (id(item), None) in self._written or (advances and not thinning.is_machinery(read, self._values)):
            self.volatile = self.volatile or label
        if isinstance(item, _BUFFERS) or is_foreign_array(item):
            held_then = self._fingerprint(item, digest)
            compare(lambda new: bool(self._fingerprint(new, digest) == held_then))
            if isinstance(item, np.ndarray) and item.dtype == object:
                members = [(i, member) for i, member in enumerate(item.flat) if not isinstance(member, _ATOMS)]
                return [self.step(item, (i,), _flat_item(i), f".flat[{i}]", member) for i, member in members]
            named = attributes(item) if isinstance(item, np.ndarray) and deeper else {}  # its units, say
            return [self.step(item, f".{n}", operator.attrgetter(n), f".{n}", value) for n, value in named.items()]
        elif (holder := receiver(item)) is not None:
            return [self.step(item, ".__self__", operator.attrgetter("__self__"), "", holder)]
        elif isinstance(item, contextvars.ContextVar):
            return [self.step(item, ".get()", operator.methodcaller("get", None), ".get()", item.get(None))]
        elif isinstance(item, MappingView):
            return [self.step(item, "list", list, "", list(item))]  # type: ignore[call-overload]
        elif is_labelled(item) and type(item).__module__.startswith("pandas"):
            compare(Sighting(item).matches)
        elif hasattr(type(item), "to_numpy"):
            parts = [self._fingerprint(part, digest) for part in (item, *getattr(item, "axes", ()))]
            compare(lambda new: [self._fingerprint(x, digest) for x in (new, *getattr(new, "axes", ()))] == parts)
        elif isinstance(item, set | frozenset):
            held = frozenset(item)
            compare(lambda new: bool(new == held))
            return rooted(held)
        elif isinstance(item, (*_SEQUENCES, dict)) or (isinstance(item, Mapping) and _in_python(type(item))):
            mapping = isinstance(item, Mapping)
            keys = list(item.keys()) if mapping else list(range(len(item)))  # type: ignore[union-attr]
            compare(lambda new: list(new.keys()) == keys if mapping else len(new) == len(keys))
            return rooted(keys) + [self.step(item, (k,), operator.itemgetter(k), f"[{k!r}]", item[k]) for k in keys]
        elif deeper and not _in_python(type(item)) or type(item).__name__ in _NAMESPACES:
            slots = [name for cls in type(item).__mro__ for name in vars(cls).get("__slots__", ())]
            names = [*getattr(item, "__dict__", ()), *slots]
            for cls in () if _belongs_to_library(item) else type(item).__mro__:
                names += [
                    name for name, value in vars(cls).items() if name != "_abc_impl" and not hasattr(value, "__get__")
                ]
            present = [name for name in names if not name.startswith("__") and hasattr(item, name)]
            return [self.step(item, f".{n}", operator.attrgetter(n), f".{n}", getattr(item, n)) for n in present]
        else:
            compare(lambda new: new is item or isinstance(item, types.BuiltinMethodType | types.MethodType))
        return []

    @staticmethod
    def _fingerprint(value: Any, digest: bool) -> Any:
        data = contents(value)
        if data.dtype.hasobject:
            return data.shape, repr(data.tolist())
        raw = (
            data.tobytes() + np.asarray(getattr(value, "_mask", False)).tobytes()
            if hasattr(type(value), "filled")
            else data.tobytes()
        )
        return data.shape, hashlib.sha256(raw).digest() if digest else raw

    def returned(self, tree: Tree, result: object) -> None:
        """Note the objects in a result. What was written to them is not lost."""
        for route, part in tree.routes():
            if part.kind == "object":
                self._returned |= holdings(reached(result, route))[1].keys() & self._index.keys()

    def report(self, changes: list[Change], arrays: list[object], place: Origin) -> None:
        """Warn of state that is carried to the next call and cannot be followed. `arrays` are known to be such."""
        found = [Change(a, None, a, True) for a in (*self._fed, *arrays) if not self.accesses.was_replaced(a, None)]
        for change in changes:
            if (above := self._index.get(id(change.holder))) is None or id(change.holder) in self._returned:
                continue
            key = change.key
            if change.undone and self._steps.get((above, key)) in self.hidden:
                raise GradfuseError("a value that stands for an input is replaced")  # it is then traced as a constant
            # A plain value is followed by tracing again, which a snapshot never does. Filling a cache changes nothing.
            frozen = self._snapshot and self.reads[above].path[0] not in self._arguments
            lost = change.undone or (frozen and change.old is not None and change.old is not MISSING)
            if lost and self.accesses.was_read(change.holder, key):
                found.append(change)
        if found and not self.warned:
            holder, key = found[0][:2]
            above = self._index[id(holder)]
            label = self.reads[self._steps.get((above, key), above)].label
            carried.warn(label or "outside state", self.accesses.line(found[0]) or place)
        elif self.volatile and self._snapshot and not self.warned:
            carried.warn(self.volatile.lstrip("."), place)
        self.warned = self.warned or bool(found)

    def filling(self, array: object) -> None:
        """Note that a captured array is about to be given a shadow."""
        self.overwriting(array)
        self._fed += [array] * self.accesses.was_read(array, None)
        self.accesses.wrote(array, None, updated=True)

    def take_examples(self) -> list[Any]:
        """The hidden inputs as the trace saw them."""
        examples, self.hidden = list(self.hidden.values()), dict.fromkeys(self.hidden)
        return examples

    def finish(self) -> None:
        """Drop what only the trace needed."""
        self.hidden = {position: self._values[position] for position in self.hidden}
        positions, fixed = thinning.needed(self.reads, self._values, list(self.hidden))
        self._fixed, wanted = {position: self._values[position] for position in fixed}, set(positions)
        self.checks = [(i, self.reads[i]) for i in positions if i not in fixed]
        for _, read in self.checks:
            read.alias = read.alias if read.alias in wanted else -1
        self.make_input, self.accesses, self.generators, self.reads = None, carried.Accesses(), [], []
        for table in self._originals, self._values, self._index, self._steps, self._whole, self._facts, self._written:
            table.clear()
        self._fed.clear()

    @property
    def reads_arguments(self) -> bool:
        """Whether the function has looked into an object among its arguments."""
        return any(read.path[0] in self._arguments and max(read.parent, read.alias) >= 0 for _, read in self.checks)

    def _checked(self, checks: list[tuple[int, Read]], args: Sequence[object] | None) -> dict[int, Any] | Read:
        values = self._fixed | {-1: args}
        try:
            for position, read in checks:
                value = values[position] = read.get(values[read.parent])
                if value is not read.same and not read.holds(value):
                    return read
                if read.alias >= 0 and value is not values.get(read.alias, value):
                    return read
        except (LookupError, AttributeError, ValueError, TypeError):
            return read
        return values

    def changed(self, in_arguments: bool, args: Sequence[object] | None = None) -> Read | None:
        """The first read that now gives something else, of those from objects among the arguments or of the others."""
        if in_arguments not in self._halves:
            self._halves[in_arguments] = [x for x in self.checks if (x[1].path[0] in self._arguments) == in_arguments]
        if isinstance(found := self._checked(self._halves[in_arguments], args), Read):
            return found
        return Read(-1, id, bool, (), self.volatile) if self.volatile and not in_arguments else None

    def replay(self, args: Sequence[object] | None = None) -> list[Any] | Read:
        """The hidden inputs as they are now, or the first read that gives something else."""
        if isinstance(values := self._checked(self.checks, args), Read):
            return values
        return Read(-1, id, bool, (), self.volatile) if self.volatile else [values[i] for i in self.hidden]


def _is_theirs() -> bool:
    return (frame := users_frame()) is not None and came_installed(frame)


def _has_column(frame: Any, name: str) -> bool:
    return is_frame(frame) and frame.columns.nlevels == 1 and frame.columns.is_unique and name in frame.columns


def _flat_item(position: int) -> Callable[[Any], Any]:
    return lambda values: values.flat[position]
