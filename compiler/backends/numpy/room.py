"""A loop that keeps more than memory can hold stops with its line, before the system has to stop the process."""

from __future__ import annotations

import math
import os

from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.ir import Tag
from gradfuse.compiler.ops import syntax


def memory_for_tapes() -> float:
    """Half of the machine's memory, in bytes. Where that cannot be asked, allocations fail in time."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 if hasattr(os, "sysconf") else math.inf


def complaint(loop: Tag) -> str:
    place = loop.origin
    cause = "this loop keeps more than there is memory for; if it does end, give a memory_budget"
    return f"{place.label}: {cause}\n    {place.text}"


def refusal(scope: Scope, loop: Tag, steps: str, step_bytes: int) -> list[str]:
    most = scope.prelude.define(
        "MOST_STEPS", step_bytes, lambda: f"{scope.function(memory_for_tapes)}() // {step_bytes}"
    )
    error = syntax.call("MemoryError", scope.prelude.message(complaint(loop)))
    return [f"if {syntax.binary(steps, '>', most)}:", f"    raise {error}"]
