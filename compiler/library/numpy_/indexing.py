"""Subscripts of every kind, for reading and for writing."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.errors import BadIndexError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.moving import moving_item
from gradfuse.compiler.library.numpy_.shapes import view
from gradfuse.compiler.ops.indexing import GATHER, SCATTER, SLICE, WHOLE, Span
from gradfuse.compiler.ops.moving import SLICE_AT
from gradfuse.compiler.ops.opaque import NONZERO
from gradfuse.compiler.ops.segments import extreme_at
from gradfuse.compiler.ops.shape import RESHAPE
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import (
    as_array,
    as_axis,
    as_size,
    asarray,
    assign,
    cast,
    fitted,
    implements,
    is_traced,
    operand,
    stretchable,
    writable,
)
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


class Selection(NamedTuple):
    """A subscript taken apart: a view, then integer arrays on the view's axes from `axis` on."""

    view: Array
    indices: list[Array]
    axis: int
    scalar: bool  # a single element, which NumPy hands out as a scalar


@implements(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    trace, node = current(), a.node
    if trace.eager or trace.is_constant(node):
        return asarray(np.flatnonzero(trace.example(node)))
    if (NONZERO, node) not in trace.memo:  # one mask, one length
        trace.memo[NONZERO, node] = NONZERO(a, name=trace.new_size(node.type.elements)).node
    return trace.wrap(trace.memo[NONZERO, node])


@implements(np.nonzero)
def nonzero(a: Array) -> tuple[Array, ...]:
    flat, indices = flatnonzero(a), []
    for size in a.shape[:0:-1]:
        flat, index = np.divmod(flat, size)
        indices.append(index)
    return flat, *indices[::-1]


def _index_item(item: object) -> Any:
    """One item of a subscript as None, ..., a slice, a size, or an integer or bool array."""
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, slice | sizes.Size):
        return item
    if isinstance(item, np.integer):
        return int(item)
    array = asarray(item) if is_traced(item) else np.asarray(item)
    if array.dtype.kind not in "iub":
        if isinstance(item, list | tuple | range) and not array.size:
            return array.astype(np.intp)
        kind = f"an array of {array.dtype}" if array.ndim else f"a {array.dtype}"
        raise BadIndexError(
            f"an index must be an integer, a slice, or an array of integers or bools, not {kind}",
            "Convert it with .astype(int). To select a column by name, pass the column itself.",
        )
    return array


def _span(item: slice, size: Any) -> Span:
    start, stop = (None if bound is None else as_size(bound) for bound in (item.start, item.stop))
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be zero", "Check the slice.")
    if sizes.is_static((start, stop, size)):
        return Span.of(range(size)[start:stop:step], size)

    def from_start(bound: Any) -> Any:
        if not isinstance(bound, sizes.Size):
            return bound
        if bound.typical < 0:
            current().guard((bound.traced() < 0).node, True, f"the slice bound {bound} must be negative")
            return sizes.larger(size + bound, 0)
        if sizes.larger(bound, 0) != bound:
            current().guard((bound.traced() >= 0).node, True, f"the slice bound {bound} must not be negative")
        return bound

    return Span(None if start == 0 and step > 0 else from_start(start), from_start(stop), step)


def _checked(index: Any, size: Any, axis: int) -> Any:
    """An index, refused now if it is known to be out of range."""
    if isinstance(size, int) and isinstance(index, int | np.ndarray) and np.size(index):
        for extreme in (index,) if isinstance(index, int) else (index.min(), index.max()):
            if not -size <= int(extreme) < size:
                raise BadIndexError(f"index {extreme} is out of bounds for axis {axis} with size {size}")
        return index % size if isinstance(index, int) else index
    return index


def _is_mask(item: object) -> bool:
    return isinstance(item, np.ndarray | Tracer) and item.dtype == bool


