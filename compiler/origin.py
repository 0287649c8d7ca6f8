"""Which line of the user's code a node, or an error, comes from."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from types import FrameType, FunctionType
from typing import NamedTuple

_LIBRARIES = frozenset({"gradfuse", "numpy", "scipy", "pandas", "sympy", "jinja2"})
_OURS = os.path.dirname(__file__) + os.sep  # most frames, and quicker to tell
_STDLIB = os.path.dirname(os.__file__) + os.sep


class Origin(NamedTuple):
    """A source line. `backward` marks the statements that differentiate it, and `recomputed` those that repeat it."""

    file: str
    line: int
    text: str
    backward: bool = False
    recomputed: bool = False
    region: int = 0  # which call of a `gf.checkpoint` function it is in, if any

    @property
    def role(self) -> str:
        return "recomputed: " if self.recomputed else "backward of " if self.backward else ""

    @property
    def label(self) -> str:
        """The place without its folder, so that generated source is the same on every machine."""
        return f"{os.path.basename(self.file)}:{self.line}"


NOWHERE = Origin("", 0, "")


@functools.lru_cache(maxsize=4096)
def is_library(module: str, file: str) -> bool:
    """Whether code of this module and file is gradfuse's, NumPy's, SciPy's or Python's rather than the user's."""
    if module.partition(".")[0] in _LIBRARIES or file.startswith("<frozen"):
        return True
    return file.startswith(_STDLIB) and "-packages" not in file


def is_users(function: object) -> bool:
    """Whether this is a plain function of the user's."""
    if not isinstance(function, FunctionType):
        return False
    return not is_library(function.__globals__.get("__name__") or "", function.__code__.co_filename)


def in_library(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__") or "", frame.f_code.co_filename)


def at(file: str, line: int) -> Origin:
    return Origin(file, line, linecache.getline(file, line).strip())


def caller() -> Origin:
    """The innermost line of the user's code on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame.f_code.co_filename.startswith(_OURS) or in_library(frame)):
        frame = frame.f_back
    return NOWHERE if frame is None else at(frame.f_code.co_filename, frame.f_lineno)


def of_exception(error: BaseException) -> Origin:
    """The innermost line of the user's code that an exception passed through."""
    found, entry = NOWHERE, error.__traceback__
    while entry is not None:
        if not in_library(entry.tb_frame):
            found = at(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        entry = entry.tb_next
    return found
