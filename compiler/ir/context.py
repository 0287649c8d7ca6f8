"""The trace that is being recorded on this thread, as the layers below tracing see it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # sizes and ops act on the trace, which makes nodes of them
    from gradfuse.compiler.ir import Array, Graph, Op, Params
    from gradfuse.compiler.ir.sizes import Dim, Size


class Differentiating(Protocol):
    """What a derivative rule may ask of the sweep that runs it."""

    def slopes(self, path: Graph, directions: Sequence[Array]) -> list[list[Array]] | None:
        """For each direction of the path's inputs, the slopes of its outputs. None if an op has no derivative."""

    def when(self, condition: Array, compute: Callable[[], Array | None]) -> Array | None:
        """`compute()`, which is known to be 0 unless `condition` holds, and is skipped then if that can be arranged."""


class Tracing(abc.ABC):
    sweep: Differentiating  # while derivative rules run

    @abc.abstractmethod
    def apply(self, op: Op, operands: Sequence[Array], params: Params) -> Array:
        """Record a primitive, and return its traced result."""

    @abc.abstractmethod
    def call(self, body: Graph, operands: Sequence[Array]) -> list[Array]:
        """Record the nodes of a body, as part of the line or the rule that is running."""

    @abc.abstractmethod
    def size_value(self, size: Size) -> Array:
        """A symbolic size as a traced Python int."""

    @abc.abstractmethod
    def require_equal(self, a: Dim, b: Dim) -> bool:
        """Have every call check that two sizes are equal. False if they differ in the example."""

    def note_copy(self, copy: object, original: object) -> None:  # noqa: B027
        """An object has been made with the settings of another, which may be watched."""


class Symbolic:
    """Base of the objects that stand for run-time values while a function is traced."""

    __slots__ = ()

    def _trace(self) -> Tracing:
        raise NotImplementedError


class Composite(Symbolic):
    """One whose attributes can change. Loops and conditionals follow them, as they do those of the user's objects."""

    __slots__ = ()

    def varies(self) -> bool:
        """Whether it is computed from the arguments."""
        raise NotImplementedError

    def constant(self) -> object:
        """The object that it stands for, if that is the same in every call; else None."""
        raise NotImplementedError

    def returned(self) -> object:
        """A nesting of arrays, from which a call's result is made."""
        raise NotImplementedError


class Disguised(Composite):
    """One that routed code takes for an instance of `kind`, whose methods then run on it."""

    __slots__ = ()
    kind: type

    def member(self, name: str, after: type | None = None) -> Any:
        """The instance's attribute; with `after`, as `super(after, instance)` finds it."""
        raise NotImplementedError


ACTIVE: ContextVar[Tracing | None] = ContextVar("gradfuse_trace", default=None)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run the user's code as it would run with no trace active."""
    token = ACTIVE.set(None)
    try:
        yield
    finally:
        ACTIVE.reset(token)
