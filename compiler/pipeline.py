"""The stages, in order: from a traced program, through the passes, to a module's text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gradfuse.compiler import (
    library,  # noqa: F401  (it fills the table that tracing reads)
    tuning,
)
from gradfuse.compiler.autodiff import adjoint, fission
from gradfuse.compiler.autodiff.taping import Taping
from gradfuse.compiler.backends.c import module as c_module
from gradfuse.compiler.backends.c import support
from gradfuse.compiler.backends.c.lowering.rewriting import rewritten_for_c
from gradfuse.compiler.backends.c.portable import files
from gradfuse.compiler.backends.graphs import Graphs, Halves
from gradfuse.compiler.backends.numpy import module as numpy_module
from gradfuse.compiler.backends.numpy.module import Module
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, Pass
from gradfuse.compiler.ops.activity import active_inputs
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.devices import AVERAGE
from gradfuse.compiler.passes import halves
from gradfuse.compiler.passes.autocast import autocast
from gradfuse.compiler.passes.buckets import bucketed, with_averages
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks, fold
from gradfuse.compiler.passes.fuse import fuse
from gradfuse.compiler.passes.kinks import two_sided
from gradfuse.compiler.passes.layout import layout
from gradfuse.compiler.passes.loops.counting import counted
from gradfuse.compiler.passes.loops.draws import draw_ahead
from gradfuse.compiler.passes.loops.roll import roll
from gradfuse.compiler.passes.loops.snapshots import count_known_masks, keep_snapshots
from gradfuse.compiler.passes.loops.tapes import thin_tapes
from gradfuse.compiler.passes.loops.tidy import has_loops, merge_loops, tidy_loops
from gradfuse.compiler.passes.memory.budget import Fitter
from gradfuse.compiler.passes.memory.limits import limited
from gradfuse.compiler.passes.memory.recompute import recompute_checkpointed
from gradfuse.compiler.passes.outer import join_outer_products
from gradfuse.compiler.passes.regroup import regroup
from gradfuse.compiler.passes.relax import relax
from gradfuse.compiler.passes.signs import free_signs
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.passes.stabilise import stabilise
from gradfuse.compiler.passes.subjects import describe
from gradfuse.compiler.passes.transposes import sink_transposes
from gradfuse.compiler.solvers.expansion import Expansion, has_solvers
from gradfuse.compiler.tracing.program import Program

Observer = Callable[[str, Graph], None]

_ALWAYS = frozenset({"merge", "unmark", "dce", "solvers", "rewrite", "recompute"})  # `optimize=False` runs only these


def _tidy(*steps: Pass) -> Pass:
    def run(graph: Graph) -> Graph:
        for step in steps:
            result = step(graph)
            graph = graph if result is graph else cse(dce(result))
        return graph

    return run


def _everywhere(step: Pass) -> Pass:
    return lambda graph: graph.everywhere(step)


def _loops(final: bool, batch: bool) -> Pass:
    """Twice, since what moves out of a loop may then fold, and go back in as a constant."""
    steps = [partial(tidy_loops, final=final, batch=batch), partial(simplify, final=final)] * 2
    return lambda graph: _tidy(*steps)(graph) if has_loops(graph) else graph


def _spread(graph: Graph, policy: fission.Policy) -> Graph:
    """From the innermost loop out, since what one leaves may move out of the next."""

    def step(part: Graph) -> Graph:
        if not has_loops(part):
            return part
        tidy = _loops(False, True)
        return _tidy(tidy, partial(fission.spread, policy=policy), partial(simplify, final=False), tidy)(part)

    return count_known_masks(graph.everywhere(step, into=lambda op: op in (SCAN, COND)))


def before_adjoint(batch: bool) -> dict[str, Pass]:
    return {
        "prepare": lambda graph: _tidy(partial(simplify, final=False), _loops(False, batch), _everywhere(free_signs))(
            cse(dce(graph.everywhere(draw_ahead) if batch and has_loops(graph) else graph)).everywhere(keep_snapshots)
        ),
        "stabilise": _everywhere(stabilise),
    }


def after_adjoint(batch: bool) -> dict[str, Pass]:
    return {
        "merge": merge_loops,
        "unmark": _everywhere(drop_marks),
        "fold": _everywhere(fold),
        "simplify": _everywhere(simplify),
        "cse": _everywhere(cse),
        "dce": _everywhere(dce),
        "loops": _loops(True, batch),
    }


def for_numpy(doubtful: set[int] | None) -> dict[str, Pass]:
    """With `doubtful`, passes may also risk a NaN in an output, which they then add to that set."""
    risky: dict[str, Pass] = {} if doubtful is None else {"relax": partial(relax, doubtful=doubtful)}
    return risky | {
        "regroup": _tidy(partial(regroup, doubtful=doubtful), join_outer_products),
        "layout": _everywhere(_tidy(layout)),
        "recompute": recompute_checkpointed,
    }


def for_c(doubtful: set[int] | None) -> dict[str, Pass]:
    """In C an absorbing product costs little and a pass over memory is fused away, so nothing is risked."""
    return {
        "rewrite": rewritten_for_c,
        "tapes": _tidy(thin_tapes, _loops(True, False)),
        "layout": _everywhere(_tidy(sink_transposes, partial(layout, short=tuning.C_SHORT_AXIS))),
        "recompute": recompute_checkpointed,
    }


def for_torch(doubtful: set[int] | None) -> dict[str, Pass]:
    """A test for NaN would wait for the device, and moving a factor past a product would undo a loss's scaling."""
    return {"outer": _tidy(join_outer_products), "recompute": recompute_checkpointed}


