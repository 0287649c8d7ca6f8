"""A SymPy expression as NumPy calls, on plain or traced arrays. No text is generated, so none is ever run."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy as sp
from sympy.codegen import cfunctions, numpy_nodes

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.gamma import POLYGAMMA
from gradfuse.compiler.ops.sinc_bessel import SINC_DERIVATIVE
from gradfuse.compiler.symbolic import stand_ins
from gradfuse.compiler.symbolic.exact import Formula
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import is_traced

_DIGITS = 30


def _special(name: str, *args: Array) -> Any:
    try:
        function = getattr(importlib.import_module("scipy.special"), name)
    except ImportError:
        raise GradfuseError(f"this formula needs scipy.special.{name}", "Install SciPy.") from None
    if is_traced(args) and not isinstance(function, np.ufunc):  # NumPy's protocols catch only ufuncs
        return table.call(function, *args)
    return function(*args)


def _scipy(name: str, part: int | None = None) -> Callable[..., Array]:
    return lambda *args: _special(name, *args) if part is None else _special(name, *args)[part]


def _fold(function: Any) -> Callable[..., Array]:
    return lambda *args: functools.reduce(function, args)


def is_complex(x: Array) -> bool:
    return bool(x.dtype.kind == "c") if hasattr(x, "dtype") else isinstance(x, complex)


def _lambert_w(z: Array, branch: float) -> Array:
    w = _special("lambertw", z, int(branch), 1e-15)
    return w if is_complex(z) else np.where(w.imag == 0, w.real, np.nan)


def _polygamma(order: float, x: Array) -> Array:
    if order == 0:
        return _special("psi", x)
    if is_complex(x):
        return POLYGAMMA(x, order=int(order))
    return (-1) ** (order + 1) * math.gamma(order + 1) * _special("zeta", order + 1, x)


def _sinc(x: Array, order: float) -> Array:
    turns = np.divide(x, math.pi)
    return SINC_DERIVATIVE(turns, order=int(order)) / math.pi**order if order else np.sinc(turns)


def _hyper(above: tuple[Array, ...], below: tuple[Array, ...], z: Array) -> Array:
    return _special(f"hyp{len(above)}f{len(below)}", *above, *below, z)


def _betainc(a: Array, b: Array, start: Array, stop: Array) -> Array:
    return _special("betainc", a, b, stop) - _special("betainc", a, b, start)


_NUMPY: dict[Any, Callable[..., Array]] = {
    **{getattr(sp, name): getattr(np, name) for name in "exp sin cos tan sinh cosh tanh sign floor".split()},
    **{getattr(sp, f"a{name}"): getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},
    **{getattr(cfunctions, name): getattr(np, name) for name in "expm1 log1p exp2 log2 log10 hypot".split()},
    numpy_nodes.logaddexp: np.logaddexp,
    numpy_nodes.logaddexp2: np.logaddexp2,
    sp.log: lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    sp.sec: lambda x: 1 / np.cos(x),
    sp.csc: lambda x: 1 / np.sin(x),
    sp.cot: lambda x: 1 / np.tan(x),
    sp.sech: lambda x: 1 / np.cosh(x),
    sp.csch: lambda x: 1 / np.sinh(x),
    sp.coth: lambda x: 1 / np.tanh(x),
    sp.asec: lambda x: np.arccos(1 / x),
    sp.acsc: lambda x: np.arcsin(1 / x),
    sp.acot: lambda x: np.arctan(1 / x),
    sp.asech: lambda x: np.arccosh(1 / x),
    sp.acsch: lambda x: np.arcsinh(1 / x),
    sp.acoth: lambda x: np.arctanh(1 / x),
    sp.ceiling: np.ceil,
    sp.Lt: np.less,
    sp.Le: np.less_equal,
    sp.Gt: np.greater,
    sp.Ge: np.greater_equal,
    sp.Eq: np.equal,
    sp.Ne: np.not_equal,
    sp.And: _fold(np.bitwise_and),
    sp.Or: _fold(np.bitwise_or),
    sp.Xor: _fold(np.bitwise_xor),
    sp.Not: np.invert,
    sp.ITE: np.where,
    stand_ins.Gate: lambda a, b: np.where(a == 0, 0, a * b),
    stand_ins.Flat: lambda x: x,
    stand_ins.Equal: np.equal,
    stand_ins.Magnitude: np.abs,
    stand_ins.Modulus: np.abs,
    stand_ins.Real: np.real,
    stand_ins.Imaginary: np.imag,
    stand_ins.Conjugate: np.conjugate,
    stand_ins.Largest: _fold(np.maximum),
    stand_ins.Smallest: _fold(np.minimum),
    stand_ins.Remainder: np.remainder,
    stand_ins.Quotient: np.floor_divide,
    stand_ins.Sinc: _sinc,
}

_SCIPY_NAMES = """
    erf erfc erfi erfinv erfcinv gamma loggamma beta zeta hankel1 hankel2 binomial=binom RisingFactorial=poch
    besselj=jv bessely=yv besseli=iv besselk=kv Ei=expi elliptic_k=ellipk elliptic_e=ellipe
    legendre=eval_legendre chebyshevt=eval_chebyt chebyshevu=eval_chebyu gegenbauer=eval_gegenbauer
    laguerre=eval_laguerre assoc_laguerre=eval_genlaguerre jacobi=eval_jacobi
