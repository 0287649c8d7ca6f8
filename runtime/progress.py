"""A line on a terminal that says what a long compile is doing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from gradfuse.compiler.ops.syntax import printable
from gradfuse.compiler.tracing.captured.randomness import PROGRESS_THREAD

QUIET_SECONDS = 1.0  # a shorter compile shows nothing
_REDRAW_SECONDS = 0.1
_USUAL_COLUMNS = 80


class _Line:
    """Drawn by a thread of its own, since one pass or one C build can take many seconds."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self.stages: list[str] = []  # one for each compile that is under way, as one may start another
        self._drawn = 0

    def _draw(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone, which is no reason to stop compiling
            columns = os.get_terminal_size(self.terminal.fileno()).columns or _USUAL_COLUMNS
            text = printable(text)[: columns - 1]  # a line that wraps cannot be overwritten
            self.terminal.write(f"\r{text.ljust(min(self._drawn, columns - 1))}\r")
            self.terminal.flush()
            self._drawn = len(text)

    def _follow(self, name: str, finished: threading.Event) -> None:
        start, wait = time.monotonic(), QUIET_SECONDS
        while not finished.wait(wait):
            for text in self.stages[-1:]:
                self._draw(f"[{time.monotonic() - start:.1f} s] compiling {name}: {text}")
            wait = _REDRAW_SECONDS
        if self._drawn:
            self._draw("")

    @contextlib.contextmanager
    def following(self, name: str) -> Iterator[None]:
        finished = threading.Event()
        thread = threading.Thread(target=self._follow, args=(name, finished), name=PROGRESS_THREAD, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


_LINE: ContextVar[_Line | None] = ContextVar("gradfuse_progress")  # if it is not set, standard error is used


def _line_on(stream: TextIO | None) -> _Line | None:
    with contextlib.suppress(AttributeError, ValueError):  # it is closed, or is only something to write to
        return _Line(stream) if stream is not None and stream.isatty() else None
    return None


@contextlib.contextmanager
def shown_on(stream: TextIO | None) -> Iterator[None]:
    """Show the progress of the compiles in this block, if `stream` is a terminal."""
    token = _LINE.set(_line_on(stream))
    try:
        yield
    finally:
        _LINE.reset(token)


def is_shown() -> bool:
    return _LINE.get(_line_on(sys.stderr)) is not None


@contextlib.contextmanager
def compiling(name: str, first_stage: str) -> Iterator[None]:
    """One compile. The line is erased when it ends, so that a result or an error starts on a clean one."""
    if (line := _LINE.get(_line_on(sys.stderr))) is None:
        yield
        return
    with contextlib.nullcontext() if line.stages else line.following(name):
        token = _LINE.set(line)
        line.stages.append(first_stage)
        try:
            yield
        finally:
            line.stages.pop()
            _LINE.reset(token)


def stage(text: str) -> None:
    if (line := _LINE.get(None)) is not None and line.stages:
        line.stages[-1] = text
