"""Rewrites of arithmetic. Each is exact, or changes only rounding: none turns a finite result into inf or NaN."""

from __future__ import annotations

import itertools
import math

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ops.basic import CONSTANT, SIZE, fill_value, value_of
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT, canonical, terms
from gradfuse.compiler.ops.elementwise import (
    ABSORBING_DIVIDE,
    ABSORBING_MULTIPLY,
    ADD,
    CAST,
    COMPLEX,
    DIVIDE,
    EQUAL,
    IMAG,
    MULTIPLY,
    NEGATIVE,
    POWER,
    REAL,
    SQRT,
    SQUARE,
    SUBTRACT,
    WHERE,
    Elementwise,
    for_ufunc,
)
from gradfuse.compiler.ops.indexing import GATHER, SLICE, WHOLE, Span
from gradfuse.compiler.ops.opaque import ARANGE
from gradfuse.compiler.ops.powers import POWER_TABLE
from gradfuse.compiler.ops.reduce import SUM
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, TRANSPOSE, without_ones
from gradfuse.compiler.passes.builder import Builder, rule


def _is(node: Node, number: float) -> bool:
    return node.op is CONSTANT and node.dtype.kind in "fiu" and bool(fill_value(node) == number)


def _is_neutral(zero: Node, node: Node, negative: bool) -> bool:
    """Whether adding this zero changes nothing. x + 0.0 turns -0.0 into 0.0, which only a gradient does not mind."""
    return _is(zero, 0) and (node.backward or node.dtype.kind != "f" or np.signbit(fill_value(zero)) == negative)


@rule(Elementwise)
def _compute_before_broadcasting(b: Builder, node: Node) -> Node | None:
    if BROADCAST not in [source.op for source in node.inputs]:
        return None
    inputs = [source.inputs[0] if source.op is BROADCAST else source for source in node.inputs]
    return b.spread(b.make(node.op, *inputs, **node.params), node.shape)


@rule(ADD)
def _add(b: Builder, node: Node) -> Node | None:
    for x, y in node.inputs, node.inputs[::-1]:
        if _is_neutral(y, node, negative=True):
            return b.spread(x, node.shape)
        if y.op is NEGATIVE and node.dtype.kind == "f":
            return b.make(SUBTRACT, x, y.inputs[0])
        if y.dtype.kind == "f" and not y.ndim and (value_of(y) or 0) < 0:
            return b.make(SUBTRACT, x, b.make(NEGATIVE, y))
    return None


