"""Reverse mode. Derivative rules are NumPy code, so they are traced like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array, Graph, Node, Op
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT, canonical, terms
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ABSORBING_DIVIDE, ABSORBING_MULTIPLY, ADD, DIVIDE, MULTIPLY
from gradfuse.compiler.ops.indexing import PUT_SLICE, SCATTER
from gradfuse.compiler.ops.moving import PUT_AT
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, fill_value
from gradfuse.compiler.tracing.define import asarray, cast, full
from gradfuse.compiler.tracing.trace import Trace

# Where one of the first overflows and one of the second then gives a finite result, the chain rule meets 0 * inf.
_OVERFLOWING = frozenset({"exp", "exp2", "exp10", "expm1", "sinh", "cosh", "power", "gamma"})
_SATURATING = frozenset({"divide", "reciprocal", "power", "exp", "expm1", "tanh", "arctan", "expit", "erf", "erfc"})


# Rules for the ops that hold a sub-graph: (sweep, node, cotangents by result, active nodes, nodes that may overflow).
COMPOUND: dict[Op, Callable[[Sweep, Node, dict[int, Node], set[Node], set[Node]], None]] = {}


def active_nodes(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes that a change in the sources reaches by way of derivatives."""
    active = set(sources)
    results: dict[Node, list[bool]] = {}
    for node in nodes:
        if any(source in active and node.op.differentiable(node, i) for i, source in enumerate(node.inputs)):
            if node.op is SCAN:
                inside, body = active_in_loop(node, active), node.params["body"]
                firsts = [x in inside for x in body.inputs[: node.params["carries"]]]
                results[node] = firsts + [x in inside for x in body.outputs[len(firsts) :]]
            if node.op is not PART or node.inputs[0] not in results or results[node.inputs[0]][node.params["index"]]:
                active.add(node)
    return active


def active_in_loop(node: Node, active: set[Node]) -> set[Node]:
    body: Graph = node.params["body"]
    sources = {inside for inside, outer in zip(body.inputs, node.inputs) if outer in active}
    while True:
        inside = active_nodes(body.nodes, sources)
        carries = zip(body.inputs[: node.params["carries"]], body.outputs)
        if not (more := {carry for carry, after in carries if after in inside} - sources):
            return inside
        sources |= more


def may_overflow(nodes: Iterable[Node], tainted: Iterable[Node] = ()) -> set[Node]:
    found = set(tainted)
    for node in nodes:
        squares = node.op.name == "power" and fill_value(node.inputs[1]) in (2, 3, 4, 0.5, -1)
        inside = node.op is SCAN and may_overflow(node.params["body"].nodes)
        if (
            (node.op.name.rpartition("_")[2] in _OVERFLOWING and not squares)
            or inside
            or not found.isdisjoint(node.inputs)
        ):
            found.add(node)
    return found


def _saturates(node: Node, i: int) -> bool:
    if node.op.name == "power" and i == 0:
        exponent = fill_value(node.inputs[1])
        return exponent is None or bool(exponent.real < 0)
    return node.op.name.rpartition("_")[2] in _SATURATING and (i == 1 or node.op not in (DIVIDE, ABSORBING_DIVIDE))


def unbroadcast(g: Array, like: Node) -> Array:
    """A cotangent with the shape and dtype of the value that it belongs to."""
    g = asarray(g)
    if g.shape != like.shape:
        extra = g.ndim - like.ndim
        axes = tuple(a for a in range(g.ndim) if a < extra or (like.shape[a - extra] == 1 and g.shape[a] != 1))
        kept = tuple(1 if a in axes else size for a, size in enumerate(g.shape))[max(extra, 0) :]
        g = g.sum(axes) if axes else g
        g = g if g.shape == kept else RESHAPE(g, shape=kept)
        g = g if g.shape == like.shape else BROADCAST(g, shape=like.shape)
    return cast(g, like.dtype)


