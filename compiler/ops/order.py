"""The positions that put the last axis in order, and the even split of a cotangent among equal values."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ops.cumulative import same_type
from gradfuse.compiler.ops.kernel import Kernel


def mean_over_ties(g: Array, ordered: Array) -> Array:
    """`g`, averaged over each run of equal values along the last axis of `ordered`."""
    first = np.ones(ordered.shape, bool)
    first[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    if first.all():
        return np.array(g)
    starts = np.flatnonzero(first)
    counts = np.diff(starts, append=first.size)
    return np.repeat(np.add.reduceat(g.ravel(), starts) / counts, counts).astype(g.dtype).reshape(g.shape)


def _positions(x: Type, **params: object) -> Type:
    return Type(x.shape, np.dtype(np.intp))


ARGSORT = Kernel(np.argsort, _positions, None, core=(1,))
ARGPARTITION = Kernel(np.argpartition, _positions, None, core=(1,))
MEAN_OVER_TIES: Kernel = Kernel(
    mean_over_ties, same_type, lambda i, h, out, g, ordered: None if i else MEAN_OVER_TIES(h, ordered), core=(1, 1)
)
# The identity on sorted values.
EVEN_TIES = Kernel(np.copy, same_type, lambda i, g, out, x: MEAN_OVER_TIES(g, x), core=(1,), name="even_ties")
