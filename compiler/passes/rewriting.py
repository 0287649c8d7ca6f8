"""The sweep that the passes share, and the verifier that tests run between them."""

from __future__ import annotations

from collections.abc import Callable

from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import INPUT


def rewrite(graph: Graph, rule: Callable[[Node, Node], Node | None]) -> Graph:
    """Replace each node by `rule(original, node)`, where `node` is the original on its inputs' replacements.

    New nodes take the place of the one that they replace, so the order, and with it the user's lines, is kept.
    """
    new: dict[Node, Node] = {}
    placed: dict[Node, None] = {}
    for original in graph.nodes:
        node = original.on(tuple([new[source] for source in original.inputs])) if original.inputs else original
        result = new[original] = rule(original, node) or node
        if result is node:
            placed[node] = None
            continue
        if result not in placed and not result.name:
            result.name = original.name
        stack = [result]
        while stack:
            missing = [source for source in stack[-1].inputs if source not in placed]
            if missing:
                stack += reversed(missing)
            else:
                placed[stack.pop()] = None
    return Graph(graph.inputs, list(placed), tuple(new[output] for output in graph.outputs))


def verify(graph: Graph) -> None:
    """Raise AssertionError unless every node follows its inputs and has the type that its op infers."""
    seen: set[Node] = set()
    for node in graph.nodes:
        assert node not in seen, f"{node} appears twice"
        assert all(source in seen for source in node.inputs), f"{node} comes before an input"
        assert node.op is not INPUT or node in graph.inputs, f"{node} is not an input of the graph"
        inferred = node.type if node.op is INPUT else node.op.infer(*[x.type for x in node.inputs], **node.params)
        for a, b in zip((inferred, *inferred.parts), (node.type, *node.type.parts), strict=True):
            same = a.dtype == b.dtype and a.ndim == b.ndim and all(map(sizes.agree, a.shape, b.shape))
            assert same, f"{node} should be {inferred}"
        for value in node.params.values():
            if isinstance(value, Graph):
                verify(value)
        seen.add(node)
    assert seen.issuperset(graph.inputs + graph.outputs), "an input or output is not among the nodes"
