"""A graph for one row, applied to many at once. What is the same for all rows is computed once.

A value varies by row if it has one more axis, the first, than the node that it stands for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.autodiff.closures import again, apart, tidy
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type, sizes
from gradfuse.compiler.ops.basic import GUARD, INPUT, PART
from gradfuse.compiler.ops.control.custom import CUSTOM
from gradfuse.compiler.ops.control.loop import Loop, own_sizes
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.rows import repeated, varies
from gradfuse.compiler.ops.shape import STACK
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def row_type(array: Array) -> Type:
    return Type(array.shape[1:], array.dtype)


def for_all(node: Node, one: Node, size: Any) -> Node:
    """`node` with a row for each of `size`, even if they are all the same."""
    return node if varies(node, one) else repeated(current().wrap(node), one, size).node


def run_loop(loop: Loop) -> list[Node]:
    """A loop's results in the current trace."""
    node = loop.node()
    return [array.node for array in current().wrap(again(node, node.inputs))]


def batch(graph: Graph, inputs: Sequence[Node], size: Any) -> list[Node]:
    """Add `graph` to the current trace, for each of `size` rows of the inputs that have them."""
    if _is_ragged(graph, inputs):
        return _row_by_row(graph, inputs, size)
    trace, outer = current(), current().origin
    new = dict(zip(graph.inputs, inputs, strict=True))
    parts: dict[Node, list[Node]] = {}  # for the nodes with several results
    for node in graph.nodes:
        if node.op is PART and node.inputs[0] in parts:
            new[node] = parts[node.inputs[0]][node.params["index"]]
        elif node not in new:
            given = [new[source] for source in node.inputs]
            if not any(map(varies, given, node.inputs)):
                new[node] = again(node, given)
                continue
            trace.origin = node.origin
            results = _batch_node(node, given, size)
            if node.type.parts:
                parts[node] = results
                continue
            new[node] = results[0]
        if node.inputs and new[node].inputs:
            new[node].name = new[node].name or node.name
    trace.origin = outer
    return [new[output] for output in graph.outputs]


def _batch_node(node: Node, inputs: list[Node], size: Any) -> list[Node]:
    if node.op is SCAN:
        return _batch_loop(node, inputs, size)
    if node.op is CUSTOM:
        return _batch_custom(node, inputs, size)
    result = node.op.batch(node, size, *map(current().wrap, inputs))
    if result is not None:
        return [array.node for array in (result if node.type.parts else [result])]
    own = [INPUT.new(source.type, source.name) for source in node.inputs]

    def one_row() -> list[Node]:
        result = current().wrap(again(node, own))
        return [array.node for array in (result if node.type.parts else [result])]

    return _row_by_row(apart(one_row, own).graph, inputs, size)


def _is_ragged(graph: Graph, inputs: Sequence[Node]) -> bool:
    """Whether rows have sizes of their own, as after `x[x > 0]`."""
    varying = {one for one, x in zip(graph.inputs, inputs) if varies(x, one)}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            if node.op.pinned(node) and node.op not in (SCAN, GUARD):
                return True
            varying.add(node)
    return False


def _row_by_row(graph: Graph, inputs: Sequence[Node], size: Any) -> list[Node]:
    outside = sizes.names_in(tuple(x.shape for x in inputs))
    if (own_sizes(graph) - outside) & sizes.names_in(tuple(output.shape for output in graph.outputs)):
        raise GradfuseError(
            "under gf.vmap, the size of a result depends on values, and so may differ from row to row",
            "Use np.where in place of the mask, or sum it.",
        )
    loop = Loop(size, current().origin or origin.caller())
    for one, x in zip(graph.inputs, inputs):
        (loop.sequences if varies(x, one) else loop.invariants)[one] = x
    loop.body = graph
    return run_loop(loop)


def _swapped(node: Node) -> Node:
    return current().wrap(node).swapaxes(0, 1).node  # type: ignore[no-any-return]


