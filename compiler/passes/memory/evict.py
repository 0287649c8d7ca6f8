"""Running a graph within a hard limit: drop a forward value when room is short, and make it again when it is read.

This reaches limits that stages and trimming do not.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import random
from collections import Counter

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.memory.recompute import again
from gradfuse.compiler.passes.memory.storage import Storage


class _NoRoomError(Exception):
    pass


class _Run:
    def __init__(self, graph: Graph, storage: Storage, reads: dict[Node, list[int]], limit: int, seed: int) -> None:
        self.graph, self.storage, self.reads, self.limit = graph, storage, reads, limit
        self.random, self.noise = random.Random(seed), math.sqrt(seed)
        self.nodes: list[Node] = []
        self.now: dict[Node, Node] = {}  # the copy of each value that can be read
        self.held: dict[Node, None] = {}  # of those, the ones that take memory
        self.locks, self.position = Counter[Node](), 0
        self.depth: dict[Node, int] = {}  # for those that can be made again, the longest chain that this may take
        for node in graph.nodes:
            sources = [x for x in node.inputs if storage.buffer(x)]
            if not (node.backward or node.pinned or node.op is PART) and all(x in self.depth for x in sources):
                self.depth[node] = 1 + max((self.depth[x] for x in sources), default=0)
        for node in graph.outputs:
            self.depth.pop(storage.buffer(node) or node, None)

    def _next_read(self, value: Node) -> int | None:
        reads = self.reads[value]
        return next(iter(reads[bisect.bisect_left(reads, self.position) :]), None)

    def _blurred(self, score: float) -> float:
        return score * self.random.lognormvariate(0, self.noise)

    def _missing(self, node: Node, found: set[Node]) -> set[Node]:
        """A node, and what is missing for it."""
        found.add(node)
        for source in node.inputs:
            if source not in self.now and source not in found:
                self._missing(source, found)
        return found

    def _worth(self, value: Node) -> float:
        if (read := self._next_read(value)) is None:
            return -1 / self.depth[value]  # it may yet save making its sources again
        cost = sum(node.op.cost(node) for node in self._missing(value, set()))
        return cost / self.storage.bytes[value] / (1 + read - self.position)

    def _drop(self, value: Node) -> None:
        del self.held[value]
        for node in [node for node in self.now if self.storage.buffer(node) is value]:
            del self.now[node]

    def _make_room(self, node: Node, own: set[Node]) -> None:
        """Its `own` inputs can go only by being overwritten."""
        needed, first = self.storage.bytes.get(node, 0), node is self.graph.nodes[self.position]
        spent = {x for x in own if first and self.reads[x][-1] == self.position}
        alike = {x for x in own if x.type == node.type and self.storage.can_overwrite(node) and not self.locks[x]}
        needed *= not alike & (spent - self.depth.keys())
        while sum(map(self.storage.bytes.__getitem__, self.held)) + needed > self.limit:
            free = [x for x in self.held if x in self.depth and not self.locks[x]]
            if not (free := [x for x in free if x not in own or (needed and x in alike)]):
                raise _NoRoomError
            victim = min(free, key=lambda x: -1 if x in spent else self._blurred(self._worth(x)))
            needed *= victim not in own
            self._drop(victim)

    def _make(self, node: Node) -> None:
        if len(self.nodes) > tuning.MOST_REPEATS * len(self.graph):
            raise _NoRoomError
        locked = []
        while missing := [source for source in node.inputs if source not in self.now]:
            self._make(source := max(missing, key=lambda x: self._blurred(len(self._missing(x, set())))))
            locked.append(self.storage.buffer(source) or source)
            self.locks.update(locked[-1:])
        self.locks.subtract(locked)
        inputs = tuple(self.now[source] for source in node.inputs)
        self._make_room(node, set(filter(None, map(self.storage.buffer, node.inputs))))
        self.now[node] = node.on(inputs) if node is self.graph.nodes[self.position] else again(node, inputs)
        self.nodes.append(self.now[node])
        if node in self.storage.bytes:
            self.held[node] = None

    def finished(self) -> Graph:
        first = {}
        for position, node in enumerate(self.graph.nodes):
            self.position = position
            for value in [x for x in self.held if x not in self.depth and self._next_read(x) is None]:
                self._drop(value)
            self._make(node)
            first[node] = self.now[node]
        return dce(Graph(self.graph.inputs, self.nodes, tuple(first[node] for node in self.graph.outputs)))


def evicting(graph: Graph, storage: Storage, reads: dict[Node, list[int]], limit: int) -> Graph | None:
    """The quickest of a few runs, whose choices differ. `reads` has the positions at which each array is read."""
    found = []
    for seed in range(tuning.EVICTING_RUNS):
        with contextlib.suppress(_NoRoomError):
            found.append(_Run(graph, storage, reads, limit, seed).finished())
    return min(found, key=Graph.seconds, default=None)
