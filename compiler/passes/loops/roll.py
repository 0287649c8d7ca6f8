"""Roll the iterations of a Python `for` loop into one loop node, where they are the same up to indices and constants.

The marks that the tracer left only say where to look. Whether iterations match is decided from the graph alone.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Tag, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, Data, part
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.indexing import PUT_SLICE, SLICE, WHOLE, Index, Span
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At
from gradfuse.compiler.ops.shape import BROADCAST, STACK
from gradfuse.compiler.tracing.ledger import LoopMarks

Iteration = Sequence[Node]


def _moving(node: Node) -> tuple[Index, list[int]]:
    """A slice's index with its positions taken out, and those positions."""
    index: list[Any] = []
    positions: list[int] = []
    for item, size in zip(node.params["index"], node.inputs[0].shape):
        if type(item) is int:
            index.append(At())
            positions.append(item)
        elif isinstance(item, Span) and item != WHOLE and item.step > 0 and sizes.is_static((size, *item)):
            picked = range(size)[slice(*item)]
            index.append(At(len(picked), item.step) if picked else item)
            positions += picked[:1]
        else:
            index.append(item)
    return tuple(index), positions


def _form(nodes: Iteration, local: dict[Node, int]) -> Hashable:
    """What must be equal for two iterations to be one step."""
    form = []
    for node in nodes:
        if node.op is CONSTANT:
            params: Hashable = None
        elif node.op is SLICE or node.op is PUT_SLICE:
            params = _moving(node)[0], node.params.get("add")
        else:
            params = node.settings
        form.append((node.op, node.type, params, tuple([local.get(source, source.type) for source in node.inputs])))
    return tuple(form)


class _Source(NamedTuple):
    """Where a step's input from outside itself comes from: `offset` of the step `lag` before, or outside the loop."""

    lag: int = 0
    offset: int = 0
    varies: bool = False


