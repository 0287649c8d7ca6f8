"""Where a jump meets a kink at the same point, differentiate on each side of it and take the mean.

Node by node, `sign(z) * log1p(abs(z))` has slope 0 at 0, and so has the gradient of any smooth function of `abs(z)`,
which is such a product. On either side all the nodes agree which way z points, and the slope is the true one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Graph, Node, Op
from gradfuse.compiler.ops import ufuncs  # noqa: F401  (it defines the ops below)
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import CONSTANT, DERIVED_AS, fill_value
from gradfuse.compiler.ops.elementwise import (
    ADD,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    NEGATIVE,
    SHARE,
    SUBTRACT,
    WHERE,
    for_ufunc,
)
from gradfuse.compiler.passes.cones import Cones, bends

_SIGN, _COPYSIGN, _NOT = map(for_ufunc, (np.sign, np.copysign, np.logical_not))
_GREATER, _AT_LEAST, _LESS, _AT_MOST = map(for_ufunc, (np.greater, np.greater_equal, np.less, np.less_equal))
_ABSOLUTE = for_ufunc(np.absolute), for_ufunc(np.fabs)
_KINKS = frozenset[Op]({*_ABSOLUTE, MAXIMUM, MINIMUM})
_JUMPS = frozenset[Op]({_SIGN, _COPYSIGN, SHARE, _GREATER, _AT_LEAST, _LESS, _AT_MOST})


class _Point(NamedTuple):
    """Where a = b. None stands for 0."""

    a: Node
    b: Node | None


def _point(a: Node, b: Node | None) -> tuple[_Point, bool]:
    """The one way to write a = b, and whether that swaps the sides."""
    if b is not None and fill_value(b) != 0:
        if fill_value(a) != 0:
            return (_Point(a, b), False) if a.serial < b.serial else (_Point(b, a), True)
        point, swapped = _point(b, None)
        return point, not swapped
    if a.op is NEGATIVE:
        point, swapped = _point(a.inputs[0], None)
        return point, not swapped
    return _point(a.inputs[0], a.inputs[1]) if a.op is SUBTRACT else (_Point(a, None), False)


def _point_of(node: Node) -> tuple[_Point, bool]:
    if node.op is _COPYSIGN or len(node.inputs) == 1:
        return _point(node.inputs[-1], None)
    return _point(node.inputs[0], node.inputs[1])


def _on_side(node: Node, above: Node, inputs: list[Node]) -> Node:
    """A kink or a jump, given where its first operand counts as the larger."""

    def pick(a: Node | float, b: Node | float) -> Node:
        return WHERE.node(above, *(x if isinstance(x, Node) else CONSTANT.of(x, node.dtype) for x in (a, b)), tag=node)

    op, x = node.op, inputs[0]
    if op is _COPYSIGN:
        x = WHERE.node(_LESS.node(x, CONSTANT.of(0, x.dtype), tag=node), NEGATIVE.node(x, tag=node), x, tag=node)
    if op is _COPYSIGN or op in _ABSOLUTE:
        return pick(x, NEGATIVE.node(x, tag=node))
    if op in (MAXIMUM, MINIMUM):
        return pick(*inputs[:: 1 if op is MAXIMUM else -1])
    if op in (_SIGN, SHARE):
        return pick(1, 0 if op is SHARE else -1)
    return above if op in (_GREATER, _AT_LEAST) else _NOT.node(above, tag=node)


def _meetings(cone: list[Node], seeds: dict[Node, bool], curved: bool) -> list[Node]:
    """The nodes at which a jump scales or picks a kink, or joins a function of one. With `curved`, all of those."""
    kinked, bent, jumping, found = set[Node](), set[Node](), set[Node](), []
    for node in cone:
        if (node in seeds and node.op in _JUMPS) or not jumping.isdisjoint(node.inputs):
            jumping.add(node)
        if node.type.inexact and ((node in seeds and node.op in _KINKS) or not kinked.isdisjoint(node.inputs)):
            kinked.add(node)
            if bends(node, kinked) or not bent.isdisjoint(node.inputs):
                bent.add(node)
            adds = node.op.linear and not (node.op is WHERE and node.inputs[0] in jumping)
            if (node in jumping and (node in bent or not adds)) or (curved and bends(node, kinked)):
                found.append(node)
    return found


def two_sided(graph: Graph, moving: Container[Node] | None = None, twice: bool = False) -> Graph:
    """`moving` has those of the graph's inputs that are differentiated, if not all may be. Nothing crosses a point
    that they do not move. `twice` says that the derivative, in which each kink is a jump, is differentiated too.
    """
    if _KINKS.isdisjoint(graph.ops) or (not twice and _JUMPS.isdisjoint(graph.ops)):
        return graph
    active = active_nodes(graph.nodes, (x for x in graph.inputs if moving is None or x in moving))
    points: dict[_Point, dict[Node, bool]] = defaultdict(dict)
    for node in graph.nodes:
        if (node.op in _KINKS or node.op in _JUMPS) and node.inputs[0].dtype.kind == "f":
            if active.isdisjoint(node.inputs):
                continue
            point, swapped = _point_of(node)
            points[point][node] = swapped
    cones = Cones(graph)
    for point, seeds in points.items():
        kinks = [node for node in seeds if node.op in _KINKS]
        # Nothing smooth is made of one maximum alone.
        curved = twice and (len(kinks) > 1 or any(node.op in _ABSOLUTE for node in kinks))
        if curved or 0 < len(kinks) < len(seeds):
            cone = cones.after(seeds)
            cones.replace(cone, _meetings(cone, seeds, curved), _MeanOfSides(point, seeds))
    return cones.rewritten()


class _MeanOfSides:
    def __init__(self, point: _Point, seeds: dict[Node, bool]) -> None:
        self._point, self._seeds = point, seeds
        self._sides: dict[Op, dict[Node, Node]] = {_AT_LEAST: {}, _GREATER: {}}

    def __call__(self, cone: list[Node], new: dict[Node, Node]) -> Node:
        a, b = self._point
        for test, side in self._sides.items():
            above = test.node(new[a], CONSTANT.of(0, a.dtype) if b is None else new[b], tag=cone[0])
            for node in (node for node in cone if node not in side):
                inputs = [side.get(x) or new[x] for x in node.inputs]
                if node in self._seeds:
                    side[node] = _on_side(node, _NOT.node(above, tag=node) if self._seeds[node] else above, inputs)
                else:
                    side[node] = node.op.node(*inputs, tag=node, **node.params)
        last = cone[-1]
        total = ADD.node(*(side[last] for side in self._sides.values()), tag=last)
        mean = MULTIPLY.node(total, CONSTANT.of(0.5, last.dtype), tag=last)
        return DERIVED_AS.node(new[last], mean, tag=last) if mean.type == last.type else new[last]
