"""Reshaping, transposing, joining, splitting and rolling, as views wherever NumPy gives one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, Op, sizes
from gradfuse.compiler.ir.types import AxisLike, ShapeLike
from gradfuse.compiler.ops.indexing import SLICE, WHOLE, Span
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, RESHAPE, ROLL, STACK, TRANSPOSE, reshape_groups
from gradfuse.compiler.tracing import layouts, table
from gradfuse.compiler.tracing.cells import dense_strides, reshaped_strides
from gradfuse.compiler.tracing.define import (
    Copy,
    as_array,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    asarray,
    cast,
    full,
    implements,
    is_traced,
    result_type,
    stretchable,
)
from gradfuse.compiler.tracing.flow.lists import TracedList
from gradfuse.compiler.tracing.layouts import Order
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def view(a: Array, op: Op, *indices: Array, writable: bool = True, **params: object) -> Array:
    """A primitive's result as a view of `a`, which shows later writes to `a`."""
    nodes = [index.node for index in indices]
    return current().viewing(as_array(a)._view.through(op, *nodes, writable=writable, **params))


def view_in_this_layout(a: Array, shape: sizes.Shape) -> Array:
    """A reshape that would be a copy if `a` lay otherwise in memory."""
    result = view(a, RESHAPE, shape=shape)
    result._view.merge = result._view
    return result


def _complete(shape: sizes.Shape, a: Array) -> sizes.Shape:
    unknown = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size < 0]
    if not unknown:
        return shape
    known = sizes.count(size for axis, size in enumerate(shape) if axis not in unknown)
    if len(unknown) > 1 or known == 0 or (sizes.is_static((a.size, known)) and a.size % known):
        raise ShapeError(f"an array of shape {a.shape} cannot be reshaped to {shape}")
    return (*shape[: unknown[0]], a.size // known, *shape[unknown[0] + 1 :])


def _reshaped(a: Array, shape: sizes.Shape, contiguous: bool = False) -> Array:
    """A view if NumPy would give one. With `contiguous`, as for `ravel`, a strided array is copied too."""
    merges = any(len(old) > 1 for old, _ in reshape_groups(a.shape, shape))
    if not a.ndim and not shape:
        return a
    if not a.ndim or not (merges or contiguous):
        return view(a, RESHAPE, shape=shape)
    strides = a._view.strides()
    found = None if strides is None else reshaped_strides(a.shape, strides, shape)
    if found is not None and not (contiguous and a.size != 1 and found != dense_strides(shape)):
        return view_in_this_layout(a, shape)
    result = RESHAPE(a, shape=shape)
    result._view.cell.link(a._view.cell)
    # A reshape that copies for most sizes is a view for some, such as 1.
    result._view.cell.order = None if strides is None or not sizes.is_static(a.shape) else ()
    return result


def _in_order(a: Array, order: str | None, function: str) -> Array:
    """`a` with its axes so arranged that C order reads it in this order."""
    if order not in ("K", "A") or a.ndim < 2:
        return a.T if order == "F" else a
    layout = a._view.order()
    current().layout_matters |= a._view.cell.assumed
    if layout is None:
        raise unhandled(function, f"order={order!r} on an array whose layout is not known")
    if order == "K":
        return transpose(a, layout) if layout else a
    strides = a.T._view.strides()
    return a.T if layout and strides and reshaped_strides(a.shape[::-1], strides, (a.size,)) == (1,) else a


@implements(np.reshape, view=True)
def reshape(
    a: Array, shape: ShapeLike | None = None, order: Order = "C", *, newshape: Any = None, copy: Copy = None
) -> Array:
    shape = _complete(as_shape(newshape if shape is None else shape), a)
    fortran = order == "F" or _in_order(a, order, "reshape") is not a
    result = _reshaped(a.T, shape[::-1]).T if fortran else _reshaped(a, shape)
    return result.copy("F" if fortran else "C") if copy else result


@implements(np.ravel, view=True)
def ravel(a: Array, order: Order = "C") -> Array:
    return _reshaped(_in_order(a, order, "ravel"), (a.size,), contiguous=True)


@implements(np.ndarray.flatten)
def flatten(a: Array, order: str = "C") -> Array:
    return ravel(a, order)


@implements(np.transpose, view=True)
def transpose(a: Array, axes: AxisLike | None = None) -> Array:
    axes = tuple(range(a.ndim))[::-1] if axes is None else as_axes(axes, a.ndim)
    if len(axes) != a.ndim:
        raise ShapeError(f"the axes {axes} do not match an array of shape {a.shape}")
    return a if axes == tuple(range(a.ndim)) else view(a, TRANSPOSE, axes=axes)


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


table.register(np.ndarray.reshape, lambda a, *shape, **options: reshape(a, _one_or_many(shape), **options))
table.register(np.ndarray.transpose, lambda a, *axes: transpose(a, _one_or_many(axes) if axes else None))


@implements(np.swapaxes, view=True)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes, i, j = list(range(a.ndim)), as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    axes[i], axes[j] = j, i
    return transpose(a, axes)


@implements(np.matrix_transpose, np.linalg.matrix_transpose, view=True)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis, view=True)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moved = dict(zip(as_axes(destination, a.ndim), as_axes(source, a.ndim), strict=True))
    rest = iter(axis for axis in range(a.ndim) if axis not in moved.values())
    return transpose(a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@implements(np.rollaxis, view=True)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    axis, start = as_axis(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - (axis < start))


@implements(np.expand_dims, view=True)
def expand_dims(a: Array, axis: AxisLike) -> Array:
    ndim = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    axes, old = as_axes(axis, ndim), iter(a.shape)
    return reshape(a, [1 if i in axes else next(old) for i in range(ndim)])


@implements(np.squeeze, view=True)
def squeeze(a: Array, axis: AxisLike | None = None) -> Array:
    axes = [i for i, size in enumerate(a.shape) if size == 1] if axis is None else as_axes(axis, a.ndim)
    if axis is None:
        for size in (size for size in a.shape if isinstance(size, sizes.Size)):
            current().guard((size.traced() != 1).node, True, f"squeeze() would drop the axis {size}, as it is 1")
    if any(a.shape[i] != 1 for i in axes):
        raise ShapeError(f"axis {axis} of shape {a.shape} is not of length 1, so it cannot be squeezed")
    return reshape(a, [size for i, size in enumerate(a.shape) if i not in axes])


def _at_least(function: Callable[..., Array], shapes: dict[int, Any]) -> None:
    @implements(function, view=True)
    def at_least(*arrays: Any) -> Any:
        return _one_or_many(tuple(a[shapes[a.ndim]] if a.ndim in shapes else a for a in map(asarray, arrays)))


_at_least(np.atleast_1d, {0: None})
_at_least(np.atleast_2d, {0: (None, None), 1: None})
_at_least(np.atleast_3d, {0: (None, None, None), 1: (None, ..., None), 2: (..., None)})


@implements(np.broadcast_to, view=True)
def broadcast_to(array: Array, shape: ShapeLike, subok: bool = False) -> Array:
    shape = as_shape(shape)
    return view(stretchable(array, shape=shape)[0], BROADCAST, shape=shape, writable=False)


@implements(np.broadcast_arrays, view=True)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    arrays = stretchable(*map(asarray, args))
    shape = sizes.broadcast(*[a.shape for a in arrays])
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in arrays)


