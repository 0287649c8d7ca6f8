"""The one way in which a stretch of tracing becomes a graph of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, Node, Pass, context, now
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE
from gradfuse.compiler.ops.control.counts import INDEX, MEASURE
from gradfuse.compiler.ops.elementwise import ADD, MAXIMUM, MINIMUM, MULTIPLY, SUBTRACT
from gradfuse.compiler.tracing.ledger import LoopMarks
from gradfuse.compiler.tracing.trace import current


class Closure(NamedTuple):
    """A graph whose last inputs are `captures`: the outer nodes that it reads."""

    graph: Graph
    captures: tuple[Node, ...]

    def after(self, step: Pass) -> Closure:
        with context.untraced():  # a pass must add no guards
            return Closure(step(self.graph), self.captures)

    def inline(self, own: Sequence[Node] = ()) -> list[Node]:
        """Add the graph to the current trace, and return its outputs there."""
        return current().inline(self.graph, [*own, *self.captures])


def _counts(node: Node) -> bool:
    return node.op in (MEASURE, SIZE, ADD, SUBTRACT, MULTIPLY, MAXIMUM, MINIMUM) and node.type == INDEX


class Recording:
    """What is added to the current trace from now on."""

    def __init__(self) -> None:
        self._trace = current()
        self.start, self._pinned, self._loops = now(), len(self._trace.pinned), len(self._trace.loops)
        self._notes = len(self._trace.staging.unrolled), len(self._trace.staging.checks)

    @property
    def pinned(self) -> list[Node]:
        """The guards that it has made, and the nodes that find sizes."""
        return self._trace.pinned[self._pinned :]

    @property
    def loops(self) -> list[LoopMarks]:
        return self._trace.loops[self._loops :]

    def abandon(self) -> None:
        self._trace.forget_guards(self._pinned)

    def forget(self) -> None:
        """Leave no trace of it."""
        self.abandon()
        staging = self._trace.staging
        del self._trace.loops[self._loops :], staging.unrolled[self._notes[0] :], staging.checks[self._notes[1] :]

    def leave_pinned(self, but: Sequence[Node] = ()) -> None:
        """Let what it has pinned so far stay in the trace, and out of the graph."""
        self._trace.pinned[self._pinned :] = [*(node for node in self.pinned if node not in but), *but]
        self._pinned = len(self._trace.pinned) - len(but)

    def close(
        self, own: Sequence[Node], outputs: Sequence[Node], hoist: bool = False, indices: bool = False
    ) -> Closure:
        """The outputs as a function of `own`. What is pinned moves from the trace into the graph.

        With `hoist`, what does not depend on `own` stays in the trace, and is captured. With `indices`, that goes
        only for arithmetic on whole numbers, so that a size is found outside all that it does not depend on.
        """
        pinned, given, arguments = self.pinned, set(own), self._trace.arguments
        inside = set(own)
        found: set[str] = set()
        steps = []
        for node in Graph.since(self.start, [*outputs, *pinned], given)[0]:
            if node in given or node in arguments or node.op is CONSTANT:
                continue
            if node.op is INPUT and not hoist:
                raise GradfuseError("a value from under gf.vmap or gf.scan is used outside it", "Return it from there.")
            # One of an outer node's results is captured alone, since an input has only one.
            may_stay = node.op is PART or (hoist and not node.op.distinct(node)) or (indices and _counts(node))
            if not may_stay or not inside.isdisjoint(node.inputs) or found & node.size_names():
                inside.add(node)
                steps.append(node)
                found |= node.found_sizes()
        read = {source for node in steps for source in node.inputs}.union(outputs) - inside
        outer = sorted(read, key=lambda node: node.serial)
        captures = tuple(node for node in outer if node.op is not CONSTANT)
        new = {node: INPUT.standing_for(node) for node in (*own, *captures)}
        inputs = tuple(new.values())
        new |= {node: node.tagged(node) for node in outer if node.op is CONSTANT}
        for node in steps:
            new[node] = Node(node.op, tuple([new[x] for x in node.inputs]), node.params, node.type, node, node.name)
        for node, copy in new.items():
            copy.serial = node.serial  # by which loops are marked, and adjoints name the loop that they extend
        self.abandon()
        self._trace.pinned += [node for node in pinned if node not in inside]
        nodes = sorted(new.values(), key=lambda node: node.serial)
        return Closure(Graph(inputs, nodes, tuple(new[node] for node in outputs)), captures)
