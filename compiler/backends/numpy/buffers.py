"""Buffer planning: which nodes are statements, when each value dies, and which buffers are overwritten in place."""

from __future__ import annotations

import sys

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.elementwise import ADD, CAST, DIVIDE, MULTIPLY, SQUARE, SUBTRACT, Elementwise
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, At
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, ROLL, TRANSPOSE, without_ones

FOREVER = sys.maxsize


def _has_length(node: Node) -> bool:
    return any(isinstance(item, At) and item.length is not None for item in node.params["index"])


class BufferPlan:
    """`inline` nodes are written into their reader's expression. Every other node, bar the inputs, is a statement.

    `root` is the node that allocated a value's memory, and `overwrites` the input whose memory a result takes.
    """

    def __init__(self, graph: Graph, owned: frozenset[Node] = frozenset()) -> None:
        self.graph, self.users, self.outputs, self._owned = graph, graph.users(), set(graph.outputs), owned
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self._viewed: dict[Node, Node] = {}  # each view's array
        for node in graph.nodes:
            if node.op.view and node.ndim and node.op is not PART:
                self._viewed[node] = self._viewed.get(node.inputs[0], node.inputs[0])
        self._updated = {  # where each array is first written
            self._viewed.get(x, x): self.position[node] for node in reversed(graph.nodes) for x in node.op.written(node)
        }
        self.copied = self._small_views_of_updated_arrays()
        self.implicit = {node for node in graph.nodes if node.op is CAST and self._numpy_would_cast(node)}
        self.inline = self._choose_inline()
        self.end = self._last_reads()
        self.root: dict[Node, Node] = {}
        self.whole: set[Node] = set()  # values that show each element of their root exactly once
        self.overwrites: dict[Node, Node] = {}
        self._needed: dict[Node, int] = {}  # each root's last reader
        self.uncopied: set[Node] = set()  # boxes of arrays that nothing will overwrite
        self._find_roots()

    def _small_views_of_updated_arrays(self) -> set[Node]:
        """A row that is read from an array being filled is copied, or each later write would copy the array."""
        if not self._updated:
            return set()
        reach: dict[Node, int] = {}
        for node in reversed(self.graph.nodes):
            reads = (reach[user] if user.op.view and user.ndim else self.position[user] for user in self.users[node])
            reach[node] = FOREVER if node in self.outputs else max(reads, default=0)
        return {
            node
            for node in self.graph.nodes
            if node.op in (SLICE, SLICE_AT)
            and node.ndim
            and reach[node] > self._updated.get(self._viewed[node], FOREVER)
            and self.owns(self._viewed[node])
            and node.inputs[0].op is not BROADCAST
            and node.type.nbytes * tuning.SMALL_PART <= node.inputs[0].type.nbytes
        }

    def _numpy_would_cast(self, node: Node) -> bool:
        if node.name or node in self.outputs or len(self.users[node]) != 1 or node.dtype.kind != "f" or not node.ndim:
            return False
        user = self.users[node][0]
        others = [other for other in user.inputs if other.op not in (CAST, CONSTANT) and other.ndim]
        promotes = np.result_type(node.inputs[0].dtype, node.dtype) == node.dtype
        return user.op in (ADD, SUBTRACT, MULTIPLY, DIVIDE) and bool(others) and promotes

    def _choose_inline(self) -> set[Node]:
        inline: set[Node] = set()
        weight: dict[Node, int] = {}
        for node in self.graph.nodes:
            op, users = node.op, self.users[node]
            if (
                op in (CONSTANT, SIZE, RANGE)
                or node in self.implicit
                or (op is BROADCAST and not node.inputs[0].inputs)
            ):
                inline.add(node)
                continue
            if op is INPUT or op is PART or op.updates or node.type.parts or len(users) != 1 or node in self.outputs:
                continue
            if node.name or not (op.view or node.origin == users[0].origin):
                continue
            weight[node] = 1 + sum([weight.get(source, 0) for source in node.inputs if source in inline])
            if weight[node] >= tuning.LONGEST_EXPRESSION or op.bodies or node in self.copied or op.pinned(node):
                continue
            user = users[0]
            read_twice = (
                user.op in (ROLL, ABSORBING_CONTRACT)
                or (user.op in (SLICE_AT, PUT_AT) and node in user.inputs[1 + user.op.updates :] and _has_length(user))
                or (user.op is SQUARE and not user.ndim)
                or (user.op.bodies and not (user.op is COND and user.inputs.index(node) == 0))
                or user.op is RANGE
            )
            small = (
                node.type.nbytes < tuning.STATEMENT_BYTES and node.origin == user.origin and node.phase is user.phase
            )
            if not read_twice and (small or (op.view and node.ndim)):
                inline.add(node)
        return self._read_in_time(inline)

    def _read_in_time(self, inline: set[Node]) -> set[Node]:
        """Less the reads that would move past an update of their array, which would then have to copy it."""
        runs_at: dict[Node, int] = {}
        for node in reversed(self.graph.nodes) if self._updated else ():
            runs_at[node] = self.position[node]
            if node in inline and self.users[node]:
                later = runs_at[self.users[node][0]]
                writes = (self._updated.get(self._viewed.get(x, x), FOREVER) for x in node.inputs if x.ndim)
                if not (node.op.view and node.ndim) and any(runs_at[node] < write < later for write in writes):
                    inline.remove(node)
                else:
                    runs_at[node] = later
        return inline

    def _last_reads(self) -> dict[Node, int]:
        """The position of the last statement that reads each node."""
        end: dict[Node, int] = dict.fromkeys(self.outputs, FOREVER)
        for node in reversed(self.graph.nodes):
            at = end.setdefault(node, self.position[node])
            at = at if node in self.inline else self.position[node]
            for source in node.inputs:
                if end.get(source, -1) < at:
                    end[source] = at
        return end

    def owns(self, root: Node) -> bool:
        return root in self._owned or (root.op is not INPUT and root.op is not CONSTANT)

    def _find_roots(self) -> None:
        root, needed = self.root, self._needed
        arrays = [node for node in self.graph.nodes if node.type.shape]
        for node in arrays:
            source = node.inputs[0] if node.op.view and node.op is not PART and node not in self.copied else None
            if node in self.implicit:
                root[node] = root[node.inputs[0]]
            elif source is None or not source.type.shape:
                root[node] = node
                self.whole.update([node] if node.op is not BROADCAST else [])
            else:
                root[node] = root[source]
                self.whole.update([node] if source in self.whole and node.op in (RESHAPE, TRANSPOSE) else [])
            needed[root[node]] = max(needed.get(root[node], 0), self.end[node])
        leaving = {root.get(node) for node in self.outputs}
        for box in (node for node in self.graph.nodes if node.op is BOX and node.inputs):
            source = box.inputs[0]
            if (
                source in self.whole
                and root[source].inputs
                and root[source] not in leaving
                and not root[source].op.updates
            ):
                self.uncopied.add(box)
                needed[root[source]] = FOREVER
        for node in arrays:
            if node not in self.inline:
                for source in self._candidates(node):
                    if source in self.whole and self.owns(root[source]) and needed[root[source]] == self.position[node]:
                        self.overwrites[node] = source
                        break

    def can_take(self, node: Node, source: Node) -> bool:
        """Whether a loop may overwrite one of its inputs."""
        root = self.root.get(source)
        if root is None or source not in self.whole or not self.owns(root):
            return False
        return self._needed[root] == self.position[node] and sum(self.root.get(x) is root for x in node.inputs) == 1

    def overwritten(self, root: Node) -> bool:
        """Whether anything writes to an input's memory."""
        if any(self.root[source] is root for source in self.overwrites.values()):
            return True
        loops = (node for node in self.graph.nodes if node.op.bodies)
        return any(self.root.get(x) is root and self.can_take(node, x) for node in loops for x in node.inputs)

    def _candidates(self, node: Node) -> list[Node]:
        if node.op.updates:
            return [node.inputs[0]]
        if not isinstance(node.op, Elementwise) or not node.op.is_ufunc:
            return []
        fitting = [x for x in node.inputs if x.type == node.type and self.in_memory_order(x)]
        if node.type.nbytes < tuning.STATEMENT_BYTES:  # nothing to gain, so only where `+=` reads well
            return [x for x in fitting if x not in self.inline and not x.name and node.op in (ADD, MULTIPLY)]
        return [x for x in fitting if all(y is x or self.root.get(y) is not self.root[x] for y in node.inputs)]

    def in_memory_order(self, node: Node) -> bool:
        while node.op is RESHAPE and without_ones(node.shape) == without_ones(node.inputs[0].shape):
            node = node.inputs[0]
        return node.op is not TRANSPOSE
