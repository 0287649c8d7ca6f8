"""Arrays on a tape whose sizes differ from step to step. A box is one scalar, so boxes stack whatever they hold.

Boxes have no derivative and last only as long as a call, so only the last adjoint of a function may make them.
"""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Node, Op, Type, Writer
from gradfuse.compiler.ops import syntax

BOXED = Type((), np.dtype(object))


class Box(Op):
    """With no input, an empty one: what the arm that does not run puts on the tape."""

    def infer(self, *x: Type) -> Type:
        return BOXED

    def evaluate(self, *x: Array) -> Array:
        return np.array(x[0]) if x else None

    def render(self, writer: Writer, node: Node, *x: str) -> str:
        return syntax.method(x[0], "copy") if x else "None"


class Unbox(Op):
    def infer(self, box: Type, *, type: Type) -> Type:
        return type

    def evaluate(self, box: Array, *, type: Type) -> Array:
        return box

    def render(self, writer: Writer, node: Node, box: str) -> str:
        return box


BOX = Box("box")
UNBOX = Unbox("unbox")
