"""Subscripts whose numbers a loop changes, as in `low[i, :j]`."""

from __future__ import annotations

import operator

import numpy as np

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.moving import At
from gradfuse.compiler.tracing.define import cast, is_counted
from gradfuse.compiler.tracing.flow.indices import Form
from gradfuse.compiler.tracing.python import catching
from gradfuse.compiler.tracing.trace import current


def _whole(value: Array) -> Array:
    """With no `weak`, so that no sum of these is checked for overflow."""
    return current().wrap(cast(current().lift(value), np.int64).node)


def _form(value: Array) -> Form:
    return current().indices.of(value.node)


def _bound(value: Array, size: Array, default: Array, low: int) -> Array:
    """A slice's bound as a position from `low` to `size + low`. That is 0, or -1 for a slice that runs backward."""
    if value is None:
        return default
    value, high = _whole(value if isinstance(value, sizes.Size) or is_counted(value) else operator.index(value)), size
    form, high = _form(value), size + low if low else size
    from_start = value if form.at_most(_form(high)) else np.minimum(value, high)
    if form.least() >= 0:
        return from_start
    from_end = value + size
    from_end = from_end if _form(from_end).least() >= low else np.maximum(from_end, low)
    if form.most() < 0:
        return from_end
    either = np.where(value < 0, from_end, from_start)
    current().indices.bound(either.node, [Form(low)], [_form(high)])
    return either


def _slice(item: slice, size: Dim) -> tuple[At, Array, bool]:
    step, whole = 1 if item.step is None else operator.index(item.step), _whole(size)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if step > 0:
        first, stop = _bound(item.start, whole, _whole(0), 0), _bound(item.stop, whole, whole, 0)
        reach = stop if item.start is None else stop - first
    else:
        last, before = _bound(item.start, whole, whole - 1, -1), _bound(item.stop, whole, _whole(-1), -1)
        reach, first = last - before, before + 1
    length = current().measure((reach if abs(step) == 1 else (reach + (abs(step) - 1)) // abs(step)).node)
    if step < -1:
        first = np.maximum(last + step * (_whole(length) - 1), 0)
    known = _form(first)
    return At(length, abs(step), "inside"), first if known.terms else _whole(known.constant), step < 0


def moving_item(item: Array, size: Dim, fancy: bool) -> tuple[At, Array, bool] | None:
    """An item of a subscript, its position, and whether it runs backward; None if no loop moves it."""
    if isinstance(item, slice):
        return _slice(item, size) if is_counted(item.start) or is_counted(item.stop) else None
    if fancy or not is_counted(item):
        return None
    position, whole = _whole(item), current().indices.of(size)
    if _form(position).most() < 0 and _form(position).plus(whole).least() >= 0:
        position = position + _whole(size)
    if _form(position).least() >= 0 and _form(position).at_most(whole.minus(1)):
        return At(lies="inside"), position, False
    catching.require_no_failure(lambda: (position >= size) | (position < -_whole(size)))
    return At(), position, False
