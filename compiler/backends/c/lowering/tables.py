"""A graph that is too long to write out, as a table of its nodes and a loop that runs the rows.

Nodes that do the same share one piece of code, which a row of the table chooses and gives its operands. Values lie in
pools, one for each type. Nothing is fused, but the C does not grow with the graph.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradfuse.compiler.backends.c.lowering.graphs import Lowering, require_types
from gradfuse.compiler.backends.c.places import Buffer, Role, product
from gradfuse.compiler.backends.c.steps import Address, Code, Extent, Repeat, Step, Switch, counter
from gradfuse.compiler.ir import Graph, Node, Type, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE, Data, part, value_of
from gradfuse.compiler.ops.indexing import PUT_SLICE, SLICE, WHOLE, Span
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At
from gradfuse.compiler.passes.cleanup import dce


@dataclass(eq=False)
class _Pool:
    """Values of one type. One of constants has them in `values`, and one of a single array is that array."""

    type: Type
    buffer: Buffer | None = None
    values: list[object] = field(default_factory=list)
    free: list[int] = field(default_factory=list)
    size: int = 0

    def take(self) -> int:
        self.size += not self.free
        return self.free.pop() if self.free else self.size - 1


_Place = tuple[_Pool, int]


def _with_positions(node: Node) -> Node | None:
    """A slice whose starts are inputs, so that slices at different places do the same."""
    shape = node.inputs[0].shape if node.op in (SLICE, PUT_SLICE) else None
    if shape is None or sizes.names_in((shape, node.params["index"])):
        return None
    items, starts = [], []
    for item, size in zip(node.params["index"], shape):
        picked = range(size)[slice(*item) if isinstance(item, Span) else item]  # type: ignore[arg-type]
        if isinstance(picked, int) or (item != WHOLE and picked and picked.step > 0):
            item = At(lies="inside") if isinstance(picked, int) else At(len(picked), picked.step, "inside")
            starts.append(CONSTANT.of(picked if isinstance(picked, int) else picked[0], np.int64))
        items.append(item)
    op = SLICE_AT if node.op is SLICE else PUT_AT
    return Node(op, (*node.inputs, *starts), node.params | {"index": tuple(items)}, node.type, node) if starts else None


class _Table:
    def __init__(self, low: Lowering) -> None:
        self.low, self.graph = low, dce(low.graph.rewritten(lambda _, node: _with_positions(node)))
        self.places: dict[Node, _Place] = {
            x: (_Pool(x.type, low.memory(own), size=1), 0) for x, own in zip(self.graph.inputs, low.graph.inputs)
        }
        self._working: dict[Type, _Pool] = {}
        self._constants: dict[Type, _Pool] = {}
        self._parts: dict[Node, list[Node]] = defaultdict(list)
        self._last = {source: node for node in self.graph.nodes for source in node.inputs}
        for node in self.graph.nodes:
            if node.op is PART:
                self._parts[node.inputs[0]].append(node)
        for node in self.graph.outputs:
            self._last[node] = node

    def _pool(self, pools: dict[Type, _Pool], type: Type) -> _Pool:
        return pools.get(type) or pools.setdefault(type, _Pool(type))

    def _results(self, node: Node) -> list[Node]:
        return self._parts[node] if node.type.several_results else [node] * (node in self._last or not node.pinned)

    def _is_spent(self, source: Node, node: Node) -> bool:
        return self._last.get(source) is node and self.places[source][0] is self._working.get(source.type)

    def _place(self, node: Node) -> None:
        """An update takes the place of what it updates, if that is spent. Other results get free places."""
        spent = [source for source in dict.fromkeys(node.inputs) if self._is_spent(source, node)]
        if node.op.updates and spent[:1] == [node.inputs[0]] and node.inputs.count(spent[0]) == 1:
            self.places[node] = self.places[spent.pop(0)]
        elif node.op is CONSTANT:
            pool = self._pool(self._constants, node.type)
            self.places[node] = pool, pool.take()
            pool.values.append(value_of(node))
        elif node.found_sizes():  # for which no pool can be made beforehand
            self.places |= {x: (_Pool(x.type, size=1), 0) for x in self._results(node)}
        else:
            for result in self._results(node):
                pool = self._pool(self._working, result.type)
                self.places[result] = pool, pool.take()
            spent += [result for result in self._results(node) if result not in self._last]
        for pool, slot in map(self.places.__getitem__, spent):
            pool.free.append(slot)

    def _pointer(self, node: Node, slot: c.Expr, role: Role, lines: list[Step]) -> Buffer:
        pool = self.places[node][0]
        assert pool.buffer is not None
        if pool.buffer.type == pool.type:
            return pool.buffer
        buffer, items = Buffer(node.type, "operand", role), product((*node.shape, 1 + pool.buffer.is_complex))
        found = c.plus(Address(pool.buffer), slot if items == 1 else c.times(slot, Extent(items)))
        lines.append(Code(c.Declare(Address(buffer), found), writes=[buffer]))
        return buffer

    def _alone(self, node: Node, slots: Iterable[c.Expr]) -> list[Step]:
        """The steps of one node, given the slots of its inputs and then of its results."""
        own, results, lines = [INPUT.new(source.type) for source in node.inputs], self._results(node), list[Step]()
        made = Node(node.op, tuple(own), node.params, node.type, node)
        outputs = [made if x is node else part(made, x.params["index"]) for x in results]
        in_place = node.op.updates and self.places[node] == self.places[node.inputs[0]]
        roles = [Role.RESULT] * in_place + [Role.GIVEN] * (len(own) - in_place) + [Role.RESULT] * len(results)
        finds = bool(node.found_sizes())
        operands = [*node.inputs, *(() if finds or in_place else results)]
        buffers = [self._pointer(x, slot, role, lines) for x, slot, role in zip(operands, slots, roles)]
        graph = Graph(tuple(own), list(dict.fromkeys([*own, made, *outputs])), tuple(outputs))
        body = Lowering(self.low.shared, graph, buffers[: len(own)], buffers[:in_place])
        body.run(list(zip(outputs, buffers[:1] if in_place else buffers[len(own) :])))
        for result, output in zip(results, outputs) if finds else ():
            self.places[result][0].buffer = body.memory(output)
        return lines + body.steps

    def _rows(self, nodes: Sequence[Node]) -> list[Step]:
        at, numbers, cases = counter("at"), list[int](), list[list[Step]]()
        table, known = Buffer(Type((0,), np.dtype(np.int32)), "table", Role.GIVEN), dict[Hashable, int]()
        for node in nodes:
            results = self._results(node)
            places = [self.places[x] for x in (*node.inputs, *results)]
            in_place = node.op.updates and places[0] == self.places[node]
            used = [x.params["index"] for x in results] if node.type.parts else ()
            key = node.op, node.params and node.settings or None, in_place, *used, *[pool for pool, _ in places]
            if (case := known.setdefault(key, len(cases))) == len(cases):
                slots = (c.Item(Address(table), c.plus(at, c.integer(i + 1))) for i in range(len(places)))
                onward = Code(c.Assign(at, c.integer(1 + len(places)), "+"), writes=[at.element.buffer])
                cases.append([*self._alone(node, slots), onward])
            numbers += [case, *[slot for _, slot in places]]
        table.type = Type((len(numbers),), table.type.dtype)
        twin = self.low.shared.constants.setdefault(Data(np.array(numbers, np.int32)), table)
        start = Code(c.Assign(at, c.ZERO), *[c.Declare(Address(table), Address(twin))] * (twin is not table))
        start.writes.add(at.element.buffer)
        head = Code(c.Binary(at, "<", c.integer(len(numbers))), writes=self._buffers(nodes), tag=nodes[0])
        return [start, Repeat(head, [Switch(Code(c.Item(Address(table), at)), *cases)])]

    def _buffers(self, nodes: Iterable[Node]) -> list[Buffer]:
        """The pools of these nodes' results, which must outlive the pointers into them."""
        pools = dict.fromkeys(self.places[x][0] for node in nodes for x in self._results(node))
        return [pool.buffer for pool in pools if pool.buffer is not None]

    def write(self) -> None:
        low, nodes = self.low, [node for node in self.graph.nodes if node.op not in (INPUT, PART)]
        for node in nodes:
            self._place(node)
        for pool in (*self._working.values(), *self._constants.values()):
            pool.buffer = Buffer(Type((pool.size, *pool.type.shape), pool.type.dtype), "pool")
            if pool.values:
                pool.buffer.role = Role.GIVEN
                pool.buffer = low.shared.constants.setdefault(Data(np.array(pool.values, pool.type.dtype)), pool.buffer)
        steps = (node for node in nodes if node.op is not CONSTANT)
        for finds, run in itertools.groupby(steps, lambda node: bool(node.found_sizes())):
            for node in run if finds else ():
                low.steps += self._alone(node, [c.integer(self.places[x][1]) for x in node.inputs])
            low.steps += [] if finds else self._rows(list(run))
        for node, own in zip(self.graph.outputs, low.graph.outputs):
            if own.op not in (INPUT, CONSTANT, SIZE) and low.stored(own) is None:
                source = self._pointer(node, c.integer(self.places[node][1]), Role.GIVEN, low.steps)
                low.hold(own, source)
                low.hold(own, low.fresh(own, own))
        pools = dict.fromkeys(pool.buffer for pool, _ in self.places.values())
        low.steps.append(Code(writes=[pool for pool in pools if pool and pool.role is Role.TEMPORARY]))


def in_a_table(low: Lowering) -> None:
    require_types([x for x in low.graph.nodes if not x.type.several_results and x.dtype != object])
    _Table(low).write()
