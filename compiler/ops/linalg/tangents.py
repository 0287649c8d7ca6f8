"""How a cotangent changes with a decomposition's values while its vectors are held fixed.

The cotangent is itself a node that depends on the values, so this is forward mode, as the VJP of a VJP.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node
from gradfuse.compiler.ops.basic import IDENTITY, PART

# Limits on the work for one decomposition, so that a loop of them takes linear time.
_MOST_VISITED, _MOST_DIFFERENTIATED = 2000, 200


def _since(oldest: Node, targets: Sequence[Node], limit: float = np.inf) -> list[Node] | None:
    """What the targets need, back to `oldest`, in order. None if that is more than `limit` nodes."""
    seen, stack = set(), list(targets)
    while stack:
        node = stack.pop()
        if node.serial >= oldest.serial and node not in seen:
            seen.add(node)
            stack.extend(node.inputs)
            if len(seen) > limit:
                return None
    return sorted(seen, key=lambda node: node.serial)


def dependence(values: Array, targets: Sequence[Array], barriers: Collection[str]) -> Graph | None:
    """The nodes that lead from a decomposition's values to the targets: none at all if they are independent.

    None if the way is too long, or meets an op that is named in `barriers`.
    """
    from gradfuse.compiler.adjoint import active_nodes

    whole, outputs = values.node.inputs[0], tuple(target.node for target in targets)
    nodes = _since(whole.inputs[0], outputs, _MOST_VISITED)
    if nodes is None:
        return None
    # The values may come from a second call on the same matrix, as with eigvalsh beside eigh.
    calls = {node for node in nodes if node.op is whole.op and node.inputs == whole.inputs}
    sources = [n for n in nodes if n.op is PART and n.inputs[0] in calls and n.params == values.node.params]
    active = active_nodes(nodes, sources)
    blocked = any(node.op.name in barriers and not active.isdisjoint(node.inputs) for node in nodes)
    if blocked or len(active) > _MOST_DIFFERENTIATED:
        return None
    if active.isdisjoint(outputs):
        return Graph((), [], outputs)
    return Graph(tuple(sources), [node for node in nodes if node in active], outputs)


def tangents(path: Graph, directions: Sequence[Array]) -> list[list[Array]] | None:
    """For each direction of the path's inputs, the slopes of its outputs. None if an op on it has no derivative."""
    from gradfuse.compiler.adjoint import Sweep

    trace = directions[0]._recorder()

    def pull(nodes: Sequence[Node], sources: Sequence[Node], seeds: Sequence[tuple[Node, Node]]) -> list[Node | None]:
        sweep = Sweep(trace, marked=trace.origin.backward)
        for output, seed in seeds:
            sweep.add(output, seed, sparse=True)
        return sweep.run(Graph(tuple(sources), nodes, ()), sources)

    zeros = [np.zeros_like(trace.wrap(output)) for output in path.outputs]
    probes = [IDENTITY(zero).node for zero in zeros]
    try:
        with np.errstate(all="ignore"):
            ends = [end for end in pull(path.nodes, path.inputs, list(zip(path.outputs, probes))) if end is not None]
            nodes = _since(probes[0], ends) or []
            found = [pull(nodes, probes, [(end, direction.node) for end in ends]) for direction in directions]
    except GradfuseError:
        return None
    return [[zero if slope is None else trace.wrap(slope) for slope, zero in zip(row, zeros)] for row in found]
