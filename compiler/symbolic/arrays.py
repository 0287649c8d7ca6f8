"""What the primitives that are not elementwise do to arrays of formulas. Keyed by the op's name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from gradfuse.compiler.ir import Array, Op
from gradfuse.compiler.ops.contract import terms
from gradfuse.compiler.symbolic.algebra import Algebra, as_formulas
from gradfuse.compiler.symbolic.exact import Formula
from gradfuse.compiler.symbolic.forms import FORMS, Form, absorbing_multiply

ArrayForm = Callable[..., Any]  # (algebra, *inputs, **params) -> an array of formulas, or a tuple of them

# Ops that only move elements, with the number of leading inputs that they move. The rest are positions.
MOVES: dict[str, int | None] = {
    **dict.fromkeys("reshape transpose broadcast contiguous roll slice slice_at gather".split(), 1),
    **dict.fromkeys(("sliding_window_view", "above_diagonal"), 1),
    **dict.fromkeys(("put_slice", "put_at", "scatter"), 2),
    **dict.fromkeys(("stack", "concatenate"), None),
}
_READS = {"put_slice": "slice", "put_at": "slice_at", "scatter": "gather"}


def _numbered(x: Array, start: int = 0) -> Array:
    return np.arange(start, start + x.size).reshape(x.shape)


def _added(algebra: Algebra, x: Array, values: Array, targets: Array) -> Array:
    """`x` with each value added to the element that its target numbers."""
    result = x.flatten()
    algebra.spend(targets.size)
    for target, value in np.broadcast(targets, values):
        result[target] = algebra.checked(result[target] + value)
    return result.reshape(x.shape)


def move(algebra: Algebra, op: Op, arrays: list[Array], positions: list[Array], params: dict[str, Any]) -> Array:
    """The op itself runs, on the elements' numbers."""
    if params.get("add"):
        place = {key: value for key, value in params.items() if key != "add"}
        targets = Op.registry[_READS[op.name]].evaluate(_numbered(arrays[0]), *positions, **place)
        return _added(algebra, arrays[0], arrays[1], np.asarray(targets))
    starts = np.cumsum([0] + [x.size for x in arrays])
    picked = op.evaluate(*map(_numbered, arrays, starts), *positions, **params)
    return np.concatenate([x.ravel() for x in arrays])[np.ravel(picked)].reshape(np.shape(picked))


def _overlap_add(algebra: Algebra, windows: Array, axis: int) -> Array:
    zeros = Op.registry["overlap_add"].evaluate(np.zeros(windows.shape, int), axis=axis)
    targets = np.lib.stride_tricks.sliding_window_view(_numbered(zeros), windows.shape[-1], axis)
    return _added(algebra, as_formulas(zeros), windows, targets)


def _convolve(algebra: Algebra, a: Array, v: Array, mode: str, absorbing: object = None) -> Array:
    width = v.shape[-1]
    if mode == "full":
        zeros = as_formulas(np.zeros((*a.shape[:-1], width - 1)))
        a = np.concatenate([zeros, a, zeros], -1)
    windows = np.lib.stride_tricks.sliding_window_view(a, width, -1)
    return algebra.reduce(sp.Add, algebra.each(sp.Mul, windows, v[..., None, ::-1]), (a.ndim,))


def _reduction(form: Form) -> ArrayForm:
    return lambda algebra, x, axes: algebra.reduce(form, x, axes)


def _extreme(form: Form) -> ArrayForm:
    return lambda algebra, x, axes: algebra.reduce(lambda *values: algebra.apply(form, *values), x, axes)


def _contract(algebra: Algebra, a: Array, b: Array, spec: str, both: bool = False) -> Array:
    left, right, result = terms(spec)
    order = result + "".join(label for label in left if label not in result)

    def aligned(x: Array, term: str) -> Array:
        moved = x.transpose([term.index(label) for label in order if label in term])
        return np.expand_dims(moved, [axis for axis, label in enumerate(order) if label not in term])

    products = algebra.each(lambda x, y: absorbing_multiply(x, y, True), aligned(a, left), aligned(b, right))
    return algebra.reduce(sp.Add, products, tuple(range(len(result), len(order))))


def _running(name: str) -> ArrayForm:
    def run(algebra: Algebra, x: Array, **params: object) -> Array:
        result, step = x.copy(), algebra.form(name)
        for i in range(1, x.shape[-1]):
            result[..., i] = algebra.each(step, result[..., i - 1], x[..., i])
        return result

    return run


