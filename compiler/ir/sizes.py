"""Sizes that are names: a batch axis, or the length of `x[mask]`.

SymPy does their algebra. It is imported on the first arithmetic, so a bare name costs nothing.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.errors import GradfuseError, ShapeError
from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import HOOKS, asking

if TYPE_CHECKING:
    from sympy import Expr

    from gradfuse.compiler.ir.types import Array

T = TypeVar("T")
Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"

BOUNDS: ContextVar[dict[str, int] | None] = ContextVar("gradfuse_bounds", default=None)
COMPUTED = "\0"  # starts the names of sizes that depend on values, apart from any name that a user can give
_SETTLED = 16  # sizes below this are tried one by one
_PROBES = 720720, 2 * 720720 * 17  # large and divisible by anything that a reshape is likely to ask for


_Binary: TypeAlias = Callable[["Array", "Array"], "Array"]


def _algebra(
    combine: Callable[[Expr, Expr], Expr], fallback: _Binary, flip: bool = False
) -> Callable[[Size, Array], Array]:
    def method(self: Size, other: Array) -> Array:
        if not isinstance(other, int | np.integer | Size):
            return fallback(other, self.traced()) if flip else fallback(self.traced(), other)
        a, b = _expression(self), _expression(other)
        return _from_expression(combine(b, a) if flip else combine(a, b))

    return method


def _as_number(function: _Binary, flip: bool = False) -> Callable[[Size, Array], Array]:
    return lambda self, other: function(other, self.traced()) if flip else function(self.traced(), other)


def _ordering(compare: _Binary) -> Callable[[Size, Array], Array]:
    def method(self: Size, other: Array) -> Array:
        if isinstance(other, int | np.integer | Size):
            known = compare(_expression(self), _expression(other))
            if known in (True, False):
                return bool(known)
        return compare(self.traced(), other)

    return method


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return _sympy().floor(_sympy().cancel(a / b))


class Size(context.Symbolic):
    """A symbolic size. It acts as an int wherever its value is not needed while tracing."""

    __slots__ = ("_key", "_typical", "names")
    __array_priority__ = 50

    def __init__(self, key: str | Expr, typical: int = 0) -> None:
        self._key = key  # a name, or a SymPy expression that is more than a name
        self.names: tuple[str, ...] = (key,) if isinstance(key, str) else tuple(sorted(map(str, key.free_symbols)))
        self._typical = typical

    @property
    def typical(self) -> int:
        bounds = BOUNDS.get() or {}
        return self._typical or _value_at(
            self, tuple([max(bounds.get(name, tuning.TYPICAL_SIZE), 2) for name in self.names])
        )

    @property
    def bounded(self) -> bool:
        """Whether `typical` is the most that it can be."""
        return bool(self._typical) or all(name in (BOUNDS.get() or ()) for name in self.names)

    @property
    def name(self) -> str | None:
        """The name, if this is a bare one."""
        return self._key if isinstance(self._key, str) else None

    @property
    def is_natural(self) -> bool:
        """Whether it is sure not to be negative."""
        return isinstance(self._key, str) or bool(self._key.is_nonnegative)

    def at(self, values: Mapping[str, int]) -> int:
        if isinstance(self._key, str):
            return values[self._key]
        return int(self._key.xreplace({s: _sympy().Integer(values[s.name]) for s in self._key.free_symbols}))

    def renamed(self, names: Mapping[str, str]) -> Size:
        if names.keys().isdisjoint(self.names):
            return self
        if isinstance(self._key, str):
            return Size(names[self._key])
        return Size(self._key.xreplace({s: _expression(Size(s.name).renamed(names)) for s in self._key.free_symbols}))

    def built(self, name: Callable[[str], T], number: Callable[[int], T], combine: Callable[[T, str, T], T]) -> T:
        """This size in some language, from its names, its numbers, and "+", "-", "*", "//", "max" and "min"."""

        def build(e: Expr) -> T:
            if e.is_Atom:
                return name(e.name) if e.is_Symbol else number(int(e))
            if e.is_Add:
                first, *rest = e.as_ordered_terms()
                steps = [("-", -t) if t.could_extract_minus_sign() else ("+", t) for t in rest]
            elif e.is_Mul or e.is_Pow:
                first, *rest = e.as_ordered_factors() if e.is_Mul else [e.base] * int(e.exp)
                steps = [("*", factor) for factor in rest]
            elif type(e).__name__ == "floor":
                first, divisor = _sympy().together(e.args[0]).as_numer_denom()
                steps = [("//", divisor)]
            else:
                first, *rest = e.args
                steps = [(type(e).__name__.lower(), other) for other in rest]
            return functools.reduce(lambda total, step: combine(total, step[0], build(step[1])), steps, build(first))

        return name(self._key) if isinstance(self._key, str) else build(self._key)

    def source(self, spell: Callable[[str], str]) -> str:
        """Python source for this size, with each name written as `spell` says."""
        return self.built(lambda name: (spell(name), ""), lambda n: (str(n), "-" * (n < 0)), _in_python)[0]

    def traced(self) -> Array:
        return self._trace().size_value(self)

    def _trace(self) -> context.Tracing:
        trace = context.ACTIVE.get()
        if trace is None:
            raise GradfuseError(f"the size {self} is used outside the function that is being traced")
        return trace

    def __repr__(self) -> str:
        label = self.source(lambda name: name.lstrip(COMPUTED))
        return self.traced().text("{!r}", sys._getframe(1), label) if _asked_by_user() else label

    def __format__(self, spec: str) -> str:
        label = self.source(lambda name: name.lstrip(COMPUTED))
        return self.traced().text(f"{{:{spec}}}", sys._getframe(1), label) if _asked_by_user() else label

    def __hash__(self) -> int:
        return hash(operator.index(self) if _asked_by_user() else self._key)

    def _same(self, other: object) -> bool:
        return isinstance(other, Size) and type(self._key) is type(other._key) and bool(self._key == other._key)

    # The compiler compares sizes as expressions. The user's code compares their values.
    def __eq__(self, other: object) -> Array:
        same = self._same(other)
        return same if same or not _asked_by_user(self, other) else self.traced() == other

    def __ne__(self, other: object) -> Array:
        same = self._same(other)
        return not same if same or not _asked_by_user(self, other) else self.traced() != other

    def __index__(self) -> int:
        return operator.index(self.traced())

    def __bool__(self) -> bool:
        return bool(self.traced() != 0)

    def __float__(self) -> float:
        return float(self.traced())

    def __neg__(self) -> Dim:
        return _from_expression(-_expression(self))

    def __pow__(self, other: Array) -> Array:
        whole = isinstance(other, int) and other >= 0
        return _from_expression(_expression(self) ** other) if whole else self.traced() ** other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Array, **kwargs: object) -> Array:
        return self.traced().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: object, types: object, args: object, kwargs: object) -> Array:
        return self.traced().__array_function__(func, types, args, kwargs)

    __add__ = __radd__ = _algebra(operator.add, operator.add)
    __mul__ = __rmul__ = _algebra(operator.mul, operator.mul)
    __sub__, __rsub__ = _algebra(operator.sub, operator.sub), _algebra(operator.sub, operator.sub, True)
    __floordiv__ = _algebra(_floor_divide, operator.floordiv)
    __rfloordiv__ = _algebra(_floor_divide, operator.floordiv, True)
    __mod__ = _algebra(lambda a, b: a - b * _floor_divide(a, b), operator.mod)
    __rmod__ = _as_number(operator.mod, True)
    __truediv__, __rtruediv__ = _as_number(operator.truediv), _as_number(operator.truediv, True)
    __rpow__ = _as_number(operator.pow, True)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)


@functools.lru_cache(maxsize=4096)
def _value_at(size: Size, values: tuple[int, ...]) -> int:
    return size.at(dict(zip(size.names, values)))


def _asked_by_user(*compared: object) -> bool:
    """A library's Python counts too, for sizes that depend on values. It may take a named one not to be 0 or 1."""
    if context.ACTIVE.get() is None:
        return False
    frame = sys._getframe(2)
    is_routed = frame.f_code.co_qualname == "Hooks.comparison" or HOOKS in frame.f_code.co_freevars
    return asking(frame) is not None or (is_routed and any(name.startswith(COMPUTED) for name in names_in(compared)))


