"""One trace of a function, compiled and loaded."""

from __future__ import annotations

import contextlib
import gc
import numbers
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradfuse.compiler import pipeline
from gradfuse.compiler.backends.c import module as native
from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy import module as codegen
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Graph, sizes
from gradfuse.compiler.ops.control.loop import binds
from gradfuse.compiler.origin import Origin
from gradfuse.compiler.passes.memory.budget import parse_bytes
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.program import Program, listed_argnums, name_of, trace_program
from gradfuse.compiler.tracing.trace import MAX_NODES
from gradfuse.runtime import modules, progress
from gradfuse.runtime.stats import summarise

MAX_PATHS = 8  # through one function's decisions; further ones run eagerly
C_FUNCTIONS = "_c_value", "_c_value_and_grad", "_c_forward", "_c_backward"  # those that a native module may have


def warn_eager(name: str) -> None:
    warnings.warn(
        f"{name} has taken more than {MAX_PATHS} paths through its decisions, so further ones run eagerly, "
        "which is slow; use np.where in place of `if` on computed values",
        RuntimeWarning,
        stacklevel=4,
    )


@dataclass(frozen=True)
class Options:
    argnums: Any = 0
    has_aux: bool = False
    backend: str = "numpy"
    memory_budget: int | str | None = None
    optimize: bool = True
    max_sizes: Mapping[str, int] | None = None
    max_nodes: int = MAX_NODES

    def __post_init__(self) -> None:
        if self.backend not in ("numpy", "native"):
            raise GradfuseError(f"there is no backend {self.backend!r}", 'Use backend="numpy" or backend="native".')
        if self.argnums is not None:
            listed_argnums(self.argnums)
        if self.memory_budget is not None:
            parse_bytes(self.memory_budget)
        if not isinstance(self.max_sizes or {}, Mapping):
            raise BadTypeError(f"max_sizes must be a dict, not {self.max_sizes!r}", 'Write max_sizes={"n": 4096}.')
        for name, value in [("max_nodes", self.max_nodes), *(self.max_sizes or {}).items()]:
            if not isinstance(value, numbers.Integral) or value < 1:
                raise BadTypeError(f"{name} must be given a positive whole number, not {value!r}")


@contextlib.contextmanager
def _compiling(bounds: dict[str, int]) -> Iterator[None]:
    # Graphs have no cycles, and the collector would only walk the growing one again and again.
    token, collecting = sizes.BOUNDS.set(bounds), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        sizes.BOUNDS.reset(token)
        if collecting:
            gc.enable()


def _require_bounds(program: Program, options: Options, bounds: dict[str, int]) -> None:
    named = sizes.names_in(tuple(node.shape for node in program.graph.inputs))
    if unknown := sorted(set(options.max_sizes or ()) - named):
        raise GradfuseError(f"max_sizes has {unknown[0]!r}, which no gf.spec names", "Check the name.", program.place)
    if options.memory_budget is None:
        return
    if missing := sorted(named - bounds.keys()):
        raise GradfuseError(
            f"a memory budget needs an upper bound for the size {' and for '.join(missing)}",
            f'Pass max_sizes={{"{missing[0]}": 4096}}, say, or --max-size {missing[0]}=4096.',
            program.place,
        )
    for node in program.graph.nodes:
        if node.op.pinned(node) and binds(node) - bounds.keys():
            cause = "a memory budget cannot be met where the size of a result has no upper bound"
            raise GradfuseError(cause, "Compute this outside the function, and pass it in.", node.origin)


def _user_lines(program: Program) -> set[Origin]:
    found, graphs = {program.place, *(marks.origin for marks in program.loops)}, [program.graph]
    while graphs:
        for node in graphs.pop().nodes:
            found.add(node.origin)
            if "body" in node.params:
                graphs.append(node.params["body"])
    return {Origin(*origin[:3]) for origin in found if origin.file}


class Variant:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        watch: Watch,
        observe: pipeline.Observer | None = None,
    ) -> None:
        with progress.compiling(name_of(fn), "tracing"):
            self._generate(fn, args, kwargs, options, watch, observe)
            progress.stage("loading the module")
            self.module = self._execute()
            self._build("value" if self.no_gradient else "value_and_grad")
            if options.memory_budget is not None:  # a build takes memory that the budget does not cover
                self._build("backward")

    def _generate(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        watch: Watch,
        observe: pipeline.Observer | None,
    ) -> None:
        nodes: dict[str, int] = {}
        bounds = {name: int(bound) for name, bound in (options.max_sizes or {}).items()}

        def count(name: str, graph: Graph) -> None:
            nodes[name] = len(graph)
            progress.stage(f"running the passes, {len(graph):,} nodes after {name}")
            if observe is not None:
                observe(name, graph)

        with _compiling(bounds):
            program = trace_program(fn, args, kwargs, options.argnums, options.has_aux, watch, options.max_nodes)
            _require_bounds(program, options, bounds)
            budget = None if options.memory_budget is None else parse_bytes(options.memory_budget)
            passes = pipeline.Pipeline(program, options.optimize, budget, count)
            if options.backend == "native":
                self.text, graphs = native.generate(program, passes, bounds, budget, count)
            else:
                graphs = passes.lower(pipeline.NUMPY, count)
                self.text = codegen.generate(program, graphs, bounds)
            self.graph = graphs.main
            self.graphs: Graphs | None = graphs
            main = graphs.halves[1] if graphs.halves and graphs.budgeted and not graphs.value_and_grad else self.graph
            self.stats = summarise(main, graphs.value, self.text, graphs.disconnected, nodes)
        self.watch: Watch | None = watch
        self.name, self.place, self.parameters = program.name, program.place, [a.name for a in program.arguments]
        self.single = any(node.dtype.char in "efF" for node in program.graph.nodes)
        self.no_gradient = "" if graphs.value_and_grad else codegen.why_no_gradient(program)
        self.user_lines = _user_lines(program)  # in full, whereas the module's comments leave out the folders

    def _execute(self) -> types.ModuleType:
        module = modules.execute(self.text.source, self.text.stored, self.text.live, c_source=self.text.c_source)
        for name in C_FUNCTIONS if progress.is_shown() else ():
            if hasattr(module, name):
                setattr(module, name, self._showing_build(getattr(module, name)))
        return module

    def _showing_build(self, stand_in: Any) -> Callable[..., Any]:
        """A C function's stand-in, which builds it on the first call and then gives way to it."""
        first_call = progress.compiling(self.name, "building C")(stand_in)
        vars(first_call)["build"] = progress.compiling(self.name, "building C")(stand_in.build)
        return first_call  # type: ignore[no-any-return]

    def _build(self, name: str) -> None:
        """Build the main function now, so that a missing compiler is an error. The others wait for their first call."""
        try:
            if hasattr(self.module, f"_c_{name}"):
                getattr(self.module, f"_c_{name}").build()
        except OSError as error:
            raise GradfuseError(str(error), origin=self.place) from None

    def require_gradient(self) -> None:
        if self.no_gradient:
            raise BadTypeError(self.no_gradient, origin=self.place)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": None, "watch": None, "graphs": None, "graph": str(self.graph)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.module = self._execute()
