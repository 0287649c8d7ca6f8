"""Functions that call one of the user's: on pieces, along axes, or on each element."""

from __future__ import annotations

import contextlib
import copy
import gc
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.types import AxisLike, ShapeLike
from gradfuse.compiler.library.python import python_number
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, as_shape, asarray, cast, fresh, implements, is_traced
from gradfuse.compiler.tracing.signatures import NO_VALUE
from gradfuse.compiler.tracing.tracer import Tracer


class _TracedResult(Exception):
    """The user's function gave NumPy a traced value."""


def _routed(function: Callable[..., Array]) -> Any:
    return table.call(table.ROUTE, function)


def _plain_only(function: Callable[..., Array]) -> Any:
    routed = _routed(function)

    def call(*args: Any, **kwargs: object) -> Any:
        if is_traced(result := routed(*args, **kwargs)):
            raise _TracedResult
        return result

    return call


def _wrapped(value: object, wrap: Callable[[Any], Any]) -> Any:
    """A function, a vectorized one or a list that holds some, with each of the user's functions wrapped."""
    if isinstance(value, np.vectorize):
        vectorized: Any = copy.copy(value)
        vectorized.pyfunc, vectorized._ufunc = wrap(value.pyfunc), {}
        return vectorized
    if isinstance(value, list | tuple):
        return [_wrapped(item, wrap) for item in value]
    return wrap(value) if callable(value) else value


def _calling(function: Callable[..., Array], position: int, name: str) -> Callable[[Any], Any]:
    """Register a function whose argument at `position` is the user's, which may close over traced values."""

    def register(body: Any) -> Any:
        traced = implements(function)(body)

        def handler(*args: Any, **kwargs: object) -> Any:
            def run(form: Any, wrap: Any) -> Any:
                given = [_wrapped(value, wrap) if i == position else value for i, value in enumerate(args)]
                return form(*given, **{key: _wrapped(v, wrap) if key == name else v for key, v in kwargs.items()})

            # `np.vectorize()` with no function yet is a decorator.
            if getattr(args[0] if args else None, "pyfunc", None) is NO_VALUE:
                return function(*args, **kwargs)
            if not is_traced((args, tuple(kwargs.values()))):
                with contextlib.suppress(_TracedResult):
                    return run(function, _plain_only)
            return run(traced, _routed)

        table.register(function, handler)
        table.EAGER.add(id(function))
        return body

    return register


@_calling(np.piecewise, 2, "funclist")
def piecewise(x: Array, condlist: Any, funclist: Any, *args: Any, **kw: object) -> Array:
    conditions = asarray(condlist, bool)
    if not conditions.ndim or (x.ndim and conditions.ndim == 1):
        conditions = conditions[None]
    masks = list(conditions)
    if len(funclist) == len(masks) + 1:
        masks.append(~conditions.any(0))
    if len(funclist) != len(masks):
        raise ShapeError(f"{len(masks)} conditions need as many functions or one more, not {len(funclist)}")
    points = np.atleast_1d(x)
    result = np.zeros_like(points)
    for mask, piece in zip(map(np.atleast_1d, masks), funclist):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := points[mask]).size != 0:
            result[mask] = piece(chosen, *args, **kw)
    return result.reshape(x.shape)


def _each(shape: sizes.Shape) -> list[tuple[int, ...]]:
    return list(np.ndindex(*map(operator.index, shape)))


def _gathered(results: Any, shape: sizes.Shape, dtype: npt.DTypeLike) -> Array:
    stacked = np.stack([cast(asarray(result), dtype) for result in results])
    return stacked.reshape((*shape, *stacked.shape[1:]))


