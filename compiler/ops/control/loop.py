"""A loop node taken apart, so that the tracer, the adjoint and the passes can change it and put it together again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradfuse.compiler.ir import Graph, Node, Type, sizes
from gradfuse.compiler.ops.basic import INPUT, PART
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.origin import Origin


@dataclass
class Loop:
    """`carries`, `sequences` and `invariants` go from each of the body's inputs to the outer value that feeds it."""

    length: Any
    origin: Origin
    reverse: bool = False
    carries: dict[Node, Node] = field(default_factory=dict)
    sequences: dict[Node, Node] = field(default_factory=dict)
    invariants: dict[Node, Node] = field(default_factory=dict)
    steps: list[Node] = field(default_factory=list)  # the body, less its inputs
    next: dict[Node, Node] = field(default_factory=dict)  # each carry's value after a step
    rows: list[Node] = field(default_factory=list)  # stacked into the further results

    @staticmethod
    def of(node: Node) -> Loop:
        params, body = node.params, node.params["body"]
        pairs = list(zip(body.inputs, node.inputs))
        first, second = params["carries"], params["carries"] + params["sequences"]
        return Loop(
            params["length"],
            node.origin,
            params["reverse"],
            dict(pairs[:first]),
            dict(pairs[first:second]),
            dict(pairs[second:]),
            [step for step in body.nodes if step.op is not INPUT],
            dict(zip(body.inputs[:first], body.outputs)),
            list(body.outputs[first:]),
        )

    @property
    def body(self) -> Graph:
        inputs = (*self.carries, *self.sequences, *self.invariants)
        return Graph(inputs, [*inputs, *self.steps], (*(self.next[carry] for carry in self.carries), *self.rows))

    @body.setter
    def body(self, graph: Graph) -> None:
        self.steps = [step for step in graph.nodes if step.op is not INPUT]
        self.next, self.rows = dict(zip(self.carries, graph.outputs)), list(graph.outputs[len(self.carries) :])

    def carry(self, first: Node, name: str = "") -> Node:
        inside = INPUT.new(first.type, name or first.name)
        self.carries[inside] = first
        return inside

    def sequence(self, array: Node, name: str = "") -> Node:
        inside = INPUT.new(Type(array.shape[1:], array.dtype), name)
        self.sequences[inside] = array
        return inside

    def invariant(self, value: Node) -> Node:
        inside = INPUT.new(value.type, value.name)
        self.invariants[inside] = value
        return inside

    def node(self, **more: Any) -> Node:
        body = self.body
        mentioned = sizes.names_in(tuple((step.shape, *step.params.values()) for step in body.nodes))
        return SCAN.node(
            *self.carries.values(),
            *self.sequences.values(),
            *self.invariants.values(),
            origin=self.origin,
            body=body,
            carries=len(self.carries),
            sequences=len(self.sequences),
            length=self.length,
            reverse=self.reverse,
            named=tuple((name, sizes.Size(name)) for name in sorted(mentioned - own_sizes(body))),
            guarded=any(step.op.pinned(step) for step in self.steps),
            **more,
        )


def binds(node: Node) -> set[str]:
    """The sizes that depend on values and that this node is the first to have."""
    known = sizes.names_in(tuple(part.shape for source in node.inputs for part in (source.type, *source.type.parts)))
    names = sizes.names_in(tuple(part.shape for part in (node.type, *node.type.parts)))
    return {name for name in names - known if name.startswith(sizes.COMPUTED)}


def own_sizes(body: Graph) -> set[str]:
    """The sizes that each step finds anew."""
    bound = {name for step in body.nodes if step.op.pinned(step) for name in binds(step)}
    return bound - sizes.names_in(tuple(x.shape for x in body.inputs))


def part(node: Node, index: int, name: str = "") -> Node:
    return Node(PART, (node,), {"index": index}, node.type.parts[index], node.origin, name)