table.register(np.broadcast_shapes, lambda *shapes: sizes.broadcast(*map(as_shape, shapes)))


def _joined(items: list[Array], dtype: npt.DTypeLike, casting: Any) -> list[Array]:
    if not items:
        raise ShapeError("there are no arrays to join")
    dtype = result_type(*{a.dtype for a in items}) if dtype is None else dtype
    if not all(np.can_cast(a.dtype, dtype, casting) for a in items):
        raise BadTypeError(f"the arrays cannot be joined as {np.dtype(dtype)} with casting={casting!r}")
    return [cast(a, dtype) for a in items]


def _parts(arrays: Any, shaped: Callable[[Array], Array], axis: int | Callable[[Array], int]) -> list[Array]:
    """The arrays to join along an axis, each `shaped`. All that a loop has appended to a list is one of them."""
    if not isinstance(arrays, TracedList):
        return [shaped(asarray(a)) for a in arrays]

    def merged(rows: Array) -> Array:
        count, shape = rows.shape[0], (item := shaped(full(rows.shape[1:], 0))).shape
        at = as_axis(axis(item) if callable(axis) else axis, item.ndim)
        return moveaxis(rows.reshape(count, *shape), 0, at).reshape(*shape[:at], count * shape[at], *shape[at + 1 :])

    return [(merged if many else shaped)(asarray(run)) for run, many in arrays.runs()]


@implements(np.concatenate, view=True)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    arrays = _parts(arrays, np.ravel if axis is None and isinstance(arrays, TracedList) else asarray, axis or 0)
    items = _joined(arrays, dtype, casting)
    if axis is None:
        items, axis = [a.reshape(-1) for a in items], 0
    if not all(a.ndim for a in items):
        raise ShapeError("scalars cannot be concatenated", "Use np.stack or np.hstack.")
    result = CONCATENATE(*items, axis=as_axis(axis, items[0].ndim))
    return layouts.inherit(result, arrays, lambda *parts: np.concatenate(parts, axis))


@implements(np.stack, view=True)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    if isinstance(arrays, TracedList):
        return concatenate(_parts(arrays, lambda a: expand_dims(a, axis), axis), axis, dtype=dtype, casting=casting)
    arrays = [asarray(a) for a in arrays]
    items = _joined(arrays, dtype, casting)
    axis = as_axis(axis, items[0].ndim + 1)
    if axis:
        STACK.infer(*[a.node.type for a in items])
    result = CONCATENATE(*[expand_dims(a, axis) for a in items], axis=axis) if axis else STACK(*items)
    return layouts.inherit(result, arrays, lambda *parts: np.stack(parts, axis))


@implements(np.hstack, view=True)
def hstack(tup: Any, **options: Any) -> Array:
    items = _parts(tup, np.atleast_1d, lambda a: int(a.ndim > 1))
    return concatenate(items, int(items[0].ndim > 1), **options)


