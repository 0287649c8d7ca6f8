"""One step as a Dask graph: a task for each shard, on its worker, under a fixed tree of sums."""

from __future__ import annotations

import sys
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from gradfuse.runtime.sharding import tasks
from gradfuse.runtime.sharding.link import Lost, new_key
from gradfuse.runtime.sharding.placement import Placement
from gradfuse.runtime.sharding.plans import Plan
from gradfuse.runtime.sharding.tasks import Leaves, Total

_FAN_IN = 8  # the most gradients that one task adds, and so holds at once
# Parameters inside the tasks save a round trip, but the scheduler's log keeps its last thousand messages.
_INLINE_BYTES = 1 << 12


def _graph(placement: Placement, plan: Plan, params: Any) -> tuple[Any, str]:
    homes = placement.homes
    layers: dict[str, dict[str, Any]] = {home: {} for home in homes}

    def node(numbers: range) -> str:
        first, key = numbers[0], new_key()
        home = homes[first]
        if len(numbers) == 1:
            modules = [shipment.loaded[home] for shipment in plan.shipments[first]]
            checksum = placement.forms[first].checksum
            layers[home][key] = (tasks.evaluate, first, checksum, params, placement.held[first], *modules)
            return key
        # `add` splits its arguments as this does, so how the tree is cut into tasks does not change the sum.
        half = tasks.middle(len(numbers))
        parts = [numbers[:half], numbers[half:]]
        if len(numbers) <= _FAN_IN and all(homes[number] == home for number in numbers):
            parts = [range(number, number + 1) for number in numbers]
        layers[home][key] = (tasks.add, *map(node, parts))
        return key

    root = node(range(len(homes)))
    tied = {home: MaterializedLayer(layer, annotations={"workers": [home]}) for home, layer in layers.items()}
    return HighLevelGraph(tied, {home: set() for home in tied}), root


def _attempt(placement: Placement, plan: Plan, params: Leaves) -> Total:
    link, futures = placement.link, []
    try:
        placement.settle()
        plan.deliver()
        if sys.getsizeof(params) > _INLINE_BYTES:
            futures += link.scatter([params], placement.homes[0])
        graph, root = _graph(placement, plan, futures[0] if futures else params)
        futures.append(link.client.get(graph, root, sync=False))
        total: Total = link.gather(futures[-1:], placement.homes)[0]
        return total
    except Lost as lost:
        placement.doubt()
        workers = link.workers()
        lost.shards = lost.shards or {n for n, home in enumerate(placement.homes) if home not in workers}
        raise
    finally:
        for future in futures:  # a traceback that someone keeps would otherwise keep these
            future.release()


def run(placement: Placement, plan: Plan, params: Leaves) -> Total:
    return placement.link.retrying(lambda: _attempt(placement, plan, params))
