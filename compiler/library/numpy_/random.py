"""The methods of NumPy's generators. A location or a scale is applied to a standard draw, as NumPy applies it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, unhandled
from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.library._require import require
from gradfuse.compiler.ops import draws
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured import randomness, streams
from gradfuse.compiler.tracing.define import as_axis, as_shape, asarray, assign, is_traced
from gradfuse.compiler.tracing.trace import current

_WHOLE = frozenset(
    "binomial choice geometric hypergeometric integers logseries multinomial multivariate_hypergeometric "
    "negative_binomial permutation poisson randint zipf".split()
)
_ALONG_THE_LAST = {"dirichlet": "alpha", "multinomial": "pvals", "multivariate_hypergeometric": "colors"}
_ALIASES = dict.fromkeys(("random_sample", "ranf", "sample"), "random")
_FORMS: dict[str, Callable[..., Any]] = {}
_SEEDED = Kernel(
    draws.seeded, lambda seed, maker: Type(draws.seeded(0, maker).shape, np.dtype(np.int64)), None, core=(0,)
)


def _drawn(generator: Any, method: str, shape: sizes.Shape, kind: Any, /, **arguments: Any) -> Array:
    """What a method gives, which has this shape and dtype."""
    trace = current()
    if randomness.is_plain(generator) and not is_traced(list(arguments.values())) and sizes.is_static(shape):
        return getattr(generator, method)(**arguments)
    given = {name: asarray(x) for name, x in arguments.items() if name != "size" and _is_input(x)}
    options = tuple((name, x) for name, x in arguments.items() if name not in given and x is not None)
    stream, call = randomness.stream_of(generator), tuple(draws.Call(method, options, tuple(given)))
    results = ((shape, np.dtype(kind)),)
    state, found = draws.DRAW(
        stream.state, *given.values(), kind=streams.kind_of(generator), calls=(call,), results=results
    )
    stream.move_on(state)
    if trace.eager:
        draws.restore(generator, trace.example(state.node))
        streams.require_pathwise(*randomness.taped(state.node))
    return found


def _is_input(value: object) -> bool:
    return not isinstance(value, int | float | str | np.dtype | sizes.Size | None)


def _shape(size: Any, *parameters: Any) -> sizes.Shape:
    shapes = [asarray(x).shape if is_traced(x) else np.shape(x) for x in parameters]
    return sizes.broadcast((), *shapes) if size is None else as_shape(size)


def _number(x: Array, size: Any) -> Array:
    """NumPy gives a Python number, unless a size is asked for."""
    if not is_traced(x) or x.ndim:
        return x
    return x.item() if size is None and x.dtype.name in ("float64", "int64") else x


def _generic(generator: Any, method: str, /, size: Any = None, out: Any = None, **arguments: Any) -> Array:
    vector = arguments.get(_ALONG_THE_LAST.get(method, ""))
    others = (x for name, x in arguments.items() if x is not vector and name not in ("dtype", "method"))
    shape = _shape(size if out is None else out.shape, *others)
    size_given = None if size is None and out is None else shape
    if vector is not None:
        shape = (
            *(shape if size is not None else sizes.broadcast(shape, _shape(None, vector)[:-1])),
            _shape(None, vector)[-1],
        )
    if "dtype" in arguments:
        arguments["dtype"] = np.dtype(arguments["dtype"])
    kind = arguments.get("dtype", np.int64 if method in _WHOLE else float)
    found = _drawn(generator, method, shape, kind, **arguments, size=size_given)
    return _number(found, size) if out is None else assign(out, found)


def _form(function: Callable[..., Any]) -> Callable[..., Any]:
    _FORMS[function.__name__] = function
    return function


def _floats(*values: Any) -> list[Array]:
    return [asarray(x, float) if is_traced(x) else np.asarray(x, float) for x in values]


def _not_negative(x: Array, name: str) -> Array:
    require(~(x < 0), f"{name} < 0")
    return x


def _standard(generator: Any, method: str, size: Any, *parameters: Array, **fixed: Any) -> Array:
    shape = _shape(size, *parameters)
    return _drawn(generator, method, shape, float, **fixed, size=shape or None)


def _located(method: str, standard: str) -> None:
    def form(generator: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Array:
        loc, scale = _floats(loc, scale)
        noise = _standard(generator, standard, size, loc, _not_negative(scale, "scale"))
        return _number(loc + scale * noise, size)

    _FORMS[method] = form


def _scaled(method: str, standard: str) -> None:
    def form(generator: Any, scale: Any = 1.0, size: Any = None) -> Array:
        (scale,) = _floats(scale)
        return _number(scale * _standard(generator, standard, size, _not_negative(scale, "scale")), size)

    _FORMS[method] = form


def _of_exponential(method: str, transform: Callable[[Array, Array], Array]) -> None:
    def form(generator: Any, a: Any, size: Any = None) -> Array:
        (a,) = _floats(a)
        require(~(a <= 0), "a <= 0")
        return _number(transform(_standard(generator, "standard_exponential", size, a), a), size)

    _FORMS[method] = form


_located("normal", "standard_normal")
for _name in "laplace", "logistic", "gumbel":
    _located(_name, _name)
_scaled("exponential", "standard_exponential")
_scaled("rayleigh", "rayleigh")
_of_exponential("weibull", lambda e, a: e ** (1 / a))
_of_exponential("pareto", lambda e, a: np.expm1(e / a))
_of_exponential("power", lambda e, a: (-np.expm1(-e)) ** (1 / a))


@_form
def lognormal(generator: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Array:
    return _number(np.exp(_FORMS["normal"](generator, mean, sigma, size)), size)


@_form
def uniform(generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Array:
    low, high = _floats(low, high)
    return _number(low + (high - low) * _standard(generator, "random", size, low, high), size)


@_form
def triangular(generator: Any, left: Any, mode: Any, right: Any, size: Any = None) -> Array:
    left, mode, right = _floats(left, mode, right)
    require(~((left > mode) | (mode > right) | (left == right)), "left, mode and right must be in order")
    u, base = _standard(generator, "random", size, left, mode, right), right - left
    rising, falling = left + np.sqrt(u * ((mode - left) * base)), right - np.sqrt((1 - u) * ((right - mode) * base))
    return _number(np.where(u <= (mode - left) / base, rising, falling)[()], size)


@_form
def gamma(generator: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Array:
    (scale,) = _floats(scale)
    noise = _standard(generator, "standard_gamma", size, shape, _not_negative(scale, "scale"), shape=shape)
    return _number(scale * noise, size)


@_form
def multivariate_normal(generator: Any, mean: Any, cov: Any, size: Any = None, method: str = "svd", **_: Any) -> Array:
    mean, cov = _floats(mean, cov)
    noise = _standard(generator, "standard_normal", (*_shape(size), mean.shape[0]))
    if method == "cholesky":
        return mean + noise @ np.linalg.cholesky(cov).T
    if method == "eigh":
        values, vectors = np.linalg.eigh(cov)
    else:
        left, values, right = np.linalg.svd(cov)
        vectors = right.T if isinstance(generator, np.random.RandomState) else left
    return mean + noise @ (vectors * np.sqrt(abs(values))).T


def _is_count(x: Any) -> bool:
    return isinstance(x, sizes.Size) or not (asarray(x).ndim if is_traced(x) else np.ndim(x))


def _order(generator: Any, count: Any) -> Array:
    return _drawn(generator, "permutation", as_shape(count), np.int64, x=as_shape(count)[0])


def _numbers(x: Any) -> Array:
    if is_traced(x) or np.asarray(x).dtype.kind in "biufc":
        return asarray(x)
    raise BadTypeError(
        "a random choice can be traced only among numbers", "Draw positions, and index arrays with them."
    )


@_form
def permutation(generator: Any, x: Any, axis: int = 0) -> Array:
    return _order(generator, x) if _is_count(x) else np.take(x := _numbers(x), _order(generator, x.shape[axis]), axis)


@_form
def shuffle(generator: Any, x: Any, axis: int = 0) -> None:
    if isinstance(x, list):
        x[:] = asarray(permutation(generator, x)).tolist()
    else:
        assign(x, permutation(generator, x, axis))


@_form
def permuted(generator: Any, x: Any, axis: int | None = None) -> Array:
    x = _numbers(x)
    if axis is None:
        return permutation(generator, x.ravel()).reshape(x.shape)
    places = np.indices(tuple(map(operator.index, x.shape)))[as_axis(axis, x.ndim)]
    return np.take_along_axis(x, _drawn(generator, "permuted", x.shape, np.int64, x=places, axis=axis), axis)


@_form
def choice(generator: Any, a: Any, size: Any = None, axis: int = 0, **options: Any) -> Array:
    items = None if _is_count(a) else _numbers(a)
    count, shape = a if items is None else items.shape[axis], _shape(size)
    found = _drawn(generator, "choice", shape, np.int64, a=count, size=None if size is None else shape, **options)
    return _number(found, size) if items is None else np.take(items, found, axis)


def _method(generator: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in ("rand", "randn"):
        return _generic(generator, "random" if name == "rand" else "standard_normal", size=args or None)
    if name in ("bytes", "spawn", "random_integers", "tomaxint"):
        raise unhandled(f"numpy.random.{name}", "a generator that is not seeded inside the function")
    name = _ALIASES.get(name, name)
    arguments = inspect.signature(getattr(generator, name)).bind(*args, **kwargs).arguments
    return _FORMS[name](generator, **arguments) if name in _FORMS else _generic(generator, name, **arguments)


table.register(table.DRAWING, _method)
table.register(table.SEEDING, lambda seed, maker: _SEEDED(asarray(seed), maker=maker))
