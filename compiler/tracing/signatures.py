"""Fitting a call of NumPy's or SciPy's function to its traced form, which may declare fewer parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import NoneType

import numpy as np

from gradfuse.compiler.ir import Array

Parameters = Mapping[str, inspect.Parameter]

NO_VALUE: object = inspect.signature(np.sum).parameters["initial"].default  # NumPy's mark of an omitted argument


@functools.cache
def parameters(function: Callable[..., Array]) -> Parameters:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # before NumPy 2.4, its C functions do not tell
        return {}


def positional(declared: Parameters) -> list[str]:
    return [name for name, parameter in declared.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _in_order(theirs: Parameters, ours: Parameters) -> list[str]:
    """The names of a function's positional arguments. A C function's signature may leave out the last, or all."""
    names = positional(theirs) or [*positional(ours), "out"]
    if theirs and "kwargs" not in theirs:
        return names
    return names + [name for name, p in ours.items() if p.kind == p.KEYWORD_ONLY and name not in names]


def _changes_nothing(name: str, value: object, theirs: Parameters) -> bool:
    default = theirs[name].default if name in theirs else inspect.Parameter.empty
    if (name, type(value)) in (("like", NoneType), ("device", NoneType)) or (name == "device" and value == "cpu"):
        return True
    return value is default or (type(value) in (str, int, float) and type(default) is type(value) and value == default)


def fit(
    function: Callable[..., Array], form: Callable[..., Array], args: tuple[Array, ...], kwargs: dict[str, Array]
) -> tuple[tuple[Array, ...], dict[str, Array]]:
    """Arguments past the form's positional ones go by name. Those that it lacks are dropped if they are defaults."""
    ours, theirs = parameters(form), parameters(function)
    kinds = {parameter.kind for parameter in ours.values()}
    count = len(positional(ours))
    names = _in_order(theirs, ours)[count : len(args)]
    if (
        count + len(names) == len(args)
        and inspect.Parameter.VAR_POSITIONAL not in kinds
        and kwargs.keys().isdisjoint(names)
    ):
        args, kwargs = args[:count], dict(zip(names, args[count:])) | kwargs
    return args, {
        name: value
        for name, value in kwargs.items()
        if value is not NO_VALUE and (name in ours or not (name == "_no_deco" or _changes_nothing(name, value, theirs)))
    }