@implements(np.vstack, view=True)
def vstack(tup: Any, **options: Any) -> Array:
    return concatenate(_parts(tup, np.atleast_2d, 0), 0, **options)


@implements(np.dstack, view=True)
def dstack(tup: Any) -> Array:
    return concatenate(_parts(tup, np.atleast_3d, 2), 2)


@implements(np.column_stack, view=True)
def column_stack(tup: Any) -> Array:
    return concatenate(_parts(tup, lambda a: a if a.ndim > 1 else a.reshape(-1, 1), 1), 1)


@implements(np.append, view=True)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


@implements(np.array_split, view=True)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = as_axis(axis, ary.ndim)
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        cuts = [as_size(cut) for cut in indices_or_sections]
    elif (sections := operator.index(indices_or_sections)) > 0:
        each, extra = ary.shape[axis] // sections, ary.shape[axis] % sections
        cuts = [i * each + sizes.smaller(i, extra) for i in range(1, sections)]
    else:
        raise ShapeError("the number of sections must be positive")
    return [ary[(slice(None),) * axis + (slice(a, b),)] for a, b in itertools.pairwise([None, *cuts, None])]


@implements(np.split, view=True)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if isinstance(indices_or_sections, int | np.integer) and indices_or_sections > 0:
        size, sections = ary.shape[as_axis(axis, ary.ndim)], int(indices_or_sections)
        if not sizes.agree(size // sections * sections, size):
            raise ShapeError(f"{size} elements do not split into {sections} equal parts", "Use np.array_split.")
        indices_or_sections = [size // sections * i for i in range(1, sections)]
    return array_split(ary, indices_or_sections, axis)


table.register(np.hsplit, lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
table.register(np.vsplit, lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
table.register(np.dsplit, lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
table.register(np.unstack, lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


@implements(np.flip, view=True)
def flip(m: Array, axis: Any = None) -> Array:
    axes = as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


table.register(np.flipud, lambda m: flip(m, 0))
table.register(np.fliplr, lambda m: flip(m, 1))


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    shifts = list(shift) if isinstance(shift, list | tuple) or getattr(shift, "ndim", 0) > 0 else [shift]
    axes = list(axis) if np.ndim(axis) else [axis]
    count = np.broadcast_shapes(len(shifts), len(axes))[0]
    for step, along in zip(shifts * (count // len(shifts)), axes * (count // len(axes))):
        along = as_axis(along, a.ndim)
        if isinstance(step, Tracer):
            a = np.take(a, (np.arange(a.shape[along], like=a) - step) % a.shape[along], along)
        else:
            a = ROLL(a, shift=as_size(step), axis=along)
    return a


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    reps = as_shape(reps)
    shape = (1,) * (len(reps) - A.ndim) + A.shape
    pairs = list(zip((1,) * (len(shape) - len(reps)) + reps, shape))
    spread = broadcast_to(A.reshape([n for size in shape for n in (1, size)]), [n for pair in pairs for n in pair])
    return RESHAPE(spread, shape=tuple(times * size for times, size in pairs))


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    a, axis = (a.reshape(-1), 0) if axis is None else (a, as_axis(axis, a.ndim))
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if isinstance(repeats, sizes.Size | int | np.integer):
        spread = broadcast_to(expand_dims(a, axis + 1), (*before, size, repeats, *after))
        return RESHAPE(spread, shape=(*before, size * as_size(repeats), *after))
    if not is_traced(repeats):
        return np.take(a, np.repeat(np.arange(size), repeats), axis)
    ends = np.cumsum(np.broadcast_to(asarray(repeats), (size,)))
    return np.take(a, np.searchsorted(ends, np.arange(ends[-1], like=a), side="right"), axis)


@implements(np.diagonal, view=True)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = a.shape
    length = sizes.larger(sizes.smaller(rows + min(offset, 0), columns - max(offset, 0)), 0)
    if not sizes.is_static((rows, columns)):
        steps = np.arange(length, like=a)  # type: ignore[arg-type]
        return a[..., steps - min(offset, 0), steps + max(offset, 0)]
    start = offset if offset >= 0 else -offset * columns
    flat = view(a, RESHAPE, shape=(*batch, rows * columns), writable=False)
    return view(
        flat, SLICE, index=(*[WHOLE] * len(batch), Span(start or None, start + length * (columns + 1), columns + 1))
    )


@implements(np.diag, view=True)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"np.diag takes a vector or a matrix, not an array of shape {v.shape}")
    result = full((v.shape[0] + abs(k),) * 2, 0, v.dtype)
    steps = np.arange(v.shape[0], like=v)
    result[steps - min(k, 0), steps + max(k, 0)] = v
    return result


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: npt.DTypeLike | None = None) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _on_or_below(m: Array, k: Any) -> Array:
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    if sizes.is_static((rows, columns)) and not is_traced(k):
        return np.tri(rows, columns, k, bool)
    return np.arange(rows, like=m)[:, None] + k >= np.arange(columns, like=m)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return np.where(_on_or_below(m, k), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return np.where(_on_or_below(m, k - 1), m.dtype.type(0), m)
