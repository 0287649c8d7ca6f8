"""A Jacobian: the tangents, or the cotangents, of all the rows of an identity matrix in one batched pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff.batching import map_rows
from gradfuse.compiler.autodiff.calls import Call
from gradfuse.compiler.autodiff.closures import derived
from gradfuse.compiler.autodiff.derivatives import as_floats
from gradfuse.compiler.autodiff.tangents import basis
from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, Graph, Node, sizes
from gradfuse.compiler.ops.activity import active_nodes, activity_of
from gradfuse.compiler.tracing import program
from gradfuse.compiler.tracing.define import cast, full
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trace import current

Blocks = dict[tuple[int, int], Node]  # by the positions of a value and of a source


def _active(graph: Graph, active: set[Node]) -> Iterator[Node]:
    """The active nodes that lead to the graph's outputs, and those in its bodies."""
    reached = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in reached and node in active:
            reached.update(x for i, x in enumerate(node.inputs) if node.op.differentiable(node, i))
            if found := activity_of(node, active):
                yield from (inner for body in node.bodies for inner in _active(body, found.inside))
            else:
                yield node


def _on_the_way(call: Call, sources: Iterable[int], values: Iterable[int]) -> list[Node]:
    graph = call.closure.graph
    active = active_nodes(graph.nodes, [graph.inputs[j] for j in sources])
    return list(_active(Graph(graph.inputs, graph.nodes, tuple(graph.outputs[i] for i in values)), active))


def _of_kind(nodes: Sequence[Node], kind: str) -> list[int]:
    return [i for i, node in enumerate(nodes) if node.dtype.kind == kind]


def _require_holomorphic(call: Call) -> None:
    for node in _on_the_way(call, _of_kind(call.sources, "c"), _of_kind(call.values, "c")):
        if not node.op.holomorphic or node.dtype.kind == "f":
            raise BadTypeError(
                f"a complex function of a complex argument has a Jacobian only if it is holomorphic, and {call.name} "
                "takes a conjugate, a modulus, a real part or the like",
                "Pass the real and imaginary parts as two real arguments, or use gf.jvp or gf.vjp.",
                node.origin,
            )


def _cut(array: Array, parts: Sequence[Node]) -> Iterator[Array]:
    """The rows that belong to each part of a basis, with their first axis in that part's shape."""
    start = 0
    for part in parts:
        count = sizes.count(part.shape)
        rows = array[start : start + count] if len(parts) > 1 else array
        yield rows.reshape((*part.shape, *array.shape[1:]))
        start += count


def _forward(call: Call, positions: list[int]) -> Blocks:
    columns = map_rows(lambda seeds: call.push(seeds, positions)[1], basis([x.type for x in call.sources]))
    blocks = {}
    for i, column in zip(positions, columns):
        for j, block in enumerate(_cut(current().wrap(column), call.sources)):
            ndim = call.sources[j].ndim
            blocks[i, j] = block.transpose((*range(ndim, block.ndim), *range(ndim))).node
    return blocks


def _reverse(call: Call, positions: list[int]) -> Blocks:
    values = [call.values[i] for i in positions]
    if len(values) == 1 and not values[0].ndim:  # a gradient, whose one cotangent has no zeros to keep
        found = call.pull({positions[0]: full((), 1, values[0].dtype).node}, sparse=False)[1]
        return {(positions[0], j): gradient for j, gradient in enumerate(found)}
    rows = map_rows(lambda seeds: call.pull(dict(zip(positions, seeds)))[1], basis([x.type for x in values]))
    return {
        (i, j): block.node
        for j, row in enumerate(rows)
        for i, block in zip(positions, _cut(current().wrap(row), values))
    }


def _blocks(call: Call) -> list[Node]:
    real, complex_ = _of_kind(call.values, "f"), _of_kind(call.values, "c")
    sources, values = range(len(call.sources)), range(len(call.values))
    weight = (
        tuning.REVERSE_MODE_WORTH if any(node.op.reverse_only for node in _on_the_way(call, sources, values)) else 1
    )
    forward = weight * sum(x.type.elements for x in call.sources) <= sum(x.type.elements for x in call.values)
    # A real basis gives a complex result's slope in a real argument only forward, and the converse only in reverse.
    pushed = complex_ if forward or _of_kind(call.sources, "f") else []
    pushed = sorted(pushed + (real if forward and not _of_kind(call.sources, "c") else []))
    pulled = [i for i in values if i not in pushed]
    blocks = (_forward(call, pushed) if pushed else {}) | (_reverse(call, pulled) if pulled else {})
    return [
        cast(current().wrap(blocks[i, j]), np.result_type(value.dtype, source.dtype)).node
        for i, value in enumerate(call.values)
        for j, source in enumerate(call.sources)
    ]


def differentiated(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> Call:
    """The call of a function that has a Jacobian."""
    chosen = program.positions(program.checked_argnums(argnums, len(args)))
    args = [as_floats(arg) if i in chosen else arg for i, arg in enumerate(args)]
    call = Call(fn, args, kwargs, argnums, has_aux, orders=2, numbers=True)
    for path, node in zip(call.value.paths("the result"), call.values):
        if not node.type.inexact:
            raise BadTypeError(
                f"{path} of {call.name} holds {node.dtype} values, which have no derivative",
                "Return floats, with anything else as aux under has_aux=True.",
                call.place,
            )
    if not call.values:
        raise BadTypeError(f"{call.name} returns no array", "Return the values to differentiate.", call.place)
    _require_holomorphic(call)
    return call


def jacobian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> Any:
    """Nested as the result is, and within that as the arguments are. A block's axes are in the same order."""
    call = differentiated(fn, args, kwargs, argnums, has_aux)
    outputs = call.run()  # first, as it finds the sizes that depend on values
    with call.deriving():
        blocks, count = derived(lambda: _blocks(call)), len(call.sources)
    rows = (call.as_gradient(blocks[start : start + count]) for start in range(0, len(blocks), count))
    found = call.value.build(rows, statics=False)
    return (found, call.as_result(outputs)[1]) if has_aux else found


def hessian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> Any:
    def first(*args: object, **kwargs: object) -> Any:
        return jacobian(fn, args, kwargs, argnums, has_aux)

    first.__wrapped__ = fn  # type: ignore[attr-defined]
    return jacobian(first, args, kwargs, argnums, has_aux)
