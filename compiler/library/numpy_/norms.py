"""Norms of vectors and matrices. Each has slope 0 at 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.elementwise import NORM_ROOT
from gradfuse.compiler.ops.reduce import kept_shape
from gradfuse.compiler.tracing.define import as_axes, concrete, implements, inexact


def _euclidean(x: Array, axes: tuple[int, ...]) -> Array:
    return NORM_ROOT((x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x).sum(axes))


def _of_vectors(x: Array, order: Any, axes: tuple[int, ...]) -> Array:
    if isinstance(order, str):
        raise ShapeError(f"vectors have no norm of order {order!r}", "Give a number as the order.")
    if order is None or order == 2:
        return _euclidean(x, axes)
    size = np.abs(x)
    if order == np.inf:
        return size.max(axes, initial=0)
    if order == -np.inf:
        return size.min(axes)
    if order == 0:
        return (x != 0).sum(axes, size.dtype)
    if order == 1:
        return size.sum(axes)
    order = float(order)
    if order < 1:  # the power's slope is infinite at 0
        powers = np.where(size == 0, 0 if order > 0 else np.inf, np.where(size == 0, 1, size) ** order)
    else:
        powers = size**order
    total = powers.sum(axes)
    vanishes = total == (0 if order > 0 else np.inf)
    return np.where(vanishes, 0, np.where(vanishes, 1, total) ** (1 / order))


def _of_matrices(x: Array, order: Any, axes: tuple[int, ...]) -> Array:
    if order in (None, "fro", "f"):
        return _euclidean(x, axes)
    x = np.moveaxis(x, axes, (-2, -1))
    if order in (2, -2, "nuc"):
        lengths = np.linalg.svdvals(x)
    elif order in (1, -1, np.inf, -np.inf):
        lengths = np.abs(x).sum(-2 if abs(order) == 1 else -1)
    else:
        raise ShapeError(f"matrices have no norm of order {order!r}", "Use 'fro', 'nuc', 1, 2, inf or a negative.")
    return lengths.sum(-1) if order == "nuc" else lengths.max(-1, initial=0) if order > 0 else lengths.min(-1)


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    axes, order = as_axes(axis, x.ndim), concrete(ord, "the order of a norm")
    if len(axes) == 1 or (axis is None and order is None):
        result = _of_vectors(inexact(x), order, axes)
    elif len(axes) == 2:
        result = _of_matrices(inexact(x), order, axes)
    else:
        raise ShapeError(f"a norm is taken over one axis or two, not {len(axes)}", "Pass axis=, or use vector_norm.")
    return result.reshape(kept_shape(x.shape, axes)) if keepdims else result


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    axes = as_axes(axis, x.ndim)
    result = _of_vectors(inexact(x), concrete(ord, "the order of a norm"), axes)
    return result.reshape(kept_shape(x.shape, axes)) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)
