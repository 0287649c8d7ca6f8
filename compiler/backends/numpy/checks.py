"""Kernels that check a generated function's arguments and results. Modules get copies of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.tracing.objects import parameters


class ArgumentError(TypeError, ValueError):
    """An argument does not fit the signature that the function was compiled for."""


def array(value: object, name: str, shape: Shape, dtype: npt.DTypeLike, sizes: object = None) -> Any:
    if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype and shape:
        return value
    if hasattr(value, "iloc"):
        raise PathError(f"{name} was compiled as an array, and pandas computes differently; pass {name}.to_numpy()")
    if isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise PathError(f"{name} was compiled as a plain array, and a {type(value).__name__} computes differently")
    if isinstance(value, np.ma.MaskedArray) or not (hasattr(value, "__array__") or isinstance(value, float | complex)):
        wanted = "an array" if shape else "a scalar"
        raise ArgumentError(f"{name} must be {wanted} of {np.dtype(dtype)}, not {type(value).__name__}")
    value = np.asarray(value)
    if not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    if value.dtype != dtype:
        raise ArgumentError(f"{name} must have dtype {np.dtype(dtype)}, not {value.dtype}")
    if value.ndim != len(shape) or any(a != b for a, b in zip(shape, value.shape) if not isinstance(a, str)):
        raise ArgumentError(f"{name} must have shape {shape}, not {value.shape}")
    for size, found in zip(shape, value.shape):
        if isinstance(size, str) and sizes.setdefault(size, (found, name))[0] != found:
            raise ArgumentError(f"the size {size} is {sizes[size][0]} in {sizes[size][1]}, but {found} in {name}")
    return value[()]


def scalar(value: Any, name: str, dtype: Any, kinds: tuple[type, ...]) -> Any:
    if type(value) in kinds and type(value) is not np.ndarray:
        return dtype.type(value)
    number = array(value, name, (), dtype)
    kind = (
        type(value) if type(value) in (float, complex) else np.ndarray if isinstance(value, np.ndarray) else dtype.type
    )
    if kind not in kinds:
        words = {float: "a Python float", complex: "a Python complex", np.ndarray: "a 0-d array"}
        wanted = " or ".join(words.get(other, "a NumPy scalar") for other in kinds)
        raise PathError(f"the function's result depends on which kind of scalar {name} is; pass {wanted}")
    return number


def bounded(name: str, sizes: Any, bound: int) -> None:
    if sizes[name][0] > bound:
        raise ArgumentError(f"the size {name} is {sizes[name][0]} in {sizes[name][1]}, but max_sizes allows {bound}")


def sequence(value: object, name: str, kind: type, length: int) -> Any:
    if not isinstance(value, kind) or hasattr(value, "_fields") or len(value) != length:  # type: ignore[arg-type]
        found = type(value).__name__ + (f" of {len(value)}" if isinstance(value, tuple | list) else "")
        raise ArgumentError(f"{name} must be a {kind.__name__} of {length} items, not {found}")
    return value


def mapping(value: object, name: str, keys: Any, ordered: bool = False) -> Any:
    if not isinstance(value, dict) or len(value) != len(keys) or not all(key in value for key in keys):
        found = list(value) if isinstance(value, dict) else type(value).__name__
        raise ArgumentError(f"{name} must be a dict with the keys {list(keys)}, not {found}")
    if ordered and tuple(value) != keys:
        raise PathError(f"the function iterates over {name}, so its keys must be in the order {list(keys)}")
    return [value[key] for key in keys]


def record(value: object, name: str, kind: str, fields: Any) -> Any:
    if type(value).__name__ != kind or not all(hasattr(value, field) for field in fields):
        raise ArgumentError(f"{name} must be a {kind} with the fields {', '.join(fields)}, not {type(value).__name__}")
    return [getattr(value, field) for field in fields]


def instance(value: object, name: str, kind: str) -> None:
    if type(value).__qualname__ != kind:
        raise ArgumentError(f"{name} must be a {kind}, not {type(value).__name__}")


def holder(value: object, name: str, kind: str, paths: Any) -> Any:
    found = parameters(value)
    if type(value).__name__ != kind or tuple(found) != paths:
        raise ArgumentError(f"{name} must be a {kind} with float arrays at {', '.join(paths)}")
    return list(found.values())


def tied(name: str, arrays: list[Any], firsts: Any) -> None:
    """`firsts` says, for each array, where it first comes."""
    places: dict[int, int] = {}
    if tuple(places.setdefault(id(array), i) for i, array in enumerate(arrays)) != firsts:
        raise ArgumentError(f"{name} does not share its weights as it did when the function was compiled")


def static(value: Any, name: str, expected: Any) -> None:
    if isinstance(expected, list):  # the name of an object that a saved module does not have
        same = getattr(value, "__qualname__", type(value).__qualname__) == expected[0]
    else:
        same = value is expected or (type(value) is type(expected) and value.__hash__ and value == expected)
    if not same:
        raise ArgumentError(f"{name} is part of the signature: it must be {expected!r}, not {value!r}")


def layout(value: Any, name: str, order: object) -> None:
    if not value.transpose(order or range(value.ndim)).flags.c_contiguous:
        raise PathError(f"the function's result depends on how {name} lies in memory; pass it as it was compiled for")


def cotangent(value: object, name: str, shape: Shape, dtype: npt.DTypeLike) -> Any:
    value = np.asarray(value)
    if value.shape != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
        found = f"{value.dtype} of shape {value.shape}"
        raise ArgumentError(f"{name} must be {np.dtype(dtype)} of shape {shape}, not {found}")
    return value.astype(dtype, copy=False)[()]


def finite(*arrays: Any) -> bool:
    total = 0.0
    for a in arrays:
        flat = np.asarray(a).ravel("K")
        total += abs(flat.dot(flat).item())
    return math.isfinite(total)
