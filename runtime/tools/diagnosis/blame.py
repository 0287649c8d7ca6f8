"""Which cause each inf or NaN in an op's result has, given those of its inputs.

A value's *blame* is an integer array of its shape, or None if all is finite. It holds 0 for a finite element, and
otherwise the number of its cause. Numbers rise with time, and those of arguments and constants are odd.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.indexing import GATHER
from gradfuse.compiler.ops.shape import CONCATENATE, ROLL, STACK

NEW = -1  # the op made this element from finite ones
_MOST_TRIALS = 16  # causes that are told apart in one op; later ones count as the next
_STAND_INS = 0.625, 1.625, -0.625  # for non-finite elements: most domains hold one of these
_LATE = 1 << 48

Blame = Any
Evaluate = Callable[[Sequence[Any]], Any]


def non_finite(value: object) -> Any:
    """A mask of the infs and NaNs, or None if there are none."""
    if type(value) is np.float64:  # a long loop is mostly such scalars
        return None if math.isfinite(value) else np.True_
    array = np.asarray(value)
    if array.dtype.kind not in "fc":
        return None
    finite = np.isfinite(array)
    return None if finite.all() else ~finite


def _earlier(a: Blame, b: Blame) -> Blame:
    return np.where((a == 0) | ((b != 0) & (b < a)), b, a)


def _likeliest(causes: Sequence[Any]) -> Any:
    """For causes that do harm only together. An inf that was given, such as a mask, is more often meant."""
    ranks = [np.where(cause == 0, 2 * _LATE, cause + cause % 2 * _LATE) for cause in causes]
    return np.minimum.reduce(np.broadcast_arrays(*ranks)) % _LATE


def _healed(value: Any, where: Any, stand_in: float) -> Any:
    return np.where(where, np.asarray(stand_in, np.asarray(value).dtype), value)[()]


def _recurs(result: Any, evaluate: Evaluate, inputs: Sequence[Any], heal: Sequence[Any], stand_in: float) -> Any:
    """Where the result has its inf or NaN even if the elements in `heal` are made finite."""
    try:
        trial = evaluate([x if where is None else _healed(x, where, stand_in) for x, where in zip(inputs, heal)])
    except Exception:  # a factorisation or the user's call-back may refuse these values, which then show nothing
        return np.False_
    if np.shape(trial) != np.shape(result):
        return np.False_
    return ~np.isfinite(trial) & (np.isnan(trial) == np.isnan(result))


def _elementwise(result: object, evaluate: Evaluate, inputs: Sequence[Any], blames: Sequence[Blame]) -> Blame:
    dirty = {i: blame for i, blame in enumerate(blames) if blame is not None}
    first, *rest = dirty.values()
    if all(np.array_equal(first, other) for other in rest):
        return first
    found = np.int64(0)
    for i, blame in dirty.items():
        others = [None if j == i or other is None else other != 0 for j, other in enumerate(blames)]
        alone = _recurs(result, evaluate, inputs, others, _STAND_INS[0])
        found = _earlier(found, np.where(alone, blame, 0))
    return np.where(found == 0, _likeliest(list(dirty.values())), found)


def _moved(evaluate: Evaluate, inputs: Sequence[Any], blames: Sequence[Blame]) -> Blame:
    """An op that only moves elements moves their blame in the same way."""
    numbers = [
        x if np.asarray(x).dtype.kind not in "fc" else np.zeros(np.shape(x)) if blame is None else np.float64(1) * blame
        for x, blame in zip(inputs, blames)
    ]
    return np.asarray(evaluate(numbers)).astype(np.int64)


def _by_trial(result: Any, bad: Any, evaluate: Evaluate, inputs: Sequence[Any], blames: Sequence[Blame]) -> Blame:
    """Any op can be run again with one cause at a time, so none needs a rule of its own."""

    def recurs(cause: int, stand_in: float = _STAND_INS[0]) -> Any:
        heal = [None if blame is None else (blame != 0) & (blame != cause) for blame in blames]
        return _recurs(result, evaluate, inputs, heal, stand_in)

    new = bad
    for stand_in in _STAND_INS:
        new = new & recurs(0, stand_in) if new.any() else new
    if (overflowed := new & np.isinf(result)).any():  # a NaN shows whether it also had an inf among its inputs
        new = new & (~overflowed | recurs(0, math.nan))
    found = np.where(new, NEW, 0)
    causes = np.unique(np.concatenate([np.asarray(blame)[blame != 0] for blame in blames if blame is not None]))
    for cause in causes[:_MOST_TRIALS] if len(causes) > 1 else ():
        if not (unexplained := bad & (found == 0)).any():
            return found
        found = np.where(unexplained & recurs(cause), cause, found)
    rest = causes[_MOST_TRIALS] if len(causes) > _MOST_TRIALS else _likeliest(list(causes))
    return np.where(found == 0, rest, found)


def of_result(node: Node, result: object, evaluate: Evaluate, inputs: Sequence[Any], blames: Sequence[Blame]) -> Blame:
    """The blame of one result of `node`, which `evaluate` gives from `inputs`; `NEW` where the op is the cause."""
    if (bad := non_finite(result)) is None:
        return None
    op = node.op
    if not node.ndim and isinstance(op, Elementwise) and len(causes := {int(x) for x in blames if x is not None}) == 1:
        return np.int64(causes.pop())
    if all(blame is None for blame in blames):
        found = 0
    elif isinstance(op, Elementwise):
        found = _elementwise(result, evaluate, inputs, blames)
    elif op.view or op in (GATHER, CONCATENATE, STACK, ROLL) or (op.updates and node.params.get("add") is False):
        found = _moved(evaluate, inputs, blames)
    else:
        found = _by_trial(result, bad, evaluate, inputs, blames)
    return np.where(bad, np.where(found == 0, NEW, found), 0)


def earliest(blames: Sequence[Blame]) -> int:
    """The first cause in any of them, or 0."""
    return min((int(np.asarray(blame)[blame != 0].min()) for blame in blames if np.any(blame)), default=0)
