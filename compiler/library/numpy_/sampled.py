"""Sampled signals: convolution, interpolation and windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.creation import arange
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import nonzero_or_one
from gradfuse.compiler.ops.line_convolution import CONVOLVE_LINES
from gradfuse.compiler.ops.sinc_bessel import I0, SINC
from gradfuse.compiler.tracing.define import as_size, asarray, cast, implements, inexact, promote
from gradfuse.compiler.tracing.trace import current

_MODES = {0: "valid", 1: "same", 2: "full"}


def _first_is_longer(n: Any, m: Any) -> bool:
    """Whether n >= m. Named sizes are taken to be large, and each call checks that."""
    longer = sizes.typical(n) >= sizes.typical(m)
    holds = n >= m if longer else n <= m
    if holds is not True:
        current().guard(holds.node, True, f"the length {n if longer else m} must be at least {m if longer else n}")
    return longer


def _convolved(a: Array, v: Array, mode: Any, correlating: bool) -> Array:
    mode = _MODES.get(mode, mode)
    if mode not in _MODES.values():
        raise ShapeError(f"mode={mode!r} is none of 'valid', 'same' and 'full'", "Check the mode.")
    if a.ndim != 1 or v.ndim != 1 or 0 in (a.size, v.size):
        raise ShapeError(f"two vectors that are not empty are needed, not shapes {a.shape} and {v.shape}")
    a, v = promote(a, v)
    v = v[::-1].conj() if correlating else v
    if mode == "valid":
        return CONVOLVE_LINES(*((a, v) if _first_is_longer(a.size, v.size) else (v, a)), mode=mode)
    result = CONVOLVE_LINES(a, v, mode="full")
    if mode == "full":
        return result
    # Where `v` is the longer, np.correlate swaps its operands and reverses the result, which moves the centre.
    shift = sizes.smaller(sizes.larger(v.size - a.size, 0), 1) if correlating else 0
    start, length = (sizes.smaller(a.size, v.size) - 1 + shift) // 2, sizes.larger(a.size, v.size)
    if sizes.is_static((start, length)):
        return result[start : start + length]
    return result[start + arange(length)]


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: Any = "full") -> Array:
    return _convolved(*np.atleast_1d(a, v), mode, correlating=False)


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: Any = "valid") -> Array:
    return _convolved(a, v, mode, correlating=True)


def _known_finite(*arrays: Array) -> bool:
    trace = current()
    return all(trace.is_constant(a.node) and np.isfinite(trace.example(a.node)).all() for a in arrays)


def piece_of(knots: Array, x: Array, side: Any) -> Array:
    """`searchsorted` for a function that jumps only at repeated knots. Else a solver would look for jumps."""
    trace, knots = current(), asarray(knots)
    distinct = trace.is_constant(knots.node) and bool(np.all(np.diff(trace.example(knots.node)) > 0))
    return np.searchsorted(knots, STOP_GRADIENT(x) if distinct else x, side=side)


@implements(np.interp)
def interp(
    x: Array, xp: Array, fp: Array, left: Array | None = None, right: Array | None = None, period: Array | None = None
) -> Array:
    """At a knot the slope is that of the piece to its right; at the last knot, that of the last piece."""
    if xp.ndim != 1 or fp.ndim != 1 or xp.size == 0 or not sizes.agree(xp.size, fp.size):
        raise ShapeError(f"np.interp needs two vectors of one length, not shapes {xp.shape} and {fp.shape}")
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise BadTypeError("np.interp needs real positions", "Take the real part.")
    x, xp, fp = cast(x, float), cast(xp, float), cast(fp, complex if fp.dtype.kind == "c" else float)
    if period is not None:
        current().guard((period != 0).node, True, "the period must not be zero")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    piece = np.maximum(piece_of(xp, x, "right") - 1, 0)
    rise, run = fp[1:] - fp[:-1], nonzero_or_one(xp[1:] - xp[:-1])
    if _known_finite(xp, fp):
        offset, base = x - xp[piece], fp[piece]
    else:
        # A piece that starts at -inf is level with its end. One with an infinite end is infinite, except at its start.
        steep, endless = ~np.isfinite(rise), np.isinf(xp[:-1])
        level = np.where(steep, fp[:-1] + fp[1:], np.where(endless, fp[1:], fp[:-1]))
        offset = x - np.concatenate([np.where(endless, xp[1:], xp[:-1]), xp[-1:]])[piece]
        rise, base = np.where(steep, 0, rise), np.concatenate([level, fp[-1:], fp])[piece + fp.size * (offset == 0)]
    slopes = np.concatenate([np.zeros(1), rise / run])
    inside = np.concatenate([slopes[1:], slopes[-1:]])[piece] * offset + base
    below, above = (fp[end] if value is None else cast(value, fp.dtype) for end, value in ((0, left), (-1, right)))
    return np.where(x < xp[0], below, np.where(x > xp[-1], above, inside))


@implements(np.sinc)
def sinc(x: Array) -> Array:
    return SINC(inexact(x))


@implements(np.i0)
def i0(x: Array) -> Array:
    if x.dtype.kind == "c":
        raise BadTypeError("np.i0 takes no complex values", "Use scipy.special.iv.")
    return I0(inexact(x))


def _positions(count: Any) -> Array:
    """From -1 to 1; a window of one sample has only its centre."""
    count = as_size(count)
    return arange(1 - count, count, 2) / sizes.larger(count - 1, 1)


@implements(np.kaiser)
def kaiser(M: Any, beta: Array) -> Array:
    beta = asarray(beta, float)
    return i0(beta * np.sqrt(1 - _positions(M) ** 2)) / i0(beta)


def _cosine_window(function: Callable[..., Array], *weights: float) -> None:
    @implements(function)
    def window(M: Any) -> Array:
        return sum(weight * np.cos(k * np.pi * _positions(M)) for k, weight in enumerate(weights))


_cosine_window(np.hanning, 0.5, 0.5)
_cosine_window(np.hamming, 0.54, 0.46)
_cosine_window(np.blackman, 0.42, 0.5, 0.08)


@implements(np.bartlett)
def bartlett(M: Any) -> Array:
    return 1 - abs(_positions(M))