class _Roller:
    """One sweep, over loops none of which is inside another."""

    def __init__(self, graph: Graph, time: dict[Node, int]) -> None:
        self.graph, self.time = graph, time
        self.times = [time[node] for node in graph.nodes]
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.last_read = {source: i for i, node in enumerate(graph.nodes) for source in node.inputs}
        self.last_read.update(dict.fromkeys(graph.outputs, len(graph)))
        self.new: dict[Node, Node] = {}
        self.nodes: list[Node] = []
        self.copied = 0  # how many of the graph's nodes have been dealt with

    def run(self, loops: list[LoopMarks]) -> Graph:
        for marks in loops:
            cuts = [bisect.bisect_left(self.times, time) for time in marks.times]
            if cuts[0] >= self.copied:
                segments = [self.graph.nodes[a:b] for a, b in itertools.pairwise(cuts) if a < b]
                forms = (_form(nodes, dict(zip(nodes, itertools.count()))) for nodes in segments)
                for _, run in itertools.groupby(zip(forms, segments), key=lambda pair: pair[0]):
                    for steps, sources in reversed(list(self._steady_parts([nodes for _, nodes in run]))):
                        self._roll(steps, sources, Tag(marks.origin))
        self._copy_up_to(len(self.graph))
        return Graph(self.graph.inputs, self.nodes, tuple(self.new[output] for output in self.graph.outputs))

    def _copy_up_to(self, stop: int) -> None:
        for node in self.graph.nodes[self.copied : stop]:
            self.new[node] = self._place(node.on(tuple([self.new[source] for source in node.inputs])), self.time[node])
        self.copied = stop

    def _place(self, node: Node, time: int) -> Node:
        self.nodes.append(node)
        self.time[node] = time
        return node

    def _steady_parts(self, run: list[Iteration]) -> Iterator[tuple[list[Iteration], dict[tuple[int, int], _Source]]]:
        """From the end backwards, the stretches over which every input keeps coming from the same place."""
        if len(run) < tuning.FEWEST_STEPS or any(node.op is INPUT for node in run[0]):
            return
        first = self.position[run[0][0]]
        slots = [(o, i) for o, n in enumerate(run[0]) for i, x in enumerate(n.inputs) if self.position[x] < first]
        end = len(run)
        while end >= tuning.FEWEST_STEPS:
            sources = {slot: self._source(run, end - 1, slot) for slot in slots}
            start = self._start(run, end, sources)
            if end - start >= tuning.FEWEST_STEPS:
                yield run[start:end], sources
            end = min(start, end - 1)

    def _source(self, run: list[Iteration], last: int, slot: tuple[int, int]) -> _Source:
        node, before = (run[j][slot[0]].inputs[slot[1]] for j in (last, last - 1))
        steps, offset = divmod(self.position[node] - self.position[run[last][0]], len(run[0]))
        if node is not before and -steps <= tuning.LONGEST_LAG:
            return _Source(-steps, offset)
        return _Source(varies=node is not before)

    def _start(self, run: list[Iteration], end: int, sources: dict[tuple[int, int], _Source]) -> int:
        """The first iteration from which the sources hold."""
        start, latest = 0, -1
        for j in reversed(range(end)):
            for (offset, i), source in sources.items():
                node = run[j][offset].inputs[i]
                if source.lag:
                    if j >= source.lag and node is not run[j - source.lag][source.offset]:
                        start = max(start, j - source.lag + 1)
                elif source.varies or node is run[end - 1][offset].inputs[i]:
                    latest = max(latest, self.position[node])
                else:
                    start = max(start, j + 1)
            if j <= start or latest >= self.position[run[j - 1][0]]:
                start = j + (latest >= self.position[run[j][0]]) if j > start else start
                break
        while start < end and self._first_values(run[start:end], sources) is None:
            start += 1
        return start if start == end or latest < self.position[run[start][0]] else end

    def _first_values(
        self, steps: list[Iteration], sources: dict[tuple[int, int], _Source]
    ) -> dict[tuple[int, int], Node] | None:
        """What the first steps read in place of earlier ones, by (offset, lag); None if they disagree."""
        found: dict[tuple[int, int], Node] = {}
        for (offset, i), source in sources.items():
            for j, nodes in enumerate(steps[: source.lag]):
                node = nodes[offset].inputs[i]
                inside = self.position[node] >= self.position[steps[0][0]]
                if inside or node.type.parts or found.setdefault((source.offset, source.lag - j), node) is not node:
                    return None
        return found

    def _roll(self, steps: list[Iteration], sources: dict[tuple[int, int], _Source], tag: Tag) -> None:
        template, count = steps[0], len(steps)
        begin, end = self.position[template[0]], self.position[steps[-1][-1]] + 1
        columns = {slot: [nodes[slot[0]].inputs[slot[1]] for nodes in steps] for slot, s in sources.items() if s.varies}
        leaving = {
            offset: [j for j, nodes in enumerate(steps) if self.last_read.get(nodes[offset], 0) >= end]
            for offset, node in enumerate(template)
        }
        stacked = {o for o, read in leaving.items() if read and read[0] < count - tuning.LONGEST_LAG}
        wasted = sum((count - len(leaving[offset])) * template[offset].type.nbytes for offset in stacked)
        several = [n for o, n in enumerate(template) if leaving[o] and n.type.parts]
        several += [template[o].inputs[i] for o, i in sources if template[o].inputs[i].type.parts]
        if several or not all(map(self._can_stack, columns.values())):
            return
        if wasted > tuning.WASTED_BYTES:  # large snapshots now and then: one loop from each to the next
            for a, b in itertools.pairwise(sorted({0, count, *(j + 1 for o in stacked for j in leaving[o])})):
                if b - a >= tuning.FEWEST_STEPS:
                    self._roll(steps[a:b], sources, tag)
            return
        self._copy_up_to(begin)
        time, loop = self.time[template[0]], Loop(count, tag)
        firsts = self._first_values(steps, sources) or {}
        delayed: dict[tuple[int, int], Node] = {}

        def outer(node: Node) -> Node:
            return self._place(node, time)

        def carried(offset: int, lag: int) -> Node:
            """The value that `offset` had `lag` steps ago."""
            for k in range(1, lag + 1):
                if (offset, k) not in delayed:
                    node = template[offset]
                    if (offset, k) in firsts:
                        first = self.new[firsts[offset, k]]
                    else:  # no step reads it
                        first = outer(CONSTANT.of(0, node.dtype, tag))
                        first = outer(BROADCAST.node(first, shape=node.shape, tag=tag)) if node.ndim else first
                    delayed[offset, k] = loop.carry(first, node.name)
            return delayed[offset, lag]

        def constants(values: list[Any], name: str = "") -> Node:
            """Each step's own constant. Even one that is the same stays outside, where an outer loop can vary it."""
            if all(value == values[0] for value in values):
                data = values[0] if isinstance(values[0], Data) else Data(values[0])
                return loop.invariant(outer(CONSTANT.node(data=data, tag=tag)))
            return loop.sequence(outer(CONSTANT.of([getattr(v, "array", v) for v in values], tag=tag)), name)

        inner: dict[Node, Node] = {}
        for offset, node in enumerate(template):
            inputs = []
            for i, source in enumerate(node.inputs):
                found = sources.get((offset, i))
                if found is None:
                    inputs.append(inner[source])
                elif found.lag:
                    inputs.append(carried(found.offset, found.lag))
                elif found.varies:
                    column = outer(STACK.node(*[self.new[item] for item in columns[offset, i]], tag=tag))
                    inputs.append(loop.sequence(column, source.name))
                else:
                    inputs.append(loop.invariant(self.new[source]))
            op, params = node.op, node.params
            if op is CONSTANT:
                inner[node] = constants([nodes[offset].params["data"] for nodes in steps], node.name)
                continue
            if op is SLICE or op is PUT_SLICE:
                inputs += [
                    constants(list(places), "i") for places in zip(*[_moving(nodes[offset])[1] for nodes in steps])
                ]
                op, params = SLICE_AT if op is SLICE else PUT_AT, params | {"index": _moving(node)[0]}
            inner[node] = Node(op, tuple(inputs), params, node.type, node, node.name)
            loop.steps.append(inner[node])
        for offset, read in leaving.items():
            if read and offset not in stacked:
                carried(offset, count - read[0])
        loop.next = {
            carry: delayed[o, lag - 1] if lag > 1 else inner[template[o]] for (o, lag), carry in delayed.items()
        }
        origins = {offset: self._row_of(steps, offset) for offset in sorted(stacked)}
        kept = list(dict.fromkeys(array for array, _ in origins.values()))
        loop.rows = [inner[array] for array in kept]
        node = outer(loop.node())

        for index, (offset, lag) in enumerate(delayed):
            if lag <= count:
                self.new[steps[count - lag][offset]] = outer(part(node, index, template[offset].name))
        results = {array: outer(part(node, index, array.name)) for index, array in enumerate(kept, len(delayed))}
        for offset, (array, rest) in origins.items():
            for j in leaving[offset]:
                row = SLICE.node(results[array], index=(j, *rest), tag=template[offset])
                self.new[steps[j][offset]] = outer(row)
        self.copied = end

    def _row_of(self, steps: list[Iteration], offset: int) -> tuple[Node, Index]:
        """What to stack for a value that leaves the loop, and where it is in that: an inner loop's rows go as one."""
        node = steps[0][offset]
        if node.op is SLICE and (array := node.inputs[0]).op is PART and array.inputs[0].op is SCAN:
            inside = self.position[array] >= self.position[steps[0][0]]
            is_rows = array.params["index"] >= array.inputs[0].params["carries"]
            if inside and is_rows and all(nodes[offset].params == node.params for nodes in steps):
                return array, node.params["index"]
        return node, (WHOLE,) * node.ndim

    def _can_stack(self, column: list[Node]) -> bool:
        """Stacking large arrays, such as each layer's weights, would cost a copy of them all on every call."""
        if column[0].type.elements <= tuning.STACKED_ELEMENTS or all(node.op is CONSTANT for node in column):
            return True
        rows = [self.new.get(node, node) for node in column]
        return all(row.op is SLICE and row.inputs[0] is rows[0].inputs[0] for row in rows)


def roll(graph: Graph, loops: Sequence[LoopMarks]) -> Graph:
    """`loops` are in the order in which they ended, so inner ones come first."""
    levels: list[list[LoopMarks]] = []
    ended: list[tuple[int, int]] = []  # the start and level of loops that no later one has been found to contain
    for marks in (
        marks
        for marks in loops
        if len(marks.times) > tuning.FEWEST_STEPS and marks.times[-1] - marks.times[0] > len(marks.times)
    ):
        level = 0
        while ended and ended[-1][0] >= marks.times[0]:
            level = max(level, ended.pop()[1] + 1)
        ended.append((marks.times[0], level))
        levels += [[] for _ in range(level + 1 - len(levels))]
        levels[level].append(marks)
    time = {node: node.serial for node in graph.nodes} if levels else {}
    for level_ in levels:
        graph = _Roller(graph, time).run(sorted(level_, key=lambda marks: marks.times[0]))
    return graph
