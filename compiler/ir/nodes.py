"""A node: one application of a primitive."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from gradfuse.compiler.ir import about, sizes
from gradfuse.compiler.ir.types import Params, Type
from gradfuse.compiler.origin import NOWHERE, Origin

if TYPE_CHECKING:  # a graph holds nodes, and a node may hold graphs
    from gradfuse.compiler.ir.graph import Graph
    from gradfuse.compiler.ir.op import Op

now: Callable[[], int] = itertools.count().__next__  # a serial number that is later than every node's so far


class Phase(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"  # nothing but gradients reads it, so passes may regroup it and ignore the sign of a zero
    RECOMPUTED = "recomputed"  # a second run of a forward node, which saves memory

    @property
    def prefix(self) -> str:
        """What goes before the user's line in a comment."""
        return {"forward": "", "backward": "backward of ", "recomputed": "recomputed: "}[self.value]


FORWARD, BACKWARD, RECOMPUTED = Phase


class Tag:
    """What a node hands on to the nodes that are made in its place.

    `checkpoint` numbers the call of a `gf.checkpoint` function that it is in, if any. For `about`, see about.py.
    """

    __slots__ = ("about", "checkpoint", "origin", "phase")

    def __init__(self, origin: Origin = NOWHERE, phase: Phase = FORWARD, checkpoint: int = 0, about: str = "") -> None:
        self.origin, self.phase, self.checkpoint, self.about = origin, phase, checkpoint, about

    @property
    def backward(self) -> bool:
        return self.phase is BACKWARD

    @property
    def prefix(self) -> str:
        """A derivative that the function takes itself is forward code to the passes, but not to a reader."""
        derived = about.prefix(self.about)
        return self.phase.prefix + derived if self.phase is RECOMPUTED else derived or self.phase.prefix

    @property
    def label(self) -> str:
        return self.prefix + self.origin.label

    def in_phase(self, phase: Phase) -> Tag:
        return Tag(self.origin, phase, 0, self.about)


UNTAGGED = Tag()


class Node(Tag):
    """Only `about` and `name`, the user's variable for it, are set after it is made."""

    __slots__ = ("__weakref__", "dtype", "inputs", "name", "ndim", "op", "params", "serial", "shape", "type")

    def __init__(self, op: Op, inputs: tuple[Node, ...], params: Params, type: Type, tag: Tag, name: str = "") -> None:
        self.op, self.inputs, self.params = op, inputs, params
        self.type, self.name, self.serial = type, name, now()
        self.origin, self.phase, self.checkpoint, self.about = tag.origin, tag.phase, tag.checkpoint, tag.about
        self.shape, self.dtype, _ = type
        self.ndim = len(self.shape)

    def on(self, inputs: tuple[Node, ...]) -> Node:
        """This node over other inputs of the same types."""
        return self if inputs == self.inputs else Node(self.op, inputs, self.params, self.type, self, self.name)

    def tagged(self, tag: Tag) -> Node:
        return Node(self.op, self.inputs, self.params, self.type, tag, self.name)

    @property
    def bodies(self) -> list[Graph]:
        return [self.params[name] for name in self.op.bodies]

    def with_bodies(self, step: Callable[[Graph], Graph]) -> Node:
        """This node with `step` applied to each of its bodies."""
        new = {name: step(self.params[name]) for name in self.op.bodies}
        if all(body is self.params[name] for name, body in new.items()):
            return self
        return Node(self.op, self.inputs, self.params | new, self.type, self, self.name)

    @property
    def settings(self) -> tuple[Hashable, ...]:
        """The parameters, as a key that is equal for nodes that do the same to their inputs."""
        bodies = self.op.bodies
        return tuple([(key, value.form if key in bodies else value) for key, value in sorted(self.params.items())])

    @property
    def pinned(self) -> bool:
        """Whether the node must run, in its place, though nothing reads it."""
        return self.op.pinned(self)

    def parameter_sizes(self) -> set[str]:
        """The named sizes that its parameters mention, with those that its bodies need from outside."""
        inside = {name for body in self.bodies for name in body.free_sizes}.difference(self.op.own_sizes(self))
        return sizes.names_in(tuple(self.params.values())) | inside

    def size_names(self) -> set[str]:
        return sizes.names_in(self.type).union(self.parameter_sizes(), self.op.counted(self))

    def found_sizes(self) -> set[str]:
        """The sizes that depend on values, and that this node is the first to have."""
        if not self.pinned:
            return set()
        known = sizes.names_in((*(source.type for source in self.inputs), *self.params.values()))
        known.update(name for body in self.bodies for name in body.free_sizes)
        lengths = {name for name in sizes.names_in(self.type) - known if name.startswith(sizes.COMPUTED)}
        return lengths.union(self.op.counted(self))

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"
