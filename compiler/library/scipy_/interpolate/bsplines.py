"""`BSpline` and its makers, where the knots or the coefficients are traced."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import interpolate

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.library.scipy_.interpolate.basis import Condition, basis, clamped, combined, not_a_knot, through
from gradfuse.compiler.library.scipy_.interpolate.piecewise import column, placed
from gradfuse.compiler.library.scipy_.interpolate.splines import double, samples
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axis, asarray, fresh, full, implements, is_traced

_EXTENSIONS = "extrapolate", "zeros", "raise", "const"
_NAMED_ENDS = {"clamped": [(1, 0.0)], "natural": [(2, 0.0)], "not-a-knot": []}


@dataclass(frozen=True, eq=False)
class Spline(StandIn):
    """Stands for a BSpline, with the same attributes."""

    t: Array
    c: Array
    k: int
    extrapolate: bool | str = True
    axis: int = 0

    _noun, _advice = "a BSpline", "Call it, or use derivative(), antiderivative() or integrate()."
    tck = property(lambda self: (self.t, self.c, self.k))
    _count = property(lambda self: self.t.shape[0] - self.k - 1)
    _ends = property(lambda self: (self.t[self.k], self.t[self._count]))

    def _is(self, cls: type) -> bool:
        return issubclass(interpolate.BSpline, cls)

    def __call__(self, x: object, nu: int = 0, extrapolate: bool | str | None = None) -> Array:
        require(nu >= 0, "the order of a derivative must not be negative")
        at, (low, high) = asarray(x, np.float64), self._ends
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            at = low + (at - low) % (high - low)
        values = combined(self.c, [basis(self.t, self.k, at, operator.index(nu))])
        if not extrapolate:
            values = np.where(column((at < low) | (at > high), self.c), np.nan, values)
        return fresh(placed(values, at.ndim, self.axis), name="scipy.interpolate.BSpline")

    def derivative(self, nu: int = 1) -> Spline:
        if nu <= 0:
            return self.antiderivative(-nu) if nu else self
        require(nu <= self.k, "the order of a derivative must not pass the degree of the spline")
        widths = self.t[self.k + 1 : -1] - self.t[1 : self._count]
        require(widths != 0, "the spline has no derivative at a knot that is repeated so often")
        c = np.diff(self.c[: self._count], axis=0) * self.k / column(widths, self.c)
        padded = np.concatenate([c, np.zeros((self.k, *c.shape[1:]))])
        return replace(self, t=self.t[1:-1], c=padded, k=self.k - 1).derivative(nu - 1)

    def antiderivative(self, nu: int = 1) -> Spline:
        if nu <= 0:
            return self.derivative(-nu)
        widths = self.t[self.k + 1 :] - self.t[: self._count]
        areas = np.cumsum(self.c[: self._count] * column(widths, self.c), 0) / (self.k + 1)
        c = np.concatenate([np.zeros_like(areas[:1]), areas, np.repeat(areas[-1:], self.k + 2, 0)])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return Spline(clamped(self.t, self.t, 0), c, self.k + 1, extrapolate, self.axis).antiderivative(nu - 1)

    def integrate(self, a: object, b: object, extrapolate: bool | str | None = None) -> Array:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            raise unhandled("BSpline.integrate", "a periodic spline")
        start, stop = (asarray(x) if extrapolate else np.clip(asarray(x), *self._ends) for x in (a, b))
        primitive = self.antiderivative()
        return primitive(stop, 0, True) - primitive(start, 0, True)


@implements(interpolate.BSpline)
def bspline(t: Array, c: Array, k: int, extrapolate: bool | str = True, axis: int = 0) -> Spline:
    axis, k = as_axis(axis, c.ndim), operator.index(k)
    if t.ndim != 1 or k < 0 or not k + 1 <= len(t) - k - 1 <= c.shape[axis]:
        raise ShapeError(f"knots of shape {t.shape} and coefficients of shape {c.shape} make no spline of degree {k}")
    require(np.diff(t) >= 0, "the knots must be in order")
    return Spline(double(t).copy(), np.moveaxis(double(c), axis, 0).copy(), k, extrapolate, axis)


table.register(
    interpolate.BSpline.construct_fast.__func__,
    lambda cls, t, c, k, *a, **named: Spline(asarray(t), asarray(c), k, *a, **named),
)


def _conditions(end: Any) -> list[Condition]:
    if isinstance(end, str) and end not in _NAMED_ENDS:
        raise unhandled("scipy.interpolate.make_interp_spline", f"bc_type={end!r}")
    pairs = _NAMED_ENDS[end] if isinstance(end, str) else end or ()
    return [(operator.index(nu), asarray(value)) for nu, value in pairs]


@implements(interpolate.make_interp_spline)
def make_interp_spline(
    x: Array,
    y: Array,
    k: int = 3,
    t: Array | None = None,
    bc_type: Any = None,
    axis: int = 0,
    check_finite: bool = True,
) -> Spline:
    (x, y, axis), k = samples(x, y, axis), operator.index(k)
    ends = list(map(_conditions, (bc_type, bc_type) if bc_type is None or isinstance(bc_type, str) else bc_type))
    if check_finite:
        require(np.isfinite(y), "the values must be finite")
    if k == 0:
        require(t is None and not any(ends), "a spline of degree 0 takes no knots or end conditions")
        return Spline(np.append(x, x[-1]), y.copy(), 0, axis=axis)
    if t is None:
        t = clamped(x, x[1:-1], k) if any(ends) else not_a_knot(x, k)
    require((x[0] >= t[k]) & (x[-1] <= t[-k - 1]), "the points must lie between the knots")
    return bspline(t, np.moveaxis(through(double(t), k, x, y, ends), 0, axis), k, axis=axis)


@implements(interpolate.make_lsq_spline)
def make_lsq_spline(
    x: Array, y: Array, t: Array, k: int = 3, w: Array | None = None, axis: int = 0, check_finite: bool = True
) -> Spline:
    axis, found = as_axis(axis, y.ndim), basis(double(t), k, double(x))
    design = full((x.shape[0], t.shape[0] - k - 1), 0.0).copy()
    design[np.arange(x.shape[0])[:, None], found.numbers] = found.values
    y, scale = np.moveaxis(double(y), axis, 0), 1 if w is None else w[:, None]
    q, r = np.linalg.qr(design * scale)
    c = np.linalg.solve(r, q.T @ (y.reshape(x.shape[0], -1) * scale))
    return Spline(double(t).copy(), c.reshape(-1, *y.shape[1:]), k, axis=axis)


def _fitted(name: str, x: Array, y: Array, w: Array | None, k: int, s: object, inner: Array | None = None) -> Spline:
    """FITPACK's spline. It chooses the knots of one that smooths by a search, which has no derivative."""
    if inner is not None:
        return make_lsq_spline(x, y, clamped(x, inner, k), k, w)
    if is_traced(s) or s != 0:
        raise unhandled(f"scipy.interpolate.{name}", "smoothing: pass s=0, or give the knots")
    return make_interp_spline(x, y, k)


