"""Lists that a loop or an arm has appended to. The user's list stays a list, and holds `Rows` in place of many items.

Routed code that reads such a list is given a `TracedList` of it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradfuse.compiler import origin, tuning
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Node, context, sizes
from gradfuse.compiler.ops.elementwise import WHERE
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, RESHAPE, STACK
from gradfuse.compiler.tracing import table, trees
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.define import asarray, cast, full, is_traced
from gradfuse.compiler.tracing.flow import aliases
from gradfuse.compiler.tracing.flow.holes import UNSET, Hole, Templates, filled, hole_of, holes, nest_of
from gradfuse.compiler.tracing.flow.staging import Prepare, Restart, Site, Unstageable
from gradfuse.compiler.tracing.kinds import peek
from gradfuse.compiler.tracing.trace import current


class Piece(context.Symbolic):
    @property
    def values(self) -> Array:
        raise GradfuseError("a list that a loop has filled is read by code that cannot see its items")


@dataclass(eq=False)
class Rows(Piece):
    """Items that fit `template`, with an array for each hole, whose first axis counts them.

    `mask` says which of them are really there. If it has no axes, nor have the arrays that one: it is one item or none.
    """

    template: object
    arrays: list[Array]
    mask: Array | None
    site: Site

    def spread(self) -> Rows:
        """With the axis that counts."""
        if self.mask is None or self.mask.ndim:
            return self
        return replace(self, arrays=[array[None] for array in self.arrays], mask=self.mask[None])

    def compact(self) -> Rows:
        if self.mask is None:
            return self
        rows = self.spread()
        there = np.flatnonzero(rows.mask)  # type: ignore[arg-type]
        return replace(self, arrays=[_read_only(array[there]) for array in rows.arrays], mask=None)

    @property
    def length(self) -> sizes.Dim:
        return self.compact().arrays[0].shape[0]  # type: ignore[no-any-return]

    def item(self, index: object) -> object:
        parts = zip(holes(self.template), self.compact().arrays)
        leaves = (hole.holding(array[index].node) if peek(hole.scalar) else array[index, ...] for hole, array in parts)
        return filled(self.template, leaves, lambda made: aliases.keep_unchanged(made, self.site))


@dataclass(eq=False)
class Earlier(Piece):
    """In a loop's body, all but the last few of the items that a list had when the step began."""

    length: Array | None


class LookBack(BaseException):
    """A body reads `count` more of a list's last items than its loop carries."""

    def __init__(self, earlier: Earlier, count: int) -> None:
        self.earlier, self.count = earlier, count


def _read_only(array: Array) -> Array:
    """For a copy that stands for the user's arrays, which a write would not reach."""
    array._view.writable = False
    return array


def _copy(array: Array) -> Array:
    """For another list. Its numbers are its own, but arrays are the same in both."""
    return _read_only(array[...] if array.ndim > 1 else current().wrap(array.node))


def node_of(leaf: object, hole: Hole) -> Node:
    """What fills a hole, in its dtype."""
    trace = current()
    if leaf is UNSET:
        zero = trace.constant(hole.dtype.type(0))
        return trace.add(BROADCAST, (zero,), {"shape": hole.shape}) if hole.shape else zero
    return cast(trace.lift(leaf), hole.dtype).node  # type: ignore[no-any-return]


def seen(value: object) -> object:
    """A value as routed code would see it, but with no list as a view, and with nothing asked of a `Deferred`."""
    shadow = current().shadows.find(value) if isinstance(value, np.ndarray) else None
    return items_of(value) if shadow is None else shadow


def item_templates() -> Templates:
    return Templates(seen, lambda value: False, carried=False)


def _columns(items: Sequence[Any]) -> list[Sequence[Any]]:
    """The fields of records that are all alike; else the items, as one column."""
    if len(kinds := set(map(type, items))) == 1:
        kind = kinds.pop()
        if (kind is tuple or hasattr(kind, "_fields")) and len(set(map(len, items))) == 1:
            return list(zip(*items))
        if kind is dict and len(set(map(tuple, items))) == 1:
            return list(zip(*map(dict.values, items)))
    return [items]


def _is_uniform(column: Sequence[Any]) -> bool:
    if (kinds := set(map(type, column))) != {np.ndarray}:
        return kinds <= {int, float} or kinds in ({np.float64}, {np.float32}, {np.int64}, {bool})
    alike = len({(x.shape, x.dtype) for x in column}) == 1 and column[0].dtype.kind in "bif"
    return alike and column[0].size <= tuning.STACKED_ELEMENTS and not is_traced(column)


def is_plain(items: Sequence[object]) -> bool:
    """Whether they are plain numbers or small arrays of one kind, or tuples or dicts of such."""
    columns = _columns(items)
    return bool(items and columns) and all(map(_is_uniform, columns))


