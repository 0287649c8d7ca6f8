"""A SymPy expression as a traceable elementwise function, whose derivatives SymPy derives as they are needed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import keyword
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import sympy as sp

from gradfuse.compiler.autodiff.adjoint import unbroadcast
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.ops.basic import Identity
from gradfuse.compiler.ops.control.custom import CUSTOM
from gradfuse.compiler.ops.elementwise import COMPLEX
from gradfuse.compiler.symbolic import stand_ins
from gradfuse.compiler.symbolic.exact import Formula
from gradfuse.compiler.symbolic.lowering import Evaluator, is_complex, without_form
from gradfuse.compiler.tracing.define import asarray, fresh, is_traced, operand, result_type
from gradfuse.compiler.tracing.python import hooks

_MOST_TERMS = 1000  # of a Sum or Product that is written out

# On the arguments of a formula that can drop them, so that its zero slope silences an inf or NaN further back.
DISCARDABLE = Identity("discardable", passes_gradient=True)
DISCARDABLE.discards = True


@functools.lru_cache(maxsize=1024)
def _slope(formula: Formula, symbol: Formula, direction: Formula) -> Formula:
    """The derivative as the symbol moves along 1 or along the imaginary unit."""
    if direction == 1:
        return formula.diff(symbol)
    step = sp.Dummy(real=True)
    return formula.xreplace({symbol: symbol + direction * step}).diff(step).xreplace({step: sp.S.Zero})


class _Unknown:
    """A cotangent that cannot be computed. That is an error only if it is needed."""

    def __init__(self, symbol: Formula, part: Formula) -> None:
        self.symbol, self.part = symbol, part

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise GradfuseError(
            f"SymPy's derivative in {self.symbol.name!r} holds {type(self.part).__name__}, which has no numerical form",
            "Wrap that argument in gf.stop_gradient, or write the function with NumPy and SciPy.",
        )


@dataclass(frozen=True)
class _Rule:
    """The rule of a `CUSTOM` node. Each slope is again such a node, so there is no highest order."""

    formula: Formula
    symbols: tuple[Formula, ...]

    def __call__(self, cotangents: Sequence[Array], arrays: Sequence[Array]) -> list[Any]:
        lowering = _lowering(self.symbols, arrays)
        return [self._cotangent(cotangents[0], symbol, x, arrays, lowering) for symbol, x in zip(self.symbols, arrays)]

    def _cotangent(self, g: Array, symbol: Formula, x: Array, arrays: Sequence[Array], lowering: Evaluator) -> Any:
        twofold = is_complex(x) and self.formula.has(*stand_ins.NOT_ANALYTIC)
        slopes = [_slope(self.formula, symbol, direction) for direction in ((1, sp.I) if twofold else (1,))]
        if all(slope == 0 for slope in slopes):
            return None
        for slope in slopes:
            for part in without_form(slope):
                return _Unknown(symbol, part)
        products = [g * _traced(slope, self.symbols, arrays, lowering) for slope in slopes]
        return unbroadcast(COMPLEX(products[0].real, -products[1].real) if twofold else products[0], x.node)

    def __repr__(self) -> str:
        return "formula"


def _lowering(symbols: Sequence[Formula], arrays: Sequence[Array]) -> Evaluator:
    return Evaluator(dict(zip(symbols, arrays)), np.finfo(arrays[0].dtype).dtype)


def _traced(formula: Formula, symbols: tuple[Formula, ...], arrays: Sequence[Array], lowering: Evaluator) -> Array:
    value, free = asarray(lowering.typed(lowering(formula))), formula.free_symbols
    used = {symbol: x for symbol, x in zip(symbols, arrays) if symbol in free}
    if not used:
        return value
    shape = sizes.broadcast(*(x.shape for x in used.values()))
    value = value if value.shape == shape else np.broadcast_to(value, shape)  # type: ignore[arg-type]
    sources = map(DISCARDABLE, used.values()) if formula.has(*stand_ins.DISCARDING) else used.values()
    rule = _Rule(formula, tuple(used))
    return CUSTOM(value, *sources, *used.values(), results=1, arguments=len(used), rule=rule, linear=True)[0]


def _in_one_precision(args: Sequence[Any]) -> list[Array]:
    """The arguments as float or complex arrays. As in NumPy, Python's numbers follow the others."""
    traced = is_traced(args)
    weak = (bool, int, float, complex)
    values = [operand(hooks.latest(x)) if traced else x if type(x) in weak else np.asarray(x) for x in args]
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            raise BadTypeError(f"a formula takes numbers, not values of dtype {value.dtype}", "Pass floats or arrays.")
    common = result_type(*values, 1.0) if traced else np.result_type(*values, 1.0)
    real = np.finfo(common).dtype
    convert = asarray if traced else np.asarray
    return [convert(x, np.result_type(real, 1j) if is_complex(x) else real) for x in values]


