"""A cone: the elementwise work that follows from some nodes. What leaves one can be given another form."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.elementwise import DIVIDE, Elementwise

# From the part of a cone that ends in a node, and each node as it now stands: what the readers outside get instead.
Replacement: TypeAlias = Callable[[list[Node], dict[Node, Node]], Node]

_LARGEST = 48  # nodes in a cone, beyond those that it starts from


class Cones:
    """Those of one graph. No two share a node, so that the graph grows in proportion."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._users, self._outputs = graph, graph.users(), set(graph.outputs)
        self._position = {node: i for i, node in enumerate(graph.nodes)}
        self._cone_of: dict[Node, int] = {}
        self._exits: dict[Node, tuple[list[Node], Replacement]] = {}

    def after(self, seeds: Iterable[Node]) -> list[Node]:
        """The seeds and their cone, in order."""
        waiting = sorted(self._position[node] for node in seeds)
        found, room = dict[Node, None](), _LARGEST + len(waiting)
        while waiting and len(found) < room:
            node = self._graph.nodes[heapq.heappop(waiting)]
            if isinstance(node.op, Elementwise) and node not in found and node not in self._cone_of:
                found[node] = None
                for user in self._users[node]:
                    heapq.heappush(waiting, self._position[user])
        return list(found)

    def replace(self, cone: list[Node], ends: list[Node], replacement: Replacement) -> None:
        """Cut the cone down to what the `ends` need, and replace those of them that are read outside it."""
        kept, number = set(_needed(cone, ends)), len(self._cone_of)
        self._cone_of |= dict.fromkeys(kept, number)
        for node in ends:
            if node in self._outputs or not kept.issuperset(self._users[node]):
                self._exits[node] = _needed(cone, [node]), replacement

    def rewritten(self) -> Graph:
        new: dict[Node, Node] = {}

        def replaced(old: Node, node: Node) -> Node:
            new[old] = node
            if old in self._exits:
                cone, replacement = self._exits[old]
                new[old] = replacement(cone, new)
            return new[old]

        return self._graph.rewritten(replaced) if self._exits else self._graph


def bends(node: Node, cone: Container[Node]) -> bool:
    """Whether a node is other than linear in what it reads from the cone."""
    read = [i for i, x in enumerate(node.inputs) if x in cone and x.type.inexact]
    scales = (node.op.bilinear and len(read) == 1) or (node.op is DIVIDE and read == [0])
    return node.type.inexact and bool(read) and not (scales or node.op.linear)


def _needed(cone: list[Node], ends: Iterable[Node]) -> list[Node]:
    needed = set(ends)
    for node in reversed(cone):
        needed.update(node.inputs if node in needed else ())
    return [node for node in cone if node in needed]
