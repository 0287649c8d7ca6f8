"""The nodes of one trace, its guards, and the example values that decisions are made on."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from gradfuse.compiler import origin, tuning
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import FORWARD, Array, Graph, Node, Op, Params, Tag, Type, context, interpret, now, sizes
from gradfuse.compiler.ops.basic import CONSTANT, GUARD, IDENTITY, INPUT, Data
from gradfuse.compiler.ops.control.counts import MEASURE
from gradfuse.compiler.ops.elementwise import MAXIMUM
from gradfuse.compiler.tracing.flow.indices import Form, Indices
from gradfuse.compiler.tracing.flow.staging import Staging, Unstageable
from gradfuse.compiler.tracing.values import Values

T = TypeVar("T")

_LARGEST_PROBE = 10**9
_TRACED_ONCE = "the step of a gf.scan is traced once for all steps, and a function under gf.vmap once for all rows"
MAX_NODES = 500_000  # operations; with their constants and their adjoints, that is about two million nodes


class LoopMarks(NamedTuple):
    """Where a `for` loop is, and the serial numbers at which each iteration starts and the last one ends."""

    origin: origin.Origin
    times: list[int]


class Journalling(Protocol):
    def writing(self, cell: Any) -> None:
        """Note what a cell holds, before that is replaced."""


class Ledger(context.Tracing):
    """An eager one computes each node as it is made. Any other computes only what a decision needs."""

    def __init__(self, eager: bool, implied: bool) -> None:
        self.eager = eager
        self.implied = implied  # of derivative rules alone, whose sizes the forward pass has already checked
        self.values: MutableMapping[Node, Array] = Values()
        self.sizes: dict[str, int] = {}
        self.pinned: list[Node] = []
        self.arguments: set[Node] = set()  # the inputs of the whole trace, which every recording captures
        self.tag: Tag | None = None  # overrides the stack, while derivative rules run
        self.layout_matters = False
        self.loops: list[LoopMarks] = []
        self.room = self.max_nodes = MAX_NODES
        self.step_start = 0  # the serial number at which the innermost `gf.scan` step began
        self.memo: dict[Hashable, Array] = {}
        self._checkpoint, self._checkpoints = 0, itertools.count(1)
        self._tags: dict[tuple[int, int], tuple[Tag, CodeType]] = {}  # by instruction; the code keeps its id its own
        self._specs: set[Node] = set()
        self._finders: dict[str, Node] = {}  # of the sizes that depend on values
        self.staging, self.indices = Staging(), Indices()
        self.journal: Journalling | None = None  # of the innermost arm or loop's body that is being traced
        self.since = 0  # the serial number at which that began
        self.fields: dict[str, tuple[Node, bool, str]] = {}  # what the labels in such code's messages stand for
        self._varies: MutableMapping[Node, frozenset[str]] = weakref.WeakKeyDictionary()
        self.size_stem, self._computed_sizes = "count", itertools.count()

    def checked(self) -> Self:
        active = context.ACTIVE.get()
        if active is not self and (active is not None or not self.is_ambient):
            raise GradfuseError(
                "a traced value is used outside the call that made it: after it, or in another thread or trace",
                "Return the value, with has_aux=True if it is not the loss, or pass it as an argument.",
            )
        return self

    is_ambient = False  # whether it is current when no other is

    @contextlib.contextmanager
    def standing_for(self, tag: Tag | None) -> Iterator[None]:
        """Give the nodes that are made here this tag, and not the line that is running."""
        outer, self.tag = self.tag, tag
        try:
            yield
        finally:
            self.tag = outer

    @contextlib.contextmanager
    def checkpointed(self) -> Iterator[None]:
        outer, self._checkpoint = self._checkpoint, self._checkpoint or next(self._checkpoints)
        try:
            yield
        finally:
            self._checkpoint = outer

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        outer, self.step_start = self.step_start, now()
        try:
            yield
        finally:
            self.step_start = outer

    def marking(self, items: Iterator[T]) -> Iterator[T]:
        """A loop's items, with a note of where its iterations start."""
        marks = LoopMarks(origin.caller(), [now()])
        try:
            for item in items:
                yield item
                marks.times.append(now())
        finally:
            if marks.times[-1] - marks.times[0] >= len(marks.times):  # else it traced nothing
                self.loops.append(marks)

    def here(self) -> Tag:
        """The tag of a node that is made now."""
        if (tag := self.tag) is None:
            frame = origin.users_frame()
            if frame is None or self.is_ambient or origin.came_installed(frame):
                return Tag(origin.of_frame(frame), FORWARD, self._checkpoint)
            if (known := self._tags.get(key := (id(frame.f_code), frame.f_lasti))) is None:
                known = self._tags[key] = Tag(origin.of_frame(frame)), frame.f_code
            tag = known[0]
        return Tag(tag.origin, tag.phase, self._checkpoint, tag.about) if self._checkpoint else tag

    def add(self, op: Op, inputs: tuple[Node, ...], params: Params) -> Node:
        return self.enter(Node(op, inputs, params, op.infer(*[node.type for node in inputs], **params), self.here()))

    def enter(self, node: Node) -> Node:
        if self.eager:
            self.values[node] = interpret.step(node, [self.values[source] for source in node.inputs], self.sizes)
            return node
        if node.inputs:
            self.room -= 1
            if self.room < 0 and not self.implied:
                raise GradfuseError(
                    f"the trace has passed {self.max_nodes:,} operations",
                    "If this loop is meant to run so long, write it with gf.scan, or raise max_nodes.",
                )
        if node.op.pinned(node):
            self.pinned.append(node)
            for name in node.found_sizes():
                self._finders.setdefault(name, node)
        return node

    def again(self, node: Node, inputs: Sequence[Node], tag: Tag | None = None) -> Node:
        """A node like this one, from the same line unless `tag` gives another."""
        outer, self.tag = self.tag, tag or node
        try:
            result = self.add(node.op, tuple(inputs), node.params)
        finally:
            self.tag = outer
        result.name = node.name
        return result

    def inline(self, graph: Graph, inputs: Sequence[Node], tag: Tag | None = None) -> list[Node]:
        """Add a graph's nodes, and return its outputs."""
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node not in new:
                new[node] = self.again(node, [new[source] for source in node.inputs], tag)
        return [new[output] for output in graph.outputs]

    def input(self, type: Type, example: Array | None = None, name: str = "") -> Node:
        node = INPUT.new(type, name)
        if example is None:
            self._specs.add(node)
        else:
            self.values[node] = example
        return node

    def new_size(self, bound: int | None = None) -> str:
        """A name for a size that depends on values."""
        name = f"{sizes.COMPUTED}{self.size_stem}{next(self._computed_sizes) or ''}"
        if bound is not None and (bounds := sizes.BOUNDS.get()) is not None:
            bounds[name] = bound
        return name

    def measure(self, node: Node) -> sizes.Dim:
        """A whole number as a size, or 0 if it is negative. Equal numbers get one name."""
        form = self.indices.of(node)
        clamped = self.indices.combined(form, "max", Form())
        if (size := clamped.as_size()) is not None:
            return size
        if (name := self.indices.names.get(clamped)) is None:
            most = clamped.most()
            self.indices.name(clamped, name := self.new_size(int(most) if most < tuning.UNKNOWN_STEPS else None))
        if (MEASURE, name) not in self.memo:
            if clamped != form:
                node = self.add(MAXIMUM, (node, CONSTANT.of(0, node.dtype, self.here())), {})
            self.memo[MEASURE, name] = self.add(MEASURE, (node,), {"name": name})
        return sizes.Size(name)

    def name_size(self, name: str, node: Node) -> None:
        """Make a whole number the size of this name, unless something has found that already."""
        if not any(name in finder.found_sizes() for finder in self.pinned):
            self.add(MEASURE, (node,), {"name": name})

    def guard(self, node: Node, expected: Array, cause: str, by: str = "") -> Node:
        place = self.here().origin
        message = f"{place.label}: {cause}" + (f"\n    {place.text}" if place.text else "")
        return self.add(GUARD, (node,), {"expected": Data(expected), "message": message} | ({"by": by} if by else {}))

    def forget_guards(self, kept: int) -> None:
        """Undo the guards of an attempt that was given up."""
        if not (dropped := set(self.pinned[kept:])):
            return
        self.memo = {
            key: value for key, value in self.memo.items() if not (isinstance(value, Node) and value in dropped)
        }
        del self.pinned[kept:]

    def varies_with(self, node: Node) -> frozenset[str]:
        """Which of "input", "spec" and "size" (a named one) the node's value depends on."""
        stack = [node]
        while stack:
            top = stack.pop()
            sources = self._sources(top)
            missing = [source for source in sources if source not in self._varies]
            if missing:
                stack += [top, *missing]
            elif top not in self._varies:
                # An identity marks what is differentiated, which is no constant even if its value is.
                found = {"spec" if top in self._specs else "input"} if top.op in (INPUT, IDENTITY) else set()
                for name in top.parameter_sizes() - self._finders.keys() if top.params else ():
                    found.add("spec" if name.startswith(sizes.COMPUTED) else "size")
                self._varies[top] = frozenset(found.union(*(self._varies[source] for source in sources)))
        return self._varies[node]

    def _sources(self, node: Node) -> Sequence[Node]:
        """Its inputs, and the nodes that find the sizes in its parameters."""
        if not self._finders or not node.params or node.op is CONSTANT:
            return node.inputs
        finders = (self._finders.get(name, node) for name in sorted(node.parameter_sizes()))
        return [*node.inputs, *(finder for finder in finders if finder is not node)]

    def finders(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that must be evaluated along with these, for the sizes that they find."""
        seen, stack = set[Node](), list(nodes) if self._finders else []
        while stack:
            if (node := stack.pop()) not in seen and node not in self.values:
                seen.add(node)
                stack += self._sources(node)
        return [node for node in seen if node.pinned]

    def is_constant(self, node: Node) -> bool:
        return not self.varies_with(node)

    def has_example(self, node: Node) -> bool:
        return self.eager or self.varies_with(node) <= {"input"}

    def example(self, node: Node) -> Array:
        if not self.eager:
            with np.errstate(all="ignore"):
                interpret.evaluate([*self.finders([node]), node], self.values, self.sizes)
        return self.values[node]

    def decide(self, node: Node) -> Array:
        """The value of a node that Python needs now. Each call then checks that it is the same."""
        if self.eager or self.is_constant(node):
            return self.example(node)
        value = self.example(node) if self.has_example(node) else self._for_every_size(node)
        self.guard(
            node,
            value,
            "these arguments decide this line differently from those that the function was compiled for; "
            "use np.where in place of the decision, or compile for these arguments",
            origin.deciding(),
        )
        return value

    def _for_every_size(self, node: Node) -> Array:
        """A decision such as `n > 0`, which comes out the same for all but empty arrays."""
        if self.varies_with(node) != {"size"}:
            if self.staging.loops:
                raise Unstageable(f"{origin.caller().label} needs a plain value of what differs from step to step")
            lack = _TRACED_ONCE if self.step_start else "a gf.spec has no values"
            reason = self.staging.reasons.get(self.here().origin)
            raise GradfuseError(
                f"Python needs a value here, but {lack}"
                + (f"; it is left to Python because {reason}" if reason else ""),
                "Use np.where in place of the decision, or use a plain loop and example arrays.",
            )
        graph = Graph.reaching((), [node])
        names = sorted({name for n in graph.nodes for name in sizes.names_in(tuple(n.params.values()))})
        found = set()
        if all(not n.shape for n in graph.nodes):
            for probe, shift in itertools.product((1, 2, 3, 4, 5, 7, _LARGEST_PROBE), (0, 1)):
                values: dict[Node, Array] = {}
                interpret.evaluate([node], values, {name: probe + shift * i for i, name in enumerate(names)})
                found.add(values[node])
        if len(found) != 1:
            raise GradfuseError(
                f"a concrete size is needed here, but {' and '.join(names)} can be anything in a call",
                "Use array operations over that axis in place of Python, or give the size as a number.",
            )
        return found.pop()
