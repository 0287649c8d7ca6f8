"""A graph as fused steps with its memory laid out: all that is decided before C is written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradfuse.compiler.backends.c.fusion import nests, regions
from gradfuse.compiler.backends.c.fusion.regions import Thrift
from gradfuse.compiler.backends.c.lowering import calls, conds  # noqa: F401  (they register their rules)
from gradfuse.compiler.backends.c.lowering.graphs import Lowering, Shared, require_types
from gradfuse.compiler.backends.c.lowering.tables import in_a_table
from gradfuse.compiler.backends.c.memory import Memory
from gradfuse.compiler.backends.c.places import Buffer, Role
from gradfuse.compiler.backends.c.steps import Callback, Step, walk
from gradfuse.compiler.ir import Graph


@dataclass
class Schedule:
    arguments: list[Buffer]
    results: list[Buffer]
    steps: list[Step]
    shared: Shared
    memory: Memory

    @property
    def callbacks(self) -> list[Callback]:
        return [step for step in walk(self.steps) if isinstance(step, Callback)]


def schedule(graph: Graph, thrift: Thrift, callback_bytes: Callable[[Callback], int]) -> Schedule:
    require_types((*graph.inputs, *graph.outputs))
    arguments = [Buffer(node.type, node.name, Role.GIVEN) for node in graph.inputs]
    results = [Buffer(node.type, node.name, Role.RESULT) for node in graph.outputs]
    lowering = Lowering(Shared(bool(thrift), in_a_table), graph, arguments)
    lowering.run(list(zip(graph.outputs, results)))
    if not thrift and any(node.checkpoint for node in graph.walk()):  # moving steps about would undo a checkpoint
        thrift = Thrift.IN_ORDER
    steps = regions.gather(nests.drop_stores(nests.join(lowering.steps, bool(thrift))), thrift)
    return Schedule(arguments, results, steps, lowering.shared, Memory(steps, len(results), callback_bytes))


def within(graph: Graph, budget: int | None, callback_bytes: Callable[[Callback], int]) -> Schedule:
    """The quickest that meets the budget, or else the leanest."""
    found = []
    for thrift in [Thrift.NONE] if budget is None else [Thrift.IN_ORDER, Thrift.ONE_TASK]:
        found.append(schedule(graph, thrift, callback_bytes))
        if not any(region.sums for region in found[-1].memory.scratch) or found[-1].memory.peak_bytes <= (budget or 0):
            break
    return min(found, key=lambda one: one.memory.peak_bytes)
