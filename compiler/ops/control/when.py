"""A body that runs only on the rare calls that need it."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, Op, Type
from gradfuse.compiler.ir.interpret import Runner


class When(Op):
    """The one result of `body` on the other inputs if the first is true, else zeros. No gradient passes."""

    bodies = ("body",)
    structure = "branch"

    def infer(self, *inputs: Type, body: Graph) -> Type:
        return Type.several([body.outputs[0].type])

    def evaluate(self, condition: Array, *inputs: Array, body: Runner) -> tuple[Array]:
        return (body(*inputs)[0] if condition else np.zeros(*body.results[0][:2]),)

    def differentiable(self, node: Node, i: int) -> bool:
        return False

    def repeats(self, node: Node) -> float:
        return 0


WHEN = When("when")
