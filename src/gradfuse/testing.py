"""`gf.check` for test suites."""

from collections.abc import Callable
from typing import Any

from gradfuse.runtime import tracebacks
from gradfuse.runtime.tools.checking import check

__all__ = ["assert_gradients"]


@tracebacks.shortened
def assert_gradients(fn: Callable[..., Any], *args: object, **options: object) -> None:
    """Raise AssertionError, with the table, unless `gf.check` passes."""
    __tracebackhide__ = True
    report = check(fn, *args, **options)
    if not report.ok:
        raise AssertionError(f"the check failed\n{report}")