def _plain_rows(items: Sequence[object], site: Site) -> Rows | None:
    """With no call for each item."""
    if not is_plain(items):
        return None
    columns = _columns(items)
    arrays = [np.array(column) for column in columns]
    if any(array.dtype.kind not in "bif" for array in arrays):
        return None
    samples = [x.item(0) if type(column[0]) is int else column[0] for x, column in zip(arrays, columns)]
    nest = nest_of(items[0])
    template = item_templates().covering(UNSET, nest.made(samples) if nest else samples[0])
    return Rows(template, [_read_only(asarray(array)) for array in arrays], None, site)


def joined(pieces: Sequence[object], site: Site, axis: int = 0) -> Rows:
    """Items and rows, one after another. With `axis`, all are rows, which that axis counts."""
    if len(pieces) == 1 and isinstance(pieces[0], Rows):
        return pieces[0].spread()
    if any(isinstance(piece, Earlier) for piece in pieces):
        raise Unstageable("it reads all of a list that it appends to")
    if rows := _plain_rows(pieces, site):
        return rows
    templates = item_templates()
    template = functools.reduce(templates.covering, (x.template if isinstance(x, Rows) else x for x in pieces), UNSET)
    if not (found := holes(template)):
        raise Unstageable("a list holds something other than numbers")
    parts: list[Rows] = []
    run: list[list[object]] = []
    for piece in (*pieces, None):
        if piece is not None and not isinstance(piece, Rows):
            run.append(templates.leaves(template, piece))
            continue
        if run:
            columns = ([current().wrap(node_of(x, hole)) for x in column] for hole, column in zip(found, zip(*run)))
            parts.append(Rows(template, [STACK(*column) for column in columns], None, site))
        parts, run = [*parts, *([piece.spread()] if piece else [])], []
    arrays = [CONCATENATE(*(cast(x.arrays[i], hole.dtype) for x in parts), axis=axis) for i, hole in enumerate(found)]
    masks = [
        np.ones_like(x.arrays[0], bool, shape=x.arrays[0].shape[: axis + 1]) if x.mask is None else x.mask
        for x in parts
    ]
    mask = None if all(x.mask is None for x in parts) else CONCATENATE(*masks, axis=axis)
    return Rows(template, list(map(_read_only, arrays)), mask, site)


def flattened(run: Sequence[tuple[Rows, bool]], site: Site) -> Rows:
    """One run of rows from those of all of a loop's steps, which have one more axis, and a second if so marked."""
    steps, counted = [rows for rows, _ in run], [own for _, own in run]
    if len(steps) == 1 and not counted[0]:
        return steps[0]

    def each(rows: Rows, change: Callable[[Array], Array]) -> Rows:
        return replace(
            rows, arrays=list(map(change, rows.arrays)), mask=None if rows.mask is None else change(rows.mask)
        )

    both = joined([rows if own else each(rows, lambda x: x[:, None]) for rows, own in zip(steps, counted)], site, 1)
    return each(both, lambda x: _read_only(RESHAPE(x, shape=(sizes.count(x.shape[:2]), *x.shape[2:]))))


def _shifted(last: list[object], rows: Rows) -> list[object]:
    """A list's last items, once `rows` have been appended to those."""
    templates = item_templates()
    template = functools.reduce(templates.covering, last, rows.template)
    if not all(peek(hole.scalar) for hole in holes(template)):
        raise Unstageable("it reads a list of arrays that only some paths append to")
    if rows.mask is None or rows.mask.ndim:
        whole = joined([*last, rows], rows.site).compact()
        return [whole.item(back) for back in range(-len(last), 0)]

    def chosen(hole: Hole, *leaves: object) -> object:
        return hole.holding(WHERE(rows.mask, *(current().wrap(node_of(leaf, hole)) for leaf in leaves)).node)

    old = [templates.leaves(template, item) for item in last]
    return [filled(template, map(chosen, holes(template), *sides)) for sides in zip([*old[1:], rows.arrays], old)]


def view_of(items: list[Any], site: Site) -> object:
    """Call this once pieces have been put in a list."""
    lists = current().lists
    if id(items) not in lists and any(isinstance(item, Piece) for item in items):
        lists[id(items)] = TracedList(items, site)
    return lists.get(id(items), items)


def _reform(items: list[Any], new: Callable[[], list[object]], site: Site) -> None:
    """Give a list another form. If an open conditional or loop is younger than the list, that starts again."""

    def change() -> Callable[[], object]:
        before = list(items)
        items[:] = new()
        view_of(items, site)
        return lambda: (items.__setitem__(slice(None), before), view_of(items, site))

    if (journal := current().journal) is not None and journal.is_old(items):
        raise Prepare(items, change)
    change()


