"""Plain arrays that a traced value was written into, as in `out = np.zeros(3); out[0] = x`.

Such an array cannot hold the value, so a traced array takes over, and routed code reads that in its place.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable

import numpy as np

from gradfuse.compiler.errors import WAY_ON, GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, Node, context
from gradfuse.compiler.ops.indexing import GATHER
from gradfuse.compiler.origin import Within, caller
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.cells import order_of
from gradfuse.compiler.tracing.foreign_arrays import contents
from gradfuse.compiler.tracing.tracer import Tracer


def owner(array: Array) -> Array:
    """The outermost array whose memory `array` views."""
    found, base = array, array.base
    while base is not None:
        found = base if isinstance(base, np.ndarray) else found
        base = getattr(base, "base", None)
    return found


# What a plain array holds while it has a shadow: a NaN whose payload survives arithmetic and casts, or odd bytes.
_NAN = np.uint64(0x7FFD_2B4A_C000_0000).view(np.float64)
_BYTE = 0xA5


def _poison(array: Array) -> None:
    array = np.asarray(array)  # past a subclass's own checks
    if array.dtype.kind in "fc":
        array[...] = complex(_NAN, _NAN) if array.dtype.kind == "c" else _NAN
    else:
        array.view(f"u{array.itemsize}")[...] = int.from_bytes(bytes([_BYTE]) * array.itemsize)


def _is_poisoned(array: Array) -> bool:
    if array.dtype.kind in "fc":
        nans = np.abs(array.real[np.isnan(array.real)].astype(np.float64))
        return bool(nans.size and (nans.view(np.uint64) == _NAN.view(np.uint64)).any())
    if array.dtype.kind != "b" and array.itemsize < 4:  # these could hold the bytes by chance
        return False
    return bool((array.view(f"u{array.itemsize}") == int.from_bytes(bytes([_BYTE]) * array.itemsize)).any())


class Shadows:
    def __init__(self, lift: Callable[[Array], Tracer], watch: Watch | None) -> None:
        self._lift, self._watch = lift, watch
        self._names: dict[int, tuple[weakref.ref[Array], str]] = {}
        self._owners: dict[int, tuple[Array, Array]] = {}  # id -> the array, and what it held
        self.views: dict[int, tuple[Array, Tracer]] = {}  # id -> an owner or a view of one, and its stand-in
        self.objects: dict[int, tuple[object, object]] = {}  # id -> a library's object, and what has replaced it
        self.captured: list[tuple[Array, list[Node], Tracer]] = []  # the caller's arrays: as constants, and shadows
        self._filled_at: Within | None = None  # where an installed package made the last shadow
        self._constants: dict[int, list[Node]] = {}

    def note_name(self, array: Array, name: str) -> None:
        self._names[id(array)] = weakref.ref(array), self._name_of(array) or name

    def note_constant(self, array: Array, node: Node) -> None:
        if self._watch and self._watch.knows(array):
            self._constants.setdefault(id(array), []).append(node)

    def _name_of(self, array: Array) -> str:
        reference, name = self._names.get(id(array), (None, ""))
        return name if reference is not None and reference() is array else ""

    def promote(self, array: Array) -> Tracer:
        """The traced array that stands for `array` from now on."""
        if (found := self.find(array)) is not None:
            return found
        if context.ACTIVE.get() is None:
            raise GradfuseError(
                "a Tensor cannot be written into a plain NumPy array, which would lose its gradient",
                "Make the target a Tensor too, or write `a = a + b` for `a += b`.",
            )
        if not array.flags.writeable:
            raise ShapeError("the array that is written to is read-only", "Write to a .copy() of it.")
        root, watch = owner(array), self._watch
        for known in (array, root) if watch else ():
            if watch and watch.knows(known):
                watch.filling(known)
        if (journal := getattr(context.ACTIVE.get(), "journal", None)) is not None and journal.is_old(root):
            raise journal.promotion(array)
        stand_in = self._lift(np.asarray(root))
        stand_in._view.cell.name = self._name_of(root)
        self._owners[id(root)], self.views[id(root)] = (root, np.array(root)), (root, stand_in)
        if watch and (captured := [item for item in (array, root) if watch.knows(item)]):
            self.captured.append((captured[0], [stand_in.node, *self._constants.get(id(root), ())], stand_in))
        self._filled_at = place if isinstance(place := caller(), Within) else None
        _poison(root)
        return self.promote(array)

    def demote(self, array: Array) -> None:
        """Undo `promote`, after which nothing has been written."""
        root, contents = self._owners.pop(id(owner(array)))
        np.asarray(root)[...] = contents
        self.views = {key: pair for key, pair in self.views.items() if owner(pair[0]) is not root}
        self.captured = [entry for entry in self.captured if owner(entry[0]) is not root]

    def holder_for(self, value: Tracer) -> Array:
        """A plain array whose shadow is `value`, for an object that can hold no other kind."""
        array = np.zeros([operator.index(size) for size in value.shape], value.dtype)
        self._owners[id(array)], self.views[id(array)] = (array, array.copy()), (array, value)
        _poison(array)
        return array

    def covers(self, value: object) -> bool:
        if hasattr(type(value), "data_ptr") and self._owners:  # a tensor, which may have been made over an array
            return any(np.may_share_memory(contents(value), root) for root, _ in self._owners.values())
        return id(owner(value)) in self._owners if isinstance(value, np.ndarray) else id(value) in self.objects

    def require_unread(self, constant: Array) -> None:
        """The net under all the ways in which code could read a plain array and miss its shadow."""
        if self._owners and _is_poisoned(constant):
            raise GradfuseError(
                "this value comes from an array that was filled with traced values, by code that cannot see them",
                "Pass that code the array itself, or make the array with np.stack or np.array in place of filling it."
                if self._filled_at is None
                else f"You can {WAY_ON}",
                self._filled_at,
            )

    def __bool__(self) -> bool:
        return bool(self._owners or self.objects)

    def find(self, array: Array) -> Tracer | None:
        if not self._owners:
            return None
        if id(array) not in self.views:
            root = owner(array)
            if id(root) not in self._owners:
                return None
            self.views[id(array)] = array, self._view_of(root, array)
        return self.views[id(array)][1]

    def _view_of(self, root: Array, array: Array) -> Tracer:
        """A view that was taken before its owner was promoted, from where its elements lie in memory."""
        if array.dtype != root.dtype:
            raise GradfuseError(
                "a traced value is written to an array that is also viewed with another dtype",
                "Take the view, or the .real or .imag part, after the first write.",
            )
        order = order_of(root.shape, root.strides) or tuple(range(root.ndim))
        flat = self.views[id(root)][1].transpose(order).reshape(-1)
        start = (array.ctypes.data - root.ctypes.data) // root.itemsize
        if array.flags.c_contiguous:
            view: Tracer = flat[start : start + array.size].reshape(array.shape)
            return view
        steps = (
            axis * (stride // root.itemsize)
            for axis, stride in zip(np.indices(array.shape, sparse=True), array.strides)
        )
        return Tracer(flat._view.through(GATHER, self._lift(sum(steps, start)).node, axis=0))

    def restore(self) -> None:
        for root, before in self._owners.values():
            np.asarray(root)[...] = before
        self._owners.clear()
        self.views.clear()
        self.objects.clear()
