"""Matrix products and `einsum`, all as contractions of two operands."""

from __future__ import annotations

import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ops.contract import CONTRACT, canonical
from gradfuse.compiler.tracing.define import as_axes, asarray, cast, fresh, implements, promote

Term = tuple[Array, list[Hashable]]  # an operand and a label for each of its axes


def _summed(term: Term, keep: Sequence[Hashable]) -> Term:
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in keep)
    return x.sum(axes, x.dtype) if axes else x, [label for label in labels if label in keep]


def _distinct(term: Term) -> Term:
    """The diagonal over each label that a term repeats."""
    x, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if not sizes.agree(x.shape[first], x.shape[second]):
                raise ShapeError(f"a label is repeated on axes of different sizes in shape {x.shape}")
            x = np.diagonal(x, 0, first, second)
            labels = [other for axis, other in enumerate(labels) if axis not in (first, second)] + [label]
    return x, labels


def contract(terms: Sequence[Term], result: Sequence[Hashable]) -> Array:
    """An einsum over any labels. Axes of length 1 broadcast, and the cheapest pair is multiplied first."""
    terms = [_distinct(term) for term in zip(promote(*[x for x, _ in terms]), [labels for _, labels in terms])]
    size = {label: n for x, labels in terms for label, n in zip(labels, x.shape) if n != 1}
    stretched = [[a for a, label in enumerate(labels) if x.shape[a] == 1 and label in size] for x, labels in terms]
    work = [
        (np.squeeze(x, tuple(axes)) if axes else x, [label for a, label in enumerate(labels) if a not in axes])
        for (x, labels), axes in zip(terms, stretched)
    ]

    def needed(*without: int) -> list[Hashable]:
        return [*result, *(label for k, (_, labels) in enumerate(work) if k not in without for label in labels)]

    def cost(pair: tuple[int, int]) -> int:
        return int(sizes.count(sizes.typical(size.get(label, 1)) for label in {*work[pair[0]][1], *work[pair[1]][1]}))

    for i in range(2) if len(work) == 2 else ():  # summing one operand first would turn NumPy's inf - inf into inf
        x, labels = work[i]
        extra = [label for label in work[1 - i][1] if label not in labels and label not in result]
        x = np.zeros_like(x) if any(size.get(label) == 0 for label in extra) else x  # no inf is in an empty sum
        work[i] = (
            np.broadcast_to(x, (*(size.get(label, 1) for label in extra), *x.shape)) if extra else x,
            extra + labels,
        )
    work = [_summed(term, needed(k)) for k, term in enumerate(work)]
    while len(work) > 1:
        pairs = [(i, j) for j in range(len(work)) for i in range(j)]
        i, j = min([p for p in pairs if {*work[p[0]][1]} & {*work[p[1]][1]}] or pairs, key=cost)
        (a, left), (b, right) = work[i], work[j]
        labels = [label for label in dict.fromkeys(needed(i, j)) if label in left or label in right]
        work[i] = CONTRACT(a, b, spec=canonical(left, right, labels)), labels
        del work[j]
    x, labels = work[0]
    return x.transpose([labels.index(label) for label in result])


def _require_aligned(name: str, a: Array, b: Array, pairs: Sequence[tuple[int, int]]) -> None:
    for i, j in pairs:
        if not sizes.agree(a.shape[i], b.shape[j]):
            raise ShapeError(f"{name}: shapes {a.shape} and {b.shape} do not line up: {a.shape[i]} is not {b.shape[j]}")


def _batched(name: str, a: Array, b: Array, left: str, right: str) -> Array:
    """A product over the trailing axes that `left` and `right` label, summed over "k"."""
    if a.ndim < len(left) or b.ndim < len(right):
        raise ShapeError(f"{name}: shapes {a.shape} and {b.shape} have too few dimensions", "Use * to scale an array.")
    _require_aligned(name, a, b, [(left.index("k") - len(left), right.index("k") - len(right))])
    batch = sizes.broadcast(a.shape[: -len(left)], b.shape[: -len(right)])
    terms: list[Term] = [(x, [*range(len(core) - x.ndim, 0), *core]) for x, core in ((a, left), (b, right))]
    return contract(terms, [*range(-len(batch), 0), *(left + right).replace("k", "")])


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Array, x2: Array, *, dtype: npt.DTypeLike | None = None) -> Array:
    x1, x2 = asarray(x1, dtype), asarray(x2, dtype)
    return _batched("matmul", x1, x2, "ik" if x1.ndim > 1 else "k", "kj" if x2.ndim > 1 else "k")


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    return _batched("vecdot", np.moveaxis(x1.conj(), axis, -1), np.moveaxis(x2, axis, -1), "k", "k")


if hasattr(np, "matvec"):  # NumPy 2.2

    @implements(np.matvec)
    def matvec(x1: Array, x2: Array) -> Array:
        return _batched("matvec", x1, x2, "ik", "k")

    @implements(np.vecmat)
    def vecmat(x1: Array, x2: Array) -> Array:
        return _batched("vecmat", x1.conj(), x2, "k", "kj")


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    first, second = as_axes(first, a.ndim), as_axes(second, b.ndim)
    if len(first) != len(second):
        raise ShapeError(f"tensordot: {axes} names different numbers of axes")
    _require_aligned("dot", a, b, list(zip(first, second)))
    left: list[Hashable] = list(range(a.ndim))
    right: list[Hashable] = [first[second.index(j)] if j in second else a.ndim + j for j in range(b.ndim)]
    return contract([(a, left), (b, right)], [label for label in left + right if label not in first])


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@implements(np.inner)
def inner(a: Array, b: Array) -> Array:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return dot(a.conj().reshape(-1), b.reshape(-1))


@implements(np.outer, np.linalg.outer)
def outer(a: Array, b: Array) -> Array:
    return a.reshape(-1, 1) * b.reshape(-1)


def _subscripts(operands: tuple[Any, ...]) -> tuple[str, Sequence[Any]]:
    """Both of einsum's calling forms as the one with a string."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]
    letters = string.ascii_uppercase + string.ascii_lowercase
    lists = [*operands[1::2], *operands[-1:] * (len(operands) % 2)]
    words = ["".join("..." if label is Ellipsis else letters[label] for label in labels) for labels in lists]
    count = len(operands) // 2
    return "->".join([",".join(words[:count]), *words[count:]]), operands[: 2 * count : 2]


@implements(np.einsum, view=True)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False, casting: Any = "safe") -> Array:
    spec, values = _subscripts(operands)
    arrays = [asarray(value) for value in values]
    np.einsum(spec, *[np.ones((1,) * x.ndim, x.dtype) for x in arrays], dtype=dtype, casting=casting)  # NumPy's checks

    def labels(word: str, ndim: int) -> list[Hashable]:
        before, ellipsis, after = word.partition("...")
        return [*before, *range(len(before + after) - ndim if ellipsis else 0, 0), *after]

    inputs, arrow, output = spec.partition("->")
    terms = [(cast(x, dtype or x.dtype), labels(word, x.ndim)) for x, word in zip(arrays, inputs.split(","))]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    batch = len({label for _, term in terms for label in term if isinstance(label, int)})
    kept = labels(output, batch + len(output.replace("...", "")))
    result = contract(terms, kept)
    if len(terms) > 1 or not {*terms[0][1]} <= {*kept}:  # not a view, and NumPy's iterator picks the layout
        result = fresh(result)
        result._view.cell.order = None
    return result
