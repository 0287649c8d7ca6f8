"""`np.pad` in every mode."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, as_size, asarray, cast, full, implements, is_traced
from gradfuse.compiler.tracing.tracer import Tracer

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


def _pairs(value: object, ndim: int) -> list[tuple[Any, Any]]:
    """An option as (before, after) for each axis. Its numbers may be traced or named sizes."""
    items: list[Any] = []

    def numbered(part: Any) -> Any:
        if isinstance(part, list | tuple) or (isinstance(part, np.ndarray | Tracer) and part.ndim):
            return [
                numbered(item) for item in (asarray(part) if isinstance(part, np.ndarray) and is_traced(part) else part)
            ]
        items.append(part)
        return len(items) - 1

    return [(items[before], items[after]) for before, after in np.broadcast_to(numbered(value), (ndim, 2))]


def _widths(value: object, ndim: int) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        given = {as_axis(axis, ndim): _pairs(width, 1)[0] for axis, width in value.items()}
        value = [given.get(axis, (0, 0)) for axis in range(ndim)]
    try:
        pairs = [(as_size(before), as_size(after)) for before, after in _pairs(value, ndim)]
    except TypeError:
        raise BadTypeError("the widths and lengths of np.pad must be integers") from None
    if any(isinstance(width, int) and width < 0 for pair in pairs for width in pair):
        raise ShapeError("the widths and lengths of np.pad cannot be negative", "Slice to make an array smaller.")
    return pairs


def _cut(a: Array, axis: int, *bounds: Any) -> Array:
    return a[(*[slice(None)] * axis, slice(*bounds))]


def _edge(a: Array, axis: int, after: bool) -> Array:
    return a[(*[slice(None)] * axis, -1 if after else 0, None)]


def _spread(value: Array, a: Array, axis: int, width: Any) -> Array:
    return full((*a.shape[:axis], width, *a.shape[axis + 1 :]), value, a.dtype)


def _column(values: Array, a: Array, axis: int) -> Array:
    return values[(..., *[None] * (a.ndim - 1 - axis))]


def _repeated(a: Array, axis: int, width: Any, after: bool, mode: str, odd: bool) -> Array:
    """One side of an array that is wrapped round or mirrored, as often as the width needs."""
    size, skip = a.shape[axis], int(mode == "reflect")
    if sizes.is_static((size, width)) and width <= size - skip:
        if mode == "wrap":
            return _cut(a, axis, width) if after else _cut(a, axis, size - width, None)
        start = size - skip - width if after else skip
        side = np.flip(_cut(a, axis, start, start + width), axis)
        return 2 * _edge(a, axis, after) - side if odd else side
    period = size if mode == "wrap" else sizes.larger(2 * (size - skip), 1)
    steps = np.arange(width) if sizes.is_static((size, width)) else np.arange(width, like=a)
    turns, place = np.divmod(steps + (size if after else -width), period)  # type: ignore[arg-type]
    mirrored = place >= size
    side = np.take(a, np.where(mirrored, period - 1 + skip - place, place), axis)
    if not odd:
        return side
    first, last = _edge(a, axis, False), _edge(a, axis, True)
    side = np.where(_column(mirrored, a, axis), 2 * last - side, side)
    return side + _column(2 * turns, a, axis).astype(a.dtype) * (last - first)


def _side(a: Array, axis: int, width: Any, after: bool, mode: str, option: Any) -> Array:
    if mode == "constant":
        return _spread(option, a, axis, width)
    if mode in ("wrap", "reflect", "symmetric"):
        return _repeated(a, axis, width, after, mode, option == "odd")
    if mode in _STATISTICS:
        if option is not None:
            a = _cut(a, axis, sizes.larger(a.shape[axis] - option, 0), None) if after else _cut(a, axis, option)
        value = _STATISTICS[mode](a, axis, keepdims=True)
        return _spread(np.round(value) if a.dtype.kind in "iu" else value, a, axis, width)
    edge = _edge(a, axis, after)
    if mode == "edge":
        return _spread(edge, a, axis, width)
    end = asarray(option, np.result_type(a.dtype, 1.0))
    ramp = _column(cast(np.arange(width, like=a), end.dtype), a, axis) * ((edge - end) / width) + end
    ramp = cast(np.floor(ramp) if a.dtype.kind in "iu" else ramp, a.dtype)
    return np.flip(ramp, axis) if after else ramp


def _framed(a: Array, widths: list[tuple[Any, Any]], value: object) -> Array:
    result = full([before + size + after for size, (before, after) in zip(a.shape, widths)], value, a.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(a.shape, widths))] = a
    return result


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **kwargs: object) -> Array:
    if not array.ndim:
        return array
    widths = _widths(pad_width, array.ndim)
    if callable(mode):
        result, fill = _framed(array, widths, 0), table.call(table.ROUTE, mode)
        for axis in range(array.ndim):
            lines = np.moveaxis(result, axis, -1)
            for index in np.ndindex(lines.shape[:-1]):
                fill(lines[index], widths[axis], axis, kwargs)
        return result
    if mode not in _OPTIONS or set(kwargs) - {_OPTIONS[mode]}:
        raise ShapeError(f"np.pad has no mode {mode!r} with the options {sorted(kwargs)}", "Check the call.")
    option = next(iter(kwargs.values()), 0 if mode in ("constant", "empty", "linear_ramp") else None)
    if mode in ("constant", "empty") and not isinstance(option, list | tuple) and not getattr(option, "ndim", 0):
        return _framed(array, widths, option)
    options = (_widths if mode in _STATISTICS and option is not None else _pairs)(option, array.ndim)
    for axis in range(array.ndim):
        if mode != "constant" and array.shape[axis] == 0 and widths[axis] != (0, 0):
            raise ShapeError(f"the empty axis {axis} cannot be padded with mode={mode!r}", "Pad it with a constant.")
        before, after = (
            [] if width == 0 else [_side(array, axis, width, bool(end), mode, options[axis][end])]
            for end, width in enumerate(widths[axis])
        )
        array = np.concatenate([*before, array, *after], axis) if before or after else array
    return array
