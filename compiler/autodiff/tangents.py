"""Forward mode. An op's tangent is the VJP of its VJP, so no op needs a second rule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.batching import map_rows, run_loop
from gradfuse.compiler.autodiff.closures import again, apart
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type, sizes
from gradfuse.compiler.ops import indexing, moving, shape
from gradfuse.compiler.ops.basic import IDENTITY, INPUT, PART
from gradfuse.compiler.ops.control.custom import CUSTOM
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.cumulative import CUMSUM
from gradfuse.compiler.ops.elementwise import ADD, CAST, COMPLEX, IMAG, NEGATIVE, REAL, SUBTRACT, WHERE, absorb
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.opaque import ARANGE
from gradfuse.compiler.ops.reduce import SUM
from gradfuse.compiler.tracing.define import cast, full
from gradfuse.compiler.tracing.trace import current

# These are linear in their float inputs together, so the VJP of the VJP would only be a detour to the op itself.
_LINEAR = frozenset(
    {ADD, SUBTRACT, NEGATIVE, CAST, REAL, IMAG, COMPLEX, WHERE, SUM, CUMSUM, IDENTITY, moving.SLICE_AT, moving.PUT_AT}
    | {indexing.SLICE, indexing.PUT_SLICE, indexing.GATHER, indexing.SCATTER}
    | {shape.RESHAPE, shape.TRANSPOSE, shape.BROADCAST, shape.CONCATENATE, shape.STACK, shape.ROLL}
)
_FOLDED_BASIS = 16  # rows, up to which a basis is a constant

Needs = dict[Node, set[int]]  # the nodes that need a tangent, and for one with several results, which of those do


def zeros(like: Node | Type) -> Node:
    return full(like.shape, 0, like.dtype).node  # type: ignore[no-any-return]


def _positions(size: Any) -> Array:
    return current().apply(ARANGE, (), {"size": size})


def basis(types: Sequence[Type]) -> list[Node]:
    """The rows of an identity matrix, each cut into arrays of these types."""
    counts = [sizes.count(type.shape) for type in types]
    total, start, parts = sum(counts), 0, []
    arange = np.arange if isinstance(total, int) and total <= _FOLDED_BASIS else _positions
    for type, count in zip(types, counts):
        ones = current().lift((arange(total) - start)[:, None] == arange(count))
        parts.append(cast(ones, type.dtype).reshape((total, *type.shape)).node)
        start += count
    return parts


def _needs(nodes: Sequence[Node], active: set[Node], outputs: Iterable[Node]) -> Needs:
    needs: Needs = {output: set() for output in outputs if output in active}
    for node in reversed(nodes):
        if node not in needs:
            continue
        if node.op is SCAN:
            inside = _needs_in_loop(node, active, needs[node])[0]
            sources = [x for inner, x in zip(node.params["body"].inputs, node.inputs) if inner in inside]
        else:
            sources = [x for i, x in enumerate(node.inputs) if node.op.differentiable(node, i)]
        for source in active.intersection(sources):
            needs.setdefault(source, set()).update([node.params["index"]] if node.op is PART else [])
    return needs


def _needs_in_loop(node: Node, active: set[Node], results: set[int]) -> tuple[Needs, list[int]]:
    """What needs a tangent in the body, and the numbers of its outputs that do."""
    body, inside = node.params["body"], adjoint.active_in_loop(node, active)
    carries = body.inputs[: node.params["carries"]]
    while True:
        ends = [body.outputs[i] for i in results] + [carries[i] for i in results if i < len(carries)]
        needs = _needs(body.nodes, inside, ends)
        if not (more := {i for i, carry in enumerate(carries) if carry in needs} - results):
            return needs, sorted(results)
        results = results | more


def push(
    graph: Graph, inputs: Sequence[Node], tangents: dict[Node, Node], wanted: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """Add `graph` to the current trace, with the tangents of the `wanted` nodes from those of some of its inputs.

    Returns its outputs, and those tangents. On the eager tape the graph is there already.
    """
    trace, outer = current(), current().origin
    active = adjoint.active_nodes(graph.nodes, tangents)
    needs = _needs(graph.nodes, active, wanted)
    new: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))  # a loop with tangents is a list of results
    moved: dict[Node, Any] = dict(tangents)  # for a node with several results, a dict by result
    try:
        for node in graph.nodes:
            if node in new:
                continue
            trace.origin = node.origin._replace(backward=True, region=0)
            given, slopes = [new[x] for x in node.inputs], [moved.get(x) for x in node.inputs]
            if node.op is SCAN and node in needs:
                new[node], moved[node] = _push_loop(node, given, slopes, *_needs_in_loop(node, active, needs[node]))
                continue
            if node.op is PART and isinstance(given[0], list):
                new[node] = given[0][node.params["index"]]
            else:
                new[node] = node if trace.eager else again(node, given)
            if node.op is PART:
                moved[node] = (slopes[0] or {}).get(node.params["index"])
            elif node in needs and any(slope is not None for slope in slopes):
                moved[node] = _push_node(new[node], slopes, needs[node])
                if node.name and isinstance(moved[node], Node) and moved[node].inputs:
                    moved[node].name = moved[node].name or f"d_{node.name}"
    finally:
        trace.origin = outer
    return [new[output] for output in graph.outputs], [moved.get(node) or zeros(node) for node in wanted]


def _push_node(node: Node, slopes: list[Any], results: set[int]) -> Any:
    if node.op in _LINEAR:
        inputs = [(slope or zeros(x)) if x.type.inexact else x for x, slope in zip(node.inputs, slopes)]
        return current().add(node.op, tuple(inputs), node.params)
    seeds = {
        x: slope for i, (x, slope) in enumerate(zip(node.inputs, slopes)) if slope and node.op.differentiable(node, i)
    }
    types = {i: node.type.parts[i] for i in sorted(results)} if node.type.parts else {0: node.type}
    probes = {i: _probe(node, type) for i, type in types.items()}
    found = _through_rule(node, seeds, probes) if node.op is CUSTOM else _transposed(node, seeds, probes)
    return found if node.type.parts else found[0]


def _pull(node: Node, sources: Iterable[Node], cotangents: dict[int, Node], sparse: bool) -> list[Node | None]:
    sweep = Sweep(current(), marked=True)
    sweep.cotangents[node] = dict(cotangents) if node.type.parts else cotangents[0]
    sweep.sparse.update([node] if sparse else [])
    return sweep.run(Graph((), [node], ()), list(sources))


def _probe(node: Node, type: Type) -> Node:
    """A cotangent whose value does not matter, except to a rule that scales it, or examines it to warn of a tie."""
    if not isinstance(node.op, Kernel) and node.op is not CUSTOM:
        return current().add(IDENTITY, (zeros(type),), {})
    steps = cast(_positions(sizes.count(type.shape)), np.float64)
    return IDENTITY(cast(np.cos(steps * steps), type.dtype).reshape(type.shape)).node  # type: ignore[no-any-return]


def _transposed(node: Node, seeds: dict[Node, Node], probes: dict[int, Node]) -> dict[int, Node | None]:
    ends = _pull(node, seeds, probes, sparse=False)
    sweep = Sweep(current(), marked=True, both=True)
    for end, slope in zip(ends, seeds.values()):
        if end is not None:
            sweep.add(end, slope, sparse=True)
    nodes = Graph.since(next(iter(probes.values())), filter(None, ends))[0]
    return dict(zip(probes, sweep.run(Graph((), nodes, ()), list(probes.values()))))


def _through_rule(node: Node, seeds: dict[Node, Node], probes: dict[int, Node]) -> dict[int, Node | None]:
    """A user's rule that is called back, or is not linear in the cotangent, is run for each element of the result."""
    trace = current()
    with contextlib.suppress(GradfuseError):
        found = _transposed(node, seeds, probes)
        made = Graph.since(next(iter(probes.values())), filter(None, found.values()))[0]
        if set(made).isdisjoint(probes.values()):
            return found

    def slope(i: int, cotangent: Array) -> Array:
        copy = node if trace.eager else again(node, node.inputs)
        ends = _pull(copy, seeds, {i: cotangent.node}, sparse=True)
        total = full((), 0, np.finfo(cotangent.dtype).dtype)
        for end, seed in zip(ends, seeds.values()):
            if end is not None:
                total = total + cast(absorb(current().wrap(end), current().wrap(seed), True).sum(), total.dtype)
        return total

    def element(i: int, rows: list[Node]) -> list[Node]:
        unit = current().wrap(rows[0])
        real = slope(i, unit)
        return [(COMPLEX(real, slope(i, -1j * unit)) if unit.dtype.kind == "c" else real).node]

    found = {}
    for i, probe in probes.items():
        (flat,) = map_rows(functools.partial(element, i), basis([probe.type]))
        found[i] = trace.wrap(flat).reshape(probe.shape).node
    return found


