"""One trace of a function, compiled and loaded."""

from __future__ import annotations

import bisect
import contextlib
import functools
import numbers
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradfuse.compiler import pipeline, tuning
from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy.module import Module
from gradfuse.compiler.backends.signatures import why_no_gradient
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Graph, context, sizes
from gradfuse.compiler.ops.basic import GUARD, PathError
from gradfuse.compiler.ops.control.deferred import SOLVER_STEPS
from gradfuse.compiler.ops.devices import AVERAGING
from gradfuse.compiler.origin import Origin
from gradfuse.compiler.passes.memory.budget import parse_bytes
from gradfuse.compiler.passes.memory.limits import STEP_LIMITS
from gradfuse.compiler.solvers.expansion import has_solvers
from gradfuse.compiler.tracing import attempts
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.flow.staging import Staging
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.compiler.tracing.program import ArgNums, Program, listed_argnums, name_of, trace_program
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import forks, kept_source, modules, progress, tensors
from gradfuse.runtime.stats import summarise

T = TypeVar("T")

MAX_PATHS = 8  # through one function's decisions; further ones run eagerly
_WRITTEN_LATER = {"value", "value_and_grad", "grad", "forward", "backward", "_numpy_value", "_numpy_value_and_grad"}
C_FUNCTIONS = "_c_value", "_c_value_and_grad", "_c_forward", "_c_backward"  # those that a native module may have


@dataclass(frozen=True)
class Options:
    argnums: ArgNums = 0
    has_aux: bool = False
    backend: str = "numpy"
    memory_budget: int | str | None = None
    optimize: bool = True
    max_sizes: Mapping[str, int] | None = None
    max_nodes: int = MAX_NODES
    device: str | None = None
    autocast: str | None = None
    all_reduce: bool = False

    def __post_init__(self) -> None:
        if self.backend not in ("numpy", "native", "torch"):
            raise GradfuseError(f"there is no backend {self.backend!r}", 'Use "numpy", "native" or "torch".')
        tensors.require_options(self.backend, self.device, self.autocast, self.all_reduce)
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
    token = sizes.BOUNDS.set(bounds)
    try:
        with forks.collector_paused():
            yield
    finally:
        sizes.BOUNDS.reset(token)


def _require_bounds(program: Program, options: Options, bounds: dict[str, int]) -> set[str]:
    """Returns the numbers of steps that a budget must allow for, and that nothing bounds."""
    named = sizes.names_in(tuple(node.shape for node in program.graph.inputs))
    if unknown := sorted(set(options.max_sizes or ()) - named):
        raise GradfuseError(f"max_sizes has {unknown[0]!r}, which no gf.spec names", "Check the name.", program.place)
    if options.memory_budget is None:
        return set()
    if missing := sorted(named - bounds.keys()):
        raise GradfuseError(
            f"a memory budget needs an upper bound for the size {' and for '.join(missing)}",
            f'Pass max_sizes={{"{missing[0]}": 4096}}, say, or --max-size {missing[0]}=4096.',
            program.place,
        )
    unbounded = {name for node in program.graph.walk() for name in node.op.counted(node)} - bounds.keys()
    unbounded |= {SOLVER_STEPS} if has_solvers(program.graph) else set()
    for node in program.graph.nodes:
        if node.found_sizes() - bounds.keys() - unbounded:
            cause = "a memory budget cannot be met where the size of a result has no upper bound"
            raise GradfuseError(cause, "Compute this outside the function, and pass it in.", node.origin)
    return unbounded


