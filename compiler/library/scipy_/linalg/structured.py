"""Matrices that are built from blocks, or from a row and a column."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_._matrices import same_batch
from gradfuse.compiler.tracing.define import asarray, full, implements


def _steps(x: Array) -> Array:
    size = x.shape[-1]
    return np.arange(size) if sizes.is_static([size]) else np.arange(size, like=x)


@implements(scipy.linalg.block_diag)
def block_diag(*arrs: Any) -> Array:
    blocks = same_batch(*[np.atleast_2d(asarray(x)) for x in arrs])
    rows, columns = (sum(x.shape[axis] for x in blocks) for axis in (-2, -1))
    result, row, column = full((*blocks[0].shape[:-2], rows, columns), 0, blocks[0].dtype), 0, 0
    for x in blocks:
        result[..., row : row + x.shape[-2], column : column + x.shape[-1]] = x
        row, column = row + x.shape[-2], column + x.shape[-1]
    return result


@implements(scipy.linalg.toeplitz)
def toeplitz(c: Array, r: Array | None = None) -> Array:
    c, r = same_batch(*[np.atleast_1d(x)[..., None, :] for x in (c, c.conj() if r is None else r)])
    values = np.concatenate([c[..., 0, ::-1], r[..., 0, 1:]], -1)
    return values[..., _steps(c)[::-1, None] + _steps(r)]


@implements(scipy.linalg.circulant)
def circulant(c: Array) -> Array:
    steps = _steps(c := np.atleast_1d(c))
    return c[..., steps[:, None] - steps]


@implements(scipy.linalg.hankel)
def hankel(c: Array, r: Array | None = None) -> Array:
    r = np.zeros_like(c) if r is None else r
    if c.ndim != 1 or r.ndim != 1:  # their meaning changes between SciPy's versions
        raise unhandled("scipy.linalg.hankel", "arguments that are not vectors")
    return np.concatenate([c, r[1:]])[_steps(c)[:, None] + _steps(r)]
