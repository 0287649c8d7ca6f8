"""The NumPy generators that a function draws from, each followed as a traced array of its state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops import draws
from gradfuse.compiler.ops.activity import active_inputs, active_nodes
from gradfuse.compiler.tracing.tracer import Tracer


class Source(NamedTuple):
    """Where a module finds a generator.

    `where` is an argument's path; a captured generator's name if it is "passed" to each call, or itself if "held".
    """

    how: Literal["argument", "passed", "held", "global", "fresh"]
    where: Any
    bits: str  # the name of its bit generator


@dataclass(eq=False)
class Stream:
    generator: Any
    state: Tracer
    before: bytes  # the real generator's state, which tracing leaves as it is

    def move_on(self, state: Tracer) -> None:
        if self.state._view.cell.born != state._view.cell.ledger.step_start:
            raise NotCarriedError(self)
        self.state._view.write(state.node)


class NotCarriedError(GradfuseError):
    """`gf.scan` takes this as its cue to carry a generator's state from step to step."""

    def __init__(self, stream: Stream) -> None:
        super().__init__("a function under gf.vmap cannot draw random numbers", "Draw outside it, and map over that.")
        self.stream = stream


def core_of(generator: Any) -> object:
    """What holds the state. Two Generators may share one bit generator."""
    return getattr(generator, "bit_generator", generator)


def kind_of(generator: Any) -> draws.Kind:
    legacy = isinstance(generator, np.random.RandomState)
    return "RandomState" if legacy else "Generator", draws.state_dict(generator)["bit_generator"]


def state_array(generator: object) -> Any:
    return np.frombuffer(draws.packed(draws.state_dict(generator)), np.int64).copy()


def require_pathwise(graph: Graph, sources: Sequence[Node]) -> None:
    """Refuse a draw whose distribution is moved by the sources, since its numbers have no derivative in them."""
    if not any(node.op is draws.DRAW and node.inputs[1:] for node in graph.walk()):
        return
    active = active_nodes(graph.walk(), active_inputs(graph, sources))
    for node in (node for node in graph.walk() if node.op is draws.DRAW):
        method, _, names = node.params["calls"][0]
        for name in (name for name, given in zip(names, node.inputs[1:]) if given in active):
            raise GradfuseError(
                f"a draw from {method} has no derivative in its argument {name}",
                "Put that in gf.stop_gradient and add a score-function term, or transform a normal or uniform draw.",
                node.origin,
            )