def _expanded(a: Array, key: object) -> tuple[list[Any], bool]:
    """A subscript with an item for each axis and masks turned into positions, and whether it had an ellipsis."""
    items = [_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if used > a.ndim or ellipses > 1:
        raise BadIndexError(f"too many indices, or more than one ellipsis, for an array of shape {a.shape}")
    result: list[Any] = []
    axis = 0
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            result += [Ellipsis, *[slice(None)] * (a.ndim - used)]
            axis += a.ndim - used
        elif _is_mask(item):
            if not item.ndim:
                raise unhandled("a subscript", "a single bool")
            if not all(map(sizes.agree, item.shape, a.shape[axis:])):
                raise BadIndexError(f"a mask of shape {item.shape} does not match an array of shape {a.shape}")
            result += np.nonzero(item)
            axis += item.ndim
        else:
            result.append(item if item is None else _checked(item, a.shape[axis], axis))
            axis += item is not None
    return result, bool(ellipses)


def select(a: Array, key: object) -> Selection:
    items, has_ellipsis = _expanded(a, key)
    # Integers count as index arrays when NumPy decides where the gathered axes go.
    advanced = [i for i, item in enumerate(items) if not isinstance(item, slice | type(None) | type(...))]
    fancy = any(getattr(items[i], "ndim", 0) for i in advanced)
    apart = fancy and advanced != list(range(advanced[0], advanced[0] + len(advanced)))
    index: list[Any] = []
    shape: list[Any] = []
    indices: dict[int, Array] = {}
    positions: list[Array] = []
    falling: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, int | sizes.Size):
            index.append(item)
        elif item is not Ellipsis and (found := moving_item(item, a.shape[len(index)], fancy)):
            index.append(found[0])
            positions.append(found[1])
            shape += [] if found[0].length is None else [found[0].length]
            falling += [len(shape) - 1] * found[2]
        elif item is not Ellipsis:
            size = a.shape[len(index)]
            index.append(_span(item, size) if isinstance(item, slice) else WHOLE)
            if not isinstance(item, slice):
                indices[len(shape)] = asarray(item)
            shape.append(index[-1].length(size))
    whole = all(isinstance(i, Span) and i == WHOLE for i in index)
    result = a if whole else view(a, SLICE_AT if positions else SLICE, *positions, index=tuple(index))
    if result.shape != tuple(shape):
        result = view(result, RESHAPE, shape=tuple(shape))
    if falling:
        result = view(result, SLICE, index=tuple(Span(step=-1 if i in falling else 1) for i in range(len(shape))))
    if not a.ndim and has_ellipsis:
        result = as_array(result)
    if not fancy:
        for axis in reversed(indices):
            result = view(result, GATHER, indices[axis], axis=axis)
        return Selection(result, [], 0, not result.ndim and not has_ellipsis)
    indices = dict(zip(indices, stretchable(*indices.values())))
    if apart:
        result = np.moveaxis(result, list(indices), range(len(indices)))
    return Selection(result, list(indices.values()), 0 if apart else min(indices), False)


def getitem(a: Any, key: Any) -> Array:
    a = asarray(a)
    key = np.asarray(key) if isinstance(key, bool | np.bool_) else key
    if _is_mask(key) and key.ndim != 1 and key.ndim <= a.ndim and key.shape == a.shape[: key.ndim]:
        a, key = RESHAPE(a, shape=(key.size, *a.shape[key.ndim :])), np.flatnonzero(key)
    part, indices, axis, scalar = select(a, key)
    if not indices:
        return current().wrap(part.node) if scalar else part
    result = GATHER(part, *indices, axis=axis)
    if axis or any(x._view.order() != () for x in (part, *indices)):
        result._view.cell.order = None
    return result


def setitem(a: Any, key: Any, value: object) -> None:
    a, value = writable(a), operand(value)
    key = np.asarray(key) if isinstance(key, bool | np.bool_) else key
    if _is_mask(key) and not key.ndim and value.ndim > a.ndim:  # a single bool selects along a new axis
        a, key = a[None], key[None]
    if _is_mask(key) and value.ndim <= a.ndim - key.ndim and key.shape == a.shape[: key.ndim]:
        mask = asarray(key)[(..., *[None] * (a.ndim - key.ndim))]  # no need to count the mask
        assign(a, np.where(mask, cast(value, a.dtype), a))
        return
    part, indices, axis, _ = select(a, key)
    if indices:
        value = SCATTER(part, _scattered(value, part, indices, axis), *indices, axis=axis, add=False)
    assign(part, value)


