"""`in`, a dict's items and `bisect`, for a traced number, with no decision in Python."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow import lists
from gradfuse.compiler.tracing.flow.deferred import Undecided, is_label
from gradfuse.compiler.tracing.flow.holes import hole_of
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def is_number(value: object) -> bool:
    return not isinstance(value, sizes.Size) and (hole := hole_of(value)) is not None and not hole.shape


def contains(holder: Any, value: object) -> object:
    """`value in holder`, as anything with that truth. None if it is for Python to say."""
    if isinstance(value, Undecided):
        if type(holder) in (tuple, list, set, frozenset, dict) and holder and all(map(is_label, holder)):
            return functools.reduce(operator.or_, map(value.is_same, holder))
        return None
    if not current().staging.enabled or not is_number(value):
        return None
    if isinstance(holder, lists.TracedList) or type(holder) is Tracer:
        return np.any(asarray(holder) == value)
    if type(value) is not Tracer:
        return None
    if type(holder) is range and holder:
        low, high = sorted((holder[0], holder[-1]))
        return (value >= low) & (value <= high) & ((value - low) % holder.step == 0)
    if type(holder) is np.ndarray and holder.dtype.kind in "biuf":
        return np.any(value == holder)
    if type(holder) not in (tuple, list, set, frozenset, dict) or not all(map(is_number, holder)):
        return None
    if len(holder) > 4 and lists.is_plain(list(holder)):
        return np.any(value == np.array(list(holder)))
    return functools.reduce(operator.or_, [value == item for item in holder] or [False])


def is_by_label(table: Any) -> bool:
    """Whether this is a dict from labels to numbers."""
    return type(table) is dict and bool(table) and all(map(is_label, table)) and all(map(is_number, table.values()))


def read(table: dict[Any, object], key: Array) -> object:
    """An item of a dict with whole numbers for keys."""
    if not table or not all(isinstance(known, int | np.integer) for known in table):
        raise Unstageable("it looks up a number that differs from step to step in a dict with other keys")
    keys, trace = np.array(sorted(table)), current()
    dense = keys[-1] - keys[0] == len(keys) - 1
    position = np.clip(key - int(keys[0]) if dense else np.searchsorted(keys, key), 0, len(keys) - 1)
    trace.guard((trace.lift(keys)[position] == key).node, True, "a key is not in the dict")
    return lists.read([table[known] for known in keys.tolist()], position)
