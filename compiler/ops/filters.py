"""Linear filters: correlation in any number of dimensions, and the recursive filter."""

from __future__ import annotations

import functools
import math

import numpy as np

from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT, canonical
from gradfuse.compiler.ops.fourier import resize
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.windows import WINDOWS


def window_sums(x: Array, w: Array, rank: int) -> Array:
    """The sum of `w` times each window of `x` that it fits, over the last `rank` axes."""
    taps = w.shape[-rank:]
    shape = [n - k + 1 for n, k in zip(x.shape[-rank:], taps)]
    if not x.size or not w.size or 0 in shape:
        return np.zeros((*x.shape[:-rank], *shape), x.dtype)
    if x.ndim > rank or (rank > 1 and math.prod(shape) < w.size):
        windows = np.lib.stride_tricks.sliding_window_view(x, taps, tuple(range(-rank, 0)))
        places, offsets = list(range(rank)), list(range(rank, 2 * rank))
        return np.einsum(windows, [..., *places, *offsets], w, [..., *offsets], [..., *places])
    # One 1-D correlation of the flattened array for each row of taps, along the axis that has the most.
    axis = max(range(rank), key=lambda axis: (taps[axis], axis))
    x, w = x.swapaxes(axis, -1), np.conjugate(w.swapaxes(axis, -1))
    flat, total = x.ravel(), np.zeros(x.size, x.dtype)
    starts = [np.ravel_multi_index((*row, 0), x.shape) for row in np.ndindex(w.shape[:-1])]
    for start, row in zip(starts, w.reshape(len(starts), -1)):
        sums = np.correlate(flat[start : x.size - starts[-1] + start], row)
        total[: len(sums)] += sums
    return total.reshape(x.shape).swapaxes(axis, -1)[tuple(map(slice, shape))].copy()


def correlate_valid(x: Array, w: Array, rank: int, absorbing: tuple[bool, bool] = (False, False)) -> Array:
    """`window_sums`. `absorbing` says whether a zero in x, and one in w, silences an inf or NaN in the other."""
    result = window_sums(x, w, rank)
    if not any(absorbing) or not np.isnan(np.vdot(result, result)):
        return result
    good_x, good_w = np.isfinite(x), np.isfinite(w)
    live_x, live_w = (x != 0) | (not absorbing[0]), (w != 0) | (not absorbing[1])
    spoiled = window_sums(1.0 * live_x, 1.0 * ~good_w, rank) + window_sums(1.0 * ~good_x, 1.0 * live_w, rank)
    return np.where(spoiled > 0, result, window_sums(np.where(good_x, x, 0), np.where(good_w, w, 0), rank))


def _correlation_type(x: Type, w: Type, rank: int, absorbing: object = None) -> Type:
    return Type((*x.shape[:-rank], *(n - k + 1 for n, k in zip(x.shape[-rank:], w.shape[-rank:]))), x.dtype)


def _correlation_vjp(
    i: int, g: Array, out: Array, x: Array, w: Array, rank: int, absorbing: tuple[bool, bool] = (False, False)
) -> Array:
    if i == 1:
        return correlation(rank)(x, g, rank=rank, absorbing=(absorbing[0], True))
    axes, whole = tuple(range(-rank, 0)), [(0, 0)] * (x.ndim - rank)
    if w.node.type.elements > g.node.type.elements > 0:  # slide the smaller one
        padded = np.pad(w, whole + [(n - 1, n - 1) for n in g.shape[-rank:]])
        return correlation(rank)(padded, np.flip(g, axes), rank=rank, absorbing=(True, True))
    padded = np.pad(g, whole + [(k - 1, k - 1) for k in w.shape[-rank:]])
    return correlation(rank)(padded, np.flip(w, axes), rank=rank, absorbing=(True, absorbing[1]))


def over_windows(x: Array, w: Array, rank: int, absorbing: tuple[bool, bool] = (False, False)) -> Array:
    """`correlate_valid` as a product with a view of the windows."""
    windows = WINDOWS(x, window_shape=w.shape[-rank:], axis=tuple(range(-rank, 0)))
    places = list(range(x.ndim))
    taps = [*places[:-rank], *range(x.ndim, windows.ndim)]
    sides = [(windows, list(range(windows.ndim))), (w, taps)]
    (a, left), (b, right) = sides[::-1] if absorbing[1] else sides
    product = ABSORBING_CONTRACT if any(absorbing) else CONTRACT
    return product(a, b, spec=canonical(left, right, places), **{"both": True} if all(absorbing) else {})


@functools.cache
def correlation(rank: int) -> Kernel:
    """The primitive for `correlate_valid` over this many axes, of two inexact arrays of one dtype."""
    name = f"correlate_{rank}d"
    return Kernel(
        correlate_valid,
        _correlation_type,
        _correlation_vjp,
        core=(rank, rank),
        name=name,
        discards=True,
        written_out=over_windows,
    )


def recursive_filter(b: Array, feedback: Array, x: Array, zi: Array) -> Array:
    """lfilter on each row of x, with the denominator [1, *feedback]."""
    from scipy.signal import lfilter

    y = np.empty(x.shape, x.dtype)
    for at in np.ndindex(b.shape[:-1]) if x.size else ():
        y[at] = lfilter(b[at], np.append(x.dtype.type(1), feedback[at]), x[at], zi=zi[at])[0]
    return y


def _recursive_filter_vjp(i: int, g: Array, y: Array, b: Array, feedback: Array, x: Array, zi: Array) -> Array:
    # The transpose of a causal filter is the same filter run backward in time.
    numerator = b if i == 2 else resize(np.ones_like(b[..., :1]), b.shape[-1])
    u = RECURSIVE_FILTER(numerator, feedback, g[..., ::-1], np.zeros_like(zi))[..., ::-1]
    if i >= 2:
        return u if i == 2 else resize(u, zi.shape[-1])
    signal, delay = (x, b.shape[-1] - 1) if i == 0 else (y, feedback.shape[-1])
    delayed = np.pad(signal, [(0, 0)] * (x.ndim - 1) + [(delay, 0)])
    by_lag = correlation(2)(delayed, u, rank=2, absorbing=(False, True))[..., 0, ::-1]
    return by_lag if i == 0 else -by_lag[..., 1:]


_LONGEST_STATE = 1024  # which lies on the stack
_FILTER_IN_C = Routine(
    "recursive_filter",
    only=lambda node: sizes.is_static(node.inputs[3].shape[-1:]) and node.inputs[3].shape[-1] in range(_LONGEST_STATE),
    sizes=lambda node: (node.inputs[1].shape[-1], *node.shape[-2:]),
)
RECURSIVE_FILTER = Kernel(
    recursive_filter,
    lambda b, feedback, x, zi: x,
    _recursive_filter_vjp,
    core=(1, 1, 2, 2),
    discards=True,
    routines=(_FILTER_IN_C,),
)
