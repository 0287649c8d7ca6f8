"""Evaluate nodes one by one with NumPy: the eager tape, guards and constant folding all use this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ir.graph import Graph
from gradfuse.compiler.ir.nodes import Node
from gradfuse.compiler.ir.types import Array, Type


class Runner(NamedTuple):
    """A body as a function, as an op's `evaluate` gets it."""

    graph: Graph
    known: Mapping[str, int]

    def __call__(self, *arguments: Array) -> list[Array]:
        return run(self.graph, arguments, self.known)

    @property
    def results(self) -> list[Type]:
        return [sizes.substitute(output.type, self.known) for output in self.graph.outputs]


def bind_sizes(type: Type, value: Array, known: dict[str, int]) -> None:
    """Learn the named sizes of `type` that are not yet known from a value of that type."""
    for part, item in zip(type.parts, value if type.parts else ()):
        bind_sizes(part, item, known)
    for axis, size in enumerate(type.shape):
        if isinstance(size, sizes.Size) and size.name:
            known.setdefault(size.name, value.shape[axis])


def step(node: Node, inputs: Sequence[Array], known: dict[str, int]) -> Array:
    params = {key: sizes.substitute(value, known) for key, value in node.params.items()} if known else node.params
    for name in node.op.bodies:
        body: Graph = params[name]
        params = params | {name: Runner(body, {size: known[size] for size in body.free_sizes if size in known})}
    value = node.op.evaluate(*inputs, **params)
    if node.pinned:
        known.update(node.op.counts(node, value))
        bind_sizes(node.type, value, known)
    return value


def evaluate(targets: Iterable[Node], values: MutableMapping[Node, Array], known: dict[str, int]) -> None:
    """Add the targets, and all that they need, to `values`."""
    missing, stack = set(), list(targets)
    while stack:
        node = stack.pop()
        if node not in missing and node not in values:
            missing.add(node)
            stack.extend(node.inputs)
    for node in sorted(missing, key=lambda node: node.serial):
        values[node] = step(node, [values[source] for source in node.inputs], known)


def run(graph: Graph, arguments: Sequence[Array], named: Mapping[str, int] | None = None) -> list[Array]:
    """A graph's outputs. Each value is dropped after its last use."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    known = dict(named or {})
    for node, value in values.items():
        bind_sizes(node.type, value, known)
    last = {source: node for node in graph.nodes for source in node.inputs}
    for output in graph.outputs:
        last.pop(output, None)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                values[node] = step(node, [values[source] for source in node.inputs], known)
                for source in node.inputs:
                    if last.get(source) is node:
                        values.pop(source, None)
    return [values[node] for node in graph.outputs]
