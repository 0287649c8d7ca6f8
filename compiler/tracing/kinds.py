"""A scalar argument is a Python number, a NumPy scalar or a 0-d array. This finds out whether a trace relies on which.

A traced array's `weak`, `counts` and `scalar` are `Assumed` where they follow from the kind of an example. Asking for
the truth of one is relying on it, so code that knows nothing of this is safe. Code for which the answer seldom
matters uses `peek` and `outcome`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from gradfuse.compiler.ir import DType

T = TypeVar("T")

_PYTHON_NUMBERS: dict[type, type] = {np.float64: float, np.complex128: complex}


class Assumed:
    """A truth that holds for the examples. One with no `sources` is an argument's own."""

    __slots__ = ("relied_on", "sources", "value")

    def __init__(self, value: bool, sources: frozenset[Assumed] | None = None) -> None:
        self.value, self.sources, self.relied_on = value, sources, False

    def __bool__(self) -> bool:
        self.rely()
        return self.value

    def rely(self) -> None:
        for source in self.sources or (self,):
            source.relied_on = True


Flag: TypeAlias = bool | Assumed


def peek(flag: Flag) -> bool:
    return flag.value if isinstance(flag, Assumed) else flag


def rely(*flags: Flag) -> None:
    for flag in flags:
        bool(flag)


def following(value: bool, flags: Iterable[Flag]) -> Flag:
    """A truth that other kinds of argument might change, if they change any of `flags`."""
    sources = frozenset(source for flag in flags if isinstance(flag, Assumed) for source in flag.sources or (flag,))
    return Assumed(value, sources) if sources else value


def alike(a: Flag, b: Flag) -> bool:
    """Whether two flags have one value, and follow from the same arguments."""
    if isinstance(a, Assumed) and isinstance(b, Assumed):
        return a.value == b.value and (a.sources or {a}) == (b.sources or {b})
    return a is b


def every(flags: Sequence[Flag]) -> Flag:
    """`all`, relying on none."""
    return all(flag is not False for flag in flags) and following(all(map(peek, flags)), flags)


def extremes(flags: Sequence[Flag]) -> list[list[bool]]:
    """The flags with each assumed one true, and with each false."""
    return [[other if isinstance(flag, Assumed) else flag for flag in flags] for other in (True, False)]


def outcome(function: Callable[..., T], *flags: Flag) -> T:
    """`function(*flags)`, relying on them only if they change it. It must change one way as more of them hold."""
    if Assumed in map(type, flags):
        one, other = (function(*extreme) for extreme in extremes(flags))
        if one == other:
            return one
    return function(*map(bool, flags))


def kind_of(value: object) -> type:
    """What tells the three kinds apart, given the dtype."""
    return (
        np.ndarray if isinstance(value, np.ndarray) else type(value) if type(value) in (float, complex) else np.generic
    )


def assume(kind: type, dtype: DType) -> tuple[Flag, Flag]:
    """`weak` and `scalar` for a scalar argument."""
    return dtype.type in _PYTHON_NUMBERS and Assumed(kind in (float, complex)), Assumed(kind is not np.ndarray)


def served(weak: Flag, scalar: Flag, dtype: DType) -> tuple[type, ...]:
    """The types of scalar that a finished trace holds for; none are listed if it holds for all."""
    kinds = {dtype.type: (False, True), np.ndarray: (False, False)}
    if dtype.type in _PYTHON_NUMBERS:
        kinds = {_PYTHON_NUMBERS[dtype.type]: (True, True), **kinds}
    relied = [(i, flag.value) for i, flag in enumerate((weak, scalar)) if isinstance(flag, Assumed) and flag.relied_on]
    return tuple(kind for kind, flags in kinds.items() if relied and all(flags[i] == value for i, value in relied))
