"""A forked child has one thread, so whatever the others held would stay held. This frees it."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

_MOST_SECONDS = 30  # of waiting for an import, which could itself be waiting for the thread that forks
_POLL_SECONDS = 0.005

_LOCKING: weakref.WeakSet[Locking] = weakref.WeakSet()
_PAUSING: set[int] = set()  # the threads that are to turn the collector on again


class Locking:
    """An object with a lock, of which a forked child gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _LOCKING.add(self)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    _PAUSING.add(thread := threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _PAUSING.discard(thread)


def _is_importing(innermost: FrameType) -> bool:
    """Whether a thread is in an import that gradfuse, or a function that it traces, has begun."""
    importing = False
    for frame, _ in traceback.walk_stack(innermost):
        importing |= frame.f_code.co_filename.startswith("<frozen importlib")
        if importing and str(frame.f_globals.get("__name__")).startswith("gradfuse."):
            return True
    return False


def _await_imports() -> None:
    """A child could neither finish half a module nor get its lock, and a compile imports SymPy and SciPy as it goes."""
    own, deadline = threading.get_ident(), time.monotonic() + _MOST_SECONDS
    while any(thread != own and _is_importing(frame) for thread, frame in sys._current_frames().items()):
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


def _cached_properties() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        for cls in vars(module).values() if name.startswith("gradfuse.") and module else ():
            if isinstance(cls, type):
                yield from (member for member in vars(cls).values() if isinstance(member, functools.cached_property))


def _free_in_child() -> None:
    for owner in _LOCKING:
        owner._lock = threading.RLock()
    if others := _PAUSING - {threading.get_ident()}:
        _PAUSING.difference_update(others)
        gc.enable()
    if sys.version_info < (3, 12):  # where a cached property has one lock for all instances
        for member in _cached_properties():
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_await_imports, after_in_child=_free_in_child)
