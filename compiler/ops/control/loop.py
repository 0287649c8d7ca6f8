"""A loop node taken apart, so that the tracer, the adjoint and the passes can change it and put it together again."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradfuse.compiler.ir import Graph, Node, Tag, Type
from gradfuse.compiler.ir.sizes import Dim, Size
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.ops.control.scan import SCAN


@dataclass
class Loop:
    """`carries`, `sequences` and `invariants` go from each of the body's inputs to the outer value that feeds it."""

    length: Dim
    tag: Tag
    reverse: bool = False
    carries: dict[Node, Node] = field(default_factory=dict)
    sequences: dict[Node, Node] = field(default_factory=dict)
    invariants: dict[Node, Node] = field(default_factory=dict)
    steps: list[Node] = field(default_factory=list)  # the body, less its inputs
    next: dict[Node, Node] = field(default_factory=dict)  # each carry's value after a step
    rows: list[Node] = field(default_factory=list)  # stacked into the further results
    open: bool = False  # it runs while its first carry is true, and finds `length`, which is a name

    @staticmethod
    def of(node: Node) -> Loop:
        params, body = node.params, node.params["body"]
        pairs = list(zip(body.inputs, node.inputs))
        first, second = params["carries"], params["carries"] + params["sequences"]
        groups = dict(pairs[:first]), dict(pairs[first:second]), dict(pairs[second:])
        loop = Loop(SCAN.length(params), node, params["reverse"], *groups)
        loop.body, loop.open = body, "count" in params
        return loop

    def emptied(self) -> Loop:
        """A loop of as many steps, with nothing in it."""
        return Loop(self.length, self.tag, self.reverse, open=self.open)

    def copied(self) -> Loop:
        groups = dict(self.carries), dict(self.sequences), dict(self.invariants)
        return Loop(
            self.length, self.tag, self.reverse, *groups, [*self.steps], dict(self.next), [*self.rows], self.open
        )

    @property
    def runs(self) -> bool:
        """Whether it is sure to take a step."""
        return isinstance(self.length, int) and self.length > 0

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
        inside = INPUT.standing_for(value)
        self.invariants[inside] = value
        return inside

    def node(self, **more: int) -> Node:
        steps = {"count": self.length.name} if self.open and isinstance(self.length, Size) else {"length": self.length}
        return SCAN.node(
            *self.carries.values(),
            *self.sequences.values(),
            *self.invariants.values(),
            tag=self.tag,
            body=self.body,
            carries=len(self.carries),
            sequences=len(self.sequences),
            **steps,
            reverse=self.reverse,
            **more,
        )
