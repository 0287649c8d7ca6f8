"""Arguments of linear algebra: their checks, their dtypes and their batch axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.tracing.define import inexact, promote


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    """An array that is not a matrix, or not a square one."""


def matrices(a: Any) -> Array:
    a = inexact(a)
    if a.ndim < 2:
        raise MatrixShapeError(f"a matrix is needed here, not an array of shape {a.shape}")
    return a


def square(a: Any) -> Array:
    a = matrices(a)
    if not sizes.agree(*a.shape[-2:]):
        raise MatrixShapeError(f"a square matrix is needed here, not an array of shape {a.shape}")
    return a


def same_batch(*arrays: Array) -> list[Array]:
    """Matrices with one dtype and the same leading axes."""
    batch = sizes.broadcast(*[x.shape[:-2] for x in arrays])
    return [x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:]) for x in promote(*arrays)]


def solved(solver: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`solver(a, b)`, which takes matrices alone, for a right-hand side that may be a vector or broadcast."""
    if not b.ndim or not sizes.agree(a.shape[-1], b.shape[-min(b.ndim, 2)]):
        raise ShapeError(f"a system of shape {a.shape} cannot have a right-hand side of shape {b.shape}")
    if b.ndim == 1:
        return solved(solver, a, b[:, None])[..., 0]
    if a.ndim == 2 and b.ndim > 2:  # one factorisation serves them all
        columns = np.moveaxis(b, -2, 0)
        x = solved(solver, a, columns.reshape(columns.shape[0], sizes.count(columns.shape[1:])))
        return np.moveaxis(x.reshape(columns.shape), 0, -2)
    return solver(*same_batch(a, b))
