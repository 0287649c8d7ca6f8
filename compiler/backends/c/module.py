"""A native module: the NumPy module, with each function calling its C form first."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from gradfuse.compiler.backends.c import runtime, schedules
from gradfuse.compiler.backends.c.building import loading, wheels
from gradfuse.compiler.backends.c.lowering.graphs import UnsupportedError
from gradfuse.compiler.backends.c.schedules import Schedule
from gradfuse.compiler.backends.c.steps import Callback
from gradfuse.compiler.backends.c.writing import functions
from gradfuse.compiler.backends.c.writing.source import Entry, c_source
from gradfuse.compiler.backends.c.writing.units import Units
from gradfuse.compiler.backends.c.writing.widths import wide_gain
from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy import interface
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.numpy.module import (
    FORMAT_VERSION,
    Function,
    Module,
    ModuleWriter,
    assemble,
    in_halves,
    protects,
)
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.numpy.statements import Body
from gradfuse.compiler.ir import Graph, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.tracing.program import Program
from gradfuse.compiler.tracing.trees import Tree

_MOST_THREADS = 64
_PLAIN = type(None), bool, int, str, bytes


def _numpy_call(step: Callback, name: str, prelude: Prelude, frugal: bool) -> tuple[Function, int]:
    """The Python function that C calls for a step, and the most bytes that it holds."""
    scope = Scope(prelude, None, frugal)
    parameters = list(map(scope.titles.take, step.graph.inputs))
    body = Body(scope, step.graph, list(parameters))
    parameters += [scope.size(size) for size in step.given]
    body.write()
    results = [scope.size(size) for size in step.found] + [body.expressions.read(node) for node in step.graph.outputs]
    lines = [*body.lines, *interface.wrapped("return ", results)]
    copies = sum(node.type.nbytes + 256 for node in (*step.graph.inputs, *step.graph.outputs))
    return Function(name, parameters, "Ops that have no C form.", lines, protects(step.graph)), body.peak_bytes + copies


def _schedule(graph: Graph, budget: int | None) -> Schedule:
    return schedules.within(graph, budget, lambda step: _numpy_call(step, "", Prelude(), True)[1])


def peak_bytes(graph: Graph) -> int:
    try:
        return _schedule(graph, 0).memory.peak_bytes
    except UnsupportedError:
        return sys.maxsize


def _pattern(tree: Tree, leaves: Iterator[str]) -> str | None:
    """A nesting as `binding.h` matches it, or None if only `_arguments` can check it."""
    if tree.kind == "object":
        return None
    if tree.kind in ("leaf", "static"):
        value = ... if tree.kind == "leaf" else tree.cls.value
        return next(leaves) if tree.kind == "leaf" else ascii(value) if type(value) in _PLAIN else None
    items = [item for child in tree.children if (item := _pattern(child, leaves)) is not None]
    if len(items) < len(tree.children):
        return None
    if tree.kind in ("tuple", "list"):
        return syntax.tuple_of(items) if tree.kind == "tuple" else f"[{', '.join(items)}]"
    if tree.cls is dict and all(type(key) in _PLAIN for key in tree.keys):
        return "{" + ", ".join(f"{key!a}: {item}" for key, item in zip(tree.keys, items)) + "}"
    return None


class _Caller(ModuleWriter):
    """Writes the C functions, and in place of each Python body a call to one."""

    def __init__(self, numpy: ModuleWriter, graphs: Graphs, budget: int | None, whole: bool, prebuilt: bool) -> None:
        super().__init__(numpy.program, graphs, numpy.bounds, numpy.prelude)
        self.budget, self.units, self.prebuilt = budget, Units(), prebuilt
        self.in_c: list[Entry] = []
        self.callbacks: list[Function] = []
        self.definitions: list[str] = []
        self.numpy_calls: dict[str, None] = {}
        self.needs: set[str] = set()  # the packages that its C calls
        named = {"value" if graphs.value_and_grad is None else "value_and_grad": graphs.main}
        if whole:
            named |= {"value": graphs.value} | dict(zip(("forward", "backward"), graphs.halves or ()))
        self._names = {graph: name for name, graph in named.items()}
        self._schedules: dict[Graph, Schedule] = {}
        for graph, name in self._names.items():
            try:
                self._schedules[graph] = _schedule(self.titled(graph, name), budget)
            except UnsupportedError as error:
                self.numpy_calls[f"all of {name}, because {error}"] = None

    def _arguments_pattern(self) -> str:
        kinds = (self.program.scalars.get(path) for a in self.program.arguments for path in a.tree.paths(a.name))
        leaves = ("{" + ", ".join(interface.kinds_source(types)) + "}" if types else "..." for types in kinds)
        items = [item for argument in self.program.arguments if (item := _pattern(argument.tree, leaves)) is not None]
        plain = len(items) == len(self.program.arguments) and not self.program.layouts and not self.program.columns
        plain = plain and not self.program.streams and not self.program.quantities
        return syntax.tuple_of(items + ["..."] * len(self.hidden)) if plain else "None"

    def _known_sizes(self) -> dict[str, tuple[int, int]]:
        axes = [(i, axis, size) for i, node in enumerate(self.leaves) for axis, size in enumerate(node.shape)]
        return {size.name: (i, axis) for i, axis, size in axes[::-1] if isinstance(size, sizes.Size) and size.name}

    def _write(self, graph: Graph, known: dict[str, tuple[int, int]], reported: list[str], *given: str) -> None:
        """A C function, and its definition in Python. `given` are the pattern of its arguments, and their check."""
        name, schedule = self._names[graph], self._schedules[graph]
        memory, threads = schedule.memory, _MOST_THREADS
        if self.budget is not None and memory.thread_bytes:
            threads = min(threads, 1 + max(self.budget - memory.peak_bytes, 0) // memory.thread_bytes)
        self.peak_bytes = memory.peak_bytes + (min(threads, 2) - 1) * memory.thread_bytes
        body = functions.FunctionBody(schedule, self.units, known, self.bounds, reported).statements(threads)
        tree = c.Function(c.CType("void"), name, (runtime.CALL,), tuple(body))
        leaves = len(graph.inputs) + sum(axis < 0 for _, axis in known.values())
        results, shared = len(graph.outputs) + len(reported), schedule.shared
        self.in_c.append(Entry(tree, leaves, results, int(shared.frugal), tuple(shared.ufuncs), self.units.news()))
        calls = [f"_numpy_call_{len(self.callbacks) + i}" for i in range(1, len(schedule.callbacks) + 1)]
        for step, call in zip(schedule.callbacks, calls):
            self.callbacks.append(_numpy_call(step, call, self.prelude, schedule.shared.frugal)[0])
            self.numpy_calls |= dict.fromkeys(step.ops if step.graph.outputs or step.found else ())
        constants = [self.prelude.constant(data) for data in schedule.shared.constants]
        maker = self.prelude.function(wheels.from_wheel if self.prebuilt else loading.from_source)
        words = "globals()", maker, syntax.string(name), *given, syntax.tuple_of(constants), syntax.tuple_of(calls)
        blas = {"blas": "True"} if schedule.shared.uses_blas else {}
        self.definitions.append(f"_c_{name} = {syntax.call(self.prelude.function(loading.c_function), *words, **blas)}")
        self.needs.update(["scipy", "threadpoolctl"] if blas else [], (x.module.split(".")[0] for x in shared.ufuncs))

    def _call(
        self, scope: Scope, graph: Graph, passed: list[str], own: list[str], sized: list[str]
    ) -> tuple[list[str], list[str]]:
        name, results = self._names[graph], [scope.names.take(x.name) for x in self._schedules[graph].results]
        lines = [
            f"if (_results := {syntax.call(f'_c_{name}', *passed)}) is None:",
            f"    return {syntax.call(f'_numpy_{name}', *own)}",
            *interface.wrapped("", results + sized, " = _results"),
            *(f"{size} = int({size})" for size in sized),
        ]
        return lines, results

    def _entry(self, graph: Graph, gradients: bool = False) -> tuple[Scope, list[str], list[str], list[str]]:
        if graph not in self._schedules:
            return super()._entry(graph, gradients)
        scope, parameters, _ = self._scope()
        reported = self.saved_sizes() if self._names[graph] == "forward" else []
        self._write(graph, self._known_sizes(), reported, self._arguments_pattern(), "_arguments")
        lines, results = self._call(scope, graph, parameters, parameters, list(map(scope.size, reported)))
        return scope, parameters, lines, results

    def _body(self, scope: Scope, graph: Graph, variables: list[str], head: list[str]) -> tuple[list[str], list[str]]:
        """Only `backward` comes here with a C form."""
        if graph not in self._schedules:
            return super()._body(scope, graph, variables, head)
        known = {name: (position, -1) for position, name in enumerate(self.saved_sizes(), len(variables))}
        passed = variables + list(map(scope.size, known))
        self._write(graph, known, [], f"(...,) * {len(passed)}", "None")
        lines, results = self._call(scope, graph, passed, ["saved", "cotangent"], [])
        return head + lines, results


def _from_halves(numpy: ModuleWriter, quick: list[Function]) -> list[Function]:
    """The NumPy form of each function. It seldom runs, so only its `forward` and `backward` are written out."""
    assert numpy.graphs.halves is not None
    fused, grad, value = quick[:3]
    return [
        fused._replace(lines=in_halves(fused.parameters, "_numpy_"), quiet=False),
        grad,
        value._replace(lines=[f"return {syntax.call('_numpy_forward', *value.parameters)}[0]"], quiet=False),
        *numpy.halves(*numpy.graphs.halves),
    ]


def _assembled(numpy: ModuleWriter, caller: _Caller, functions: list[Function], peak_bytes: int) -> Module:
    main = caller._schedules.get(caller.graphs.main)
    text = c_source(numpy.program, caller.in_c, wide=main is not None and wide_gain(main.steps) > 0)
    functions = [*functions, numpy.arguments()]
    if not caller.prebuilt:
        found = syntax.call(numpy.prelude.function(loading.c_text), "globals()", syntax.string(loading.c_digest(text)))
        numpy.prelude.definitions.append(f"_C_TEXT = {found}")
    numpy.prelude.definitions += caller.definitions
    module = assemble(numpy, functions, peak_bytes, FORMAT_VERSION)
    module.c_source, module.numpy_calls = text, tuple(caller.numpy_calls)
    module.needs = frozenset(caller.needs)
    return module


def generate_main(program: Program, graphs: Graphs, bounds: dict[str, int]) -> Module | None:
    """A module with the C of the main function alone, if there is any. Whoever loads it must supply the rest."""
    numpy = ModuleWriter(program, graphs, bounds, Prelude())
    caller = _Caller(numpy, graphs, None, whole=False, prebuilt=False)
    if not caller._schedules:
        return None
    function = caller.value() if graphs.value_and_grad is None else caller.value_and_grad(graphs.main)
    return _assembled(numpy, caller, [function._replace(quiet=False), *caller.callbacks], caller.peak_bytes)


def generate(
    program: Program, graphs: Graphs, fallback: Graphs, bounds: dict[str, int], budget: int | None, prebuilt: bool
) -> Module:
    """`fallback` has the graphs of the NumPy form, which runs wherever C gives a call up. A wheel's is `prebuilt`."""
    numpy = ModuleWriter(program, fallback, bounds, Prelude())
    caller = _Caller(numpy, graphs, budget, whole=True, prebuilt=prebuilt)
    quick, native_bytes = caller.functions()  # first, so that the main function's C is what `generate_main` gave
    names = {entry.tree.name for entry in caller.in_c}
    is_all_c = budget is None and names == {"value_and_grad", "value", "forward", "backward"}
    slow, peak_bytes = (_from_halves(numpy, quick), native_bytes) if is_all_c else numpy.functions()
    compact = [new._replace(lines=list(filter(None, new.lines)), quiet=False) for new in quick]
    public = [new if new.name in names else old for new, old in zip(compact, slow)]
    renamed = [old._replace(name=f"_numpy_{old.name}") for old in slow if old.name in names]
    peak_bytes = native_bytes if graphs.main in caller._schedules else peak_bytes
    return _assembled(numpy, caller, [*public, *caller.callbacks, *renamed], peak_bytes)
