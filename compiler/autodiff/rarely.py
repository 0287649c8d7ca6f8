"""Work that only rare calls need, as a sub-graph that the others skip."""

from __future__ import annotations

from collections.abc import Callable

from gradfuse.compiler.ir import Array, Graph, sizes
from gradfuse.compiler.ops.basic import CONSTANT, IDENTITY, INPUT, PART
from gradfuse.compiler.ops.control.when import WHEN
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import in_bodies


def when(condition: Array, compute: Callable[[], Array | None]) -> Array | None:
    """`compute()`, which is known to be 0 unless `condition` holds, and is skipped then if that can be arranged."""
    trace = condition._recorder()
    start, pinned = IDENTITY(condition).node.serial, len(trace.pinned)
    result = compute()
    if result is None or trace.eager or len(trace.pinned) > pinned:
        return result
    made, outer, stack = set(), set(), [result.node]
    while stack:
        node = stack.pop()
        whole = node.inputs[0] if node.op is PART else node
        if whole.serial < start and node.op is not CONSTANT:
            outer.add(node)
        elif node not in made:
            made.add(node)
            stack.extend(node.inputs)
    if any(not sizes.is_static(n.shape) or sizes.names_in(tuple(n.params.values())) for n in made | outer):
        return result
    given = sorted(outer, key=lambda node: node.serial)
    inner = {node: INPUT.new(node.type, node.name) for node in given}
    for node in sorted(made, key=lambda node: node.serial):
        inner[node] = node.on(tuple(inner[source] for source in node.inputs))
    body = Graph(tuple(inner[node] for node in given), list(inner.values()), (inner[result.node],))
    return trace.wrap(trace.add(WHEN, (condition.node, *given), {"body": dce(cse(in_bodies(drop_marks)(body)))}))[0]
