"""What each element of an op's result depends on: a rule for each class of op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.autodiff.sparsity.dependence import NOTHING, Dependence
from gradfuse.compiler.ir import Array, Axes, Node, Op, Params
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.cumulative import CUMPROD, CUMSUM
from gradfuse.compiler.ops.elementwise import WHERE
from gradfuse.compiler.ops.filters import correlation
from gradfuse.compiler.ops.indexing import GATHER, PUT_SLICE, SCATTER, SLICE, Span, as_key
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.sparse import SPARSE_PRODUCT
from gradfuse.compiler.ops.line_convolution import CONVOLVE_LINES
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, keeps_axis, placed
from gradfuse.compiler.ops.reduce import SUM, Reduce
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, CONTIGUOUS, RESHAPE, ROLL, STACK, TRANSPOSE
from gradfuse.compiler.ops.windows import OVERLAP_ADD, WINDOWS

_MOVERS = frozenset({BROADCAST, CONCATENATE, CONTIGUOUS, RESHAPE, ROLL, SLICE, STACK, TRANSPOSE, WINDOWS})
_MOST_LINKS = 10**8  # past which a filter is taken to be dense
_READS = frozenset({GATHER, SLICE_AT})


class Step(NamedTuple):
    """A node as it is being followed. An axis whose length only a call knows has length 1, and stands for all."""

    elements: Dependence
    node: Node
    params: Params
    shape: tuple[int, ...]
    inputs: Sequence[Array]  # the numbers of their elements
    known: Callable[[int], Array | None]  # an input's value, on which the pattern then relies
    zeros: Callable[[int], Array | None]  # where an input is sure to be 0, if that is worth relying on


Rule = Callable[[Step], Array | None]  # None leaves it to `roughly`


def spread(step: Step, x: Array, labels: Sequence[int | None], result: Sequence[int | None]) -> Array:
    """An input's share in the result: all of it, along the axes that the result lacks."""
    kept = [label for label in labels if label is not None and label in result]
    whole = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    x = (
        step.elements.gathered(x, whole)
        .squeeze(whole)
        .transpose([kept.index(label) for label in result if label in kept])
    )
    return x[tuple(slice(None) if label in kept else None for label in result)]


def _index_axes(node: Node) -> Axes:
    """Those of a read or a write at positions that are not known."""
    array, part = (node.inputs[0], node) if not node.op.updates else (node, node.inputs[1])
    if node.op in (GATHER, SCATTER):
        positions, first = node.inputs[1 + node.op.updates :], node.params["axis"]
        whole = tuple(None if 0 <= axis - first < len(positions) else axis for axis in range(array.ndim))
        inner = (*whole[:first], *[None] * max(x.ndim for x in positions), *whole[first + len(positions) :])
    else:
        index = node.params["index"]
        whole = tuple(axis if isinstance(item, Span) and item == Span() else None for axis, item in enumerate(index))
        inner = tuple(label for label, item in zip(whole, index) if keeps_axis(item))
    if not node.op.updates:
        return Axes((whole,), inner)
    return Axes((tuple(range(array.ndim)), inner[len(inner) - part.ndim :]), tuple(range(array.ndim)))


def _axes(node: Node, ndim: int) -> Axes | None:
    if node.op in _READS or node.op.updates:
        return _index_axes(node)
    if isinstance(node.op, Reduce):
        return SUM.axes(node)
    if isinstance(node.op, Kernel) and (node.type.parts or node.op.axes(node) is None):  # it maps over leading axes
        leading = min(ndim, *(x.ndim - core for x, core in zip(node.inputs, node.op.core)))
        same = (
            len(node.op.core) == len(node.inputs) and len({x.ndim - n for x, n in zip(node.inputs, node.op.core)}) == 1
        )

        def labels(count: int) -> tuple[int | None, ...]:
            return tuple(axis if same and axis < leading else None for axis in range(count))

        return Axes(tuple(labels(x.ndim) for x in node.inputs), labels(ndim))
    return None if node.type.parts else node.op.axes(node)


def roughly(step: Step) -> Array:
    """By how the op's axes correspond. If nothing is known of those, everything depends on everything."""
    axes, result = _axes(step.node, len(step.shape)), np.int64(NOTHING)
    for i, x in enumerate(step.inputs):
        if x.any():
            labels = (axes.inputs[i], axes.result) if axes else ((None,) * x.ndim, (None,) * len(step.shape))
            result = step.elements.united(result, spread(step, np.asarray(x), *labels) if x.ndim else x)
    return np.broadcast_to(result, step.shape) if step.shape else np.int64(result)


def _positions(step: Step, first: int) -> list[Array] | None:
    found = [step.known(i) for i in range(first, len(step.inputs))]
    return None if any(x is None for x in found) else found


def _moved(step: Step) -> Array:
    return step.node.op.evaluate(*step.inputs, **step.params)


