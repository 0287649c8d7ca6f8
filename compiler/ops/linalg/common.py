"""What the type rules, derivative rules and kernels of linear algebra share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.ops.elementwise import COMPLEX


def like_first(first: Type, *rest: Type, **params: object) -> Type:
    return first


def like_last(*inputs: Type, **params: object) -> Type:
    return inputs[-1]


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.finfo(dtype).dtype


def conjugate(x: Array) -> Array:
    return np.conjugate(x) if x is not None and x.dtype.kind == "c" else x


def adjoint(x: Array) -> Array:
    return conjugate(x).mT


def conjugating(rule: Callable[..., Array]) -> Callable[..., Array]:
    """A VJP from a rule in the textbook convention, where a product's transpose is the conjugate one."""

    def vjp(i: int, g: Array, *args: Array, **params: Any) -> Array:
        return conjugate(rule(i, tuple(map(conjugate, g)) if isinstance(g, tuple) else conjugate(g), *args, **params))

    return vjp


def identity(x: Array) -> Array:
    """A mask of the diagonal of square matrices like `x`."""
    size = x.shape[-1]
    steps = np.arange(size) if isinstance(size, int) else np.arange(size, like=x)
    return steps[:, None] == steps


def diagonal(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1)


def diagonal_matrix(v: Array) -> Array:
    return np.where(identity(v), v[..., None, :], 0)


def triangle(x: Array, lower: bool, strict: bool = False) -> Array:
    return np.tril(x, -int(strict)) if lower else np.triu(x, int(strict))


def hermitian(x: Array, lower: bool = True) -> Array:
    """The Hermitian matrix that one triangle stands for."""
    strict = triangle(x, lower, strict=True)
    return np.where(identity(x), x.real, strict + adjoint(strict))


def half_triangle(x: Array, lower: bool = True) -> Array:
    """One triangle, with half of the diagonal's real part."""
    return np.where(identity(x), 0.5 * x.real, triangle(x, lower))


def outer_sum(a: Array, b: Array) -> Array:
    """a @ b.mT. For single columns that is a product of elements, which fuses with what follows."""
    return a * b.mT if a.shape[-1] == 1 else a @ b.mT


def in_double(factorise: Callable[..., Array], a: Array, **params: object) -> Array | None:
    """NumPy factorises in double precision, and rounds the results."""
    if a.dtype.char not in "fF":
        return None
    results = factorise(a.astype(np.promote_types(a.dtype, np.float64)), **params)
    return tuple(x.astype(np.complex64 if x.dtype.kind == "c" else np.float32) for x in results)


def as_real_blocks(a: Array) -> Array:
    """The real matrix of twice the size that multiplies as a complex one does."""
    return np.concatenate([np.concatenate([a.real, -a.imag], -1), np.concatenate([a.imag, a.real], -1)], -2)


def from_real_rows(x: Array, n: Dim) -> Array:
    return COMPLEX(x[..., :n, :], x[..., n:, :])


@functools.cache
def scipy_routine(name: str, dtype: npt.DTypeLike) -> Any:
    """A routine of LAPACK or BLAS for this dtype, or None if SciPy is not installed."""
    try:
        from scipy.linalg import get_blas_funcs, get_lapack_funcs
    except ImportError:
        return None
    return (get_blas_funcs if name in ("trmm", "trsm", "gemm") else get_lapack_funcs)(name, dtype=dtype)


def each_matrix(function: Any, *arrays: Array) -> Array:
    """A function of matrices, mapped over the leading axes. Its result is like its last argument."""
    if arrays[0].ndim == 2 and arrays[-1].size:
        return function(*arrays)
    result = np.empty(arrays[-1].shape, arrays[-1].dtype)
    for index in np.ndindex(result.shape[:-2]) if result.size else ():
        result[index] = function(*[array[index] for array in arrays])
    return result


def keep_zeros(result: Array, g: Array, axis: AxisLike) -> Array:
    """The result of a linear map of `g`, with 0 in place of NaN where all of `g` along `axis` is 0."""
    total = result.sum()
    return result if total == total else np.where(g.any(axis, keepdims=True), result, 0)
