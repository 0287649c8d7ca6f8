"""A stretch of a trace, cut out as a graph that passes can work on and that can be put back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, Node, context
from gradfuse.compiler.ops.basic import CONSTANT, INPUT
from gradfuse.compiler.passes.cleanup import cse, dce
from gradfuse.compiler.passes.loops.roll import roll
from gradfuse.compiler.passes.loops.tidy import in_bodies, merge_loops, tidy_loops
from gradfuse.compiler.passes.memory.recompute import recompute_regions
from gradfuse.compiler.passes.rewriting import rewrite
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.tracing.trace import Trace, current


class Closure(NamedTuple):
    """`values` holds the outer node behind each of the graph's inputs: first its own, then those that it captures."""

    graph: Graph
    values: tuple[Node, ...]

    def after(self, step: Callable[[Graph], Graph]) -> Closure:
        with context.untraced():  # a pass must add no guards
            return Closure(step(self.graph), self.values)

    def given(self, own: Sequence[Node]) -> list[Node]:
        """`values`, with others for its own inputs."""
        return [*own, *self.values[len(own) :]]

    def inline(self, own: Sequence[Node] = ()) -> list[Node]:
        """Add the graph to the current trace, and return its outputs there."""
        new = dict(zip(self.graph.inputs, self.given(own), strict=True))
        for node in self.graph.nodes:
            if node not in new:
                new[node] = again(node, [new[source] for source in node.inputs])
        return [new[output] for output in self.graph.outputs]


def again(node: Node, inputs: Sequence[Node]) -> Node:
    """A node like this one in the current trace, from the same line."""
    trace = current()
    outer, trace.origin = trace.origin, node.origin
    try:
        result = trace.add(node.op, tuple(inputs), node.params)
    finally:
        trace.origin = outer
    result.name = node.name
    return result


class Recording:
    """What is added to the current trace from now on."""

    def __init__(self) -> None:
        self.trace = current()
        self.start, self.guards, self.loops = self.trace.constant(0), len(self.trace.pinned), len(self.trace.loops)

    def close(self, own: Sequence[Node], outputs: Sequence[Node]) -> Closure:
        """The outputs as a function of `own`, with Python's loops rolled. It takes the new guards out of the trace."""
        nodes, older = Graph.since(self.start, [*outputs, *self.trace.pinned[self.guards :]], set(own))
        self.trace.forget_guards(self.guards)
        values = tuple(dict.fromkeys([*own, *(node for node in older if node.op is not CONSTANT)]))
        new = {node: INPUT.new(node.type, node.name) for node in values}
        for node in [*older, *nodes]:
            if node.op is INPUT and node not in new:
                raise GradfuseError("a value from under gf.vmap or gf.scan is used outside it", "Return it from there.")
            if node not in new:
                new[node] = node.on(tuple(new[source] for source in node.inputs))
        for node, copy in new.items():
            copy.serial = node.serial  # by which loops are marked, and adjoints name the loop that they extend
        inside = sorted(new.values(), key=lambda node: node.serial)
        graph = Graph(tuple(new[node] for node in values), inside, tuple(new[node] for node in outputs))
        return Closure(graph, values).after(lambda graph: roll(merge_loops(graph), self.trace.loops[self.loops :]))


def tidy(graph: Graph) -> Graph:
    """The passes that keep a graph's derivatives as well as its value."""
    graph = dce(cse(simplify(cse(graph), final=False)))
    return tidy_loops(graph, final=False, batch=False)


def apart(compute: Callable[[], Sequence[Node]], own: Sequence[Node] = ()) -> Closure:
    """What `compute` makes, recorded in a trace of its own. It must run none of the user's code."""
    trace = Trace(implied=True)
    trace.origin = current().origin
    with trace.active():
        recording = Recording()
        return recording.close(own, compute())


def _unmarked(_: Node, node: Node) -> Node | None:
    if not node.origin.backward:
        return None
    return Node(node.op, node.inputs, node.params, node.type, node.origin._replace(backward=False), node.name)


def derived(compute: Callable[[], Sequence[Node]], reverse: bool = False) -> list[Node]:
    """What `compute` makes with derivative rules, cleaned and added to the current trace.

    There it is forward code: later passes take liberties with a backward pass, on the grounds that nothing reads it.
    `reverse` says that it is a reverse sweep, which computes the inner values of `gf.checkpoint` regions again.
    """
    if current().eager:
        return list(compute())
    closure = apart(compute).after(tidy)
    closure = closure.after(recompute_regions) if reverse else closure
    return closure.after(in_bodies(lambda graph: rewrite(graph, _unmarked))).inline()
