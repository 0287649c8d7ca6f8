"""Choosing among arrays, and reading or writing by masks and flat positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.assembly import resize
from gradfuse.compiler.library.numpy_.indexing import bounded, getitem, setitem
from gradfuse.compiler.library.numpy_.shapes import view
from gradfuse.compiler.ops.shape import RESHAPE
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import (
    Operand,
    asarray,
    assign,
    cast,
    fresh,
    implements,
    promote,
    writable,
)
from gradfuse.compiler.tracing.tracer import Tracer


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Operand = 0) -> Array:
    conditions = [asarray(condition) for condition in condlist]
    result, *choices = promote(default, *choicelist)
    if not conditions or len(conditions) != len(choices):
        raise ShapeError("np.select needs a choice for each condition, and at least one")
    if any(condition.dtype != bool for condition in conditions):
        raise BadTypeError("the conditions of np.select must be arrays of bools", "Compare with != 0.")
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = np.where(condition, choice, result)
    return result


@implements(np.choose)
def choose(a: Array, choices: Any, *, mode: str = "raise") -> Array:
    stacked = np.stack(np.broadcast_arrays(*promote(*choices))) if isinstance(choices, list | tuple) else choices
    stacked = asarray(stacked)
    count, *shape = stacked.shape
    index = bounded(a, count, mode)
    index = np.where(index < 0, count, index) if mode == "raise" else index  # out of range, not from the end
    places = np.ix_(*[np.arange(size, like=stacked) for size in shape])
    return stacked[(index, *places)]


def _compress_method(a: Array, condition: Array, *rest: Any, **options: object) -> Array:
    return table.call(np.compress, condition, a, *rest, **options)


# The method takes its arguments in another order, so it must be in the table before the function.
table.register(np.ndarray.compress, _compress_method)


@implements(np.compress)
def compress(condition: Array, a: Array, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise ShapeError(f"the condition must be a vector, not an array of shape {condition.shape}")
    return np.take(a, np.flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Array, arr: Array) -> Array:
    return np.take(arr, np.flatnonzero(condition))


class Flat(Tracer):
    """`a.flat`. Whatever the layout, a write reaches `a` and repeats its values, and a read is a copy."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Array:
        return fresh(getitem(self, index))

    def __setitem__(self, index: Any, value: object) -> None:
        values = asarray(value)
        if values.size != 0:
            fits = values.size == 1
            setitem(self, index, values.reshape(()) if fits else _cycled(values, getitem(self, index).shape))


def _cycled(values: Array, shape: sizes.Shape) -> Array:
    return values.reshape(shape) if values.size == sizes.count(shape) else resize(values, shape)


def flat(a: Any) -> Array:
    a = asarray(a)
    return Flat(view(a, RESHAPE, shape=(a.size,))._view)


table.register(np.ndarray.flat, flat)
table.register(np.flatiter.__getitem__, lambda items, index: flat(items.base)[index])


@implements(np.put)
def put(a: Any, ind: Array, v: Array, mode: str = "raise") -> None:
    a = writable(a)
    if ind.size != 0:
        flat(a)[bounded(ind.reshape(-1), a.size, mode)] = v


def _flat_mask(mask: Array, a: Array) -> Array:
    if not sizes.agree(mask.size, a.size):
        raise ShapeError(f"a mask of shape {mask.shape} does not match an array of shape {a.shape}")
    return cast(mask, bool).reshape(-1)


@implements(np.place)
def place(arr: Any, mask: Array, vals: Array) -> None:
    arr = writable(arr)
    flat(arr)[_flat_mask(mask, arr)] = vals


@implements(np.putmask)
def putmask(a: Any, mask: Array, values: Operand) -> None:
    a = writable(a)
    mask = _flat_mask(mask, a).reshape(a.shape)
    if values.size != 0:
        assign(a, np.where(mask, _cycled(asarray(cast(values, a.dtype)), a.shape), a))
