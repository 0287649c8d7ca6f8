"""Fitting a graph into a memory budget, judged by what its generated code would hold."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.passes.memory.checkpoints import Chain, Solution
from gradfuse.compiler.passes.memory.revolve import find_pairs, revolve
from gradfuse.compiler.passes.memory.trim import Footprint, trims

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_FEWEST_SLOTS = 2
_SHARES = 1, 0.95, 0.85, 0.7, 0.5, 0.25  # of the spare memory, to try for checkpoints
_SHRINKS = 2, 4, 8, 16


def parse_bytes(size: object) -> int:
    """A number of bytes, or text such as "64MiB" (powers of 1,024) or "1.5 GB" (of 1,000)."""
    text = "" if isinstance(size, bool) else str(size).strip().replace("_", "")
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?b?", text, re.IGNORECASE)
    if found is None:
        raise BadTypeError(f"memory_budget={size!r} is not a size", 'Give a number of bytes, or text such as "64MiB".')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[(found[2] or "").lower()])


def _trims(graph: Graph) -> list[Graph]:
    return list(trims(graph, tuning.TRIM_STEPS if len(graph) <= tuning.TRIMMED_NODES else 0))


class Fitter:
    """`quick` is the fastest form of a graph, and `lean` one without the optimisations that trade memory for time.

    Neither is fused yet: a fused region is one node, which could not be cut into stages.
    """

    def __init__(
        self,
        quick: Graph,
        lean: Graph,
        fuse: Callable[[Graph, int], Graph] | None,
        peak: Callable[[Graph], int],
        in_c: bool,
    ) -> None:
        self.quick, self.lean, self.pairs, self._in_c = quick, lean, find_pairs(lean, in_c), in_c
        self._fuse = functools.cache(fuse or (lambda graph, shrink: graph))
        self.results = sum(node.type.nbytes for node in lean.outputs)
        self.peak = functools.cache(peak)

    @functools.cached_property
    def _revolved(self) -> Graph:
        return revolve(self.lean, dict.fromkeys(self.pairs, _FEWEST_SLOTS)) if self.pairs else self.lean

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain(self._revolved)

    def _with_more_slots(self, spare: int) -> Graph:
        """Longer loops get more of the spare memory, by the square root of their length."""
        total = sum(pair.length**0.5 * pair.state_bytes for pair in self.pairs)
        return revolve(self.lean, {pair: _FEWEST_SLOTS + int(spare * pair.length**0.5 / total) for pair in self.pairs})

    def _quickest(self, solution: Solution, budget: int) -> Iterator[Graph]:
        levels, graph = solution.levels(), functools.cache(solution.graph)
        # Memory falls with the level, if not strictly. The lowest levels are costly to build, so start from the top.
        step, low = 1, len(levels) - 1
        while low > 0 and self.peak(graph(levels[low])) > budget:
            low, step = max(low - step, 0), 2 * step
        high = min(low + step // 2, len(levels))
        low = (
            bisect.bisect_right(levels, budget, max(low, 0), high, key=lambda level: self.peak(graph(level)))
            if high > low
            else low + 1
        )
        yield from map(graph, levels[max(low - 1, 0) : low])

    def _forms(self, graphs: Iterable[Graph]) -> Iterator[Graph]:
        for graph in graphs:
            yield from (self._fuse(graph, 1), graph)

    def _with_smaller_blocks(self) -> Iterator[Graph]:
        """Where fused regions hold the memory, less of it costs no recomputation."""
        return (self._fuse(self.lean, by) for by in _SHRINKS)

    def _candidates(self, budget: int) -> Iterator[Graph]:
        yield from (self.quick, self.lean)
        yield from self._with_smaller_blocks()
        if self.pairs and (spare := budget - self.peak(self._revolved)) >= 0:
            yield from (self._with_more_slots(int(spare * share)) for share in _SHARES)
            yield self._revolved
        # In C a stage may hold only a block of each array, so the planner's own figures say little of what fits.
        most = self._all_kept if self._in_c else tuning.HEADROOM * (budget + self.results)
        staged = self._quickest(self._chain.solve(most), budget)
        yield from sorted([*staged, *self._trimmed], key=Graph.seconds)
        yield from sorted(self._tightest, key=Graph.seconds)

    @functools.cached_property
    def _all_kept(self) -> float:
        return tuning.HEADROOM * Footprint(self._revolved).peak

    @functools.cached_property
    def _trimmed(self) -> list[Graph]:
        return _trims(self._revolved)

    @functools.cached_property
    def _tightest(self) -> list[Graph]:
        """Schedules from the least memory that stages allow on down."""
        most, graph = max(2.0 * (self.peak(self._revolved) + self.results), self._all_kept), self._revolved
        for _ in range(2):  # the second table is finer
            solution = self._chain.solve(most)
            if levels := solution.levels():
                most, graph = 2 * levels[0] * solution.unit, solution.graph(levels[0])
        return _trims(graph)

    @functools.cached_property
    def smallest(self) -> Graph:
        """The form that takes least memory. It does not depend on the budget, so a budget of its size is met."""
        found = [self.quick, self.lean, *self._with_smaller_blocks(), *self._trimmed, *self._tightest]
        return min(self._forms(found), key=self.peak)

    def fit(self, budget: int) -> Graph | None:
        return next((graph for graph in self._forms(self._candidates(budget)) if self.peak(graph) <= budget), None)