class Sweep:
    """One reverse sweep. A cotangent is *sparse* if it may hold exact zeros that stand for discarded values.

    `marked` labels what it makes as backward, and `final` says that this is not differentiated again. With `both`, a
    slope of 0 silences an inf or NaN in a sparse cotangent, as well as the reverse.
    """

    def __init__(
        self, trace: Trace, marked: bool, tainted: Iterable[Node] = (), final: bool = False, both: bool = False
    ) -> None:
        self.trace, self.marked, self.tainted, self.final, self.both = trace, marked, tainted, final, both
        self.cotangents: dict[Node, Any] = {}  # for a node with several results, a dict by result
        self.sparse: set[Node] = set()

    def run(self, graph: Graph, sources: Sequence[Node]) -> list[Node | None]:
        active, overflowing = active_nodes(graph.nodes, sources), may_overflow(graph.nodes, self.tainted)
        outer, ends = self.trace.origin, set(sources)
        try:
            for node in reversed(graph.nodes):
                if node in self.cotangents and node in active and node not in ends:
                    self.trace.origin = node.origin._replace(backward=self.marked, region=0)
                    self._pull(node, active, overflowing)
        except Exception as error:
            if hasattr(error, "origin") and self.trace.origin is not None:
                error.origin = self.trace.origin
            raise
        finally:
            self.trace.origin = outer
        return [self._named(source, self.cotangents.get(source)) for source in sources]

    def _named(self, node: Node, g: Any) -> Any:
        if node.name and isinstance(g, Node) and not g.name and g.inputs and g.origin.backward:
            g.name = f"d_{node.name}"
        return g

    def _pull(self, node: Node, active: set[Node], overflowing: set[Node]) -> None:
        wrap = self.trace.wrap
        g, sparse = self._named(node, self.cotangents.pop(node)), node in self.sparse
        if node.op is PART:
            parts, index = self.cotangents.setdefault(node.inputs[0], {}), node.params["index"]
            parts[index] = self.trace.add(ADD, (parts[index], g), {}) if index in parts else g
            self.sparse.update(node.inputs if sparse else ())
            return
        if node.op in COMPOUND:
            COMPOUND[node.op](self, node, g, active, overflowing)
            return
        seeds = list(g.values()) if node.type.parts else [g]
        cotangent = tuple(wrap(g[i]) if i in g else None for i in range(len(node.type.parts))) or wrap(g)
        arguments = cotangent, wrap(node), *map(wrap, node.inputs)
        together = node.op.vjps(*arguments, **node.params)
        # An update's cotangent is read before it is written, so that the write needs no copy.
        for i, source in list(enumerate(node.inputs))[:: -1 if node.op.updates else 1]:
            if source in active and node.op.differentiable(node, i):
                found = node.op.vjp(i, *arguments, **node.params) if together is None else together[i]
                if found is not None:
                    part = unbroadcast(found, source).node
                    dropped = node.op.discards or (source in overflowing and _saturates(node, i))
                    self.add(source, self._absorbing(part, seeds) if sparse else part, sparse or dropped)

    def add(self, node: Node, part: Node, sparse: bool) -> None:
        if sparse:
            self.sparse.add(node)
        total = self.cotangents.get(node)
        if total is None:
            self.cotangents[node] = part
            return
        # A slice's cotangent goes straight into the total, so an update of one element costs one element.
        for update, base in (part, total), (total, part):
            if update.op in (PUT_SLICE, PUT_AT, SCATTER) and update.params["add"] and fill_value(update.inputs[0]) == 0:
                self.cotangents[node] = self.trace.add(update.op, (base, *update.inputs[1:]), update.params)
                return
        self.cotangents[node] = self.trace.add(ADD, (total, part), {})

    def _absorbing(self, result: Node, seeds: list[Node]) -> Node:
        """A rule's result, with each product of the cotangent made to keep its zeros against inf and NaN."""
        newest = max(seed.serial for seed in seeds)
        made, stack = set(), [result]
        while stack:
            node = stack.pop()
            if node.serial > newest and node not in made:
                made.add(node)
                stack.extend(node.inputs)
        linear = {seed: seed for seed in seeds}
        for node in sorted(made, key=lambda node: node.serial):
            if any(source in linear for source in node.inputs):
                inputs = tuple(linear.get(source, source) for source in node.inputs)
                linear[node] = self._absorbing_node(node, inputs, first=node.inputs[0] in linear)
        return linear.get(result, result)

    def _absorbing_node(self, node: Node, inputs: tuple[Node, ...], first: bool) -> Node:
        op, params = node.op, node.params
        if op in (MULTIPLY, DIVIDE, CONTRACT) and (first or op is not DIVIDE):
            ordered = inputs if first else inputs[::-1]
            slope = fill_value(ordered[1])
            if slope is None or not np.isfinite(slope) or slope == 0:
                if op is CONTRACT and not first:
                    left, right, result = terms(params["spec"])
                    params = {"spec": canonical(right, left, result)}
                op = {MULTIPLY: ABSORBING_MULTIPLY, DIVIDE: ABSORBING_DIVIDE, CONTRACT: ABSORBING_CONTRACT}[op]
                inputs = ordered
        if self.both and op in (ABSORBING_MULTIPLY, ABSORBING_CONTRACT):
            params = params | {"both": True}
        return (
            node if (op, inputs, params) == (node.op, node.inputs, node.params) else self.trace.add(op, inputs, params)
        )


def pull_back(
    trace: Trace, sources: Sequence[Node], seeds: Sequence[tuple[Node, Node]], sparse: bool, marked: bool = False
) -> list[Node | None]:
    """The cotangents of `sources`, from (output, cotangent) pairs. None for a source that no output depends on."""
    sweep = Sweep(trace, marked)
    for output, cotangent in seeds:
        sweep.add(output, cotangent, sparse)
    return sweep.run(Graph.reaching(sources, [output for output, _ in seeds]), sources)


def differentiate(graph: Graph, sources: Sequence[Node], seeded: dict[int, Node | None]) -> tuple[Graph, list[bool]]:
    """`graph`, with the cotangents of `sources` as further outputs, and whether each source is connected.

    `seeded` gives the cotangents of outputs by position: a new input of the graph, or None for a scalar 1.
    """
    trace = Trace(implied=True)
    given = [node for node in seeded.values() if node is not None]
    with trace.active():
        sweep = Sweep(trace, marked=True, final=True)
        for position, cotangent in seeded.items():
            output = graph.outputs[position]
            trace.origin = output.origin._replace(backward=True)
            # The caller's zeros discard outputs, as when a Jacobian is taken row by row.
            sweep.add(output, cotangent or full(output.shape, 1, output.dtype).node, sparse=cotangent is not None)
        found = sweep.run(graph, sources)
        trace.origin = origin.NOWHERE._replace(backward=True)
        gradients = [g or full(source.shape, 0, source.dtype).node for g, source in zip(found, sources)]
    return extended(graph, given, gradients), [g is not None for g in found]


def extended(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """`graph` with further inputs and outputs, and after its own nodes those that they need."""
    old = set(graph.nodes)
    new = [node for node in Graph.reaching([*old, *inputs], outputs).nodes if node not in old]
    return Graph((*graph.inputs, *inputs), [*graph.nodes, *new], (*graph.outputs, *outputs))
