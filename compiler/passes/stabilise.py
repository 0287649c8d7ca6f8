"""Find the shifts that keep a softmax or log-sum-exp from overflowing, and send no gradient through them.

The result does not depend on such a shift, so its cotangent is rounding error, and costly to compute.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.elementwise import ADD, DIVIDE, EXP, LOG, MULTIPLY, NEGATIVE, SUBTRACT, Elementwise
from gradfuse.compiler.ops.reduce import MAX, SUM
from gradfuse.compiler.ops.shape import RESHAPE


class _Effect(NamedTuple):
    """What adding s to the shift does to a value: it adds `times * s`, or if `scales`, multiplies by exp(times * s)."""

    times: int
    scales: bool
    axes: tuple[int | None, ...]  # for each of the value's axes, the axis of the shift that runs along it


def _carried(node: Node, i: int, effect: _Effect) -> tuple[int | None, ...] | None:
    """Where the shift's axes are in the result; None if one is summed over or merged."""
    labels = node.op.axes(node)
    assert labels is not None
    along = {label: axis for label, axis in zip(labels.inputs[i], effect.axes) if axis is not None}
    if None in along or not along.keys() <= set(labels.result):
        return None
    return tuple(along.get(label) for label in labels.result)


def _effect(node: Node, effects: dict[Node, _Effect]) -> _Effect | None:
    op = node.op
    if not (isinstance(op, Elementwise) or op is SUM or op is RESHAPE):
        return None
    touched = [(i, effects[source]) for i, source in enumerate(node.inputs) if source in effects]
    kinds = {(effect.scales, _carried(node, i, effect)) for i, effect in touched}
    scales, axes = kinds.pop()
    if kinds or axes is None:
        return None
    times = sum(-effect.times if i == 1 and op in (SUBTRACT, DIVIDE) else effect.times for i, effect in touched)
    if op is RESHAPE or op in ((MULTIPLY, DIVIDE, SUM, NEGATIVE) if scales else (ADD, SUBTRACT)):
        return _Effect(times, scales, axes)
    if op is (LOG if scales else EXP):
        return _Effect(times, not scales, axes)
    if op is NEGATIVE:
        return _Effect(-times, scales, axes)
    alike = len(touched) == 2 and touched[0][1].times == touched[1][1].times
    return _Effect(touched[0][1].times, scales, axes) if op in (ADD, SUBTRACT) and alike else None


def _cancels(shift: Node, users: dict[Node, list[Node]], position: dict[Node, int], graph: Graph) -> bool:
    effects = {shift: _Effect(1, False, tuple(None if size == 1 else axis for axis, size in enumerate(shift.shape)))}
    queue, seen = sorted({position[user] for user in users[shift]}), set()
    while queue:
        node = graph.nodes[heapq.heappop(queue)]
        if node not in seen:
            seen.add(node)
            effect = _effect(node, effects)
            if effect is None or len(seen) > tuning.FURTHEST_SHIFT:
                return False
            if effect.times:
                effects[node] = effect
                for user in users[node]:
                    heapq.heappush(queue, position[user])
    return effects.keys().isdisjoint(graph.outputs)


def stabilise(graph: Graph) -> Graph:
    shifts = [node for node in graph.nodes if node.op is MAX and node.dtype.kind == "f"]
    if not shifts:
        return graph
    users, position = graph.users(), {node: i for i, node in enumerate(graph.nodes)}
    idle = {node for node in shifts if _cancels(node, users, position, graph)}
    return graph.rewritten(lambda old, node: STOP_GRADIENT.node(node, tag=node) if old in idle else None)