def _sympy() -> ModuleType:
    import sympy

    return cast(ModuleType, sympy)


def _expression(size: Dim | np.integer) -> Expr:
    if not isinstance(size, Size):
        return _sympy().Integer(int(size))
    return _sympy().Symbol(size.name, integer=True, nonnegative=True) if size.name else size._key


@functools.lru_cache(maxsize=4096)
def _from_expression(expression: Expr) -> Dim:
    expression = _sympy().expand(expression)
    if expression.is_Integer:
        return int(expression)
    return Size(expression.name if expression.is_Symbol else expression)


def _in_python(a: tuple[str, str], symbol: str, b: tuple[str, str]) -> tuple[str, str]:
    """Each operand is its text, and its outermost operator."""
    if symbol in ("max", "min"):
        return f"{symbol}({a[0]}, {b[0]})", ""
    bare = symbol in "+-"
    left, right = (f"({text})" if own and not bare and not own == symbol == "*" else text for text, own in (a, b))
    return f"{left} {symbol} {right}", symbol


def larger(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Size) or isinstance(b, Size):
        shift, rest = _expression(a).as_coeff_Add()  # taken inside, so that equal sizes have one form
        choices = rest.args if isinstance(rest, _sympy().Max) else (rest,)
        return _from_expression(_sympy().Max(*(x + shift for x in choices), _expression(b)))
    return max(a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Size) or isinstance(b, Size):
        return _from_expression(_sympy().Min(_expression(a), _expression(b)))
    return min(a, b)


