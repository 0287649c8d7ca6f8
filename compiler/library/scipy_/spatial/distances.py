"""Distances. They are made of differences: expanding the squares would cancel where points are close."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.spatial
from scipy.spatial import distance

from gradfuse.compiler.errors import BadTypeError, ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.foreign import as_it_stands
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.distances import ABOVE_DIAGONAL, FROM_ABOVE_DIAGONAL, SQUARED_DISTANCES
from gradfuse.compiler.ops.elementwise import NORM_ROOT, nonzero_or_one
from gradfuse.compiler.tracing.define import asarray, cast, implements, inexact, is_traced, operand
from gradfuse.compiler.tracing.trace import current

# Each metric takes vectors along the last axis of u and v, which broadcast.


def _weights(w: Any, u: Array) -> Array:
    w = asarray(w, np.float64)
    if w.ndim != 1 or not sizes.agree(w.shape[0], u.shape[-1]):
        raise ShapeError(f"weights of shape {w.shape} do not match vectors of length {u.shape[-1]}")
    require(~(w < 0), "the weights of a distance must not be negative")
    return w


def _total(terms: Array, w: Any) -> Array:
    return np.sum(terms if w is None else terms * _weights(w, terms), -1)


def _power(x: Array, p: Any) -> Array:
    """x ** p, with slope 0 at 0."""
    return np.where(x == 0, 0, nonzero_or_one(x) ** p)


def _inner(u: Array, v: Array) -> Array:
    if u.ndim == 3:  # every row with every other
        return u[:, 0] @ v[0].T
    return np.sum(u * v, -1)


def _sqeuclidean(u: Array, v: Array, w: Any = None) -> Array:
    return _total(np.square(u - v), w)


def _euclidean(u: Array, v: Array, w: Any = None) -> Array:
    d = u - v
    return NORM_ROOT(_total(d.real**2 + d.imag**2 if d.dtype.kind == "c" else np.square(inexact(d)), w))


def _cityblock(u: Array, v: Array, w: Any = None) -> Array:
    return _total(abs(u - v), w)


def _chebyshev(u: Array, v: Array, w: Any = None) -> Array:
    gaps = abs(u - v)
    return np.max(gaps if w is None else np.where(_weights(w, gaps) > 0, gaps, 0), -1)


def _minkowski(u: Array, v: Array, p: Any = 2, w: Any = None) -> Array:
    if not is_traced(p) and p in (1, 2, math.inf):
        return inexact({1: _cityblock, 2: _euclidean, math.inf: _chebyshev}[p](u, v, w))
    p = operand(p) if is_traced(p) else float(p)
    require((p > 0) & (p < math.inf), "the p of a Minkowski distance must be positive, and finite if it is traced")
    total = _total(_power(inexact(abs(u - v)), p), w)
    return cast(_power(total, 1 / p), total.dtype)


def _seuclidean(u: Array, v: Array, V: Any) -> Array:
    return _euclidean(u, v, 1 / asarray(V, np.float64))


def _mahalanobis(u: Array, v: Array, VI: Any) -> Array:
    d = u - v
    return NORM_ROOT(inexact(np.sum((d @ np.atleast_2d(asarray(VI))) * d, -1)))


def _correlation(u: Array, v: Array, w: Any = None, centered: bool = True) -> Array:
    if "c" in (u.dtype.kind, v.dtype.kind):
        raise BadTypeError("a cosine or correlation distance cannot take complex values", "Pass real vectors.")
    u, v, w = inexact(u), inexact(v), None if w is None else _weights(w, u)
    if centered:
        u, v = (x - (x.mean(-1) if w is None else (x * w).sum(-1) / w.sum())[..., None] for x in (u, v))
    u, v = (x / np.sqrt(np.sum(x * x if w is None else x * x * w, -1, keepdims=True)) for x in (u, v))
    d = 1 - _inner(u if w is None else u * w, v)
    return d + STOP_GRADIENT(np.clip(d, 0, 2) - d)  # only rounding leaves that range


def _cosine(u: Array, v: Array, w: Any = None) -> Array:
    return _correlation(u, v, w, centered=False)


def _braycurtis(u: Array, v: Array, w: Any = None) -> Array:
    v = cast(v, np.float64)
    return _total(abs(u - v), w) / _total(abs(u + v), w)


def _canberra(u: Array, v: Array, w: Any = None) -> Array:
    v = cast(v, np.float64)
    terms = abs(u - v) / nonzero_or_one(abs(u) + abs(v))
    # Between two vectors SciPy skips NaN; between rows it does not.
    return _total(np.where(np.isnan(terms), 0, terms) if u.ndim == 1 else terms, w)


_METRICS: dict[str, tuple[Callable[..., Array], str]] = {
    "braycurtis": (_braycurtis, ""),
    "canberra": (_canberra, ""),
    "chebyshev": (_chebyshev, "chebychev cheby cheb ch"),
    "cityblock": (_cityblock, "cblock cb c"),
    "correlation": (_correlation, "co"),
    "cosine": (_cosine, "cos"),
    "euclidean": (_euclidean, "euclid eu e"),
    "mahalanobis": (_mahalanobis, "mahal mah"),
    "minkowski": (_minkowski, "mi m pnorm"),
    "seuclidean": (_seuclidean, "se s"),
    "sqeuclidean": (_sqeuclidean, "sqe sqeuclid"),
}
_BY_NAME = {alias: metric for name, (metric, aliases) in _METRICS.items() for alias in (name, *aliases.split())}


def _register(name: str, metric: Callable[..., Array]) -> None:
    @implements(getattr(distance, name), view=True)
    def between(u: Array, v: Array, *args: Any, **options: object) -> Array:
        if u.ndim != 1 or v.ndim != 1:
            raise ShapeError(f"{name} takes two vectors, not shapes {u.shape} and {v.shape}", "Use cdist for rows.")
        if metric is _sqeuclidean:
            u, v = inexact(u), inexact(v)
        result = metric(u, v, *args, **options)
        p = args[0] if args else options.get("p", 2)
        if metric in (_euclidean, _seuclidean) or (metric is _minkowski and not is_traced(p) and p == 2):
            sample = np.ones(2, np.float32)
            if type(distance.euclidean(sample, sample)) is float:  # as it is before SciPy 1.18
                return current().wrap(cast(result, np.float64).node, weak=True)
        return result


for _name, (_metric, _) in _METRICS.items():
    _register(_name, _metric)


def _points(x: Array) -> Array:
    if x.ndim != 2:
        raise ShapeError(f"the points must be the rows of a matrix, not of shape {x.shape}")
    if x.dtype.kind == "c":
        raise BadTypeError("the points must be real", "Stack their real and imaginary parts.")
    return cast(x, np.float64)


def _between_rows(metric: Callable[..., Array], a: Array, b: Array, sample: list[Array], **options: object) -> Array:
    """`sample` holds the points from which a variance that is not given is estimated."""
    if not sizes.agree(a.shape[1], b.shape[1]):
        raise ShapeError(f"points of shapes {a.shape} and {b.shape} differ in their number of columns")
    options = {key: value for key, value in options.items() if value is not None}
    if metric is _minkowski and not is_traced(options.get("p")) and options.get("p", 2) == 2:
        metric, options = _euclidean, {key: value for key, value in options.items() if key != "p"}
    if metric in (_euclidean, _sqeuclidean) and not options:
        squares = SQUARED_DISTANCES(a, b)
        return NORM_ROOT(squares) if metric is _euclidean else squares
    if metric is _seuclidean and "V" not in options:
        options["V"] = np.concatenate(sample).var(0, ddof=1)
    if metric is _mahalanobis and "VI" not in options:
        points = np.concatenate(sample)
        require(points.shape[0] > points.shape[1], "there are too few points to estimate their covariance")
        centred = points - points.mean(0)
        options["VI"] = np.linalg.inv(centred.T @ centred / (points.shape[0] - 1))
    return metric(a[:, None], b[None], **options)


@implements(distance.cdist)
def cdist(XA: Array, XB: Array, metric: Any = "euclidean", **options: object) -> Array:
    if not isinstance(metric, str) or metric.lower() not in _BY_NAME:
        return as_it_stands(distance.cdist, XA, XB, metric, **options)
    a, b = _points(XA), _points(XB)
    return _between_rows(_BY_NAME[metric.lower()], a, b, [a, b], **options)


@implements(distance.pdist)
def pdist(X: Array, metric: Any = "euclidean", **options: object) -> Array:
    if not isinstance(metric, str) or metric.lower() not in _BY_NAME:
        return as_it_stands(distance.pdist, X, metric, **options)
    x = _points(X)
    return ABOVE_DIAGONAL(_between_rows(_BY_NAME[metric.lower()], x, x, [x], **options))


def _side(pairs: Any) -> Any:
    """The number of points that make this many pairs."""
    static = isinstance(pairs, int)
    for n in [(1 + math.isqrt(1 + 8 * pairs)) // 2] if static else map(sizes.Size, pairs.names):
        if n * (n - 1) // 2 == pairs:
            require(n > 0, "squareform needs at least one point")
            return n
    raise ShapeError(f"{pairs} is not known to be a number of pairs, n * (n - 1) // 2")


@implements(distance.squareform)
def squareform(X: Array, force: str = "no", checks: bool = True) -> Array:
    if X.ndim not in {"tomatrix": (1,), "tovector": (2,)}.get(force.lower(), (1, 2)):
        raise ShapeError(f"squareform cannot take an array of shape {X.shape} with force={force!r}")
    if X.ndim == 1:
        upper = FROM_ABOVE_DIAGONAL(X, n=_side(X.shape[0]))
        return upper + upper.T
    if not sizes.agree(*X.shape):
        raise ShapeError(f"a distance matrix must be square, not of shape {X.shape}")
    if checks:
        require(X == X.T, "a distance matrix must be symmetric")
        require(np.diagonal(X) == 0, "a distance matrix must have zeros on its diagonal")
    return ABOVE_DIAGONAL(X)


@implements(scipy.spatial.minkowski_distance)
def minkowski_distance(x: Array, y: Array, p: Any = 2) -> Array:
    dtype = np.result_type(x.dtype, y.dtype, np.float64)
    return _minkowski(cast(x, dtype), cast(y, dtype), p)


@implements(scipy.spatial.distance_matrix)
def distance_matrix(x: Array, y: Array, p: Any = 2, threshold: int = 1000000) -> Array:
    return cdist(x, y, "minkowski", p=p)  # `threshold` only bounds SciPy's temporaries
