"""Reductions that skip NaN. Each first puts a constant in its place, so a NaN gets no gradient and spoils none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.ops.elementwise import COMPLEX, NORM_ROOT
from gradfuse.compiler.tracing.define import Copy, Operand, as_array, asarray, assign, cast, fresh, implements


def _filled(a: Array, value: Any) -> Array:
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


def _counted(a: Array, where: Any) -> Array:
    return ~np.isnan(a) if where is True else ~np.isnan(a) & asarray(where)


def _with_identity(function: Callable[..., Array], plain: Any, identity: int) -> None:
    @implements(function)
    def skipping(
        a: Array, axis: AxisLike | None = None, dtype: npt.DTypeLike | None = None, **options: object
    ) -> Array:
        return plain(_filled(a, identity), axis, dtype, **options)


_with_identity(np.nansum, np.sum, 0)
_with_identity(np.nanprod, np.prod, 1)
_with_identity(np.nancumsum, np.cumsum, 0)
_with_identity(np.nancumprod, np.cumprod, 1)


def _extreme(function: Callable[..., Array], plain: Any, worst: float) -> None:
    @implements(function)
    def extreme(
        a: Array,
        axis: AxisLike | None = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Any = True,
    ) -> Array:
        options = {} if initial is None else {"initial": _filled(initial, worst)}
        filler = complex(worst, worst) if a.dtype.kind == "c" else worst
        result = plain(_filled(a, filler), axis, keepdims=keepdims, where=where, **options)
        if a.dtype.kind not in "fc":
            return result
        found = _counted(a, where).any(axis, keepdims=keepdims)
        return np.where(found if initial is None else found | ~np.isnan(initial), result, np.nan)


_extreme(np.nanmax, np.max, -np.inf)
_extreme(np.nanmin, np.min, np.inf)


@implements(np.nanmean)
def nanmean(
    a: Array,
    axis: AxisLike | None = None,
    dtype: npt.DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Array:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=_counted(a, where))


@implements(np.nanvar)
def nanvar(
    a: Array,
    axis: AxisLike | None = None,
    dtype: npt.DTypeLike | None = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Array | None = None,
    correction: Any = None,
) -> Array:
    if correction is not None and ddof != 0:
        raise unhandled("numpy.nanvar", "both ddof= and correction=")
    ddof, counted = ddof if correction is None else correction, _counted(a, where)
    result = _filled(a, 0).var(axis, dtype, ddof=ddof, keepdims=keepdims, where=counted, mean=mean)
    if a.dtype.kind not in "fc":
        return result
    result = cast(result, dtype or np.finfo(a.dtype).dtype)
    return np.where(counted.sum(axis, keepdims=keepdims) > ddof, result, np.nan)


@implements(np.nanstd)
def nanstd(a: Array, axis: AxisLike | None = None, dtype: npt.DTypeLike | None = None, **options: Any) -> Array:
    return NORM_ROOT(nanvar(a, axis, dtype, **options))


@implements(np.nan_to_num, view=True)
def nan_to_num(
    x: Array, copy: Copy = True, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Array:
    def finite(part: Array) -> Array:
        limits = np.finfo(part.dtype)
        high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        result = part
        for mask, value in (np.isnan(part), nan), (part == np.inf, high), (part == -np.inf, low):
            result = np.where(mask, asarray(value, part.dtype), result)
        return result

    result = COMPLEX(finite(x.real), finite(x.imag)) if x.dtype.kind == "c" else finite(x) if x.dtype.kind == "f" else x
    return fresh(result, [x]) if copy else assign(as_array(x), result)
