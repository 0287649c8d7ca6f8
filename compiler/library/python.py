"""Python's builtins and the `math` module."""

from __future__ import annotations

import bisect
import cmath
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, Op, context, sizes
from gradfuse.compiler.ops.elementwise import COMPLEX
from gradfuse.compiler.ops.ufuncs import GREATER, LESSER
from gradfuse.compiler.tracing import kinds, table
from gradfuse.compiler.tracing.define import Operand, asarray, cast, implements, is_traced, operand, promote
from gradfuse.compiler.tracing.flow import branches, gathering, lists, lookups
from gradfuse.compiler.tracing.flow.holes import Hole
from gradfuse.compiler.tracing.flow.lists import TracedList
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_PYTHON_TYPES: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def _length(value: Any) -> Array:
    return value.length if isinstance(value, TracedList) else len(value)


def _as_rows(iterable: Any) -> Any:
    """A list that a loop has filled with numbers or arrays, as an array."""
    if isinstance(iterable := hooks.latest(iterable), TracedList) and isinstance(iterable.rows().template, Hole):
        return iterable.values
    return iterable


def python_number(x: Any, dtype: npt.DTypeLike | None = None) -> Array:
    """An array of one element as a traced Python number."""
    x = asarray(x.member("__float__")() if isinstance(x, context.Disguised) and dtype is float else x)
    if not sizes.agree(x.size, 1):
        raise BadTypeError(f"only an array of one element is a number, not one of shape {x.shape}", "Index or sum it.")
    x = cast(x.reshape(()) if x.ndim else x, dtype or _PYTHON_TYPES[x.dtype.kind])
    number = current().wrap(x.node, weak=x.dtype.kind != "b")
    number.counts = x.dtype.kind == "b"
    return number


@implements(np.ndarray.item, view=True)
def item(a: Array, *index: Any) -> Array:
    if len(index) == 1 and not isinstance(index[0], tuple):
        return python_number(a.reshape(-1)[index[0]])
    return python_number(a[index[0] if len(index) == 1 else index] if index else a)


@implements(np.ndarray.tolist, view=True)
def tolist(a: Array) -> Any:
    return [tolist(row) for row in a] if a.ndim else python_number(a)


table.register(Tracer.__array__, lambda a, dtype=None, copy=None: table.call(np.asarray, a, dtype, copy=copy))
table.register(Tracer.__float__, lambda a: python_number(a, float))


def _numpy_number(dtype: str, value: object = 0, /) -> Array:
    x = asarray(value)
    return x.astype(dtype, copy=False) if x.ndim else current().wrap(cast(x, dtype).node)


table.register(float, lambda x=0: python_number(x, float))
table.register(int, lambda x: x if isinstance(x, sizes.Size) else python_number(x, int))
table.register(len, lambda x: x.shape[0] if isinstance(x, Tracer) and x.shape else _length(x))
for _name in (
    "float16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool_"
).split():
    table.register(getattr(np, _name), functools.partial(_numpy_number, _name))


@implements(complex, view=True)
def _complex(real: Array = 0, imag: Operand = 0) -> Array:
    if type(imag) is int:
        return python_number(real, complex)
    real, imag = python_number(real), python_number(imag)
    if "c" in (real.dtype.kind, imag.dtype.kind):
        real, imag = real.real - imag.imag, real.imag + imag.real
    return python_number(COMPLEX(cast(real, float), cast(imag, float)))


@implements(round, view=True)
def _round(number: Operand, ndigits: int | None = None) -> Array:
    if ndigits is None:
        return python_number(np.rint(number), int)
    return current().wrap(table.call(np.round, number, ndigits).node, number.weak)


def plain_type(value: object) -> Any:
    """The type that a traced value would have in plain NumPy."""
    if isinstance(value, sizes.Size):
        return int
    if isinstance(value, TracedList):
        return value.kind
    if not isinstance(value, Tracer):
        return table.class_of(value)
    return _PYTHON_TYPES[value.dtype.kind] if value.weak or value.counts else _numpy_type(value, bool(value.scalar))