@_calling(np.apply_along_axis, 0, "func1d")
def apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any, **kwargs: object) -> Array:
    axis = as_axis(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    results = [asarray(func1d(lines[(*index, ...)], *args, **kwargs)).copy() for index in _each(lines.shape[:-1])]
    if not results:
        raise ShapeError(f"an array of shape {arr.shape} has no lines along axis {axis}")
    first = results[0]
    result = _gathered([np.broadcast_to(r, first.shape) for r in results], lines.shape[:-1], first.dtype)
    return np.moveaxis(result, range(arr.ndim - 1, result.ndim), range(axis, axis + first.ndim))


@_calling(np.apply_over_axes, 0, "func")
def apply_over_axes(func: Callable[..., Array], a: Array, axes: AxisLike) -> Array:
    for axis in [as_axis(axis, a.ndim) for axis in as_shape(axes)]:
        result = asarray(func(a, axis))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ShapeError(f"the function turned an array of shape {a.shape} into one of shape {result.shape}")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a


def _fromfunction(
    function: Callable[..., Array],
    shape: ShapeLike,
    *,
    dtype: npt.DTypeLike = float,
    like: object = None,
    **kwargs: object,
) -> Any:
    return _routed(function)(*_routed(np.indices)(shape, dtype), **kwargs)


table.register(np.fromfunction, _fromfunction)
table.EAGER.add(id(np.fromfunction))


@implements(np.ndenumerate, view=True)
def ndenumerate(arr: Array) -> Any:
    return ((index, arr[index]) for index in _each(arr.shape))


def _as_object(element: Array) -> Any:
    return python_number(element) if isinstance(element, Tracer) else element.item()


@_calling(np.vectorize.__call__, 0, "")
def vectorized(self: Any, /, *args: Any, **kwargs: object) -> Any:
    """The function is traced once for each element, so each of its decisions is guarded for each element."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    arrays = {
        key: asarray(v) if is_traced(v) else np.asarray(v) for key, v in given.items() if key not in self.excluded
    }
    cores = [0] * len(arrays)
    if self.signature is not None:
        cores = [len(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", self.signature.partition("->")[0])]
    splits = [(a.shape[: a.ndim - n], a.shape[a.ndim - n :]) for a, n in zip(arrays.values(), cores, strict=True)]
    shape = sizes.broadcast((), *[outer for outer, _ in splits])
    spread = {key: np.broadcast_to(a, shape + core) for (key, a), (_, core) in zip(arrays.items(), splits)}  # type: ignore[arg-type]

    def call(index: tuple[int, ...], convert: Any = lambda element: element) -> tuple[Any, ...]:
        values = given | {key: convert(a[index]) for key, a in spread.items()}
        result = self.pyfunc(*[values.pop(i) for i in range(len(args))], **values)
        return result if isinstance(result, tuple) else (result,)

    if not (indices := _each(shape)):
        if self.otypes is None or self.signature is not None:
            raise ShapeError("np.vectorize cannot tell the result's type from an empty array", "Pass otypes=.")
        results = [asarray(np.empty(shape, dtype)) for dtype in self.otypes]
    else:
        # As in NumPy, elements arrive as Python numbers, after a call on NumPy scalars that decides the dtypes.
        rows = [call(index) if self.signature else call(index, _as_object) for index in indices]
        dtypes = self.otypes or [asarray(r).dtype for r in (rows[0] if self.signature else call(indices[0]))]
        results = [_gathered(column, shape, dtype) for column, dtype in zip(zip(*rows), dtypes, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def from_python(ufunc: np.ufunc, inputs: Any) -> Any:
    """A call of what `np.frompyfunc` made. The results are numeric arrays, where NumPy's hold objects."""
    function = _routed(next(filter(callable, gc.get_referents(ufunc))))  # no attribute exposes it
    arrays = np.broadcast_arrays(*map(asarray, inputs))
    rows = [function(*[python_number(a[index]) for a in arrays]) for index in _each(arrays[0].shape)]
    columns = [[row[i] for row in rows] for i in range(ufunc.nout)] if ufunc.nout > 1 else [rows]
    results = tuple(asarray(column).reshape(arrays[0].shape) for column in columns)
    return fresh(results if ufunc.nout > 1 else results[0], arrays)
