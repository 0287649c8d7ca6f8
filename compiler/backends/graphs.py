"""The graphs of one module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradfuse.compiler.ir import Graph


@dataclass
class Graphs:
    """What each function of the module computes."""

    value: Graph
    value_and_grad: Graph | None = None  # if the value is one real scalar
    halves: tuple[Graph, Graph] | None = None  # `forward` and `backward`
    doubtful: set[int] = field(default_factory=set)  # outputs of `value_and_grad` that need a finiteness test
    disconnected: list[str] = field(default_factory=list)
    budgeted: bool = False  # then `forward` saves only the arguments, and `backward` starts again from them

    @property
    def main(self) -> Graph:
        return self.value if self.value_and_grad is None else self.value_and_grad

    def mapped(self, step: Callable[[Graph], Graph]) -> Graphs:
        halves = self.halves and (step(self.halves[0]), step(self.halves[1]))
        fused = None if self.value_and_grad is None else step(self.value_and_grad)
        return replace(self, value=step(self.value), value_and_grad=fused, halves=halves)
