"""The distributions in several variables."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from scipy import linalg, special, stats

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.types import ShapeLike
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_.special.gaps import gammaln_gap
from gradfuse.compiler.library.scipy_.stats.frozen import Frozen, held
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, fresh, full, inexact, is_traced

_SINGULAR = 1e6 * np.finfo(float).eps  # SciPy takes an eigenvalue for 0 below this share of the largest


def _whitened(name: str, x: Any, centre: Any, matrix: Any, allow_singular: bool) -> tuple[Array, Array, Any]:
    """Each point's squared Mahalanobis distance, half of the log determinant, and the dimension."""
    matrix = 1.0 if matrix is None else matrix.covariance if isinstance(matrix, stats.Covariance) else matrix
    if not is_traced(matrix):
        spectrum = np.linalg.eigvalsh(matrix) if np.ndim(matrix) == 2 else np.asarray(matrix)
        if spectrum.min() <= _SINGULAR * spectrum.max():
            raise unhandled(f"scipy.stats.{name}", "a matrix that is not positive definite")
    elif allow_singular:
        raise unhandled(f"scipy.stats.{name}", "allow_singular=True")
    x, matrix = asarray(x, float), asarray(matrix, float)
    centre = full(matrix.shape[0] if matrix.ndim > 1 else 1, 0.0) if centre is None else asarray(centre, float)
    dim = centre.size
    if dim == 1:
        centre, matrix, x = centre.reshape(1), matrix.reshape(1), x[:, None] if x.ndim == 1 else x
    if centre.ndim != 1 or matrix.ndim > 2 or matrix.shape != (dim,) * matrix.ndim:
        raise ShapeError(f"a centre of shape {centre.shape} does not fit a matrix of shape {matrix.shape}")
    deviations = x - centre
    if matrix.ndim < 2:
        require(matrix > 0, f"{name} needs positive variances")
        return (deviations**2 / matrix).sum(-1), np.log(np.broadcast_to(matrix, (dim,))).sum() / 2, dim
    factor = np.linalg.cholesky(matrix)
    columns = deviations.reshape(-1, dim).T
    white = table.call(linalg.solve_triangular, factor, columns, lower=True, check_finite=False)
    return (white**2).sum(0).reshape(deviations.shape[:-1]), np.log(np.diagonal(factor)).sum(), dim


def _normal(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Array:
    distance, log_scale, dim = _whitened("multivariate_normal", x, mean, cov, allow_singular)
    return np.squeeze(-0.5 * distance - (log_scale + asarray(dim) * (math.log(2 * math.pi) / 2)))


def _t(x: Any, loc: Any = None, shape: ShapeLike = 1, df: Any = 1, allow_singular: bool = False) -> Array:
    distance, log_scale, dim = _whitened("multivariate_t", x, loc, shape, allow_singular)
    df, half = asarray(1 if df is None else df, float), asarray(dim) / 2
    require(df > 0, "multivariate_t needs df > 0")
    constant = gammaln_gap(df / 2, half) - half * np.log(math.pi * df)
    heavy = constant - (df / 2 + half) * np.log1p(distance / df)
    return np.squeeze(np.where(np.isinf(df), -0.5 * distance - half * math.log(2 * math.pi), heavy) - log_scale)


def _dirichlet(x: Any, alpha: Any) -> Array:
    x, alpha = inexact(x), inexact(alpha)
    if alpha.ndim != 1 or x.ndim not in (1, 2) or alpha.shape[0] not in (x.shape[0], x.shape[0] + 1):
        raise ShapeError(f"dirichlet's x of shape {x.shape} does not fit alpha of shape {alpha.shape}")
    if x.shape[0] != alpha.shape[0]:
        x = np.concatenate([x, 1 - x.sum(0, keepdims=True)])
    x = x.T
    wrong = (alpha <= 0) | (x < 0) | (x > 1) | ((x == 0) & (alpha < 1)) | (abs(x.sum(-1, keepdims=True) - 1) > 1e-9)
    require(~wrong, "dirichlet needs alpha > 0, and x on the simplex")
    constant = -special.betaln(np.cumsum(alpha)[:-1], alpha[1:]).sum()  # in which no log-gammas cancel
    return np.squeeze(special.xlogy(alpha - 1, x).sum(-1) + constant)


def _multinomial(x: Any, n: Any, p: Any) -> Array:
    p = asarray(p)
    slack = 10 * np.finfo(np.result_type(p.dtype, np.float32)).eps
    x, n, p = asarray(x, float), np.trunc(asarray(n, float)), asarray(p, float)
    if not x.ndim or x.shape[-1] != p.shape[-1]:
        raise ShapeError(f"multinomial's x of shape {x.shape} does not fit p of shape {p.shape}")
    # What SciPy does with probabilities that do not add up to 1 has changed.
    version = tuple(map(int, scipy.__version__.split(".")[:2]))
    off = abs(1 - p.sum(-1, keepdims=True)) > slack
    rest = 1 - p[..., :-1].sum(-1, keepdims=True) if version < (1, 18) else np.nan
    p = np.concatenate([p[..., :-1], np.where(off, rest, p[..., -1:])], -1)
    counts = np.trunc(x)
    result = special.gammaln(n + 1) + (special.xlogy(counts, p) - special.gammaln(counts + 1)).sum(-1)
    impossible = np.any((counts != x) | (x < 0), -1) | (counts.sum(-1) != n)
    return np.where((n < 0) | ~np.all((p >= 0) & (p <= 1), -1), np.nan, np.where(impossible, -np.inf, result))


def _register(name: str, density: str, log: Callable[..., Array], example: Any) -> None:
    """`example` is a frozen one, whose attributes are named as the parameters of `log` are."""
    cls, parameters = type(getattr(stats, name)), list(inspect.signature(log).parameters)[1:]

    def exponential(*args: Any, **kwargs: object) -> Array:
        value = log(*args, **kwargs)
        return np.where(value == -np.inf, 0, np.exp(value))

    forms = {f"log{density}": log, density: exponential}

    def call(form: Callable[..., Array], dist: Any, /, *args: Any, **kwargs: object) -> Array:
        return fresh(form(*args, **kwargs))

    def of_frozen(form: Callable[..., Array], frozen: Any, x: Any) -> Array:
        return fresh(form(x, *[held(frozen, parameter) for parameter in parameters if hasattr(frozen, parameter)]))

    def freeze(dist: Any, /, *args: Any, seed: Any = None, **kwargs: object) -> Frozen:
        return Frozen(name, {key: lambda x, f=f: fresh(f(x, *args, **kwargs)) for key, f in forms.items()})

    for owner, handler in (cls, call), (type(example), of_frozen):
        for method, function in vars(owner).items():
            if method in forms:
                table.register(function, functools.partial(handler, forms[method]))
    table.register(cls.__call__, freeze)


_register("multivariate_normal", "pdf", _normal, stats.multivariate_normal())
_register("multivariate_t", "pdf", _t, stats.multivariate_t())
_register("dirichlet", "pdf", _dirichlet, stats.dirichlet([1, 1]))
_register("multinomial", "pmf", _multinomial, stats.multinomial(1, [1.0]))
