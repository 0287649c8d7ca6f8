"""Where a budget cannot allow for any number of steps, a call stops at the first step that would overrun it."""

from __future__ import annotations

from collections.abc import Mapping

from gradfuse.compiler.ir import Graph, Node, Op, Tag
from gradfuse.compiler.ops.basic import CONSTANT, PART, part
from gradfuse.compiler.ops.control.cond import conditional
from gradfuse.compiler.ops.control.counts import INDEX, MEASURE
from gradfuse.compiler.ops.control.deferred import DEFERRED
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.raising import RAISE
from gradfuse.compiler.ops.elementwise import ADD

STEP_LIMITS = [2**power for power in range(8, 30)]  # those that are tried


def _check(steps: Node, most: int, tag: Tag) -> list[Node]:
    cause = f"the memory budget has room for {most:,} steps here, and this call takes more; raise the budget"
    message = f"{tag.origin.label}: {cause}\n    {tag.origin.text}"
    stop = RAISE.node(tag=tag, kind=MemoryError, args=(message,), fields=(), warns=None)
    limit = CONSTANT.of(most, INDEX.dtype, tag)
    over = Op.registry["less"].node(limit, steps, tag=tag)
    return [limit, over, conditional(over, [(Graph((), [stop], ()), []), (Graph((), [], ()), [])], tag)]


def _counting(node: Node, most: int) -> list[Node]:
    """An open loop with one more carry, its last. The loop is the last of these nodes."""
    loop, (zero, one) = Loop.of(node), (CONSTANT.of(i, INDEX.dtype, node) for i in range(2))
    steps = loop.carry(zero, "steps")
    loop.next[steps] = ADD.node(steps, one, tag=node)
    loop.steps[:0] = [one, loop.next[steps], *_check(loop.next[steps], most, node)]
    return [zero, loop.node()]


def limited(graph: Graph, limits: Mapping[str, int]) -> Graph:
    """`limits` has the most that each of these computed sizes may be."""
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    longer: set[Node] = set()
    for old in graph.nodes:
        node = old.on(tuple([new[source] for source in old.inputs]))
        most = next((limits[name] for name in old.op.counted(old) if name in limits), None)
        if old.op is PART and old.inputs[0] in longer and old.params["index"] >= old.inputs[0].params["carries"]:
            nodes.append(part(node.inputs[0], old.params["index"] + 1, old.name))
        elif most is None or old.op is DEFERRED:  # which is limited once it has been written out
            nodes.append(node)
        elif old.op is MEASURE:
            nodes += [*_check(node.inputs[0], most, old), node]
        else:
            nodes += _counting(node, most)
            longer.add(old)
        new[old] = nodes[-1]
    return Graph(graph.inputs, nodes, tuple(new[output] for output in graph.outputs))
