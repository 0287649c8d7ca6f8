"""Python values that depend on the path: a mode such as "on" or "off", or a number that may be None.

They can be assigned and compared as they are. Any other use makes Python decide which they are.
"""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.ops.elementwise import for_ufunc
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


class Deferred:
    """What a variable holds after paths that left it in different states. It matters only if it is read."""

    def resolved(self) -> object:
        raise NotImplementedError


def _decided(value: Array, reason: str) -> int:
    current().staging.reasons.setdefault(origin.caller(), reason)
    return int(value)


class Undecided(Deferred, context.Symbolic):
    """Code that is not routed may find one in a container, and then gets what it stands for."""

    def is_same(self, other: object) -> Array:
        """`self is other`, traced if it can be."""
        raise NotImplementedError

    def is_settled(self) -> bool:
        """Whether this is an arm that has tested which it is."""
        return False

    @property
    def values(self) -> object:
        return self.resolved()

    def __eq__(self, other: object) -> Array:
        return self.is_same(other) if is_label(other) else self.resolved() == other

    def __ne__(self, other: object) -> Array:
        return self.is_same(other) ^ True if is_label(other) else self.resolved() != other

    def __hash__(self) -> int:
        return hash(self.resolved())

    def __bool__(self) -> bool:
        return bool(self.resolved())

    def __repr__(self) -> str:
        return repr(self.resolved())

    def __format__(self, spec: str) -> str:
        return format(self.resolved(), spec)


def is_label(value: object) -> bool:
    """Whether it equals only itself, and nothing in it is traced."""
    if type(value) is str:
        return "<traced" not in value
    return value is None or type(value) is Choice or (isinstance(value, enum.Enum) and type(value).__eq__ is _SAME)


_SAME: Any = object.__eq__


class Choice(Undecided):
    """One of the labels that the trace has met, by its number."""

    def __init__(self, code: Array) -> None:
        self.code = code

    @staticmethod
    def _codes() -> dict[object, int]:
        return current().memo.setdefault(Choice, {})  # type: ignore[no-any-return]

    @classmethod
    def of(cls, label: object) -> Choice:
        codes = cls._codes()
        return label if isinstance(label, Choice) else cls(codes.setdefault(label, len(codes)))

    def is_same(self, other: object) -> Array:
        return self.code == Choice.of(other).code if is_label(other) else self.resolved() is other

    def resolved(self) -> object:
        return list(self._codes())[_decided(self.code, "it uses a string or an Enum that depends on the path")]


class Optional(Undecided):
    """A number, or None."""

    def __init__(self, value: object, absent: Array) -> None:
        self.value, self.absent = value, absent

    def is_same(self, other: object) -> Array:
        return self.absent if other is None else self.resolved() is other

    def is_settled(self) -> bool:
        for node, truth in current().staging.tested if isinstance(self.absent, Tracer) else ():
            while node.op is for_ufunc(np.logical_not):
                node, truth = node.inputs[0], not truth
            if node is self.absent.node and not truth:
                return True
        return False

    def resolved(self) -> object:
        absent = not self.is_settled() and _decided(self.absent, "it uses a number that is None on some paths")
        return None if absent else self.value


def identical(a: object, b: object) -> Array:
    """`a is b`."""
    a, b = (a, b) if isinstance(a, Undecided) else (b, a)
    return a.is_same(b.resolved() if isinstance(b, Optional) else b) if isinstance(a, Undecided) else a is b
