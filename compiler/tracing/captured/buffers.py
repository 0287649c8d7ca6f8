"""Whether an array of the caller's that a function fills is scratch space, or state for its next call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, interpret
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.tracing.trace import Trace
from gradfuse.compiler.tracing.tracer import Tracer


def fed_on(trace: Trace, outputs: Sequence[Node]) -> list[object]:
    """The caller's arrays that are state."""
    return [array for array, firsts, shadow in trace.shadows.captured if _feeds_on(trace, firsts, shadow, outputs)]


def _feeds_on(trace: Trace, firsts: Sequence[Node], shadow: Tracer, outputs: Sequence[Node]) -> bool:
    """Whether the outputs depend on what the array held, as `firsts`, in the elements that were then written."""
    first, last = firsts[0], shadow._view.cell.node
    if set(firsts).isdisjoint(Graph.reaching((), outputs).nodes):
        return False
    if first.dtype.kind not in "fc" or not all(map(trace.has_example, [last, *outputs])):
        return True
    inputs = {
        node: trace.values[node]
        for node in Graph.reaching((), [last, *outputs], trace.finders(outputs)).nodes
        if node.op is INPUT
    }

    def run(contents: Array) -> list[Array]:
        values = inputs | {node: contents for node in firsts if node.type == first.type}
        with np.errstate(all="ignore"):
            interpret.evaluate([*trace.finders([last, *outputs]), last, *outputs], values, dict(trace.sizes))
        return [values[node] for node in (last, *outputs)]

    start = np.random.default_rng(0).uniform(0.1, 0.9, first.shape).astype(first.dtype)  # type: ignore[arg-type]
    try:
        end, *results = run(start)
        _, *others = run(np.where(end != start, start / 2, start))
    except (ValueError, LookupError, ArithmeticError):  # other contents take another path
        return True
    return not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(results, others))
