"""The ufuncs behind `np.fft` and `np.linalg`. C calls their loops itself, with no Python and no lock."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.kernel import Kernel

LINALG = "numpy.linalg._umath_linalg"
Results = tuple[tuple[Shape, np.dtype[Any]], ...]  # each one's core shape and dtype


def raise_singular(*_: object) -> None:
    raise np.linalg.LinAlgError("The matrix cannot be factorised")


def ufunc_call(*inputs: Array, module: str, name: str, axes: str, results: Results, overwrites: bool) -> Array:
    """`axes` is like "mm,mn->mn". If the ufunc `overwrites` its first input, a copy is its first result."""
    first = np.array(inputs[0])
    batch = first.shape[: first.ndim - len(axes.replace("->", ",").split(",")[0])]
    made = tuple(np.empty((*batch, *shape), dtype) for shape, dtype in results)  # type: ignore[arg-type]
    with np.errstate(all="ignore", invalid="call" if "linalg" in module else "ignore", call=raise_singular):
        getattr(importlib.import_module(module), name)(first, *inputs[1:], out=made)
    made = (first,) * overwrites + made
    return made if len(made) > 1 else made[0][()]


def _infer(first: Type, *rest: Type, axes: str, results: Results, overwrites: bool, **names: str) -> Type:
    batch = first.shape[: first.ndim - len(axes.replace("->", ",").split(",")[0])]
    made = [first] * overwrites + [Type((*batch, *shape), dtype) for shape, dtype in results]
    return Type.several(made) if len(made) > 1 else made[0]


UFUNC_CALL = Kernel(ufunc_call, _infer, None, core=())


def through_ufunc(
    module: str, name: str, axes: str, inputs: tuple[Array, ...], results: Results, overwrites: bool = False
) -> Array:
    return UFUNC_CALL(*inputs, module=module, name=name, axes=axes, results=results, overwrites=overwrites)


def through_lapack(name: str, axes: str, inputs: tuple[Array, ...], *results: tuple[Shape, np.dtype[Any]]) -> Array:
    """As `np.linalg` calls it: in double precision, with the results rounded to these dtypes."""
    wide = tuple(x.astype(np.promote_types(x.dtype, np.float64)) for x in inputs)
    types = tuple((shape, np.promote_types(dtype, np.float64)) for shape, dtype in results)
    found = through_ufunc(LINALG, name, axes, wide, types)
    if len(results) == 1:
        return found.astype(results[0][1])
    return tuple(x.astype(dtype) for x, (_, dtype) in zip(found, results))
