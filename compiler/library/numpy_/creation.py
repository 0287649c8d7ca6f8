"""Making, copying and converting arrays, and asking what they are."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import ShapeLike
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.numpy_.shapes import view_in_this_layout
from gradfuse.compiler.ops.opaque import ARANGE
from gradfuse.compiler.tracing import layouts, table
from gradfuse.compiler.tracing.cells import dense_strides, reshaped_strides
from gradfuse.compiler.tracing.define import (
    Copy,
    Operand,
    as_array,
    as_axes,
    asarray,
    assign,
    cast,
    full,
    implements,
    result_type,
    same_kind,
)
from gradfuse.compiler.tracing.flow.lists import TracedList
from gradfuse.compiler.tracing.layouts import Order
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def _new(value: Array, order: str | None, like: Array = None) -> Array:
    """A new array, never a scalar, in the order that was asked for."""
    result = current().wrap(value.node)
    result.scalar = False
    if order in ("K", "A", None) and like is not None and like.ndim == value.ndim:
        known = order != "A" or _is_laid_out(like, "F")
        return layouts.inherit(result, [like], layouts.elementwise if known else None)
    return layouts.laid_out(result, order)


def _is_laid_out(a: Array, order: str | None) -> bool | None:
    """Whether an array already has a layout; None if that is not known."""
    if order not in ("C", "F"):
        return True
    strides = (a.T if order == "F" else a)._view.strides()
    shape = a.shape[::-1] if order == "F" else a.shape
    return (
        None if strides is None else a.size == 1 or reshaped_strides(shape, strides, (a.size,)) == dense_strides((1,))
    )


@implements(np.array, view=True)
def array(
    object: Any,
    dtype: npt.DTypeLike | None = None,
    *,
    copy: Copy = True,
    order: Order = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Array:
    a = asarray(object)
    laid_out = _is_laid_out(a, order)
    converted = a.dtype != np.dtype(dtype or a.dtype)
    if copy is False and (converted or laid_out is False):
        raise ShapeError("copy=False, but this conversion needs a copy", "Pass copy=None.")
    if copy or converted or not laid_out:
        result = _new(cast(a, dtype or a.dtype), order, a)
        if not copy and not converted:
            result._view.cell.link(a._view.cell)
        a = result
    elif order in ("C", "F") and a._view.cell.assumed:
        a = view_in_this_layout(a, a.shape)
    a = as_array(a)
    return a[(None,) * (ndmin - a.ndim)] if ndmin > a.ndim else a


@implements(np.asarray, np.asanyarray, np.asarray_chkfinite, view=True)
def asarray_(a: Any, dtype: npt.DTypeLike | None = None, order: Order = None, *, copy: Copy = None) -> Array:
    return array(a, dtype, copy=copy, order=order)


def _contiguous(function: Callable[..., Array], order: str) -> None:
    @implements(function, view=True)
    def contiguous(a: Array, dtype: npt.DTypeLike | None = None) -> Array:
        return array(a, dtype, copy=None, order=order, ndmin=1)


for _function, _order in (np.ascontiguousarray, "C"), (np.asfortranarray, "F"):
    _contiguous(_function, _order)
table.register(np.copy, lambda a, order="K", subok=False: array(a, order=order))
table.register(np.ndarray.__copy__, lambda a: array(a) if a.ndim else same_kind(a, a, a.weak))
table.register(np.ndarray.fill, lambda a, value: assign(a, value) is None or None)


@implements(np.ndarray.copy, view=True)
def copy_(a: Array, order: str = "C") -> Array:
    return array(a, order=order or "C") if a.ndim else same_kind(a, a)


@implements(np.ndarray.astype, view=True)
def astype(
    a: Array, dtype: npt.DTypeLike, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Array:
    if not np.can_cast(a.dtype, dtype, casting):
        raise BadTypeError(f"{a.dtype} cannot be cast to {np.dtype(dtype)} with casting={casting!r}")
    if a.ndim:
        return array(a, dtype, copy=copy or None, order=order)
    return a if not copy and a.dtype == np.dtype(dtype) else same_kind(a, cast(a, dtype))


@implements(np.astype, view=True)
def astype_(x: Array, dtype: npt.DTypeLike, *, copy: bool = True) -> Array:
    return astype(x, dtype, copy=copy)


@implements(np.ndarray.view, view=True)
def view_(a: Array, dtype: npt.DTypeLike | None = None) -> Array:
    if dtype not in (None, np.ndarray) and np.dtype(dtype) != a.dtype:
        raise unhandled("ndarray.view", "another dtype")
    return a[...]


@implements(np.ndarray.setflags)
def setflags(a: Array, write: bool | None = None) -> None:
    a._view.writable = a._view.writable if write is None else bool(write)


@implements(np.broadcast)
def broadcast(*arrays: Any) -> types.SimpleNamespace:
    """Its shape alone."""
    shape = sizes.broadcast(*(asarray(x).shape for x in arrays))
    return types.SimpleNamespace(shape=shape, ndim=len(shape), nd=len(shape), size=sizes.count(shape))


def _fromiter(iter: Any, dtype: npt.DTypeLike, count: int = -1) -> Array:
    if isinstance(iter, TracedList):
        return array(iter if count < 0 else iter[:count], dtype)
    items = list(iter) if count < 0 else [item for _, item in zip(range(count), iter)]
    return table.call(table.ROUTE, np.array)(items, dtype)


table.register(np.fromiter, _fromiter)
table.EAGER.add(id(np.fromiter))


@implements(np.copyto)
def copyto(dst: Any, src: Operand, casting: str = "same_kind", where: Any = True) -> None:
    assign(dst, src if where is True else np.where(asarray(where), src, asarray(dst)), casting)


@implements(np.full, view=True)
def full_(shape: ShapeLike, fill_value: Operand, dtype: npt.DTypeLike | None = None, order: Order = "C") -> Array:
    return _new(full(shape, fill_value, dtype), order)


@implements(np.full_like, view=True)
def full_like(
    a: Array,
    fill_value: Operand,
    dtype: npt.DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
) -> Array:
    return _new(full(a.shape if shape is None else shape, fill_value, dtype or a.dtype), order, a)


def _filled(function: Callable[..., Array], like: object, value: int) -> None:
    @implements(function, view=True)
    def filled(shape: ShapeLike, dtype: npt.DTypeLike | None = None, order: str = "C") -> Array:
        return full_(shape, value, dtype or float, order)

    @implements(like, view=True)
    def filled_like(
        a: Array,
        dtype: npt.DTypeLike | None = None,
        order: str = "K",
        subok: bool = True,
        shape: ShapeLike | None = None,
    ) -> Array:
        return full_like(a, value, dtype, order, shape=shape)


_filled(np.zeros, np.zeros_like, 0)
_filled(np.empty, np.empty_like, 0)
_filled(np.ones, np.ones_like, 1)


@implements(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: npt.DTypeLike | None = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(value, int | np.integer | sizes.Size) for value in (start, stop)) or not isinstance(
        step, int
    ):
        ends = [asarray(value) for value in (start, stop, step)]
        count = as_it_stands(np.arange, cast(np.ceil((ends[1] - ends[0]) / ends[2]), int))
        dtype = np.dtype(dtype or result_type(np.int64, *ends))
        if dtype.kind in "fc":
            return cast(ends[0] + count * ends[2], dtype)
        first = cast(ends[0], dtype)  # NumPy converts the first two values, and goes on by their difference
        return first + cast(count, dtype) * (cast(ends[0] + ends[2], dtype) - first)
    if sizes.is_static((start, stop)):
        return asarray(np.arange(start, stop, step, dtype=dtype))
    count = sizes.larger(((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)
    return cast(start + step * ARANGE(size=count), dtype or np.int64)


@implements(np.eye, view=True)
def eye(N: Any, M: Any = None, k: int = 0, dtype: npt.DTypeLike = float, order: Order = "C") -> Array:
    return _new(cast(arange(N)[:, None] + k == arange(N if M is None else M), dtype), order)


@implements(np.identity)
def identity(n: Any, dtype: npt.DTypeLike | None = None) -> Array:
    return eye(n, dtype=dtype or float)


table.register(np.shape, lambda a: asarray(a).shape)
table.register(np.ndim, lambda a: asarray(a).ndim)
table.register(np.size, lambda a, axis=None: sizes.count(np.shape(a)[i] for i in as_axes(axis, np.ndim(a))))
table.register(np.result_type, result_type)
table.register(np.iscomplexobj, lambda x: asarray(x).dtype.kind == "c")
table.register(np.isrealobj, lambda x: asarray(x).dtype.kind != "c")
table.register(np.can_cast, lambda from_, *rest, **options: np.can_cast(from_.dtype, *rest, **options))
table.register(np.common_type, lambda *arrays: np.common_type(*[np.empty(0, a.dtype) for a in arrays]))
table.register(np.iterable, lambda y: not isinstance(y, sizes.Size) and not (isinstance(y, Tracer) and not y.ndim))
