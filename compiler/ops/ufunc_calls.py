"""Calls of ufuncs that have several results, or that lie behind a function. C runs their loops with no Python."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.kernel import Kernel

Results = tuple[tuple[Shape, np.dtype[Any]], ...]  # each one's core shape and dtype


def find_ufunc(module: str, name: str) -> np.ufunc:
    """A ufunc, or the one to which a function hands its work. A transform has another for odd lengths.

    That has no public name, so an `out=` array is asked whom it meets, and the answer is tried on an example.
    """
    function: Any = getattr(importlib.import_module(module), name.removesuffix("_odd"), None)
    if isinstance(function, np.ufunc):
        return function
    met: list[np.ufunc] = []

    class Witness(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, *args: object, **kwargs: object) -> object:
            met.append(ufunc)
            return self

    x, transforms = 1.5 + np.arange(4 + name.endswith("_odd")), module.endswith("fft")
    with contextlib.suppress(TypeError, ValueError):
        expected = function(*[x] * (2 - transforms))
        function(*[x] * (2 - transforms), out=expected.copy().view(Witness))
        second = x if not transforms else 1 / len(expected) if name[0] == "i" else 1.0
        if len(met) == 1 and np.array_equal(met[0](x, second, out=np.zeros_like(expected)), expected):
            return met[0]
    raise ImportError(f"{module}.{name} does not hand its work to a ufunc of the expected form")


@functools.cache
def has_ufuncs(module: str, *names: str) -> bool:
    with contextlib.suppress(ImportError):
        return all(find_ufunc(module, name) for name in names)
    return False


def ufunc_call(*inputs: Array, module: str, name: str, axes: str, results: Results) -> Array:
    """`axes` names the core axes, as in "n,->m"."""
    shape = np.shape(inputs[0])
    batch = shape[: len(shape) - len(axes.replace("->", ",").split(",")[0])]
    made = tuple(np.empty((*batch, *core), dtype) for core, dtype in results)  # type: ignore[arg-type]
    find_ufunc(module, name)(*inputs, out=made)
    return tuple(x[()] for x in made) if len(made) > 1 else made[0][()]


def _infer(first: Type, *rest: Type, axes: str, results: Results, **names: str) -> Type:
    batch = first.shape[: first.ndim - len(axes.replace("->", ",").split(",")[0])]
    made = [Type((*batch, *core), dtype) for core, dtype in results]
    return Type.several(made) if len(made) > 1 else made[0]


UFUNC_CALL = Kernel(ufunc_call, _infer, None, core=())


def through_ufunc(module: str, name: str, axes: str, inputs: tuple[Array, ...], results: Results) -> Array:
    return UFUNC_CALL(*inputs, module=module, name=name, axes=axes, results=results)
