"""Other names for the sizes that a graph finds, so that it can run more than once in the same scope."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from gradfuse.compiler.ir.graph import Graph
from gradfuse.compiler.ir.nodes import Node
from gradfuse.compiler.ir.sizes import Size

T = TypeVar("T")


def renamed(value: T, names: Mapping[str, str]) -> T:
    """A graph, a type or a parameter, with the new name of each computed size in `names`."""
    return cast(T, _renamed(value, names)) if names else value


def _renamed(value: object, names: Mapping[str, str]) -> object:
    if isinstance(value, Size):
        return value.renamed(names)
    if isinstance(value, str):
        return names.get(value, value)
    if isinstance(value, tuple):
        items = [_renamed(item, names) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, Graph):
        new: dict[Node, Node] = {}
        for node in value.nodes:
            inputs, params = tuple([new[x] for x in node.inputs]), node.params.items()
            settings = {key: _renamed(item, names) for key, item in params}
            new[node] = Node(node.op, inputs, settings, renamed(node.type, names), node, node.name)
        return Graph(tuple(new[x] for x in value.inputs), list(new.values()), tuple(new[x] for x in value.outputs))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "results"):  # a call
        return dataclasses.replace(value, results=_renamed(value.results, names))
    return value


def fresh_names(graph: Graph, new_name: Callable[[str], str]) -> dict[str, str]:
    """A new name for each size that a graph finds, in its bodies too."""
    found = dict.fromkeys(name for node in graph.walk() for name in sorted(node.found_sizes())) if graph.pinned else {}
    return {name: new_name(name) for name in found if name not in graph.free_sizes}