def _read(step: Step) -> Array | None:
    positions = _positions(step, 1)
    return None if positions is None else step.node.op.evaluate(step.inputs[0], *positions, **step.params)


def _written(step: Step) -> Array | None:
    """It changes the first input, which is its own."""
    (x, value), op, elements = step.inputs[:2], step.node.op, step.elements
    if (positions := _positions(step, 2)) is None:
        return None
    x, whole = np.asarray(x), (slice(None),) * step.params.get("axis", 0)
    key = (*whole, *positions) if op is SCATTER else as_key(placed(step.params["index"], positions))
    if not step.params["add"]:
        x[key] = value
    elif op is SCATTER:  # a place may repeat, and then keeps one of the numbers that it is given
        before = x[key]
        x[key] = elements.new(before.shape)
        elements.link(x[key], before)
        elements.link(x[key], value)
    else:
        x[key] = elements.united(x[key], value)
    return x


def _selected(step: Step) -> Array | None:
    unless = step.zeros(0)
    return None if unless is None else np.broadcast_to(np.where(unless, step.inputs[2], step.inputs[1]), step.shape)


def _multiplied(step: Step) -> Array | None:
    for i in range(2):
        if not step.inputs[i].any() and (zeros := step.zeros(i)) is not None and zeros.any():
            return np.where(zeros, NOTHING, step.inputs[1 - i])
    return None


def _contracted(step: Step) -> Array | None:
    """With a known operand, each of its entries other than 0 ties some elements of the other to some of the result."""
    *operands, result = terms(step.params["spec"])
    for i in range(2):
        if not step.inputs[i].any() and (zeros := step.zeros(i)) is not None and zeros.any() and zeros.ndim:
            other, places = step.inputs[1 - i], dict(zip(operands[i], np.nonzero(~zeros)))
            free = [label for label in operands[1 - i] if label not in places]
            ranges = np.ix_(np.arange(1), *(np.arange(other.shape[operands[1 - i].index(label)]) for label in free))
            index = {label: at[(..., *[None] * len(free))] for label, at in places.items()} | dict(
                zip(free, ranges[1:])
            )
            new = step.elements.new(step.shape)
            step.elements.link(new[tuple(map(index.get, result))], other[tuple(map(index.get, operands[1 - i]))])
            return new
    return None


def _sparse_product(step: Step) -> Array | None:
    indices, starts, x = step.known(1), step.known(2), step.inputs[3]
    if indices is None or starts is None or x.ndim != 2:
        return None
    rows, new = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), step.elements.new(step.shape)
    written, read = (indices, rows) if step.params["transposed"] else (rows, indices)
    step.elements.link(new[written], x[read])
    return new


def _correlated(step: Step) -> Array | None:
    """Each element reads its window of the first input, and the taps."""
    (x, taps), rank, zeros = step.inputs, step.params.get("rank", 1), step.zeros(1)
    shape, axes = taps.shape[-rank:], tuple(range(-rank, 0))
    if math.prod(step.shape) * math.prod(shape) > _MOST_LINKS or 0 in (*step.shape, *shape):
        return None
    if step.params.get("mode") == "full":
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (shape[0] - 1,) * 2], constant_values=NOTHING)
    windows, new = WINDOWS.evaluate(x, window_shape=shape, axis=axes), step.elements.new(step.shape)
    if zeros is not None and not taps.any():
        zeros = zeros[..., ::-1] if step.node.op is CONVOLVE_LINES else zeros
        windows = np.where(np.expand_dims(zeros, tuple(range(-2 * rank, -rank))), NOTHING, windows)
    step.elements.link(np.expand_dims(new, axes), windows)
    step.elements.link(new, step.elements.gathered(taps, tuple(range(taps.ndim - rank, taps.ndim))))
    return new


def _running(step: Step) -> Array:
    new = step.elements.new(step.shape)
    step.elements.link(new, step.inputs[0])
    step.elements.link(new[..., 1:], new[..., :-1])
    return new


def _overlapped(step: Step) -> Array:
    new, axis = step.elements.new(step.shape), step.params["axis"]
    step.elements.link(WINDOWS.evaluate(new, window_shape=step.inputs[0].shape[-1:], axis=(axis,)), step.inputs[0])
    return new


RULES: dict[Op, Rule] = {
    **dict.fromkeys(_MOVERS, _moved),
    **dict.fromkeys(_READS, _read),
    **dict.fromkeys((PUT_SLICE, PUT_AT, SCATTER), _written),
    **dict.fromkeys((CUMSUM, CUMPROD), _running),
    **dict.fromkeys((CONVOLVE_LINES, *map(correlation, range(1, 5))), _correlated),
    WHERE: _selected,
    SPARSE_PRODUCT: _sparse_product,
    OVERLAP_ADD: _overlapped,
}


@functools.cache
def rule_of(op: Op) -> Rule | None:
    if isinstance(op, Contract):
        return _contracted
    return _multiplied if op.name in ("multiply", "absorbing_multiply") else RULES.get(op)