def of_numbers(values: Array, hole: Hole) -> object:
    """A new list, which holds a vector's elements."""
    site, current().staging.used = Site(of_numbers.__code__, origin.caller()), True
    return view_of([Rows(hole, [_read_only(values)], None, site)], site)


def is_count(value: object) -> bool:
    """Whether this is a traced whole number, by which Python would repeat a list."""
    hole = hole_of(value) if isinstance(value, context.Symbolic) else None
    return hole is not None and hole.dtype.kind in "iu" and not hole.shape and peek(hole.scalar)


def repeated(items: Sequence[object], count: Array) -> object:
    """`items * count`."""
    trace = current()
    hole = hole_of(items[0]) if type(items) is list and len(items) == 1 else None
    if hole is None or not peek(hole.scalar) or trace.has_example((count := trace.lift(count)).node):
        return items * operator.index(count)  # type: ignore[operator]
    return of_numbers(full(trace.measure(cast(count, np.int64).node), items[0]), hole)


def read(items: Sequence[object], index: Array) -> object:
    """An item of a plain list or tuple, at a position that is traced."""
    site = [Site(read.__code__, origin.caller()), *current().staging.open][-1]
    if any((hole := hole_of(item)) and hole.type.elements > tuning.STACKED_ELEMENTS for item in items[:1]):
        raise Unstageable("it picks one of a list of large arrays")
    if not items:
        raise IndexError("list index out of range")
    return joined(items, site).item(index)


def write(items: list[Any], index: Array, value: object, site: Site | None = None) -> None:
    """Assign to a list of numbers at a position that is traced. From then on it is one array."""
    site, templates = site or current().staging.open[-1], item_templates()
    rows = joined(items, site)
    hole = templates.covering(rows.template, value)
    if not isinstance(hole, Hole) or not peek(hole.scalar) or rows.mask is not None:
        raise Unstageable("it assigns to a list of something other than numbers")
    if rows is not items[0] or hole.essence != hole_of(rows.template).essence or not rows.arrays[0]._view.writable:  # type: ignore[union-attr]
        _reform(items, lambda: [Rows(hole, [joined(items, site).arrays[0].astype(hole.dtype)], None, site)], site)
    items[0].arrays[0][index] = value


