"""The derivatives of ops whose bodies must be transformed in turn, which a rule in NumPy cannot do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gradfuse.compiler.ir import Node, Op
from gradfuse.compiler.ir.sizes import Dim

if TYPE_CHECKING:  # the drivers call the rules, and the rules call the drivers on the bodies
    from gradfuse.compiler.autodiff.adjoint import Sweep


class ControlRules(NamedTuple):
    # Add the inputs' cotangents to a sweep: (sweep, node, cotangents by result, active nodes, nodes that may overflow).
    pull: Callable[[Sweep, Node, dict[int, Node], set[Node], set[Node]], None]
    # The inputs that must have a tangent: (node, active nodes, the results that need one).
    needs: Callable[[Node, set[Node], set[int]], list[Node]]
    # The results, and the tangents of some: (node, new inputs, their tangents, active nodes, results that need one).
    push: Callable[[Node, list[Node], Sequence[Node | None], set[Node], set[int]], tuple[list[Node], dict[int, Node]]]
    # The results for all rows: (node, new inputs, the number of rows).
    batch: Callable[[Node, list[Node], Dim], list[Node]]


RULES: dict[Op, ControlRules] = {}
