"""`np.fft`. Each transform takes `(a, s, axes, norm)`; the 1-D and 2-D forms are special cases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.ops.fourier import FFT, FFT2, IFFT, IFFT2, IRFFT, OPPOSITE_NORM, RFFT, resize
from gradfuse.compiler.tracing.define import Operand, as_axis, as_shape, as_size, cast, implements, inexact, operand


def as_norm(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE_NORM:
        raise unhandled("a Fourier transform", f"norm={norm!r}")
    return norm or "backward"


def lengths_and_axes(a: Array, s: Any, axes: AxisLike, halved: bool = False) -> list[tuple[Any, int]]:
    """The length of the transform along each axis. With `halved`, the last axis holds half a spectrum."""
    if s is not None:
        s = list(s) if isinstance(s, list | tuple) else list(as_shape(s))
    axes = as_shape(range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes)
    if s is not None and len(s) != len(axes):
        raise ShapeError(f"the lengths {s} do not match the axes {axes}", "Give one length for each axis.")
    plan = []
    for i, axis in enumerate(as_axis(axis, a.ndim) for axis in axes):
        n = a.shape[axis]
        if s is None or s[i] is None:
            n = 2 * (n - 1) if halved and i == len(axes) - 1 else n
        elif as_size(s[i]) != -1:
            n = as_size(s[i])
        if isinstance(n, int) and n < 1:
            raise ShapeError(f"a transform cannot have {n} points", "Give it at least one.")
        plan.append((n, axis))
    return plan


def along(a: Array, axis: int, n: Any, function: Callable[..., Array], /, **params: object) -> Array:
    """A function of the last axis, applied to `axis` once that has length n."""
    return np.moveaxis(function(resize(np.moveaxis(a, axis, -1), n), **params), -1, axis)


def _complex(a: Array, plan: list[tuple[Any, int]], norm: str, inverse: bool) -> Array:
    if plan == [(a.shape[axis], axis) for axis in range(a.ndim)[-2:]] and len(plan) == 2:
        return (IFFT2 if inverse else FFT2)(a, norm=norm)
    for n, axis in plan:
        a = along(a, axis, n, IFFT if inverse else FFT, norm=norm)
    return a


def fftn(a: Array, s: Any, axes: AxisLike, norm: str | None, inverse: bool = False) -> Array:
    plan = lengths_and_axes(a, s, axes)
    # NumPy starts with the last axis, which shows only if one is repeated.
    repeated = len({axis for _, axis in plan}) < len(plan)
    return _complex(inexact(a) if plan else a, plan[::-1] if repeated else plan, as_norm(norm), inverse)


ifftn = functools.partial(fftn, inverse=True)


def rfftn(a: Array, s: Any, axes: AxisLike, norm: str | None) -> Array:
    if a.dtype.kind == "c":
        raise BadTypeError("a real Fourier transform cannot take complex values", "Use fft, or take the real part.")
    *others, (n, axis) = lengths_and_axes(a, s, axes)
    return _complex(along(inexact(a), axis, n, RFFT, norm=as_norm(norm)), others[::-1], as_norm(norm), False)


def irfftn(a: Array, s: Any, axes: AxisLike, norm: str | None) -> Array:
    *others, (n, axis) = lengths_and_axes(a, s, axes, halved=True)
    a = _complex(cast(a, np.result_type(a.dtype, 1j)), others, as_norm(norm), True)
    return along(a, axis, n // 2 + 1, IRFFT, n=n, norm=as_norm(norm))


def hfftn(a: Array, s: Any, axes: AxisLike, norm: str | None) -> Array:
    return irfftn(np.conjugate(inexact(a)), s, axes, OPPOSITE_NORM[as_norm(norm)])


def ihfftn(a: Array, s: Any, axes: AxisLike, norm: str | None) -> Array:
    return np.conjugate(rfftn(a, s, axes, OPPOSITE_NORM[as_norm(norm)]))


def one_length(n: Any) -> list[Any]:
    """The `n` of a 1-D transform as an `s`, in which -1 would have a meaning."""
    if n is not None and as_size(n) == -1:
        raise ShapeError("a transform cannot have -1 points", "Give it at least one.")
    return [n]


TRANSFORMS: dict[str, Callable[..., Array]] = {
    "fft": fftn, "ifft": ifftn, "rfft": rfftn, "irfft": irfftn, "hfft": hfftn, "ihfft": ihfftn,
}  # fmt: skip


def _register(name: str, transform: Callable[..., Array]) -> None:
    @implements(getattr(np.fft, name))
    def one(a: Array, n: Any = None, axis: int = -1, norm: str | None = None) -> Array:
        return transform(a, one_length(n), [axis], norm)

    if hasattr(np.fft, f"{name}n"):

        @implements(getattr(np.fft, f"{name}2"))
        def two(a: Array, s: Any = None, axes: AxisLike = (-2, -1), norm: str | None = None) -> Array:
            return transform(a, s, axes, norm)

        @implements(getattr(np.fft, f"{name}n"))
        def many(a: Array, s: Any = None, axes: AxisLike | None = None, norm: str | None = None) -> Array:
            return transform(a, s, axes, norm)


for _name, _transform in TRANSFORMS.items():
    _register(_name, _transform)


def _shifted(x: Array, axes: AxisLike, sign: int) -> Array:
    for axis in range(x.ndim) if axes is None else as_shape(axes):
        x = np.roll(x, sign * (x.shape[as_axis(axis, x.ndim)] // 2), axis)
    return x


@implements(np.fft.fftshift)
def fftshift(x: Array, axes: Any = None) -> Array:
    return _shifted(x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Array, axes: Any = None) -> Array:
    return _shifted(x, axes, -1)


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Operand = 1.0) -> Array:
    n, d = as_size(n), operand(d)
    k = np.arange(n, like=d)
    return np.where(k < (n + 1) // 2, k, k - n) * (1.0 / (d * n))


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Operand = 1.0) -> Array:
    n, d = as_size(n), operand(d)
    return np.arange(n // 2 + 1, like=d) * (1.0 / (d * n))
