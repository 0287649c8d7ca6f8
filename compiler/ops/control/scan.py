"""The op of a loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, Op, Params, Type, sizes
from gradfuse.compiler.ir.interpret import Runner
from gradfuse.compiler.ir.op import Activity
from gradfuse.compiler.ops.activity import active_nodes


class Results(tuple[Array, ...]):
    steps: int


class Scan(Op):
    """Its inputs are the first `carries` values, then `sequences` arrays that give a row to each step, then values
    that every step reads. `body` takes the same, and gives the next carries and a row of each further result.

    With `count` in place of a `length`, it has no sequences and runs while its first carry is true. The number of its
    steps then becomes the size of that name.
    """

    bodies = ("body",)
    passes_nan = True

    def infer(self, *inputs: Type, body: Graph, carries: int, **rest: Any) -> Type:
        stacked = (Type((self.length(rest), *row.shape), row.dtype) for row in body.outputs[carries:])
        return Type.several([*(carry.type for carry in body.inputs[:carries]), *stacked])

    def length(self, params: Params) -> sizes.Dim:
        return sizes.Size(params["count"]) if "count" in params else params["length"]

    def evaluate(self, *inputs: Array, body: Runner, carries: int, sequences: int, **rest: Any) -> Results:
        state, kept = list(inputs[:carries]), {}
        for i in self.steps(rest, lambda: state[0]):
            rows = [sequence[i] for sequence in inputs[carries : carries + sequences]]
            results = body(*state, *rows, *inputs[carries + sequences :])
            state[:], kept[i] = results[:carries], results[carries:]
        stacked = [np.empty((len(kept), *row.shape), row.dtype) for row in body.results[carries:]]
        for i, rows in kept.items():
            for array, row in zip(stacked, rows):
                array[i] = row
        found = Results((*state, *stacked))
        found.steps = len(kept)
        return found

    def steps(self, params: Params, goes_on: Callable[[], object]) -> Iterable[int]:
        """The numbers of the steps in their order, given parameters with no named sizes."""
        if "count" in params:
            return itertools.takewhile(lambda _: goes_on(), itertools.count())
        return range(params["length"])[:: -1 if params["reverse"] else 1]

    def pinned(self, node: Node) -> bool:
        return "count" in node.params or super().pinned(node)

    def counted(self, node: Node) -> Collection[str]:
        return (node.params["count"],) if "count" in node.params else ()

    def counts(self, node: Node, value: Results) -> Mapping[str, int]:
        return dict.fromkeys(self.counted(node), value.steps)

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
        return sizes.typical(self.length(node.params))

    def title(self, node: Node) -> str:
        if "count" in node.params:
            return "loop: while"
        return f"loop: {node.params['length']} steps{', in reverse' * node.params['reverse']}"


SCAN = Scan("scan")
