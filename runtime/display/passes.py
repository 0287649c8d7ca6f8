"""What each pass did to the graph."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import NamedTuple

from gradfuse.compiler.ir import Graph

_MOST_LISTED = 6
_PURPOSES = {
    "trace": "Records the function's operations",
    "roll": "Turns matching iterations into loops",
    "prepare": "Simplifies the forward graph",
    "stabilise": "Sends no gradient through a shift that cancels",
    "adjoint": "Adds the backward graph",
    "merge": "Runs each loop once for its value and its tape",
    "unmark": "Drops the adjoint's marks",
    "fold": "Computes what is constant",
    "simplify": "Applies algebraic identities",
    "cse": "Computes repeated expressions once",
    "dce": "Removes what nothing reads",
    "loops": "Hoists invariant work, and batches the steps' products",
    "solvers": "Writes out each solver and its derivatives",
    "tapes": "Computes cheap values again in a reverse loop, in place of keeping them",
    "relax": "Makes absorbing products plain, behind a final test",
    "regroup": "Makes sums of products contractions",
    "layout": "Moves a short inner axis outward",
    "recompute": "Recomputes the inner values of gf.checkpoint calls",
    "checkpoints": "Fits the memory budget, and fuses",
    "fuse": "Runs work on large arrays in cache-sized blocks",
}


class Census:
    """How many of each op the graph had after each pass. The graphs themselves would take too much memory."""

    def __init__(self) -> None:
        self.ops: dict[str, Counter[str]] = {}
        self._last: weakref.ref[Graph] | None = None

    def observe(self, name: str, graph: Graph) -> None:
        same = self._last is not None and self._last() is graph
        self.ops[name] = [*self.ops.values()][-1] if same else Counter([node.op.name for node in graph.walk()])
        self._last = weakref.ref(graph)


class Row(NamedTuple):
    name: str
    purpose: str
    nodes: int
    change: str
    ops: str  # the largest changes, by op


def _signed(number: int) -> str:
    return f"{number:+,}".replace("-", "−") if number else ""


def table(nodes: dict[str, int], census: Census | None) -> list[Row]:
    rows: list[Row] = []
    before: Counter[str] = Counter()
    for name, count in nodes.items():
        after = census.ops[name] if census else before
        changes = [(after[op] - before[op], op) for op in sorted({*after, *before} - {"input", "part"})]
        changes = sorted((item for item in changes if item[0]), key=lambda item: -abs(item[0]))
        ops = [f"{_signed(change)} {op}" for change, op in changes[:_MOST_LISTED]] + ["…"] * (
            len(changes) > _MOST_LISTED
        )
        rows.append(
            Row(name, _PURPOSES.get(name, ""), count, _signed(count - rows[-1].nodes if rows else 0), ", ".join(ops))
        )
        before = after
    return rows
