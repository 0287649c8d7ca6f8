"""A `raise`, an `assert` or a warning on a path that only some calls take, as a node."""

from __future__ import annotations

import linecache
import re
import types
import warnings
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Node, context
from gradfuse.compiler.ops.control.raising import RAISE, Field, Input, Text
from gradfuse.compiler.origin import is_library
from gradfuse.compiler.tracing import text
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.kinds import peek
from gradfuse.compiler.tracing.trace import current


def raising(error: Any) -> Any:
    """What a `raise` statement is given."""
    made = error() if isinstance(error, type) and issubclass(error, BaseException) else error
    current().staging.raised = made
    return made


def is_misspelling(error: BaseException) -> bool:
    """Whether a name is not found, and would not be in any other step either."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, types.ModuleType) and is_library(error.obj.__name__, "")
    if type(error) is not NameError or "is not defined" not in str(error):
        return False
    source = "".join(linecache.getlines(origin.of_exception(error).file))
    return not re.search(rf"\bglobal\b.*\b{error.name}\b|\bglobals\(", source)


def add(error: BaseException, warns: origin.Origin | None = None) -> Node:
    """The node that raises an exception, with its message made from the values of the call."""
    trace, inputs, fields = current(), list[Node](), list[Field]()

    def field(node: Node, python: bool, form: str) -> str:
        inputs.append(node)
        fields.append(Field(python, form if form[0] == "%" else "", form == text.AS_TEXT))
        return form if form[0] == "{" else "{}"

    def argument(value: object) -> object:
        if isinstance(value, context.Symbolic):
            array = trace.lift(value)
            field(array.node, peek(array.weak) or peek(array.counts), "{}")
            return Input(len(inputs) - 1)
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is tuple:
            return tuple(map(argument, value))
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
            return argument(trace.lift(value))
        if not isinstance(value, str):
            raise Unstageable(f"it raises an exception that holds a {type(value).__name__}")
        pieces = text.LABEL.split(value)
        if len(pieces) == 1:
            return value
        plain = (re.sub("[{}]", r"\g<0>\g<0>", piece) for piece in pieces)
        return Text("".join(field(*trace.fields[a]) if a in trace.fields else b for a, b in zip(pieces, plain)))

    args = (f"{origin.of_exception(error).label}: {error}",) if is_misspelling(error) else error.args
    params = {"kind": type(error), "args": argument(args), "warns": warns}
    if vars(error):
        params["attributes"] = tuple((name, argument(value)) for name, value in vars(error).items())
    return trace.add(RAISE, tuple(inputs), params | {"fields": tuple(fields)})


def warn(message: Any, category: Any = None, *args: Any, **kwargs: Any) -> None:
    if current().journal is None:
        warnings.warn_explicit(message, category or UserWarning, *origin.caller()[:2])
    else:
        add(message if isinstance(message, Warning) else (category or UserWarning)(message), origin.caller())
