"""Run a trace and its adjoint op by op, following each inf and NaN back to where it was made."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.ir import Graph, Node, interpret, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART
from gradfuse.compiler.ops.contract import CONTRACT
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.syntax import printable
from gradfuse.compiler.origin import NOWHERE, Origin
from gradfuse.compiler.passes.cleanup import dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import merge_loops
from gradfuse.compiler.tracing.program import Program
from gradfuse.runtime.tools.diagnosis import blame
from gradfuse.runtime.tools.diagnosis.blame import Blame

_KEY = "<site>"


class Step(NamedTuple):
    """An iteration, counted from 0, of the loop on this line."""

    file: str
    line: int
    number: int


@dataclass(frozen=True)
class Cause:
    """Where an inf or NaN comes from. `op` is "argument" or "constant" if it was given and not computed."""

    op: str
    phase: str  # "forward" or "backward"
    value: str  # "nan", "inf" or "-inf"
    file: str = ""
    line: int = 0
    text: str = ""
    steps: tuple[Step, ...] = ()  # of the loops round it, outermost first
    name: str = ""  # the argument's path, or the user's variable
    operands: tuple[Any, ...] = ()  # of an op that works element by element, at the first such element
    becomes_nan: Cause | None = None  # the first op that turned this inf into a NaN

    @property
    def step(self) -> int | None:
        """The iteration of the innermost loop."""
        return self.steps[-1].number if self.steps else None

    def __str__(self) -> str:
        if self.op == "argument":
            lines = [f"the argument {self.name} holds {self.value}"]
        elif self.op == "constant":
            lines = [f"{self.file}:{self.line}: a constant here, or in a function called here, holds {self.value}"]
        else:
            what = f"the derivative of {self.op}" if self.phase == "backward" else self.op
            given = " and ".join(f"{x:.6g}" for x in self.operands)
            made = f"made {self.value}{f' from {given}' if given else ''}"
            lines = [f"{self.file}:{self.line}: {what} {made} in the {self.phase} pass"]
        lines += [f"    {self.text}"] * bool(self.text)
        lines += [f"  in step {s.number} of the loop at {Origin(s.file, s.line, '').label}" for s in self.steps]
        later = f"\nand then {self.becomes_nan}" if self.becomes_nan else ""
        return "\n".join(map(printable, lines)) + later


class _Site(NamedTuple):
    """A node of the trace, as the user wrote it."""

    origin: Origin
    op: str
    serial: int


class _Value(NamedTuple):
    data: Any
    blame: Blame  # a tuple of them if there are several results


def _first(array: Any, where: Any) -> Any:
    return np.broadcast_to(array, np.shape(where)).flat[np.argmax(where)]


def _kind(value: object, where: object) -> str:
    element = _first(value, where)
    return "nan" if np.isnan(element) else "-inf" if element.real == -np.inf else "inf"


class _Search:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sites: list[_Site] = []
        self.causes: list[tuple[Node, tuple[tuple[Node, int], ...], str, tuple[Any, ...]]] = []
        self.first_nans: dict[int, int] = {}  # by the number of a cause that made an inf
        self.infinities: set[int] = set()  # the causes whose infs have not yet been seen to become NaN
        self.loops: list[tuple[Node, int]] = []  # the loop nodes that are running, with their steps
        self.paths = {
            node: path
            for argument in program.arguments
            for node, path in zip(argument.leaves, argument.tree.paths(argument.name))
        }

    def _number_sites(self, graph: Graph) -> None:
        """Swap each origin for an index into `sites`. The adjoint hands it on to the nodes of that op's derivative."""
        for node in graph.walk():
            if node.op is not INPUT and node.origin.file != _KEY:
                op = node.op.plain or node.op
                self.sites.append(
                    _Site(node.origin, "matmul" if op is CONTRACT else op.describe(**node.params), node.serial)
                )
                node.origin = Origin(_KEY, len(self.sites) - 1, "")

    def whole_graph(self) -> Graph:
        """The trace and its adjoint. No pass rewrites them, so the ops and their order are the user's."""
        program, graph = self.program, self.program.graph
        self._number_sites(graph)
        graph = merge_loops(graph)
        if program.argnums is not None:
            sources = [node for argument in program.differentiated for node in argument.leaves]
            values = graph.outputs[: len(program.value.paths())]
            seeds: dict[int, Node | None] = {i: None for i, node in enumerate(values) if node.type.inexact}
            graph = merge_loops(adjoint.differentiate(graph, sources, seeds)[0])
        return graph.everywhere(drop_marks).everywhere(dce)

    def _note(self, node: Node, value: object, where: object, inputs: Sequence[Any] = ()) -> int:
        """Record a cause, and return its number."""
        shown = isinstance(node.op, Elementwise) and not node.backward
        operands = tuple(_first(x, where).item() for x in inputs) if shown else ()
        self.causes.append((node, tuple(self.loops), _kind(value, where), operands))
        return 2 * len(self.causes) + (node.op in (INPUT, CONSTANT))

    def _own(self, node: Node, value: Any, found: Blame, inputs: Sequence[Any] = ()) -> Blame:
        """`found`, with the elements that `node` made given their cause. Its NaNs and its infs may fare differently."""
        if not found.ndim and found != blame.NEW and not (int(found) in self.infinities and np.isnan(value)):
            return found
        nan = np.isnan(value)
        for cause in self.infinities.intersection(np.unique(found[nan]).tolist()) if self.infinities else ():
            self.infinities.remove(cause)
            self.first_nans[cause] = self._note(node, value, nan & (found == cause), inputs)
        if (new := found == blame.NEW).any():
            for is_nan, where in (True, new & nan), (False, new & ~nan):
                if where.any():
                    number = self._note(node, value, where, inputs)
                    found = np.where(where, number, found)
                    self.infinities.update(() if is_nan else (number,))
        return found

    def given(self, node: Node, value: object) -> _Value:
        bad = blame.non_finite(value)
        return _Value(value, None if bad is None else self._own(node, value, np.where(bad, blame.NEW, 0)))

    def _body(self, body: Graph, inputs: Sequence[_Value], known: dict[str, int]) -> list[_Value]:
        return self.run(body, inputs, {name: known[name] for name in body.free_sizes if name in known})

    def _scan(self, node: Node, inputs: list[_Value], known: dict[str, int]) -> _Value:
        body, count = node.params["body"], node.params["carries"]
        end, state, kept = count + node.params["sequences"], inputs[:count], dict[int, list[_Value]]()
        params = {key: sizes.substitute(value, known) for key, value in node.params.items()}
        for i in SCAN.steps(params, lambda: state[0].data):
            rows = [
                _Value(x.data[i], x.blame[i] if x.blame is not None and x.blame[i].any() else None)
                for x in inputs[count:end]
            ]
            self.loops.append((node, i))
            results = self._body(body, [*state, *rows, *inputs[end:]], known)
            self.loops.pop()
            state[:], kept[i] = results[:count], results[count:]
        known.update(dict.fromkeys(SCAN.counted(node), len(kept)))
        stacked = [np.empty((len(kept), *sizes.substitute(x.shape, known)), x.dtype) for x in body.outputs[count:]]
        blames: list[Blame] = [None] * len(stacked)
        for i, rows in kept.items():
            for j, row in enumerate(rows):
                stacked[j][i] = row.data
                if row.blame is not None:
                    blames[j] = np.zeros(stacked[j].shape, np.int64) if blames[j] is None else blames[j]
                    blames[j][i] = row.blame
        return _Value((*(x.data for x in state), *stacked), (*(x.blame for x in state), *blames))

    def _step(self, node: Node, inputs: list[_Value], known: dict[str, int]) -> _Value:
        if node.op is SCAN:
            return self._scan(node, inputs, known)
        if node.op is COND:
            results = self._body(node.bodies[not inputs[0].data], inputs[1:], known)
            return _Value(tuple(x.data for x in results), tuple(x.blame for x in results))
        if node.op is PART:
            return _Value(*(part[node.params["index"]] for part in inputs[0]))
        data, blames = [x.data for x in inputs], [x.blame for x in inputs]
        result = interpret.step(node, data, known)

        def blamed(value: object, index: int | None = None) -> Blame:
            def evaluate(others: Sequence[Any]) -> Any:
                trial = interpret.step(node, others, dict(known))
                return trial if index is None else trial[index]

            found = blame.of_result(node, value, evaluate, data, blames)
            return None if found is None else self._own(node, value, found, data)

        return _Value(result, tuple(map(blamed, result, range(len(result)))) if node.type.parts else blamed(result))

    def run(
        self, graph: Graph, inputs: Sequence[_Value], known: dict[str, int], wanted: Container[Node] = ()
    ) -> list[_Value]:
        """The outputs; or just one of the `wanted` nodes, if the very first cause reaches it and so settles things."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node, value in values.items():
            interpret.bind_sizes(node.type, value.data, known)
        last = {source: node for node in graph.nodes for source in node.inputs}
        for output in graph.outputs:
            last.pop(output, None)
        for node in graph.nodes:
            if node not in values:
                values[node] = self._step(node, [values[source] for source in node.inputs], known)
                if node in wanted and blame.earliest([values[node].blame]) // 2 == 1:
                    return [values[node]]
                for source in node.inputs:
                    if last.get(source) is node:
                        values.pop(source, None)
        return [values[node] for node in graph.outputs]

    def _site(self, node: Node) -> _Site:
        return self.sites[node.origin.line] if node.origin.file == _KEY else _Site(NOWHERE, node.op.name, -1)

    def _steps(self, loops: Sequence[tuple[Node, int]], node: Node) -> Iterator[Step]:
        """The iterations of the loops round a node: those that are running, and those that Python ran."""
        python = sorted(self.program.loops, key=lambda marks: marks.times[0])
        for inner, number in (*loops, (node, None)):
            site = self._site(inner)
            around = [marks for marks in python if marks.times[0] < site.serial < marks.times[-1]]
            python = [marks for marks in python if marks not in around]
            steps = [Step(*marks.origin[:2], bisect.bisect(marks.times, site.serial) - 1) for marks in around]
            if number is not None:  # its first steps may have run on their own
                done = 0
                while steps and steps[-1][:2] == site.origin[:2]:
                    done += steps.pop().number
                steps.append(Step(*site.origin[:2], done + number))
            yield from steps

    def cause(self, number: int) -> Cause:
        node, loops, value, operands = self.causes[number // 2 - 1]
        later = self.cause(self.first_nans[number]) if number in self.first_nans else None
        if node in self.paths:
            return Cause("argument", "forward", value, name=self.paths[node], becomes_nan=later)
        site, phase = self._site(node), "backward" if node.backward else "forward"
        steps = self._steps(loops, node)
        op = site.op if node.op is not CONSTANT or node.backward else "constant"
        return Cause(op, phase, value, *site.origin, tuple(steps), node.name, operands, later)


def first_cause(program: Program, leaves: Sequence[Any], wanted: Sequence[int]) -> Cause | None:
    """The first cause of an inf or NaN that reaches one of the `wanted` outputs: the results, and then the gradients.

    This uses `program` up.
    """
    search = _Search(program)
    whole = search.whole_graph()
    graph = dce(Graph(whole.inputs, whole.nodes, tuple(whole.outputs[i] for i in wanted)))
    inputs = [search.given(node, np.asarray(leaf)[()]) for node, leaf in zip(graph.inputs, leaves, strict=True)]
    outputs = search.run(graph, inputs, {}, set(graph.outputs))
    number = blame.earliest([output.blame for output in outputs])
    return search.cause(number) if number else None
