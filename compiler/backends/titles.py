"""A variable for each value of one generated function. One name means one value, and `d_x_2` goes with `x_2`."""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler.backends.names import Names
from gradfuse.compiler.ir import Graph, Node, about
from gradfuse.compiler.ops.basic import CONSTANT, PART, SIZE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.passes import subjects


class Titles:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._subjects: dict[Node, str] = {}
        self._learnt: set[Graph] = set()
        self._stacked: dict[Node, str] = {}  # for the rows that a loop gives, the subject of each
        self._steps: set[Node] = set()  # those that a later node of the same subject completes
        self._variables: dict[str, str] = {}  # by subject
        self._idle: set[str] = set()  # variables that hold nothing now, and that only their own subject may take

    def learn(self, graph: Graph) -> None:
        if graph in self._learnt:
            return
        self._learnt.add(graph)
        missing, last = subjects.missing(graph), dict[tuple[str, object], Node]()
        for node in graph.nodes:
            if node.op is SCAN:
                self._subjects |= {row: self._of_row(row, array) for row, array in Loop.of(node).sequences.items()}
            for body in node.bodies:
                self.learn(body)
            subject = self._from_body(node) or missing.get(node) or subjects.subject_of(node)
            subject = subject.replace("_item#", "_items#") if node.ndim else subject  # read for all steps at once
            subject = self._subjects.setdefault(node, subject)
            if node.inputs and not node.type.parts:
                earlier = last.get((subject, node.phase))
                self._steps.update([earlier] if earlier and not earlier.name else ())
                last[subject, node.phase] = node

    def _of_row(self, row: Node, array: Node) -> str:
        if array in self._stacked:
            return self._stacked[array]
        if row.name:
            return row.about if about.stem(row.about) == row.name else about.value(row.name, row.serial)
        return row.about or subjects.item_of(self._subjects[array], row)

    def _from_body(self, node: Node) -> str:
        """A result of a loop or a conditional is called what it is called inside, unless the user has another name."""
        if node.op is not PART or not (bodies := node.inputs[0].bodies):
            return ""
        index, carries = node.params["index"], node.inputs[0].params.get("carries", 0)
        is_rows = node.inputs[0].op is SCAN and index >= carries
        inside = [body.outputs[index] for body in bodies if index < len(body.outputs)]
        inside[:0] = bodies[0].inputs[index : index + 1] if node.inputs[0].op is SCAN and not is_rows else ()
        alike = [x for x in inside if x.op is not CONSTANT and (x.name == node.name or not node.name)]
        if not alike or (node.about != node.inputs[0].about and not is_rows):
            return ""
        subject = self._subjects[next((x for x in alike if x.name or x.about), alike[0])]
        if is_rows:
            self._stacked[node] = subject
        return about.value(f"{about.stem(subject)}_rows", node.serial) if is_rows else subject

    def _wanted(self, subject: str) -> str:
        if not about.is_derivative(subject):
            return about.stem(subject)
        if (value := subject[2:]) not in self._variables:  # it needs no variable, but keeps its name from others
            self._variables[value] = self._names.take(self._wanted(value))
            self._idle.add(self._variables[value])
        return f"d_{self._variables[value]}"

    def take(self, node: Node) -> str:
        subject = self._subjects.get(node) or subjects.subject_of(node)
        if node in self._steps:
            return self._names.take(f"{self._wanted(subject)}_{subjects.word(node)}")
        if self._variables.get(subject) in self._idle:
            self._idle.remove(self._variables[subject])
            return self._variables[subject]
        is_partial = subject in self._variables and about.is_derivative(subject)
        return self.note(node, self._names.take(self._wanted(subject) + "_part" * is_partial))

    def note(self, node: Node, variable: str) -> str:
        """Say which variable holds a node's value."""
        if node not in self._steps and variable.isidentifier():
            self._variables.setdefault(self._subjects.get(node) or subjects.subject_of(node), variable)
        return variable

    def retire(self, variable: str, recycled: bool = False) -> None:
        """Say that a variable is no longer read. If it is `recycled`, it can go on to hold another value."""
        (self._names.release if recycled else self._idle.add)(variable)

    def given(self, graph: Graph, variables: Sequence[str]) -> Graph:
        """A graph in which each value has a name of its own. The first inputs are in `variables`, where not ""."""
        self.learn(graph)
        known = {node: self.note(node, name) for node, name in zip(graph.inputs, variables) if name}
        users, new = graph.users(), dict[Node, Node]()
        for node in graph.nodes:
            if node not in known and not node.type.parts and node.op not in (CONSTANT, SIZE):
                known[node] = self.take(node)
            for part in users[node] if node.bodies else ():  # before their bodies' values
                known[part] = self.take(part)
            copy = Node(
                node.op, tuple([new[x] for x in node.inputs]), node.params, node.type, node, known.get(node, "")
            )
            if node.bodies:
                inside = self._inside(node, users[node], known)
                copy = copy.with_bodies(lambda body: self.given(body, inside))  # noqa: B023
            new[node] = copy
        return Graph(tuple(new[x] for x in graph.inputs), list(new.values()), tuple(new[x] for x in graph.outputs))

    def _inside(self, node: Node, parts: Sequence[Node], known: dict[Node, str]) -> list[str]:
        """The names of the inputs of a node's bodies, where they are those of values outside."""
        names = [known.get(source, "constant") for source in node.inputs]
        if node.op is not SCAN:
            return names[1:] if node.op.structure == "branch" else []
        carries, results = node.params["carries"], {x.params["index"]: known[x] for x in parts if x.op is PART}
        rows = node.params["sequences"]
        return [*(results.get(i, "") for i in range(carries)), *[""] * rows, *names[carries + rows :]]
