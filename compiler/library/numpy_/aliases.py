"""Functions that are another one under a different name, or that need only their arguments' shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_.shapes import vstack
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import implements
from gradfuse.compiler.tracing.tracer import Tracer


@implements(np.fix)
def fix(x: Array) -> Array:
    return np.trunc(x)


def _einsum_path(*operands: Any, **options: Any) -> Any:
    def stand_in(x: Any) -> Any:
        return np.broadcast_to(0.0, tuple(map(sizes.typical, x.shape))) if isinstance(x, Tracer) else x

    return np.einsum_path(*map(stand_in, operands), **options)


table.register(np.einsum_path, _einsum_path)
table.register(np.mask_indices, lambda n, mask_func, k=0: np.nonzero(mask_func(table.call(np.ones, (n, n), int), k)))
if hasattr(np, "row_stack"):
    table.register(np.row_stack, vstack)
