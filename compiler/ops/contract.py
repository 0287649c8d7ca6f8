"""The one primitive behind `matmul`, `dot`, `tensordot` and `einsum`: a sum of products of two operands."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, Axes, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.rows import varies
from gradfuse.compiler.ops.shape import render_reshape, render_transpose

LETTERS = string.ascii_lowercase[8:] + string.ascii_lowercase[:8] + string.ascii_uppercase
_PIECES = 16


def canonical(left: Any, right: Any, result: Any) -> str:
    """The spec for three sequences of labels, lettered in order of appearance so that equal products compare equal."""
    letters = dict(zip(dict.fromkeys([*left, *right]), LETTERS))
    return "{},{}->{}".format(*("".join(letters[label] for label in term) for term in (left, right, result)))


def terms(spec: str) -> tuple[str, str, str]:
    left, right, result = spec.replace("->", ",").split(",")
    return left, right, result


def mirrored_axes(spec: str) -> tuple[int, int] | None:
    """The two axes of the result in which it is symmetric if both operands are one array, as in x.T @ x."""
    left, right, result = terms(spec)
    pairs = [pair for pair in zip(left, right) if pair[0] != pair[1]]
    if len(left) != len(right) or len(pairs) != 1 or pairs[0][0] in right or pairs[0][1] in left:
        return None
    return result.index(pairs[0][0]), result.index(pairs[0][1])


def absorbed(plain: Array, spec: str, a: Array, b: Array, both: bool = False) -> Array:
    """`plain`, which is np.einsum(spec, a, b), mended so that a zero in `a` silences an inf or NaN in `b`.

    With `both`, also the reverse.
    """

    def product(x: Array, y: Array) -> Array:
        return np.array(np.einsum(spec, x, y, optimize=True), copy=None)

    def meet(x: Array, y: Array) -> Array:
        return product(x.astype(np.float32), y.astype(np.float32)) > 0

    result = np.asarray(plain)
    if not np.isnan(np.vdot(*[result.ravel("K")] * 2)):
        return result[()]
    # In pieces along the longest axis, so that the masks and copies take little memory.
    terms = spec.replace("->", ",").split(",")
    lengths = dict(zip(terms[0] + terms[1], np.shape(a) + np.shape(b)))
    longest = max(lengths, key=lengths.__getitem__, default="")
    step = -(-lengths.get(longest, 1) // _PIECES)
    result[...] = 0
    for start in range(0, lengths.get(longest, 1), step):
        cuts = [(*(slice(start, start + step) if c == longest else slice(None) for c in term), ...) for term in terms]
        x, y = np.asarray(a)[cuts[0]], np.asarray(b)[cuts[1]]
        good_x, good_y = np.isfinite(x), np.isfinite(y)
        spoiled = meet(x != 0, ~good_y) | meet(~good_x, (y != 0) | (not both))
        piece = product(np.where(good_x, x, 0), np.where(good_y, y, 0))
        result[cuts[2]] += np.where(spoiled, product(x, y), piece) if spoiled.any() else piece
    return result[()]


class Contract(Op):
    """A two-operand einsum in which no term repeats a label, and every label is in at least two terms."""

    def infer(self, a: Type, b: Type, *, spec: str, both: bool = False) -> Type:
        left, right, result = terms(spec)
        size = dict(zip(left, a.shape))
        for label, other in zip(right, b.shape):
            if not sizes.agree(size.setdefault(label, other), other):
                raise ShapeError(f"shapes {a.shape} and {b.shape} do not line up: {size[label]} is not {other}")
        return Type(tuple(size[label] for label in result), a.dtype)

    def evaluate(self, a: Any, b: Any, *, spec: str) -> Any:
        return np.einsum(spec, a, b, optimize=a.size * b.size > 4096)

    def vjp(self, i: int, g: Array, out: Array, a: Array, b: Array, *, spec: str) -> Array | None:
        left, right, result = terms(spec)
        if a.node is b.node and (axes := mirrored_axes(spec)):  # one product serves for both
            return None if i else CONTRACT(g + np.swapaxes(g, *axes), b, spec=canonical(result, right, left))
        if i == 0:
            return CONTRACT(g, b, spec=canonical(result, right, left))
        return CONTRACT(a, g, spec=canonical(left, result, right))

    def _lengths(self, node: Node) -> dict[str, int]:
        left, right, _ = terms(node.params["spec"])
        return dict(zip(left + right, map(sizes.typical, node.inputs[0].shape + node.inputs[1].shape)))

    def cost(self, node: Node) -> float:
        return (
            super().cost(node)
            + 2 * math.prod(self._lengths(node).values()) * node.dtype.itemsize / tuning.FLOPS_PER_SECOND
        )

    def axes(self, node: Node) -> Axes:
        left, right, result = (tuple(map(ord, term)) for term in terms(node.params["spec"]))
        return Axes((left, right), result)

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        *labels, result = terms(node.params["spec"])
        left, right = ("*" * varies(x, one) + term for x, one, term in zip(inputs, node.inputs, labels))
        return self(*inputs, **node.params | {"spec": canonical(left, right, "*" + result)})

    def render(self, writer: Writer, node: Node, a: str, b: str) -> str:
        spec = node.params["spec"]
        left, right, result = terms(spec)
        size = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape))
        batch = "".join(label for label in result if label in left and label in right)
        inner = "".join(label for label in left if label not in result)
        rows, columns = ("".join(c for c in result if c not in other) for other in (right, left))
        real = node.dtype.kind == "f"
        depth = Type(tuple(size[label] for label in inner), node.dtype).elements
        work = Type(tuple(size.values()), node.dtype).elements
        elsewhere = (
            writer.matmul if work >= tuning.THREADED_PRODUCTS and not batch and sizes.is_static(size.values()) else None
        )

        if real and not result and left == right and not elsewhere:
            return syntax.call("np.vdot", a, b) if len(left) != 1 else syntax.method(a, "dot", b)
        if not inner or node.dtype.kind not in "fc" or (batch and not (rows and columns)) or (elsewhere and not result):
            last = (
                left[-1:] == right[-1:] == inner
                and real
                and (depth >= tuning.LONG_DOT or work < tuning.FEW_PRODUCTS)
                and not elsewhere
            )
            if last and left == right == result + inner:
                return syntax.call("np.vecdot", a, b)
            if not (last and (rows or columns)):
                return syntax.call("np.einsum", f'"{spec}"', a, b)
        if (rows and columns and result.index(columns[0]) < result.index(rows[0])) or (
            not rows and right.endswith(inner) and right != inner
        ):
            a, b, left, right, rows, columns = b, a, right, left, columns, rows

        def shape(groups: list[str]) -> sizes.Shape:
            return tuple(sizes.count(size[c] for c in group) if len(group) != 1 else size[group] for group in groups)

        def arranged(text: str, labels: str, groups: list[str]) -> str:
            order = "".join(groups)
            text = render_transpose(text, tuple(map(labels.index, order)))
            return render_reshape(writer, text, shape(list(order)), shape(groups))

        def matrix(*groups: str) -> list[str]:
            """Without batch axes `@` takes vectors; with them a missing side is an axis of length 1."""
            return [*batch, *(group for group in groups if group or batch)]

        x = arranged(a, left, matrix(rows, inner))
        if rows and not batch and len(inner) > 1 and left == inner + rows:  # merge first: that needs no copy
            x = render_transpose(arranged(a, left, [inner, rows]), (1, 0))
        y = arranged(b, right, matrix(inner, columns))
        text = syntax.call(writer.function(elsewhere), x, y) if elsewhere else syntax.binary(x, "@", y)
        order = batch + rows + columns
        product = render_reshape(writer, text, shape(matrix(rows, columns)), shape(list(order)))
        return render_transpose(product, tuple(map(order.index, result)))


class AbsorbingContract(Contract):
    discards = True

    def scratch(self, node: Node) -> int:
        lengths = self._lengths(node)
        longest = max(lengths, key=lengths.__getitem__, default="")
        parts = zip((*node.inputs, node), terms(node.params["spec"]), (2, 2, 4))
        return sum(copies * x.type.nbytes // (_PIECES // 2 if longest in term else 1) for x, term, copies in parts)

    def evaluate(self, a: Any, b: object, *, spec: str, both: bool = False) -> Any:
        return absorbed(super().evaluate(a, b, spec=spec), spec, a, b, both)

    def vjp(self, i: int, g: Array, out: Array, a: Array, b: Array, *, spec: str, both: bool = False) -> Array:
        left, right, result = terms(spec)
        if i == 0:
            return ABSORBING_CONTRACT(g, b, spec=canonical(result, right, left), both=both)
        return ABSORBING_CONTRACT(a, g, spec=canonical(left, result, right), both=True)

    def render(self, writer: Writer, node: Node, a: str, b: str) -> str:
        both = {"both": "True"} if node.params.get("both") else {}
        plain = super().render(writer, node, a, b)
        return syntax.call(writer.function(absorbed), plain, f'"{node.params["spec"]}"', a, b, **both)


CONTRACT = Contract("contract", bilinear=True)
ABSORBING_CONTRACT = AbsorbingContract("absorbing_contract", plain=CONTRACT)
