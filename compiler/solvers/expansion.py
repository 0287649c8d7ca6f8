"""The pass that writes each solver out, for one back end."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from gradfuse.compiler.ir import BACKWARD, FORWARD, Graph, Node, Tag, about, resizing, sizes
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.deferred import DEFERRED, SOLVER_STEPS, Demand
from gradfuse.compiler.ops.control.solver_calls import SolverCall
from gradfuse.compiler.origin import is_ours
from gradfuse.compiler.passes.memory.limits import limited
from gradfuse.compiler.solvers import plans  # noqa: F401  (it gives the op its derivatives)


def has_solvers(graph: Graph) -> bool:
    return any(node.op is DEFERRED for node in graph.walk())


def _tagged(graph: Graph, inputs: list[Node], like: Node, backward: bool) -> dict[Node, Node]:
    """A graph's nodes over other inputs, as part of the line of `like`. What follows from a cotangent is backward."""
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node in new:
            continue
        given = tuple([new[source] for source in node.inputs])
        later = like.backward and (backward or node.backward or any(source.backward for source in given))
        phase = BACKWARD if later else FORWARD if like.backward else like.phase
        subject = node.about if later or not about.is_derivative(node.about) else ""
        tag = Tag(like.origin if is_ours(node.origin) else node.origin, phase, like.checkpoint, subject)
        new[node] = Node(node.op, given, node.params, node.type, tag, node.name)
        new[node] = new[node].with_bodies(lambda body: _tagged_body(body, like, later))  # noqa: B023
    return new


def _tagged_body(body: Graph, like: Node, backward: bool) -> Graph:
    new = _tagged(body, list(body.inputs), like, backward)
    return Graph(body.inputs, list(new.values()), tuple(new[x] for x in body.outputs))


class Expansion:
    """Under a budget, `limits` may hold the most steps that a solver can take."""

    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limit, self._numbers = limits.get(SOLVER_STEPS), itertools.count(1)

    def _new_name(self, old: str) -> str:
        name, bounds = f"{sizes.COMPUTED}steps_{next(self._numbers)}", sizes.BOUNDS.get() or {}
        if SOLVER_STEPS in bounds:
            bounds[name] = bounds[SOLVER_STEPS]
        return name

    def _written_out(self, node: Node, used: set[int], native: bool) -> tuple[Graph, tuple[int, ...]]:
        used |= {i for i, part in enumerate(node.type.parts) if sizes.names_in(part) & node.found_sizes()}
        graph = DEFERRED.graph(node, demand := Demand(tuple(sorted(used)), native=native))
        names = resizing.fresh_names(graph, lambda old: old if old in node.found_sizes() else self._new_name(old))
        graph = resizing.renamed(graph, names)
        if self._limit is not None:
            graph = graph.everywhere(lambda part: limited(part, dict.fromkeys(names.values(), self._limit or 0)))
        return graph, demand.results

    def __call__(self, graph: Graph, native: bool) -> Graph:
        """One level: what is written out may hold solvers in turn."""
        if not has_solvers(graph):
            return graph
        users, nodes, new, results = graph.users(), list[Node](), dict[Node, Node](), dict[Node, dict[int, Node]]()
        for old in graph.nodes:
            if old.op is PART and old.inputs[0] in results:
                new[old] = results[old.inputs[0]][old.params["index"]]
                new[old].name = old.name or new[old].name
            elif old.op is DEFERRED:
                inner, used = self._written_out(old, {user.params["index"] for user in users[old]}, native)
                made = _tagged(inner, [new[source] for source in old.inputs], old, False)
                nodes += list(made.values())[len(inner.inputs) :]
                results[old] = {i: made[output] for i, output in zip(used, inner.outputs)}
            else:
                # What SciPy calls back runs in Python, where our own solvers would be slow.
                inside = functools.partial(self, native=native and not isinstance(old.op, SolverCall))
                new[old] = old.on(tuple([new[source] for source in old.inputs])).with_bodies(inside)
                nodes.append(new[old])
        return Graph(graph.inputs, nodes, tuple(new[output] for output in graph.outputs))
