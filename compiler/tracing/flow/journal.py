"""What an arm or a loop's body writes, so that it can be undone, and done again with other values.

Routed code shows the journal each object before it reads or writes it, and the journal keeps a shallow copy. So a
write is found whichever code makes it.
"""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array, Node, context, now
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow.staging import Prepare, Restart, Unstageable
from gradfuse.compiler.tracing.shadows import Shadows, owner

_UNCHANGING = (
    int, float, complex, str, bytes, type(None), tuple, frozenset, range, slice, np.generic, np.dtype, np.ufunc,
    types.BuiltinFunctionType, types.MethodType, context.Symbolic,
)  # fmt: skip
_ENDS = (int, float, str, types.FrameType, types.CodeType, context.Tracing, context.Symbolic, type, types.ModuleType)


class Contents(NamedTuple):
    """An object as it was at some time."""

    attributes: dict[str, object]
    items: Any

    @staticmethod
    def of(holder: object) -> Contents:
        if isinstance(holder, np.ndarray) and holder.dtype != object:
            return Contents({}, holder.copy("K"))
        return Contents(kept.attributes_of(holder), kept.items_of(holder))

    def parts(self) -> list[object]:
        items = self.items.values() if isinstance(self.items, dict) else self.items
        return [*self.attributes.values(), *(items if isinstance(self.items, list | dict) else ())]

    def same(self, other: Contents) -> bool:
        if isinstance(self.items, np.ndarray):
            return bool(self.items.tobytes() == other.items.tobytes())
        mine, theirs = self.parts(), other.parts()
        keys = [[*side.attributes, *(side.items if isinstance(side.items, dict) else ())] for side in (self, other)]
        return len(mine) == len(theirs) and all(a is b for a, b in zip(mine, theirs)) and keys[0] == keys[1]

    def restore(self, holder: Any) -> None:
        present = kept.attributes_of(holder)
        for name in present.keys() | self.attributes.keys():
            if (old := self.attributes.get(name, MISSING)) is not present.get(name, MISSING):
                kept.put_attribute(holder, name, old)
        if isinstance(self.items, dict):
            for key in [key for key in holder if key not in self.items]:
                del holder[key]
            holder.update(self.items) if type(holder) is not collections.Counter else dict.update(holder, self.items)
        elif isinstance(holder, np.ndarray):
            for index, item in (
                [(..., self.items)] if holder.dtype != object else zip(np.ndindex(holder.shape), self.items)
            ):
                holder[index] = item
        elif self.items is not None:
            holder.clear()
            holder.update(self.items) if isinstance(holder, set) else holder.extend(self.items)


@dataclass(frozen=True)
class Slot:
    """A variable, an attribute or an item."""

    holder: Any = field(compare=False)
    identity: int
    key: Hashable
    is_item: bool

    @property
    def is_variable(self) -> bool:
        return isinstance(self.holder, types.CellType)

    def get(self) -> object:
        if not self.is_item:
            return kept.attributes_of(self.holder).get(str(self.key), MISSING)
        return dict.get(self.holder, self.key, MISSING) if isinstance(self.holder, dict) else self.holder[self.key]

    def put(self, value: object) -> None:
        if not self.is_item:
            if value is not self.get():
                kept.put_attribute(self.holder, str(self.key), value)
        elif value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class Memory(NamedTuple):
    """What a traced array's cell holds."""

    node: Node
    conflict: Restart | None

    def put(self, cell: Cell) -> None:
        cell.node, cell.conflict = self


@dataclass
class Writes:
    """What was written to things that are older than a journal."""

    slots: dict[Slot, object] = field(default_factory=dict)
    appended: dict[int, tuple[list[object], list[object]]] = field(default_factory=dict)  # by id: list, new items
    cells: dict[Cell, Memory] = field(default_factory=dict)

    def add(self, holder: Any, before: Contents, after: Contents) -> None:
        tables: list[tuple[bool, dict[Any, object], dict[Any, object]]] = [(False, before.attributes, after.attributes)]
        if isinstance(before.items, dict):
            tables.append((True, before.items, after.items))
        elif isinstance(holder, list | collections.deque) and len(after.items) >= len(before.items):
            moved = [i for i, (a, b) in enumerate(zip(before.items, after.items)) if a is not b]
            tables.append((True, {i: before.items[i] for i in moved}, {i: after.items[i] for i in moved}))
            if new := after.items[len(before.items) :]:
                if moved or type(holder) is not list:
                    raise Unstageable(f"it both changes and lengthens a {type(holder).__name__}")
                self.appended[id(holder)] = holder, new
        elif before.items is not None:
            raise Unstageable(f"it changes a {type(holder).__name__} other than by assigning or appending")
        for is_item, old, new in tables:
            for key in [*new, *(key for key in old if key not in new)]:
                if (value := new.get(key, MISSING)) is not old.get(key, MISSING):
                    self.slots[Slot(holder, id(holder), key, is_item)] = value


