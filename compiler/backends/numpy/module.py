"""The generated module: its five functions, assembled by the Jinja template."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradfuse.compiler.backends import wrapping
from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy import (  # noqa: F401  (three register their writers)
    blocks,
    checks,
    conds,
    interface,
    scans,
)
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.numpy.interface import Unpacker, pack, wrapped
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.numpy.statements import Body, indented
from gradfuse.compiler.backends.signatures import signature, title, why_no_gradient
from gradfuse.compiler.backends.text import templates
from gradfuse.compiler.ir import Graph, Node, about, sizes
from gradfuse.compiler.ops import draws, syntax
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.elementwise import WHERE
from gradfuse.compiler.tracing.captured.streams import Source
from gradfuse.compiler.tracing.flow.staging import Note
from gradfuse.compiler.tracing.program import Program
from gradfuse.compiler.versions import OLDEST_NUMPY

FORMAT_VERSION = 2  # the newest: a module with a C file beside it. One without is of format 1.
_MALLOC_KEEPS = 1 << 17  # glibc returns larger blocks to the system, until it has seen one freed
_MALLOC_LEARNS = (1 << 25) - (1 << 16)  # the largest block that it learns from


@dataclass
class Module:
    source: str
    stored: dict[str, Any]
    live: dict[str, Any]
    unsavable: list[str]
    peak_bytes: int
    c_source: str | None = None
    numpy_calls: tuple[str, ...] = ()  # the ops that the native form leaves to NumPy
    needs: frozenset[str] = frozenset()  # the packages that its C calls
    waits: tuple[Note, ...] = ()  # where tensor code waits for its device
    scope_class: type[Scope] = Scope  # what wrote its Python


class Function(NamedTuple):
    name: str
    parameters: list[str]
    doc: str
    lines: list[str]
    quiet: bool = False

    def text(self) -> str:
        lines = [f"def {self.name}({', '.join(self.parameters)}):", *indented([f'"""{self.doc}"""', *self.lines])]
        lines[:0] = ['@np.errstate(all="ignore")'] * self.quiet
        return "\n".join(part for line in lines for part in wrapping.python(line))


def protects(graph: Graph) -> bool:
    """Whether an inf or NaN may turn up only to be discarded, so that a warning would mislead."""
    return any(node.op.plain is not None or node.op is WHERE for node in graph.walk())


def peak_bytes(graph: Graph, scope_class: type[Scope] = Scope) -> int:
    """The most that the graph's code holds at once, less its results."""
    scope = scope_class(Prelude(), graph, frugal=True)
    body = Body(scope, graph, [scope.names.take("x") for _ in graph.inputs]).write()
    body.results()
    return body.peak_beyond_results()


def in_halves(parameters: list[str], prefix: str = "") -> list[str]:
    """The lines of a `value_and_grad` that calls `forward` and `backward`."""
    call = syntax.call(f"{prefix}forward", *parameters)
    return [f"_result, _saved = {call}", f"return _result, {prefix}backward(_saved, 1.0)"]


