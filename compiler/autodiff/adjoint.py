"""Reverse mode. Derivative rules are NumPy code, so they are traced like any other."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from gradfuse.compiler.autodiff.control import RULES
from gradfuse.compiler.autodiff.taping import Cut, Taping
from gradfuse.compiler.autodiff.undoing import Undoing
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import BACKWARD, FORWARD, Array, Graph, Node, Tag, about
from gradfuse.compiler.ops.activity import active_nodes
from gradfuse.compiler.ops.basic import IDENTITY, PART, fill_value
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT, canonical, terms
from gradfuse.compiler.ops.control.when import WHEN
from gradfuse.compiler.ops.elementwise import ABSORBING_DIVIDE, ABSORBING_MULTIPLY, ADD, DIVIDE, MULTIPLY
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE
from gradfuse.compiler.passes.cleanup import cse, dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import merge_loops
from gradfuse.compiler.passes.memory.recompute import recompute_checkpointed
from gradfuse.compiler.passes.subjects import describe, subject_of
from gradfuse.compiler.tracing.define import asarray, cast, full
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import Trace
from gradfuse.compiler.tracing.tracer import Tracer


def may_overflow(nodes: Iterable[Node], tainted: Iterable[Node] = ()) -> set[Node]:
    found = set(tainted)
    for node in nodes:
        if not found.isdisjoint(node.inputs) or node.op.may_overflow(node):
            found.add(node)
    return found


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

    `marked` labels what it makes as backward, and `final` is given if this is not differentiated again. With `both`,
    a slope of 0 silences an inf or NaN in a sparse cotangent, as well as the reverse.
    """

    def __init__(self, trace: Trace, marked: bool, final: Taping | None = None, both: bool = False) -> None:
        self.trace, self.marked, self.final, self.both = trace, marked, final, both
        self.tainted: Iterable[Node] = ()  # inputs that may have overflowed
        self.lasting: Container[Node] | None = None  # in a body, the values that cost a tape nothing
        self.cotangents: dict[Node, Node] = {}
        self.parts: dict[Node, dict[int, Node]] = {}  # for the nodes with several results, by result
        self.sparse: set[Node] = set()
        self.undoing = Undoing()
        outer = trace.tag.about if trace.tag else ""
        self._tangent = outer if outer.startswith(about.TANGENT) else ""  # if it serves forward mode

    def within(self, tainted: Iterable[Node], lasting: Container[Node]) -> Sweep:
        """A sweep for a body."""
        inner = Sweep(self.trace, self.marked, self.final, self.both)
        inner.tainted, inner.lasting = tainted, lasting
        return inner

    def lasts(self, node: Node) -> bool:
        return self.lasting is None or node in self.lasting or self.undoing.has(node)

    def cut(self, whole: Graph, prices: dict[Node, float], results: int, largest: float = math.inf) -> Cut:
        """A body that has been extended by its adjoint, tidied and cut in two."""
        whole = merge_loops(whole)
        whole = recompute_checkpointed(dce(cse(drop_marks(whole)))) if self.final else dce(whole)
        return Cut(whole, prices, results, self.final or Taping(), largest)

    def run(self, graph: Graph, sources: Sequence[Node]) -> list[Node | None]:
        active, overflowing = active_nodes(graph.nodes, sources), may_overflow(graph.nodes, self.tainted)
        trace, ends = self.trace, set(sources)
        outer = trace.tag, getattr(trace, "sweep", self)
        trace.sweep = self
        try:
            for node in reversed(graph.nodes):
                if (node in self.cotangents or node in self.parts) and node in active and node not in ends:
                    trace.tag = self._tag(node, node)
                    self._pull(node, active, overflowing)
                    self.undoing.undo(node)
        except GradfuseError as error:
            error.place(trace.here().origin)
            raise
        finally:
            trace.tag, trace.sweep = outer
        return [self._named(source, g) if (g := self.cotangents.get(source)) else None for source in sources]

    def subject(self, node: Node) -> str:
        """What a node's cotangent is about."""
        return "" if self.trace.eager else self._tangent or about.COTANGENT + subject_of(node)

    def _tag(self, node: Node, source: Node) -> Tag:
        return Tag(node.origin, BACKWARD if self.marked else FORWARD, 0, self.subject(source))

    def _named(self, node: Node, g: Node) -> Node:
        if node.name and not g.name and g.inputs and g.backward:
            g.name, g.about = f"d_{node.name}", self.subject(node)
        return g

    def _pull(self, node: Node, active: set[Node], overflowing: set[Node]) -> None:
        trace, sparse = self.trace, node in self.sparse
        cotangent: Tracer | tuple[Tracer | None, ...]
        if node.type.parts:
            given = self.parts.pop(node)
            if node.op in RULES:
                RULES[node.op].pull(self, node, given, active, overflowing)
                return
            seeds = list(given.values())
            cotangent = tuple(trace.wrap(given[i]) if i in given else None for i in range(len(node.type.parts)))
        else:
            g = self._named(node, self.cotangents.pop(node))
            if node.op is PART:
                parts, index = self.parts.setdefault(node.inputs[0], {}), node.params["index"]
                parts[index] = trace.add(ADD, (parts[index], g), {}) if index in parts else g
                self.sparse.update(node.inputs if sparse else ())
                return
            seeds, cotangent = [g], trace.wrap(g)
        arguments = cotangent, trace.results(node), *map(trace.wrap, map(self.undoing.read, node.inputs))
        together = node.op.vjps(*arguments, **node.params)
        # An update's cotangent is read before it is written, so that the write needs no copy.
        for i, source in list(enumerate(node.inputs))[:: -1 if node.op.updates else 1]:
            if source in active and node.op.differentiable(node, i):
                trace.tag = self._tag(node, source)
                found = node.op.vjp(i, *arguments, **node.params) if together is None else together[i]
                if found is not None:
                    fits = type(found) is Tracer and found._view.node.type == source.type
                    part = (found if fits else unbroadcast(found, source)).node
                    dropped = node.op.discards or (source in overflowing and node.op.may_saturate(node, i))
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
            if update.op.updates and update.params["add"] and fill_value(update.inputs[0]) == 0:
                self.cotangents[node] = self.trace.add(update.op, (base, *update.inputs[1:]), update.params)
                return
        self.cotangents[node] = self.trace.add(ADD, (total, part), {})

    def _absorbing(self, result: Node, seeds: list[Node]) -> Node:
        """A rule's result, with each product of the cotangent made to keep its zeros against inf and NaN."""
        if result in seeds:
            return result
        linear, pinned = {seed: seed for seed in seeds}, len(self.trace.pinned)
        for node in Graph.since(max([seed.serial for seed in seeds]) + 1, [result])[0]:
            if not linear.keys().isdisjoint(node.inputs):
                inputs = tuple([linear.get(source, source) for source in node.inputs])
                linear[node] = self._absorbing_node(node, inputs, first=node.inputs[0] in linear)
        self.trace.forget_guards(pinned)  # a rule's loop, which may be part of a body
        return linear.get(result, result)

    def _absorbing_node(self, node: Node, inputs: tuple[Node, ...], first: bool) -> Node:
        op, params = node.op, node.params
        if op in (MULTIPLY, DIVIDE, CONTRACT) and (first or op is not DIVIDE):
            ordered = inputs if first else inputs[::-1]
            slope = fill_value(ordered[1])
            if slope is None or not cmath.isfinite(slope) or slope == 0:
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

    def slopes(self, path: Graph, directions: Sequence[Array]) -> list[list[Array]] | None:
        """Forward mode, as the VJP of a VJP."""

        def pull(
            nodes: Sequence[Node], sources: Sequence[Node], seeds: Iterable[tuple[Node, Node]]
        ) -> list[Node | None]:
            sweep = Sweep(self.trace, self.marked)
            for output, seed in seeds:
                sweep.add(output, seed, sparse=True)
            return sweep.run(Graph(tuple(sources), nodes, ()), sources)

        zeros = [full(output.shape, 0, output.dtype) for output in path.outputs]
        probes = [IDENTITY(zero).node for zero in zeros]
        try:
            with np.errstate(all="ignore"):
                ends = list(filter(None, pull(path.nodes, path.inputs, zip(path.outputs, probes))))
                nodes = Graph.since(probes[0].serial, ends)[0]
                found = [pull(nodes, probes, [(end, direction.node) for end in ends]) for direction in directions]
        except GradfuseError:
            return None
        return [[zero if slope is None else self.trace.wrap(slope) for slope, zero in zip(row, zeros)] for row in found]

    def when(self, condition: Array, compute: Callable[[], Array | None]) -> Array | None:
        recording = Recording()
        result = compute()
        if result is None or self.trace.eager or recording.pinned:
            return result
        body, captures = recording.close((), [result.node])
        return (
            result
            if body.free_sizes
            else self.trace.results(self.trace.add(WHEN, (condition.node, *captures), {"body": body}))[0]
        )