@implements(interpolate.splrep)
def splrep(x: Array, y: Array, w: Array | None = None, *, k: int = 3, s: object = None, t: Array | None = None) -> Any:
    found = _fitted("splrep", x, y, w, k, 0 if s is None and w is None else s, t)
    return found.t, np.concatenate([found.c, np.zeros(k + 1)]), k


@dataclass(frozen=True, eq=False)
class Univariate(StandIn):
    """Stands for a UnivariateSpline."""

    spline: Spline
    ext: int | str

    _noun, _advice = "a UnivariateSpline", "Call it, or use derivative(), antiderivative() or integral()."
    _eval_args = property(lambda self: self.spline.tck)

    def _is(self, cls: type) -> bool:
        return issubclass(interpolate.InterpolatedUnivariateSpline, cls)

    def __call__(self, x: object, nu: int = 0, ext: int | str | None = None) -> Array:
        return _call_univariate(self, x, nu, ext)

    def derivative(self, n: int = 1) -> Univariate:
        return Univariate(self.spline.derivative(n), 1 if self.ext in (3, "const") else self.ext)

    def antiderivative(self, n: int = 1) -> Univariate:
        return Univariate(self.spline.antiderivative(n), self.ext)

    def integral(self, a: object, b: object) -> Array:
        return self.spline.integrate(a, b, False)

    def get_coeffs(self) -> Array:
        return self.spline.c[: self.spline._count].copy()

    def get_knots(self) -> Array:
        return self.spline.t[self.spline.k : self.spline._count + 1].copy()


@implements(interpolate.UnivariateSpline)
def univariate(x: Array, y: Array, w: Array | None = None, *, k: int = 3, s: object = None, ext: Any = 0) -> Univariate:
    return Univariate(_fitted("UnivariateSpline", x, y, w, k, s), ext)


@implements(interpolate.InterpolatedUnivariateSpline)
def interpolated(x: Array, y: Array, w: Array | None = None, *, k: int = 3, ext: Any = 0) -> Univariate:
    return Univariate(make_interp_spline(x, y, k), ext)


@implements(interpolate.LSQUnivariateSpline)
def least_squares(x: Array, y: Array, t: Array, w: Array | None = None, *, k: int = 3, ext: Any = 0) -> Univariate:
    return Univariate(_fitted("LSQUnivariateSpline", x, y, w, k, None, t), ext)


@implements(interpolate.splev)
def splev(x: Array, tck: Any, der: int = 0, ext: int = 0) -> Array:
    t, c, k = tck.tck if isinstance(tck, interpolate.BSpline | Spline) else tck
    if (c := asarray(c)).ndim > 1:  # a curve, with a row for each coordinate
        require(isinstance(tck, tuple | list), "splev takes a BSpline only if its values are numbers")
        return [splev(x, (t, row, k), der, ext) for row in c]
    require(ext in range(4) and 0 <= der <= k, "ext must be from 0 to 3, and der from 0 to the degree")
    spline = bspline(t, c, k)
    low, high = spline._ends
    if ext == 2:
        require(~((x < low) | (x > high)), "a value lies outside the range of the spline")
    if ext == 3 and der:
        return as_it_stands(interpolate.splev, x, (t, c, k), der, ext)
    values = spline(np.clip(x, low, high) if ext == 3 else x, der)
    return np.where((x < low) | (x > high), 0, values) if ext == 1 else values


@implements(interpolate.UnivariateSpline.__call__)
def _call_univariate(self: Any, x: Array, nu: int = 0, ext: int | str | None = None) -> Array:
    mode = self.ext if ext is None else ext
    return splev(x, self._eval_args, nu, _EXTENSIONS.index(mode) if isinstance(mode, str) else mode)
