"""Mutation over a pure graph. An array is a shared cell, seen through a chain of views.

A read replays the views on the cell's current node. A write folds their inverses into a new node.
"""

from __future__ import annotations

import weakref
from typing import Any

from gradfuse.compiler.errors import GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, Node, Op, Params, sizes
from gradfuse.compiler.ops.elementwise import COMPLEX, IMAG, REAL
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SCATTER, SLICE, composed
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, keeps_axis, nested
from gradfuse.compiler.ops.shape import RESHAPE, TRANSPOSE, inverse, reshape_groups
from gradfuse.compiler.tracing.flow.staging import Restart
from gradfuse.compiler.tracing.kinds import Flag, peek, rely
from gradfuse.compiler.tracing.ledger import Ledger

Strides = tuple[int, ...]


class Cell:
    """The memory behind an array and its views.

    NumPy's layout is followed too, because it decides whether a reshape that merges axes is a view or a copy.
    """

    __slots__ = (
        "__weakref__",
        "assumed",
        "born",
        "conflict",
        "doubt",
        "gaps",
        "kind",
        "links",
        "name",
        "node",
        "order",
        "ledger",
        "since",
        "twins",
        "writer",
    )

    def __init__(self, ledger: Ledger, node: Node) -> None:
        self.ledger, self.node, self.born = ledger, node, ledger.step_start
        self.order: tuple[int, ...] | None = ()  # axes from outermost to innermost; () is C order, None unknown
        self.gaps = False  # an argument that is a strided part of the caller's array
        self.name = ""  # the user's variable, which each updated version of the array takes too
        self.assumed = False  # the order follows from that of an example argument
        self.links: weakref.WeakSet[Cell] | None = None  # cells that another layout would make share this memory
        self.doubt = ""  # "assumed", "unknown" or "kind": a linked cell was written, which may have changed this one
        self.kind: Flag = True  # if assumed, a scalar argument's `scalar`: as a 0-d array it would share this memory
        self.writer: View | None = None  # the merging reshape that the last write came through
        self.since = ledger.since
        self.twins: tuple[tuple[Cell | Array, Restart], ...] = ()  # what it may be, after a conditional or a loop
        self.conflict: Restart | None = None  # one of those has been written to

    def disown(self) -> None:
        """This cell has been written to, so those that may be the same array can no longer be read."""
        for twin, restart in self.twins:
            if not isinstance(twin, Cell):
                self.ledger.staging.stale[id(twin)] = twin, restart
            elif twin.conflict is None:
                if self.ledger.journal is not None:
                    self.ledger.journal.writing(twin)
                twin.conflict = restart

    def link(self, other: Cell) -> None:
        """Note that this new cell might have been a view of `other`."""
        self.links = other.links = other.links or weakref.WeakSet([other])
        self.links.add(self)
        self.assumed, self.kind = other.assumed, other.kind

    def cast_doubt(self) -> None:
        """This cell has been written to."""
        if not peek(self.kind):
            rely(self.kind)
        for linked in self.links or ():
            if linked is self:
                continue
            if self.order is None or linked.order is None or self.gaps or linked.gaps:
                linked.doubt = "unknown"
            elif self.assumed or self.kind is not True:
                linked.doubt = "assumed" if self.assumed else "kind"


