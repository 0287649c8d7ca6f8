"""A call of one of SciPy's solvers, which calls bodies back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.opaque import Invocation, Slot

Path: TypeAlias = tuple[str | int, ...]  # the keys that lead to a field of a result
Field: TypeAlias = tuple[Path, tuple[int, ...], str]  # with its shape, in which the call decides a -1, and its dtype


@dataclass(frozen=True)
class BodySlot:
    """Where one of the node's bodies goes among the call's arguments."""

    name: str


def solver_function(body: Any, types: Any, *captures: Array, **attributes: object) -> Callable[..., Array]:
    """A compiled function as SciPy calls it. `types` has each argument's shape and dtype."""

    def function(*args: Array) -> Array:
        results = body(*[np.asarray(x, dtype).reshape(shape)[()] for x, (shape, dtype) in zip(args, types)], *captures)
        return results[0] if len(results) == 1 else tuple(results)

    vars(function).update(attributes)
    return function


def solver_attempt(solver: Callable[..., object], *args: object, **kwargs: object) -> dict[str, object]:
    """A call whose exception the user's function may catch."""
    try:
        return {"raised": False, "result": solver(*args, **kwargs)}
    except (ValueError, RuntimeError, ArithmeticError):
        return {"raised": True}


def solver_fields(result: Any, *fields: Field) -> tuple[Array, ...]:
    """Fields of a result as new arrays. Text becomes bytes, and what this run left out becomes zeros."""
    arrays = []
    for path, shape, dtype in fields:
        value = result
        for key in path:
            value = value.get(key) if isinstance(value, dict) else value and value[key]
        if isinstance(value, str):
            value = list(value.encode()[: shape[0]].ljust(shape[0], b"\0"))
        value = np.zeros(np.maximum(shape, 0).astype(int)) if value is None else value
        array = np.asarray(value).astype(dtype, order="C")
        arrays.append(array.reshape(array.shape if 0 in shape and array.ndim == len(shape) else shape)[()])
    return tuple(arrays)


class SolverCall(Op):
    """`call` may hold further calls among its arguments. With `rare`, C runs it only where its own solver gives up."""

    def infer(self, *inputs: Type, call: Invocation, **rest: object) -> Type:
        return call.results

    def evaluate(self, *inputs: Array, call: Invocation, fields: Sequence[Field], **rest: object) -> Array:
        def value(item: object) -> object:
            if isinstance(item, Invocation):
                args, kwargs = item.filled(value, lambda kind, items: kind(items))
                return item.function(*args, **kwargs)
            return inputs[item.index] if type(item) is Slot else rest[item.name] if type(item) is BodySlot else item

        return solver_fields(value(call), *fields)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        def source(item: object) -> str:
            if isinstance(item, Invocation):
                args, kwargs = item.filled(source, syntax.container)
                return syntax.call(writer.function(item.function), *args, **kwargs)
            if type(item) is Slot:
                return inputs[item.index]
            if callable(item):
                return writer.function(item)
            return writer.literal(node.params[item.name] if type(item) is BodySlot else item)

        fields = map(writer.literal, node.params["fields"])
        return syntax.call(writer.function(solver_fields), source(node.params["call"]), *fields)

    scratch = Kernel.scratch

    def pinned(self, node: Node) -> bool:
        return any(-1 in shape for _, shape, _ in node.params["fields"])

    def describe(self, **params: object) -> str:
        return str(params["title"])

    def title(self, node: Node) -> str:
        return f"called by {node.params['title']}"


@functools.cache
def solver_call(bodies: tuple[str, ...]) -> SolverCall:
    return SolverCall("_".join(("solver_call", *bodies)), bodies=bodies)
