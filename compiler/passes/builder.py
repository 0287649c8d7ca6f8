"""Making nodes that are simplified as they are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import UNTAGGED, Node, Op, Tag
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.basic import CONSTANT
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE
from gradfuse.compiler.passes.cleanup import folded

Rule = Callable[["Builder", Node], Node | None]

_RULES: dict[Op | type[Elementwise], list[Rule]] = {}


def rule(*ops: Op | type[Elementwise]) -> Callable[[Rule], Rule]:
    """Register a rewrite for these ops, or for every elementwise one. It keeps the value and the derivative."""

    def register(function: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(function)
        return function

    return register


class Builder:
    """`final` says that no adjoint will be taken of the result."""

    def __init__(self, final: bool = True) -> None:
        self.final, self._depth = final, 0
        self.tag: Tag = UNTAGGED

    def simplified(self, node: Node) -> Node:
        rules: Sequence[Rule] = _RULES.get(node.op, ())
        if isinstance(node.op, Elementwise):
            rules = (*_RULES[Elementwise], *rules)
        if self._depth >= tuning.DEEPEST_REWRITE:
            return node
        self._depth += 1
        try:
            for apply in rules:
                if (result := apply(self, node)) is not None:
                    return result
            return folded(node) or node
        finally:
            self._depth -= 1

    def make(self, op: Op, *inputs: Node, **params: object) -> Node:
        return self.simplified(op.node(*inputs, tag=self.tag, **params))

    def constant(self, value: object, like: Node) -> Node:
        return CONSTANT.of(value, like.dtype, self.tag)

    def reshape(self, node: Node, shape: Shape) -> Node:
        return node if node.shape == shape else self.make(RESHAPE, node, shape=shape)

    def spread(self, node: Node, shape: Shape) -> Node:
        return node if node.shape == shape else self.make(BROADCAST, node, shape=shape)
