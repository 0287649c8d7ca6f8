"""Convolution and pooling for `gf.nn`.

A window is read as one strided slice for each of its positions, so the backward pass adds into one array of the
image's size, whatever the stride and dilation.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradfuse._operands import BadValueError, floats, laid_out_like, one_of
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.activations import FIRST_MAXIMUM

Pair: TypeAlias = int | tuple[int, int]


class _Window(NamedTuple):
    """How a window moves along one axis, which counts from the end."""

    axis: int
    width: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.width - 1)

    def rounded_up(self, size: Dim) -> _Window:
        """With the further padding that a last, partial window needs, unless that would start past the image."""
        size = operator.index(size)
        room = size + self.before + self.after - self.reach - 1
        last = -(-room // self.stride) * self.stride
        return self._replace(after=self.after + last - room) if 0 <= last < size + self.before else self

    def taps(self, padded: Array) -> list[Array]:
        """For each position in the window, what every window holds there."""
        size = padded.shape[self.axis]
        if isinstance(size, int) and size <= self.reach:
            raise ShapeError(
                f"a window that spans {self.reach + 1} does not fit in an image that, with its padding, spans {size}",
                "Use a smaller kernel or more padding. Images are (batch, channels, height, width).",
            )
        rest = (slice(None),) * (-1 - self.axis)
        starts = range(0, self.reach + 1, self.dilation)
        return [padded[(..., slice(start, start - self.reach or None, self.stride), *rest)] for start in starts]


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise BadValueError(f"{name} takes whole numbers from {least} up, not {value!r}", "Pass a Python int.")
    return int(value)


def _pair(name: str, value: object, least: int = 1) -> list[int]:
    items = value if isinstance(value, tuple | list) else (value, value)
    if len(items) != 2:
        raise BadValueError(f"{name} cannot be {value!r}", "Pass one int, or two for the height and the width.")
    return [_whole(name, item, least) for item in items]


def _windows(kernel_size: object, stride: object, padding: object, dilation: object) -> list[_Window]:
    margins = _pair("padding", padding, least=0)
    options = _pair("kernel_size", kernel_size), _pair("stride", stride), _pair("dilation", dilation)
    return list(map(_Window, (-2, -1), *options, margins, margins))


def _padded(x: Array, windows: list[_Window], value: float) -> Array:
    if not any(window.before or window.after for window in windows):
        return x
    image = [window.before + x.shape[window.axis] + window.after for window in windows]
    result = np.full_like(x, value, shape=(*x.shape[:-2], *image))
    result[(..., *[slice(window.before, -window.after or None) for window in windows])] = x
    return result


def _require_images(function: str, x: Array) -> None:
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"{function} takes (batch, channels, height, width) or (channels, height, width), not shape {x.shape}",
            "For images of one channel, pass x[:, None].",
        )


def _same_size(window: _Window) -> _Window:
    if window.stride != 1:
        raise BadValueError('padding="same" needs a stride of 1', "Give the padding as a number.")
    return window._replace(before=window.reach // 2, after=window.reach - window.reach // 2)


def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate images (batch, in, height, width) with kernels (out, in / groups, height, width).

    `padding` adds zeros, and may be "valid" or "same". The batch axis may be left out.
    """
    x, weight, bias = floats("conv2d", x, weight, bias)
    _require_images("conv2d", x)
    groups = _whole("groups", groups, 1)
    if weight.ndim != 4 or weight.shape[0] % groups != 0 or not sizes.agree(x.shape[-3], groups * weight.shape[1]):
        raise ShapeError(
            f"a weight of shape {weight.shape} does not fit images of shape {x.shape} with groups={groups}",
            "Images are (batch, in, height, width), and the weight is (out, in / groups, height, width), "
            "where groups divides out.",
        )
    outputs = weight.shape[0]
    if bias is not None and (bias.ndim != 1 or not sizes.agree(bias.shape[0], outputs)):
        raise ShapeError(f"the bias has shape {bias.shape}, for {outputs} output channels", "Give one to each.")
    if isinstance(padding, str):
        one_of("padding", padding, "valid", "same")
    windows = _windows(weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        windows = list(map(_same_size, windows))

    # With the batch inside the channels, each group is one matrix product.
    images = np.swapaxes(_padded(x, windows, 0), 0, -3)
    taps = [tap[:, None] for row in windows[0].taps(images) for tap in windows[1].taps(row)]
    places, depth = taps[0].shape[2:], sizes.count(weight.shape[1:])
    leading = (groups,) if groups > 1 else ()
    patches = np.concatenate(taps, axis=1).reshape((*leading, depth, sizes.count(places)))
    product = weight.reshape((*leading, outputs // groups, depth)) @ patches
    result = np.swapaxes(product.reshape((outputs, *places)), 0, -3)
    return result if bias is None else result + bias[:, None, None]


def _pooling_windows(
    x: Array, kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[_Window]:
    windows = _windows(kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(2 * window.before > window.width for window in windows):
        raise BadValueError(f"padding={padding!r} is more than half of kernel_size={kernel_size!r}", "Pad less.")
    return [window.rounded_up(x.shape[window.axis]) for window in windows] if ceil_mode else windows


def _pooled(combine: Any, padded: Array, windows: list[_Window]) -> Array:
    """Along the rows and then down the columns: fewer operations, and the first of tied values is still the first."""
    for window in reversed(windows):
        padded = functools.reduce(combine, window.taps(padded))
    return padded


def max_pool2d(
    x: Array,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest value in each window. `stride` defaults to `kernel_size`. The first of a tie gets the gradient."""
    (x,) = floats("max_pool2d", x)
    _require_images("max_pool2d", x)
    windows = _pooling_windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    result = _pooled(FIRST_MAXIMUM, _padded(x, windows, -np.inf), windows)
    return laid_out_like(x, result) if any(window.reach for window in windows) else result.copy()


def avg_pool2d(
    x: Array,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window. `stride` defaults to `kernel_size`."""
    (x,) = floats("avg_pool2d", x)
    _require_images("avg_pool2d", x)
    windows = _pooling_windows(x, kernel_size, stride, padding, 1, ceil_mode)
    totals = _pooled(np.add, _padded(x, windows, 0), windows)
    if count_include_pad and not ceil_mode:
        return totals / (windows[0].width * windows[1].width)
    counted = np.ones_like(x, shape=x.shape[-2:])
    if count_include_pad:  # but not what `ceil_mode` adds
        counted = _padded(counted, [window._replace(after=window.before) for window in windows], 1)
        windows = [window._replace(before=0, after=window.after - window.before) for window in windows]
    return totals / _pooled(np.add, _padded(counted, windows, 0), windows)
