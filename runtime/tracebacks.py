"""Tracebacks that show the user's frames, and generated code, without gradfuse's own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from gradfuse.compiler import callee, origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import context

P = ParamSpec("P")
T = TypeVar("T")


def wanted_in_full() -> bool:
    return os.environ.get("GRADFUSE_TRACEBACK", "0") not in ("", "0")


def _shown(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        if not origin.in_library(entry.tb_frame) or "GRADFUSE_FORMAT" in entry.tb_frame.f_globals:
            entries.append(entry)
        entry = entry.tb_next
    return entries


def _linked(entries: list[TracebackType]) -> TracebackType | None:
    first = None
    for entry in reversed(entries):
        first = TracebackType(first, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return first


def _we_caught(error: BaseException) -> bool:
    return error.__traceback__ is not None and origin.in_library(error.__traceback__.tb_frame)


def shorten(error: BaseException) -> None:
    """For an error that is about to leave a public function by a bare `raise`, which adds no frame."""
    if context.ACTIVE.get() is not None:  # the outermost call does it
        return
    # Tracing turns what the user's line raised into a GradfuseError, and the frames belong to that one.
    cause = error.__cause__ if error.__cause__ is not None and _we_caught(error.__cause__) else None
    entries = _shown(error.__traceback__)
    if isinstance(error, GradfuseError):
        error.callee = error.callee or (callee.of_exception(cause) if cause else "")
    elif not entries:  # it is a bug of ours, and its frames are all that there is to go on
        return
    if wanted_in_full():
        return
    if cause is not None:
        entries, cause.__traceback__ = entries + _shown(cause.__traceback__), None
    error.__traceback__, last = _linked(entries), cause or error
    while last.__context__ is not None and _we_caught(last.__context__):  # an attempt that we gave up
        last.__context__ = last.__context__.__context__


def shortened(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function. One that must be quick has the `try` in its own body, where it costs nothing."""

    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            shorten(error)
            raise

    return public
