"""Reads and writes of parts of tensors. A position that is on the device is never read back from it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradfuse.compiler.backends.numpy.expressions import Expressions
from gradfuse.compiler.backends.torch import kernels
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import value_of
from gradfuse.compiler.ops.indexing import Span
from gradfuse.compiler.ops.moving import At, keeps_axis, moving_shape

_WHOLE = "", "", ""


class _Key:
    """A subscript. Each axis whose position is on the device is taken whole, and listed with the places to pick."""

    def __init__(self, w: Expressions, node: Node, positions: Sequence[Node]) -> None:
        literal, rest = w.scope.literal, iter(positions)
        self.items: list[str | tuple[str, str, str]] = []
        axes, picks = [], []
        for item in node.params["index"]:
            if isinstance(item, Span):
                start, stop = ("" if bound is None else literal(bound) for bound in item[:2])
                self.items.append((start, stop, str(item.step) * (item.step != 1)))
            elif not isinstance(item, At):
                self.items.append(literal(item))
            elif not w.is_python(position := next(rest)):
                axes.append(sum(isinstance(other, tuple) for other in self.items))
                reach = "" if item.length is None else literal(item.length * item.step)
                steps = syntax.call("torch.arange", "0", reach, str(item.step), device="_DEVICE")
                start = _whole_numbers(w, position)
                picks.append(start if item.length is None else syntax.binary(start, "+", steps))
                self.items.append(_WHOLE)
            elif item.length is None:
                self.items.append(w.read(position, weak=True))
            else:
                start, reach = w.read(position, weak=True), w.scope.length(item.length * item.step)
                self.items.append((start, syntax.binary(start, "+", reach), str(item.step) * (item.step != 1)))
        self.picks = [literal(tuple(axes)), syntax.tuple_of(picks)] if axes else []
        self.reverses = any(keeps_axis(item) and item.step < 0 for item in node.params["index"])

    def of(self, x: str) -> str:
        items = [item if isinstance(item, str) else ":".join(item[: 2 + bool(item[2])]) for item in self.items]
        return x if set(items) <= {":"} else syntax.subscript(x, *items)

    def objects(self) -> list[str]:
        return [x if isinstance(x, str) else syntax.call("slice", *(part or "None" for part in x)) for x in self.items]


def _whole_numbers(w: Expressions, index: Node) -> str:
    """PyTorch would take bytes for a mask."""
    return w.read(index) if index.dtype == np.int64 else syntax.method(w.read(index), "long")


def read_slice(w: Expressions, node: Node) -> str:
    key, x = _Key(w, node, node.inputs[1:]), w.read(node.inputs[0])
    x = syntax.call(w.scope.function(kernels.reversed_part), x, *key.objects()) if key.reverses else key.of(x)
    return (
        syntax.call(w.scope.function(kernels.take_at), x, *key.picks, w.scope.literal(node.shape)) if key.picks else x
    )


def write_slice(w: Expressions, node: Node, target: str, value: str) -> list[str]:
    key, add, function = _Key(w, node, node.inputs[2:]), node.params["add"], w.scope.function
    if not key.picks:
        if key.reverses:
            return [syntax.call(function(kernels.put_reversed), target, value, str(add), *key.objects())]
        return [syntax.method(key.of(target), "add_" if add else "copy_", value)]
    value = syntax.method(value, "expand", w.scope.literal(moving_shape(node.shape, node.params["index"])))
    if not key.reverses:
        return [syntax.call(function(kernels.place_at), key.of(target), *key.picks, value, str(add))]
    return [
        f"_part = {syntax.call(function(kernels.reversed_part), target, *key.objects())}",
        syntax.call(function(kernels.place_at), "_part", *key.picks, value, str(add)),
        syntax.call(function(kernels.put_reversed), target, "_part", "False", *key.objects()),
    ]


def _indices(w: Expressions, indices: Sequence[Node]) -> list[str]:
    """Each with an axis, as PyTorch would wait for the value of one that has none."""
    return [_whole_numbers(w, x) if x.ndim else syntax.subscript(_whole_numbers(w, x), "None") for x in indices]


def gather(w: Expressions, node: Node) -> str:
    (x, *indices), axis = node.inputs, node.params["axis"]
    picked = syntax.subscript(w.read(x), *[":"] * axis, *_indices(w, indices))
    return picked if any(index.ndim for index in indices) else syntax.method(picked, "squeeze", str(axis))


def scatter(w: Expressions, node: Node, target: str, value: str) -> list[str]:
    (_, given, *indices), axis, add = node.inputs, node.params["axis"], node.params["add"]
    is_single = not any(index.ndim for index in indices)
    if is_single and given.ndim > (after := node.ndim - axis - len(indices)):
        value = syntax.method(value, "unsqueeze", str(-1 - after))
    known = value_of(indices[0]) if len(indices) == 1 else None
    distinct = known is not None and np.min(known, initial=0) >= 0 and np.unique(known).size == known.size
    repeats = not (add or is_single or distinct or not given.ndim)
    options = str(axis), syntax.tuple_of(_indices(w, indices)), f"add={add}", f"repeats={repeats}"
    return [syntax.call(w.scope.function(kernels.scatter_into), target, value, *options)]
