"""LU factors and banded solves, which only SciPy offers."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import each_matrix, identity, keep_zeros, like_last, scipy_routine
from gradfuse.compiler.ops.linalg.triangular import SOLVE_TRIANGULAR


def lu_factor(a: Array) -> tuple[Array, Array]:
    """Both triangles in one array, and the row that each row was swapped with."""
    packed, swaps = np.empty(a.shape, a.dtype), np.empty((*a.shape[:-2], min(a.shape[-2:])), np.int32)
    for index in np.ndindex(a.shape[:-2]) if a.size else ():
        packed[index], swaps[index], _ = scipy_routine("getrf", a.dtype)(a[index])
    return packed, swaps


def row_order(swaps: Array, rows: int, inverse: bool) -> Array:
    """The order into which LAPACK's swaps put the rows, or the order that undoes it."""
    result = np.empty((*swaps.shape[:-1], rows), np.intp)
    for index in np.ndindex(swaps.shape[:-1]):
        order = list(range(rows))
        for i, j in enumerate(swaps[index].tolist()):
            order[i], order[j] = order[j], order[i]
        result[index] = order
    return result.argsort() if inverse else result


def solve_banded(
    bands: Array, b: Array, below: int, above: int, definite: bool = False, cotangent: bool = False
) -> Array:
    import scipy.linalg

    def solve(bands: Array, b: Array) -> Array:
        if definite:
            return scipy.linalg.solveh_banded(bands[: above + 1], b, check_finite=False)
        return scipy.linalg.solve_banded((below, above), bands, b, check_finite=False)

    x = each_matrix(solve, bands, b)
    return keep_zeros(x, b, -2) if cotangent else x


def permuted(x: Array, swaps: Array, inverse: bool = False) -> Array:
    order = ROW_ORDER(swaps, rows=x.shape[-2], inverse=inverse)
    return x[order] if x.ndim == 2 else np.take_along_axis(x, order[..., None], -2)


def unpacked(packed: Array) -> tuple[Array, Array]:
    m, n = packed.shape[-2:]
    k = sizes.smaller(m, n)
    return np.where(identity(packed.mT)[:, :k], 1, np.tril(packed[..., :k])), np.triu(packed[..., :k, :])


def shifted(rows: Array, steps: Array) -> Array:
    """result[..., i, j] = rows[..., i, j + steps[i]], or 0 beyond the ends."""
    size = rows.shape[-1]
    columns = np.arange(size, like=rows) + steps[:, None]
    taken = rows[..., np.arange(len(steps))[:, None], columns % size]
    return np.where((columns >= 0) & (columns < size), taken, 0)


def transposed_bands(bands: Array, below: int, above: int) -> Array:
    return shifted(bands[..., ::-1, :], np.arange(-below, above + 1))


def _lu_type(a: Type) -> Type:
    return Type.several([a, Type((*a.shape[:-2], sizes.smaller(*a.shape[-2:])), np.dtype(np.int32))])


def _lu_vjp(i: int, g: tuple[Array, None], out: tuple[Array, Array], a: Array) -> Array:
    (m, n), k = a.shape[-2:], out[1].shape[-1]
    lower, upper = unpacked(out[0])
    d_packed, corner = g[0], out[0][..., :k, :k]

    def through_lower(x: Array) -> Array:
        return SOLVE_TRIANGULAR(corner.mT, x, lower=False, unit=True, cotangent=True)

    def through_upper(x: Array) -> Array:
        return SOLVE_TRIANGULAR(corner, x.mT, lower=False, cotangent=True).mT

    by_lower = lower[..., :k, :].mT @ np.tril(d_packed[..., :k, :k], -1)
    by_upper = np.triu(d_packed[..., :k, :k]) @ upper[..., :k].mT
    # What is beyond the square corner comes from a solve with one of its triangles.
    if m != k:
        by_upper = by_upper - lower[..., k:, :].mT @ d_packed[..., k:, :]
    if n != k:
        by_lower = by_lower - d_packed[..., k:] @ upper[..., k:].mT
    result = through_lower(through_upper(np.tril(by_lower, -1) + np.triu(by_upper)))
    if m != k:
        result = np.concatenate([result, through_upper(d_packed[..., k:, :])], -2)
    if n != k:
        result = np.concatenate([result, through_lower(d_packed[..., k:])], -1)
    return permuted(result, out[1], inverse=True)


def _banded_vjp(i: int, g: Array, x: Array, bands: Array, b: Array, *, below: int, above: int, **flags: bool) -> Array:
    d_b = SOLVE_BANDED(transposed_bands(bands, below, above), g, below=above, above=below, cotangent=True)
    if i:
        return d_b
    *batch, n, columns = x.shape
    spread = np.broadcast_to(d_b.mT[..., None, :], (*batch, columns, below + above + 1, n))
    return -(shifted(spread, np.arange(-above, below + 1)) * x.mT[..., None, :]).sum(-3)


_LU_IN_C = Routine(
    "lu_factor", copies=1, home="call", lapack=True, only=lambda _: True, sizes=lambda x: x.inputs[0].shape[-2:-1]
)
_ORDER_IN_C = Routine(
    "row_order", ("inverse",), home="runtime", types="i", only=lambda _: True, sizes=lambda x: x.shape[-1:]
)
_BANDED_IN_C = Routine(
    "solve_banded",
    copies=3,
    home="call",
    lapack=True,
    only=lambda x: not x.params.get("definite"),
    sizes=lambda x: (x.params["below"], x.params["above"]),
)
LU_FACTOR = Kernel(lu_factor, _lu_type, _lu_vjp, core=(2,), routines=(_LU_IN_C,))
ROW_ORDER = Kernel(
    row_order,
    lambda swaps, rows, inverse: Type((*swaps.shape[:-1], rows), np.dtype(np.intp)),
    None,
    core=(1,),
    routines=(_ORDER_IN_C,),
)
SOLVE_BANDED = Kernel(
    solve_banded, like_last, _banded_vjp, core=(2, 2), discards=True, columns=True, routines=(_BANDED_IN_C,)
)
