"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from gradfuse.compiler import adjoint
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.passes import halves
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks, fold
from gradfuse.compiler.program import Program

Observer = Callable[[str, Graph], None]


@dataclass
class Graphs:
    value: Graph
    value_and_grad: Graph | None = None
    halves: tuple[Graph, Graph] | None = None
    doubtful: list[bool] = field(default_factory=list)
    disconnected: list[str] = field(default_factory=list)


def lower(program: Program, optimize: bool, observe: Observer) -> Graphs:
    def finish(graph: Graph) -> Graph:
        return dce(cse(fold(drop_marks(graph)))) if optimize else dce(graph)

    primal = program.graph
    graphs = Graphs(finish(primal))
    if program.argnums is None:
        return graphs
    sources = [node for argument in program.differentiated for node in argument.leaves]
    values = primal.outputs[: len(program.value.paths())]
    seeds = {i: INPUT.new(node.type) for i, node in enumerate(values) if node.type.inexact}
    whole, _ = adjoint.differentiate(primal, sources, dict(seeds))
    graphs.halves = halves.split(finish(whole), len(primal.inputs), len(primal.outputs))
    if program.value.kind == "leaf" and not values[0].ndim and values[0].dtype.kind == "f":
        graphs.value_and_grad = finish(adjoint.differentiate(primal, sources, {0: None})[0])
    return graphs
