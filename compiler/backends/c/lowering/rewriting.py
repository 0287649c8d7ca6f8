"""The pass that leaves C only what it has forms for: real arithmetic, and kernels written out in simpler ops."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradfuse.compiler.backends.c.lowering import inlining, routines
from gradfuse.compiler.ir import Array, Graph, Node, Op, context, sizes
from gradfuse.compiler.ir.op import Usually
from gradfuse.compiler.ops.basic import CONSTANT, INPUT
from gradfuse.compiler.ops.control.cond import COND, conditional
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.control.when import WHEN
from gradfuse.compiler.ops.shape import CONCATENATE
from gradfuse.compiler.passes.cleanup import cse, dce, folded
from gradfuse.compiler.passes.complex_parts import in_parts
from gradfuse.compiler.passes.retracing import retraced
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.tracing.trace import current


@functools.cache
def _as_rare(op: Op) -> Op:
    twin = copy.copy(op)
    twin.rare, twin.written_out = True, None
    return twin


def _arm(compute: Callable[..., Array], sources: Sequence[Node]) -> tuple[Graph, Sequence[Node]]:
    own = [INPUT.standing_for(source) for source in sources]
    result = compute(*map(current().wrap, own))
    results = result if isinstance(result, tuple) else [result]
    return Graph.reaching(own, [current().lift(x).node for x in results]), sources


def _either(node: Node, test: Node, *arms: tuple[Graph, Sequence[Node]]) -> Array:
    results = current().results(conditional(test, arms, node))
    return results if node.type.several_results else results[0]


def _written_out(node: Node, inputs: list[Array]) -> Array | None:
    op = node.op
    if op is WHEN:
        (type,) = node.type.parts
        zeros = _arm(lambda test: np.zeros_like(test, type.dtype, shape=type.shape), node.inputs[:1])
        return _either(node, node.inputs[0], (node.params["body"], node.inputs[1:]), zeros)
    if op.written_out is None or not inlining.has_native_types(node):
        return None
    if inlining.has_form(node) or routines.routine_of(node):
        return None
    result = op.written_out(*inputs, **node.params)
    if not isinstance(result, Usually):
        return result
    rarely = _arm(lambda *own: _as_rare(op)(*own, **node.params), node.inputs)
    return _either(node, result.unless.any().node, rarely, _arm(result.value, node.inputs))


def _without_empty(_: Node, node: Node) -> Node | None:
    """An empty array is a constant, which its readers fold or leave out."""
    if node.op in (INPUT, CONSTANT) or node.pinned or node.type.parts:
        return None
    if 0 in node.shape and sizes.is_static(node.shape):
        return CONSTANT.of(np.zeros(node.shape), node.dtype, node)
    if not any(0 in x.shape for x in node.inputs):
        return None
    if node.op is CONCATENATE:
        return node.on(tuple(x for x in node.inputs if 0 not in x.shape) or node.inputs)
    if node.op.updates and 0 in node.inputs[1].shape:
        return node.inputs[0]
    return folded(node)


def rewritten_for_c(graph: Graph) -> Graph:
    given = graph
    if any(0 in node.shape for node in graph.nodes):
        graph = dce(graph.rewritten(_without_empty))
    while any(op.written_out or op is WHEN for op in graph.ops):
        # Pairs first, since an op on the parts may have a routine.
        written = retraced(split := dce(in_parts(graph)), lambda x: x.op.written_out or x.op is WHEN, _written_out)
        graph = dce(written)
        if written is split:
            break
    graph = in_parts(graph)
    if graph is not given:
        with context.untraced():
            graph = dce(cse(simplify(dce(graph))))
    if not graph.ops & {SCAN, COND}:
        return graph
    return graph.rewritten(lambda _, node: node.with_bodies(rewritten_for_c) if node.op in (SCAN, COND) else None)
