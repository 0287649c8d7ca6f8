"""`np.maximum.at` and `np.minimum.at`: the extreme of all the values that land on each position."""

from __future__ import annotations

import math

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.c_forms import Routine
from gradfuse.compiler.ops.cumulative import same_type
from gradfuse.compiler.ops.elementwise import absorb
from gradfuse.compiler.ops.indexing import GATHER, SCATTER
from gradfuse.compiler.ops.kernel import Kernel


def scatter_extreme(x: Array, values: Array, slots: Array, largest: bool) -> Array:
    result = np.array(x, order="C")
    rows = np.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1] + (1,)) * x.shape[-1]
    (np.maximum if largest else np.minimum).at(result.reshape(-1), (rows + slots).ravel(), values.ravel())
    return result


def _rule(i: int, g: Array, out: Array, x: Array, values: Array, slots: Array, largest: bool) -> Array:
    key = (*np.indices(slots.shape[:-1] + (1,), sparse=True)[:-1], slots)
    kept, won = (x == out).astype(g.dtype), (values == out[key]).astype(g.dtype)
    share = g / SCATTER(kept, won, *key, axis=0, add=True)
    return absorb(won, share[key]) if i else absorb(kept, share)


_IN_C = Routine("scatter_extreme", ("largest",), cost=lambda n, columns: n + 4 * columns, indexed=True)
SCATTER_EXTREME = Kernel(scatter_extreme, same_type, _rule, core=(1, 1, 1), discards=True, routines=(_IN_C,))


def extreme_at(ufunc: object, x: Array, value: Array, indices: list[Array], axis: int) -> Array:
    """`x` after `ufunc.at` with integer arrays on the axes from `axis` on. Ties split evenly."""
    slots = GATHER(np.arange(x.size, like=x).reshape(x.shape), *indices, axis=axis)
    flat = [array.reshape(array.size) for array in (x, np.broadcast_to(value, slots.shape), slots)]
    return SCATTER_EXTREME(*flat, largest=ufunc is np.maximum).reshape(x.shape)
