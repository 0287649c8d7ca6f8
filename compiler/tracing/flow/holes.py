"""What the values that one name can hold have in common: a nesting, with a hole for each number that differs."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import DType, Node, Type, context, sizes
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.origin import is_library
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.cells import order_of
from gradfuse.compiler.tracing.flow.deferred import Choice, Optional, is_label
from gradfuse.compiler.tracing.flow.deferred import Deferred as Deferred
from gradfuse.compiler.tracing.flow.staging import Restart, Unstageable
from gradfuse.compiler.tracing.kinds import Flag, every, peek
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

UNSET = object()  # a value that nothing reads on this path, as a function's result before it returns
_DEEPEST, _WIDEST = 5, 256
_ZERO = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}


class Conflict(Deferred):
    def __init__(self, restart: Restart) -> None:
        self.restart = restart

    def resolved(self) -> object:
        raise self.restart


class Hole(NamedTuple):
    """An array or a number. Along `shrinks`, a loop's carry is at most as long as `shape` says."""

    shape: Shape
    dtype: DType
    weak: Flag = False
    scalar: Flag = False
    counts: Flag = False
    order: tuple[int, ...] | None = ()
    assumed: bool = False
    shrinks: tuple[int, sizes.Dim] | None = None  # the axis, and its length after one step

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def essence(self) -> Hashable:
        return self._replace(weak=peek(self.weak), scalar=peek(self.scalar), counts=peek(self.counts))

    def holding(self, node: Node) -> Tracer:
        array = current().wrap(node, self.weak)
        array.scalar, array.counts, cell = self.scalar, self.counts, array._view.cell
        cell.order, cell.assumed = self.order, self.assumed
        return array


def hole_of(value: object) -> Hole | None:
    if isinstance(value, Hole):
        return value
    if type(value) is Tracer:
        layout = value._view.order(), value._view.cell.assumed
        scalar = not value.shape if current().staging.ours else value.scalar  # we never write to what `where` gives
        return Hole(value.shape, value.dtype, value.weak, scalar, value.counts, *layout)
    if isinstance(value, sizes.Size) or (type(value) is int and -(2**63) <= value < 2**63):
        return Hole((), np.dtype(np.int64), True, True)
    if type(value) in (bool, float, complex):
        return Hole((), np.dtype(type(value)), type(value) is not bool, True, type(value) is bool)
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        scalar = isinstance(value, np.generic)
        return Hole(value.shape, value.dtype, scalar=scalar, order=order_of(value.shape, value.strides))
    return None


def _shrunk(a: Hole, b: Hole) -> Hole | None:
    """A carry whose next value is shorter along one axis, or as long."""
    axes = [axis for axis, (first, later) in enumerate(zip(a.shape, b.shape)) if first != later]
    if len(a.shape) != len(b.shape) or len(axes) != 1 or (a.shrinks and a.shrinks[0] != axes[0]):
        return None
    first, later = (current().indices.of(hole.shape[axes[0]]) for hole in (a, b))
    return a._replace(shrinks=a.shrinks or (axes[0], b.shape[axes[0]])) if later.at_most(first) else None


def _alike(a: sizes.Dim, b: sizes.Dim) -> bool:
    """Whether two sizes could be equal in every call. Where that cannot be shown, each step checks it."""
    computed = any(name.startswith(sizes.COMPUTED) for name in sizes.names_in((a, b)))
    with context.untraced():
        return a == b or (not computed and sizes.agree(a, b))


def joined(a: Hole, b: Hole, carried: bool) -> Hole:
    alike = len(a.shape) == len(b.shape) and (all(map(_alike, a.shape, b.shape)) if carried else a.shape == b.shape)
    numbers = not a.shape and peek(a.scalar) and peek(b.scalar)
    found = a if alike else _shrunk(a, b) if carried else None
    if found is None or peek(a.scalar) != peek(b.scalar) or (a.dtype != b.dtype and not numbers):
        raise Unstageable(f"a value is {a.type} on one path and {b.type} on another", at_first=True)
    python = [peek(x.weak) or peek(x.counts) for x in (a, b)]
    dtypes = (_ZERO[x.dtype.kind] if own and not all(python) else x.dtype for x, own in zip((a, b), python))
    dtype = np.result_type(*dtypes)
    weak = dtype.kind != "b" and every([x.counts if x.dtype.kind == "b" else x.weak for x in (a, b)])
    flags = weak, every([a.scalar, b.scalar]), every([a.counts, b.counts])
    return Hole(a.shape, dtype, *flags, a.order if a.order == b.order else None, a.assumed or b.assumed, found.shrinks)


class Nest(NamedTuple):
    """A container or an object, with a template for each of its items."""

    kind: type
    keys: tuple[Hashable, ...]
    items: tuple[object, ...]

    @property
    def is_mutable(self) -> bool:
        frozen = dataclasses.is_dataclass(self.kind) and self.kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return not (frozen or issubclass(self.kind, tuple | Deferred))

    def made(self, items: list[object]) -> object:
        if self.kind in (list, dict):
            return items if self.kind is list else dict(zip(self.keys, items))
        if issubclass(self.kind, tuple):
            return tuple.__new__(self.kind, items)
        instance: object = self.kind() if self.kind is types.SimpleNamespace else object.__new__(self.kind)
        for key, item in zip(self.keys, items):
            kept.put_attribute(instance, str(key), item)
        return instance


