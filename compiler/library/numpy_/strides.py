"""Stride tricks, and questions about memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import GradfuseError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.numpy_.shapes import view
from gradfuse.compiler.ops.indexing import GATHER
from gradfuse.compiler.ops.shape import RESHAPE
from gradfuse.compiler.ops.windows import WINDOWS
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.cells import dense_strides
from gradfuse.compiler.tracing.define import as_axis, as_shape, asarray, implements
from gradfuse.compiler.tracing.trace import current


@implements(np.lib.stride_tricks.sliding_window_view, view=True)
def sliding_window_view(
    x: Array, window_shape: Any, axis: AxisLike | None = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    """It is read-only whatever is asked: SciPy asks for one that it never writes to."""
    widths = as_shape(window_shape)
    axes = [as_axis(a, x.ndim) for a in (range(x.ndim) if axis is None else as_shape(axis))]
    if len(axes) != len(widths):
        raise ShapeError(f"a window of shape {widths} does not match {len(axes)} axes", "Give a width for each axis.")
    left = list(x.shape)
    for along, width in zip(axes, widths):
        if sizes.is_static((width, left[along])) and not 0 <= width <= left[along]:
            raise ShapeError(f"a window of shape {widths} does not fit in an array of shape {x.shape}")
        left[along] -= width - 1
    return view(x, WINDOWS, writable=False, window_shape=widths, axis=tuple(along - x.ndim for along in axes))


def strides_of(a: Array) -> tuple[int, ...]:
    steps = a._view.strides()
    if steps is None or not sizes.is_static(a.shape):
        raise GradfuseError(
            "the strides of this traced array are not known",
            "Use sliding_window_view or np.broadcast_to, which need none.",
        )
    current().layout_matters |= a._view.cell.assumed
    return tuple(step * a.itemsize for step in steps)


table.register(np.ndarray.strides, strides_of)


class Flags:
    """`a.flags`, as far as the layout is followed."""

    def __init__(self, a: Array) -> None:
        self._array = a

    def _dense(self, a: Array) -> bool:
        steps = zip(a.shape, strides_of(a), dense_strides(a.shape))
        return a.size == 0 or all(size == 1 or stride == step * a.itemsize for size, stride, step in steps)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(name, name.lower()))

    c_contiguous = contiguous = property(lambda self: self._dense(self._array))
    f_contiguous = fortran = property(lambda self: self._dense(self._array.T))
    fnc = property(lambda self: self.f_contiguous and not self.c_contiguous)
    writeable = property(lambda self: self._array._view.writable)


table.register(np.ndarray.flags, Flags)
table.register(np.isfortran, lambda a: Flags(asarray(a)).fnc)


def _offsets(shape: Any, strides: Any) -> Array:
    return sum((axis * step for axis, step in zip(np.indices(shape, sparse=True), strides, strict=True)), np.array(0))


@implements(np.lib.stride_tricks.as_strided, view=True)
def as_strided(x: Array, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Array:
    """A read-only view, if each of its elements is one of `x`."""
    own = strides_of(x)
    if strides is None and shape is not None:
        raise unhandled("as_strided", "a shape but no strides")
    wanted = _offsets(x.shape if shape is None else tuple(map(int, shape)), own if strides is None else strides)
    held = _offsets(x.shape, own).ravel()
    if not np.isin(wanted, held).all():
        raise unhandled("as_strided", "strides that reach memory outside the array that is passed")
    order = np.argsort(held)
    index = asarray(order[np.searchsorted(held, wanted, sorter=order)])
    return view(view(x, RESHAPE, shape=(x.size,)), GATHER, index, writable=False, axis=0)


@implements(np.shares_memory, np.may_share_memory)
def shares_memory(a: Array, b: Array, max_work: Any = None) -> bool:
    one, other = a._view, b._view
    if a.scalar or b.scalar or 0 in (a.size, b.size):
        return False
    if one.cell is not other.cell and other.cell not in (one.cell.links or ()):
        return False
    if one.cell is other.cell and (one is other or None in (one.parent, other.parent)):
        return True
    raise unhandled("numpy.shares_memory", "two views of one array")


@implements(np.require, view=True)
def require(a: Array, dtype: npt.DTypeLike | None = None, requirements: Any = None) -> Array:
    wanted = {flag[0].upper() for flag in requirements or ()}
    if wanted - set("CFAWOE") or wanted >= {"C", "F"}:
        raise ShapeError(f"the requirements {requirements} cannot be met", "Check the flags.")
    must_copy = ("O" in wanted and a._view.parent is not None) or ("W" in wanted and not a._view.writable)
    order = "C" if "C" in wanted else "F" if "F" in wanted else "K"
    return table.call(np.array, a, dtype, copy=must_copy or None, order=order)


@implements(np.ndarray.to_device, view=True)
def to_device(a: Array, device: object, *, stream: Any = None) -> Array:
    if device != "cpu" or stream is not None:
        raise unhandled("ndarray.to_device", "a device other than 'cpu'")
    return a