def _numpy_type(value: Tracer, scalar: bool) -> type:
    return value.dtype.type if scalar else np.ndarray


def _is_subclass(kind: type, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_is_subclass(kind, cls) for cls in classes)
    classes = getattr(classes, "target", classes)
    if kind is np.ndarray or issubclass(kind, np.number | np.bool_) or kind in _PYTHON_TYPES.values():
        return isinstance(np.empty(0) if kind is np.ndarray else kind(0), classes)  # type: ignore[call-arg]  # a protocol needs an instance
    return issubclass(kind, classes)


def _isinstance(value: object, classes: Any) -> bool:
    if not isinstance(value, Tracer):
        return _is_subclass(plain_type(value), classes)
    numpy = kinds.outcome(lambda scalar: _is_subclass(_numpy_type(value, scalar), classes), value.scalar)
    python = _is_subclass(_PYTHON_TYPES[value.dtype.kind], classes)
    return kinds.outcome(lambda *flags: python if any(flags) else numpy, value.weak, value.counts)


table.register(isinstance, _isinstance)
table.register(type, lambda *args, **kwargs: type(*args, **kwargs) if args[1:] else plain_type(args[0]))
table.register(np.isscalar, lambda element: _isinstance(element, (np.generic, int, float, complex)))


def _over_items(function: Callable[..., Array]) -> Callable[[Callable[..., Any]], Any]:
    """For builtins that take an iterable, whose items cannot be seen to be traced until it is run through."""

    def register(handler: Callable[..., Any]) -> Any:
        table.register(function, handler)
        table.EAGER.add(id(function))
        return handler

    return register


def _items(iterable: Iterable[Any]) -> list[Any]:
    return [hooks.latest(value) for value in hooks.iterable(iterable)]


