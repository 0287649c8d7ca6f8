"""Variables that only some paths assign."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.flow.holes import UNSET, Deferred, Nest
from gradfuse.compiler.tracing.trace import current


class Maybe(Deferred):
    def __init__(self, value: object, assigned: object) -> None:
        self.value, self.assigned = value, assigned

    def resolved(self) -> object:
        trace = current()
        cause = "a variable is read, and the path that these arguments take has given it no value of this kind"
        trace.guard(trace.lift(self.assigned).node, np.True_, cause)
        return self.value


def is_doubtful(value: object) -> bool:
    return value is MISSING or isinstance(value, Maybe)


def as_maybe(value: object) -> Maybe:
    """Of a template too."""
    if isinstance(value, Maybe) or (isinstance(value, Nest) and value.kind is Maybe):
        return value  # type: ignore[return-value]
    return Maybe(UNSET, False) if value is MISSING else Maybe(value, True)


def settled(value: object) -> object:
    """A `Maybe` that is sure after all, as what it is."""
    if isinstance(value, Maybe) and isinstance(value.assigned, bool):
        return value.value if value.assigned else MISSING
    return value
