"""Fusion: gather runs of work on large arrays into regions that run block by block, forward and backward together."""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Type, sizes
from gradfuse.compiler.ops.basic import INPUT, PART
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.control.blocks import BLOCKS
from gradfuse.compiler.ops.elementwise import Elementwise


class _Region:
    """Grows from `nodes[start]` along one of its axes, for as long as nodes can work on a block at a time."""

    def __init__(self, nodes: Sequence[Node], start: int, axis: int, shrink: int) -> None:
        seed, self.shrink = nodes[start], shrink
        self.size = seed.shape[axis]
        self.axis: dict[Node, int | None] = {}  # the members; None for one that sums over the blocks
        self.cuts: dict[Node, list[int | None]] = {}  # each member's axis in each of its inputs
        self.before: list[Node] = []
        self.after: dict[Node, None] = {}
        self.end = start
        labels = seed.op.axes(seed)
        assert labels is not None
        if not self._join(seed, labels.result[axis]):
            return
        for position in range(start + 1, len(nodes)):
            if not self._place(nodes[position]):
                break
            self.end = position

    def _place(self, node: Node) -> bool:
        """False ends the region."""
        inside = [i for i, source in enumerate(node.inputs) if source in self.axis]
        late = any(source in self.after or self.axis.get(source, 0) is None for source in node.inputs)
        large = node.type.nbytes >= tuning.FUSED_BYTES and not node.op.view
        if node.pinned:
            return False
        if not late and (labels := node.op.axes(node)) is not None:
            found = {labels.inputs[i][self.axis[node.inputs[i]] or 0] for i in inside}
            if not inside and large and isinstance(node.op, Elementwise) and node.shape.count(self.size) == 1:
                found = {labels.result[node.shape.index(self.size)]}
            if len(found) == 1 and (label := found.pop()) is not None and self._join(node, label):
                return True
        if late or inside:
            if not large:
                self.after[node] = None
            return not large
        self.before.append(node)
        return True

    def _join(self, node: Node, label: int | None) -> bool:
        labels = node.op.axes(node)
        assert labels is not None
        cuts = [axes.index(label) if label in axes else None for axes in labels.inputs]
        axis = labels.result.index(label) if label in labels.result else None
        whole = [x for x, cut in zip((*node.inputs, node), (*cuts, axis)) if cut is None]
        if (
            isinstance(node.op, Contract)
            and _is_matrix_product(node)
            and any(x.type.nbytes > tuning.BLOCK_MATRIX_BYTES for x in whole)
        ):
            return False  # BLAS does better with the whole of it
        if any(x.type.nbytes > tuning.BLOCK_BYTES for x in whole):
            return False
        self.axis[node], self.cuts[node] = axis, cuts
        return True

    def leaving(self, users: dict[Node, list[Node]], outputs: set[Node]) -> list[Node]:
        return [n for n in self.axis if n in outputs or any(user not in self.axis for user in users[n])]

    def step(self) -> int:
        widest = max(node.type.nbytes for node, axis in self.axis.items() if axis is not None)
        step = max(1, tuning.BLOCK_BYTES * sizes.typical(self.size) // widest)
        large = (n for n, axis in self.axis.items() if n.type.nbytes == widest and axis == n.ndim - 1)
        return max(max(1 << step.bit_length() - 1, tuning.SHORTEST_RUN if next(large, None) else 1) // self.shrink, 1)

    def gain(self, users: dict[Node, list[Node]], outputs: set[Node]) -> int:
        """Bytes that stay in cache, less those that must be copied out."""
        kept = sum(node.type.nbytes for node in self.axis if not node.op.view)
        copied = sum(node.type.nbytes for node in self.leaving(users, outputs))
        return kept - 3 * copied if self.axis and 2 * self.step() <= sizes.typical(self.size) else 0

    def fused(self, leaving: list[Node], name: str) -> tuple[Node, dict[Node, Node]]:
        """The region as one node, and the node that takes the place of each value that leaves it."""
        step = self.step()
        block = sizes.Size(name, step)

        def cut(type: Type, axis: int | None) -> Type:
            return Type(tuple(block if i == axis else size for i, size in enumerate(type.shape)), type.dtype)

        inputs: dict[tuple[Node, int | None], Node] = {}
        inner: dict[Node, Node] = {}
        for node, axis in self.axis.items():
            sources = []
            for source, at in zip(node.inputs, self.cuts[node]):
                if not source.inputs and source.op is not INPUT and at is None:
                    inner[source] = source
                elif source not in self.axis and (source, at) not in inputs:
                    inputs[source, at] = INPUT.new(cut(source.type, at), source.name)
                sources.append(inputs.get((source, at)) or inner[source])
            type = cut(node.type, axis)
            params = node.params | {"shape": type.shape} if "shape" in node.params else node.params
            inner[node] = Node(node.op, tuple(sources), params, type, node, node.name)
        body = Graph(tuple(inputs.values()), [*inputs.values(), *inner.values()], tuple(inner[n] for n in leaving))
        loop = BLOCKS.node(
            *(source for source, _ in inputs),
            tag=next(iter(self.axis)),
            body=body,
            size=self.size,
            step=step,
            split=tuple(at for _, at in inputs),
            join=tuple(self.axis[node] for node in leaving),
            block=name,
        )
        return loop, {n: Node(PART, (loop,), {"index": i}, n.type, n, n.name) for i, n in enumerate(leaving)}


def _is_matrix_product(node: Node) -> bool:
    left, right, result = map(set, terms(node.params["spec"]))
    return bool(result - left and result - right)


def _starts_region(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.type.nbytes >= tuning.FUSED_BYTES


def fuse(graph: Graph, shrink: int = 1) -> Graph:
    """`shrink` divides the blocks further, to save memory."""
    if not any(map(_starts_region, graph.nodes)):
        return graph
    users, outputs, nodes = graph.users(), set(graph.outputs), graph.nodes
    order: list[Node] = []
    parts: dict[Node, Node] = {}
    position = 0
    while position < len(nodes):
        node = nodes[position]
        axes = [axis for axis, size in enumerate(node.shape) if size != 1] if _starts_region(node) else []
        best = max(
            (_Region(nodes, position, axis, shrink) for axis in axes),
            key=lambda r: r.gain(users, outputs),
            default=None,
        )
        if best is None or best.gain(users, outputs) <= 0:
            order.append(node)
            position += 1
            continue
        loop, leaving = best.fused(best.leaving(users, outputs), f"{sizes.COMPUTED}block")
        order += [*best.before, loop, *leaving.values(), *best.after]
        parts |= leaving
        position = best.end + 1
    # The readers of the regions' members still point to them.
    new: dict[Node, Node] = {}
    for node in order:
        new[node] = node.on(tuple(new[parts.get(source, source)] for source in node.inputs))
    return Graph(graph.inputs, list(new.values()), tuple(new[parts.get(node, node)] for node in graph.outputs))
