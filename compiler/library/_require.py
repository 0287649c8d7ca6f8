"""The checks that NumPy and SciPy make on the values of arguments."""

from __future__ import annotations

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.trace import current


def require(condition: Array, cause: str) -> None:
    """A ValueError unless every element is true: now if that is known, else in the call where it is not."""
    trace, node = current(), asarray(condition).all().node
    if not (trace.eager or trace.is_constant(node)):
        trace.guard(node, True, cause)
    elif not trace.example(node):
        raise ShapeError(cause, "Check the argument's values.")
