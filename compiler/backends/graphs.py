"""The graphs of one module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from gradfuse.compiler.ir import Graph, Pass

Halves: TypeAlias = tuple[Graph, Graph] | None  # `forward` and `backward`, if there is a gradient


@dataclass
class Graphs:
    """What each function of the module computes. Most callers want only `value_and_grad`, so the rest can wait."""

    value_and_grad: Graph | None  # if the value is one real scalar
    rest: Callable[[], tuple[Graph, Halves]]
    doubtful: set[int] = field(default_factory=set)  # outputs of `value_and_grad` that need a finiteness test
    disconnected: list[str] = field(default_factory=list)
    budgeted: bool = False  # then `forward` saves only the arguments, and `backward` starts again from them

    def __post_init__(self) -> None:
        self.rest = functools.cache(self.rest)

    @property
    def value(self) -> Graph:
        return self.rest()[0]

    @property
    def halves(self) -> Halves:
        return self.rest()[1]

    @property
    def main(self) -> Graph:
        return self.value if self.value_and_grad is None else self.value_and_grad

    def mapped(self, step: Pass) -> Graphs:
        def rest() -> tuple[Graph, Halves]:
            return step(self.value), self.halves and (step(self.halves[0]), step(self.halves[1]))

        return replace(
            self, value_and_grad=None if self.value_and_grad is None else step(self.value_and_grad), rest=rest
        )