def _recurrence(algebra: Algebra, a: Array, b: Array, reverse: bool = False) -> Array:
    result = b.copy()
    y, links = (result[..., ::-1], a[..., :0:-1]) if reverse else (result, a[..., 1:])
    for i in range(1, y.shape[-1]):
        y[..., i] = algebra.each(lambda link, last, own: link * last + own, links[..., i - 1], y[..., i - 1], y[..., i])
    return result


def _cumprod_cotangent(algebra: Algebra, g: Array, x: Array, out: Array) -> Array:
    result = _recurrence(algebra, x, g, reverse=True)
    result[..., 1:] = algebra.each(sp.Mul, result[..., 1:], out[..., :-1])
    return result


def _minor(a: Array, row: int, column: int) -> Array:
    return np.delete(np.delete(a, row, -2), column, -1)


def _cofactor(algebra: Algebra, a: Array, row: int, column: int) -> Array:
    minor = _determinant(algebra, _minor(a, row, column))
    return algebra.each(FORMS["negative"], minor) if (row + column) % 2 else minor


def _determinant(algebra: Algebra, a: Array) -> Array:
    """By cofactors, which divides by nothing that could be 0."""
    size = a.shape[-1]
    if size < 2:
        return a[..., 0, 0] if size else as_formulas(np.ones(a.shape[:-2]))
    algebra.spend(size * size)
    cofactors = np.stack([_cofactor(algebra, a, 0, column) for column in range(size)], -1)
    return algebra.reduce(sp.Add, algebra.each(sp.Mul, a[..., 0, :], cofactors), (a.ndim - 2,))


def _cofactors(algebra: Algebra, a: Array, determinant: Array = None) -> Array:
    result = np.empty(a.shape, object)
    for row, column in np.ndindex(a.shape[-2:]):
        result[..., row, column] = _cofactor(algebra, a, row, column)
    return result


def _inverse(algebra: Algebra, a: Array) -> Array:
    return algebra.each(FORMS["divide"], _cofactors(algebra, a).mT, _determinant(algebra, a)[..., None, None])


def _solve(algebra: Algebra, a: Array, b: Array) -> Array:
    products = algebra.each(sp.Mul, _cofactors(algebra, a).mT[..., None], b[..., None, :, :])
    numerators = algebra.reduce(sp.Add, products, (products.ndim - 2,))
    return algebra.each(FORMS["divide"], numerators, _determinant(algebra, a)[..., None, None])


def _slogdet(algebra: Algebra, a: Array) -> tuple[Array, Array]:
    def log_size(x: Formula) -> Formula:
        return algebra.apply(lambda value: sp.log(abs(value)), x)

    determinant = _determinant(algebra, a)
    return algebra.each(lambda x: algebra.apply(sp.sign, x), determinant), algebra.each(log_size, determinant)


def _power_table(algebra: Algebra, x: Array, length: int) -> Array:
    return algebra.each(sp.Pow, x[..., None], as_formulas(np.arange(length)))


def _several(*functions: Form) -> ArrayForm:
    return lambda algebra, x: tuple(algebra.each(lambda v, f=f: algebra.apply(f, v), x) for f in functions)


ARRAY_FORMS: dict[str, ArrayForm] = {
    **dict.fromkeys(("contract", "absorbing_contract"), _contract),
    **dict.fromkeys(("inv", "inverse_or_nan"), _inverse),
    **dict.fromkeys(("solve", "solve_cotangent"), _solve),
    "sum": _reduction(sp.Add),
    "prod": _reduction(sp.Mul),
    "any": _reduction(sp.Or),
    "all": _reduction(sp.And),
    "max": _extreme(FORMS["maximum"]),
    "min": _extreme(FORMS["minimum"]),
    "cumsum": _running("add"),
    "cumprod": _running("multiply"),
    "power_table": _power_table,
    "running_maximum": _running("maximum"),
    "running_minimum": _running("minimum"),
    "running_logaddexp": _running("logaddexp"),
    "linear_recurrence": _recurrence,
    "cumprod_cotangent": _cumprod_cotangent,
    "overlap_add": _overlap_add,
    "convolve_lines": _convolve,
    "det": _determinant,
    "cofactors": _cofactors,
    "slogdet": _slogdet,
    "airy": _several(sp.airyai, sp.airyaiprime, sp.airybi, sp.airybiprime),
    "fresnel": _several(sp.fresnels, sp.fresnelc),
    "sici": _several(sp.Si, sp.Ci),
}
