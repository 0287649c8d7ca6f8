"""Draws that every step of a loop makes, made for all the steps before it. A call into NumPy costs more than a step."""

from __future__ import annotations

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import CONSTANT, PART
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.draws import DRAW
from gradfuse.compiler.ops.indexing import SLICE, Span
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE
from gradfuse.compiler.passes.cleanup import dce

# One call of these for many numbers gives what many calls give.
_SEAMLESS = frozenset({"standard_normal", "standard_exponential", "random"})


def _chain(loop: Loop, carry: Node) -> list[Node]:
    """The draws that take a carry to its next value, if nothing else does, and they read nothing else."""
    body, state, found = loop.body, loop.next[carry], list[Node]()
    users = body.users()
    while state.op is PART and (draw := state.inputs[0]).op is DRAW:
        is_fixed = len(draw.inputs) == 1 and "steps" not in draw.params and not draw.parameter_sizes()
        if not is_fixed or len(users[state := draw.inputs[0]]) > 1 or state in body.outputs:
            return []
        found.insert(0, draw)
    is_small = sum(draw.type.parts[1].elements for draw in found) <= tuning.LARGEST_DRAW_AHEAD
    return found if state is carry and is_small and body.outputs.count(loop.next[carry]) == 1 else []


def _ahead(state: Node, chain: list[Node], steps: sizes.Dim) -> list[Node]:
    """The last state, and each draw's numbers for all the steps."""
    calls, types = [draw.params["calls"][0] for draw in chain], [draw.type.parts[1] for draw in chain]
    kind, tag = chain[0].params["kind"], chain[0]
    plain = {(method, tuple(pair for pair in options if pair[0] != "size")) for method, options, _ in calls}
    (method, options), width = next(iter(plain)), sum(type.elements for type in types)
    if len(plain) > 1 or method not in _SEAMLESS:
        results = tuple(((steps, *type.shape), type.dtype) for type in types)
        whole = DRAW.node(state, kind=kind, calls=tuple(calls), results=results, steps=steps, tag=tag)
        return [PART.node(whole, index=i, tag=tag) for i in range(len(chain) + 1)]
    call = method, (*options, ("size", (steps, width))), ()
    whole = DRAW.node(state, kind=kind, calls=(call,), results=(((steps, width), types[0].dtype),), tag=tag)
    found, numbers, start = [PART.node(whole, index=0, tag=tag)], PART.node(whole, index=1, tag=tag), 0
    for draw, type in zip(chain, types):
        part = SLICE.node(numbers, index=(Span(), Span.of(range(start, start + type.elements), width)), tag=draw)
        found.append(RESHAPE.node(part, shape=(steps, *type.shape), tag=draw))
        start += type.elements
    return found


def _without_draws(node: Node) -> tuple[Node, dict[int, Node]] | None:
    """The loop, which now carries zeros in place of these states, and what stands for each of them afterwards."""
    loop, last = Loop.of(node), {}
    for position, carry in enumerate(loop.carries):
        if loop.open or loop.length == 0 or not (chain := _chain(loop, carry)):
            continue
        last[position], *numbers = _ahead(loop.carries[carry], chain, loop.length)
        rows = {draw: loop.sequence(array) for draw, array in zip(chain, numbers)}

        def given(old: Node, new: Node, carry: Node = carry, rows: dict[Node, Node] = rows) -> Node | None:
            drawn = rows.get(old.inputs[0]) if old.op is PART else None
            return drawn and (drawn if old.params["index"] else carry)

        loop.body = dce(loop.body.rewritten(given))
        loop.carries[carry] = BROADCAST.node(CONSTANT.of(0, carry.dtype), shape=carry.shape)
    return (loop.node(), last) if last else None


def draw_ahead(graph: Graph) -> Graph:
    states: dict[Node, dict[int, Node]] = {}

    def changed(_: Node, node: Node) -> Node | None:
        if node.op is PART:
            return states.get(node.inputs[0], {}).get(node.params["index"])
        if node.op is not SCAN or DRAW not in node.params["body"].ops or not (found := _without_draws(node)):
            return None
        states[found[0]] = found[1]
        return found[0]

    return dce(graph.rewritten(changed)) if any(node.op is DRAW for node in graph.walk()) else graph
