"""A graph as the statements of a function body."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends import comments
from gradfuse.compiler.backends import text as layout
from gradfuse.compiler.backends.numpy import scalars
from gradfuse.compiler.backends.numpy.buffers import FOREVER
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.ir import Graph, Node, Op, Tag, about, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import GUARD, INPUT, PART
from gradfuse.compiler.passes.memory.storage import Storage

_COMMENT_COLUMN = 52
_ROOMY_NOTE = re.compile(r" {6}(# \w+\[[^\"']*\])$")
_ARRAY_BYTES, _SCALAR_BYTES, _CALL_BYTES = 160, 32, 8192  # Python's own, for each of those

# How to write the ops that hold a sub-graph. Each returns the most bytes that it has alive beyond its results.
COMPOUND: dict[Op, Callable[[Body, Node], int]] = {}


def indented(lines: list[str]) -> list[str]:
    """Lines one level deeper, with their shape comments still in line where there is room."""
    return layout.indented(_ROOMY_NOTE.sub(r"  \1", line) for line in lines)


def _continues(node: Node, source: Node) -> bool:
    """Whether a node that overwrites another is a further step towards the same value."""
    if node.op.updates:
        return source.name in ("", node.name) or not node.name
    if about.is_derivative(node.about) or node.backward:
        return source.about == node.about and source.phase is node.phase
    return not source.name and source.origin == node.origin and source.prefix == node.prefix


class Body:
    """Writes `lines`, and follows the memory that they hold to find `peak_bytes`."""

    def __init__(self, scope: Scope, graph: Graph, inputs: list[str], owned: frozenset[Node] = frozenset()) -> None:
        self.scope, self.graph, self.expressions = scope, graph, scope.expressions(graph, owned)
        self.plan, self.variables = self.expressions.plan, self.expressions.variables
        self.variables.update(zip(graph.inputs, inputs))
        self.sinks: dict[Node, Callable[[str], str]] = {}  # outputs that are stored as soon as they are computed
        self.targets: dict[Node, str] = {}  # values that go straight into a loop's carry
        self.fixed: set[str] = set()  # the carries' variables, which are not this body's to free
        self.destinations: dict[Node, str] = {}  # where loops write results that someone else has allocated
        self.tapes: dict[Node, tuple[Node, ...]] = {}  # results of loops that are held as one list of tuples
        self.spendable: set[Node] = set()  # those of them whose rows share memory with nothing else
        self.borrowed: list[str] = []  # variables of the loop being written that belong to no node
        self.lines: list[str] = []
        self.peak_bytes = self._bytes = 0
        self.held: dict[Node, int] = {}  # the most bytes alive during each statement
        self._storage = Storage(graph)
        self._headings = comments.Headings()
        self._dying: dict[int, list[Node]] = defaultdict(list)
        self._holds: dict[str, Node] = {}  # variable -> the buffer that it keeps alive
        self._holders: dict[Node, int] = defaultdict(int)
        self._buffer: dict[Node, Node | None] = {}  # value -> the node that first allocated its memory
        self._size: dict[Node, int] = {}
        self._dead: dict[str, None] = {}  # variables to delete before the next allocation
        self._dead_bytes = 0
        self._worth_deleting = 0 if scope.frugal else tuning.DELETED_BYTES
        self._recycles = sum(not node.ndim for node in graph.nodes) > tuning.MOST_NAMED_SCALARS
        scope.titles.learn(graph)
        for node, variable in self.variables.items():
            scope.titles.note(node, variable)
        self._result: dict[Node, Node] = {}  # steps in place that build one value all take its name
        for node, source in reversed(self.plan.overwrites.items()):
            if _continues(node, source):
                self._result[source] = self._result.get(node, node)

    def write(self) -> Body:
        for position, node in enumerate(self.graph.nodes):
            if node.op is not INPUT and node.op is not PART and node not in self.plan.inline:
                so_far, self.peak_bytes = self.peak_bytes, 0
                self._statement(node, position)
                self.held[node] = max(self.peak_bytes, self._bytes)
                self.peak_bytes = max(self.peak_bytes, so_far)
        return self

    def results(self, weak: bool = False) -> list[str]:
        """The outputs, each sharing memory with nothing else."""
        claimed, texts = set(), []
        if self.scope.frugal:
            self.delete_dead()
        for node in self.graph.outputs:
            root = self.plan.root.get(node)
            if root is None or (self.plan.owns(root) and node in self.plan.whole and root not in claimed):
                texts.append(self.expressions.carried(node) if weak else self.expressions.read(node))
                claimed.add(root)
            else:
                texts.append(self.expressions.owned(node))
                self._bytes += node.type.nbytes
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        return texts

    def close(self) -> None:
        """End a loop's body: store its outputs, and free its large arrays and its names."""
        for node, store in self.sinks.items():
            self.emit(store(self.expressions.read(node, weak=True)))
        self._dying[FOREVER] = [
            node for node in dict.fromkeys(self.graph.outputs) if node in self.variables and node.inputs
        ]
        self.release(FOREVER)
        self.delete_dead()

    def emit(self, code: str, note: object = "") -> None:
        target, _, value = code.partition(" = ")
        if target != value:  # as where a box takes over its array's name
            self.lines.append(f"{code:{_COMMENT_COLUMN - 2}}  # {note}" if note else code)

    def move(self, moves: list[tuple[str, str]]) -> None:
        """Assign to several variables, as if all at once."""
        later = [set(re.findall(r"\w+", value)) for _, value in moves]
        if any(name in words for i, (name, _) in enumerate(moves) for words in later[i + 1 :]) or len(moves) <= 3:
            self.emit(" = ".join(", ".join(side) for side in zip(*moves)))
        else:  # Python would make a tuple of more
            self.lines += [f"{name} = {value}" for name, value in moves]

    def continues(self, tag: Tag) -> None:
        """Start under the heading of the statement that holds this body."""
        self._headings.due(tag)

    def announce(self, tag: Tag) -> None:
        if self._headings.due(tag):
            self.lines += [""] * bool(self.lines) + [comments.PYTHON.comment(comments.heading(tag))]

    def peak_beyond_results(self) -> int:
        return max(self.peak_bytes - sum(node.type.nbytes for node in self.graph.outputs), 0) + _CALL_BYTES

    def release(self, position: int) -> None:
        """Free the names of the values that the statement at `position` is the last to read."""
        for node in self._dying.pop(position, ()):
            name = self.variables[node]
            if name not in self.fixed:
                self.scope.titles.retire(name, recycled=self._recycles and not node.ndim)
                if name in self._holds:
                    self._dead[name] = None
                    self._dead_bytes += _ARRAY_BYTES + self._size[self._holds[name]]

    def hand_over(self, value: Node, reader: Node) -> str:
        """The variable of a value that nothing reads after `reader`, for that to keep; "" if there is none."""
        dying = self._dying[self.plan.position[reader]]
        if value not in dying or self.variables[value] in self.fixed:
            return ""
        dying.remove(value)
        return self.variables[value]

    def _drop(self, name: str) -> None:
        buffer = self._holds.pop(name, None)
        if buffer is not None:
            self._holders[buffer] -= 1
            self._bytes -= _ARRAY_BYTES + (0 if self._holders[buffer] else self._size[buffer])

    def delete_dead(self) -> None:
        """Small arrays wait until they add up."""
        if self._dead and self._dead_bytes >= self._worth_deleting:
            self.lines.append(f"del {', '.join(self._dead)}")
            for name in self._dead:
                self._drop(name)
            self._dead.clear()
            self._dead_bytes = 0

    def _buffer_of(self, node: Node) -> Node | None:
        while node not in self._buffer and node not in self.plan.copied and node not in self._storage.bytes:
            if not node.op.view or not node.ndim:
                return None
            node = node.inputs[0]
        return self._buffer.get(node, node)

    def bind(self, node: Node, name: str = "", shares: Node | None = None, size: int | None = None) -> str:
        """Give a node a variable, and account for its memory: that of `shares`, or new memory of `size`."""
        name, titles = name or self.targets.get(node, ""), self.scope.titles
        self._bytes += _SCALAR_BYTES * (not name and not node.ndim and not self._recycles)
        name = titles.note(self._result.get(node, node), name) if name else titles.take(self._result.get(node, node))
        self.variables[node] = name
        self._dead.pop(name, None)
        if self.plan.end[node] != FOREVER:
            self._dying[self.plan.end[node]].append(node)
        buffer = self._buffer[node] = self._buffer_of(shares or self.plan.overwrites.get(node) or node)
        if buffer is not None:
            self._size.setdefault(buffer, buffer.type.nbytes if size is None else size)
            self._bytes += _ARRAY_BYTES + (0 if self._holders[buffer] else self._size[buffer])
            self._holders[buffer] += 1
        self.peak_bytes = max(self.peak_bytes, self._bytes + self._scratch(node))
        self._drop(name)
        if buffer is not None:
            self._holds[name] = buffer
        return name

    def _scratch(self, node: Node) -> int:
        """What a statement allocates for a moment: its op's needs, and the values that are written into it."""
        total, stack = 0, [node.inputs[0] if node.op is PART else node]
        while stack:
            part = stack.pop()
            total += self._storage.scratch(part) if part.op not in COMPOUND else 0
            for source in part.inputs:
                if source.inputs and source in self.plan.inline:
                    stack.append(source)
                    if source not in self.plan.implicit and not self._holders.get(source):
                        total += self._storage.bytes.get(source, 0)
        return total

    def parts(self, node: Node) -> dict[int, Node]:
        return {user.params["index"]: user for user in self.plan.users[node]}

    def _statement(self, node: Node, position: int) -> None:
        allocates = node not in self.plan.overwrites and (not node.op.view or node in self._storage.bytes)
        if self.scope.frugal or (allocates and node.ndim):
            self.delete_dead()
        if node.op in COMPOUND:
            extra = COMPOUND[node.op](self, node)
            self.peak_bytes = max(self.peak_bytes, self._bytes + extra)
            if node.bodies:
                self._headings.forget()
            self.release(position)
        elif node.op is GUARD:
            self._guard(node)
            self.release(position)
        elif node.op.updates or node in self.plan.overwrites:
            self.announce(node)
            self._overwrite(node, position)
        else:
            self.announce(node)
            self._define_bodies(node)
            text = self.expressions.compute(node)
            self._forget_bodies(node)
            self.release(position)
            if node in self.sinks and not self.plan.users[node]:
                # The value gets no variable, but it exists until the sink has taken it.
                passing = self._storage.bytes.get(node, 0) + self._scratch(node)
                self.peak_bytes = max(self.peak_bytes, self._bytes + passing)
                self.emit(self.sinks.pop(node)(text))
            else:
                self._assign(node, text)
        if self._dying.get(position):  # a result that nothing reads
            self.release(position)

    def _define_bodies(self, node: Node) -> None:
        """An op that has no statements of its own is given each of its bodies as a local function."""
        scope = self.scope
        for name, graph in zip(node.op.bodies, node.bodies):
            scope.bodies[graph] = scope.names.take(name)
            parameters = list(map(scope.titles.take, graph.inputs))
            body = Body(scope, graph, parameters)
            body.lines += body.as_floats()
            results = body.write().results()
            lines = [*body.lines, f"return {syntax.tuple_of(results)}"]
            self.lines += [f"def {scope.bodies[graph]}({', '.join(parameters)}):", *indented(lines)]
            self.peak_bytes = max(self.peak_bytes, self._bytes + body.peak_bytes + node.type.nbytes)

    def _forget_bodies(self, node: Node) -> None:
        for graph in node.bodies:
            self.scope.names.release(self.scope.bodies.pop(graph))

    def as_floats(self) -> list[str]:
        """Statements that make Python floats of the inputs that are held as such."""
        plain = ((self.variables[node], node.dtype) for node in self.graph.inputs if self.expressions.is_python(node))
        return [f"{name} = {scalars.TYPES[dtype]}({name})" for name, dtype in plain]

    def _assign(self, node: Node, text: str) -> None:
        if not node.type.parts:
            names = [self.bind(node)]
            self.emit(f"{names[0]} = {text}", node.type if node.ndim else "")
        else:
            parts = self.parts(node)
            unused = (f"_{i}" if node.pinned else "_" for i in range(len(node.type.parts)))
            names = [self.bind(parts[i]) if i in parts else blank for i, blank in enumerate(unused)]
            self.emit(f"{', '.join(names)}{',' * (len(names) == 1)} = {text}", ", ".join(map(str, node.type.parts)))
        if node.pinned:
            for name, type in zip(names, node.type.parts or [node.type]):
                for axis, size in enumerate(type.shape):
                    if isinstance(size, sizes.Size) and size.name in node.found_sizes():
                        self.emit(f"{self.scope.size(size.name)} = {name}.shape[{axis}]")

    def _overwrite(self, node: Node, position: int) -> None:
        expressions, source = self.expressions, self.plan.overwrites.get(node)
        dying = self._dying.get(position, [])
        if source is not None and self.variables.get(source) in self.fixed:
            target = self.bind(node, self.variables[source])
        elif source is not None and source in dying and node not in self.targets and source in self._result:
            dying.remove(source)
            target = self.bind(node, self.variables[source])
        else:
            start = expressions.owned(node.inputs[0]) if source is None else expressions.read(source)
            if source in self.variables and not node.op.updates:  # one line can both compute and rename
                code = expressions.into(node, start)
                self.release(position)
                self.emit(f"{self.bind(node)} = {code}", node.type)
                return
            target = self.bind(node)
            self.emit(f"{target} = {start}", node.type)
            if source is not None:
                self.variables.setdefault(source, target)
        if node.op.updates:
            root = None if source is None else self.plan.root[source]
            shared = [root is not None and self.plan.root.get(x) is root for x in node.inputs[1:]]
            self.lines += expressions.update(node, target, shared)
        else:
            self.emit(expressions.augmented(node, target) or expressions.into(node, target))
        self.release(position)

    def _guard(self, node: Node) -> None:
        self.announce(node)
        source, expected = node.inputs[0], node.params["expected"]
        value = self.expressions.decided(source, node, "a guard is checked")
        if source.ndim:
            failed = f"not np.array_equal({self.scope.to_host(value)}, {self.scope.prelude.constant(expected)})"
        elif source.dtype == np.bool_:
            failed = syntax.logical("not", value) if expected.array else value
        else:
            failed = syntax.binary(value, "!=", syntax.number(expected.array))
        self.lines += [f"if {failed}:", f"    raise PathError({self.scope.prelude.message(node.params['message'])})"]
