"""The op of a `raise`, an `assert` or a warning in an arm that only some calls take."""

from __future__ import annotations

import builtins
import sys
import warnings
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type
from gradfuse.compiler.origin import Origin


class Field(NamedTuple):
    """How an input goes into a message: as a Python number or a NumPy one, and through which `%` format, if any."""

    python: bool
    percent: str = ""
    is_text: bool = False  # it is a solver's message, as bytes


class Text(NamedTuple):
    """An exception's argument, for `str.format` to fill with the inputs."""

    template: str


class Input(NamedTuple):
    """An exception's argument that is one of the inputs."""

    position: int


def error_class(module: str, name: str, base: str) -> type[BaseException]:
    """The user's class if its module is loaded, else one of the same name and built-in base."""
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else type(name, (getattr(builtins, base),), {"__module__": module})


def error_of(kind: type[BaseException], /, *args: object, **attributes: object) -> BaseException:
    """An exception with these `args` and attributes. Its `__init__` has already made them from the user's arguments."""
    error = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return error


def decoded(codes: Array) -> str:
    return bytes(codes).rstrip(b"\0").decode(errors="replace")


def _filled(arg: object, values: list[object]) -> object:
    if isinstance(arg, Text | Input):
        return arg.template.format(*values) if isinstance(arg, Text) else values[arg.position]
    return tuple(_filled(item, values) for item in arg) if isinstance(arg, tuple) else arg


class Raise(Op):
    """Raises `kind(*args)`. With a place to warn of, it issues that as a warning from there."""

    def infer(self, *inputs: Type, **params: object) -> Type:
        return Type((), np.dtype(bool))

    def evaluate(
        self,
        *inputs: Array,
        kind: type[BaseException],
        args: tuple[object, ...],
        fields: tuple[Field, ...],
        warns: Origin | None,
        attributes: tuple[tuple[str, object], ...] = (),
    ) -> Array:
        values = [x.item() if field.python else np.array(x)[()] for x, field in zip(inputs, fields)]
        values = [decoded(x) if field.is_text else x for x, field in zip(values, fields)]
        values = [field.percent % (x,) if field.percent else x for x, field in zip(values, fields)]
        error = error_of(kind, *(_filled(x, values) for x in args), **{k: _filled(x, values) for k, x in attributes})
        if warns is None or not isinstance(error, Warning):
            raise error
        warnings.warn_explicit(error, None, warns.file, warns.line)  # type: ignore[arg-type]
        return np.True_

    def pinned(self, node: Node) -> bool:
        return True

    def describe(self, **params: object) -> str:
        return "warn" if params["warns"] else "raise"


RAISE = Raise("raise")
