"""What must hold of a graph between any two passes. The tests check it."""

from __future__ import annotations

from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ir.graph import Graph
from gradfuse.compiler.ir.nodes import Node


def verify(graph: Graph) -> None:
    """Raise AssertionError unless every node follows its inputs and has the type that its op infers."""
    seen: set[Node] = set()
    for node in graph.nodes:
        assert node not in seen, f"{node} appears twice"
        assert all(source in seen for source in node.inputs), f"{node} comes before an input"
        inferred = node.type if node in graph.inputs else node.op.infer(*[x.type for x in node.inputs], **node.params)
        for a, b in zip((inferred, *inferred.parts), (node.type, *node.type.parts), strict=True):
            same = a.dtype == b.dtype and a.ndim == b.ndim and all(map(sizes.agree, a.shape, b.shape))
            assert same, f"{node} should be {inferred}"
        held = {key for key, value in node.params.items() if isinstance(value, Graph)}
        assert held == set(node.op.bodies), f"{node} holds a graph that its op does not declare"
        for body in node.bodies:
            verify(body)
        seen.add(node)
    assert seen.issuperset(graph.inputs + graph.outputs), "an input or output is not among the nodes"
