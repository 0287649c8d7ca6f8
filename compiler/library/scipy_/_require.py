"""Checks that SciPy makes on its arguments, kept for values that are known only in a call."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def require(condition: Any, cause: str) -> None:
    """Raise a ValueError, now or in the call, unless every element of `condition` holds."""
    if isinstance(condition, Tracer):
        current().guard(asarray(condition).all().node, True, cause)
    elif not np.all(condition):
        raise ShapeError(cause, "Check the arguments.")