def typical(size: Dim) -> int:
    return size.typical if isinstance(size, Size) else int(size)


def count(shape: Iterable[Dim]) -> Dim:
    """The number of elements of a shape."""
    return math.prod(shape)


def is_static(shape: Iterable[Dim | None]) -> bool:
    return not any(isinstance(size, Size) for size in shape)


def names_in(value: object) -> set[str]:
    """The names that a size, or nested tuples of sizes, mention."""
    if isinstance(value, Size):
        return set(value.names)
    return {name for item in value for name in names_in(item)} if isinstance(value, tuple) else set()


def substitute(value: object, sizes: Mapping[str, int]) -> Any:
    """A size, or nested tuples that hold sizes, with numbers in their place."""
    if isinstance(value, Size):
        return value.at(sizes)
    if isinstance(value, tuple) and names_in(value):
        items = [substitute(item, sizes) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


@functools.lru_cache(maxsize=1024)
def _always_equal(a: Dim, b: Dim, name: str) -> bool:
    """By algebra from some size on, where each `max` and `min` has settled, and by trial below that."""
    gap, symbol = _expression(a) - _expression(b), _expression(Size(name))
    if _sympy().expand(gap.xreplace({symbol: symbol + _SETTLED})) != 0:
        return False
    return all(gap.xreplace({symbol: _sympy().Integer(n)}) == 0 for n in range(_SETTLED))


def agree(a: Dim, b: Dim) -> bool:
    """Whether two sizes can stand for each other. If that holds only for some values, each call checks it."""
    if a == b:
        return True
    names = sorted(names_in((a, b)))
    if not names:
        return False
    if not any(name.startswith(COMPUTED) for name in names):
        large = [{name: probe * (2 * i + 1) for i, name in enumerate(names)} for probe in _PROBES]
        small = [{name: probe + i for i, name in enumerate(names)} for probe in (1, 2)]  # as for `table[:n]`
        if not any(all(substitute(a, at) == substitute(b, at) for at in probes) for probes in (large, small)):
            return False
        if len(names) == 1 and _always_equal(a, b, names[0]):
            return True
    trace = context.ACTIVE.get()
    return trace is None or trace.require_equal(a, b)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A named size never stretches, even when a call makes it 1."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        merged = []
        for a, b in zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape):
            if a != 1 and b != 1 and not agree(a, b):
                raise ShapeError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
            merged.append(b if a == 1 or (isinstance(a, Size) and isinstance(b, int) and b != 1) else a)
        result = tuple(merged)
    return result
