"""What compiling did: memory, recomputation and the size of the graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradfuse.compiler.backends.numpy.module import Module
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.control.scan import REVOLVE, SCAN
from gradfuse.compiler.passes.memory.storage import Storage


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
    numpy_calls: list[str] = field(default_factory=list)  # on the native back end, the ops that have no C form

    def __str__(self) -> str:
        def total(values: list[Value]) -> str:
            return f"{len(values):,} values, {sum(value.bytes for value in values):,} bytes"

        lines = [
            f"peak bytes    {self.peak_bytes:,}",
            f"kept          {total(self.kept)}",
            f"recomputed    {total(self.recomputed)}, about {self.recompute_cost:.2f} forward passes",
            f"disconnected  {', '.join(self.disconnected) or 'none'}",
            *[f"numpy calls   {', '.join(self.numpy_calls)}"] * bool(self.numpy_calls),
            "nodes",
        ]
        return "\n".join([*lines, *(f"  {name:12}{count:>9,}" for name, count in self.nodes.items())])


def _value(node: Node) -> Value:
    return Value(
        node.name or ("loop" if "carries" in node.params else node.op.name), node.origin.label, node.type.nbytes
    )


def _repeated_seconds(node: Node) -> float:
    if node.op is REVOLVE:
        return float(node.params["repeated"])
    if node.op is SCAN and not node.origin.recomputed:
        body: Graph = node.params["body"]
        return SCAN.cost(node) * sum(map(_repeated_seconds, body.nodes)) / (body.seconds() or 1)
    return node.op.cost(node) * node.origin.recomputed


def summarise(graph: Graph, value: Graph, module: Module, disconnected: list[str], nodes: dict[str, int]) -> Stats:
    storage = Storage(graph)
    late = [node for node in graph.nodes if node.origin.backward or node.origin.recomputed]
    read = dict.fromkeys(storage.buffer(source) for node in late for source in node.inputs)
    kept = [node for node in read if node is not None and not (node.origin.backward or node.origin.recomputed)]
    again = [node for node in late if _repeated_seconds(node) and (node in storage.bytes or node.type.parts)]
    cost = sum(map(_repeated_seconds, late)) / (value.seconds() or 1)
    kept.sort(key=lambda node: node.serial)
    values = list(map(_value, kept)), list(map(_value, again))
    return Stats(module.peak_bytes, disconnected, nodes, *values, cost, list(module.numpy_calls))
