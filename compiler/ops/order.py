"""Positions along the last axis by the order of its values, and the even split of a cotangent among equal values."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Array, Node, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.c_forms import Routine, along_lines
from gradfuse.compiler.ops.cumulative import same_type
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.rows import varies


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


def _one_position(x: Type, axis: int) -> Type:
    return Type(x.shape[:-1], np.dtype(np.intp))


def searchsorted(ordered: Array, x: Array, right: bool) -> Array:
    return ordered.searchsorted(x, "right" if right else "left")


class Search(Kernel):
    """In one sorted line, for values of any shape."""

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array | None:
        return None if varies(inputs[0], node.inputs[0]) else self(*inputs, **node.params)


SEARCH = Search(
    searchsorted,
    lambda _, x, right: _positions(x),
    None,
    core=(1, 0),
    routines=(Routine("searchsorted", ("right",), cost=lambda n, _: 3 * n.bit_length()),),
)
ARGMAX = Kernel(np.argmax, _one_position, None, core=(1,), routines=along_lines("argmax", 4))
ARGMIN = Kernel(np.argmin, _one_position, None, core=(1,), routines=along_lines("argmin", 4))
_ARGSORT_IN_C = Routine("argsort", ("kind",), cost=lambda n, _: 100 + 20 * n, in_runtime=True, types="fdil")
ARGSORT = Kernel(np.argsort, _positions, None, core=(1,), routines=(_ARGSORT_IN_C,))  # `kind` can only be "stable"
ARGPARTITION = Kernel(np.argpartition, _positions, None, core=(1,))
MEAN_OVER_TIES: Kernel = Kernel(
    mean_over_ties,
    same_type,
    lambda i, h, out, g, ordered: None if i else MEAN_OVER_TIES(h, ordered),
    core=(1, 1),
    routines=along_lines("mean_over_ties", 4),
)
# The identity on sorted values.
EVEN_TIES = Kernel(
    np.copy, same_type, lambda i, g, out, x: MEAN_OVER_TIES(g, x), core=(1,), name="even_ties", written_out=lambda x: x
)