"""

_SPECIAL: dict[Any, Callable[..., Array]] = {
    **{getattr(sp, pair.split("=")[0]): _scipy(pair.split("=")[-1]) for pair in _SCIPY_NAMES.split()},
    **{f: _scipy("airy", i) for i, f in enumerate((sp.airyai, sp.airyaiprime, sp.airybi, sp.airybiprime))},
    **{f: _scipy("fresnel", i) for i, f in enumerate((sp.fresnels, sp.fresnelc))},
    **{f: _scipy("sici", i) for i, f in enumerate((sp.Si, sp.Ci))},
    stand_ins.SphericalBessel: lambda n, x: _special("spherical_jn", int(n), x),
    sp.yn: lambda n, x: _special("spherical_yn", int(n), x),
    sp.expint: lambda n, x: _special("expn", int(n), x),
    sp.li: lambda x: _special("expi", np.log(x)),
    sp.erf2: lambda a, b: _special("erf", b) - _special("erf", a),
    sp.factorial: lambda x: _special("gamma", x + 1),
    sp.lowergamma: lambda a, x: _special("gamma", a) * _special("gammainc", a, x),
    sp.uppergamma: lambda a, x: _special("gamma", a) * _special("gammaincc", a, x),
    sp.betainc_regularized: _betainc,
    sp.betainc: lambda a, b, start, stop: _special("beta", a, b) * _betainc(a, b, start, stop),
    sp.polygamma: _polygamma,
    stand_ins.Lambert: _lambert_w,
    sp.hyper: _hyper,
}

_FUNCTIONS = _NUMPY | _SPECIAL
_STRUCTURES = sp.Add, sp.Mul, sp.Pow, stand_ins.Power, stand_ins.Via, sp.Piecewise, sp.Tuple


def _is_whole(n: Formula) -> bool:
    return bool(n.is_Integer and n >= 0)


# SciPy has these for some of SymPy's arguments only.
_PROVIDED: dict[Any, Any] = {
    **dict.fromkeys((sp.yn, sp.expint, sp.polygamma), lambda n, x: _is_whole(n)),
    **dict.fromkeys((sp.lowergamma, sp.uppergamma), lambda a, x: not a.is_nonpositive),
    sp.elliptic_e: lambda *args: len(args) == 1,
    sp.hyper: lambda above, below, z: len(above) <= 2 and len(below) == 1,
}


@functools.lru_cache(maxsize=4096)
def _number(formula: Formula) -> float | complex | None:
    """A constant as a Python number, which takes on the dtype of the arrays that it meets."""
    if not (isinstance(formula, sp.Expr) and formula.is_number) or formula.has(stand_ins.StandIn):
        return None
    try:
        value = complex(formula.evalf(_DIGITS))
    except TypeError:
        return None
    return value if value.imag and not math.isnan(value.real) else value.real


def without_form(formula: Formula) -> Iterator[Formula]:
    """The parts of a formula that cannot be computed, outermost first."""
    seen, stack = set(), [formula]
    while stack:
        part = stack.pop()
        if part in seen or part.is_Symbol or part in (sp.true, sp.false) or _number(part) is not None:
            continue
        seen.add(part)
        provided = part.func not in _PROVIDED or _PROVIDED[part.func](*part.args)
        if isinstance(part, _STRUCTURES) or (part.func in _FUNCTIONS and provided):
            stack += part.args
        else:
            yield part


class Evaluator:
    """The values of formulas at given arrays, each part computed once. `dtype` is real, and gives the precision."""

    def __init__(self, arrays: Mapping[Formula, Array], dtype: np.dtype[Any]) -> None:
        self._values: dict[Formula, Any] = {sp.true: np.True_, sp.false: np.False_, **arrays}
        self._dtype = dtype

    def __call__(self, formula: Formula) -> Any:
        if formula not in self._values:
            number = _number(formula)
            self._values[formula] = self._compute(formula) if number is None else number
        return self._values[formula]

    def typed(self, value: Any) -> Array:
        """A number or array in the working precision, which some of SciPy's functions would widen."""
        dtype = np.result_type(self._dtype, 1j) if is_complex(value) else self._dtype
        if not hasattr(value, "dtype"):
            return dtype.type(value)
        return value if value.dtype == dtype else value.astype(dtype)

    def _compute(self, formula: Formula) -> Any:
        if formula.is_Add:
            return self._sum(formula)
        if formula.is_Mul or (formula.is_Pow and _divides(formula)):
            return self._product(formula)
        if isinstance(formula, sp.Pow | stand_ins.Power):
            return self._power(*formula.args)
        if isinstance(formula, sp.Piecewise):
            result = self.typed(math.nan)
            for value, condition in reversed(formula.args):
                chosen = self.typed(self(value))
                result = chosen if condition is sp.true else np.where(self._condition(condition), chosen, result)
            return result
        if isinstance(formula, stand_ins.Via):
            return self(formula.args[0])
        if isinstance(formula, sp.Tuple):
            return tuple(map(self, formula.args))
        if isinstance(formula, sp.logic.boolalg.BooleanFunction):
            return _FUNCTIONS[formula.func](*map(self._condition, formula.args))
        result = _FUNCTIONS[formula.func](*map(self, formula.args))
        return self.typed(result) if isinstance(formula, sp.Expr) else result

    def _condition(self, formula: Formula) -> Array:
        return self(formula) != 0 if formula.is_Symbol else self(formula)

    def _sum(self, formula: Formula) -> Array:
        first, *rest = sorted(formula.args, key=_is_negated)
        total = self(first)
        for term in rest:
            total = total - self(-term) if _is_negated(term) else total + self(term)
        return total

    def _product(self, formula: Formula) -> Array:
        factors = sp.Mul.make_args(formula)
        above = [self(factor) for factor in factors if not _divides(factor) and factor is not sp.S.NegativeOne]
        result = functools.reduce(lambda a, b: a * b, above) if above else 1.0
        for factor in filter(_divides, factors):  # one at a time: their product could overflow
            result = result / self._power(factor.base, -factor.exp)
        return -result if factors.count(sp.S.NegativeOne) % 2 else result

    def _power(self, base: Formula, exponent: Formula) -> Array:
        x = self.typed(self(base))
        if exponent is sp.S.One:
            return x
        return np.sqrt(x) if exponent is sp.S.Half else x ** self(exponent)


def _is_negated(term: Formula) -> bool:
    return bool(term.is_Mul and term.args[0] is sp.S.NegativeOne)


def _divides(factor: Formula) -> bool:
    return bool(factor.is_Pow and factor.exp.is_Rational and factor.exp < 0)