def nest_of(value: Any) -> Nest | None:
    kind: Any = type(value)
    if kind is Nest:
        return value  # type: ignore[no-any-return]
    if kind is dict:
        return Nest(dict, tuple(value), tuple(value.values()))
    if kind is tuple or (kind is list and id(value) not in current().lists) or hasattr(kind, "_fields"):
        return Nest(kind, tuple(range(len(value))), tuple(value)) if kind is not Hole else None
    own = kind.__new__ is object.__new__ and not is_library(kind.__module__, "") and kind is not object
    own = own or kind is types.SimpleNamespace or isinstance(value, context.Composite)
    if own or (isinstance(value, Deferred) and kind is not Conflict):
        named = kept.attributes(value)
        return Nest(kind, tuple(named), tuple(named.values()))
    return None


def _same(a: object, b: object) -> bool:
    plain = type(a) is type(b) and type(a) in (str, bytes, int, bool, float, range)
    return a is b or (plain and repr(a) == repr(b))


def _kind(value: object) -> type:
    return value.kind if type(value) is Nest else type(value)


def _is_number(value: object) -> bool:
    return (hole := hole_of(value)) is not None and peek(hole.scalar)


def _as(kind: type, value: object) -> object:
    """A label as a `Choice`, or a number or None as an `Optional`. Of a template too."""
    if value is UNSET or _kind(value) is kind or kind not in (Choice, Optional):
        return value
    return Choice.of(value) if kind is Choice else Optional(UNSET if value is None else value, value is None)


class Templates:
    """`seen` gives a value as the user's code sees it, and `is_old` says what has not been made on the paths.

    A template is a `Hole`, a `Nest`, or the one value that every path has there.
    """

    def __init__(self, seen: Callable[[object], object], is_old: Callable[[object], bool], carried: bool) -> None:
        self._seen, self._is_old, self._carried = seen, is_old, carried

    def _alone(self, value: object, depth: int) -> object:
        """The template for a value that only one path has."""
        if hole := hole_of(value):
            return hole
        if value is None or isinstance(value, str) or (type(value) not in (Nest, tuple) and self._is_old(value)):
            return value
        if (nest := nest_of(value)) and depth and len(nest.keys) <= _WIDEST:
            return nest._replace(items=tuple(self.covering(UNSET, item, depth - 1) for item in nest.items))
        if any(isinstance(part, context.Symbolic) for part in kept.within(value)):
            raise Unstageable(f"it makes a {type(value).__name__} that holds traced values")
        return value

    def covering(self, template: object, value: object, depth: int = _DEEPEST) -> object:
        """A template that fits `value`, and all that `template` fits."""
        template, value = self._seen(template), self._seen(value)
        if value is UNSET or _same(template, value):
            return template
        if template is UNSET:
            return self._alone(value, depth)
        if (a := hole_of(template)) and (b := hole_of(value)):
            return joined(a, b, self._carried)
        if kind := self._undecided(template, value):
            template, value = _as(kind, hole_of(template) or template), _as(kind, value)
        first, second = nest_of(template), nest_of(value)
        if not (first and second and depth and first[:2] == second[:2] and len(first.keys) <= _WIDEST):
            kinds = ((x.kind if type(x) is Nest else np.ndarray if hole_of(x) else type(x)) for x in (template, value))
            names = " and ".join(dict.fromkeys(kind.__name__.replace("ndarray", "numbers") for kind in kinds))
            raise Unstageable(f"its paths leave different Python values ({names}) in one place", at_first=True)
        return first._replace(items=tuple(self.covering(*pair, depth - 1) for pair in zip(first.items, second.items)))

    def _undecided(self, *sides: object) -> type | None:
        if all(is_label(x) or _kind(x) is Choice for x in sides):
            return Choice
        # A loop that starts with None is quicker if its first step runs on its own.
        wanted = not self._carried or Optional in map(_kind, sides)
        return Optional if wanted and all(x is None or _kind(x) is Optional or _is_number(x) for x in sides) else None

    def of_both(self, a: object, b: object) -> object:
        return self.covering(b, a) if b is UNSET else self.covering(a, b)

    def parts(self, template: object, value: object) -> Iterator[tuple[Hole | Nest, object]]:
        """Each hole and nest of a template, with what a value that fits it has there."""
        if isinstance(template, Hole | Nest):
            yield template, (value := self._seen(value))
        if isinstance(template, Nest):
            nest = nest_of(_as(template.kind, value)) if value is not UNSET else None
            for inner, item in zip(template.items, nest.items if nest else [UNSET] * len(template.items)):
                yield from self.parts(inner, item)

    def leaves(self, template: object, value: object) -> list[object]:
        return [item for part, item in self.parts(template, value) if isinstance(part, Hole)]


def holes(template: object) -> list[Hole]:
    if isinstance(template, Nest):
        return [hole for item in template.items for hole in holes(item)]
    return [template] if isinstance(template, Hole) else []


def essence(template: object) -> Hashable:
    """Equal for templates that fit the same values."""
    if isinstance(template, Nest):
        return template._replace(items=tuple(map(essence, template.items)))
    return template.essence if isinstance(template, Hole) else id(template)


def filled(template: object, leaves: Iterator[object], copied: Callable[[object], None] | None = None) -> object:
    """A value from a template. `copied` is shown each container that is made and could then be changed."""
    if not isinstance(template, Nest):
        return next(leaves) if isinstance(template, Hole) else template
    made = template.made([filled(item, leaves, copied) for item in template.items])
    if copied and template.is_mutable:
        copied(made)
    return made
