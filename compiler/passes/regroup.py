"""Products and sums, regrouped so that large arrays are passed over as few times as possible.

A sum of a product becomes one contraction. In the backward pass, whose grouping is ours and not the user's,
small factors are also multiplied first, or after the sum, and scalars and signs are put off for as long as they can be.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import BACKWARD, Array, Graph, Node
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.contract import CONTRACT, canonical, terms
from gradfuse.compiler.ops.elementwise import ADD, DIVIDE, MULTIPLY, NEGATIVE, SQUARE, SUBTRACT
from gradfuse.compiler.ops.precision import drifts
from gradfuse.compiler.ops.reduce import SUM, kept_shape
from gradfuse.compiler.ops.shape import without_ones
from gradfuse.compiler.passes.builder import Builder
from gradfuse.compiler.passes.cleanup import cse, dce
from gradfuse.compiler.passes.relax import downstream


class Factors(NamedTuple):
    """coefficient * factors[0] * factors[1] * ..., not yet computed."""

    coefficient: float
    factors: tuple[Node, ...]


def _support(node: Node, ndim: int) -> frozenset[int]:
    return frozenset(axis + ndim - node.ndim for axis, size in enumerate(node.shape) if size != 1)


def _is_product(node: Node) -> bool:
    return node.op in (MULTIPLY, NEGATIVE, DIVIDE) and node.dtype.kind == "f" and node.backward


def _is_moderate(value: Array | None) -> bool:
    return value is not None and not isinstance(value, np.ndarray) and 2.0**-60 < abs(float(value)) < 2.0**60


def _too_long(factor: Node, shape: Shape, axes: Collection[int]) -> bool:
    """Whether a dot product would lose digits that a sum keeps."""
    most = tuning.LONG_SINGLE_DOT if len(shape) - 1 in axes else tuning.LONG_STRIDED_DOT
    return drifts(factor.dtype, [shape[axis] for axis in axes], most)


class _Regrouper:
    def __init__(self, graph: Graph, tested: bool) -> None:
        self.users, self.outputs, self.tested = graph.users(), set(graph.outputs), tested
        self.b = Builder()
        self.pending: dict[Node, Factors] = {}  # by original node: what its readers may take in place of its value
        self.risky: set[Node] = set()
        self.takes_scalar: set[Node] = set()  # nodes that can take on a scalar factor at no cost
        for node in [node for node in reversed(graph.nodes) if node.phase is BACKWARD]:
            has_scalar = _is_product(node) and (node.op is NEGATIVE or any(not x.ndim for x in node.inputs))
            reduces = node.op in (SUM, CONTRACT) and node.backward
            shrinks = reduces and 4 * node.type.elements <= max(x.type.elements for x in node.inputs)
            if has_scalar or shrinks or ((reduces or _is_product(node)) and self._can_defer(node)):
                self.takes_scalar.add(node)

    def _can_defer(self, node: Node) -> bool:
        return node not in self.outputs and all(
            user in self.takes_scalar and not (user.op is DIVIDE and user.inputs[1] is node)
            for user in self.users[node]
        )

    def _worthwhile(self, node: Node) -> bool:
        if not node.backward or node.dtype.kind != "f":
            return False
        least = 2 if self.tested else tuning.REGROUPED_ELEMENTS
        return node.type.elements >= least or any(x.type.elements >= least for x in node.inputs)

    def _product_of(self, old: Node, new: Node) -> Factors:
        if old in self.pending:
            return self.pending[old]
        value = value_of(new)
        return Factors(float(value), ()) if _is_moderate(value) else Factors(1.0, (new,))

    def _times(self, a: Factors, b: Factors, like: Node) -> Factors:
        if not _is_moderate(a.coefficient * b.coefficient):
            return Factors(a.coefficient, (*a.factors, self.b.constant(b.coefficient, like), *b.factors))
        return Factors(a.coefficient * b.coefficient, a.factors + b.factors)

    def _compute(self, product: Factors, like: Node) -> Node:
        """Multiply the smallest factors first."""
        if product.coefficient == 1 and len(product.factors) == 1:
            return product.factors[0]
        factors = sorted(product.factors, key=lambda factor: factor.type.elements)
        if product.coefficient != 1 or not factors:
            factors.insert(0, self.b.constant(product.coefficient, like))
        return functools.reduce(functools.partial(self.b.make, MULTIPLY), factors)

    def _split_scalars(self, product: Factors, like: Node) -> tuple[Factors, Node]:
        """A product as scalars that are still put off, and the rest of it computed."""
        scalars = tuple(factor for factor in product.factors if not factor.ndim)
        arrays = tuple(factor for factor in product.factors if factor.ndim)
        return Factors(product.coefficient, scalars), self._compute(Factors(1.0, arrays), like)

    def _finish(self, old: Node, product: Factors) -> Node:
        """The node's value, which is dead code if all its readers take the pending product."""
        users, private = self.users[old], old not in self.outputs and len(product.factors) <= tuning.MOST_FACTORS
        only_summed = len(users) <= tuning.MOST_SUMS and all(map(self._only_sums, users))
        if private and (only_summed or (len(users) == 1 and _is_product(users[0]) and users[0].shape == old.shape)):
            self.pending[old] = product
            return self.b.spread(self._compute(product, old), old.shape)
        signed = product.coefficient == -1 and all(factor.ndim for factor in product.factors)
        if private and (self._can_defer(old) or (signed and all(self._takes_sign(user) for user in users))):
            scalars, rest = self._split_scalars(product, old)
            product = self.pending[old] = Factors(scalars.coefficient, (*scalars.factors, rest))
        return self.b.spread(self._compute(product, old), old.shape)

    def _only_sums(self, user: Node) -> bool:
        return user.op is SUM or (user.op is NEGATIVE and [reader.op for reader in self.users[user]] == [SUM])

    def _takes_sign(self, user: Node) -> bool:
        return user.op in (ADD, SUBTRACT) or user in self.takes_scalar

    def _contraction(self, a: Node, b: Node, shape: Shape, axes: tuple[int, ...]) -> Node:
        """sum(a * b) over axes that both span, with those axes kept as 1."""
        shared = set(axes) & _support(a, len(shape)) & _support(b, len(shape))
        if _too_long(a, shape, shared):
            product = self.b.make(MULTIPLY, a, b)
            summed = tuple(sorted(axis - len(shape) + product.ndim for axis in shared))
            return self.b.reshape(self.b.make(SUM, product, axes=summed), kept_shape(product.shape, summed))
        left, right = (sorted(_support(x, len(shape))) for x in (a, b))
        result = sorted({*left, *right} - set(axes))
        operands = (self.b.reshape(x, without_ones(x.shape)) for x in (a, b))
        product = self.b.make(CONTRACT, *operands, spec=canonical(left, right, result))
        return self.b.reshape(product, tuple(size if axis in result else 1 for axis, size in enumerate(shape)))

    def _sum(self, old: Node, product: Factors) -> Node | None:
        shape = old.inputs[0].shape
        axes = tuple(axis for axis in old.params["axes"] if shape[axis] != 1)
        inside = [x for x in product.factors if _support(x, len(shape)) & set(axes)]
        outside = [x for x in product.factors if not _support(x, len(shape)) & set(axes)]
        if not inside or not set(axes) <= frozenset().union(*(_support(x, len(shape)) for x in inside)):
            return None
        inside.sort(key=lambda factor: factor.type.elements)
        rest, last = self._compute(Factors(1.0, tuple(inside[:-1])), old), inside[-1]

        def summed(x: Node, over: set[int]) -> Node:
            over = {axis - len(shape) + x.ndim for axis in over & _support(x, len(shape))}
            total = self.b.make(SUM, x, axes=tuple(sorted(over))) if over else x
            return self.b.reshape(total, kept_shape(x.shape, tuple(over)))

        shared = set(axes) & _support(rest, len(shape)) & _support(last, len(shape))
        rest, last = summed(rest, set(axes) - shared), summed(last, set(axes) - shared)
        factors = [self._contraction(rest, last, shape, axes)] if shared else [rest, last] if inside[1:] else [last]

        def without_axes(x: Node) -> Node:
            padded = (1,) * (len(shape) - x.ndim) + x.shape
            kept = tuple(size for axis, size in enumerate(padded) if axis not in old.params["axes"])
            return self.b.reshape(x, kept if x.ndim else ())

        return self._finish(old, Factors(product.coefficient, tuple(map(without_axes, factors + outside))))

    def visit_exactly(self, old: Node, node: Node) -> Node | None:
        """`sum(a * b)`, grouped as it was written."""
        self.b.tag = node
        if node.op.passes_nan:
            inner: set[int] | None = {-1} if self.tested and node.backward else None
            node = node.with_bodies(lambda body: dce(cse(regroup(body, inner))))
            self.risky.update([old] if inner and len(inner) > 1 else [])
            return node
        if node.op is not SUM:
            return self.b.simplified(node) if node is not old else None
        x, axes = node.inputs[0], node.params["axes"]
        if x.op not in (MULTIPLY, SQUARE, CONTRACT) or x.dtype.kind != "f" or old.inputs[0] in self.outputs:
            return None
        if _too_long(x, x.shape, axes):
            return None
        if x.op is CONTRACT:
            left, right, result = terms(x.params["spec"])
            if len(self.users[old.inputs[0]]) > 1 or not all(
                result[axis] in left and result[axis] in right for axis in axes
            ):
                return None
            kept = [label for axis, label in enumerate(result) if axis not in axes]
            return self.b.make(CONTRACT, *x.inputs, spec=canonical(left, right, kept))
        a, b = x.inputs[0], x.inputs[-1]
        if len(self.users[old.inputs[0]]) > 1 or not set(axes) <= _support(a, x.ndim) & _support(b, x.ndim):
            return None
        return self.b.reshape(self._contraction(a, b, x.shape, axes), node.shape)

    def visit(self, old: Node, node: Node) -> Node | None:
        self.b.tag = node
        if not (_is_product(node) or node.op in (SUM, CONTRACT)) or not self._worthwhile(node):
            return self.visit_exactly(old, node)
        parts = list(map(self._product_of, old.inputs, node.inputs))
        self.risky.update([old] if any(source in self.pending for source in old.inputs) else [])
        if node.op is SUM:
            return self._sum(old, parts[0])
        if node.op is NEGATIVE:
            return self._finish(old, Factors(-parts[0].coefficient, parts[0].factors))
        if node.op is MULTIPLY:
            return self._finish(old, self._times(parts[0], parts[1], node))
        if node.op is CONTRACT:
            (first, a), (second, b) = (self._split_scalars(part, node) for part in parts)
            if (a.shape, b.shape) != tuple(source.shape for source in node.inputs):
                return None
            return self._finish(
                old, self._times(self._times(first, second, node), Factors(1.0, (node.on((a, b)),)), node)
            )
        divisor = node.inputs[1]
        if divisor.type.elements < node.type.elements:
            self.risky.add(old)
            reciprocal = self.b.make(DIVIDE, self.b.constant(1, node), divisor)
            return self._finish(old, self._times(parts[0], self._product_of(reciprocal, reciprocal), node))
        if all(not factor.ndim for factor in parts[0].factors):  # a scalar over an array takes one pass as it is
            return self._finish(old, Factors(1.0, (self.b.make(DIVIDE, node.inputs[0], divisor),)))
        scalars, rest = self._split_scalars(parts[0], node)
        return self._finish(old, Factors(scalars.coefficient, (*scalars.factors, self.b.make(DIVIDE, rest, divisor))))


def regroup(graph: Graph, doubtful: set[int] | None) -> Graph:
    """Adds the outputs that another grouping could overflow to `doubtful`. None allows only the user's grouping."""
    regrouper = _Regrouper(graph, tested=bool(doubtful))
    if doubtful is None:
        return graph.rewritten(regrouper.visit_exactly)
    result = graph.rewritten(regrouper.visit)
    doubtful |= downstream(graph, regrouper.risky)
    return result
