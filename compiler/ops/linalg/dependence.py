"""How a cotangent depends on a decomposition's values, while its vectors are held fixed."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import IDENTITY, INPUT, PART

# Limits on the work for one decomposition, so that a loop of them takes linear time.
_MOST_VISITED, _MOST_EARLIER, _MOST_DIFFERENTIATED = 2000, 100, 200


def _since(oldest: Node, targets: Sequence[Node], limit: float = np.inf, earlier: int = 0) -> list[Node] | None:
    """What the targets need, back to `oldest` and for `earlier` nodes more, in order. None if that exceeds `limit`."""
    found, seen = [], set(targets)
    waiting = sorted((-node.serial, node) for node in seen)
    while waiting:
        node = heapq.heappop(waiting)[1]
        earlier -= node.serial < oldest.serial
        if earlier < 0:
            break
        found.append(node)
        if len(found) > limit:
            return None
        for source in set(node.inputs) - seen:
            seen.add(source)
            heapq.heappush(waiting, (-source.serial, source))
    return found[::-1]


def _same(a: Node, b: Node, depth: int = 6) -> bool:
    """Whether two nodes are one short expression, written twice."""
    if a is b:
        return True
    alike = depth > 0 and a.op is b.op and a.op is not INPUT and a.params == b.params
    if not alike or a.op is IDENTITY or len(a.inputs) != len(b.inputs):
        return False
    return all(_same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs))


def reads_matrix(values: Array, target: Array) -> bool:
    """Whether `target` reads the matrix that `values` come from, other than through the decomposition."""
    whole = values.node.inputs[0]
    nodes = _since(whole.inputs[0], [target.node], _MOST_VISITED)
    return nodes is None or any(whole.inputs[0] in node.inputs and node.op is not whole.op for node in nodes)


def dependence(values: Array, targets: Sequence[Array]) -> Graph | None:
    """The nodes that lead from a decomposition's values to the targets: none at all if they are independent.

    None if the way is too long, or meets an op that is in doubt at a tie, or need not be linear in the cotangent.
    """
    whole, outputs = values.node.inputs[0], tuple(target.node for target in targets)
    nodes = _since(whole.inputs[0], outputs, _MOST_VISITED, _MOST_EARLIER)
    if nodes is None:
        return None
    # The values may come from a second call on the same matrix, as with eigvalsh beside eigh.
    calls = {node for node in nodes if node.op is whole.op and _same(node.inputs[0], whole.inputs[0])}
    sources = [n for n in nodes if n.op is PART and n.inputs[0] in calls and n.params == values.node.params]
    active = active_nodes(nodes, sources)
    blocked = any(node.op.reverse_only and not active.isdisjoint(node.inputs) for node in nodes)
    if blocked or len(active) > _MOST_DIFFERENTIATED:
        return None
    if active.isdisjoint(outputs):
        return Graph((), [], outputs)
    return Graph(tuple(sources), [node for node in nodes if node in active], outputs)
