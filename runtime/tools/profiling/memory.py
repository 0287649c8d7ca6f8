"""The most memory that one call holds."""

from __future__ import annotations

import os
import select
import signal
import sys
import tracemalloc
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.tracing import trees


def _measure(call: Callable[[], Any]) -> int:
    before = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    return max(peak - before - sum(np.asarray(leaf).nbytes for leaf in trees.flatten(result)[0]), 0)


def _in_child(call: Callable[[], Any], timeout: float) -> int | None:
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as answers, open(writer, "wb", buffering=0) as answer:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a deadlock: see `timeout`
            child = os.fork()
        if child == 0:
            try:
                sys.settrace(None)
                answer.write(str(_measure(call)).encode())
            finally:
                os._exit(0)
        try:
            answer.close()
            text = answers.read(64) if select.select([answers], [], [], timeout)[0] else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return int(text) if text else None


def peak_bytes(call: Callable[[], Any], timeout: float) -> int | None:
    """What `call` holds at once, less its results. None if that cannot be measured without spoiling the user's figures.

    A process has one tracemalloc, with one peak. If the user has started it, a forked copy takes the measurement.
    """
    if tracemalloc.is_tracing():
        try:
            return _in_child(call, timeout) if hasattr(os, "fork") else None
        except OSError:
            return None
    tracemalloc.start()
    try:
        return _measure(call)
    finally:
        tracemalloc.stop()