def _checked_symbols(symbols: Any) -> tuple[Formula, ...]:
    remedy = "Pass a symbol, or a list of them in the order of the arguments, as from sympy.symbols."
    ordered = isinstance(symbols, list | tuple | np.ndarray | sp.Tuple | sp.MatrixBase)
    found = tuple(symbols) if ordered else (symbols,)
    for symbol in found:
        if not isinstance(symbol, sp.Symbol | sp.Indexed):
            raise BadTypeError(f"a SymPy symbol is needed, not a {type(symbol).__name__}", remedy)
        if found.count(symbol) > 1:
            raise GradfuseError(f"the symbol {symbol.name!r} is listed twice", "List each symbol once.")
    if not found:
        raise BadTypeError("there are no symbols", remedy)
    return found


def _checked_expression(expr: object) -> Formula:
    if isinstance(expr, int | float | complex | np.number | Fraction):
        expr = sp.sympify(expr, strict=True)
    if isinstance(expr, str):
        raise BadTypeError(
            "a SymPy expression is needed, not text, which parsing would run as code",
            "Build the expression from sympy.symbols.",
        )
    if not isinstance(expr, sp.Expr) or expr.is_Matrix:
        raise BadTypeError(
            f"one scalar SymPy expression is needed, not a {type(expr).__name__}",
            "Call gf.from_sympy for each element of a matrix or list, and put a condition in a Piecewise.",
        )
    return expr.replace(_can_be_done, lambda part: part.doit())


def _can_be_done(part: Formula) -> bool:
    """Unevaluated operations that are sure to finish soon."""
    if isinstance(part, sp.Sum | sp.Product):
        spans = [stop - start for _, start, stop in part.limits]
        return all(span.is_Integer and abs(span) < _MOST_TERMS for span in spans)
    return isinstance(part, sp.Derivative | sp.Subs)


def _parameter_names(symbols: tuple[Formula, ...]) -> list[str]:
    names = [symbol.name for symbol in symbols]
    plain = all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in names)
    return names if plain and len(set(names)) == len(names) else [f"arg{i}" for i in range(len(names))]


class SympyFunction:
    """What `gf.from_sympy` returns."""

    __name__ = "formula"

    def __init__(self, expr: object, symbols: object) -> None:
        self._given = _checked_expression(expr), _checked_symbols(symbols)
        self._symbols = tuple(s if s.is_Symbol else sp.Dummy(s.name) for s in self._given[1])
        self._formula = self._given[0].xreplace({a: b for a, b in zip(self._given[1], self._symbols) if a is not b})
        for symbol in sorted(self._formula.free_symbols - set(self._symbols), key=str):
            namesake = any(symbol.name == listed.name for listed in self._symbols)
            raise GradfuseError(
                f"the expression has the symbol {symbol.name!r}, which is not listed",
                "The listed one of that name has other assumptions: pass the one that the expression was built from."
                if namesake
                else "Add it to the symbols, or give it a value with .subs().",
            )
        for part in without_form(_prepared(self._formula, frozenset())):
            raise GradfuseError(
                f"{type(part).__name__} has no numerical form in gradfuse, as it is used here",
                "Express it by other functions, with .doit() or .rewrite(), or use gf.custom_vjp.",
            )
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in _parameter_names(self._symbols)])

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        try:
            args = self.__signature__.bind(*args, **kwargs).args
        except TypeError as error:
            raise BadTypeError(f"{self!r}: {error}", "Pass one argument for each symbol.") from None
        arrays = _in_one_precision(args)
        shape = sizes.broadcast(*(x.shape for x in arrays))
        formula = _prepared(self._formula, frozenset(s for s, x in zip(self._symbols, arrays) if is_complex(x)))
        lowering = _lowering(self._symbols, arrays)
        # Every branch is computed everywhere, and the ones that are not taken should not warn.
        with np.errstate(all="ignore") if formula.has(*stand_ins.DISCARDING) else contextlib.nullcontext():
            if not is_traced(arrays):
                return np.broadcast_to(lowering.typed(lowering(formula)), shape).copy()[()]  # type: ignore[arg-type]
            value = _traced(formula, self._symbols, arrays, lowering)
        return fresh(value if value.shape == shape else np.broadcast_to(value, shape))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return SympyFunction, self._given

    def __repr__(self) -> str:
        return f"<formula of {', '.join(self.__signature__.parameters)}>"


_prepared = functools.lru_cache(maxsize=1024)(stand_ins.with_stand_ins)