class Journal:
    """`roots` lead to all that the code can reach and that is older, but for what is `known` to be."""

    def __init__(
        self, outer: Journal | None, roots: Iterable[object], known: Callable[[object], bool], shadows: Shadows
    ) -> None:
        self.outer, self.start, self._known, self._shadows = outer, now(), known, shadows
        self.catching = 0  # how many of the user's `try` blocks were open when it started
        self.runs = False  # its code is sure to run in each call, so it may call whatever the function itself may
        self.at_end: dict[Hashable, Callable[[], None]] = {}  # what else to put back
        self._before: dict[int, tuple[object, Contents]] = {}
        self._cells: dict[Cell, Memory] = {}
        self._unvisited, self._old = collections.deque(roots), dict[int, object]()

    def root(self, value: object) -> None:
        """A value that has been read from a global or a closure. It is taken to be older than every journal."""
        if not isinstance(value, int | float):
            for journal in self.chain():
                journal._unvisited.append(value)

    def chain(self) -> Iterator[Journal]:
        journal: Journal | None = self
        while journal is not None:
            yield journal
            journal = journal.outer

    def touch(self, holder: object) -> None:
        if (isinstance(holder, _UNCHANGING) and not isinstance(holder, context.Composite)) or id(
            holder := owner(holder) if type(holder) is np.ndarray else holder
        ) in self._before:
            return
        if isinstance(holder, Iterator) and self.is_old(holder):
            raise Unstageable("it takes items from an iterator, or writes to a file")
        if isinstance(holder, type | types.ModuleType):
            self.root(holder)
        contents = Contents.of(holder)
        for journal in self.chain():
            journal._before.setdefault(id(holder), (holder, contents))

    def composites(self) -> list[context.Composite]:
        """The older stand-ins that its code has read or written."""
        return [x for x, _ in self._before.values() if isinstance(x, context.Composite) and self.is_old(x)]

    def writing(self, cell: Cell) -> None:
        for journal in self.chain():
            if cell.since < journal.start and cell not in journal._cells:
                journal._cells[cell] = Memory(cell.node, cell.conflict)

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, np.ndarray):
            return [value.base, *(value.flat if value.dtype == object else ())]
        if id(value) in self._shadows.objects:
            return [self._shadows.objects[id(value)][1]]
        if id(value) in self._before and not isinstance(value, types.FunctionType | tuple):
            return self._before[id(value)][1].parts()
        if isinstance(value, types.FunctionType):
            return [*(value.__closure__ or ()), value.__defaults__, vars(value)]
        return (
            getattr(value, "reaches", ())
            if isinstance(value, context.Symbolic)
            else (() if isinstance(value, _ENDS) else gc.get_referents(value))
        )

    def is_old(self, holder: object) -> bool:
        """Whether something could have been reached before the journal started."""
        if isinstance(holder, Cell):
            return holder.since < self.start
        if self._known(holder) or isinstance(holder, type | types.ModuleType):
            return True
        while id(holder) not in self._old and self._unvisited:
            if id(value := self._unvisited.popleft()) not in self._old:
                self._old[id(value)] = value
                self._unvisited += [part for part in self._parts(value) if type(part) not in (int, float, str)]
        return id(holder) in self._old

    def undo(self) -> Callable[[], Writes]:
        """Put back all that is older than the journal. Returns what tells the writes, if they can be followed."""
        changed = []
        for holder, before in list(self._before.values()):
            if self._shadows.covers(holder) or before.same(after := Contents.of(holder)) or not self.is_old(holder):
                continue
            changed.append((holder, before, after))
        for holder, before, _ in changed:
            before.restore(holder)
        writes = Writes(cells={cell: Memory(cell.node, cell.conflict) for cell in self._cells})
        for cell, memory in self._cells.items():
            memory.put(cell)
        for put_back in self.at_end.values():
            put_back()

        def told() -> Writes:
            for holder, before, after in changed:
                if isinstance(before.items, np.ndarray):
                    raise self.promotion(holder)
                writes.add(holder, before, after)
            return writes

        return told

    def promotion(self, array: Array) -> Prepare:
        """For a plain array that is written to: from here on, what it holds depends on the path."""

        def change() -> Callable[[], object]:
            self._shadows.promote(array)
            return lambda: self._shadows.demote(array)

        return Prepare(owner(array), change)