class TracedList(context.Symbolic):
    __array_priority__ = 50
    __hash__ = None  # type: ignore[assignment]
    kind: type = list  # what it stands for

    def __init__(self, items: list[Any], site: Site) -> None:
        self.items, self.site, self.reaches = items, site, (items,)

    def _pieces(self) -> list[Any]:
        if (journal := current().journal) is not None:
            journal.touch(self.items)
        return self.items

    @property
    def is_traced(self) -> bool:
        """False again, if its pieces have been undone or spelled out."""
        return any(isinstance(item, Piece) for item in reversed(self.items))

    def rows(self) -> Rows:
        try:
            return joined(self._pieces(), self.site).compact()
        except Unstageable as failure:
            if current().journal is not None:
                raise
            raise Restart(self.site, failure.reason) from None

    @property
    def values(self) -> Array:
        """As `np.array` makes it."""
        rows = self.rows()
        leaves = (current().wrap(array.node) for array in rows.arrays)

        def stacked(value: Any) -> Array:
            return np.stack(list(map(stacked, value)), 1) if isinstance(value, tuple | list) else value

        return stacked(filled(rows.template, leaves))

    def columns(self) -> list[object] | None:
        """A list for each place of its items, if those are tuples."""
        rows = self.rows()
        if not (nest := nest_of(rows.template)) or not issubclass(nest.kind, tuple | list):
            return None
        arrays = map(_copy, rows.arrays)
        parts = [Rows(part, [next(arrays) for _ in holes(part)], None, self.site) for part in nest.items]
        if not all(part.arrays for part in parts):
            return None
        views: list[Any] = [view_of([part], self.site) for part in parts]
        for view in views:
            view.kind = tuple
        return views

    def runs(self) -> Iterator[tuple[object, bool]]:
        """Each item; or, marked True, many as one array."""
        for piece in self._pieces():
            many = isinstance(piece, Piece)
            yield (TracedList([piece], self.site).values if many else piece), many

    @property
    def length(self) -> Array:
        lengths = [piece.length for piece in self._pieces() if isinstance(piece, Rows | Earlier)]
        if any(length is None for length in lengths):
            raise Unstageable("it needs the length of a list that it appends to on some paths only")
        rest = len(self.items) - len(lengths)
        return functools.reduce(operator.add, lengths + [rest] * bool(rest or not lengths))

    def last(self, count: int) -> list[object] | None:
        """The last items. Outside a loop that appends to the list, None if they are among rows."""
        found: list[object] = []
        for position in reversed(range(len(self.items))):
            if isinstance(piece := self.items[position], Earlier):
                raise LookBack(piece, count - len(found))
            if isinstance(piece, Rows):
                if not isinstance(self.items[0], Earlier):
                    return None
                before = TracedList(self.items[:position], self.site).last(count - len(found))
                return None if before is None else _shifted(before, piece) + found
            if len(found := [piece, *found]) == count:
                return found
        return None

    def __getitem__(self, key: Any) -> object:
        pieces, trace = self._pieces(), current()
        if isinstance(key, slice):
            last = type(key.start) is int and key.start < 0 and key.stop is key.step is None
            if last and isinstance(pieces[0], Earlier) and (found := self.last(-key.start)):
                return found
            rows = self.rows()
            return view_of([replace(rows, arrays=[_copy(array[key]) for array in rows.arrays])], self.site)
        if is_traced(key) and any(isinstance(piece, Earlier) for piece in pieces):
            gap = trace.indices.of(trace.lift(key).node).minus(trace.indices.of(trace.lift(self.length).node))
            key = key if gap.terms or gap.constant >= 0 else gap.constant
        if not is_traced(key):
            if (key := operator.index(key)) < 0 and (found := self.last(-key)):
                return found[0]
            if 0 <= key < len(pieces) and not any(isinstance(piece, Piece) for piece in pieces[: key + 1]):
                return pieces[key]
        return self.rows().item(key)

    def __setitem__(self, key: Any, value: object) -> None:
        if not isinstance(key, slice) and not isinstance(self._pieces()[0], Earlier):
            try:
                return write(self.items, key, value, self.site)
            except Unstageable:
                if current().journal is not None:
                    raise
        self.spelled_out()[key] = value

    def __iter__(self) -> Iterator[Any]:
        for piece in self._pieces():
            if isinstance(piece, Earlier):
                raise Unstageable("it reads all of a list that it appends to")
            if isinstance(piece, Rows):
                rows = piece.compact()
                yield from map(rows.item, range(rows.length))  # type: ignore[arg-type]
            else:
                yield piece

    def spelled_out(self) -> list[Any]:
        """The list, with an item for each of its items."""
        if self.is_traced:
            _reform(self.items, lambda: list(self), self.site)
        return self.items

    def append(self, item: object) -> None:
        self._pieces().append(item)

    def extend(self, items: Iterable[object]) -> None:
        self._pieces().extend(items._pieces() if isinstance(items, TracedList) else items)

    def reverse(self) -> None:
        _reform(self.items, lambda: items_of(self[::-1]), self.site)

    def copy(self) -> object:
        pieces = self._pieces()
        if any(isinstance(piece, Earlier) for piece in pieces):
            raise Unstageable("it reads all of a list that it appends to")
        copies = (replace(x, arrays=list(map(_copy, x.arrays))) if isinstance(x, Rows) else x for x in pieces)
        return view_of(list(copies), self.site)

    def __iadd__(self, other: Any) -> object:  # type: ignore[misc]
        self.extend(other)
        return self

    def __add__(self, other: object) -> object:
        other = list(other) if isinstance(other, tuple) else other
        if not isinstance(other, list | TracedList):
            return self.values + other
        return view_of([x for side in (self, other) for x in items_of(side.copy())], self.site)  # type: ignore[union-attr]

    def __radd__(self, other: object) -> object:
        return (
            view_of([*other, *items_of(self.copy())], self.site)
            if isinstance(other, list | tuple)
            else other + self.values
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        return table.call(np.ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: object, kinds: object, args: Any, kwargs: Any) -> object:
        return table.call(function, *args, **kwargs)

    def __len__(self) -> int:
        return operator.index(self.length)

    def __eq__(self, other: object) -> bool:
        return list(self) == (list(other) if isinstance(other, TracedList) else other)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        return getattr(self.spelled_out(), name)


def spelled_out(result: object) -> object:
    """A function's result, with an item for each item of its lists."""
    while current().lists:
        views = (current().lists.get(id(items_of(part))) for part in kept.within(result))
        if not (found := [view for view in views if isinstance(view, TracedList) and view.is_traced]):
            leaves, tree = trees.flatten(result)
            if not any(isinstance(leaf, TracedList) for leaf in leaves):
                break
            result = tree.build(map(items_of, leaves), example=result)
        for view in found:
            view.spelled_out()
    return result


def items_of(value: Any) -> Any:
    """The user's own list, if this is a view of one."""
    return value.items if isinstance(value, TracedList) else value
