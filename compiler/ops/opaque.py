"""A call that is emitted as it stands. It needs no rule as long as no gradient flows through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Node, Op, Type, Writer, context, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.ops.kernel import Kernel


@dataclass(frozen=True)
class Slot:
    """Where one of the node's inputs goes among the call's arguments."""

    index: int


@dataclass(frozen=True)
class Invocation:
    """A function and its arguments, which hold literals and slots, in lists, tuples and dicts."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    text: str  # the arguments' repr, which tells 1 from 1.0 and True
    results: Type = Type.several(())
    users: bool = False  # the function is the user's, and its result may nest
    nests: bool = False  # as that of some of SciPy's does
    record: bool = False  # its result is an object with fields

    @property
    def unpacking(self) -> Callable[[Any], list[Any]] | None:
        return arrays_in if self.users or self.nests else fields_of if self.record else None

    def filled(self, leaf: Callable[[Any], Any], join: Callable[[Any, list[Any]], Any]) -> tuple[Any, dict[str, Any]]:
        def fill(item: Any) -> Any:
            if type(item) is dict:
                return join(dict, [(leaf(key), fill(x)) for key, x in item.items()])
            return join(type(item), [fill(x) for x in item]) if type(item) in (list, tuple) else leaf(item)

        return [fill(arg) for arg in self.args], {key: fill(arg) for key, arg in self.kwargs.items()}

    def __call__(self, *inputs: Any) -> Any:
        """The function's result. It gets copies, since nothing says that it leaves its arguments alone."""
        copies = [x.copy() for x in inputs]
        args, kwargs = self.filled(
            lambda item: copies[item.index] if isinstance(item, Slot) else item, lambda kind, items: kind(items)
        )
        with context.untraced():
            result = self.function(*args, **kwargs)
        # What the user's call-back does to its copies is its own affair; a library's caller may count on it.
        if not self.users and any(copy.tobytes() != x.tobytes() for copy, x in zip(copies, inputs)):
            raise GradfuseError(
                f"{self} writes to one of its arguments, which cannot be traced",
                "Use its result in place of an output argument, or wrap the call in gf.custom_vjp.",
            )
        return result

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")


def arrays_in(result: object) -> list[Any]:
    """The arrays and floats in a nested result."""
    if isinstance(result, tuple | list | dict):
        return [a for item in (result.values() if isinstance(result, dict) else result) for a in arrays_in(item)]
    return [result] if isinstance(result, np.ndarray | np.number | np.bool_ | float | complex) else []


def fields_of(result: Any) -> list[Any]:
    """The numbers in one of SciPy's result objects."""
    parts = [*(result if isinstance(result, tuple) else ()), *getattr(result, "__dict__", {}).values()]
    return [part for part in parts if not isinstance(part, str | None)]


def expect(result: object, types: Any, message: str) -> Any:
    """A call's results as new arrays, after a check of each (shape, dtype). A size of None can be anything."""
    arrays = [np.array(part) for part in (result if isinstance(result, tuple | list) else [result])]
    found = [(a.ndim, a.dtype.name) for a in arrays]
    if found != [(len(shape), dtype) for shape, dtype in types] or any(
        size not in (None, actual) for a, (shape, _) in zip(arrays, types) for size, actual in zip(shape, a.shape)
    ):
        raise PathError(message)
    return tuple(a[()] for a in arrays) if len(arrays) > 1 else arrays[0][()]


class Opaque(Op):
    """`expected` has None for each size that the call itself decides; `call.results` has a new name there."""

    def infer(self, *inputs: Type, call: Invocation, expected: Any, message: str) -> Type:
        return call.results

    def evaluate(self, *inputs: object, call: Invocation, expected: Any, message: str) -> Any:
        result = call(*inputs)
        return expect(call.unpacking(result) if call.unpacking else result, expected, message)

    scratch = Kernel.scratch

    def has_rule(self, i: int) -> bool:
        return False

    def pinned(self, node: Node) -> bool:
        return any(None in shape for shape, _ in node.params["expected"])

    def describe(self, **params: Any) -> str:
        function = params["call"].function
        module = (getattr(function, "__module__", "") or "").partition("._")[0]  # as the user imports it
        return ".".join(filter(None, (module, repr(params["call"]))))

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        call: Invocation = node.params["call"]

        def leaf(item: object) -> str:
            if not isinstance(item, Slot):
                return writer.literal(item)
            return syntax.method(inputs[item.index], "copy") if call.users else inputs[item.index]

        args, kwargs = call.filled(leaf, syntax.container)
        text = syntax.call(writer.function(call.function), *args, **kwargs)
        text = syntax.call(writer.function(call.unpacking), text) if call.unpacking else text
        checks = writer.literal(node.params["expected"]), writer.literal(node.params["message"])
        return syntax.call(writer.function(expect), text, *checks)


class Nonzero(Op):
    """`np.flatnonzero`, whose length is the new size called `name`."""

    def infer(self, mask: Type, *, name: str) -> Type:
        return Type((sizes.Size(name),), np.dtype(np.intp))

    def evaluate(self, mask: Any, *, name: str) -> Array:
        return np.flatnonzero(mask)

    def pinned(self, node: Node) -> bool:
        return True

    def render(self, writer: Writer, node: Node, mask: str) -> str:
        return syntax.call("np.flatnonzero", mask)


class Arange(Op):
    """0, 1, ..., size - 1, for a symbolic size."""

    def infer(self, *, size: Any) -> Type:
        return Type((size,), np.dtype(np.int64))

    def evaluate(self, *, size: int) -> Array:
        return np.arange(size, dtype=np.int64)

    def render(self, writer: Writer, node: Node) -> str:
        return syntax.call("np.arange", writer.literal(node.params["size"]))


OPAQUE = Opaque("call")
NONZERO = Nonzero("nonzero")
ARANGE = Arange("arange")