@rule(SUBTRACT)
def _subtract(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if _is_neutral(y, node, negative=False):
        return b.spread(x, node.shape)
    if node.backward and node.dtype.kind == "f" and _is(x, 0):
        return b.spread(b.make(NEGATIVE, y), node.shape)
    return b.make(ADD, x, y.inputs[0]) if y.op is NEGATIVE and node.dtype.kind == "f" else None


@rule(NEGATIVE)
def _negative(b: Builder, node: Node) -> Node | None:
    return node.inputs[0].inputs[0] if node.inputs[0].op is NEGATIVE else None


@rule(MULTIPLY)
def _multiply(b: Builder, node: Node) -> Node | None:
    for x, y in node.inputs, node.inputs[::-1]:
        if y.op is not CONSTANT:
            continue
        if _is(y, 1):
            return b.spread(x, node.shape)
        if node.dtype.kind == "f" and _is(y, -1):
            return b.spread(b.make(NEGATIVE, x), node.shape)
        if node.dtype.kind == "f" and x.op is NEGATIVE:
            return b.make(MULTIPLY, b.make(NEGATIVE, y), x.inputs[0])
    return b.make(SQUARE, node.inputs[0]) if node.inputs[0] is node.inputs[1] and node.dtype.kind == "f" else None


@rule(DIVIDE)
def _divide(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if _is(y, 1):
        return b.spread(x, node.shape)
    value = value_of(y)
    if value is not None and not y.ndim and y.dtype.kind == "f" and node.ndim:
        mantissa, exponent = math.frexp(value)
        if abs(mantissa) == 0.5 and abs(exponent) < 64:  # a power of two, whose reciprocal is exact
            return b.make(MULTIPLY, x, b.constant(1 / value, y))
    return None


@rule(ABSORBING_MULTIPLY, ABSORBING_DIVIDE)
def _nothing_to_absorb(b: Builder, node: Node) -> Node | None:
    g, slope = map(value_of, node.inputs)
    never_zero = g is not None and np.all(g != 0) and (not node.params or np.all(np.isfinite(g)))
    if never_zero or (slope is not None and np.all(np.isfinite(slope) & (slope != 0))):
        return b.make(MULTIPLY if node.op is ABSORBING_MULTIPLY else DIVIDE, *node.inputs)
    return None


@rule(POWER)
def _power(b: Builder, node: Node) -> Node | None:
    x, exponent = node.inputs[0], value_of(node.inputs[1])
    if exponent is None or exponent.ndim or node.dtype.kind != "f":
        return None
    if exponent in (1, 2, 0.5):
        return x if exponent == 1 else b.make(SQUARE if exponent == 2 else SQRT, x)
    if not b.final or 2 * exponent != np.rint(2 * exponent) or not 1 <= abs(exponent) <= tuning.LARGEST_POWER:
        return b.spread(b.constant(1, x), node.shape) if exponent == 0 else None
    # The reciprocal comes first: x**-2 can be finite, and not 0, where x**2 is neither.
    base = result = x if exponent > 0 else b.make(DIVIDE, b.constant(1, x), x)
    for bit in bin(abs(int(exponent)))[3:]:
        result = b.make(SQUARE, result)
        result = b.make(MULTIPLY, result, base) if bit == "1" else result
    return result if exponent == int(exponent) else b.make(MULTIPLY, result, b.make(SQRT, base))


@rule(POWER)
def _table_of_powers(b: Builder, node: Node) -> Node | None:
    """Whole exponents along an axis that the base lacks, as in `x[:, None] ** np.arange(k)`."""
    x, exponents = node.inputs[0], value_of(node.inputs[1])
    if not b.final or exponents is None or node.dtype.kind != "f" or len(without_ones(exponents.shape)) != 1:
        return None
    axis, listed = node.ndim - exponents.ndim + int(np.argmax(exponents.shape)), exponents.ravel()
    shape = (1,) * (node.ndim - x.ndim) + x.shape
    dense = len(listed) and listed.min() >= 0 and listed.max() <= min(tuning.LONGEST_POWER_TABLE, 8 * len(listed))
    if shape[axis] != 1 or not dense or np.any(listed % 1):
        return None
    picked, rest = listed.astype(np.intp), node.ndim - 1
    table = b.make(POWER_TABLE, b.reshape(x, shape[:axis] + shape[axis + 1 :]), length=int(picked.max()) + 1)
    if (step := int(picked[1] - picked[0])) and np.all(np.diff(picked) == step):
        span = Span.of(range(int(picked[0]), int(picked[-1]) + step, step), table.shape[-1])
        table = b.make(SLICE, table, index=(*[WHOLE] * rest, span))
    else:
        table = b.make(GATHER, table, CONSTANT.of(picked, np.intp, node), axis=rest)
    return b.make(TRANSPOSE, table, axes=(*range(axis), rest, *range(axis, rest)))


@rule(WHERE)
def _where(b: Builder, node: Node) -> Node | None:
    condition, x, y = node.inputs
    for side, inner in enumerate((x, y), 1):
        if inner.op is WHERE and inner.inputs[0] is condition and inner.inputs[side].type == inner.type:
            return b.make(WHERE, *(inner.inputs[side] if i == side else z for i, z in enumerate(node.inputs)))
    known = value_of(condition)
    if x is y or (known is not None and known.all()):
        return b.spread(x, node.shape)
    return b.spread(y, node.shape) if known is not None and not known.any() else None


@rule(for_ufunc(np.conjugate))
def _conjugate(b: Builder, node: Node) -> Node | None:
    return node.inputs[0] if node.dtype.kind == "f" else None


@rule(COMPLEX)
def _rejoined(b: Builder, node: Node) -> Node | None:
    real, imaginary = node.inputs
    return real.inputs[0] if (real.op, imaginary.op) == (REAL, IMAG) and real.inputs == imaginary.inputs else None


@rule(CAST)
def _cast(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if x.op is CAST and x.inputs[0].dtype.kind in "bf" and np.can_cast(x.inputs[0].dtype, x.dtype):
        return b.make(CAST, x.inputs[0], **node.params)
    return x if x.dtype == node.dtype else None


@rule(SUM)
def _sum(b: Builder, node: Node) -> Node | None:
    x, axes = node.inputs[0], node.params["axes"]
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    if not long and (node.backward or node.dtype.kind not in "fc"):  # a sum also turns -0.0 into 0.0
        return b.reshape(x, node.shape)
    if x.op is RESHAPE and long and without_ones(x.shape) == without_ones(x.inputs[0].shape):
        source = x.inputs[0]
        pairs = zip(*([axis for axis, size in enumerate(part.shape) if size != 1] for part in (x, source)))
        return b.reshape(b.make(SUM, source, axes=tuple(old for new, old in pairs if new in long)), node.shape)
    if (
        b.final
        and long
        and long[-1] - long[0] >= len(axes)
        and x.type.elements >= tuning.SPLIT_SUM_ELEMENTS
        and x.op not in (BROADCAST, MULTIPLY, NEGATIVE)
    ):
        # Axes that lie apart make NumPy's runs short, so the outermost goes first, on its own.
        first = b.make(SUM, x, axes=long[:1])
        return b.make(SUM, first, axes=tuple(axis - (axis > long[0]) for axis in axes if axis != long[0]))
    if x.op is BROADCAST and node.dtype.kind in "fc" and node.backward:
        source = b.reshape(x.inputs[0], (1,) * (x.ndim - x.inputs[0].ndim) + x.inputs[0].shape)
        copies = sizes.count(x.shape[axis] for axis in axes if source.shape[axis] == 1)
        if isinstance(copies, sizes.Size):
            factor = b.make(CAST, b.make(SIZE, size=copies), dtype=node.dtype)
        else:
            factor = b.constant(copies, node)
        return b.spread(b.make(ABSORBING_MULTIPLY, factor, b.make(SUM, source, axes=axes)), node.shape)
    return None


def _is_identity(node: Node) -> bool:
    """A constant identity matrix, or `arange(n)[:, None] == arange(n)` as numbers."""
    if node.ndim != 2 or node.shape[0] != node.shape[1]:
        return False
    if (value := value_of(node)) is not None:
        return bool(np.count_nonzero(value) == len(value) and np.all(np.diagonal(value) == 1))
    if node.op is not CAST or node.inputs[0].op is not EQUAL:
        return False
    column, row = node.inputs[0].inputs
    return column.op is RESHAPE and column.inputs[0].op is row.op is ARANGE and column.shape == (*row.shape, 1)


@rule(CONTRACT, ABSORBING_CONTRACT)
def _contract(b: Builder, node: Node) -> Node | None:
    *labels, result = terms(node.params["spec"])
    plain = node.op is CONTRACT
    if not plain and _is_identity(node.inputs[0]):  # a Jacobian's first step. Its zeros silence the other terms.
        for new, old in itertools.permutations(labels[0]):
            if new not in labels[1] and old not in result:
                return b.make(TRANSPOSE, node.inputs[1], axes=tuple(map(labels[1].replace(old, new).index, result)))
    for i, x in enumerate(node.inputs):
        mine, other, theirs = labels[i], node.inputs[1 - i], labels[1 - i]
        if x.op is TRANSPOSE:
            axes = x.params["axes"]
            inputs, labels[i] = list(node.inputs), "".join(mine[axes.index(axis)] for axis in range(x.ndim))
            inputs[i] = x.inputs[0]
            return b.make(node.op, *inputs, **node.params | {"spec": canonical(labels[0], labels[1], result)})
        if x.op is BROADCAST and node.backward and plain:  # a product with copies is a sum, and then one product
            shape = (1,) * (x.ndim - x.inputs[0].ndim) + x.inputs[0].shape
            kept = "".join(label for label, size in zip(mine, shape) if size != 1)
            summed = tuple(axis for axis, label in enumerate(theirs) if label not in kept + result)
            other = b.make(SUM, other, axes=summed) if summed else other
            theirs = "".join(label for label in theirs if label in kept + result)
            present = "".join(label for label in result if label in kept + theirs)
            small = b.reshape(x.inputs[0], without_ones(shape))
            product = b.make(CONTRACT, small, other, spec=canonical(kept, theirs, present))
            shape = tuple(size if label in present else 1 for label, size in zip(result, node.shape))
            return b.spread(b.reshape(product, shape), node.shape)
    if set(labels[0] + labels[1]) == set(result):  # nothing is summed
        factors = []
        for x, term in zip(node.inputs, labels):
            x = b.make(TRANSPOSE, x, axes=tuple(term.index(label) for label in result if label in term))
            shape = tuple(size if label in term else 1 for label, size in zip(result, node.shape))
            factors.append(b.reshape(x, shape) if term else x)
        if not plain:
            return b.make(ABSORBING_MULTIPLY, *factors, **({"both": True} if node.params.get("both") else {}))
        return b.make(MULTIPLY, *factors) if node.backward else None
    return None
