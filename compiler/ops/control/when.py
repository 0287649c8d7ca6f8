"""A sub-graph that runs only on the rare calls that need it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Graph, Node, Op, Type, interpret


class When(Op):
    """The one result of `body` on the other inputs if the first is true, else zeros. No gradient passes."""

    def infer(self, *inputs: Type, body: Graph) -> Type:
        return Type.several([body.outputs[0].type])

    def evaluate(self, condition: Any, *inputs: Any, body: Graph) -> Any:
        result = body.outputs[0]
        return (interpret.run(body, inputs)[0] if condition else np.zeros(result.shape, result.dtype),)

    def differentiable(self, node: Node, i: int) -> bool:
        return False


WHEN = When("when")