def pull_back(
    trace: Trace, sources: Sequence[Node], seeds: Sequence[tuple[Node, Node]], sparse: bool, marked: bool = False
) -> list[Node | None]:
    """The cotangents of `sources`, from (output, cotangent) pairs. None for a source that no output depends on."""
    sweep = Sweep(trace, marked)
    for output, cotangent in seeds:
        sweep.add(output, cotangent, sparse)
    return sweep.run(Graph.reaching(sources, [output for output, _ in seeds]), sources)


def differentiate(
    graph: Graph, sources: Sequence[Node], seeded: dict[int, Node | None], taping: Taping | None = None
) -> tuple[Graph, list[bool]]:
    """`graph`, with the cotangents of `sources` as further outputs, and whether each source is connected.

    `seeded` gives the cotangents of outputs by position: a new input of the graph, or None for a scalar 1.
    """
    trace = Trace(implied=True)
    describe(graph)
    given = [node for node in seeded.values() if node is not None]
    with trace.active():
        sweep = Sweep(trace, marked=True, final=taping or Taping())
        for position, cotangent in seeded.items():
            output = graph.outputs[position]
            trace.tag = Tag(output.origin, BACKWARD, 0, sweep.subject(output))
            # The caller's zeros discard outputs, as when a Jacobian is taken row by row.
            sweep.add(output, cotangent or full(output.shape, 1, output.dtype).node, sparse=cotangent is not None)
        found = sweep.run(graph, sources)
        trace.tag = Tag(phase=BACKWARD)
        gradients = [g or full(source.shape, 0, source.dtype).node for g, source in zip(found, sources)]
    return extended(graph, given, gradients), [g is not None for g in found]


def extended(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """`graph` with further inputs and outputs, and after its own nodes those that they need."""
    old = set(graph.nodes)
    new = [node for node in Graph.reaching([*old, *inputs], outputs).nodes if node not in old]
    return Graph((*graph.inputs, *inputs), [*graph.nodes, *new], (*graph.outputs, *outputs))