class ModuleWriter:
    scope_class = Scope

    def __init__(self, program: Program, graphs: Graphs, bounds: dict[str, int], prelude: Prelude) -> None:
        self.program, self.graphs, self.prelude = program, graphs, prelude
        self.leaves = [node for argument in program.arguments for node in argument.leaves]
        self.hidden = list(program.graph.inputs[len(self.leaves) :])
        self.named = sorted(sizes.names_in(tuple(node.shape for node in self.leaves)))
        self.bounds = {name: bound for name, bound in bounds.items() if name in self.named}
        self.result_count = len(program.graph.outputs)
        self.peak_bytes = 0
        self._last: Body

    def _scope(self, graph: Graph | None = None) -> tuple[Scope, list[str], list[str]]:
        """A function's scope, its parameters, and the variables of the graph's inputs."""
        scope = self.scope_class(self.prelude, graph, self.graphs.budgeted)
        parameters = [scope.names.take(argument.name) for argument in self.program.arguments]
        for name in self.named:
            scope.size(name)
        variables: list[str] = []
        for argument, parameter in zip(self.program.arguments, parameters):
            names = (scope.names.take(node.name or about.stem(node.about)) for node in argument.leaves)
            variables += [parameter] if argument.tree.kind == "leaf" else names
        hidden = {node: scope.names.take(node.name) for node in self.hidden}
        streams = self.program.streams
        passed = [scope.names.take(streams[x].where) if x in streams else hidden[x] for x in self.program.passed]
        return scope, parameters + passed, [*variables, *hidden.values()]

    def is_quiet(self, graph: Graph) -> bool:
        return protects(graph)

    def check_array(self, scope: Scope, variable: str, path: str, node: Node) -> str:
        return interface.check_array(scope, self.program, variable, path, node)

    def check_cotangent(self, scope: Scope, variable: str, path: str, node: Node) -> str:
        types = scope.literal(node.shape), syntax.dtype_name(node.dtype)
        return syntax.call(scope.function(checks.cotangent), variable, syntax.string(path), *types)

    def _generators(self, scope: Scope, parameters: list[str]) -> str:
        """An expression for the random generators that the function draws from."""
        passed = dict(zip(self.program.passed, parameters[len(self.program.arguments) :]))

        def found(node: Node, source: Source) -> str:
            if source.how == "held":
                scope.prelude.unsavable.append("it draws from a generator that it captures; pass that as an argument")
                return scope.prelude.stand_in("GENERATOR", source.where, "None")
            if source.how == "argument":
                return interface.reach(scope, parameters, source.where)
            return passed.get(node) or ("np.random" if source.how == "global" else f"np.random.{source.bits}()")

        return syntax.tuple_of([found(*pair) for pair in self.program.streams.items()])

    def _result(self, scope: Scope, parameters: list[str], results: list[str]) -> str:
        text = pack(scope, self.program.result, iter(results), arguments=parameters)
        if not (count := len(self.program.streams)):
            return text
        states = scope.to_host(syntax.tuple_of(results[self.result_count - count : self.result_count]))
        return syntax.call(scope.function(draws.advanced), text, self._generators(scope, parameters), states)

    def arguments(self) -> Function:
        scope, parameters, variables = self._scope()
        check = functools.partial(self.check_array, scope)
        unpacker = Unpacker(scope, check, self.program.ordered)
        leaves = zip(self.leaves, variables)
        for argument, parameter in zip(self.program.arguments, parameters):
            unpacker.argument(parameter, argument.name, argument.tree, leaves)
        lines = ["_sizes = {}"] * bool(self.named) + ["_indexes = {}"] * bool(self.program.columns) + unpacker.lines
        paths = [path for argument in self.program.arguments for path in argument.tree.paths(argument.name)]
        for path, variable in zip(paths, variables):
            if path in self.program.layouts:
                order = scope.literal(self.program.layouts[path])
                given = scope.to_host(variable), syntax.string(path), order
                lines.append(syntax.call(scope.function(checks.layout), *given))
        hidden = [
            name if node.ndim else f"np.float64({name})" for node, name in zip(self.hidden, variables[len(paths) :])
        ]
        if streams := self.program.streams:
            bits = scope.literal(tuple(source.bits for source in streams.values()))
            call = syntax.call(scope.function(draws.states_of), self._generators(scope, parameters), bits)
            lines += wrapped("", hidden[-len(streams) :], f" = {call}")
        for name, bound in sorted(self.bounds.items()):
            lines.append(syntax.call(scope.function(checks.bounded), syntax.string(name), "_sizes", str(bound)))
        found = [f"_sizes[{syntax.string(name)}][0]" for name in self.named]
        lines += wrapped("return ", [*map(scope.to_device, variables[: len(paths)] + hidden), *found])
        return Function("_arguments", parameters, "Check the arguments, and take them apart.", lines)

    def _body(self, scope: Scope, graph: Graph, variables: list[str], head: list[str]) -> tuple[list[str], list[str]]:
        body = Body(scope, graph, variables)
        head += body.as_floats()
        body.write()
        results = body.results()
        self.peak_bytes, self._last = body.peak_beyond_results(), body
        return [*head, *[""] * bool(body.lines), *body.lines], results

    def _entry(self, graph: Graph, gradients: bool = False) -> tuple[Scope, list[str], list[str], list[str]]:
        """The scope, parameters, lines and results of a function that takes the user's arguments."""
        scope, parameters, variables = self._scope(graph)
        self._name_results(graph, gradients, variables)
        targets = variables + [scope.size(name) for name in self.named]
        call = syntax.call("_arguments", *parameters)
        lines, results = self._body(scope, graph, variables, wrapped("", targets, f" = {call}") if targets else [call])
        return scope, parameters, lines, results

    def _name_results(self, graph: Graph, gradients: bool, variables: list[str]) -> None:
        if self.program.value.kind == "leaf" and graph.outputs[0].inputs:
            graph.outputs[0].name = graph.outputs[0].name or "result"
        if gradients:
            self._name_gradients(graph.outputs[self.result_count :], variables)

    def titled(self, graph: Graph, function: str) -> Graph:
        """The graph of one of the module's functions, with a name on each value."""
        scope, _, variables = self._scope()
        if function == "backward":
            self._name_gradients(graph.outputs, variables)
            self._reserve_parameters(scope, variables)
            return scope.titles.given(graph, ())
        self._name_results(graph, function == "value_and_grad", variables)
        return scope.titles.given(graph, variables)

    def _reserve_parameters(self, scope: Scope, variables: Iterable[str]) -> None:
        """`backward` may not be given the parameters, but each gradient is still called after its own."""
        for node, variable in zip(self.leaves, variables):
            scope.titles.retire(scope.titles.note(node, variable))

    def _name_gradients(self, gradients: tuple[Node, ...], variables: list[str]) -> None:
        variable = dict(zip(self.leaves, variables))
        sources = [node for argument in self.program.differentiated for node in argument.leaves]
        for gradient, source in zip(gradients, sources):
            if gradient.backward and gradient.inputs:
                gradient.name, gradient.about = f"d_{variable[source]}", about.COTANGENT + source.about

    def _gradient(self, scope: Scope, results: list[str], examples: list[str]) -> str:
        leaves = iter(results)
        parts = [pack(scope, a.tree, leaves, example) for a, example in zip(self.program.differentiated, examples)]
        return syntax.tuple_of(parts) if isinstance(self.program.argnums, tuple) else parts[0]

    def _examples(self, parameters: list[str]) -> list[str]:
        by_argument = {id(argument): name for argument, name in zip(self.program.arguments, parameters)}
        return [by_argument[id(argument)] for argument in self.program.differentiated]

    def value(self) -> Function:
        scope, parameters, lines, results = self._entry(self.graphs.value)
        lines.append(f"return {self._result(scope, parameters, results)}")
        return Function("value", parameters, "The function's result.", lines, self.is_quiet(self.graphs.value))

    def value_and_grad(self, graph: Graph) -> Function:
        scope, parameters, lines, results = self._entry(graph, gradients=True)
        gradients = results[self.result_count :]
        value = self._result(scope, parameters, results)
        lines.append("")
        if suspects := [results[position] for position in sorted(self.graphs.doubtful)]:
            lines += [
                "# If an inf or NaN has crept in, start again: `backward` is slower, but keeps discarded ones out.",
                f"if not {syntax.call(scope.function(checks.finite), *suspects)}:",
                *indented(self._second_attempt(scope, parameters, graph, value)),
            ]
        lines.append(f"return {value}, {self._gradient(scope, gradients, self._examples(parameters))}")
        quiet = bool(suspects) or self.is_quiet(graph)
        return Function("value_and_grad", parameters, "The result and its gradient, in one pass.", lines, quiet)

    def _second_attempt(self, scope: Scope, parameters: list[str], graph: Graph, value: str) -> list[str]:
        if not self.graphs.budgeted:
            return in_halves(parameters)
        variables, kept = self._last.variables, {*graph.inputs, *graph.outputs[: self.result_count]}
        gradients = dict.fromkeys(variables[node] for node in graph.outputs if node not in kept and node in variables)
        saved = self._saved(scope, parameters, [variables[node] for node in graph.inputs])
        return [
            *wrapped("del ", list(gradients)),
            *wrapped("_saved = ", saved),
            f"return {value}, backward(_saved, 1.0)",
        ]

    def _saved(self, scope: Scope, parameters: list[str], values: list[str]) -> list[str]:
        """What `backward` is given: values, sizes, and the containers whose classes the gradient takes."""
        examples = zip(self._examples(parameters), self.program.differentiated)
        needed = (name for name, argument in examples if interface.needs_example(argument.tree))
        skeletons = [syntax.call(scope.function(interface.skeleton), name) for name in needed]
        return values + [scope.size(name) for name in self.saved_sizes()] + skeletons

    def saved_sizes(self) -> list[str]:
        assert self.graphs.halves is not None
        first, second = self.graphs.halves
        found = first.own_sizes
        return self.named + sorted(set() if self.graphs.budgeted else found & second.free_sizes)

    def halves(self, first: Graph, second: Graph) -> list[Function]:
        scope, parameters, lines, results = self._entry(first)
        needed = [interface.needs_example(argument.tree) for argument in self.program.differentiated]
        saved = self._saved(scope, parameters, results[self.result_count :])
        lines += ["", *wrapped("_saved = ", saved), f"return {self._result(scope, parameters, results)}, _saved"]
        forward = Function("forward", parameters, "The result, and what `backward` needs.", lines, self.is_quiet(first))

        scope = self.scope_class(self.prelude, second, self.graphs.budgeted)
        parameters = [scope.names.take("saved"), scope.names.take("cotangent")]
        examples = [
            scope.names.take(argument.name) if need else "_"
            for argument, need in zip(self.program.differentiated, needed)
        ]
        self._reserve_parameters(scope, map(scope.names.take, self._scope()[2]))
        scope.titles.learn(first)
        variables = list(map(scope.titles.take, first.outputs[self.result_count :]))
        targets = (
            variables + [scope.size(name) for name in self.saved_sizes()] + [name for name in examples if name != "_"]
        )
        outputs = self.program.graph.outputs[: len(self.program.value.paths())]
        seeds = [scope.names.take(f"d_{node.name or 'result'}") if node.type.inexact else "" for node in outputs]

        def check(variable: str, path: str, node: Node) -> str | None:
            return self.check_cotangent(scope, variable, path, node) if node.type.inexact else None

        unpacker = Unpacker(scope, check, set())
        unpacker.unpack(parameters[1], "cotangent", self.program.value, zip(outputs, seeds), statics=False)
        self._name_gradients(second.outputs, self._scope()[2])
        head = wrapped("", targets, " = saved") + unpacker.lines
        lines, results = self._body(scope, second, variables + list(filter(None, seeds)), head)
        lines += ["", f"return {self._gradient(scope, results, examples)}"]
        doc = "The gradient, from what `forward` saved and the result's cotangent."
        return [forward, Function("backward", parameters, doc, lines, self.is_quiet(second))]

    def refusal(self, name: str, why: str) -> Function:
        return Function(name, ["*args"], "Not available in this module.", [f"raise TypeError({syntax.string(why)})"])

    def functions(self) -> tuple[list[Function], int]:
        """The public functions, and the peak bytes of the one that gives the gradient."""
        graphs, why = self.graphs, why_no_gradient(self.program)
        if graphs.value_and_grad is None:
            functions = [self.value(), self.refusal("value_and_grad", why), self.refusal("grad", why)]
            peak_bytes = self.peak_bytes
        else:
            functions = [fused := self.value_and_grad(graphs.value_and_grad)]
            peak_bytes, call = self.peak_bytes, syntax.call("value_and_grad", *fused.parameters)
            with_aux = [f"(_, _aux), _gradient = {call}", "return _gradient, _aux"]
            lines = with_aux if self.program.has_aux else [f"return {call}[1]"]
            functions += [Function("grad", fused.parameters, "The gradient without the value.", lines), self.value()]
        if graphs.halves is None:
            return [*functions, self.refusal("forward", why), self.refusal("backward", why)], peak_bytes
        functions += self.halves(*graphs.halves)
        return functions, self.peak_bytes if graphs.value_and_grad is None else peak_bytes


