"""Choosing what the forward pass keeps and what the backward pass computes again, to fit a memory limit.

The forward pass is cut into stages where few bytes cross, which makes any DAG a chain: each stage takes the values
that cross into it, and has a slot in the backward pass. Dynamic programming then finds the quickest way through that
chain. From a held state, it either runs some stages keeping what their slots need, or runs them keeping nothing,
holds the state that they reach, and comes back to them later; so recomputation nests as deep as it must.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import FORWARD, Array, Graph, Node
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.memory.recompute import again
from gradfuse.compiler.passes.memory.storage import Storage


def _live_bytes(count: int, spans: Iterable[tuple[int, int, float]]) -> Array:
    """The bytes alive at each of `count` times, from (first, last, bytes) triples."""
    change = np.zeros(count + 2)
    for first, last, size in spans:
        if first <= last:
            change[first] += size
            change[last + 1] -= size
    return np.cumsum(change)[:count]


class Chain:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.storage = graph, Storage(graph)
        late: set[Node] = set()
        for node in graph.nodes:
            if node.inputs and (node.phase is not FORWARD or not late.isdisjoint(node.inputs)):
                late.add(node)
        self.free = [node for node in graph.nodes if not node.inputs]
        self.forward = [node for node in graph.nodes if node.inputs and node not in late]
        self.backward = [node for node in graph.nodes if node in late]
        self.made = {node: i for i, node in enumerate(self.forward)}
        self.cuts = self._choose_cuts()
        self.count = len(self.cuts) - 1
        self.stage = {node: int(np.searchsorted(self.cuts, i, "right")) - 1 for node, i in self.made.items()}
        # A backward node's slot is the latest stage that it, or anything after it, reads.
        latest = (
            max((self.stage.get(source, 0) for source in node.inputs), default=0) for node in reversed(self.backward)
        )
        self.slots = list(itertools.accumulate(latest, max))[::-1]
        self._measure()

    def _buffers(self, node: Node) -> list[Node]:
        return [buffer for source in node.inputs if (buffer := self.storage.buffer(source)) is not None]

    def _choose_cuts(self) -> list[int]:
        size, count = self.storage.bytes, len(self.forward)
        last = {buffer: i for i, node in enumerate(self.forward) for buffer in self._buffers(node)}
        needed = {buffer for node in self.backward for buffer in self._buffers(node)}
        spans = [(self.made.get(b, -1) + 1, i, size[b] * (1 if b in needed else 1.01)) for b, i in last.items()]
        crossing = _live_bytes(count, spans)
        produced = np.cumsum([0, *(size.get(node, 0) for node in self.forward)])
        # A cut goes after each run of work in place, and never between a node and its results.
        options = [i for i in range(1, count) if size.get(self.forward[i], 1) and self.forward[i].op is not PART]
        options = [i for i in options if produced[i] and (self.forward[i] in size or self.forward[i].type.parts)]
        if len(options) >= tuning.MOST_STAGES:
            windows = itertools.groupby(
                options, key=lambda i: int(produced[i] * (tuning.MOST_STAGES - 1) / (produced[-1] + 1))
            )
            options = [min(window, key=lambda i: crossing[i]) for _, window in windows]
        return [0, *options, count]

    def _measure(self) -> None:
        storage, stage, count, size = self.storage, self.stage, self.count, self.storage.bytes
        outputs = {buffer for node in self.graph.outputs if (buffer := storage.buffer(node)) is not None}
        last_forward = {buffer: i for i, node in enumerate(self.forward) for buffer in self._buffers(node)}
        slots_read: dict[Node, list[int]] = {}
        last_backward: dict[Node, int] = {}
        for i, node in enumerate(self.backward):
            for buffer in self._buffers(node):
                slots_read.setdefault(buffer, []).append(self.slots[i])
                last_backward[buffer] = i
        # For [a, m): the bytes made there that cross m, and those together with the bytes that its slots read.
        self.crossing, self.held = np.zeros((count + 1, count + 1)), np.zeros((count + 1, count + 1))
        self.read = np.zeros((count + 1, count + 1))
        for buffer in (node for node in self.forward if node in size):
            made, read = stage[buffer], slots_read.get(buffer, [])
            until = max([stage[self.forward[last_forward.get(buffer, self.made[buffer])]], *read])
            until = count if buffer in outputs else until
            self.crossing[: made + 1, made + 1 : until + 1] += size[buffer]
            self.held[: made + 1, made + 1 : count + 1 if read else until + 1] += size[buffer]
            self.read[: made + 1, made + 1 :] += size[buffer] * bool(read)
        spans = [(self.made[b], last_forward.get(b, self.made[b]), size[b]) for b in self.forward if b in size]
        extra = np.array(
            [storage.scratch(node) - self._reused(node, i, last_forward) for i, node in enumerate(self.forward)]
        )
        working = _live_bytes(len(self.forward), spans) + extra
        stages = list(itertools.pairwise(self.cuts))
        self.working = np.array([working[a:b].max(initial=0) for a, b in stages])
        self.seconds = np.cumsum([0, *(sum(n.op.cost(n) for n in self.forward[a:b]) for a, b in stages)])

        ends = last_backward | dict.fromkeys(outputs, len(self.backward))
        spans = [
            (i, min(ends.get(n, i), len(self.backward) - 1), size[n]) for i, n in enumerate(self.backward) if n in size
        ]
        alive = _live_bytes(len(self.backward), spans)
        self.waiting, self.slot_peak = np.zeros(count + 1), np.zeros(count)
        carried = 0.0
        for slot, group in itertools.groupby(range(len(self.backward)), self.slots.__getitem__):
            freed = 0.0
            for i in group:
                node = self.backward[i]
                need = alive[i] + storage.scratch(node) - self._reused(node, i, ends) - freed
                self.slot_peak[slot] = max(self.slot_peak[slot], need)
                dying = [buffer for buffer in set(self._buffers(node)) if ends[buffer] == i]
                freed += sum(size[buffer] for buffer in dying if stage.get(buffer) == slot)
                carried = alive[i] - sum(size[buffer] for buffer in dying if buffer not in stage)
            self.waiting[: slot + 1] = carried
        self.slot_peak = np.maximum(self.slot_peak, self.waiting[1:])

    def _reused(self, node: Node, i: int, last: dict[Node, int]) -> int:
        """The bytes that a node saves by overwriting an input."""
        dying = (x for x in node.inputs if x.type == node.type and last.get(self.storage.buffer(x) or x) == i)
        return self.storage.bytes.get(node, 0) if self.storage.can_overwrite(node) and any(dying) else 0

    def _run_peak(self, a: int, b: int) -> Array:
        """For each m in (a, b]: the most alive while stages [a, m) run and keep nothing, beyond the state at a."""
        return np.maximum.accumulate(self.working[a:b] - (self.crossing[0, a:b] - self.crossing[a, a:b]))

    def _keep_peak(self, a: int, b: int) -> Array:
        """For each m in (a, b]: the most alive, forward or backward, if stages [a, m) keep what their slots read."""
        running = self.working[a:b] - self.crossing[0, a:b] + self.held[a, a:b] + self.waiting[b]
        return np.maximum.accumulate(np.maximum(running, self.read[a, a + 1 : b + 1] + self.slot_peak[a:b]))

    def solve(self, most: float) -> Solution:
        return Solution(self, max(most, 1) / (tuning.MEMORY_LEVELS - 1))


class Solution:
    """The quickest schedule for each level of memory, up to a limit."""

    def __init__(self, chain: Chain, unit: float) -> None:
        self.chain, self.unit, count = chain, unit, chain.count
        # The left half is infinite, so that taking memory away is a shift of the index.
        self.table = np.full((count + 1, count + 1, 2 * tuning.MEMORY_LEVELS), np.inf, np.float32)
        for b in range(count + 1):
            self.table[b, b, :] = 0
            for a in reversed(range(b)):
                self.table[a, b, tuning.MEMORY_LEVELS :] = np.minimum(
                    *(moves.min(0, initial=np.inf) for moves in self._moves(a, b))
                )

    def _levels(self, size: Array) -> Array:
        return np.minimum(np.rint(size / self.unit), tuning.MEMORY_LEVELS).astype(int)

    def _moves(self, a: int, b: int) -> tuple[Array, Array]:
        """By next cut and level: the time if stages from `a` keep their values, and if they are done again later."""
        chain, cuts = self.chain, np.arange(a + 1, b + 1)
        shifted = np.lib.stride_tricks.sliding_window_view(self.table[:, b], tuning.MEMORY_LEVELS, axis=1)
        seconds = (chain.seconds[cuts] - chain.seconds[a]).astype(np.float32)[:, None]
        fits = np.arange(tuning.MEMORY_LEVELS)
        keep = seconds + shifted[cuts, tuning.MEMORY_LEVELS - self._levels(chain.held[a, cuts])]
        keep[fits < self._levels(chain._keep_peak(a, b))[:, None]] = np.inf
        cuts = cuts[:-1]
        skip = (
            seconds[:-1]
            + shifted[cuts, tuning.MEMORY_LEVELS - self._levels(chain.crossing[a, cuts])]
            + self.table[a, a + 1 : b, tuning.MEMORY_LEVELS :]
        )
        skip[fits < self._levels(chain._run_peak(a, b)[:-1] + chain.waiting[b])[:, None]] = np.inf
        return keep, skip

    def levels(self) -> list[int]:
        """The levels at which the schedule gets quicker, from the least memory up."""
        times = self.table[0, self.chain.count, tuning.MEMORY_LEVELS :]
        return [
            level
            for level in range(tuning.MEMORY_LEVELS)
            if times[level] < (times[level - 1] * (1 - 1e-5) if level else np.inf)
        ]

    def _actions(self, level: int) -> Iterator[tuple[str, int, int]]:
        chain = self.chain
        stack: list[tuple[str, int, int, int]] = [("solve", 0, chain.count, level)]
        while stack:
            action, a, b, level = stack.pop()
            if action != "solve":
                yield action, a, b
            elif a < b:
                keep, skip = (moves[:, level] for moves in self._moves(a, b))
                if keep.min() <= skip.min(initial=np.inf):
                    m = b - int(keep[::-1].argmin())
                    stack += [("backward", a, m, 0), ("solve", m, b, level - int(self._levels(chain.held[a, m])))]
                else:
                    m = a + 1 + int(skip.argmin())
                    stack += [("solve", a, m, level), ("solve", m, b, level - int(self._levels(chain.crossing[a, m])))]
                yield "forward", a, m

    def graph(self, level: int) -> Graph:
        chain = self.chain
        now = {node: node for node in chain.free}
        first: dict[Node, Node] = {}
        nodes, done = list(chain.free), 0
        for action, a, b in self._actions(level):
            if action == "forward":
                todo = chain.forward[chain.cuts[a] : chain.cuts[b]]
            else:
                stop = next((i for i in range(done, len(chain.slots)) if chain.slots[i] < a), len(chain.slots))
                todo, done = chain.backward[done:stop], stop
            for node in todo:
                inputs = tuple(now[source] for source in node.inputs)
                if node not in first:
                    now[node] = first[node] = node.on(inputs)
                elif node.pinned or (node.op is PART and inputs == first[node].inputs):
                    continue  # a guard need not run twice, and a size must not be found twice
                else:
                    now[node] = again(node, inputs)
                nodes.append(now[node])
        return dce(Graph(chain.graph.inputs, nodes, tuple(first.get(node, node) for node in chain.graph.outputs)))
