"""What can be known about an array at compile time, though it is traced."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.autodiff import fission
from gradfuse.compiler.ir import Array, Graph, Node, context, interpret, sizes
from gradfuse.compiler.ops.basic import IDENTITY, INPUT
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.loops.tidy import tidy_loops
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.tracing.define import asarray, concrete, is_traced
from gradfuse.compiler.tracing.trace import current


def _without_checks(graph: Graph) -> Graph:
    """An `assert` on an element's area has no say in where its entries go."""
    return Graph.reaching(graph.inputs, graph.outputs, [node for node in graph.nodes if node.found_sizes()])


def _reached(*nodes: Node) -> Sequence[Node]:
    """All that some nodes need, with what finds their sizes."""
    graph = Graph.reaching((), nodes)
    while found := [node for node in current().pinned if node.found_sizes() & graph.free_sizes]:
        graph = Graph.reaching((), nodes, [*graph.nodes, *found])
    return graph.nodes


def _tidied(graph: Graph) -> Graph:
    """Until nothing more goes, since what one loop drops may leave a result of the next one unused."""
    while True:
        before = sum(1 for _ in graph.walk())
        graph = dce(simplify(dce(tidy_loops(dce(graph), final=False, batch=True)), final=False))
        if sum(1 for _ in graph.walk()) >= before:
            return graph


def _cut_out(nodes: Sequence[Node]) -> Graph | None:
    """What computes some results of loops or conditionals, less all else that those do; None if there are none.

    An assembly loop gives positions and values together, and the positions seldom need what the values do.
    """
    if current().eager or not current().staging.used:
        return None
    reached = _reached(*nodes)
    if not any(node.op.bodies for node in reached):
        return None
    graph = Graph(tuple(node for node in reached if node.op is INPUT), reached, tuple(nodes))
    with context.untraced():
        graph = _tidied(graph.everywhere(_without_checks))
        graph = graph.everywhere(lambda part: _tidied(fission.spread(_tidied(part), fission.Policy(True, 2))))
    pinned = [node for node in graph.nodes if node.pinned]
    needed = Graph.reaching((), graph.outputs, pinned).nodes
    return None if graph.free_sizes else Graph(tuple(x for x in needed if x.op is INPUT), needed, graph.outputs)


def known(*arrays: Array) -> list[Array] | None:
    """The arrays' values, if they are the same in every call."""
    if not is_traced(arrays):
        return list(map(np.asarray, arrays))
    trace, nodes = current(), [asarray(array).node for array in arrays]
    if (graph := _cut_out(nodes)) is not None and not any(x.op in (INPUT, IDENTITY) for x in graph.nodes):
        return list(map(np.asarray, interpret.run(graph, [])))
    return [np.asarray(trace.example(node)) for node in nodes] if all(map(trace.is_constant, nodes)) else None


def decided(*arrays: Array) -> list[Array]:
    """Positions as plain arrays. If they depend on the arguments, each call checks them."""
    if (found := known(*arrays)) is not None:
        return found
    trace, nodes = current(), [asarray(array).node for array in arrays]
    if all(trace.has_example(x) and sizes.is_static(x.shape) for x in nodes) and (graph := _cut_out(nodes)) is not None:
        # Else the example would come from running the whole loop, one step at a time.
        for node, value in zip(nodes, interpret.run(graph, list(map(trace.example, graph.inputs)))):
            trace.values[node] = value
    return [np.asarray(concrete(array, "a sparsity pattern")) for array in arrays]


def may_be_nonzero(array: Array) -> Array:
    """A mask of a dense array, less the zeros that its code puts there whatever the arguments are.

    Those are the zeros of the example if random arguments give the same ones. Each call checks that they are zeros.
    """
    trace, everywhere = current(), np.ones(list(map(int, array.shape)), bool)
    if found := known(array):
        return found[0] != 0
    if trace.eager or not trace.has_example(array.node) or (mask := trace.example(array.node) != 0).all():
        return everywhere
    reached, rng = _reached(array.node), np.random.default_rng(0)
    inputs = tuple(node for node in reached if node.op is INPUT)
    graph = Graph(inputs, reached, (array.node,))
    may_not_end = any(node.op is SCAN and "count" in node.params for node in graph.walk())
    if may_not_end or not all(sizes.is_static(node.shape) for node in inputs):
        return everywhere
    probe = [rng.normal(size=x.shape).astype(x.dtype)[()] if x.type.inexact else trace.example(x) for x in inputs]
    try:
        with warnings.catch_warnings(action="ignore"):
            (other,) = interpret.run(graph, probe, trace.sizes)
    except Exception:  # whatever the user's own checks raise for such arguments
        return everywhere
    if not np.array_equal(other != 0, mask):
        return everywhere
    trace.decide((array[~mask] != 0).any().node)
    return mask
