"""A graph as steps over buffers: one nest for each stored node, which `nests.py` then joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.lowering import inlining, views
from gradfuse.compiler.backends.c.places import (
    Affine,
    Buffer,
    Element,
    Index,
    Lookup,
    Role,
    merges,
    plus,
    product,
    reindexed,
    spanning,
)
from gradfuse.compiler.backends.c.steps import (
    Address,
    Apply,
    Callback,
    Code,
    Contents,
    Extent,
    Nest,
    Number,
    Position,
    Step,
    Store,
    Value,
)
from gradfuse.compiler.ir import UNTAGGED, Array, DType, Graph, Node, Op, Tag, Type, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE, Data, value_of
from gradfuse.compiler.ops.c_forms import Ufunc
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.elementwise import ADD, IMAG, REAL, Elementwise
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.moving import SLICE_AT, At
from gradfuse.compiler.ops.shape import RESHAPE

# How to compute the nodes that are neither views nor elementwise, by op or by class of op.
RULES: dict[Op | type[Op], Callable[[Lowering, Node], None]] = {}


class UnsupportedError(Exception):
    """A function that must run in its NumPy form as a whole."""


@dataclass
class Shared:
    """What the graphs of one function have in common."""

    frugal: bool  # under a budget
    in_a_table: Callable[[Lowering], None]  # computes a graph that is too long to write out
    constants: dict[Data, Buffer] = field(default_factory=dict)
    conditions: dict[tuple[Dim, str, Dim], None] = field(default_factory=dict)  # on the arguments' sizes
    uses_blas: bool = False
    ufuncs: dict[Ufunc, None] = field(default_factory=dict)


def require_types(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.dtype == object or not c.can_hold(node.dtype):
            raise UnsupportedError(f"C has no {node.dtype}")


def number(value: Array, dtype: DType) -> Number:
    return Number(Data(np.asarray(value, dtype)))


def apply(op: Elementwise, *operands: Value) -> Apply:
    return Apply(op.c[operands[-1].dtype.kind], operands, operands[-1].dtype)


def part_of(value: Value, part: int) -> Value:
    """The real or the imaginary part of a complex number, which is never computed where it is read."""
    if isinstance(value, Number):
        return Number(Data(value.data.array.imag if part else value.data.array.real))
    assert isinstance(value, Element)
    return replace(value, part=part)


class Lowering:
    """`inputs` hold the graph's inputs, and those in `writable` may be overwritten. `outer` has the enclosing graph."""

    def __init__(
        self,
        shared: Shared,
        graph: Graph,
        inputs: Sequence[Buffer],
        writable: Sequence[Buffer] = (),
        outer: Lowering | None = None,
    ) -> None:
        self.shared, self.graph, self.outer = shared, graph, outer
        self.steps: list[Step] = []
        self.users, self.position = graph.users(), 0
        self.tag: Tag = UNTAGGED
        self.invariant: set[Buffer] = set()  # inputs that are the same in each step of the enclosing loop
        self._is_long = sum(bool(x.inputs) and x.op is not PART for x in graph.nodes) > tuning.C_LONGEST_GRAPH
        self._native = set() if self._is_long else set(filter(inlining.is_native, graph.nodes))
        self._inline = set() if self._is_long else inlining.inlined(graph, self._native)
        self._last: dict[Node, float] = dict.fromkeys(graph.outputs, math.inf)
        for position, node in reversed(list(enumerate(graph.nodes))):
            read_at = self._last.get(node, 0) if node in self._inline else position
            for source in node.inputs:
                self._last[source] = max(self._last.get(source, 0), read_at)
        self._buffers: dict[Node, Buffer] = {}
        self._until: dict[Buffer, float] = {}  # for those that may be overwritten, the position of the last read
        self._destinations: dict[Node, Buffer] = {}
        self._starts: dict[Node, list[Affine]] = {}
        self._until.update(dict.fromkeys(writable, 0))
        self.piled: set[Buffer] = set()  # those that last to the end of the call
        self._boxed = {node.inputs[0] for node in graph.nodes if node.op is BOX and node.inputs}
        self._last |= dict.fromkeys(self._boxed - self._inline, math.inf)
        self._required: set[tuple[Dim, str, Dim]] = set()
        self._sized = 0  # the position in `steps` from which all sizes so far are known
        for node, buffer in zip(graph.inputs, inputs, strict=True):
            self.hold(node, buffer)

    def run(self, results: Sequence[tuple[Node, Buffer]] = ()) -> None:
        """Compute the graph, and leave each of `results` in its buffer."""
        for node, buffer in results:
            self._send(node, buffer)
        if self._is_long:
            self.shared.in_a_table(self)
        else:
            self._node_by_node()
        self.position = len(self.graph.nodes)
        for node, buffer in results:
            if self.stored(node) is not buffer:
                self.tag = node
                self.copy(node, buffer)

    def _node_by_node(self) -> None:
        waiting: list[Node] = []
        for position, node in enumerate(self.graph.nodes):
            self.position = position
            if node.op in (INPUT, CONSTANT, SIZE, PART):
                continue
            if node not in self._native:
                waiting += [node, *(self.users[node] if node.type.parts else ())]
                continue
            self.call_numpy(waiting)
            self.tag, waiting = node, []
            self._compute(node)
            self._sized = len(self.steps) if node.pinned else self._sized
        self.call_numpy(waiting)

    def _send(self, node: Node, buffer: Buffer) -> None:
        """Have a result made in its place, from the start of a chain of updates."""
        while node not in self._destinations:
            self._destinations[node] = buffer
            if not (node.op.updates or node.op is RESHAPE) or node not in self._native:
                return
            node = node.inputs[0]
            if len(self.users[node]) > 1 or node in self.graph.outputs or node not in self._native or not node.ndim:
                return

    def _compute(self, node: Node) -> None:
        for size in node.shape:
            self.require(0, "<=", size)
        if node.op is SLICE_AT:
            self._starts[node] = self.positions(node, node.inputs[1:])
        if node in self._inline or node in self._buffers:
            return
        if node.op is RESHAPE and node.ndim and (shared := self.stored(node)) is not None:
            self.hold(node, shared)
        elif node.op in inlining.VIEWS or inlining.has_form(node):
            buffer = self.new(node)
            if node.op is SLICE and not node.ndim and node.inputs[0].name:
                buffer.name = buffer.name or f"{node.inputs[0].name} {node.params['index']}"
            self.fill(buffer, node.shape, lambda index: self._computed(node, index))
            self.hold(node, buffer)
        else:
            rule = RULES.get(node.op) or next(RULES[kind] for kind in type(node.op).__mro__ if kind in RULES)
            rule(self, node)

    def require(self, a: Dim, symbol: str, b: Dim) -> None:
        """Leave the call to NumPy unless this holds of two sizes."""
        if symbol == "==" and a == b or symbol == "<=" and a == 0 and isinstance(b, sizes.Size) and b.is_natural:
            return
        if sizes.is_static((a, b)) and {"==": a == b, "<": a < b, "<=": a <= b}[symbol]:
            return
        if any(name.startswith(sizes.COMPUTED) for name in sizes.names_in((a, b))):
            if (a, symbol, b) not in self._required:  # as early as it can be, where it keeps no nests apart
                self._required.add((a, symbol, b))
                test = c.Binary(Extent(a), c.OPPOSITE[symbol], Extent(b))
                self.steps.insert(self._sized, Code(runtime.give_up_if(test, "BAD_SIZE")))
        else:
            self.shared.conditions[a, symbol, b] = None

    def used_parts(self, node: Node) -> dict[int, Node]:
        return {x.params["index"]: x for x in self.users[node] if self.users[x] or x in self.graph.outputs}

    def new(self, node: Node) -> Buffer:
        """A buffer for a node's value, which the caller fills and then holds."""
        if node in self._destinations:
            self._until.setdefault(self._destinations[node], 0)
            return self._destinations[node]
        return self.on_the_pile(node) if node in self._boxed else self.private(node)

    def private(self, node: Node) -> Buffer:
        buffer = Buffer(node.type, node.name)
        self._until[buffer] = 0
        return buffer

    def on_the_pile(self, node: Node) -> Buffer:
        buffer = Buffer(node.type, node.name, Role.RESULT)
        taken = c.call("PILED", Extent(product((*node.shape, node.dtype.itemsize))))
        self.steps.append(Code(c.Declare(Address(buffer), taken), writes=[buffer], fixed=False))
        self.piled.add(buffer)
        return buffer

    def hold(self, node: Node, buffer: Buffer) -> None:
        self._buffers[node] = buffer
        buffer.name = buffer.name or node.name
        if buffer in self._until:
            self._until[buffer] = max(self._until[buffer], self._last.get(node, 0))

    def stored(self, node: Node) -> Buffer | None:
        """The buffer that has a node's elements in C order, if one does."""
        while node not in self._buffers and node.op is RESHAPE and node in self._native and node.ndim:
            self.require(product(node.shape), "==", product(node.inputs[0].shape))
            node = node.inputs[0]
        if node.op is CONSTANT and (node.ndim or not c.is_native(node.dtype)):
            return self.shared.constants.setdefault(node.params["data"], Buffer(node.type, node.name, Role.GIVEN))
        return self._buffers.get(node)

    def memory(self, node: Node) -> Buffer:
        """A buffer with a node's elements in C order."""
        buffer = self.stored(node)
        if buffer is None:
            buffer = self.new(node)
            self.copy(node, buffer)
            self.hold(node, buffer)
        return buffer

    def taken(self, source: Node, node: Node | None) -> Buffer:
        """A buffer for `node` to overwrite, which holds `source`: its own if nothing reads that any more."""
        buffer = self.stored(source)
        if buffer is None or self._until.get(buffer, math.inf) > self.position:
            return self.fresh(source, node)
        return buffer

    def total_for(self, node: Node) -> tuple[Node, Buffer] | None:
        """If a node is at once added to a spent array of its own type, that addition and that array's buffer."""
        readers, after = self.users[node], self.graph.nodes[self.position + 1 : self.position + 2]
        if readers != list(after) or not readers or readers[0].op is not ADD or node in self.graph.outputs:
            return None
        other = readers[0].inputs[readers[0].inputs[0] is node]
        buffer = self._buffers.get(other) if other.type == node.type else None
        spent = buffer is not None and self._until.get(buffer, math.inf) <= self.position + 1
        return (readers[0], buffer) if buffer and spent else None

    def fresh(self, source: Node, node: Node | None) -> Buffer:
        buffer = Buffer(source.type, source.name) if node is None else self.new(node)
        self._until.setdefault(buffer, 0)
        self.copy(source, buffer)
        return buffer

    def copy(self, node: Node, buffer: Buffer) -> None:
        if c.can_hold(node.dtype) and 0 not in node.shape:
            self.fill(buffer, node.shape, lambda index: self.read(node, index))
        else:
            source, count = self.memory(node), product((*node.shape, node.dtype.itemsize))
            self.steps.append(
                Code(
                    c.Do(c.call("memcpy", Address(buffer), Address(source), Extent(count))),
                    writes=[buffer],
                    title="memcpy",
                )
            )

    def fill(self, buffer: Buffer, shape: Shape, value: Callable[[Index], Value]) -> None:
        space, index = spanning(shape)
        self.write(space, self.at(buffer, shape, index), value(index))

    def write(
        self,
        space: Shape,
        target: Element,
        value: Value,
        combine: Elementwise | None = None,
        first: Number | None = None,
    ) -> None:
        if target.dtype.kind == "c":
            self.write_parts(space, target, [part_of(value, 0), part_of(value, 1)], combine, plain=True)
        elif 0 not in space:
            self.steps.append(Nest(space, [Store(target, value, self.tag, combine, first)]))

    def write_parts(
        self,
        space: Shape,
        target: Element,
        parts: Sequence[Value],
        combine: Elementwise | None = None,
        plain: bool = False,
    ) -> None:
        """A `plain` loop moves each number whole, where vectors would take it apart."""
        stores = [Store(replace(target, part=part), value, self.tag, combine) for part, value in enumerate(parts)]
        for store in stores if plain else ():
            store.lanes = ""
        groups = [stores] if stores[0].lanes == stores[1].lanes and space else [[store] for store in stores]
        self.steps += [Nest(space, group) for group in groups if 0 not in space]

    def at(self, buffer: Buffer, shape: Shape, index: Index) -> Element:
        """An element of a buffer that is seen in another shape."""
        return Element(buffer, reindexed(index, shape, buffer.shape))

    def read(self, node: Node, index: Index) -> Value:
        if node.op is CONSTANT and node.type.elements == 1:
            return number(node.params["data"].array.reshape(()), node.dtype)
        if node.op is SIZE:
            return Position(Affine(node.params["size"]))
        buffer = self.stored(node)
        return self._computed(node, index) if buffer is None else self.at(buffer, node.shape, index)

    def element(self, node: Node, index: Index) -> Element:
        """A node's value, as an element in memory."""
        value = self.read(node, index)
        return value if isinstance(value, Element) else self.at(self.memory(node), node.shape, index)

    def operand(self, node: Node, index: Index, shape: Shape) -> Value:
        return self.read(node, views.stretched(index, shape, node.shape, self.require))

    def _computed(self, node: Node, index: Index) -> Value:
        source = node.inputs[0]
        if node.op in (REAL, IMAG):
            return part_of(self.read(source, index), int(node.op is IMAG))
        if isinstance(node.op, Elementwise):
            operands = tuple(self.operand(x, index, node.shape) for x in node.inputs)
            return Apply(inlining.form_of(node), operands, node.dtype, node.name, node)
        if node.op is RANGE:
            steps = index[0].scaled(node.params["step"])
            if (first := value_of(source)) is not None:
                return Position(steps.shifted(int(first)))
            return apply(ADD, self.read(source, ()), Position(steps))
        if node.op in (SLICE, SLICE_AT):
            starts = iter(self._starts.get(node, ()))
            return self.read(source, views.sliced(index, node.params["index"], source.shape, starts, self.require))
        if node.op is not RESHAPE:
            return self.read(source, views.moved(node, index, self.require))
        self.require(product(node.shape), "==", product(source.shape))
        if merges(source.shape, node.shape):
            return self.at(self.memory(source), node.shape, index)
        return self.read(source, reindexed(index, node.shape, source.shape))

    def positions(self, node: Node, given: Sequence[Node]) -> list[Affine]:
        """The run-time positions of a slice, each in a variable once it is known to be in range."""
        items = [(item, size) for item, size in zip(node.params["index"], node.inputs[0].shape) if type(item) is At]
        found = []
        for (item, size), source in zip(items, given, strict=True):
            if item.lies == "inside":
                known = value_of(source)
                found.append(Affine.of(Lookup(self.element(source, ()), None)) if known is None else Affine(int(known)))
                continue
            start = Element(Buffer(Type((), np.dtype(np.int64)), source.name or "at"))
            reach = 0 if item.length is None else (item.length - 1) * item.step
            if item.step < 0:
                raise UnsupportedError("a moving slice runs backward")
            at, given_at = Contents(start), Contents(self.element(source, ()))
            counted = c.Choice(c.Binary(given_at, "<", c.ZERO), c.plus(given_at, Extent(size)), given_at)
            outside = c.Binary(c.Binary(at, "<", c.ZERO), "||", c.Binary(at, ">=", Extent(plus(size, -reach))))
            find = c.Assign(at, counted if item.length is None else given_at)
            self.steps.append(Code(find, runtime.give_up_if(outside, "BAD_INDEX"), writes=[start.buffer], fixed=False))
            found.append(Affine.of(Lookup(start, None)))
        return found

    def callback(self, nodes: list[Node]) -> Callback:
        members, outputs = set(nodes), set(self.graph.outputs)
        read = dict.fromkeys(source for node in nodes for source in node.inputs if source not in members)
        new = {node: node if node.op in (CONSTANT, SIZE) else INPUT.standing_for(node) for node in read}
        given = [node for node in read if new[node] is not node]
        if any(node.type.parts for node in given):
            raise UnsupportedError("NumPy reads a loop's results as a whole")
        for node in nodes:
            new[node] = node.on(tuple(new[source] for source in node.inputs))
        leaving = [node for node in nodes if node in outputs or not members.issuperset(self.users.get(node, ()))]
        require_types([*given, *leaving])
        graph = Graph(tuple(new[node] for node in given), list(new.values()), tuple(new[node] for node in leaving))
        self._boxed.difference_update(leaving)  # room on the pile is taken at once, and their sizes may not be known
        inputs, results = [self.memory(node) for node in given], [self.new(node) for node in leaving]
        for node, buffer in zip(leaving, results):
            self.hold(node, buffer)
        found = sorted({name for node in nodes for name in node.found_sizes()})
        return Callback(graph, inputs, results, found)

    def call_numpy(self, nodes: list[Node]) -> None:
        if nodes:
            self.steps.append(self.callback(nodes))
            self._sized = len(self.steps)