def _scattered(value: Array, part: Array, indices: list[Array], axis: int) -> Array:
    """A value that is to be written at these indices."""
    shape = GATHER.infer(part.node.type, *[index.node.type for index in indices], axis=axis).shape
    return stretchable(fitted(cast(value, part.dtype), len(shape)), shape=shape)[0]


def at(ufunc: np.ufunc, a: Any, key: object, *b: Any) -> None:
    """`ufunc.at`, which applies a repeated index once for each time that it appears."""
    a = writable(a)
    part, indices, axis, _ = select(a, key)
    if not indices:
        assign(part, ufunc(part, *b))
    elif ufunc in (np.add, np.subtract) and (a.dtype.kind in "fc" or operand(b[0]).dtype.kind not in "fc"):
        value = _scattered(operand(b[0]), part, indices, axis)
        assign(part, SCATTER(part, value if ufunc is np.add else -value, *indices, axis=axis, add=True))
    elif ufunc in (np.maximum, np.minimum):
        assign(part, extreme_at(ufunc, part, asarray(b[0], a.dtype), indices, axis))
    else:
        shape = sizes.broadcast(*[index.shape for index in indices])
        spread = [np.broadcast_to(index, shape) for index in indices]  # type: ignore[arg-type]
        values = [np.broadcast_to(asarray(v), GATHER(part, *indices, axis=axis).shape) for v in b]
        for position in np.ndindex(*map(operator.index, shape)):
            target = select(part, (*[slice(None)] * axis, *[index[position] for index in spread])).view
            assign(target, ufunc(target, *[v[(*[slice(None)] * axis, *position)] for v in values]))


table.register(operator.getitem, lambda a, key: a[key] if isinstance(a, list | tuple | dict) else getitem(a, key))
table.register(operator.setitem, setitem)


def bounded(indices: Array, size: Any, mode: str) -> Array:
    indices = cast(indices, np.intp) if indices.dtype == bool else indices
    if mode not in ("raise", "wrap", "clip"):
        raise unhandled("an index", f"mode={mode!r}")
    return indices if mode == "raise" else indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@implements(np.take)
def take(a: Array, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    a, axis = (a.reshape(-1), 0) if axis is None else (a, as_axis(axis, a.ndim))
    indices = _index_item(indices if is_traced(indices) else np.asarray(indices, np.intp))
    return a[
        (slice(None),) * axis + (bounded(operand(indices) if is_traced(indices) else indices, a.shape[axis], mode),)
    ]


def _along(a: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != a.ndim:
        raise ShapeError(f"indices of shape {indices.shape} need as many dimensions as the array of shape {a.shape}")
    axis = as_axis(axis, a.ndim)
    return tuple(
        indices if i == axis else np.arange(size, like=a)[(..., *[None] * (a.ndim - 1 - i))]
        for i, size in enumerate(a.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    arr, axis = (arr.reshape(-1), 0) if axis is None else (arr, axis)
    return arr[_along(arr, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Array, values: Any, axis: int | None) -> None:
    arr = writable(arr)
    arr, axis = (view(arr, RESHAPE, shape=(arr.size,)), 0) if axis is None else (arr, axis)
    arr[_along(arr, indices, axis)] = values


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Array, wrap: bool = False) -> None:
    a = writable(a)
    if wrap or a.ndim < 2:
        raise unhandled("numpy.fill_diagonal", "wrap=True or fewer than two dimensions")
    steps = np.arange(sizes.smaller(*a.shape[:2]), like=a)  # type: ignore[arg-type]
    a[(steps,) * a.ndim] = val.reshape(-1)[steps % val.size] if val.ndim else val