def _with_most_steps(lowered: Callable[[int], pipeline.Output], solves: bool) -> pipeline.Output:
    """For loops of any length if checkpoints make that fit the budget, and else for the longest that do fit."""

    def overruns(most: int) -> bool:
        with contextlib.suppress(pipeline.BudgetError):
            lowered(most)
            return False
        return True

    with contextlib.suppress(pipeline.BudgetError):
        return lowered(tuning.UNKNOWN_STEPS)
    lowered(STEP_LIMITS[0])
    most = STEP_LIMITS[bisect.bisect(STEP_LIMITS, False, 1, key=overruns) - 1]
    # An ODE's list of steps would else take the room that its checkpoints need.
    return lowered(min(most, max(most // 4, tuning.AMPLE_SOLVER_STEPS)) if solves else most)


def _user_lines(program: Program) -> set[Origin]:
    found = {program.place, *(marks.origin for marks in program.loops), *(node.origin for node in program.graph.walk())}
    return {origin for origin in found if origin.file}


class Variant:
    _watching = False
    _pipeline: Callable[..., pipeline.Pipeline] | None = None  # which a pickle does not have
    backend = ""  # which an older pickle does not have
    draws = False  # it draws random numbers in each call
    keywords: tuple[str, ...] = ()  # the last parameters, which the function is given by name
    inner_checks: frozenset[str] = frozenset()  # the messages of the guards inside its loops and arms

    def __init__(
        self,
        fn: Callable[..., Nested],
        args: Sequence[Nested],
        kwargs: dict[str, Nested],
        options: Options,
        watch: Watch,
        observe: pipeline.Observer | None = None,
    ) -> None:
        self.keywords, self.backend = tuple(kwargs), options.backend
        with progress.compiling(name_of(fn), "tracing"):
            generate = functools.partial(self._generate, fn, args, kwargs, options, watch, observe)
            attempts.attempted(generate, watch, progress.stage)
            progress.stage("loading the module")
            self.module = self._execute(whole=self._whole is None)
            self._build("value" if self.no_gradient else "value_and_grad")
            if options.memory_budget is not None:  # a build takes memory that the budget does not cover
                self._build("backward")

    def _generate(
        self,
        fn: Callable[..., Nested],
        args: Sequence[Nested],
        kwargs: dict[str, Nested],
        options: Options,
        watch: Watch,
        observe: pipeline.Observer | None,
        staging: Staging,
    ) -> None:
        nodes: dict[str, int] = {}
        bounds = {name: int(bound) for name, bound in (options.max_sizes or {}).items()}

        def count(name: str, graph: Graph) -> None:
            nodes[name] = len(graph)
            unrolled = "".join(f", the loop at {place.label} unrolled" for place, _ in staging.unrolled[-1:])
            progress.stage(f"running the passes, {len(graph):,} nodes after {name}{unrolled}")
            if observe is not None:
                observe(name, graph)

        with _compiling(bounds):
            token = AVERAGING.set(options.all_reduce and options.argnums is None)
            try:
                program = trace_program(
                    fn, args, kwargs, options.argnums, options.has_aux, watch, options.max_nodes, staging
                )
            finally:
                AVERAGING.reset(token)
            unbounded = _require_bounds(program, options, bounds)
            budget = None if options.memory_budget is None else parse_bytes(options.memory_budget)

            def lowered(most: int) -> pipeline.Output:
                bounds.update(dict.fromkeys(unbounded, most))
                limits = dict.fromkeys(unbounded, most) if most < tuning.UNKNOWN_STEPS else {}
                self._pipeline = functools.partial(pipeline.Pipeline, program, options.optimize, budget, limits=limits)
                passes = self._pipeline(count)
                if options.backend == "torch":
                    return passes.torch(bounds, str(options.device or "cpu"), options.autocast, options.all_reduce)
                return passes.native(bounds) if options.backend == "native" else passes.numpy(bounds)

            graphs, self._text, whole = (
                _with_most_steps(lowered, SOLVER_STEPS in unbounded) if unbounded else lowered(tuning.UNKNOWN_STEPS)
            )
            self.graph = graphs.main
            self.graphs: Graphs | None = graphs
            self.stats = summarise(
                graphs, self._text, nodes, attempts.guards(program.graph, staging), attempts.unrolled(staging)
            )
        self._whole, self._bounds = whole, bounds
        self.watch: Watch | None = watch
        inner = (node for outer in program.graph.nodes for body in outer.bodies for node in body.walk())
        self.inner_checks = frozenset(node.params["message"] for node in inner if node.op is GUARD)
        self.name, self.place, self.parameters = program.name, program.place, [a.name for a in program.arguments]
        self.draws = bool(program.streams)
        self.single = any(node.dtype.char in "efF" for node in program.graph.nodes)
        self.no_gradient = "" if graphs.value_and_grad else why_no_gradient(program)
        self.patterns = [(path, tree.cls) for path, tree in program.value.walk("result") if tree.kind == "sparse"]
        self.user_lines = _user_lines(program)  # in full, whereas the module's comments leave out the folders

    @property
    def text(self) -> Module:
        """The whole module. Its other functions are compiled only when one is first called, or this is asked for."""
        if (whole := self._whole) is not None:
            with (
                progress.compiling(self.name, "writing the other functions"),
                _compiling(self._bounds),
                context.untraced(),
            ):
                self._text = whole()
            vars(self.module).update(vars(self._execute(whole=True)))
            if self._watching:
                self.watch_arguments()
            self._whole = None
        return self._text

    def lowered(self, finish: Callable[[pipeline.Pipeline, dict[str, int]], T]) -> T:
        """Take the same trace through the passes again, for another target."""
        if self._pipeline is None:
            raise GradfuseError("an unpickled function does not have its trace", "Compile the plain function again.")
        with progress.compiling(self.name, "exporting"), _compiling(bounds := dict(self._bounds)), context.untraced():
            return finish(self._pipeline(), bounds)

    def watch_arguments(self) -> None:
        """Make each call fail as a guard does, once an object among the arguments holds other values."""
        if (watch := self.watch) is None or not watch.reads_arguments:
            return

        def checked(function: Callable[..., Nested], /, *args: Nested, **kwargs: Nested) -> Nested:
            given = (*args, *(kwargs.get(name) for name in self.parameters[len(args) :]))
            if changed := watch.changed(True, given):
                raise PathError(f"{changed.label} is compiled in, and has changed since gf.compile")
            return function(*args, **kwargs)

        self._watching = True
        for name in "value", "value_and_grad", "forward":
            if hasattr(self.module, name):
                setattr(self.module, name, functools.partial(checked, getattr(self.module, name)))

    def _when_whole(self, name: str, /, *args: Nested, **kwargs: Nested) -> Nested:
        self.text  # noqa: B018
        return getattr(self.module, name)(*args, **kwargs)

    def _execute(self, whole: bool) -> types.ModuleType:
        text = self._text
        module = modules.execute(text.source, text.stored, text.live, c_source=text.c_source)
        kept_source.expire_with(module)
        for name in () if whole else _WRITTEN_LATER - vars(module).keys():
            setattr(module, name, functools.partial(self._when_whole, name))
        for name in C_FUNCTIONS if progress.is_shown() else ():
            if hasattr(module, name):
                setattr(module, name, self._showing_build(getattr(module, name)))
        return module

    def _showing_build(self, stand_in: Nested) -> Callable[..., Nested]:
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

    def value(self, args: Sequence[Nested]) -> Nested:
        return self.module.value(*args)

    def value_and_grad(self, args: Sequence[Nested]) -> Nested:
        self.require_gradient()
        return self.module.value_and_grad(*args)

    def __getstate__(self) -> dict[str, object]:
        state = {
            "text": self.text,
            **vars(self),
            "module": None,
            "watch": None,
            "graphs": None,
            "graph": str(self.graph),
        }
        return {key: value for key, value in state.items() if key[0] != "_"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _text=state["text"], _whole=None)
        self.module = self._execute(whole=True)
