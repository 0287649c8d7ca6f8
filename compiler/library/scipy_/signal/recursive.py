"""Recursive filters, run forward or in both directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import signal

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._sliding import slide
from gradfuse.compiler.ops.filters import RECURSIVE_FILTER
from gradfuse.compiler.ops.fourier import resize
from gradfuse.compiler.tracing.define import as_axis, cast, concrete, full, implements, inexact, promote


def _normalised(b: Array, a: Array) -> tuple[Array, Array]:
    b, a = np.atleast_1d(b), np.atleast_1d(a)
    if b.ndim != 1 or a.ndim != 1 or 0 in (b.size, a.size):
        raise ShapeError(f"a filter's coefficients must be two vectors, not of shapes {b.shape} and {a.shape}")
    if not sizes.is_static(b.shape + a.shape):
        raise unhandled("a filter", "a named number of coefficients")
    require(a[0] != 0, "the first coefficient of a filter's denominator must not be 0")
    return b / a[0], a / a[0]


def _causal(taps: Array, rows: Array) -> Array:
    return slide(rows, taps[None, ::-1], (0, taps.size - 1), (0, 0), "constant")


def _carried(taps: Array, rows: Array, order: int) -> Array:
    """What the last samples add to the next `order` results."""
    latest = resize(rows[:, ::-1], order)[:, ::-1]
    return slide(latest, resize(taps[1:], order)[None, ::-1], (0, 0), (0, order - 1), "constant")


def _filter(b: Array, a: Array, x: Array, zi: Array | None) -> tuple[Array, Array]:
    """The result and the final state along the last axis, with a[0] taken to be 1."""
    order, n, count = max(b.size, a.size) - 1, x.shape[-1], sizes.count(x.shape[:-1])
    if zi is not None and (zi.ndim != x.ndim or zi.shape[-1] != order):
        raise ShapeError(f"zi must have the signal's dimensions, and length {order} along its axis")
    state = full((*x.shape[:-1], order), 0 if zi is None else zi, x.dtype).reshape(count, order)
    rows = x.reshape(count, n)
    if a.size > 1:
        y = RECURSIVE_FILTER(b, a[1:], rows, state)
    else:
        y = _causal(b, rows) if zi is None else _causal(b, rows) + resize(state, n)
    if zi is not None and order:
        state = resize(state[:, n:], order) + _carried(b, rows, order)
        state = state - _carried(a, y, order) if a.size > 1 else state
    return y.reshape(x.shape), state.reshape((*x.shape[:-1], order))


def _common(*arrays: Array | None) -> list[Any]:
    found = iter(promote(*[a for a in arrays if a is not None]))
    return [None if a is None else inexact(next(found)) for a in arrays]


@implements(signal.lfilter)
def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    b, a, x, zi = _common(b, a, x, zi)
    axis = as_axis(axis, x.ndim)
    y, zf = _filter(*_normalised(b, a), np.moveaxis(x, axis, -1), None if zi is None else np.moveaxis(zi, axis, -1))
    return np.moveaxis(y, -1, axis) if zi is None else (np.moveaxis(y, -1, axis), np.moveaxis(zf, -1, axis))


def _sections(sos: Array) -> Array:
    sos = np.atleast_2d(sos)
    if sos.ndim != 2 or sos.shape[1] != 6:
        raise ShapeError(f"sos must have six columns, not shape {sos.shape}")
    require(sos[:, 3] == 1, "sos[:, 3] must be all ones")
    return sos


@implements(signal.sosfilt)
def sosfilt(sos: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    sos, x, zi = _common(_sections(sos), x, zi)
    axis = as_axis(axis, x.ndim)
    if zi is not None and zi.shape[:1] != sos.shape[:1]:
        raise ShapeError(f"zi must have one state for each of {sos.shape[0]} sections, not shape {zi.shape}")
    y, states = np.moveaxis(x, axis, -1), []
    for i, section in enumerate(sos):
        y, zf = _filter(section[:3], section[3:], y, None if zi is None else np.moveaxis(zi[i], axis, -1))
        states.append(np.moveaxis(zf, -1, axis))
    return np.moveaxis(y, -1, axis) if zi is None else (np.moveaxis(y, -1, axis), np.stack(states))


@implements(signal.lfilter_zi)
def lfilter_zi(b: Array, a: Array) -> Array:
    b, a = _normalised(*_common(b, a))
    n = max(b.size, a.size)
    # Once a unit step has settled, the input is 1 and the output is the gain.
    terms = resize(b, n) - resize(a, n) * (b.sum() / a.sum())
    return np.cumsum(terms[:0:-1])[::-1]


@implements(signal.sosfilt_zi)
def sosfilt_zi(sos: Array) -> Array:
    if sos.ndim != 2 or sos.shape[1] != 6:
        raise ShapeError(f"sos must have six columns, not shape {sos.shape}")
    gain, states = 1.0, []
    for section in sos:
        states.append(gain * lfilter_zi(section[:3], section[3:]))
        gain = gain * (section[:3].sum() / section[3:].sum())
    return np.stack(states)


def _both_ways(run: Callable[[Array], Array], x: Array, axis: int, padtype: str | None, edge: int) -> Array:
    if padtype not in ("odd", "even", "constant", None):
        raise unhandled("a forward-backward filter", f"padtype={padtype!r}")
    x, edge = np.moveaxis(x, axis, -1), edge if padtype else 0
    n = x.shape[-1]
    require(n > edge, f"the signal must be longer than padlen, which is {edge}")
    if edge <= 0:
        return np.moveaxis(run(run(x)[..., ::-1])[..., ::-1], -1, axis)
    steps = np.zeros(edge, int) if padtype == "constant" else np.arange(1, edge + 1)
    before, after = x[..., steps[::-1]], x[..., -1 - steps]
    if padtype == "odd":
        before, after = 2 * x[..., 0, None] - before, 2 * x[..., -1, None] - after
    y = run(run(np.concatenate([before, x, after], -1))[..., ::-1])[..., ::-1]
    return np.moveaxis(y[..., edge:-edge], -1, axis)


@implements(signal.filtfilt)
def filtfilt(
    b: Array, a: Array, x: Array, axis: int = -1, padtype: str = "odd", padlen: Any = None, method: str = "pad"
) -> Array:
    if method != "pad":
        raise unhandled("scipy.signal.filtfilt", f"method={method!r}")
    zi, edge = lfilter_zi(b, a), 3 * max(a.size, b.size) if padlen is None else padlen
    return _both_ways(lambda x: lfilter(b, a, x, zi=zi * x[..., 0, None])[0], x, axis, padtype, edge)


@implements(signal.sosfiltfilt)
def sosfiltfilt(sos: Array, x: Array, axis: int = -1, padtype: str = "odd", padlen: Any = None) -> Array:
    sos = _sections(sos)
    if padlen is None and padtype is not None:
        unused = cast(np.minimum(np.sum(sos[:, 2] == 0), np.sum(sos[:, 5] == 0)), np.intp)
        padlen = 3 * (2 * sos.shape[0] + 1 - int(concrete(unused, "the filter's order")))
    zi = sosfilt_zi(sos).reshape((-1, *[1] * (x.ndim - 1), 2))
    return _both_ways(lambda x: sosfilt(sos, x, zi=zi * x[..., 0, None])[0], x, axis, padtype, padlen)
