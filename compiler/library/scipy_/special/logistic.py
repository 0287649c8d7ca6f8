"""Exponentials and logarithms: the logistic family, entropies, robust losses and power transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.library.scipy_.special.rules import define, polynomial
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.c_forms import helper, libm
from gradfuse.compiler.ops.elementwise import ABSORBING_DIVIDE, absorb, nonzero_or_one
from gradfuse.compiler.tracing.define import Operand, as_axes, implements, inexact, promote


def _shift(x: Array, axis: AxisLike) -> Array:
    """The largest real part, or 0 if that is not finite. Results do not depend on it, so no gradient passes."""
    top = np.max(STOP_GRADIENT(x).real, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(top), top, 0)


@implements(special.logsumexp)
def logsumexp(
    a: Operand, axis: Any = None, b: Operand | None = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    if b is None:
        a = np.atleast_1d(inexact(a))
        top = _shift(a, axis)
        terms = np.exp(a - top)
    else:
        a, b = (np.atleast_1d(inexact(x)) for x in promote(a, b))
        top = _shift(np.where(b == 0, -np.inf, a), axis)
        terms = absorb(b, np.exp(a - top))
    total = terms.sum(axis, keepdims=keepdims)
    top = top if keepdims else np.squeeze(top, as_axes(axis, top.ndim))
    # A row with no weight at all passes no gradient, or it would spoil the other rows of a later logsumexp.
    empty = total == 0
    result = np.where(empty, -np.inf, np.log(np.where(empty, 1, abs(total) if return_sign else total)) + top)
    return (result, np.sign(total)) if return_sign else result


@implements(special.softmax)
def softmax(x: Array, axis: AxisLike | None = None) -> Array:
    terms = np.exp(x - STOP_GRADIENT(x).max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@implements(special.log_softmax)
def log_softmax(x: Array, axis: Any = None) -> Array:
    shifted = x - _shift(inexact(x), axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


if hasattr(special, "softplus"):  # from SciPy 1.15

    @implements(special.softplus)
    def softplus(x: Operand, **kwargs: Any) -> Array:
        return np.logaddexp(0, x, **kwargs)


def log1p_over(c: Array, x: Array) -> Array:
    """log1p(c * x) / c, smooth through c = 0."""
    product = absorb(c, x)
    near = abs(product) < 0.01
    series = polynomial(np.where(near, -product, 0), [1 / k for k in range(1, 10)])
    return np.where(near, x * series, np.log1p(product) / np.where(near, 1, c))


def _exprel_slope(x: Array) -> Array:
    near = abs(x) < 1  # where the closed form cancels
    far = np.where(near, 1, x)
    closed = np.exp(far) / far * (1 - 1 / far) + 1 / far / far
    return np.where(near, special.hyp1f1(2, 3, np.where(near, x, 0)) / 2, closed)


def _boxcox_in_power(out: Array, log: Array, power: Array) -> Array:
    return np.where(np.isinf(log), -out / nonzero_or_one(power), log * log * _exprel_slope(power * log))


def _inverse_boxcox_in_power(x: Array, y: Array, power: Array) -> Array:
    return -_boxcox_in_power(y, log1p_over(power, y), power) * x ** (1 - power)


def _ratio(x: Array, y: Array) -> Array:
    """x / y, but 0 where x is 0."""
    return ABSORBING_DIVIDE(x, y)


def _log_ratio(x: Array, y: Array) -> Array:
    return np.log(x) - np.log(y)


def _where_finite(out: Array, slope: Array) -> Array:
    """Outside their domains the entropies are constant, at an infinity."""
    return np.where(np.isinf(out), 0, slope)


def _weighted(logarithm: np.ufunc) -> Callable[[Array, Array], Array | None]:
    return lambda x, y: np.where((x == 0) & (y == y), 0, x * logarithm(y)) if y.dtype.kind == "f" else None


def _pseudo_huber_in_delta(out: Array, delta: Array, r: Array) -> Array:
    length = nonzero_or_one(np.hypot(delta, r))
    excess = r * (r / (length + delta))  # length - delta, without cancelling
    return excess * (excess / length)


define(special.expit, lambda out, x: out * special.expit(-x), c=helper("expit", 30), saturates=True)
define(special.log_expit, lambda out, x: special.expit(-x), c=helper("log_expit", 50), saturates=True)
define(special.logit, lambda out, p: 1 / (p * (1 - p)))
define(
    special.expm1, lambda out, x: np.exp(x), name="scipy_expm1", c=helper("expm1", 20), overflows=True, saturates=True
)
define(special.log1p, lambda out, x: 1 / (1 + x), name="scipy_log1p", c=helper("log1p", 20))
define(special.cbrt, lambda out, x: 1 / (3 * out * out), name="scipy_cbrt", c=libm("cbrt"))
define(special.exp2, lambda out, x: math.log(2) * out, name="scipy_exp2", c=libm("exp2"), overflows=True)
define(special.exp10, lambda out, x: math.log(10) * out, overflows=True)
define(special.cosm1, lambda out, x: -np.sin(x))
define(special.exprel, lambda out, x: _exprel_slope(x))

define(
    special.xlogy,
    lambda out, x, y: np.log(y),
    lambda out, x, y: _ratio(x, y),
    discards=True,
    written_out=_weighted(np.log),
)
define(
    special.xlog1py,
    lambda out, x, y: np.log1p(y),
    lambda out, x, y: _ratio(x, 1 + y),
    discards=True,
    written_out=_weighted(np.log1p),
)
define(
    special.entr,
    lambda out, x: _where_finite(out, -1 - np.log(x)),
    written_out=lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
)
define(
    special.rel_entr,
    lambda out, x, y: _where_finite(out, 1 + _log_ratio(x, y)),
    lambda out, x, y: _where_finite(out, -_ratio(x, y)),
    discards=True,
)
define(
    special.kl_div,
    lambda out, x, y: _where_finite(out, _log_ratio(x, y)),
    lambda out, x, y: _where_finite(out, 1 - _ratio(x, y)),
)

define(
    special.huber,
    lambda out, delta, r: np.where(delta < 0, 0, np.maximum(abs(r) - delta, 0)),
    lambda out, delta, r: np.where(delta < 0, 0, np.clip(r, -delta, delta)),
)
define(
    special.pseudo_huber,
    lambda out, delta, r: np.where(delta < 0, 0, _pseudo_huber_in_delta(out, delta, r)),
    lambda out, delta, r: np.where(delta < 0, 0, r * (delta / nonzero_or_one(np.hypot(delta, r)))),
)

define(special.boxcox, lambda out, x, p: x ** (p - 1), lambda out, x, p: _boxcox_in_power(out, np.log(x), p))
define(special.boxcox1p, lambda out, x, p: (1 + x) ** (p - 1), lambda out, x, p: _boxcox_in_power(out, np.log1p(x), p))
define(special.inv_boxcox, lambda out, y, p: out ** (1 - p), _inverse_boxcox_in_power)
define(
    special.inv_boxcox1p,
    lambda out, y, p: (1 + out) ** (1 - p),
    lambda out, y, p: _inverse_boxcox_in_power(1 + out, y, p),
)
