"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gradfuse.compiler import adjoint
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.passes import halves
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks, fold
from gradfuse.compiler.passes.fuse import fuse
from gradfuse.compiler.passes.layout import layout
from gradfuse.compiler.passes.regroup import regroup
from gradfuse.compiler.passes.relax import relax
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.program import Program

Observer = Callable[[str, Graph], None]
Passes = dict[str, Callable[[Graph], Graph]]


def _tidy(step: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    def run(graph: Graph) -> Graph:
        result = step(graph)
        return graph if result is graph else dce(cse(result))

    return run


BEFORE_ADJOINT: Passes = {
    "prepare": lambda graph: _tidy(partial(simplify, final=False))(cse(graph)),
    "stabilise": stabilise,
}
AFTER_ADJOINT: Passes = {"unmark": drop_marks, "fold": fold, "simplify": simplify, "cse": cse, "dce": dce}


def for_speed(doubtful: set[int] | None = None) -> Passes:
    """With `doubtful`, passes may also risk a NaN in an output, which they then add to that set."""
    risky: Passes = {} if doubtful is None else {"relax": partial(relax, doubtful=doubtful)}
    return risky | {"regroup": _tidy(partial(regroup, doubtful=doubtful)), "layout": _tidy(layout), "fuse": fuse}


@dataclass
class Graphs:
    """What each function of the module computes."""

    value: Graph
    value_and_grad: Graph | None = None  # if the value is one real scalar
    halves: tuple[Graph, Graph] | None = None  # `forward` and `backward`
    doubtful: set[int] = field(default_factory=set)  # outputs of `value_and_grad` that need a finiteness test
    disconnected: list[str] = field(default_factory=list)


def lower(program: Program, optimize: bool, observe: Observer) -> Graphs:
    """`observe` sees the main function's graph after each pass."""

    def run(graph: Graph, passes: Passes, shown: bool = False) -> Graph:
        for name, step in passes.items():
            if optimize or name in ("unmark", "dce"):
                graph = step(graph)
                if shown:
                    observe(name, graph)
        return graph

    values = program.graph.outputs[: len(program.value.paths())]
    scalar = program.value.kind == "leaf" and not values[0].ndim and values[0].dtype.kind == "f"
    fused = scalar and program.argnums is not None
    observe("trace", program.graph)
    primal = run(program.graph, BEFORE_ADJOINT, shown=True)
    graphs = Graphs(run(primal, AFTER_ADJOINT | for_speed(), shown=not fused))
    if program.argnums is None:
        return graphs

    sources = [node for argument in program.differentiated for node in argument.leaves]
    seeds = {i: INPUT.new(node.type) for i, node in enumerate(values) if node.type.inexact}
    whole, connected = adjoint.differentiate(primal, sources, dict(seeds))
    paths = [path for argument in program.differentiated for path in argument.tree.paths(argument.name)]
    graphs.disconnected = [path for path, reached in zip(paths, connected) if not reached]
    first, second = halves.split(run(whole, AFTER_ADJOINT), len(primal.inputs), len(primal.outputs))
    graphs.halves = run(first, for_speed()), run(second, for_speed())
    if fused:
        whole, _ = adjoint.differentiate(primal, sources, {0: None})
        observe("adjoint", whole)
        graphs.value_and_grad = run(whole, AFTER_ADJOINT | for_speed(graphs.doubtful), shown=True)
    return graphs
