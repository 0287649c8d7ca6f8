"""Tridiagonal systems, which give a cubic spline its slopes."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel


def solve_tridiagonal(below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    from scipy.linalg import solve_banded

    bands, x = np.zeros((3, diagonal.shape[-1]), diagonal.dtype), np.empty(b.shape, b.dtype)
    for at in np.ndindex(b.shape[:-2]):
        bands[0, 1:], bands[1], bands[2, :-1] = above[at], diagonal[at], below[at]
        x[at] = solve_banded((1, 1), bands, b[at], check_finite=False)
    return x


def _vjp(i: int, g: Array, x: Array, below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    u = SOLVE_TRIDIAGONAL(above, diagonal, below, g)
    if i == 3:
        return u
    rows, columns = [(slice(1, None), slice(-1)), (slice(None), slice(None)), (slice(-1), slice(1, None))][i]
    return -np.sum(u[..., rows, :] * x[..., columns, :], -1)


SOLVE_TRIDIAGONAL = Kernel(
    solve_tridiagonal,
    lambda below, diagonal, above, b: b,
    _vjp,
    core=(1, 1, 1, 2),
    columns=True,
    routines=(Routine("solve_tridiagonal", copies=2),),
)
