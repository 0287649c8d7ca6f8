"""The op of a loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, Op, Type, sizes
from gradfuse.compiler.ir.interpret import Runner
from gradfuse.compiler.ir.op import Activity
from gradfuse.compiler.ops.activity import active_nodes


class Scan(Op):
    """Its inputs are the first `carries` values, then `sequences` arrays that give a row to each step, then values
    that every step reads. `body` takes the same, and gives the next carries and a row of each further result.
    """

    bodies = ("body",)
    passes_nan = True

    def infer(self, *inputs: Type, body: Graph, carries: int, length: sizes.Dim, **rest: object) -> Type:
        stacked = (Type((length, *row.shape), row.dtype) for row in body.outputs[carries:])
        return Type.several([*(carry.type for carry in body.inputs[:carries]), *stacked])

    def evaluate(
        self, *inputs: Array, body: Runner, carries: int, sequences: int, length: int, reverse: bool, **rest: object
    ) -> tuple[Array, ...]:
        state = list(inputs[:carries])
        stacked = [np.empty((length, *row.shape), row.dtype) for row in body.results[carries:]]
        for i in reversed(range(length)) if reverse else range(length):
            rows = [sequence[i] for sequence in inputs[carries : carries + sequences]]
            results = body(*state, *rows, *inputs[carries + sequences :])
            state = results[:carries]
            for array, row in zip(stacked, results[carries:]):
                array[i] = row
        return (*state, *stacked)

    def activity(self, node: Node, inputs: Sequence[bool]) -> Activity:
        body: Graph = node.params["body"]
        carries = body.inputs[: node.params["carries"]]
        sources = {inside for inside, active in zip(body.inputs, inputs) if active}
        while True:
            inside = active_nodes(body.nodes, sources)
            if not (more := {carry for carry, after in zip(carries, body.outputs) if after in inside} - sources):
                return Activity([x in inside for x in (*carries, *body.outputs[len(carries) :])], inside)
            sources |= more

    def written(self, node: Node) -> tuple[Node, ...]:
        return node.inputs[: node.params["carries"]]

    def repeats(self, node: Node) -> float:
        return sizes.typical(node.params["length"])

    def title(self, node: Node) -> str:
        return f"loop: {node.params['length']} steps{', in reverse' * node.params['reverse']}"


SCAN = Scan("scan")
