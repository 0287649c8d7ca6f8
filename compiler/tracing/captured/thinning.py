"""Which of a trace's reads each call must check. An installed package makes thousands that are its own affair.

Its settings are followed, and so is all that the user's own code reads. Its code, registries and caches are not.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.origin import is_installed
from gradfuse.compiler.tracing.captured.kept import MISSING

_CODE = (
    types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.CodeType, types.ModuleType, type, np.ufunc,
    property, type(np.sum),
)  # fmt: skip
_OF_CODE = ".__code__", ".__defaults__", ".__kwdefaults__"


@dataclass
class Read:
    parent: int  # the read that gave the holder; -1 for a root
    get: Callable[[Any], Any]
    holds: Callable[[Any], bool]
    path: tuple[Hashable, ...]
    label: str
    alias: int = -1  # an earlier read that must give this very object
    theirs: bool = False  # only an installed package's code has made it
    broad: bool = False  # it was made only because all of its holder is compared
    same: object = ...  # a value that is known to pass, whatever is done to it

    def fails(self, values: Sequence[object]) -> bool:
        try:
            value = self.get(values[self.parent])
            return not self.holds(value) or (self.alias >= 0 and value is not values[self.alias])
        except (LookupError, AttributeError, ValueError, TypeError):
            return True


def _is_namespace(value: object) -> bool:
    return isinstance(value, type | types.ModuleType | types.CellType) or (type(value) is dict and "__spec__" in value)


def _is_data(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy")


def _is_private(read: Read, holder: object) -> bool:
    return str(read.path[-1]).startswith("._") and is_installed(type(holder).__module__)


def needed(reads: Sequence[Read], values: Sequence[Any], inputs: Sequence[int]) -> tuple[list[int], set[int]]:
    """The positions of the reads to check, and of those among them whose values can be taken as they are."""
    broad, has_data = [0] * len(reads), list(map(_is_data, values))
    for position, read in reversed(list(enumerate(reads))):
        if read.parent >= 0:
            broad[read.parent] += broad[position] + read.broad
            has_data[read.parent] |= has_data[position]
    fixed, crowded, gone = set[int](), set[int](), set[int]()
    for position, (read, value) in enumerate(zip(reads, values)):
        if read.parent < 0:
            fixed |= set() if isinstance(read.path[0], tuple) else {position}  # an argument is found in each call
            continue
        holder = values[read.parent]
        is_global = read.theirs and _is_namespace(holder)
        is_theirs = read.theirs or is_installed(type(holder).__module__)
        is_own = is_global or (_is_private(read, holder) and not has_data[position])
        is_table = (
            is_theirs and type(value) is dict and not has_data[position] and is_installed(type(holder).__module__)
        )
        if read.parent in crowded or (is_own and broad[position] > tuning.LARGEST_SETTING):
            crowded.add(position)
        elif is_table and len(value) > tuning.LARGEST_TABLE:
            crowded.add(position)
            read.holds = functools.partial(operator.is_, value)
        is_code = read.path[-1] in _OF_CODE and (read.theirs or is_installed(getattr(holder, "__module__", "")))
        if read.parent in gone or (read.broad and read.parent in crowded) or is_code:
            gone.add(position)
        elif is_global and (value is MISSING or _is_code(value)):
            (gone if type(value) in (tuple, frozenset) else fixed).add(position)
        elif is_theirs and _is_method(value, holder):
            gone.add(position)
        elif is_theirs and not (_is_data(holder) or is_state(read.path[-1], value, holder)) and read.fails(values):
            gone.add(position)  # the trace itself has filled a cache here
    wanted = {*inputs, *(set(range(len(reads))) - fixed - gone)}
    for position in reversed(range(len(reads))):
        if position in wanted and position not in fixed and reads[position].parent >= 0:
            wanted.add(reads[position].parent)
    return sorted(wanted), fixed & wanted


def is_machinery(read: Read, values: Sequence[object]) -> bool:
    """Whether it is a private global that only its package reads, such as a parser."""
    return read.theirs and read.parent >= 0 and _is_namespace(values[read.parent]) and "_" in str(read.path[-1])[:3]


def is_state(key: object, value: object, holder: object) -> bool:
    """Whether a value that a package has changed may go into its results. A private global counts its objects."""
    is_counter = _is_namespace(holder) and type(value) is int and "_" in str(key)[:3]
    return isinstance(value, int | float | np.number | np.ndarray) and not is_counter


def _is_code(value: object) -> bool:
    return all(map(_is_code, value)) if type(value) in (tuple, frozenset) else isinstance(value, _CODE)  # type: ignore[call-overload]


def _is_method(value: object, holder: object) -> bool:
    """Whether this is what the holder's class gives, which is checked already."""
    return (
        isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
        and value.__self__ is holder
    )
