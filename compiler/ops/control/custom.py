"""A result whose derivative the user has given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradfuse.compiler.ir import Array, Node, Op, Type


class Custom(Op):
    """Passes its first `results` inputs on. The gradient goes round them, by `rule`, to the next `arguments` inputs.

    Any further inputs are what the rule reads. `rule(cotangents, further)` gives the arguments' cotangents.
    """

    def infer(self, *inputs: Type, results: int, arguments: int, rule: Any) -> Type:
        return Type.several(inputs[:results])

    def evaluate(self, *inputs: Any, results: int, arguments: int, rule: Any) -> Any:
        return inputs[:results]

    def differentiable(self, node: Node, i: int) -> bool:
        return bool(0 <= i - node.params["results"] < node.params["arguments"])

    def vjps(self, g: Any, out: Any, *inputs: Array, results: int, arguments: int, rule: Callable[..., Any]) -> Any:
        return [None] * results + list(rule(g, inputs[results + arguments :]))


CUSTOM = Custom("custom_vjp")
