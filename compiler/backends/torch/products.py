"""Contractions as matrix products."""

from __future__ import annotations

import functools

from gradfuse.compiler.ir import Node, Writer, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.contract import terms
from gradfuse.compiler.ops.shape import render_transpose

permuted = functools.partial(render_transpose, method="permute")


def reshaped(writer: Writer, x: str, old: sizes.Shape, new: sizes.Shape) -> str:
    return x if old == new else syntax.method(x, "reshape", *(map(writer.literal, new) if new else ["()"]))


def groups(spec: str) -> tuple[str, str, str, str]:
    """The labels of a product's batch, rows, summed axes and columns."""
    left, right, result = terms(spec)
    batch = "".join(label for label in result if label in left and label in right)
    rows, columns = ("".join(label for label in result if label not in other) for other in (right, left))
    return batch, rows, "".join(label for label in left if label not in result), columns


def product(writer: Writer, node: Node, a: str, b: str) -> str:
    left, right, result = terms(node.params["spec"])
    size = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape))
    batch, rows, inner, columns = groups(node.params["spec"])

    def shape(parts: list[str]) -> sizes.Shape:
        return tuple(sizes.count(size[label] for label in part) for part in parts)

    def arranged(x: str, labels: str, parts: list[str]) -> str:
        order = "".join(parts)
        return reshaped(writer, permuted(x, tuple(map(labels.index, order))), shape(list(order)), shape(parts))

    if not inner or (batch and not (rows or columns)):
        x, y = (
            arranged(text, own, [label * (label in own) for label in result + inner])
            for text, own in ((a, left), (b, right))
        )
        terms_ = syntax.binary(x, "*", y)
        return syntax.method(terms_, "sum", writer.literal(tuple(range(-len(inner), 0)))) if inner else terms_
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):
        a, b, left, right, rows, columns = b, a, right, left, columns, rows

    def matrix(*parts: str) -> list[str]:
        """Without batch axes `@` takes vectors; with them a missing side is an axis of length 1."""
        return [*batch, *(part for part in parts if part or batch)]

    def operand(x: str, labels: str, first: str, second: str) -> str:
        if first and second and labels == batch + second + first:  # merging before the transpose needs no copy
            return syntax.operand(arranged(x, labels, matrix(second, first))) + ".mT"
        return arranged(x, labels, matrix(first, second))

    order = batch + rows + columns
    text: str = syntax.binary(operand(a, left, rows, inner), "@", operand(b, right, inner, columns))
    text = reshaped(writer, text, shape(matrix(rows, columns)), shape(list(order)))
    return permuted(text, tuple(map(order.index, result)))