def _docstring_text(text: str) -> str:
    return syntax.printable(text).replace("\\", "\\\\").replace('"', '\\"')


def generate(program: Program, graphs: Graphs, bounds: dict[str, int], whole: bool = True) -> Module:
    """Unless `whole`, the module has `value_and_grad` alone, and whoever loads it must supply the others."""
    writer = ModuleWriter(program, graphs, bounds, Prelude())
    functions, peak_bytes = writer.functions() if whole else ([writer.value_and_grad(graphs.main)], writer.peak_bytes)
    return assemble(writer, [*functions, writer.arguments()], peak_bytes)


def assemble(writer: ModuleWriter, functions: list[Function], peak_bytes: int, version: int = 1) -> Module:
    program, prelude = writer.program, writer.prelude
    allocated = peak_bytes + sum(node.type.nbytes for node in writer.graphs.main.outputs)
    if any(node.op is BOX for node in writer.graphs.main.walk()):  # only a call knows how much they hold
        allocated = _MALLOC_LEARNS
    if prelude.stored:
        prelude.imports.add("os")
    standard, others = prelude.import_lines()
    source = (
        templates()
        .get_template("module.py.j2")
        .render(
            title=_docstring_text(title(program)),
            signature=[part for line in signature(program) for part in wrapping.words(f"    {_docstring_text(line)}")],
            version=version,
            argnums=program.argnums,
            has_aux=program.has_aux,
            standard_imports=standard,
            other_imports=others,
            stored=bool(prelude.stored),
            definitions=[part for line in prelude.definitions for part in wrapping.python(line)],
            oldest_numpy=OLDEST_NUMPY,
            reserve=min(2 * allocated, _MALLOC_LEARNS) if allocated > _MALLOC_KEEPS else 0,
            functions=[function.text() for function in functions],
            kernels=[prelude.kernels[name] for name in sorted(prelude.kernels)],
        )
    )
    return Module(source, prelude.stored, prelude.live, prelude.unsavable, peak_bytes, scope_class=writer.scope_class)
