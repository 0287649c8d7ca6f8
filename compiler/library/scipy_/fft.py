"""`scipy.fft`: NumPy's transforms under SciPy's signatures, and the cosine and sine transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.numpy_ import fft
from gradfuse.compiler.ops.fourier import OPPOSITE_NORM, ORTHOGONAL_TRANSFORM, TRANSPOSED_KIND, positions
from gradfuse.compiler.tracing.define import implements, inexact

implements(scipy.fft.fftshift)(fft.fftshift.__wrapped__)  # type: ignore[attr-defined]
implements(scipy.fft.ifftshift)(fft.ifftshift.__wrapped__)  # type: ignore[attr-defined]
implements(scipy.fft.fftfreq)(fft.fftfreq.__wrapped__)  # type: ignore[attr-defined]
implements(scipy.fft.rfftfreq)(fft.rfftfreq.__wrapped__)  # type: ignore[attr-defined]


def _register_fourier(name: str, transform: Callable[..., Array]) -> None:
    # `overwrite_x` and `workers` are permissions, which do not change the result.
    @implements(getattr(scipy.fft, name))
    def one(
        x: Array, n: Any = None, axis: int = -1, norm: Any = None, overwrite_x: bool = False, workers: object = None
    ) -> Array:
        return transform(x, fft.one_length(n), [axis], norm)

    @implements(getattr(scipy.fft, f"{name}2"))
    def two(
        x: Array,
        s: Any = None,
        axes: AxisLike = (-2, -1),
        norm: Any = None,
        overwrite_x: bool = False,
        workers: object = None,
    ) -> Array:
        return transform(x, s, axes, norm)

    @implements(getattr(scipy.fft, f"{name}n"))
    def many(
        x: Array,
        s: Any = None,
        axes: AxisLike | None = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: object = None,
    ) -> Array:
        return transform(x, s, axes, norm)


def _trigonometric(x: Array, sine: bool, kind: int, norm: str, orthogonalize: bool) -> Array:
    """Every variant is the orthogonal transform, with a factor on the whole and on the terms at the ends."""
    n, real = x.shape[-1], np.finfo(x.dtype).dtype
    ends: Any = None
    if not orthogonalize and kind != 4 and not (sine and kind == 1):
        k = positions(n, x)
        first, last = k == 0, k - (n - 1) == 0
        ends = np.where(first | last if kind == 1 else last if sine else first, math.sqrt(2), 1).astype(real)
    y = ORTHOGONAL_TRANSFORM(x if ends is None or kind == 2 else x / ends, sine=sine, kind=kind)
    y = y if ends is None or kind == 3 else y * ends
    period = 2 * (n if kind != 1 else n + 1 if sine else n - 1)
    return y if norm == "ortho" else y * period ** (0.5 if norm == "backward" else -0.5)


def _register_trigonometric(name: str) -> None:
    @implements(getattr(scipy.fft, f"{name}n"))
    def many(
        x: Array,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: object = None,
        orthogonalize: bool | None = None,
    ) -> Array:
        if type not in TRANSPOSED_KIND:
            raise unhandled(f"scipy.fft.{name}", f"type={type!r}")
        kind, norm = int(type), fft.as_norm(norm)
        if name.startswith("i"):
            kind, norm = TRANSPOSED_KIND[kind], OPPOSITE_NORM[norm]
        orthogonalize = norm == "ortho" if orthogonalize is None else orthogonalize
        if x.dtype.kind == "c" and orthogonalize != (norm == "ortho"):
            raise unhandled(f"scipy.fft.{name}", "orthogonalize= on complex values, where SciPy ignores it")
        transform = functools.partial(_trigonometric, sine="s" in name, kind=kind, orthogonalize=orthogonalize)
        for n, axis in fft.lengths_and_axes(x, s, axes):
            x = fft.along(inexact(x), axis, n, transform, norm=norm)
        return x

    @implements(getattr(scipy.fft, name))
    def one(x: Array, type: int = 2, n: Any = None, axis: int = -1, *args: Any, **options: Any) -> Array:
        return many(x, type, fft.one_length(n), [axis], *args, **options)


for _name, _transform in fft.TRANSFORMS.items():
    _register_fourier(_name, _transform)
for _name in "dct", "idct", "dst", "idst":
    _register_trigonometric(_name)
