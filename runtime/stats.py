"""What compiling did: memory, recomputation and the size of the graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy.module import Module
from gradfuse.compiler.ir import FORWARD, RECOMPUTED, Node
from gradfuse.compiler.ops.differences import DIFFERENCED
from gradfuse.compiler.passes.memory.storage import Storage
from gradfuse.compiler.tracing.flow.staging import Note


class Value(NamedTuple):
    name: str
    line: str
    bytes: int


@dataclass(frozen=True)
class Stats:
    """`peak_bytes` is the most that a gradient call holds at once, less its arguments and results.

    A named size counts as its bound in `max_sizes`, or else as 1,024.
    """

    peak_bytes: int
    disconnected: list[str]  # the parameters that the result does not depend on
    nodes: dict[str, int]  # the size of the graph after each pass
    kept: list[Value]  # the arrays that the forward pass keeps for the backward pass
    recomputed: list[Value]  # the arrays and loops that the backward pass computes again, once for each time
    recompute_cost: float  # the estimated time for that, in forward passes
    numpy_calls: list[str] = field(default_factory=list)  # the ops that have no form in C, or on tensors
    guards: list[Note] = field(default_factory=list)  # the decisions that Python took, which each call checks
    unrolled: list[Note] = field(default_factory=list)  # the loops that Python ran step by step
    approximate: list[Note] = field(default_factory=list)  # the calls whose derivatives are finite differences
    waits: list[Note] = field(default_factory=list)  # on the PyTorch back end, where a call waits for the device

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(
            {"guards": [], "unrolled": [], "approximate": [], "waits": []} | state
        )  # older pickles lack these

    def in_python(self) -> list[tuple[str, str, str]]:
        """The kind, line and reason of each guard and unrolled loop."""
        return [*(("guard", *note) for note in self.guards), *(("unrolled", *note) for note in self.unrolled)]

    def __str__(self) -> str:
        def total(values: list[Value]) -> str:
            return f"{len(values):,} values, {sum(value.bytes for value in values):,} bytes"

        lines = [
            f"peak bytes    {self.peak_bytes:,}",
            f"kept          {total(self.kept)}",
            f"recomputed    {total(self.recomputed)}, about {self.recompute_cost:.2f} forward passes",
            f"disconnected  {', '.join(self.disconnected) or 'none'}",
            *[f"numpy calls   {', '.join(self.numpy_calls)}"] * bool(self.numpy_calls),
            *(f"{kind:14}{line}: {reason}" for kind, line, reason in self.in_python()),
            *(f"approximate   {line}: {reason}" for line, reason in self.approximate),
            *(f"waits         {line}: {reason}" for line, reason in self.waits),
            "nodes",
        ]
        return "\n".join([*lines, *(f"  {name:12}{count:>9,}" for name, count in self.nodes.items())])


def _value(node: Node) -> Value:
    name = node.name or (node.op.structure if node.op.bodies else node.op.name)
    return Value(name, node.origin.label, node.type.nbytes)


def summarise(graphs: Graphs, module: Module, nodes: dict[str, int], guards: list[Note], unrolled: list[Note]) -> Stats:
    graph = graphs.main
    if graphs.budgeted and graphs.halves and not graphs.value_and_grad:
        graph = graphs.halves[1]
    storage = Storage(graph)
    late = [node for node in graph.nodes if node.phase is not FORWARD]
    read = dict.fromkeys(storage.buffer(source) for node in late for source in node.inputs)
    kept = sorted((node for node in read if node and node.phase is FORWARD), key=lambda node: node.serial)
    maybe = (node for node in late if node.phase is RECOMPUTED or node.op.bodies)
    repeated = {node: seconds for node in maybe if (seconds := node.op.recomputation(node))}
    again = [node for node in repeated if node in storage.bytes or node.type.parts]
    cost = sum(repeated.values()) / (graphs.value.seconds() or 1) if repeated else 0.0
    values = list(map(_value, kept)), list(map(_value, again))
    whole = graph if graphs.value_and_grad or not graphs.halves else graphs.halves[1]
    boxes = (node for node in whole.walk() if node.op is DIFFERENCED and node.params["path"])
    approximate = list(dict.fromkeys(Note(x.origin.label, x.op.describe(**x.params)) for x in boxes))
    calls = list(module.numpy_calls)
    notes = guards, unrolled, approximate, list(module.waits)
    return Stats(module.peak_bytes, graphs.disconnected, nodes, *values, cost, calls, *notes)