class View:
    """A cell as it is, or one step from another view."""

    __slots__ = ("base", "cell", "extra", "merge", "node", "op", "params", "parent", "writable")

    def __init__(self, cell: Cell) -> None:
        self.cell, self.base, self.node = cell, cell.node, cell.node
        self.parent: View | None = None
        self.op: Op = RESHAPE
        self.extra: tuple[Node, ...] = ()
        self.params: Params = {}
        self.writable = True
        self.merge: View | None = None  # the nearest reshape above that is a view only in this layout

    def through(self, op: Op, *extra: Node, writable: bool = True, **params: Any) -> View:
        # In an array that is being filled, `a[i][j]` is `a[i, j]`, which costs one element and not a row.
        chained = op is SLICE and self.op is SLICE and self.cell.writer is not None
        if chained and self.parent and (index := composed(self.parent.node.shape, self.params["index"], **params)):
            return self.parent.through(SLICE, writable=writable and self.writable, index=index)
        if op in (SLICE, SLICE_AT) and self.op in (SLICE, SLICE_AT) and SLICE_AT in (op, self.op) and self.parent:
            merged = nested(self.params["index"], self.extra, params["index"], extra)
            if merged is not None:
                return self.parent.through(SLICE_AT, *merged[1], writable=writable and self.writable, index=merged[0])
        view = View(self.cell)
        view.parent, view.op, view.extra, view.params, view.merge = self, op, extra, params, self.merge
        view.writable = writable and self.writable
        view.node = self.cell.ledger.add(op, (self.read(), *extra), params)
        return view

    def read(self) -> Node:
        cell = self.cell
        if cell.conflict:
            raise cell.conflict
        if cell.doubt == "unknown":
            raise GradfuseError(
                "this array and a reshape of it may or may not share memory, and the other one has been written to",
                "Say which you mean: reshape a .copy(), or reshape np.ascontiguousarray(...) and keep that.",
            )
        if cell.doubt == "kind":
            rely(cell.kind)
        elif cell.doubt or (cell.writer is not None and cell.assumed and cell.writer.merge is not self.merge):
            cell.ledger.layout_matters = True
        if self.parent is None:
            return cell.node
        stale, view = [], self
        while view.parent is not None and view.base is not cell.node:
            stale.append(view)
            view = view.parent
        node = cell.node if view.parent is None else view.node
        for view in reversed(stale):
            node = view.node = cell.ledger.add(view.op, (node, *view.extra), view.params)
            view.base = cell.node
        return node

    def write(self, value: Node) -> None:
        """Replace what this view shows by a node of the same type."""
        if not self.writable:
            raise ShapeError(
                "the array that is written to is read-only", "Write to a .copy() of it, or to a Tensor's .data."
            )
        if self.cell.born != self.cell.ledger.step_start:
            raise GradfuseError(
                "the step of a gf.scan writes to an array from outside it, or a function under gf.vmap does",
                "Put that in the carry, or return the values.",
            )
        cell, view, add = self.cell, self, self.cell.ledger.add
        while (parent := view.parent) is not None:
            if view.op is SLICE:
                value = add(PUT_SLICE, (parent.read(), value), view.params | {"add": False})
            elif view.op is SLICE_AT:
                value = add(PUT_AT, (parent.read(), value, *view.extra), view.params | {"add": False})
            elif view.op is GATHER:
                value = add(SCATTER, (parent.read(), value, *view.extra), view.params | {"add": False})
            elif view.op is TRANSPOSE:
                value = add(TRANSPOSE, (value,), {"axes": inverse(view.params["axes"])})
            elif view.op is RESHAPE:
                value = add(RESHAPE, (value,), {"shape": parent.node.shape})
            else:
                other = add(IMAG if view.op is REAL else REAL, (parent.read(),), {})
                value = add(COMPLEX, (value, other) if view.op is REAL else (other, value), {})
            view = parent
        if cell.ledger.journal is not None:
            cell.ledger.journal.writing(cell)
        if cell.twins:
            cell.disown()
        cell.node, cell.writer = value, self
        value.name = value.name or cell.name
        cell.cast_doubt()

    def strides(self) -> Strides | None:
        """The strides, in elements, that NumPy would give this view; None if they are not known."""
        return None if self.cell.gaps else self._strides_without_gaps()

    def _strides_without_gaps(self) -> Strides | None:
        steps, view = [], self
        while view.parent is not None:
            steps.append(view)
            view = view.parent
        if self.cell.order is None:
            return None
        strides: Strides | None = dense_strides(view.node.shape, self.cell.order)
        for step in reversed(steps):
            if strides is None or step.parent is None:
                return None
            if step.op in (SLICE, SLICE_AT):
                strides = tuple(s * i.step for s, i in zip(strides, step.params["index"]) if keeps_axis(i))
            elif step.op is TRANSPOSE:
                strides = tuple(strides[axis] for axis in step.params["axes"])
            elif step.op is RESHAPE:
                strides = reshaped_strides(step.parent.node.shape, strides, step.node.shape)
            elif step.op is GATHER and not step.extra[0].ndim:
                strides = strides[: step.params["axis"]] + strides[step.params["axis"] + len(step.extra) :]
            else:
                strides = tuple(2 * s for s in strides) if step.op in (REAL, IMAG) else None
        return strides

    def order(self) -> tuple[int, ...] | None:
        """The order that a copy of this view gets."""
        shape = self.node.shape
        if len(shape) < 2 or sum(size != 1 for size in shape) < 2:
            return ()
        if self.parent is None:
            return self.cell.order
        strides = self._strides_without_gaps()
        return None if strides is None else order_of(shape, strides)


def order_of(shape: sizes.Shape, strides: Strides) -> tuple[int, ...]:
    long = [axis for axis, size in enumerate(shape) if size != 1]
    ranked = sorted(long, key=lambda axis: -abs(strides[axis]))
    return () if ranked == long else (*(axis for axis in range(len(shape)) if axis not in long), *ranked)


def dense_strides(shape: sizes.Shape, order: tuple[int, ...] = ()) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(sizes.typical(shape[axis]), 1)
    return tuple(strides)


def reshaped_strides(old: sizes.Shape, strides: Strides, new: sizes.Shape) -> Strides | None:
    """The strides of a reshape that needs no copy; None if it needs one."""
    result = [1] * len(new)
    for olds, news in reshape_groups(old, new):
        if any(strides[a] != strides[b] * sizes.typical(old[b]) for a, b in zip(olds, olds[1:])):
            return None
        step = strides[olds[-1]]
        for axis in reversed(news):
            result[axis] = step
            step *= sizes.typical(new[axis])
    return tuple(result)
