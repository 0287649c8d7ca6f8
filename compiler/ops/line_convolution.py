"""`np.convolve` as a primitive. Its adjoints are convolutions too."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.filters import over_windows
from gradfuse.compiler.ops.kernel import Kernel


def convolve_lines(a: Array, v: Array, mode: str, absorbing: tuple[bool, bool] = (False, False)) -> Array:
    """np.convolve on the last axis. `absorbing` says whose zeros silence an inf or NaN in the other operand."""
    if a.ndim > 1:
        n, m = a.shape[-1], v.shape[-1]
        result = np.empty((*a.shape[:-1], n + m - 1 if mode == "full" else abs(n - m) + 1), a.dtype)
        for index in np.ndindex(a.shape[:-1]):
            result[index] = convolve_lines(a[index], v[index], mode, absorbing)
        return result
    result = np.convolve(a, v, mode)  # type: ignore[call-overload]
    if not any(absorbing) or not np.isnan(np.vdot(result, result)):
        return result
    good_a, good_v = np.isfinite(a), np.isfinite(v)
    loud_a, loud_v = (a != 0) | (not absorbing[0]), (v != 0) | (not absorbing[1])
    spoiled = convolve_lines(loud_a, ~good_v, mode) | convolve_lines(~good_a, loud_v, mode)
    return np.where(spoiled, result, convolve_lines(np.where(good_a, a, 0), np.where(good_v, v, 0), mode))


def _infer(a: Type, v: Type, mode: str, absorbing: tuple[bool, bool] = (False, False)) -> Type:
    n, m = a.shape[-1], v.shape[-1]
    return Type((*a.shape[:-1], n + m - 1 if mode == "full" else n - m + 1), a.dtype)


def _vjp(
    i: int, g: Array, out: Array, a: Array, v: Array, mode: str, absorbing: tuple[bool, bool] = (False, False)
) -> Array:
    other, absorbs = (a if i else v)[..., ::-1], absorbing[1 - i]
    if mode == "valid" and i == 1:
        return CONVOLVE_LINES(other, g, mode="valid", absorbing=(absorbs, True))
    return CONVOLVE_LINES(g, other, mode="valid" if mode == "full" else "full", absorbing=(True, absorbs))


def _as_correlation(a: Array, v: Array, mode: str, absorbing: tuple[bool, bool] = (False, False)) -> Array | None:
    if a.dtype.kind not in "fc":
        return None
    if mode == "valid":
        return over_windows(a, v[..., ::-1], 1, absorbing)
    order = -1 if a.node.type.elements < v.node.type.elements else 1

    def padded(*pair: Array) -> Array:
        long, short = pair[::order]
        margins = [np.zeros_like(long, shape=(*long.shape[:-1], short.shape[-1] - 1))] * (short.shape[-1] != 1)
        whole = np.concatenate([*margins, long, *margins], -1)
        return over_windows(whole, short[..., ::-1], 1, (absorbing[order < 0], absorbing[order > 0]))

    return Usually(padded, unless=~np.isfinite(v if order > 0 else a))  # which the margins would spread


# With mode="valid", the first input is at least as long as the second.
CONVOLVE_LINES = Kernel(convolve_lines, _infer, _vjp, core=(1, 1), written_out=_as_correlation)
