"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gradfuse.compiler import adjoint, loop_adjoint  # noqa: F401  (loop_adjoint registers its rule)
from gradfuse.compiler.budget import Fitter
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.passes import halves
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks, fold
from gradfuse.compiler.passes.fuse import fuse
from gradfuse.compiler.passes.layout import layout
from gradfuse.compiler.passes.loops import has_loops, in_bodies, merge_loops, tidy_loops
from gradfuse.compiler.passes.regions import recompute_regions
from gradfuse.compiler.passes.regroup import regroup
from gradfuse.compiler.passes.relax import relax
from gradfuse.compiler.passes.roll import roll
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.program import Program

Observer = Callable[[str, Graph], None]
Pass = Callable[[Graph], Graph]

_ALWAYS = frozenset({"merge", "unmark", "dce", "regions"})  # `optimize=False` runs only these


def _tidy(*steps: Pass) -> Pass:
    def run(graph: Graph) -> Graph:
        for step in steps:
            result = step(graph)
            graph = graph if result is graph else dce(cse(result))
        return graph

    return run


def _loops(final: bool, batch: bool) -> Pass:
    """Twice, since what moves out of a loop may then fold, and go back in as a constant."""
    steps = [partial(tidy_loops, final=final, batch=batch), partial(simplify, final=final)] * 2
    return lambda graph: _tidy(*steps)(graph) if has_loops(graph) else graph


def before_adjoint(batch: bool) -> dict[str, Pass]:
    return {
        "prepare": _tidy(cse, partial(simplify, final=False), _loops(False, batch)),
        "stabilise": in_bodies(stabilise),
    }


def after_adjoint(batch: bool) -> dict[str, Pass]:
    return {
        "merge": merge_loops,
        "unmark": in_bodies(drop_marks),
        "fold": fold,
        "simplify": simplify,
        "cse": cse,
        "dce": in_bodies(dce),
        "loops": _loops(True, batch),
    }


def for_speed(doubtful: set[int] | None = None) -> dict[str, Pass]:
    """With `doubtful`, passes may also risk a NaN in an output, which they then add to that set."""
    risky: dict[str, Pass] = {} if doubtful is None else {"relax": partial(relax, doubtful=doubtful)}
    return risky | {
        "regroup": _tidy(partial(regroup, doubtful=doubtful)),
        "layout": in_bodies(_tidy(layout)),
        "regions": recompute_regions,
    }


@dataclass
class Graphs:
    """What each function of the module computes."""

    value: Graph
    value_and_grad: Graph | None = None  # if the value is one real scalar
    halves: tuple[Graph, Graph] | None = None  # `forward` and `backward`
    doubtful: set[int] = field(default_factory=set)  # outputs of `value_and_grad` that need a finiteness test
    disconnected: list[str] = field(default_factory=list)
    budgeted: bool = False  # then `forward` saves only the arguments, and `backward` starts again from them


def _graphs(program: Program, traced: Graph, optimize: bool, batch: bool, budgeted: bool, observe: Observer) -> Graphs:
    def run(graph: Graph, passes: dict[str, Pass], shown: bool = False) -> Graph:
        for name, step in passes.items():
            if optimize or name in _ALWAYS:
                graph = step(graph)
                if shown:
                    observe(name, graph)
        return graph

    values = traced.outputs[: len(program.value.paths())]
    scalar = program.value.kind == "leaf" and not values[0].ndim and values[0].dtype.kind == "f"
    fused = scalar and program.argnums is not None
    primal = run(traced, before_adjoint(batch), shown=True)
    graphs = Graphs(run(primal, after_adjoint(batch) | for_speed(), shown=not fused), budgeted=budgeted)
    if program.argnums is None:
        return graphs

    sources = [node for argument in program.differentiated for node in argument.leaves]
    seeds = {i: INPUT.new(node.type) for i, node in enumerate(values) if node.type.inexact}
    whole, connected = adjoint.differentiate(primal, sources, dict(seeds))
    paths = [path for argument in program.differentiated for path in argument.tree.paths(argument.name)]
    graphs.disconnected = [path for path, reached in zip(paths, connected) if not reached]
    if budgeted:
        value, whole = graphs.value, Graph(whole.inputs, whole.nodes, whole.outputs[len(primal.outputs) :])
        first = Graph(value.inputs, value.nodes, value.outputs + value.inputs)
        graphs.halves = first, run(whole, after_adjoint(batch) | for_speed())
    else:
        whole = recompute_regions(run(whole, after_adjoint(batch)))
        first, second = halves.split(whole, len(primal.inputs), len(primal.outputs))
        graphs.halves = run(first, for_speed()), run(second, for_speed())
    if fused:
        whole, _ = adjoint.differentiate(primal, sources, {0: None})
        observe("adjoint", whole)
        graphs.value_and_grad = run(whole, after_adjoint(batch) | for_speed(graphs.doubtful), shown=True)
    return graphs


def lower(program: Program, optimize: bool, budget: int | None, observe: Observer) -> Graphs:
    """`observe` sees the main function's graph after each pass."""
    observe("trace", program.graph)
    traced = roll(program.graph, program.loops) if optimize else program.graph
    traced = merge_loops(traced)
    if optimize:
        observe("roll", traced)
    graphs = _graphs(program, traced, optimize, True, budget is not None, observe)
    fused: Pass = in_bodies(fuse) if optimize else lambda graph: graph
    if budget is None:
        graphs.value, graphs.value_and_grad = (
            fused(graphs.value),
            graphs.value_and_grad and fused(graphs.value_and_grad),
        )
        graphs.halves = graphs.halves and (fused(graphs.halves[0]), fused(graphs.halves[1]))
        if optimize:
            observe("fuse", graphs.value_and_grad or graphs.value)
        return graphs

    lean = _graphs(program, traced, optimize, False, True, lambda *_: None) if has_loops(traced) else graphs
    graphs.doubtful |= lean.doubtful
    forms = [(graphs.halves[1], lean.halves[1]) if graphs.halves and lean.halves else (graphs.value, lean.value)]
    if graphs.value_and_grad is not None and lean.value_and_grad is not None:
        forms.append((graphs.value_and_grad, lean.value_and_grad))
    fitters = [Fitter(quick, slim, optimize) for quick, slim in forms]
    fitted = [graph for fitter in fitters if (graph := fitter.fit(budget)) is not None]
    if len(fitted) < len(fitters):
        smallest = max(fitter.peak(fitter.smallest) for fitter in fitters)
        raise GradfuseError(
            f"a memory budget of {budget} bytes cannot be met; the smallest that can is {smallest} bytes",
            "Raise the budget, or work on smaller batches.",
            program.place,
        )
    graphs.value = fused(lean.value) if graphs.halves else fitted[0]
    graphs.halves = lean.halves and (fused(lean.halves[0]), fitted[0])
    graphs.value_and_grad = graphs.value_and_grad and fitted[-1]
    observe("checkpoints", fitted[-1])
    return graphs
