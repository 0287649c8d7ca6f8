"""Complex arithmetic as real arithmetic on pairs, which C fuses like any other.

Each complex value becomes `COMPLEX(real, imaginary)`, which is dead unless something needs the number in memory.
The formulas keep the signs of zeros, since those choose the side of a branch cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, DType, Graph, Node, Op, Type
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, fill_value, value_of
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import (
    ABSORBING_DIVIDE,
    CAST,
    COMPLEX,
    IMAG,
    POWER,
    REAL,
    Elementwise,
    absorb,
    for_ufunc,
    nonzero_or_one,
)
from gradfuse.compiler.passes.retracing import retraced
from gradfuse.compiler.tracing.trace import current

Pair: TypeAlias = tuple[Array, Array]


def is_complex(node: Node) -> bool:
    return any(type.dtype.char in "FD" for type in node.type.parts or [node.type])


def _pair(z: Array) -> Pair:
    node, trace = z.node, current()
    if node.op is COMPLEX and all(x.dtype == np.finfo(z.dtype).dtype for x in node.inputs):
        real, imaginary = (np.broadcast_to(trace.wrap(x), z.shape) for x in node.inputs)
        return real, imaginary
    if node.op is CONSTANT:
        return trace.lift(value_of(node).real), trace.lift(value_of(node).imag)
    return REAL(z), IMAG(z)


def _quotient(a: Array, b: Array, c: Array, d: Array) -> Pair:
    """Smith's formula, as in NumPy."""
    wide = abs(c) >= abs(d)
    large: Array = np.where(wide, c, d)
    small = np.where(wide, d, c)
    ratio = small / nonzero_or_one(large)
    scale = 1 / np.where(large == 0, 0, large + small * ratio)
    p, q = np.where(wide, 1, ratio), np.where(wide, ratio, 1)
    return (a * p + b * q) * scale, (b * p - a * q) * scale


def _absorbing_quotient(a: Array, b: Array, c: Array, d: Array) -> Pair:
    real, imaginary = (np.where((a == 0) & (b == 0), 0, x) for x in _quotient(a, b, c, d))
    return real, imaginary


def _product(a: Array, b: Array, c: Array, d: Array) -> Pair:
    return a * c - b * d, a * d + b * c


def _whole_power(base: Pair, exponent: int) -> Pair:
    result = base
    for bit in bin(abs(exponent))[3:]:
        result = _product(*result, *result)
        result = _product(*result, *base) if bit == "1" else result
    return result if exponent > 0 else _quotient(1, 0, *result)