@_over_items(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(iterable := _as_rows(iterable), Tracer) and (iterable.dtype.kind in "fcb" or iterable.itemsize == 8):
        return start + iterable.sum(axis=0)
    return sum(hooks.loop(_items(iterable)), start)  # a loop like any other, which can be rolled


@_over_items(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    iterable = _as_rows(iterable)
    return start * iterable.prod(axis=0) if isinstance(iterable, Tracer) else math.prod(_items(iterable), start=start)


@_over_items(math.fsum)
def _fsum(iterable: Any) -> Any:
    iterable = _as_rows(iterable)
    items = iterable if isinstance(iterable, Tracer) else _items(iterable)
    return python_number(asarray(items, float).sum()) if is_traced(items) else math.fsum(items)


def _truth(builtin: Any, ufunc: np.ufunc) -> None:
    @_over_items(builtin)
    def handler(iterable: Any, /) -> Any:
        items = _as_rows(iterable)
        if isinstance(items, Tracer) and items.ndim == 1:
            return branches.test(ufunc.reduce(items.astype(bool)))
        if type(items) in (list, tuple) and is_traced(items) and all(map(lookups.is_number, items)):
            return branches.test(functools.reduce(ufunc, map(branches.test, items)))
        return builtin(hooks.iterable(iterable))


_truth(any, np.logical_or)
_truth(all, np.logical_and)


def _bisect(function: Callable[..., int], side: Any) -> None:
    def handler(a: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(x, Tracer) or (type(a) in (list, tuple) and not lists.is_plain(a)):
            return function(a, x, *args, **kwargs)
        return python_number(np.searchsorted(asarray(a), x, side))

    table.register(function, handler)


_bisect(bisect.bisect_left, "left")
_bisect(bisect.bisect_right, "right")


def _picked(items: Any, position: Array) -> object:
    """An item at a traced position. Among anything but numbers, Python chooses."""
    if isinstance(items, range):
        return items.start + position * items.step
    if type(items) is list and all(map(lookups.is_number, items)):
        return lists.read(items, position)
    return hooks.Items(items)[position]


def _extreme(builtin: Any, ufunc: np.ufunc, of_floats: Op, of_sizes: Any) -> None:
    def pair(a: Any, b: Any) -> Any:
        if isinstance(a, int | sizes.Size) and isinstance(b, int | sizes.Size):
            return of_sizes(a, b)
        if not is_traced((a, b)):
            return builtin(a, b)
        weak = kinds.every([operand(a).weak, operand(b).weak])
        a, b = promote(a, b)
        if not (sizes.agree(a.size, 1) and sizes.agree(b.size, 1)):
            raise BadTypeError(f"{builtin.__name__}() compares numbers, not arrays", f"Use np.{ufunc.__name__}.")
        result = (of_floats if b.dtype.kind == "f" else ufunc)(a, b)
        return current().wrap(result.node, weak)

    def by_key(given: Any, key: Callable[[Any], Any], **default: object) -> Any:
        whole = isinstance(given, Tracer | TracedList | np.ndarray | range) and not default
        items = given if whole else _items(given)
        keys = gathering.mapped(key, items) if whole else list(map(key, items))
        numbers = isinstance(scores := _as_rows(keys), Tracer) and scores.ndim == 1
        if not current().staging.enabled or not (numbers or (is_traced(keys) and all(map(lookups.is_number, keys)))):
            pairs = list(zip(keys, _items(items)))
            return builtin(pairs, key=lambda pair: pair[0])[1] if pairs else builtin((), **default)
        scores = asarray(scores)
        scores = np.where(np.isnan(scores), scores[0], scores)
        return _picked(items, python_number(scores.argmax() if builtin is max else scores.argmin()))

    @_over_items(builtin)
    def handler(*args: Any, **kwargs: object) -> Any:
        args = (_as_rows(args[0]),) if len(args) == 1 and not kwargs else args
        if len(args) == 1 and isinstance(args[0], Tracer) and args[0].ndim == 1 and not kwargs:
            x = args[0]
            return ufunc.reduce(np.where(np.isnan(x), x[0], x))
        given = args[0] if len(args) == 1 else args
        if (key := kwargs.pop("key", None)) is not None:
            return by_key(given, table.call(table.ROUTE, key), **kwargs)
        if isinstance(given, TracedList) and kwargs.keys() == {"default"}:
            return branches.branch(given, lambda: handler(given), lambda: kwargs["default"])
        items = _items(given)
        if not is_traced(items) or any(isinstance(value, tuple | list) for value in items):
            return builtin(items, **kwargs)
        return functools.reduce(pair, items)


_extreme(max, np.maximum, GREATER, sizes.larger)
_extreme(min, np.minimum, LESSER, sizes.smaller)


def _math(
    function: Callable[..., Array], form: Callable[..., Any], dtype: npt.DTypeLike = float, result: Any = None
) -> None:
    table.register(function, lambda *args: python_number(form(*[python_number(a, dtype) for a in args]), result))


def _log(x: Array, base: Array = None) -> Array:
    return np.log(x) if base is None else np.log(x) / np.log(base)


for _name in "exp sqrt log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh isnan isinf isfinite".split():
    _math(getattr(math, _name), getattr(np, _name))
    _math(getattr(cmath, _name), getattr(np, _name), complex)
for _name in "exp2 expm1 log2 log1p cbrt atan2 fabs copysign fmod pow degrees radians nextafter".split():
    _math(getattr(math, _name), getattr(np, _name))
for _name in "floor", "ceil", "trunc":
    _math(getattr(math, _name), getattr(np, _name), result=int)
_math(math.log, _log)
_math(cmath.log, _log, complex)
_math(cmath.phase, np.angle, complex)
_math(cmath.rect, lambda r, phi: COMPLEX(r * np.cos(phi), r * np.sin(phi)))
_math(math.hypot, lambda *sides: functools.reduce(np.hypot, sides) if sides[1:] else abs(sides[0]))
_math(math.remainder, lambda x, y: x - y * np.rint(x / y))
table.register(math.ldexp, lambda x, i: python_number(np.ldexp(python_number(x, float), i)))
table.register(math.dist, lambda p, q: table.call(math.hypot, *(asarray(p, float) - asarray(q, float))))
table.register(math.modf, lambda x: tuple(map(python_number, np.modf(python_number(x, float)))))


@implements(math.isclose, view=True)
def _isclose(a: Array, b: Array, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Array:
    near = abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (near & np.isfinite(a - b))
