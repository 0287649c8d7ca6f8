"""The op of a conditional."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from gradfuse.compiler.ir import Array, Graph, Node, Op, Tag, Type
from gradfuse.compiler.ir.interpret import Runner
from gradfuse.compiler.ir.op import Activity
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import INPUT, PART

_PASSED_ON: weakref.WeakKeyDictionary[Node, dict[int, int]] = weakref.WeakKeyDictionary()


def before_updates(node: Node) -> Node:
    """The value at the start of the chain of changes in place that ends in `node`."""
    while True:
        whole, index = (node.inputs[0], node.params["index"]) if node.op is PART else (node, 0)
        if (source := whole.op.in_place_of(whole, index)) is None:
            return node
        node = source


class Cond(Op):
    """The results of `then` if the first input is true, else those of `otherwise`. Both take the other inputs."""

    bodies = ("then", "otherwise")
    structure = "branch"
    passes_nan = True

    def infer(self, *inputs: Type, then: Graph, **rest: object) -> Type:
        return Type.several(output.type for output in then.outputs)

    def evaluate(self, test: Array, *inputs: Array, then: Runner, otherwise: Runner, **rest: object) -> Array:
        return tuple((then if test else otherwise)(*inputs))

    def activity(self, node: Node, inputs: Sequence[bool]) -> Activity:
        inside: set[Node] = set()
        for arm in node.bodies:
            inside |= active_nodes(arm.nodes, (x for x, active in zip(arm.inputs, inputs[1:]) if active))
        return Activity([not inside.isdisjoint(pair) for pair in zip(*(arm.outputs for arm in node.bodies))], inside)

    def passed_on(self, node: Node) -> dict[int, int]:
        """The results that are an input, changed in place or not at all, each with the position of that input."""
        if (found := _PASSED_ON.get(node)) is None:
            found = _PASSED_ON[node] = {}
            for arm in node.bodies:
                positions = {inside: position for position, inside in enumerate(arm.inputs, 1)}
                for index, output in enumerate(arm.outputs):
                    position = positions.get(before_updates(output))
                    if position is not None and position not in found.values():
                        found.setdefault(index, position)
        return found

    def written(self, node: Node) -> tuple[Node, ...]:
        return tuple(node.inputs[position] for position in self.passed_on(node).values())

    def in_place_of(self, node: Node, index: int) -> Node | None:
        position = self.passed_on(node).get(index)
        return None if position is None else node.inputs[position]

    def repeats(self, node: Node) -> float:
        return 0.5

    def title(self, node: Node) -> str:
        return "if, else"


COND = Cond("cond")


def conditional(test: Node, arms: Iterable[tuple[Graph, Sequence[Node]]], tag: Tag) -> Node:
    """A conditional from two graphs, each with the outer values that it takes. What neither reads is left out."""
    arms = list(arms)
    outer: dict[Node, None] = {}
    for graph, fed in arms:
        read = {source for node in graph.nodes for source in node.inputs}.union(graph.outputs)
        outer |= {value: None for inside, value in zip(graph.inputs, fed, strict=True) if inside in read}
    bodies = []
    for graph, fed in arms:
        inputs = {value: INPUT.standing_for(value) for value in outer}
        new = {inside: inputs[value] for inside, value in zip(graph.inputs, fed) if value in inputs}
        steps = [node for node in graph.nodes if node.op is not INPUT]
        for node in steps:
            new[node] = node.on(tuple([new[source] for source in node.inputs]))
        nodes = [*inputs.values(), *(new[node] for node in steps)]
        bodies.append(Graph(tuple(inputs.values()), nodes, tuple(new[node] for node in graph.outputs)))
    return COND.node(test, *outer, tag=tag, then=bodies[0], otherwise=bodies[1])
