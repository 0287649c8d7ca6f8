"""What can be known about an array at compile time, though it is traced."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.autodiff import fission
from gradfuse.compiler.ir import Array, Graph, Node, context, interpret, sizes
from gradfuse.compiler.ops.basic import IDENTITY, INPUT
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.loops.tidy import tidy_loops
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
    return dce(tidy_loops(dce(graph), final=False, batch=False))


def known(*arrays: Array) -> list[Array] | None:
    """The arrays' values, if they are the same in every call.

    An assembly loop gives positions and values together, so the part of it that gives the positions is cut out and run.
    """
    if not is_traced(arrays):
        return list(map(np.asarray, arrays))
    trace, nodes = current(), [asarray(array).node for array in arrays]
    if all(map(trace.is_constant, nodes)):
        return [np.asarray(trace.example(node)) for node in nodes]
    if trace.eager or not trace.staging.used:
        return None
    reached = _reached(*nodes)
    if not any(node.op.bodies for node in reached):
        return None
    with context.untraced():
        graph = _tidied(
            Graph(tuple(x for x in reached if x.op is INPUT), reached, tuple(nodes)).everywhere(_without_checks)
        )
        graph = Graph.reaching((), graph.outputs, [node for node in graph.nodes if node.pinned])
        if graph.free_sizes or any(node.op in (INPUT, IDENTITY) for node in graph.nodes):
            return None
        graph = graph.everywhere(lambda part: _tidied(fission.spread(_tidied(part), fission.Policy(True))))
        return list(map(np.asarray, interpret.run(graph, [])))


def decided(*arrays: Array) -> list[Array]:
    """Positions as plain arrays. If they depend on the arguments, each call checks them."""
    return known(*arrays) or [np.asarray(concrete(array, "a sparsity pattern")) for array in arrays]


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
    if not all(sizes.is_static(node.shape) for node in inputs):
        return everywhere
    probe = [rng.normal(size=x.shape).astype(x.dtype)[()] if x.type.inexact else trace.example(x) for x in inputs]
    try:
        (other,) = interpret.run(Graph(inputs, reached, (array.node,)), probe, trace.sizes)
    except Exception:  # whatever the user's own checks raise for such arguments
        return everywhere
    if not np.array_equal(other != 0, mask):
        return everywhere
    trace.decide((array[~mask] != 0).any().node)
    return mask
