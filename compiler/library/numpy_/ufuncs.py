"""Ufuncs, their methods and Python's operators: NumPy's promotion, `out=` and `where=`."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.foreign import as_it_stands, import_path
from gradfuse.compiler.library.numpy_ import indexing, mapping, reductions
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.elementwise import IMAG, REAL, WHERE, for_ufunc
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.tracing import layouts, table
from gradfuse.compiler.tracing.define import (
    Operand,
    as_axis,
    asarray,
    cast,
    full,
    implements,
    promote,
    result_type,
    same_kind,
    store,
    stretchable,
    writable,
)
from gradfuse.compiler.tracing.promotion import elementwise
from gradfuse.compiler.tracing.trace import current

ACCUMULATIONS: dict[Any, Any] = {}  # ufunc -> function(array, axis, dtype), for those that need no Python loop


def _call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    order: str | None = None,
    subok: bool = True,
    **kwargs: Any,
) -> Any:
    casting = kwargs.get("casting", "same_kind")
    if (handler := table.lookup(ufunc)) is not None:
        kwargs.pop("casting", None)
        result = handler(*inputs, **kwargs)
    elif ufunc.ntypes == 1 and ufunc.types == [f"{'O' * ufunc.nin}->{'O' * ufunc.nout}"] and not kwargs:
        result = mapping.from_python(ufunc, inputs)
    elif (not for_ufunc(ufunc).rules and import_path(ufunc) is None) or ufunc.signature or ufunc.nout > 1:
        result = as_it_stands(ufunc, *inputs, **kwargs)
    elif extra := sorted(set(kwargs) - {"dtype", "casting"}):
        raise unhandled(f"numpy.{ufunc.__name__}", f"{extra[0]}=")
    else:
        result = elementwise(ufunc, inputs, **kwargs)
    if order is not None:
        order = layouts.as_order(order)
        order = "CF"[all(np.ndim(x) < 2 or np.isfortran(asarray(x)) for x in inputs)] if order == "A" else order
        result = (
            tuple(layouts.laid_out(x, order) for x in result) if ufunc.nout > 1 else layouts.laid_out(result, order)
        )
    if out is None and where is True:
        return result
    targets = out if isinstance(out, tuple) else (out,) * ufunc.nout
    results = []
    for target, value in zip(targets, result if ufunc.nout > 1 else (result,)):
        if where is not True:
            kept = np.zeros((), value.dtype) if target is None or target is ... else writable(target)
            if np.can_cast(value.dtype, kept.dtype, casting):  # else `store` refuses it
                value = np.where(asarray(where), cast(value, kept.dtype), kept)
        results.append(value if target is None else store(target, value, casting, stretch=True))
    return tuple(results) if ufunc.nout > 1 else results[0]


def _direct(ufunc: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    """A call from routed code, where outputs may be given by position."""
    if args[ufunc.nin :]:
        kwargs["out"] = (*args, *[None] * ufunc.nout)[ufunc.nin : ufunc.nargs]
    return _call(ufunc, *args[: ufunc.nin], **kwargs)


@implements(np.ufunc.outer, view=True)
def _outer(ufunc: np.ufunc, a: Array, b: Array, *, out: object = None, **kwargs: Any) -> Any:
    return _call(ufunc, a[(..., *[None] * b.ndim)], b, out=out, **kwargs)


@implements(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, array: Array, axis: int = 0, dtype: npt.DTypeLike | None = None) -> Array:
    if ufunc in ACCUMULATIONS:
        return ACCUMULATIONS[ufunc](array, as_axis(axis, array.ndim), dtype)
    rows = list(np.moveaxis(asarray(array, dtype), axis, 0))
    for i in range(1, len(rows)):
        rows[i] = ufunc(rows[i - 1], rows[i])
    return np.stack(rows, axis) if rows else array


@implements(np.ufunc.reduceat)
def _reduceat(ufunc: np.ufunc, array: Array, indices: Any, axis: int = 0, dtype: npt.DTypeLike | None = None) -> Array:
    rows, starts = np.moveaxis(array, axis, 0), [int(start) for start in indices]
    stops = [max(stop, start + 1) for start, stop in zip(starts, starts[1:])] + [None]
    adds = ufunc is np.add and array.dtype in (float, complex) and dtype is None and len(starts) > 1
    if adds and isinstance(length := rows.shape[0], int) and 0 <= min(starts) <= max(starts) < length:  # one scatter
        counts = np.array([*stops[:-1], length]) - starts
        segments = np.repeat(np.arange(len(starts)), counts)
        places = np.arange(len(segments)) + (starts - np.cumsum(counts) + counts)[segments]
        sums = SCATTER(full((len(starts), *rows.shape[1:]), 0, rows.dtype), rows[places], segments, axis=0, add=True)
        return np.moveaxis(sums, 0, axis).copy()
    return np.stack([ufunc.reduce(rows[start:stop], 0, dtype) for start, stop in zip(starts, stops)], axis)


table.register(np.ufunc.reduce, reductions.reduce)
table.register(np.ufunc.at, indexing.at)
table.register(np.ufunc.__call__, _direct)
table.register(
    np.ufunc,
    lambda ufunc, method, *args, **kwargs: table.call(getattr(np.ufunc, method), ufunc, *args, **kwargs),
)


@implements(np.where, view=True)
def where(condition: Array, x: Operand | None = None, y: Operand | None = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise BadTypeError("np.where needs both values or neither")
    operands = stretchable(cast(condition, bool), *promote(x, y))
    result = layouts.inherit(WHERE(*operands), (condition, x, y), layouts.elementwise)
    result.scalar = False  # unlike a ufunc, it gives a 0-d array
    return result


def _python_int(bound: Operand, default: int) -> int:
    value = value_of(bound.node) if bound is not None and bound.dtype.kind == "i" and bound.weak else None
    return default if value is None else int(value)


# The method's bounds have other names, so it must be in the table before the function.
@implements(np.ndarray.clip, view=True)
def clip_method(a: Array, min: Operand = None, max: Operand = None, out: Any = None, **options: Any) -> Array:
    clipped = _clipped(a, min, max)
    return clipped if out is None and not options else _call(np.positive, clipped, out=out, **options)


@implements(np.clip, view=True)
def clip(
    a: Array,
    a_min: Operand = None,
    a_max: Operand = None,
    out: Any = None,
    *,
    min: Operand = None,
    max: Operand = None,
    **options: Any,
) -> Array:
    return clip_method(a, a_min if min is None else min, a_max if max is None else max, out, **options)


def _clipped(a: Array, low: Operand, high: Operand) -> Array:
    if a.dtype.kind in "iu":  # NumPy drops a Python bound that the dtype cannot pass
        limits = np.iinfo(a.dtype)
        low = None if _python_int(low, limits.max) < limits.min else low
        high = None if _python_int(high, limits.min) > limits.max else high
    if low is None and high is None:
        return a.copy("K")[()]
    sources = a, low, high
    a = cast(a, result_type(a, *(bound for bound in (low, high) if bound is not None)))  # all three promote at once
    a = a if low is None else np.maximum(a, low)
    result = a if high is None else np.minimum(a, high)
    return layouts.inherit(current().wrap(result.node), sources, layouts.elementwise)


@implements(np.float_power)
def float_power(x1: Array, x2: Array) -> Array:
    return np.power(*promote(x1, x2, np.float64(0))[:2])


@implements(np.divmod)
def divmod_(x1: Operand, x2: Operand) -> tuple[Array, Array]:
    return x1 // x2, x1 % x2


@implements(np.modf)
def modf(x: Array) -> tuple[Array, Array]:
    whole = np.trunc(x * 1.0)
    return np.where(np.isinf(x), np.copysign(0, whole), x - whole), whole


@implements(np.frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    exponent = as_it_stands(np.frexp, x)[1]
    return np.ldexp(x, -exponent), exponent


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Array:
    if a.dtype.kind not in "fc":
        return a if decimals >= 0 else as_it_stands(np.round, a, decimals)
    scale = 10.0 ** abs(decimals)
    return np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


def _part(z: Array, op: Any) -> Array:
    return current().wrap(op(z).node, z.weak) if z.scalar else current().viewing(z._view.through(op))


@implements(np.real, view=True)
def real(val: Operand) -> Array:
    return _part(val, REAL) if val.dtype.kind == "c" else val


@implements(np.imag, view=True)
def imag(val: Operand) -> Array:
    if val.dtype.kind == "c":
        return _part(val, IMAG)
    return full(val.shape, 0, val.dtype) if val.shape else same_kind(val, full((), 0, val.dtype), val.weak)


@implements(np.ndarray.conj, np.ndarray.conjugate, view=True)
def conjugate(a: Operand) -> Array:
    return np.conjugate(a) if a.dtype.kind == "c" else a


@implements(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    radians = np.arctan2(z.imag, z.real)
    return np.degrees(radians) if deg else radians
