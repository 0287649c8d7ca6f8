"""Calls inside a `try`, where an error that depends on values chooses the path just as an `if` does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


@contextlib.contextmanager
def trying() -> Iterator[None]:
    trace = current()
    trace.catching += 1
    try:
        yield
    finally:
        trace.catching -= 1


def _decidable(value: object) -> bool:
    return isinstance(value, Tracer) and current().has_example(value.node)


def require_no_failure(fails: Callable[[], Array]) -> None:
    """In a loop that is traced once, no step can choose the `except`. A call in which one would is left to Python."""
    trace = current()
    if trace.journal is None or not trace.catching:
        return
    *_, outermost = trace.journal.chain()
    if outermost.catching < trace.catching:
        raise Unstageable("it catches an error that depends on values")
    trace.guard(fails().node, False, "this raises an error that the function may catch")


def check_divisor(a: object, b: object) -> None:
    """Python's numbers raise where NumPy's give inf."""
    python = all(type(x) in (int, float) or (isinstance(x, Tracer) and x.weak) for x in (a, b))
    if python and isinstance(b, Tracer) and current().journal is not None:
        require_no_failure(lambda: b == 0)
    elif python and _decidable(b) and b == 0:
        raise ZeroDivisionError("division by zero")


def raising(function: Any, routed: Callable[..., Any]) -> Callable[..., Any]:
    """`routed`, made to fail where `function` would."""
    module, trace = str(getattr(function, "__module__", "")), current()

    def mathematical(*args: Any, **kwargs: object) -> Any:
        result = routed(*args, **kwargs)
        if isinstance(result, Tracer) and result.dtype.kind == "f" and trace.journal is not None:
            require_no_failure(lambda: ~np.isfinite(result))
        elif _decidable(result) and result.dtype.kind == "f" and not np.isfinite(result):
            for x in filter(_decidable, args):
                bool(np.isfinite(x))  # a guard: inf and NaN pass through where a finite number raises
            function(*[trace.example(x.node) if isinstance(x, Tracer) else x for x in args], **kwargs)
        return result

    def factorising(*args: object, **kwargs: object) -> Any:
        result = routed(*args, **kwargs)
        first: Any = next((leaf for leaf in trees.flatten(result)[0] if isinstance(leaf, Tracer)), None)
        if first is not None and not trace.eager:
            # The call may be made only to see whether it fails, so something must use its result.
            trace.guard(np.isnan(first).any().node, False, "this gave NaN, and may have been meant to raise")
            if trace.watch is not None:
                trace.watch.catches = True
        return result

    if module == "math" and function.__name__ not in ("fsum", "prod", "dist", "hypot"):
        return mathematical
    can_fail = any(part in getattr(function, "__name__", "") for part in ("cho", "inv", "solve"))
    return factorising if can_fail and ".linalg" in module else routed
