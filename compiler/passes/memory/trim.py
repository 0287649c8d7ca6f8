"""Lowering a schedule's peak one value at a time: drop an array that only waits there, and compute it again later.

This reaches what whole stages cannot, since it can drop a value between two of its readers.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.memory.evict import evicting
from gradfuse.compiler.passes.memory.recompute import again
from gradfuse.compiler.passes.memory.storage import Storage


class Footprint:
    """The bytes alive while each node runs, if an op may overwrite an input that it is the last to read."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.storage = graph, Storage(graph)
        size, buffer = self.storage.bytes, self.storage.buffer
        self.made = {node: i for i, node in enumerate(graph.nodes)}
        self.reads: dict[Node, list[int]] = {node: [] for node in size}
        for i, sources in enumerate([*(node.inputs for node in graph.nodes), graph.outputs]):
            for found in filter(None, dict.fromkeys(map(buffer, sources))):
                self.reads[found].append(i)
        self.need, alive = [], 0
        for i, node in enumerate(graph.nodes):
            dying = {found for found in map(buffer, node.inputs) if found and self.reads[found][-1] == i}
            in_place = self.storage.can_overwrite(node) and any(found.type == node.type for found in dying)
            self.need.append(alive + size.get(node, 0) * (not in_place))
            alive += size.get(node, 0) - sum(size[found] for found in dying)
        self.peak = max(self.need, default=0)
        self.height = self.peak, self.need.count(self.peak)

    def _recipe(self, victim: Node, at: int) -> list[Node] | None:
        """The nodes to run again before position `at` to have the victim and its views; None if one cannot be."""
        buffer = self.storage.buffer
        later = (x for node in self.graph.nodes[at:] for x in node.inputs if buffer(x) is victim and self.made[x] < at)
        stack, found = list(later), set()
        while stack:
            node = stack.pop()
            held = buffer(node)
            if node not in found and held is not None and (held is victim or self.reads[held][-1] < at):
                if node.backward or node.op is PART or node.pinned:
                    return None
                found.add(node)
                stack += node.inputs
        return sorted(found, key=self.made.__getitem__)

    def _with(self, recipe: list[Node], at: int) -> Graph:
        nodes, new = list(self.graph.nodes[:at]), dict[Node, Node]()
        for node in (*recipe, *self.graph.nodes[at:]):
            inputs = tuple(new.get(source, source) for source in node.inputs)
            new[node] = again(node, inputs) if self.made[node] < at else node.on(inputs)
            nodes.append(new[node])
        outputs = tuple(new[node] if self.made[node] >= at else node for node in self.graph.outputs)
        return dce(Graph(self.graph.inputs, nodes, outputs))

    def lowered(self) -> Footprint | None:
        top, options = self.need.index(self.peak), []
        for victim, reads in self.reads.items():
            if self.made[victim] < top and reads and top < reads[-1] < len(self.need) and top not in reads:
                at = reads[bisect.bisect(reads, top)]
                if recipe := self._recipe(victim, at):
                    options.append((sum(node.op.cost(node) for node in recipe) / (victim.type.nbytes + 1), at, recipe))
        options.sort(key=lambda option: option[:2])
        profiles = (Footprint(self._with(recipe, at)) for _, at, recipe in options[: tuning.TRIM_TRIES])
        return next((profile for profile in profiles if profile.height < self.height), None)


def trims(graph: Graph, steps: int) -> Iterator[Graph]:
    """Ever leaner schedules, from `graph` on. Where dropping one more value gains nothing, evicting takes over."""
    whole = profile = Footprint(graph)
    lowest, stuck = whole.peak, False
    yield graph
    for _ in range(steps):
        lowered = None if stuck else profile.lowered()
        if lowered is None:
            found, stuck = evicting(graph, whole.storage, whole.reads, lowest - 1), True
            lowered = profile if found is None else Footprint(found)
            if lowered.peak >= lowest:
                return
        profile = lowered
        if profile.peak < lowest:
            lowest = profile.peak
            yield profile.graph
