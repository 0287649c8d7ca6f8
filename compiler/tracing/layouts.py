"""The order in memory that NumPy gives a new array. It decides whether a later reshape is a view or a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.tracing.cells import order_of
from gradfuse.compiler.tracing.tracer import Tracer

Order: TypeAlias = str | None  # as `order=`
Axes: TypeAlias = tuple[int, ...]
Maker: TypeAlias = Callable[..., Array]  # a function of plain arrays, whose result is laid out as the new array is

# The functions whose results `inherit` cannot judge from their arguments alone. These are often transposes, or come
# from Fortran, whatever they are given:
_ANY_ORDER = tuple(
    f"numpy.{name}"
    for name in "apply_along_axis cross delete geomspace linalg.svd linspace logspace nanpercentile nanquantile".split()
) + tuple(f"scipy.{name}." for name in "integrate interpolate linalg signal spatial.transform".split())
# These lie as a ufunc's result would, and these in C order if they are matrices:
_AS_UFUNC = frozenset("cumprod cumsum float_power nan_to_num round sort".split())
_C_MATRIX = frozenset("dot linalg.inv linalg.solve matmul outer tensordot".split())
_NEVER_SCALAR = frozenset("cov i0 piecewise resize roll select tensordot tile".split())
WRAP_NUMBERS = frozenset(f"numpy.{name}" for name in "moveaxis reshape squeeze transpose".split())  # in 0-d arrays


def as_order(order: str | bytes) -> str:
    letter = (order.decode() if isinstance(order, bytes) else str(order)).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ShapeError(f"order cannot be {order!r}", "Pass 'C', 'F', 'A' or 'K'.")
    return letter


def elementwise(*arrays: Array) -> Array:
    return np.nditer([*arrays, None], ["zerosize_ok"]).operands[-1]


def _matrices(values: Iterable[object]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _matrices(value)
        elif isinstance(value, Tracer | np.ndarray) and len(value.shape) > 1:
            yield value


def _order(array: Array) -> Axes | None:
    return array._view.order() if isinstance(array, Tracer) else order_of(array.shape, array.strides)


@functools.lru_cache(maxsize=1024)
def _miniature(shape: Axes, order: Axes) -> Array:
    order = order or tuple(range(len(shape)))
    return np.zeros([shape[axis] for axis in order], bool).transpose(np.argsort(order))


def inherit(result: Array, sources: Iterable[object], maker: Maker | None = None) -> Array:
    """Give a new array C order if its sources have that. If not, ask `maker`, or else mark the order as unknown."""
    if result.ndim < 2:
        return result
    arrays, cell = list(_matrices(sources)), result._view.cell
    orders = list(map(_order, arrays))
    cell.assumed = any(isinstance(array, Tracer) and array._view.cell.assumed for array in arrays)
    if all(order == () for order in orders):
        return result
    cell.order = None
    if maker is not None and None not in orders:
        # Only axes of length 1 have no say, so small arrays will do. A named size might be 1 in a call.
        shapes = [tuple(1 if size == 1 else 2 for size in array.shape) for array in arrays]
        alike = maker is elementwise and len(set(orders)) == 1 and len({array.shape for array in arrays}) == 1
        if alike or all(sizes.is_static(array.shape) for array in arrays):
            made = maker(*map(_miniature, shapes, orders))
            cell.order = order_of(result.shape, made.strides) if made.ndim == result.ndim else None
    return result


def of_function(name: str, result: Array, sources: Iterable[object]) -> Array:
    """Give the new array that a library's function returns its order, or make it a 0-d array if that gives one."""
    short = name.removeprefix("numpy.")  # before NumPy 2.2 a ufunc has no module
    result.scalar = result.scalar and short not in _NEVER_SCALAR
    if result.ndim < 2 or (result.ndim == 2 and short in _C_MATRIX):
        return result
    inherit(result, sources, elementwise if short in _AS_UFUNC else None)
    if name.startswith(_ANY_ORDER):
        result._view.cell.order = None
    return result


def laid_out(result: Array, order: Order) -> Array:
    """Give a new array the order "C" or "F". Any other leaves it as it is."""
    if order in ("C", "F") and result.ndim > 1:
        cell = result._view.cell
        cell.order, cell.assumed = () if order == "C" else tuple(range(result.ndim))[::-1], False
    return result
