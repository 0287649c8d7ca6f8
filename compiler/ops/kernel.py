"""Primitives that are one function call, the same when evaluated and in generated code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from gradfuse.compiler.ir import Array, Facts, Node, Op, Type, Writer
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.rows import repeated, varies


class Kernel(Op):
    """`function(*inputs, **params)`, whose result shares memory with nothing.

    `function` is public in NumPy or SciPy, or else a plain function of gradfuse's that generated modules get a copy
    of. Such a function may use only modules and other such functions, and imports SciPy in its body.
    `vjp` is None if no gradient passes. `core` gives, for each input, the number of trailing axes that
    the function works on; it maps over the leading axes, which all inputs share. `columns` says that it also
    maps over the last axis of its last input, as a solve does. `routines` are its C forms, the best first.
    """

    slowness = 16.0

    def __init__(
        self,
        function: Callable[..., Any],
        infer: Callable[..., Type],
        vjp: Callable[..., Array | None] | None,
        *,
        core: tuple[int, ...],
        name: str = "",
        columns: bool = False,
        routines: tuple[Routine, ...] = (),
        **facts: Unpack[Facts],
    ) -> None:
        super().__init__(name or function.__name__, **facts)
        self.function, self._infer, self._vjp = function, infer, vjp
        self.core, self.columns, self.routines = core, columns, routines

    def infer(self, *inputs: Type, **params: Any) -> Type:
        return self._infer(*inputs, **params)

    def evaluate(self, *inputs: Any, **params: object) -> Any:
        return self.function(*inputs, **params)

    def vjp(self, *args: Any, **params: object) -> Array | None:
        return None if self._vjp is None else self._vjp(*args, **params)

    def differentiable(self, node: Node, i: int) -> bool:
        return self._vjp is not None and node.type.inexact

    def scratch(self, node: Node) -> int:
        return 2 * sum(x.type.nbytes for x in (node, *node.inputs))  # a guess that leaves room for work arrays

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        keywords = {key: writer.literal(value) for key, value in node.params.items()}
        return syntax.call(writer.function(self.function), *inputs, **keywords)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        if self.bodies:  # which are written for one row
            return None
        *matrix, last = inputs
        if self.columns and not any(map(varies, matrix, node.inputs)):  # then it is factorised once for all rows
            width = last.shape[-1]
            result = self(*matrix, np.moveaxis(last, 0, -2).reshape((*last.shape[1:-1], size * width)), **node.params)
            return np.moveaxis(result.reshape((*node.shape[:-1], size, width)), -2, 0)
        return self(*(repeated(x, one, size) for x, one in zip(inputs, node.inputs)), **node.params)
