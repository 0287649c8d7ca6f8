"""The checkpoint schedule's cost against an exhaustive optimum, on small random graphs.

    python benchmarks/optimum.py --graphs 40

Both are judged by one model: the planner's time for each op, and the bytes of the arrays alive, where an elementwise
op may overwrite an input that it is the last to read. The search may compute or drop any forward array at any
moment; the backward pass keeps its order. It uses private modules, since it is the planner that is measured.
"""

import argparse
import heapq
import itertools
import random
import statistics

import numpy as np

import gradfuse as gf
from gradfuse.compiler.passes.memory.checkpoints import Chain
from gradfuse.compiler.passes.memory.trim import Footprint, trims

ROWS, WIDTHS = 128, (16, 32, 48)
UNIT = 8 * ROWS * WIDTHS[0]  # budgets go down in steps of the smallest activation


def random_graph(seed):
    """Layers of uneven width, with skips and products between earlier values."""
    rng = random.Random(seed)
    steps, widths, weights = [], [WIDTHS[0]], []
    for _ in range(rng.randint(4, 6)):
        twins = [i for i, width in enumerate(widths[:-1]) if width == widths[-1]]
        kind = rng.choice(["layer", "layer", "sin", *["add", "multiply"] * bool(twins)]) if steps else "layer"
        widths.append(rng.choice(WIDTHS) if kind == "layer" else widths[-1])
        weights += [gf.spec(widths[-2:])] * (kind == "layer")
        steps.append((kind, rng.choice(twins) if twins else 0))

    def loss(weights, x):
        values, unused = [x], iter(weights)
        for kind, other in steps:
            if kind in ("add", "multiply"):
                values.append(getattr(np, kind)(values[-1], values[other]))
            else:
                values.append(np.tanh(values[-1] @ next(unused)) if kind == "layer" else np.sin(values[-1]))
        return np.sum(np.sin(values[-1]))

    return gf.compile(loss, weights, gf.spec((ROWS, WIDTHS[0]))).graph


def reads(storage, node):
    return {storage.buffer(source) for source in node.inputs} - {None}


def extra_bytes(storage, node, dying):
    in_place = storage.can_overwrite(node) and any(buffer.type == node.type for buffer in dying)
    return 0 if in_place else storage.bytes.get(node, 0)


def optimum(chain, limit):
    """The least cost within `limit` bytes, by Dijkstra over (backward position, forward arrays alive)."""
    storage, size = chain.storage, chain.storage.bytes
    arrays = [node for node in chain.forward if node in size]
    fixed = [node for node in chain.forward if node not in size] + chain.backward
    last = {buffer: i for i, node in enumerate(fixed) for buffer in reads(storage, node)}
    last |= dict.fromkeys(map(storage.buffer, chain.graph.outputs), len(fixed))
    held = [sum(size[n] for n in fixed[:i] if n in size and last[n] >= i) for i in range(len(fixed))]
    queue, seen, order = [(0.0, 0, 0, frozenset())], set(), itertools.count(1)
    while queue:
        cost, _, position, alive = heapq.heappop(queue)
        if position == len(fixed):
            return cost
        if (position, alive) in seen:
            continue
        seen.add((position, alive))
        # Dropping an array matters only when memory is short.
        used = held[position] + sum(map(size.get, alive))
        moves = [(0.0, position, alive - {node}) for node in alive if used + max(size.values()) > limit]
        for node in (fixed[position], *(node for node in arrays if node not in alive)):
            needs, step = reads(storage, node), node is fixed[position]
            if needs.intersection(arrays) <= alive:
                spent = [buffer for buffer in needs.difference(arrays) if last[buffer] == position]
                for victim in (set(), *({buffer} for buffer in needs & alive)):
                    if used + extra_bytes(storage, node, [*spent, *victim]) <= limit:
                        moves.append(
                            (node.op.cost(node), position + step, alive - victim | (set() if step else {node}))
                        )
        for price, *state in moves:
            heapq.heappush(queue, (cost + price, next(order), *state))
    return None


def gaps(seed):
    """The relative gap at each budget that forces recomputation; None where only the search finds a schedule."""
    graph = random_graph(seed)
    chain, full = Chain(graph), Footprint(graph).peak
    solution = chain.solve(2.0 * full)
    staged = [solution.graph(level) for level in solution.levels()]
    ours = [(Footprint(found).peak, found.seconds()) for found in (*staged, *trims(graph, 32), *trims(staged[0], 32))]
    limit = full - UNIT
    while (best := optimum(chain, limit)) is not None:
        cost = min((cost for peak, cost in ours if peak <= limit), default=None)
        yield cost and cost / best - 1
        limit -= UNIT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--graphs", type=int, default=40)
    found = [gap for seed in range(parser.parse_args().graphs) for gap in gaps(seed)]
    met = sorted(gap for gap in found if gap is not None)
    print(f"{len(found)} budgets can be met, and the planner meets {len(met)}")
    print(f"optimal in {sum(gap < 1e-9 for gap in met)}; mean gap {statistics.mean(met):.1%}, worst {met[-1]:.1%}")


if __name__ == "__main__":
    main()
