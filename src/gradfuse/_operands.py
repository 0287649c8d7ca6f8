"""What lets the layers and optimisers run on plain and traced arrays alike, though the tracer does not route them."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing import define, layouts


class BadValueError(GradfuseError, ValueError):
    """An option or hyperparameter that is out of range."""


def as_array(value: object, dtype: npt.DTypeLike | None = None) -> Array:
    return define.asarray(value, dtype) if define.is_traced(value) else np.asarray(value, dtype)


def floats(function: str, *values: object) -> list[Array]:
    """The values as arrays of one float dtype, all traced if one is. None stays None.

    Integers and Python numbers adopt the dtype of the float arrays, so that they leave float32 as it is.
    """
    convert = define.asarray if define.is_traced(values) else np.asarray
    arrays = [None if value is None else convert(value) for value in values]
    dtypes = []
    for value, array in zip(values, arrays):
        if array is not None and array.dtype.kind not in "biuf":
            raise BadTypeError(f"{function} takes real numbers, not {array.dtype}", "Pass float32 or float64 arrays.")
        weak = type(value) is float or getattr(value, "weak", False) is True
        if array is not None and array.dtype.kind == "f" and not weak:
            dtypes.append(array.dtype)
    dtype = np.result_type(np.float32, *dtypes) if dtypes else np.float64
    return [None if array is None else convert(array, dtype) for array in arrays]


def laid_out_like(x: Array, result: Array) -> Array:
    """A primitive's result, in the memory order that NumPy gives it: that decides whether a reshape is a view."""
    return layouts.inherit(result, [x], layouts.elementwise) if define.is_traced(result) else result


def number(name: str, value: object, below: float | None = math.inf, at_most: float = math.inf) -> Any:
    """A scalar that is not negative, as a Python float. A traced one has no value to check."""
    if define.is_traced(value):
        if getattr(value, "shape", None) != ():
            raise BadTypeError(f"{name} must be a scalar, not {value!r}", "Pass one number.")
        return value
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadTypeError(f"{name} must be a real number, not {value!r}", "Pass a float.")
    value = float(value)
    if not 0 <= value <= at_most or (below is not None and value >= below):
        bounds = f"[0, {at_most:g}]" if below is None else f"[0, {below:g})"
        raise BadValueError(f"{name} must be in {bounds}, not {value!r}", "Pass a value in that range.")
    return value


def is_zero(value: object) -> bool:
    """Whether a `number` is known to be 0, so that its term can be left out."""
    return isinstance(value, float) and value == 0


def one_of(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise BadValueError(f"{name} cannot be {value!r}", f"Choose from {', '.join(map(repr, choices))}.")