def _growing(x: Array) -> tuple[Array, Array]:
    """x less what would make its exponential overflow before the result does, and the exponential of that."""
    limit = math.floor(math.log(np.finfo(x.dtype).max))
    large, one = abs(x) > limit, x.dtype.type(1)
    return np.where(large, x - np.sign(x) * (limit // 2), x), np.where(large, math.exp(limit // 2) * one, one)


def _wave(wave: Array, size: Array, factor: Array) -> Array:
    """A real argument gives a real result, however large."""
    return np.where(wave == 0, wave * np.sign(size), wave * size * factor)


def _exp(a: Array, b: Array) -> Pair:
    rest, factor = _growing(a)
    size, factor = np.exp(np.where(a < 0, a, rest)), np.where(a < 0, 1, factor)
    return absorb(size, np.cos(b)) * factor, np.where(b == 0, b, absorb(size, np.sin(b)) * factor)


def _sinh(a: Array, b: Array) -> Pair:
    rest, factor = _growing(a)
    return np.cos(b) * np.sinh(rest) * factor, _wave(np.sin(b), np.cosh(rest), factor)


def _cosh(a: Array, b: Array) -> Pair:
    rest, factor = _growing(a)
    size = np.sinh(rest)
    return np.cos(b) * np.cosh(rest) * factor, _wave(np.sin(b), np.where(b == 0, np.copysign(1, a), size), factor)


def _sin(a: Array, b: Array) -> Pair:
    real, imaginary = _sinh(-b, a)
    return imaginary, -real


def _sqrt(a: Array, b: Array) -> Pair:
    info, largest, one = np.finfo(a.dtype), np.maximum(abs(a), abs(b)), a.dtype.type(1)
    root = np.where(largest > info.max / 4, one / 2, np.where(largest < info.tiny * 4, one / info.eps, one))
    x, y = abs(a) * root * root, abs(b) * root * root
    larger = np.sqrt(0.5 * (x + np.hypot(x, y)))
    larger, smaller = (np.where(np.isinf(b), y, t / root) for t in (larger, 0.5 * y / nonzero_or_one(larger)))
    return np.where(a < 0, smaller, larger), np.copysign(np.where(a < 0, larger, smaller), b)


def _log(a: Array, b: Array) -> Pair:
    large, small = np.fmax(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    near = (large > 0.5) & (large < 1.5)  # the unit circle, where the two logarithms would cancel
    ratio = np.where(np.isinf(large), 0, small / nonzero_or_one(large))
    excess = np.where(near, (large - 1) * (large + 1) + small * small, ratio * ratio)
    return np.log(np.where(near, 1, large)) + 0.5 * np.log1p(excess), np.arctan2(b, a)


_BY_UFUNC: dict[np.ufunc, Callable[..., Array | Pair]] = {
    np.positive: lambda a, b: (a, b),
    np.conjugate: lambda a, b: (a, -b),
    np.square: lambda a, b: _product(a, b, a, b),
    np.divide: _quotient,
    np.reciprocal: lambda a, b: _quotient(1, -0.0, a, b),
    np.absolute: np.hypot,
    np.exp: _exp,
    np.log: _log,
    np.sqrt: _sqrt,
    np.sinh: _sinh,
    np.cosh: _cosh,
    np.sin: _sin,
    np.cos: lambda a, b: _cosh(-b, a),
    np.equal: lambda a, b, c, d: (a == c) & (b == d),
    np.not_equal: lambda a, b, c, d: (a != c) | (b != d),
    np.isnan: lambda a, b: np.isnan(a) | np.isnan(b),
    np.isinf: lambda a, b: np.isinf(a) | np.isinf(b),
    np.isfinite: lambda a, b: np.isfinite(a) & np.isfinite(b),
}
_FORMULAS: dict[Op, Callable[..., Array | Pair]] = {for_ufunc(ufunc): rule for ufunc, rule in _BY_UFUNC.items()}
_FORMULAS[ABSORBING_DIVIDE] = _absorbing_quotient


def _cast(x: Array, dtype: DType) -> Array | Pair:
    if dtype.kind != "c":
        return x != 0 if dtype.kind == "b" else _pair(x)[0].astype(dtype)
    real, imaginary = _pair(x) if x.dtype.kind == "c" else (x, np.zeros_like(x))
    return real.astype(np.finfo(dtype).dtype), imaginary.astype(np.finfo(dtype).dtype)


def _bilinear(node: Node, left: Pair, right: Pair) -> Pair:
    """Terms with a part that is 0 are left out where the sign of a zero does not count."""
    exact = isinstance(node.op, Elementwise) and not node.backward

    def term(x: Array, y: Array) -> Array | None:
        return node.op(x, y, **node.params) if exact or 0 not in (fill_value(x.node), fill_value(y.node)) else None

    (a, b), (c, d), zero = left, right, np.zeros_like(left[0], shape=node.shape)
    ac, bd, ad, bc = term(a, c), term(b, d), term(a, d), term(b, c)
    real = (zero if ac is None else ac) if bd is None else -bd if ac is None else ac - bd
    return real, (zero if ad is None else ad) if bc is None else bc if ad is None else ad + bc


def _opened(body: Graph) -> Graph:
    """A body that takes and gives two real values for each complex one."""
    inputs: list[Node] = []
    new: dict[Node, Node] = {}
    for x in body.inputs:
        type, names = Type(x.shape, np.finfo(x.dtype).dtype if is_complex(x) else x.dtype), ("real", "imag")
        parts = [INPUT.new(type, x.name and f"{x.name}_{name}") for name in names] if is_complex(x) else [x]
        inputs += parts
        new[x] = COMPLEX.node(*parts) if is_complex(x) else x
    for node in body.nodes:
        new[node] = new.get(node) or node.on(tuple(new[source] for source in node.inputs))
    groups = ([op.node(new[x], tag=x) for op in (REAL, IMAG)] if is_complex(x) else [new[x]] for x in body.outputs)
    outputs = tuple(x for group in groups for x in group)
    return Graph(tuple(inputs), list(dict.fromkeys([*inputs, *new.values(), *outputs])), outputs)


def _control(node: Node, inputs: Sequence[Array]) -> list[Array]:
    params = node.params | {name: _opened(node.params[name]) for name in node.op.bodies}
    if node.op is SCAN:
        widths, count = [1 + is_complex(x) for x in node.inputs], node.params["carries"]
        params |= {"carries": sum(widths[:count]), "sequences": sum(widths[count:][: node.params["sequences"]])}
    given = [part.node for x in inputs for part in (_pair(x) if is_complex(x.node) else [x])]
    trace = current()
    results = map(trace.wrap, trace.parts(trace.add(node.op, tuple(given), params)))
    return [COMPLEX(next(results), next(results)) if x.dtype.char in "FD" else next(results) for x in node.type.parts]


def _in_parts(node: Node, inputs: list[Array]) -> Array | Pair | None:
    op, first = node.op, inputs[0]
    if op in (REAL, IMAG):
        return _pair(first)[op is IMAG] if first.node.op in (COMPLEX, CONSTANT) else None
    if op is CAST:
        return _cast(first, node.dtype)
    if op is COMPLEX or not all(x.dtype.char in "FD" for x in inputs if x.node.type.inexact):
        return None
    if op.view and first.node.op not in (COMPLEX, CONSTANT):  # of numbers that are in memory anyway
        return None
    if op.linear and is_complex(node):
        sides = zip(*(_pair(x) if is_complex(x.node) else (x, x) for x in inputs))
        return tuple(op(*side, **node.params) for side in sides)
    if (op.plain or op).bilinear:
        return _bilinear(node, _pair(first), _pair(inputs[1]))
    if op is POWER and (exponent := fill_value(node.inputs[1])) is not None and node.shape == first.shape:
        whole = 0 < abs(exponent) <= tuning.LARGEST_POWER and exponent == int(exponent.real)
        return _whole_power(_pair(first), int(exponent.real)) if whole else None
    return _FORMULAS[op](*(part for x in inputs for part in _pair(x))) if op in _FORMULAS else None


def in_parts(graph: Graph) -> Graph:
    """The bodies of loops and conditionals get pairs too, but are left for another run to rewrite."""

    def chosen(node: Node) -> bool:
        return bool(node.inputs) and any(map(is_complex, (node, *node.inputs)))

    def rule(node: Node, inputs: list[Array]) -> Array | Sequence[Array] | None:
        if node.op in (SCAN, COND):
            return _control(node, inputs)
        result = _in_parts(node, inputs)
        if not isinstance(result, tuple):
            return result
        for part, name in zip(result, ("real", "imag")):
            part.node.name = part.node.name or (node.name and f"{node.name}_{name}")
        return COMPLEX(*result)

    return retraced(graph, chosen, rule) if any(map(is_complex, graph.nodes)) else graph
