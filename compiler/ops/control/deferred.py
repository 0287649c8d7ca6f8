"""The op of a solver: a computation that is written out only once it is known what is asked of it."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Graph, Node, Op, Type, interpret
from gradfuse.compiler.ir.resizing import renamed
from gradfuse.compiler.ir.sizes import COMPUTED, Size

SOLVER_STEPS = f"{COMPUTED}solver steps"  # under a budget, the bound of every size that a solver finds


class Demand(NamedTuple):
    """The results that are read, and how often they are differentiated, in which inputs. `native` is for C."""

    results: tuple[int, ...]
    order: int = 0
    active: frozenset[int] = frozenset()
    native: bool = False


class Plan(abc.ABC):
    """`names` are the sizes that its graphs are given, and `found` those that they find for its results."""

    title: str
    results: tuple[Type, ...]
    names: tuple[str, ...] = ()
    found: tuple[str, ...] = ()
    holds: tuple[int, ...] = ()  # the results that its derivatives read, which such a graph takes as further inputs
    fixed: frozenset[int] = frozenset()  # the inputs that have no derivative

    @abc.abstractmethod
    def graph(self, demand: Demand) -> Graph:
        """With an order, a graph that has the results' derivatives up to that order, whatever its values."""

    def __repr__(self) -> str:
        return self.title


class _Results(tuple[Array, ...]):
    known: dict[str, int]


class Deferred(Op):
    """`given` and `found` are what the plan's sizes are called here."""

    def names(self, plan: Plan, given: tuple[Size, ...], found: tuple[str, ...]) -> dict[str, str]:
        pairs = zip((*plan.names, *plan.found), (*(size.names[0] for size in given), *found))
        return {old: new for old, new in pairs if old != new}

    def infer(self, *inputs: Type, plan: Plan, given: tuple[Size, ...], found: tuple[str, ...]) -> Type:
        return renamed(Type.several(plan.results), self.names(plan, given, found))

    def graph(self, node: Node, demand: Demand) -> Graph:
        plan: Plan = node.params["plan"]
        return renamed(plan.graph(demand), self.names(**node.params))

    def evaluate(self, *inputs: Array, plan: Plan, given: tuple[int, ...], found: tuple[str, ...]) -> _Results:
        graph, known = plan.graph(Demand(tuple(range(len(plan.results))))), dict(zip(plan.names, given))
        results = _Results(interpret.run(graph, inputs, known))
        interpret.bind_sizes(Type.several(plan.results), results, known)
        results.known = known
        return results

    def counted(self, node: Node) -> Collection[str]:
        found: tuple[str, ...] = node.params["found"]
        return found

    def counts(self, node: Node, value: _Results) -> Mapping[str, int]:
        return {new: value.known[old] for old, new in zip(node.params["plan"].found, node.params["found"])}

    def pinned(self, node: Node) -> bool:
        return bool(node.params["found"])

    def differentiable(self, node: Node, i: int) -> bool:
        return node.type.inexact and i not in node.params["plan"].fixed

    def cost(self, node: Node) -> float:
        return tuning.SOLVER_PASSES * super().cost(node)

    def describe(self, **params: object) -> str:
        return repr(params["plan"])


DEFERRED = Deferred("solver")
