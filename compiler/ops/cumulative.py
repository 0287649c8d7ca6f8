"""Running sums, products and extremes along the last axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.ops.c_forms import along_lines
from gradfuse.compiler.ops.elementwise import absorb, absorbing_multiply
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.precision import drifts, in_double
from gradfuse.compiler.ops.ufuncs import logaddexp_weight


def linear_recurrence(a: Array, b: Array, reverse: bool = False) -> Array:
    """y[i] = a[i] * y[i - 1] + b[i] in log2(n) steps, where a zero silences inf and NaN. `a[0]` is not read.

    With `reverse` it is the transpose: y[i] = a[i + 1] * y[i + 1] + b[i].
    """
    total = np.array(b)
    y, links = (total[..., ::-1], a[..., :0:-1]) if reverse else (total, a[..., 1:])
    step = 1
    while step < y.shape[-1]:
        y[..., step:] += absorbing_multiply(y[..., :-step], links, True)
        links = absorbing_multiply(links[..., step:], links[..., :-step], True)
        step *= 2
    return total


def cumprod_cotangent(g: Array, x: Array, out: Array) -> Array:
    """The cotangent of x, for out = cumprod(x). It divides by x only if no product is 0 or out of range."""
    terms, tiny = g * out, np.finfo(x.dtype).tiny
    if np.all(np.abs(out) >= tiny) and np.all((np.abs(terms) >= tiny) | (g == 0)):
        quotient = np.cumsum(terms[..., ::-1], -1)[..., ::-1] / x
        if np.isfinite(quotient).all():
            return quotient
    result = linear_recurrence(x, g, True)
    result[..., 1:] = absorbing_multiply(result[..., 1:], out[..., :-1], True)
    return result


def running_maximum(x: Array) -> Array:
    return np.maximum.accumulate(x, -1)


def running_minimum(x: Array) -> Array:
    return np.minimum.accumulate(x, -1)


def running_logaddexp(x: Array) -> Array:
    return np.logaddexp.accumulate(x, -1)


def _is_first(x: Array) -> Array:
    return np.arange(x.shape[-1], like=x) == 0


def previous(x: Array, first: Any) -> Array:
    """Each element's predecessor along the last axis. A roll keeps a named size as it is, which slices would not."""
    return np.where(_is_first(x), first, np.roll(x, 1, -1))


def _recurrence_rule(i: int, g: Array, out: Array, a: Array, b: Array, reverse: bool = False) -> Array:
    back = RECURRENCE(a, g, reverse=not reverse)
    if i == 1:
        return back
    return absorb(previous(back, 0), out, True) if reverse else absorb(back, previous(out, 0), True)


def _cumprod_cotangent_rule(i: int, h: Array, result: Array, g: Array, x: Array, out: Array) -> Array:
    # The result is previous(out, 1) * after, which needs no division.
    after, onward = RECURRENCE(x, g, reverse=True), RECURRENCE(x, absorb(h, previous(out, 1), True))
    if i == 2:
        return np.roll(np.where(_is_first(x), 0, absorb(h, after, True)), -1, -1)
    return onward if i == 0 else absorb(previous(onward, 0), after, True)


def _extreme_rule(i: int, g: Array, out: Array, x: Array) -> Array:
    winners, unchanged = (x == out).astype(g.dtype), (out == np.roll(out, 1, -1)).astype(g.dtype)
    return absorb(winners, RECURRENCE(unchanged, g / RECURRENCE(unchanged, winners), reverse=True))


def _logaddexp_rule(i: int, g: Array, out: Array, x: Array) -> Array:
    before = previous(out, -np.inf)
    own = np.where(_is_first(x), 1, logaddexp_weight(x, before))
    return absorb(own, RECURRENCE(logaddexp_weight(before, x), g, reverse=True), True)


def _cumsum_rule(i: int, g: Array, out: Array, x: Array, axis: int) -> Array:
    g = in_double(g) if drifts(g.dtype, g.shape[-1:]) else g
    return CUMSUM(g[..., ::-1], axis=-1)[..., ::-1]


def same_type(x: Type, *others: Type, **params: object) -> Type:
    return x


def _along_last(op: Kernel) -> Callable[[Array], Array]:
    # NumPy widens small integers unless it is told not to.
    return lambda x: op(x, axis=-1) if x.dtype.kind in "fc" or x.dtype == np.int_ else op(x, axis=-1, dtype=x.dtype)


def _running(function: Callable[[Array], Array], rule: Callable[..., Array], cost: int) -> Kernel:
    return Kernel(function, same_type, rule, core=(1,), discards=True, routines=along_lines(function.__name__, cost))


def _without_division(g: Array, x: Array, out: Array) -> Array:
    before = np.concatenate([np.ones_like(out[..., :1]), out[..., :-1]], -1)
    return absorb(RECURRENCE(x, g, reverse=True), before, True)


RECURRENCE = Kernel(
    linear_recurrence,
    same_type,
    _recurrence_rule,
    core=(1, 1),
    discards=True,
    routines=along_lines("linear_recurrence", 6, "reverse"),
)
CUMPROD_COTANGENT = Kernel(
    cumprod_cotangent, same_type, _cumprod_cotangent_rule, core=(1, 1, 1), discards=True, written_out=_without_division
)
CUMSUM: Kernel = Kernel(np.cumsum, same_type, _cumsum_rule, core=(1,), routines=along_lines("cumsum", 3), linear=True)
CUMPROD = Kernel(
    np.cumprod,
    same_type,
    lambda i, g, out, x, axis: CUMPROD_COTANGENT(g, x, out),
    core=(1,),
    routines=along_lines("cumprod", 3),
)

RUNNING: dict[Any, Callable[[Array], Array]] = {
    np.add: _along_last(CUMSUM),
    np.multiply: _along_last(CUMPROD),
    np.maximum: _running(running_maximum, _extreme_rule, 4),
    np.minimum: _running(running_minimum, _extreme_rule, 4),
    np.logaddexp: _running(running_logaddexp, _logaddexp_rule, 150),
}
