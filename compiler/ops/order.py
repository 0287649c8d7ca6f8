"""Positions along the last axis by the order of its values, and the even split of a cotangent among equal values."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Node, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import syntax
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


def search_by_grid(ordered: Array, x: Array, right: bool) -> Array:
    """`searchsorted` of many values. A fine, even grid gives each a guess, and only the wrong ones are sought."""
    cells = 16 * len(ordered)
    with np.errstate(all="ignore"):
        width = (ordered[-1] - ordered[0]) / cells
        guesses = searchsorted(ordered, ordered[0] + width * np.arange(-0.5, cells + 1), right)
        found = guesses.take(((x - ordered[0]) / width + 1).astype(np.intp), mode="clip")
    fences = np.concatenate([[-np.inf], ordered, [np.inf]])
    before, after = fences.take(found), fences[1:].take(found)
    wrong = ~((before <= x) & (x < after) if right else (before < x) & (x <= after))
    found[wrong] = searchsorted(ordered, x[wrong], right)
    return found


def stable_order(x: Array) -> Array:
    """NumPy's usual sort is quicker than its stable one, and gives the same if nothing is tied."""
    order = np.argsort(x)
    ordered = np.take_along_axis(x, order, -1)
    return order if (ordered[..., :-1] < ordered[..., 1:]).all() else np.argsort(x, kind="stable")


class Argsort(Kernel):
    """`kind` can only be "stable"."""

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        long = sizes.typical(node.shape[-1]) >= tuning.QUICKLY_SORTED and node.inputs[0].dtype.kind == "f"
        if long and node.params:
            return syntax.call(writer.function(stable_order), *inputs)
        return super().render(writer, node, *inputs)


class Search(Kernel):
    """In one sorted line, for values of any shape."""

    def _uses_grid(self, node: Node) -> bool:
        (length,), count = node.inputs[0].shape, node.type.elements
        return type(length) is int and length > 8 and count >= max(tuning.GRIDDED_SEARCHES, 64 * length)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        function = search_by_grid if self._uses_grid(node) else searchsorted
        return syntax.call(writer.function(function), *inputs, right=writer.literal(node.params["right"]))

    def scratch(self, node: Node) -> int:
        return super().scratch(node) + node.type.nbytes * self._uses_grid(node)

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
_ARGSORT_IN_C = Routine("argsort", ("kind",), cost=lambda n, _: 100 + 20 * n, home="runtime", types="fdil")
ARGSORT = Argsort(np.argsort, _positions, None, core=(1,), routines=(_ARGSORT_IN_C,))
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