class Target(NamedTuple):
    """What differs between the back ends: the last passes, the fusion of graphs, and the memory that code holds."""

    passes: Callable[[set[int] | None], dict[str, Pass]]
    fuse: Callable[[Graph, int], Graph] | None
    peak_bytes: Callable[[Graph], int]
    thin: bool = False  # a loop's steps are quick, and arithmetic costs less than a tape
    own_solvers: bool = False  # and so those of our solvers are quicker than SciPy's
    binding: bool = True  # a budget that it cannot meet is an error


NUMPY = Target(for_numpy, lambda graph, shrink: graph.everywhere(partial(fuse, shrink=shrink)), numpy_module.peak_bytes)
NATIVE = Target(for_c, None, c_module.peak_bytes, thin=True, own_solvers=True)


class BudgetError(GradfuseError):
    """A memory budget that no schedule meets."""

    smallest = 0


class Output(NamedTuple):
    """If `module` has only its main function, `whole` writes all of it."""

    graphs: Graphs
    module: Module
    whole: Callable[[], Module] | None = None


def _unobserved(name: str, graph: Graph) -> None:
    pass


class Pipeline:
    """Runs the passes that the back ends share. `observe` sees the main function's graph after each."""

    def __init__(
        self,
        program: Program,
        optimize: bool,
        budget: int | None,
        observe: Observer = _unobserved,
        limits: dict[str, int] | None = None,
    ) -> None:
        self._program, self._optimize, self._budget, self._observe = program, optimize, budget, observe
        self._limits = limits or {}
        observe("trace", program.graph)
        traced = describe(merge_loops(roll(program.graph, program.loops) if optimize else program.graph))
        if optimize:
            observe("roll", traced)
        if limits:
            traced = traced.everywhere(partial(limited, limits=limits))
        self._traced, self._primals = traced, {True: self._run(traced, before_adjoint(True), observe)}
        # Batching a loop's steps trades memory for time.
        if budget is not None and has_loops(traced):
            self._primals[False] = self._run(traced, before_adjoint(False)).everywhere(counted)
        self._graphs: dict[tuple[bool, bool], Graphs] = {}

    def _run(self, graph: Graph, passes: dict[str, Pass], observe: Observer = _unobserved) -> Graph:
        for name, step in passes.items():
            if self._optimize or name in _ALWAYS:
                graph = step(graph)
                observe(name, graph)
        return graph

    def _shared(self, target: Target, batch: bool, observe: Observer) -> Graphs:
        """The graphs before a back end's own passes. Only loops and long graphs are treated differently for each."""
        primal = self._primals[batch]
        key = batch, target.thin and (has_loops(primal) or len(primal) > tuning.C_LONGEST_GRAPH // 8)
        if key not in self._graphs:
            self._graphs[key] = self._differentiated(key[1], batch, observe)
        return self._graphs[key]

    def _differentiated(self, thin: bool, batch: bool, observe: Observer) -> Graphs:
        program, passes, budgeted = self._program, after_adjoint(batch), self._budget is not None
        values, taping = self._traced.outputs[: len(program.value.paths())], Taping(not budgeted, thin)
        scalar = program.value.kind == "leaf" and not values[0].ndim and values[0].dtype.kind == "f"
        fused = scalar and program.argnums is not None
        primal = self._primals[batch]
        if batch and has_loops(primal):
            primal = self._run(primal, {"spread": partial(_spread, policy=fission.Policy(not thin))}, observe)
        sources = [node for argument in program.differentiated for node in argument.leaves]
        primal = primal.everywhere(partial(two_sided, moving=active_inputs(primal, sources)))
        paths = [path for argument in program.differentiated for path in argument.tree.paths(argument.name)]

        def rest() -> tuple[Graph, Halves]:
            value = self._run(primal, passes, _unobserved if fused else observe)
            if program.argnums is None:
                return value, None
            seeds = {i: INPUT.new(node.type) for i, node in enumerate(values) if node.type.inexact}
            whole, connected = adjoint.differentiate(primal, sources, dict(seeds), taping)
            graphs.disconnected[:] = [path for path, reached in zip(paths, connected) if not reached]
            # Boxes do not outlive a call, and a table would need code of its own for each value that it saved.
            if budgeted or any(x.op is BOX for x in whole.walk()) or (thin and len(whole) > tuning.C_LONGEST_GRAPH):
                second = self._run(Graph(whole.inputs, whole.nodes, whole.outputs[len(primal.outputs) :]), passes)
                return value, (Graph(value.inputs, value.nodes, value.outputs + value.inputs), second)
            whole = recompute_checkpointed(self._run(whole, passes))
            return value, halves.split(whole, len(primal.inputs), len(primal.outputs))

        graphs = Graphs(None, rest, budgeted=budgeted)
        if fused:
            whole, connected = adjoint.differentiate(primal, sources, {0: None}, taping)
            observe("adjoint", whole)
            graphs.disconnected[:] = [path for path, reached in zip(paths, connected) if not reached]
            graphs.value_and_grad = self._run(whole, passes, observe)
        else:
            graphs.rest()
        return graphs

    def _with_solvers(self, graph: Graph, target: Target) -> Graph:
        """After `forward` and `backward` have been split, since the back ends must agree on what passes between."""
        expansion, passes = Expansion(self._limits), after_adjoint(self._budget is None)
        while has_solvers(graph):  # tidied each time, so that only the results that are read are asked for
            graph = tidy_loops(
                expansion(graph, target.own_solvers).everywhere(cse).everywhere(dce), final=False, batch=False
            )
        return self._run(graph, passes)

    def _specialised(self, shared: Graphs, target: Target, doubtful: set[int], observe: Observer) -> Graphs:
        def step(graph: Graph) -> Graph:
            passes: dict[str, Pass] = {}
            passes |= {"solvers": partial(self._with_solvers, target=target)} if has_solvers(graph) else {}
            passes |= target.passes(doubtful if graph is shared.value_and_grad else None)
            return self._run(graph, passes, observe if graph is shared.main else _unobserved)

        return replace(shared.mapped(step), doubtful=doubtful)

    def _fitted(self, quick: Graphs, lean: Graphs, target: Target, budget: int) -> dict[Graph, Graph]:
        """The lean graphs that the budget is for, each with its form that fits."""
        forms = [(quick.halves[1], lean.halves[1]) if quick.halves and lean.halves else (quick.value, lean.value)]
        if quick.value_and_grad is not None and lean.value_and_grad is not None:
            forms.append((quick.value_and_grad, lean.value_and_grad))
        fitters = [
            Fitter(*pair, target.fuse if self._optimize else None, target.peak_bytes, target.fuse is None)
            for pair in forms
        ]
        fitted = {fitter.lean: graph for fitter in fitters if (graph := fitter.fit(budget)) is not None}
        if not target.binding:
            return {fitter.lean: fitted.get(fitter.lean) or fitter.smallest for fitter in fitters}
        if len(fitted) < len(fitters):
            smallest = max(fitter.peak(fitter.smallest) for fitter in fitters)
            error = BudgetError(
                f"a memory budget of {budget} bytes cannot be met; the smallest that can is {smallest} bytes",
                "Raise the budget, or work on smaller batches.",
                self._program.place,
            )
            error.smallest = smallest
            raise error
        return fitted

    def _lower(self, target: Target, observe: Observer) -> Graphs:
        """Run a back end's own passes."""
        doubtful: set[int] = set()
        quick = lean = self._specialised(self._shared(target, True, observe), target, doubtful, observe)
        if False in self._primals:
            lean = self._specialised(self._shared(target, False, _unobserved), target, doubtful, _unobserved)
        fitted = {} if self._budget is None else self._fitted(quick, lean, target, self._budget)
        fusion = target.fuse if self._optimize else None
        graphs = lean.mapped(lambda graph: fitted.get(graph) or (fusion(graph, 1) if fusion else graph))
        if fitted:
            observe("checkpoints", list(fitted.values())[-1])
        elif fusion:
            observe("fuse", graphs.main)
        return graphs

    def numpy(self, bounds: dict[str, int]) -> Output:
        graphs = self._lower(NUMPY, self._observe)
        generate = partial(numpy_module.generate, self._program, graphs, bounds)
        if graphs.value_and_grad is None or graphs.budgeted:  # compiling takes memory that a budget does not cover
            return Output(graphs, generate())
        return Output(graphs, generate(whole=False), generate)

    def torch(self, bounds: dict[str, int], device: str, narrow: str | None, all_reduce: bool) -> Output:
        from gradfuse.compiler.backends.torch import module as torch_module  # which imports PyTorch

        graphs = self._lower(Target(for_torch, lambda graph, shrink: graph, torch_module.peak_bytes), self._observe)
        if narrow:
            graphs = graphs.mapped(_everywhere(_tidy(partial(autocast, to=narrow))))
            self._observe("autocast", graphs.main)
        if all_reduce:
            value, whole, both = graphs.value, graphs.value_and_grad, graphs.halves
            whole = whole and with_averages(whole, len(value.outputs))
            both = both and (both[0], with_averages(both[1], 0))
            graphs = replace(graphs, value_and_grad=whole, rest=lambda: (value, both))
            if not any(node.op is AVERAGE for node in (both[1] if both else value).walk()):
                remedy = "Take a gradient with gf.grad or gf.value_and_grad, or leave all_reduce out."
                raise GradfuseError("there is no gradient for all_reduce to average", remedy, self._program.place)
            graphs = graphs.mapped(_everywhere(bucketed))
            self._observe("buckets", graphs.main)
        return Output(graphs, torch_module.generate(self._program, graphs, bounds, device, narrow))

    def exported(self, bounds: dict[str, int], name: str) -> files.Files:
        token = support.PORTABLE.set(True)
        try:
            return files.generate(self._program, self._lower(NATIVE, _unobserved), bounds, self._budget, name)
        finally:
            support.PORTABLE.reset(token)

    def native(self, bounds: dict[str, int], prebuilt: bool = False) -> Output:
        try:
            graphs = self._lower(NATIVE, self._observe)
        except BudgetError as in_c:
            try:
                fallback = self._lower(NUMPY, _unobserved)
            except BudgetError as in_numpy:
                raise min(in_c, in_numpy, key=lambda error: error.smallest) from None
            module = numpy_module.generate(self._program, fallback, bounds)
            module.numpy_calls = ("everything, because only the NumPy form meets the budget",)
            return Output(fallback, module)

        def whole() -> Module:
            # From the same adjoint, since one form's `backward` may be given what the other's `forward` saved.
            fallback = self._lower(NUMPY._replace(thin=NATIVE.thin, binding=False), _unobserved)
            return c_module.generate(self._program, graphs, fallback, bounds, self._budget, prebuilt)

        main = None if graphs.budgeted or prebuilt else c_module.generate_main(self._program, graphs, bounds)
        return Output(graphs, whole()) if main is None else Output(graphs, main, whole)
