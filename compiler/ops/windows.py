"""Sliding windows, and their adjoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Axes, Node, Type, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.kernel import Kernel


def overlap_add(windows: Array, axis: int) -> Array:
    """Add up windows, which lie along the last axis, where they overlap. `axis` is the result's, from the end."""
    windows = np.moveaxis(windows, axis - 1, -2)
    count, width = windows.shape[-2:]
    shape = list(windows.shape[:-2])
    shape.insert(windows.ndim - 1 + axis, count + width - 1)
    result = np.zeros(shape, windows.dtype)
    along = np.moveaxis(result, axis, -1)
    if width <= count:
        for i in range(width):
            along[..., i : i + count] += windows[..., i]
    else:
        for i in range(count):
            along[..., i : i + width] += windows[..., i, :]
    return result


def _resized(shape: tuple[Any, ...], axis: int, change: object) -> tuple[Any, ...]:
    return tuple(size + change if i == axis % len(shape) else size for i, size in enumerate(shape))


def _windows_type(x: Type, window_shape: tuple[Any, ...], axis: tuple[int, ...]) -> Type:
    shape = x.shape
    for width, along in zip(window_shape, axis):
        shape = _resized(shape, along, 1 - width)
    return Type((*shape, *window_shape), x.dtype)


def _windows_vjp(i: int, g: Array, out: Array, x: Array, window_shape: tuple[Any, ...], axis: tuple[int, ...]) -> Array:
    # One axis at a time, so a k by k window costs 2k additions and not k squared.
    for remaining, along in reversed(list(enumerate(axis))):
        g = OVERLAP_ADD(g, axis=along - remaining)
    return g


class Windows(Kernel):
    """Axes count from the end, so that leading ones can be added."""

    view = True

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        widths, axes = (writer.literal(node.params[key]) for key in ("window_shape", "axis"))
        return syntax.call("np.lib.stride_tricks.sliding_window_view", *inputs, widths, axes)

    def axes(self, node: Node) -> Axes:
        along, ndim = node.params["axis"], node.inputs[0].ndim
        labels = tuple(None if i - ndim in along else i for i in range(ndim))
        return Axes((labels,), (*labels, *[None] * len(along)))


class OverlapAdd(Kernel):
    def axes(self, node: Node) -> Axes:
        labels = tuple(None if i - node.ndim == node.params["axis"] else i for i in range(node.ndim))
        return Axes(((*labels, None),), labels)


WINDOWS = Windows(np.lib.stride_tricks.sliding_window_view, _windows_type, _windows_vjp, core=(0,), linear=True)
OVERLAP_ADD = OverlapAdd(
    overlap_add,
    lambda x, axis: Type(_resized(x.shape[:-1], axis, x.shape[-1] - 1), x.dtype),
    lambda i, g, out, x, axis: WINDOWS(g, window_shape=x.shape[-1:], axis=(axis,)),
    core=(0,),
    linear=True,
)
