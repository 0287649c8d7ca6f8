"""Forward mode. An op's tangent is the VJP of its VJP, so no op needs a second rule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.batching import map_rows
from gradfuse.compiler.autodiff.control import RULES
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import BACKWARD, Array, Graph, Node, Tag, Type, about, sizes
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import IDENTITY, PART
from gradfuse.compiler.ops.control.custom import Custom
from gradfuse.compiler.ops.elementwise import COMPLEX, absorb
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.opaque import ARANGE
from gradfuse.compiler.passes.subjects import subject_of
from gradfuse.compiler.tracing.define import cast, full
from gradfuse.compiler.tracing.trace import current

Needs = dict[Node, set[int]]  # the nodes that need a tangent, and for one with several results, which of those do


def zeros(like: Node | Type) -> Node:
    return full(like.shape, 0, like.dtype).node  # type: ignore[no-any-return]


def _positions(size: sizes.Dim) -> Array:
    return current().apply(ARANGE, (), {"size": size})


def basis(types: Sequence[Type]) -> list[Node]:
    """The rows of an identity matrix, each cut into arrays of these types."""
    counts = [sizes.count(type.shape) for type in types]
    total, start, parts = sum(counts), 0, []
    arange = np.arange if isinstance(total, int) and total <= tuning.CONSTANT_BASIS_ROWS else _positions
    for type, count in zip(types, counts):
        ones = current().lift((arange(total) - start)[:, None] == arange(count))  # type: ignore[arg-type]
        parts.append(cast(ones, type.dtype).reshape((total, *type.shape)).node)
        start += count
    return parts


def needs_of(nodes: Sequence[Node], active: set[Node], outputs: Iterable[Node]) -> Needs:
    needs: Needs = {output: set() for output in outputs if output in active}
    for node in reversed(nodes):
        if node not in needs:
            continue
        if node.op in RULES:
            sources = RULES[node.op].needs(node, active, needs[node])
        else:
            sources = [x for i, x in enumerate(node.inputs) if node.op.differentiable(node, i)]
        for source in active.intersection(sources):
            needs.setdefault(source, set()).update([node.params["index"]] if node.op is PART else [])
    return needs


def push(
    graph: Graph, inputs: Sequence[Node], tangents: dict[Node, Node], wanted: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """Add `graph` to the current trace, with the tangents of the `wanted` nodes from those of some of its inputs.

    Returns its outputs, and those tangents. On the eager tape the graph is there already.
    """
    trace = current()
    needs = needs_of(graph.nodes, active := active_nodes(graph.nodes, tangents), wanted)
    new, moved = dict(zip(graph.inputs, inputs, strict=True)), dict(tangents)
    results: dict[Node, list[Node]] = {}  # of the nodes whose bodies have been given tangents
    moved_parts: dict[Node, Mapping[int, Node | None]] = {}
    for node in graph.nodes:
        if node in new:
            continue
        if node.op is PART:
            whole, index = node.inputs[0], node.params["index"]
            new[node] = results[whole][index] if whole in results else _again(node, [new[whole]])
            moved |= {node: slope} if (slope := moved_parts.get(whole, {}).get(index)) else {}
            continue
        given, slopes = [new[x] for x in node.inputs], [moved.get(x) for x in node.inputs]
        with trace.standing_for(Tag(node.origin, BACKWARD, 0, about.TANGENT + subject_of(node))):
            if node.op in RULES and node in needs:
                results[node], moved_parts[node] = RULES[node.op].push(node, given, slopes, active, needs[node])
                continue
            new[node] = _again(node, given)
            found = _push_node(new[node], slopes, needs[node]) if node in needs and any(slopes) else {}
        if node.type.parts:
            moved_parts[node] = found
        elif slope := found.get(0):
            moved[node] = slope
            slope.name = slope.name or (f"d_{node.name}" if node.name and slope.inputs else "")
    return [new[output] for output in graph.outputs], [moved.get(node) or zeros(node) for node in wanted]


def _again(node: Node, inputs: Sequence[Node]) -> Node:
    return node if current().eager else current().again(node, inputs)


def _push_node(node: Node, slopes: Sequence[Node | None], results: set[int]) -> Mapping[int, Node | None]:
    """The tangent of each of these results."""
    if node.op.linear:
        inputs = [(slope or zeros(x)) if x.type.inexact else x for x, slope in zip(node.inputs, slopes)]
        return {0: current().add(node.op, tuple(inputs), node.params)}
    seeds = {
        x: slope for i, (x, slope) in enumerate(zip(node.inputs, slopes)) if slope and node.op.differentiable(node, i)
    }
    types = {i: node.type.parts[i] for i in sorted(results)} if node.type.parts else {0: node.type}
    probes = {i: _probe(node, type) for i, type in types.items()}
    return _through_rule(node, seeds, probes) if isinstance(node.op, Custom) else _transposed(node, seeds, probes)


def _pull(node: Node, sources: Iterable[Node], cotangents: dict[int, Node], sparse: bool) -> list[Node | None]:
    sweep = Sweep(current(), marked=True)
    if node.type.parts:
        sweep.parts[node] = dict(cotangents)
    else:
        sweep.cotangents[node] = cotangents[0]
    sweep.sparse.update([node] if sparse else [])
    return sweep.run(Graph((), [node], ()), list(sources))


def _probe(node: Node, type: Type) -> Node:
    """A cotangent whose value does not matter, except to a rule that scales it, or examines it to warn of a tie."""
    if not isinstance(node.op, Kernel | Custom):
        return current().add(IDENTITY, (zeros(type),), {})
    steps = cast(_positions(sizes.count(type.shape)), np.float64)
    return IDENTITY(cast(np.cos(steps * steps), type.dtype).reshape(type.shape)).node  # type: ignore[no-any-return]


def _transposed(node: Node, seeds: dict[Node, Node], probes: dict[int, Node]) -> dict[int, Node | None]:
    ends = _pull(node, seeds, probes, sparse=False)
    sweep = Sweep(current(), marked=True, both=True)
    for end, slope in zip(ends, seeds.values()):
        if end is not None:
            sweep.add(end, slope, sparse=True)
    nodes = Graph.since(next(iter(probes.values())).serial, filter(None, ends))[0]
    return dict(zip(probes, sweep.run(Graph((), nodes, ()), list(probes.values()))))


def _through_rule(node: Node, seeds: dict[Node, Node], probes: dict[int, Node]) -> dict[int, Node | None]:
    """A user's rule that is called back, or is not linear in the cotangent, is run for each element of the result."""
    trace = current()
    with contextlib.suppress(GradfuseError):
        found = _transposed(node, seeds, probes)
        made = Graph.since(next(iter(probes.values())).serial, filter(None, found.values()))[0]
        if set(made).isdisjoint(probes.values()):
            return found

    def slope(i: int, cotangent: Array) -> Array:
        copy = _again(node, node.inputs)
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
