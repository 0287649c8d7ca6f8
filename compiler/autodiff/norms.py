"""The curvature of a smooth function of a norm, where the norm is 0.

The norm's slope of 0 there hides it. Such a function is f(0) + f''(0) r² / 2 to second order, and r² is smooth.
"""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.autodiff.closures import apart
from gradfuse.compiler.autodiff.tangents import push
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type
from gradfuse.compiler.ops.basic import CONSTANT, DERIVED_AS, INPUT
from gradfuse.compiler.ops.distances import ABOVE_DIAGONAL
from gradfuse.compiler.ops.elementwise import NORM_ROOT, SQRT, WHERE, for_ufunc, is_sum_of_squares
from gradfuse.compiler.ops.indexing import GATHER, SLICE
from gradfuse.compiler.ops.shape import RESHAPE, TRANSPOSE
from gradfuse.compiler.passes.cleanup import dce
from gradfuse.compiler.passes.cones import Cones, bends
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current

_HYPOT, _ABSOLUTE = for_ufunc(np.hypot), for_ufunc(np.absolute)


def _is_norm(node: Node) -> bool:
    if node.op is _ABSOLUTE:
        return node.inputs[0].dtype.kind == "c"
    return node.op in (NORM_ROOT, _HYPOT) or (node.op is SQRT and is_sum_of_squares(node.inputs[0]))


def _moved_first(_: Node, node: Node) -> Node | None:
    """A view or a selection of norms as the norms of one, which brings them next to what is done to them."""
    moves = node.op in (RESHAPE, TRANSPOSE, SLICE, GATHER, ABOVE_DIAGONAL)
    if not moves or (norm := node.inputs[0]).op not in (NORM_ROOT, SQRT) or not _is_norm(norm):
        return None
    return NORM_ROOT.node(node.on((norm.inputs[0], *node.inputs[1:])), tag=norm)


def _square(norm: Node, inputs: list[Array]) -> Array:
    if norm.op is _ABSOLUTE:
        inputs = [inputs[0].real, inputs[0].imag]
    return inputs[0] if len(inputs) == 1 else inputs[0] ** 2 + inputs[1] ** 2


def _with_slope(function: Graph, inputs: list[Node]) -> Graph:
    """`function`, with the slope of its last output in its first input as a further output."""
    recording = Recording()
    one = CONSTANT.of(1, inputs[0].dtype)
    values, slopes = push(function, inputs, {function.inputs[0]: one}, function.outputs[-1:])
    return recording.close(inputs, [*values, *slopes]).graph


def _expanded(cone: list[Node], new: dict[Node, Node]) -> Node:
    """`cone` starts at the norm."""
    norm, last = cone[0], cone[-1]
    others = list(dict.fromkeys(x for node in cone[1:] for x in node.inputs if x not in cone and x.op is not CONSTANT))
    given = [new[x] for x in (last, norm, *norm.inputs, *others)]
    own = [INPUT.new(x.type) for x in given]

    def compute() -> list[Node]:
        trace, rest = current(), own[len(own) - len(others) :]
        variables = [INPUT.new(Type((), norm.dtype)), *(INPUT.new(x.type) for x in rest)]
        at = dict(zip((norm, *others), variables))
        for node in cone[1:]:
            at[node] = node.op.node(*(at.get(x, x) for x in node.inputs), tag=node, **node.params)
        function = Graph.reaching(variables, [at[last]])
        for _ in range(2):
            function = _with_slope(function, [INPUT.new(x.type) for x in variables])
        with trace.standing_for(last):
            value, _, curvature = trace.call(function, [np.zeros((), norm.dtype), *map(trace.wrap, rest)])
            y, r, *inputs = map(trace.wrap, own[: len(own) - len(others)])
            near = value + curvature / 2 * _square(norm, inputs)
            smooth = (r == 0) & np.isfinite(value) & np.isfinite(curvature)
            return [DERIVED_AS(y, WHERE(smooth, near.astype(y.dtype), y)).node]

    try:
        graph = apart(compute, own).graph
    except GradfuseError:  # an op with no second derivative, which is for the sweep to report
        return given[0]
    placed = dict(zip(graph.inputs, given, strict=True))
    for node in graph.nodes:
        placed[node] = placed.get(node) or Node(
            node.op, tuple(map(placed.__getitem__, node.inputs)), node.params, node.type, node
        )
    return placed[graph.outputs[0]]


def curved_at_zero(graph: Graph) -> Graph:
    """For a graph that will be differentiated more than once."""
    if not any(map(_is_norm, graph.nodes)):
        return graph
    graph = dce(graph.rewritten(_moved_first))
    cones = Cones(graph)
    for norm in filter(_is_norm, graph.nodes):
        cone = cones.after([norm])
        cones.replace(cone, [node for node in cone if bends(node, cone)], _expanded)
    return cones.rewritten()
