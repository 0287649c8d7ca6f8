"""Errors of tracing and compiling: the user's line, the cause and a remedy."""

from __future__ import annotations

import re
from typing import Any

from gradfuse.compiler import callee
from gradfuse.compiler.origin import Origin, Within, caller

WAY_ON = "wrap the call in gf.black_box, which takes differences, or in gf.custom_vjp and give its derivative."


class GradfuseError(Exception):
    """Base of every error that gradfuse raises while it traces and compiles."""

    def __init__(self, cause: str, remedy: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy
        self.callee = callee.now() if origin is None else ""  # the public function that the line calls
        self.place(caller() if origin is None else origin)

    def place(self, origin: Origin) -> None:
        self.origin = origin
        if isinstance(origin, Within):
            self.origin, self.callee = origin.outer, origin.call
            self.__notes__ = [f"It arose in {origin.file}:{origin.line}: {origin.text}"]

    def _named_cause(self) -> str:
        """The cause under the name that the user knows, in place of the name of a function which that one calls."""
        last = self.callee.rpartition(".")[2]
        if not last or re.search(rf"(^|\.){re.escape(last)}\b(?!:)", self.cause):
            return self.cause
        return f"{self.callee}: " + re.sub(r"^[a-z_]+: |(?<=^TypeError: )[\w.<>]+\(\) ", "", self.cause)

    def __str__(self) -> str:
        cause = self._named_cause()
        lines = [f"{self.origin.file}:{self.origin.line}: {cause}" if self.origin.file else cause]
        if self.origin.text:
            lines.append(f"    {self.origin.text}")
        if self.remedy:
            lines.append(self.remedy)
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy, self.origin), {"callee": self.callee}


# These also derive from what NumPy would raise, so that the user's own `except` clauses keep their meaning.
class ShapeError(GradfuseError, ValueError):
    """Shapes that do not fit together."""

    def __init__(self, cause: str, remedy: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause, remedy or "Check the shapes of the arguments, or reshape an operand.", origin)


class BadIndexError(GradfuseError, IndexError):
    """An index that is out of range or of the wrong kind."""

    def __init__(self, cause: str, remedy: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause, remedy or "Check the index against the array's shape.", origin)


class BadTypeError(GradfuseError, TypeError):
    """A value of a type that the operation does not take."""


class EscapeError(BadTypeError):
    """A traced value that is handed to code which needs a plain one. NumPy would have raised nothing."""


def unhandled(function: str, what: str) -> GradfuseError:
    """The error for an argument that a supported function does not handle when it is traced."""
    return GradfuseError(
        f"{callee.now() or function} cannot be traced with {what}",
        f"Leave that argument out, or {WAY_ON}",
    )