def _batch_loop(node: Node, inputs: list[Node], size: Any) -> list[Node]:
    """One loop, whose steps work on all the rows."""
    body: Graph = node.params["body"]
    carries, sequences = node.params["carries"], node.params["sequences"]
    varying = list(map(varies, inputs, node.inputs))
    own: list[Node] = []

    def step() -> list[Node]:
        outputs = batch(body, own, size)
        for i in range(carries):
            outputs[i] = for_all(outputs[i], body.outputs[i], size) if varying[i] else outputs[i]
        return outputs

    while True:  # a carry varies if a step can make it
        own[:] = [INPUT.new(Type((size,) * flag + x.shape, x.dtype), x.name) for x, flag in zip(body.inputs, varying)]
        batched = apart(step, own).graph
        after = list(map(varies, batched.outputs, body.outputs))
        if after[:carries] == varying[:carries]:
            break
        varying[:carries] = after[:carries]

    loop = Loop(node.params["length"], node.origin, node.params["reverse"])
    for i, (inside, x) in enumerate(zip(batched.inputs, inputs, strict=True)):
        if i < carries:
            loop.carries[inside] = for_all(x, node.inputs[i], size) if varying[i] else x
        elif i < carries + sequences:
            loop.sequences[inside] = _swapped(x) if varying[i] else x
        else:
            loop.invariants[inside] = x
    loop.body = batched
    return [_swapped(x) if i >= carries and after[i] else x for i, x in enumerate(run_loop(loop))]


def _batch_custom(node: Node, inputs: list[Node], size: Any) -> list[Node]:
    """The user's rule is batched too, once a derivative asks for it."""
    count, rule = node.params["results"], node.params["rule"]
    reads = node.inputs[count + node.params["arguments"] :]

    def batched_rule(cotangents: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        seeds = {i: INPUT.new(node.type.parts[i]) for i, g in enumerate(cotangents) if g is not None}
        own = [INPUT.new(value.type, value.name) for value in reads]
        found: list[Array] = []

        def one_row() -> list[Node]:
            wrap = current().wrap
            found.extend(rule([wrap(seeds[i]) if i in seeds else None for i in range(count)], list(map(wrap, own))))
            return [g.node for g in found if isinstance(g, Tracer)]

        closure = apart(one_row, [*seeds.values(), *own])
        given = closure.given([x.node for x in (*(cotangents[i] for i in seeds), *values)])
        results = zip(batch(closure.graph, given, size), closure.graph.outputs)
        return [current().wrap(for_all(*next(results), size)) if isinstance(g, Tracer) else g for g in found]

    outputs = [for_all(x, one, size) for x, one in zip(inputs[:count], node.inputs)]
    whole = current().add(CUSTOM, (*outputs, *inputs[count:]), node.params | {"rule": batched_rule})
    return [array.node for array in current().wrap(whole)]


def map_rows(compute: Callable[[list[Node]], Sequence[Node]], arrays: Sequence[Node]) -> list[Node]:
    """`compute` on each row of the arrays, stacked: one batched pass, except on the eager tape."""
    trace, size = current(), arrays[0].shape[0]
    if trace.eager:
        return stacked([compute(rows) for rows in each_row(arrays, size)], size)
    own = [INPUT.new(row_type(array)) for array in arrays]
    closure = apart(lambda: compute(own), own).after(tidy)
    outputs = batch(closure.graph, closure.given(arrays), size)
    return [for_all(output, one, size) for output, one in zip(outputs, closure.graph.outputs)]


def each_row(arrays: Sequence[Node], size: int) -> list[list[Node]]:
    """With no rows there is one of zeros, which shows the form of the results."""
    if not size:
        return [[full(array.shape[1:], 0, array.dtype).node for array in arrays]]
    return [[current().wrap(array)[i].node for array in arrays] for i in range(size)]


def stacked(rows: Sequence[Sequence[Node]], size: int) -> list[Node]:
    results = []
    for column in zip(*rows):
        dtype = np.result_type(*{node.dtype for node in column})
        results.append(STACK(*(current().wrap(node).astype(dtype) for node in column))[:size].node)
    return results
