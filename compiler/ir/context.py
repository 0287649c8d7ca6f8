"""The trace that is being recorded on this thread, as the layers below tracing see it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol


class Recorder(Protocol):
    def apply(self, op: Any, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        """Record a primitive, and return its traced result."""

    def size_value(self, size: Any) -> Any:
        """A symbolic size as a traced Python int."""

    def require_equal(self, a: Any, b: Any) -> bool:
        """Have every call check that two sizes are equal. False if they differ in the example."""


class Symbolic:
    """Base of the objects that stand for run-time values while a function is traced."""

    __slots__ = ()

    def _recorder(self) -> Recorder:
        raise NotImplementedError


ACTIVE: ContextVar[Recorder | None] = ContextVar("gradfuse_trace", default=None)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run the user's code as it would run with no trace active."""
    token = ACTIVE.set(None)
    try:
        yield
    finally:
        ACTIVE.reset(token)
