"""A sub-graph that runs only on the rare calls that need it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler import interpret, sizes
from gradfuse.compiler.ir import Array, Graph, Node, Op, Type
from gradfuse.compiler.ops.basic import CONSTANT, IDENTITY, INPUT, PART


class When(Op):
    """The one result of `body` on the other inputs if the first is true, else zeros. No gradient passes."""

    def infer(self, *inputs: Type, body: Graph) -> Type:
        return Type.several([body.outputs[0].type])

    def evaluate(self, condition: Any, *inputs: Any, body: Graph) -> Any:
        result = body.outputs[0]
        return (interpret.run(body, inputs)[0] if condition else np.zeros(result.shape, result.dtype),)

    def differentiable(self, node: Node, i: int) -> bool:
        return False


def when(condition: Array, compute: Callable[[], Array | None]) -> Array | None:
    """`compute()`, which is known to be 0 unless `condition` holds, and is skipped then if that can be arranged."""
    from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks
    from gradfuse.compiler.passes.loops import in_bodies

    trace = condition._recorder()
    start, pinned = IDENTITY(condition).node.serial, len(trace.pinned)
    result = compute()
    if result is None or trace.eager or len(trace.pinned) > pinned:
        return result
    made, outer, stack = set(), set(), [result.node]
    while stack:
        node = stack.pop()
        whole = node.inputs[0] if node.op is PART else node
        if whole.serial < start and node.op is not CONSTANT:
            outer.add(node)
        elif node not in made:
            made.add(node)
            stack.extend(node.inputs)
    if any(not sizes.is_static(n.shape) or sizes.names_in(tuple(n.params.values())) for n in made | outer):
        return result
    given = sorted(outer, key=lambda node: node.serial)
    inner = {node: INPUT.new(node.type, node.name) for node in given}
    for node in sorted(made, key=lambda node: node.serial):
        inner[node] = node.on(tuple(inner[source] for source in node.inputs))
    body = Graph(tuple(inner[node] for node in given), list(inner.values()), (inner[result.node],))
    return trace.wrap(trace.add(WHEN, (condition.node, *given), {"body": dce(cse(in_bodies(drop_marks)(body)))}))[0]


WHEN = When("when")