def _push_loop(
    node: Node, inputs: list[Node], slopes: list[Node | None], needs: Needs, results: list[int]
) -> tuple[list[Node], dict[int, Node]]:
    """One loop that carries the values and their tangents, and keeps no tape."""
    body: Graph = node.params["body"]
    carries, sequences = node.params["carries"], node.params["sequences"]
    moving = [i for i, inside in enumerate(body.inputs) if inside in needs and (i < carries or slopes[i])]
    own = [INPUT.new(x.type, x.name) for x in body.inputs]
    own += [INPUT.new(own[i].type, own[i].name and f"d_{own[i].name}") for i in moving]

    def step() -> list[Node]:
        seeds = {body.inputs[i]: seed for i, seed in zip(moving, own[len(inputs) :])}
        values, found = push(body, own[: len(inputs)], seeds, [body.outputs[i] for i in results])
        return [*values, *found]

    graph = apart(step, own).graph
    loop = Loop(node.params["length"], node.origin, node.params["reverse"])
    outer = [*inputs, *(slopes[i] or zeros(inputs[i]) for i in moving)]
    for i, inside, x in zip([*range(len(inputs)), *moving], graph.inputs, outer, strict=True):
        (loop.carries if i < carries else loop.sequences if i < carries + sequences else loop.invariants)[inside] = x
    numbers = [*range(len(body.outputs)), *results]
    order = sorted(range(len(numbers)), key=lambda k: numbers[k] >= carries)  # a loop's carries come first
    loop.body = Graph(graph.inputs, graph.nodes, tuple(graph.outputs[k] for k in order))
    found = [result for _, result in sorted(zip(order, run_loop(loop)))]
    return found[: len(body.outputs)], dict(zip(results, found[len(body.outputs) :]))
