"""Arrays of other libraries, such as JAX and PyTorch, which are data like NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.tracing import trees

CONVERSIONS = frozenset({"numpy", "detach", "cpu"})  # a tensor's methods that lead to its NumPy array


def is_foreign_array(value: object) -> bool:
    cls = type(value)
    return (
        hasattr(cls, "__dlpack__") and hasattr(cls, "__array__") and not issubclass(cls, np.ndarray | context.Symbolic)
    )


def contents(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if hasattr(type(value), "detach") else value)


def converted(value: trees.Nested, depth: int = 0) -> trees.Nested:
    """An argument with NumPy's arrays in place of other libraries'. Generated modules take either."""
    if is_foreign_array(value):
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":
            raise BadTypeError("NumPy has no bfloat16", 'Pass float32, and compile with autocast="bfloat16".')
        is_meta = getattr(value, "is_meta", False)  # it has a shape and a dtype, and no values
        return (
            trees.Spec(tuple(value.shape), contents(value.new_empty(0, device="cpu")).dtype)
            if is_meta
            else contents(value)
        )  # type: ignore[union-attr]
    if depth > trees.MAX_DEPTH or (found := trees.entries(value)) is None:
        return value
    kind, keys, old = found
    new = [converted(item, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    return trees.Tree(kind, type(value), keys, (trees.LEAF,) * len(keys)).build(iter(new), example=value)
