"""Views as changes of index: where an element of the result lies in the source."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gradfuse.compiler.backends.c.places import Affine, Index, Wrap, plus
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops.indexing import Span
from gradfuse.compiler.ops.moving import At
from gradfuse.compiler.ops.shape import ROLL, TRANSPOSE, inverse
from gradfuse.compiler.ops.windows import WINDOWS

Require: TypeAlias = Callable[[Any, str, Any], None]  # a comparison of sizes that must hold for the C code to be right


def stretched(index: Index, shape: Shape, source: Shape, require: Require) -> Index:
    """The index into an operand that is broadcast to `shape`."""
    found = []
    for part, size, own in zip(index[::-1], shape[::-1], source[::-1]):
        if own != 1:
            require(own, "==", size)
        found.append(Affine() if own == 1 else part)
    return (Affine(),) * (len(source) - len(found)) + tuple(found[::-1])


def _first(span: Span, size: Dim, require: Require) -> Any:
    """Where a slice starts, if it is not empty."""
    for bound in span[:2]:
        if isinstance(bound, sizes.Size):
            require(0, "<=", bound)
    if span.start is None:
        return 0 if span.step > 0 else size - 1
    if type(span.start) is int and span.start < 0:
        return sizes.larger(size + span.start, 0)
    return span.start if span.step > 0 else sizes.smaller(span.start, size - 1)


def sliced(index: Index, items: Any, shape: Shape, positions: Iterator[Affine], require: Require) -> Index:
    """The index into an array of `shape`, from that into its part `items`. `positions` are already in range."""
    parts, found = iter(index), []
    for item, size in zip(items, shape):
        if isinstance(item, Span):
            found.append(next(parts).scaled(item.step).shifted(_first(item, size, require)))
        elif isinstance(item, At):
            start = next(positions)
            found.append(start if item.length is None else start.added(next(parts).scaled(item.step)))
        else:
            position = plus(size, item) if not isinstance(item, sizes.Size) and item < 0 else item
            require(0, "<=", position)
            require(position, "<", size)
            found.append(Affine(position))
    return tuple(found)


def moved(node: Node, index: Index, require: Require) -> Index:
    """The index into the source of a view that is neither a slice nor a reshape."""
    source = node.inputs[0]
    if node.op is TRANSPOSE:
        return tuple(index[axis] for axis in inverse(node.params["axes"]))
    if node.op is ROLL:
        axis = node.params["axis"]
        shift, size = node.params["shift"], node.shape[axis]
        if sizes.is_static((shift, size)):
            shift = (shift + size // 2) % size - size // 2
        wrapped = Affine.of(Wrap(index[axis].shifted(-shift), size))
        return tuple(wrapped if i == axis else part for i, part in enumerate(index))
    if node.op is WINDOWS:
        found = list(index[: source.ndim])
        for axis, within in zip(node.params["axis"], index[source.ndim :]):
            require(0, "<", node.shape[source.ndim + axis])
            found[axis] = found[axis].added(within)
        return tuple(found)
    return stretched(index, node.shape, source.shape, require)
