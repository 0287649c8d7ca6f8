"""A graph as fused steps with its memory laid out: all that is decided before C is written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.fusion import nests, regions
from gradfuse.compiler.backends.c.lowering import calls, conds  # noqa: F401  (they register their rules)
from gradfuse.compiler.backends.c.lowering.graphs import Lowering, Shared, UnsupportedError, require_types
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


def schedule(graph: Graph, frugal: bool, callback_bytes: Callable[[Callback], int]) -> Schedule:
    nodes = list(graph.walk())
    if len(nodes) > tuning.C_MOST_NODES:
        raise UnsupportedError(
            f"it has {len(nodes):,} operations, and C is written for at most {tuning.C_MOST_NODES:,}"
        )
    require_types((*graph.inputs, *graph.outputs))
    arguments = [Buffer(node.type, node.name, Role.GIVEN) for node in graph.inputs]
    results = [Buffer(node.type, node.name, Role.RESULT) for node in graph.outputs]
    lowering = Lowering(Shared(frugal), graph, arguments)
    lowering.run(list(zip(graph.outputs, results)))
    in_order = frugal or any(node.checkpoint for node in nodes)  # moving steps about would undo a checkpoint
    steps = regions.gather(nests.drop_stores(nests.join(lowering.steps, in_order)), in_order)
    return Schedule(arguments, results, steps, lowering.shared, Memory(steps, len(results), callback_bytes))
