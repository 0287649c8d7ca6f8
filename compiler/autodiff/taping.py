"""Which of a body's values its adjoint keeps, and which it computes again: a minimum cut through the body."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE
from gradfuse.compiler.ops.control.boxes import BOX, BOXED, UNBOX
from gradfuse.compiler.ops.control.counts import INDEX, MEASURE, RANGE
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.indexing import GATHER
from gradfuse.compiler.ops.moving import SLICE_AT
from gradfuse.compiler.ops.opaque import ARANGE
from gradfuse.compiler.passes.cleanup import dce


class Taping(NamedTuple):
    """`boxes` allows tapes whose steps differ in size. `thin` says that arithmetic is cheaper than memory, as in C."""

    boxes: bool = False
    thin: bool = False


def is_free(node: Node) -> bool:
    """Whether a node is as cheap to make again as to keep."""
    if node.op in (CONSTANT, SIZE, RANGE, ARANGE, MEASURE) or (node.op.view and node.op is not PART):
        return True
    return node.type == INDEX and isinstance(node.op, Elementwise) and all(x.type == INDEX for x in node.inputs)


def lasting_in(body: Graph, inputs: Container[Node]) -> set[Node]:
    """The values that cost a tape nothing: these inputs, which outlive it, and views of them."""
    found: set[Node] = set()
    for node in body.nodes:
        if node in inputs or (is_free(node) and (node.op is CONSTANT or found.issuperset(node.inputs[:1]))):
            found.add(node)
    return found


def _cheapest(needed: list[Node], price: Callable[[Node], float], redoable: Container[Node]) -> set[Node]:
    """The nodes to compute again, so that what is kept for them and for `needed` costs least. Ties go to keeping.

    Each node is an edge, from its reader's side (False) to its maker's (True), as wide as its price.
    """
    fixed = {node for node in needed if node not in redoable}  # kept in any case, so free for the others
    flow: dict[Node, float] = defaultdict(float)
    through: dict[Node, dict[Node, float]] = defaultdict(lambda: defaultdict(float))  # by source, then by reader

    def search() -> dict[tuple[Node, bool], tuple[Node, bool] | None]:
        """What flow can still reach. The last entry is the end of a path, if it cannot be computed again."""
        came: dict[tuple[Node, bool], tuple[Node, bool] | None] = {(x, False): None for x in needed if x not in fixed}
        queue = list(came)
        for here in queue:
            node, made = here
            if made:
                onward = [(x, False) for x in node.inputs if x not in fixed] + [(node, False)] * (flow[node] > 0)
            else:
                onward = [(reader, True) for reader, amount in through[node].items() if amount > 0]
                onward += [(node, True)] * (flow[node] < price(node))
            for there in onward:
                if there not in came:
                    came[there] = here
                    if there[1] and there[0] not in redoable:
                        return came
                    queue.append(there)
        return came

    while (came := search()) and (end := next(reversed(came)))[1] and end[0] not in redoable:
        path = []
        while (before := came[end]) is not None:
            path.append((before, end))
            end = before
        amount = min(
            (flow[a] if made else price(a) - flow[a]) if a is b else math.inf if made else through[a][b]
            for (a, made), (b, _) in path
        )
        for (a, made), (b, _) in path:
            if a is b:
                flow[a] += -amount if made else amount
            elif made:
                through[b][a] += amount
            else:
                through[a][b] -= amount
    return {node for node, made in came if made}


class Cut:
    """A body with its adjoint, as `first`, whose further outputs are kept, and `second`, which takes them first.

    The inputs past those in `prices` are cotangents, and the outputs past `results` gradients. An input's price is
    what keeping it costs for each run of the body. Arrays of more than `largest` bytes go in boxes, if any may.
    """

    def __init__(
        self, whole: Graph, prices: Mapping[Node, float], results: int, taping: Taping, largest: float = math.inf
    ) -> None:
        self._whole, self._prices, self._taping, self._largest = whole, prices, taping, largest
        later = set(whole.inputs[len(prices) :])
        for node in whole.nodes:
            if not later.isdisjoint(node.inputs):
                later.add(node)
        early = [node for node in whole.nodes if node not in later]
        self._computed = set(dce(Graph(tuple(prices), early, whole.outputs[:results])).nodes)
        self._computed |= {node for node in early if node.op is PART and node.inputs[0] in self._computed}
        self._finders = {name: node for node in early[::-1] if node.pinned for name in node.found_sizes()}
        self._own = whole.own_sizes & self._finders.keys()
        self._later, self._gradients = later, whole.outputs[results:]
        kept, again = self._choose(self._may_redo)
        if not taping.boxes and any(map(self._is_ragged, kept)):  # these cannot be stacked, so all is done again
            kept, again = self._choose(lambda node: node.op is not INPUT, anything=True)
        self._build(early, results, kept, again)

    def _is_ragged(self, node: Node) -> bool:
        return bool(self._own) and not self._own.isdisjoint(sizes.names_in(node.type))

    def _is_cheap(self, node: Node) -> bool:
        """Arrays of a fixed size are left to `thin_tapes`, which runs once their products have been batched."""
        if node.op is GATHER:
            return self._taping.thin
        if not isinstance(node.op, Elementwise) or node.op.slowness > 1 or node.op.symbol == "/":
            return False
        return self._is_ragged(node) or (self._taping.thin and node.type.elements <= tuning.C_SMALL_ELEMENTS)

    def _may_redo(self, node: Node) -> bool:
        return node not in self._computed or is_free(node) or self._is_cheap(node)

    def _choose(self, may_redo: Callable[[Node], bool], anything: bool = False) -> tuple[list[Node], set[Node]]:
        """The values to keep, and the nodes of `second`."""
        whole, movable = self._whole, set(self._computed)
        for node in whole.nodes:  # a slope may be smaller than what it is made from, and so be made early
            if node not in self._later and movable.issuperset(node.inputs) and (is_free(node) or self._is_cheap(node)):
                movable.add(node)

        def price(node: Node) -> float:
            if node in self._prices:
                return self._prices[node]
            keepable = node in self._computed or self._is_cheap(node) or node.op is SLICE_AT
            if node.op is MEASURE or not (node.inputs and keepable):
                return math.inf
            return math.inf if anything else max(node.type.nbytes, 1)

        redoable = {node for node in movable if may_redo(node)}
        roots = list(self._gradients)
        while True:
            again, needed, stack = set[Node](), dict[Node, None](), list(roots)
            while stack:
                if (node := stack.pop()) in movable:
                    needed[node] = None
                elif node not in again:
                    again.add(node)
                    stack += node.inputs
            again |= _cheapest(list(needed), price, redoable)
            read = {source for node in again for source in node.inputs}.union(roots)
            kept = [node for node in whole.nodes if node in read and node not in again]
            self._sizes = self._own & {name for node in (*again, *kept) for name in self._names(node, again)}
            finders = (self._finders[name] for name in sorted(self._sizes))
            if not (more := [x for x in finders if x not in again and (anything or x.op is MEASURE)]):
                return kept, again
            roots += more

    @staticmethod
    def _names(node: Node, again: set[Node]) -> set[str]:
        return node.size_names() if node in again else sizes.names_in(node.type)

    def _build(self, early: list[Node], results: int, kept: list[Node], again: set[Node]) -> None:
        whole = self._whole
        counted = [name for name in sorted(self._sizes) if self._finders[name] not in again]
        held = {name: SIZE.node(size=sizes.Size(name), tag=self._finders[name]) for name in counted}
        new = {node: node for node in whole.inputs[len(self._prices) :]}
        saved, inputs = list(held.values()), [INPUT.new(INDEX, name) for name in counted]
        steps = [MEASURE.node(x, name=name, tag=self._finders[name]) for x, name in zip(inputs, counted)]
        keeping = set(kept)
        for node in whole.nodes:
            if node in keeping:
                large = node.op is not INPUT and node.type.nbytes > self._largest
                boxed = self._taping.boxes and (large or self._is_ragged(node))
                saved.append(BOX.node(node, tag=node) if boxed else node)
                inputs.append(INPUT.standing_for(node, BOXED if boxed else None))
                new[node] = UNBOX.node(inputs[-1], type=node.type, tag=node) if boxed else inputs[-1]
                if boxed:
                    new[node].name, saved[-1].name = node.name, node.name and f"kept_{node.name}"
                    steps.append(new[node])
            elif node in again and node not in new:
                new[node] = node.on(tuple([new[source] for source in node.inputs]))
                steps.append(new[node])
        inputs += whole.inputs[len(self._prices) :]
        self.second = Graph(tuple(inputs), [*inputs, *steps], tuple(new[x] for x in whole.outputs[results:]))
        boxes = {node.inputs[0]: node for node in saved if node.op is BOX}
        nodes = [x for node in early for x in (node, boxes.get(node)) if x]  # each at once, before any later update
        self.first = dce(Graph(tuple(self._prices), [*nodes, *held.values()], (*whole.outputs[:results], *saved)))
        self.kept = saved
