"""Arrays that are built from others: blocks, Kronecker and cross products, insertion and deletion."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadIndexError, BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.creation import arange
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import (
    as_axes,
    as_axis,
    as_shape,
    as_size,
    asarray,
    cast,
    full,
    implements,
    is_traced,
    promote,
)


def _with_ndim(a: Array, ndim: int) -> Array:
    return a[(None,) * (ndim - a.ndim)] if a.ndim < ndim else a


@implements(np.kron)
def kron(a: Array, b: Array) -> Array:
    a, b = _with_ndim(a, b.ndim), _with_ndim(b, a.ndim)
    product = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return product.reshape([m * n for m, n in zip(a.shape, b.shape)])


@implements(np.cross)
def cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = promote(np.moveaxis(a, axisa, 0), np.moveaxis(b, axisb, 0))
    if a.shape[0] not in (2, 3) or b.shape[0] not in (2, 3):
        raise ShapeError(f"a cross product needs 2 or 3 components, not {a.shape[0]} and {b.shape[0]}")
    u, v = list(a), list(b)

    def component(i: int, j: int) -> Array:
        terms = [u[p] * v[q] if p < len(u) and q < len(v) else None for p, q in ((i, j), (j, i))]
        return -terms[1] if terms[0] is None else terms[0] if terms[1] is None else terms[0] - terms[1]  # type: ignore[operator]

    if len(u) == len(v) == 2:
        return component(0, 1)
    return np.stack([component(1, 2), component(2, 0), component(0, 1)], axisc)


@implements(np.block)
def block(arrays: Any) -> Array:
    def measured(part: Any) -> tuple[int, int]:
        """How deep the lists nest, and the most dimensions of any array in them."""
        if isinstance(part, tuple):
            raise BadTypeError("np.block arranges lists, not tuples", "Use lists.")
        if not isinstance(part, list):
            return 0, np.ndim(part)
        found = [measured(item) for item in part]
        if len({depth for depth, _ in found}) != 1:
            raise ShapeError("the lists of np.block are empty, or nest to different depths")
        return found[0][0] + 1, max(ndim for _, ndim in found)

    def joined(part: Any, depth: int) -> Array:
        if not depth:
            return _with_ndim(asarray(part), max(extent))
        return np.concatenate([joined(item, depth - 1) for item in part], -depth)

    extent = measured(arrays)
    return joined(arrays, extent[0])


def _axis_first(arr: Array, axis: int | None) -> tuple[Array, int]:
    return (arr.reshape(-1), 0) if axis is None else (np.moveaxis(arr, axis, 0), as_axis(axis, arr.ndim))


def _position(index: Any, size: Any, spare: int) -> Any:
    """A plain index counted from the start. `spare` is 1 if it may lie just past the end."""
    index = as_size(index)
    if sizes.is_static((index, size)):
        if not -size <= index < size + spare:
            raise BadIndexError(f"index {index} is out of bounds for an axis of size {size}")
        return index + size if index < 0 else index
    return None


def _index_array(obj: Any, size: Any) -> Array:
    if isinstance(obj, slice):
        return arange(size)[obj]
    return asarray(obj if is_traced(obj) or np.size(obj) else np.asarray(obj, np.intp))


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    rows, axis = _axis_first(arr, axis)
    size = rows.shape[0]
    if type(obj) is int and (at := _position(obj, size, 0)) is not None:
        return np.concatenate([np.moveaxis(part, 0, axis) for part in (rows[:at], rows[at + 1 :])], axis)
    if not is_traced((obj, size)):
        kept = np.delete(np.arange(size), obj)
    elif (index := _index_array(obj, size)).size == 1 and index.dtype != bool:
        kept = arange(size - 1)
        kept = kept + (kept >= arange(size)[index.reshape(())])
    else:
        mask = full(size, True).copy()
        mask[index] = False
        kept = np.flatnonzero(mask)
    return np.take(np.moveaxis(rows, 0, axis), kept, axis)


@implements(np.insert)
def insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    rows, axis = _axis_first(arr, axis)
    size, rest, index = rows.shape[0], rows.shape[1:], _index_array(obj, rows.shape[0])
    index = np.flatnonzero(index) if index.dtype == bool else index
    if index.ndim > 1:
        raise ShapeError("np.insert takes a position or a vector of them")
    values = _with_ndim(cast(values, arr.dtype), rows.ndim)
    values = np.moveaxis(values, axis, 0) if index.ndim else values
    count = values.shape[0] if index.size == 1 else index.size
    values = np.broadcast_to(values, (count, *rest))
    if type(obj) is int and (at := _position(obj, size, 1)) is not None:
        return np.concatenate([np.moveaxis(part, 0, axis) for part in (rows[:at], values, rows[at:])], axis)
    index = np.broadcast_to(arange(size + 1)[np.where(index < 0, index - 1, index)], (count,))
    # Each new row sorts before the old row at its position, and after the new rows that were given before it.
    order = np.argsort(np.concatenate([index, arange(size)]), stable=True)
    return np.take(np.moveaxis(np.concatenate([values, rows]), 0, axis), order, axis)


def _resize_in_place(*args: Any, **kwargs: object) -> None:
    raise GradfuseError("a traced array cannot be resized in place", "Use np.resize, np.pad or a slice.")


table.register(np.ndarray.resize, _resize_in_place)


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Array:
    shape, a = as_shape(new_shape), a.reshape(-1)
    total = sizes.count(shape)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ShapeError(f"the shape {shape} has a negative size")
    if a.size in (0, 1) or total == 0:
        return full(shape, a[0] if a.size == 1 else 0, a.dtype)
    if sizes.is_static((total, a.size)):
        return (a if total <= a.size else np.tile(a, -(-total // a.size)))[:total].reshape(shape)
    return a[arange(total) % a.size].reshape(shape)


@implements(np.rot90, view=True)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = as_axes(tuple(axes), m.ndim)
    turns = operator.index(k) % 4
    m = np.flip(m, [(), (second,), (first, second), (first,)][turns])
    return np.swapaxes(m, first, second) if turns % 2 else m


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    return np.diag(v.reshape(-1), k)


@implements(np.vander)
def vander(x: Array, N: Any = None, increasing: bool = False) -> Array:
    if x.ndim != 1:
        raise ShapeError(f"np.vander takes a vector, not an array of shape {x.shape}")
    x, count = cast(x, np.promote_types(x.dtype, int)), as_size(x.size if N is None else N)
    if isinstance(count, sizes.Size) or not count:
        exponents = cast(arange(count), x.dtype)
        return x[:, None] ** (exponents if increasing else exponents[::-1])
    columns = [np.ones_like(x), x][:count]
    while len(columns) < count:
        columns.append(columns[-1] * x)
    return np.stack(columns if increasing else columns[::-1], 1)
