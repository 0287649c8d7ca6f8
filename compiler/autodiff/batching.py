"""A graph for one row, applied to many at once. What is the same for all rows is computed once.

A value varies by row if it has one more axis, the first, than the node that it stands for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradfuse.compiler.autodiff.closures import apart, tidy
from gradfuse.compiler.autodiff.control import RULES
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.basic import INPUT, PART
from gradfuse.compiler.ops.control.custom import CUSTOM, Custom, Rule
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.rows import repeated, varies
from gradfuse.compiler.ops.shape import STACK
from gradfuse.compiler.passes.loops.liveness import live_inputs
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def row_type(array: Array) -> Type:
    return Type(array.shape[1:], array.dtype)


def for_all(node: Node, one: Node, size: Dim) -> Node:
    """`node` with a row for each of `size`, even if they are all the same."""
    return node if varies(node, one) else repeated(current().wrap(node), one, size).node


def run_loop(loop: Loop) -> list[Node]:
    """A loop's results in the current trace."""
    node = loop.node()
    return current().parts(current().again(node, node.inputs))[: len(node.type.parts)]


def batch(graph: Graph, inputs: Sequence[Node], size: Dim) -> list[Node]:
    """Add `graph` to the current trace, for each of `size` rows of the inputs that have them."""
    if _is_ragged(graph, inputs):
        return _row_by_row(graph, inputs, size)
    trace = current()
    new = dict(zip(graph.inputs, inputs, strict=True))
    parts: dict[Node, list[Node]] = {}  # for the nodes with several results
    for node in graph.nodes:
        if node.op is PART and node.inputs[0] in parts:
            new[node] = parts[node.inputs[0]][node.params["index"]]
        elif node not in new:
            given = [new[source] for source in node.inputs]
            if not any(map(varies, given, node.inputs)):
                new[node] = trace.again(node, given)
                continue
            with trace.standing_for(node):
                results = _batch_node(node, given, size)
            if node.type.several_results:
                parts[node] = results
                continue
            new[node] = results[0]
        if node.inputs and new[node].inputs:
            new[node].name = new[node].name or node.name
    return [new[output] for output in graph.outputs]


def _batch_node(node: Node, inputs: list[Node], size: Dim) -> list[Node]:
    if node.op in RULES:
        return RULES[node.op].batch(node, inputs, size)
    if isinstance(node.op, Custom):
        return _batch_custom(node, node.op.rule(node.params), inputs, size)
    result = node.op.batch(node, size, *map(current().wrap, inputs))
    if result is not None:
        return [array.node for array in (result if node.type.parts else [result])]
    return node_by_rows(node, inputs, size)


def node_by_rows(node: Node, inputs: list[Node], size: Dim) -> list[Node]:
    own = [INPUT.standing_for(source) for source in node.inputs]
    count = len(node.type.parts) if node.type.several_results else 1  # an arm that only raises leaves none
    graph = apart(lambda: current().parts(current().again(node, own))[:count], own).graph
    return _row_by_row(graph, inputs, size)


def _is_ragged(graph: Graph, inputs: Sequence[Node]) -> bool:
    """Whether rows have sizes of their own, as after `x[x > 0]`."""
    varying = {one for one, x in zip(graph.inputs, inputs) if varies(x, one)}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            if node.found_sizes():  # a loop may take as many steps for each row, as it does for each tangent
                return any(varies(inputs[i], graph.inputs[i]) for i in live_inputs(graph, ()))
            varying.add(node)
    return False


def _row_by_row(graph: Graph, inputs: Sequence[Node], size: Dim) -> list[Node]:
    outside = sizes.names_in(tuple(x.shape for x in inputs))
    if (graph.own_sizes - outside) & sizes.names_in(tuple(output.shape for output in graph.outputs)):
        raise GradfuseError(
            "under gf.vmap, the size of a result depends on values, and so may differ from row to row",
            "Use np.where in place of the mask, or sum it.",
        )
    loop = Loop(size, current().here())
    for one, x in zip(graph.inputs, inputs):
        (loop.sequences if varies(x, one) else loop.invariants)[one] = x
    loop.body = graph
    return run_loop(loop)


def _batch_custom(node: Node, rule: Rule, inputs: list[Node], size: Dim) -> list[Node]:
    """The user's rule is batched too, once a derivative asks for it."""
    count = node.params["results"]
    reads = node.inputs[count + node.params["arguments"] :]

    def batched_rule(cotangents: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        seeds = list(map(INPUT.new, node.type.parts))
        own = [INPUT.standing_for(value) for value in reads]
        found: list[Array] = []

        def one_row() -> list[Node]:
            wrap = current().wrap
            found.extend(rule(list(map(wrap, seeds)), list(map(wrap, own))))
            return [g.node for g in found if isinstance(g, Tracer)]

        closure = apart(one_row, [*seeds, *own])
        given = [*(x.node for x in (*cotangents, *values)), *closure.captures]
        results = zip(batch(closure.graph, given, size), closure.graph.outputs)
        return [current().wrap(for_all(*next(results), size)) if isinstance(g, Tracer) else g for g in found]

    outputs = [for_all(x, one, size) for x, one in zip(inputs[:count], node.inputs)]
    params = {"results": count, "arguments": node.params["arguments"], "rule": batched_rule}
    return current().parts(current().add(CUSTOM, (*outputs, *inputs[count:]), params))


def map_rows(compute: Callable[[list[Node]], Sequence[Node]], arrays: Sequence[Node]) -> list[Node]:
    """`compute` on each row of the arrays, stacked: one batched pass, except on the eager tape."""
    trace, size = current(), arrays[0].shape[0]
    if trace.eager:
        return stacked([compute(rows) for rows in each_row(arrays, size)], size)
    own = [INPUT.new(row_type(array)) for array in arrays]
    closure = apart(lambda: compute(own), own).after(tidy)
    outputs = batch(closure.graph, [*arrays, *closure.captures], size)
    return [for_all(output, one, size) for output, one in zip(outputs, closure.graph.outputs)]


def each_row(arrays: Sequence[Node], size: Dim) -> list[list[Node]]:
    """With no rows there is one of zeros, which shows the form of the results."""
    if not size:
        return [[full(array.shape[1:], 0, array.dtype).node for array in arrays]]
    return [[current().wrap(array)[i].node for array in arrays] for i in range(size)]


def stacked(rows: Sequence[Sequence[Node]], size: Dim) -> list[Node]:
    results = []
    for column in zip(*rows):
        dtype = np.result_type(*{node.dtype for node in column})
        results.append(STACK(*(current().wrap(node).astype(dtype) for node in column))[:size].node)
    return results
