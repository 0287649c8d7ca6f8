"""Graphs, and the graphs inside them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ir.nodes import Node
from gradfuse.compiler.ir.op import Op

Pass: TypeAlias = Callable[["Graph"], "Graph"]

_BY_SERIAL = operator.attrgetter("serial")


class _Form:
    """A key whose hash is worked out once."""

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._key == other._key


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. `nodes` includes the inputs.

    A *body* is a graph that a node holds. It reads nothing from outside itself but its inputs and named sizes.
    """

    inputs: tuple[Node, ...]
    nodes: Sequence[Node]
    outputs: tuple[Node, ...]

    @staticmethod
    def reaching(inputs: Iterable[Node], outputs: Iterable[Node], pinned: Iterable[Node] = ()) -> Graph:
        """All that the outputs and the pinned nodes need, back to the inputs, in the order of creation."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        seen, stack = set(inputs), [*outputs, *pinned]
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                stack.extend(node.inputs)
        return Graph(inputs, sorted(seen, key=_BY_SERIAL), outputs)

    @staticmethod
    def since(start: int, outputs: Iterable[Node], ends: Container[Node] = ()) -> tuple[list[Node], list[Node]]:
        """The nodes from the serial `start` on that the outputs need, in order, and the older ones that those read."""
        new: set[Node] = set()
        older: set[Node] = set()
        stack = list(outputs)
        while stack:
            node = stack.pop()
            if node.serial < start:
                older.add(node)
            elif node not in new:
                new.add(node)
                stack.extend(() if node in ends else node.inputs)
        return sorted(new, key=_BY_SERIAL), sorted(older, key=_BY_SERIAL)

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those in its bodies."""
        if not any(op.bodies for op in self.ops):
            return iter(self.nodes)
        return (x for node in self.nodes for x in itertools.chain((node,), *(body.walk() for body in node.bodies)))

    def everywhere(self, step: Pass, into: Callable[[Op], bool] = lambda op: True) -> Graph:
        """Run a pass on the bodies, from the innermost out, and then on the graph itself."""

        def inside(_: Node, node: Node) -> Node | None:
            return node.with_bodies(lambda body: body.everywhere(step, into)) if node.op in holders else None

        holders = {op for op in self.ops if op.bodies and into(op)}
        return step(self.rewritten(inside) if holders else self)

    def rewritten(self, rule: Callable[[Node, Node], Node | None]) -> Graph:
        """Replace each node by `rule(original, node)`, where `node` is the original on its inputs' replacements.

        New nodes take the place of the one that they replace, so the order, and with it the user's lines, is kept.
        If nothing changes, the result is this very graph.
        """
        new: dict[Node, Node] = {}  # only for the nodes that change
        placed: dict[Node, None] = {}
        get, untouched = new.get, new.keys().isdisjoint
        for original in self.nodes:
            node = original
            if not untouched(inputs := node.inputs):
                node = new[original] = Node(
                    node.op, tuple(map(get, inputs, inputs)), node.params, node.type, node, node.name
                )
            result = rule(original, node)
            if result is None or result is node:
                placed[node] = None
                continue
            new[original] = result
            if result not in placed:
                result.name = result.name or original.name
                stack = [result]
                while stack:
                    if missing := [source for source in stack[-1].inputs if source not in placed]:
                        stack += reversed(missing)
                    else:
                        placed[stack.pop()] = None
        return Graph(self.inputs, list(placed), tuple([new.get(x, x) for x in self.outputs])) if new else self

    def users(self) -> dict[Node, list[Node]]:
        """Each node's readers in order, once for each time that they read it."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                found[source].append(node)
        return found

    @functools.cached_property
    def ops(self) -> frozenset[Op]:
        """Those of its own nodes, by which a pass can tell at once that it has nothing to do."""
        return frozenset([node.op for node in self.nodes])

    @functools.cached_property
    def pinned(self) -> bool:
        return any(node.pinned for node in self.nodes)

    @functools.cached_property
    def own_sizes(self) -> frozenset[str]:
        """The sizes that each run finds anew."""
        found = frozenset(name for node in self.nodes for name in node.found_sizes()) if self.pinned else frozenset()
        return found - sizes.names_in(tuple(x.shape for x in self.inputs))

    @functools.cached_property
    def free_sizes(self) -> frozenset[str]:
        """The named sizes that it must be given."""
        return frozenset(name for node in self.nodes for name in node.size_names()) - self.own_sizes

    @functools.cached_property
    def form(self) -> Hashable:
        """Equal for graphs that compute the same, whatever their names and lines."""
        number = {node: i for i, node in enumerate(dict.fromkeys((*self.inputs, *self.nodes)))}
        nodes = tuple((x.op, x.type, x.settings, *map(number.get, x.inputs)) for x in number)
        return _Form((len(self.inputs), nodes, *map(number.get, self.outputs)))

    def seconds(self) -> float:
        """The estimated time of one run."""
        return sum(node.op.cost(node) for node in self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __str__(self) -> str:
        labels = {node: f"%{i}" for i, node in enumerate(self.nodes)}
        lines = [f"graph({', '.join(labels[node] for node in self.inputs)}):"]
        for node in self.nodes:
            words = [labels[source] for source in node.inputs]
            words += [f"{key}={value}" for key, value in node.params.items() if key not in node.op.bodies]
            note = ", ".join(filter(None, (node.name, node.origin.file and node.label)))
            text = f"  {labels[node]}: {node.type} = {node.op.name}({', '.join(words)})"
            lines.append(f"{text}  # {note}" if note else text)
            lines += [f"    {line}" for body in node.bodies for line in str(body).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(labels[node] for node in self.outputs)}"])

    __repr__ = __str__
