"""Stand-ins for the functions whose derivatives SymPy leaves unevaluated, or writes in a form that fails at a point.

SymPy still applies the chain rule through them. They follow gradfuse's conventions: a jump has slope 0, ties split
evenly, and what is discarded contributes exactly 0. Every derivative is taken along a real direction.
"""

from __future__ import annotations

import functools
from typing import Any

import sympy as sp

from gradfuse.compiler.symbolic.exact import Formula


class StandIn(sp.Function):  # type: ignore[misc]
    def _eval_evalf(self, precision: int) -> None:
        return None  # SymPy would look for an mpmath function of this name


class Gate(StandIn):
    """a * b, but exactly 0 where a is."""

    @classmethod
    def eval(cls, a: Formula, b: Formula) -> Formula:
        if a.is_Number and a.is_zero:
            return sp.S.Zero
        return a * b if a.is_Number or (b.is_Number and b.is_finite) else None

    def _eval_derivative(self, symbol: Formula) -> Formula:
        a, b = self.args
        return Gate(a.diff(symbol), b) + Gate(a, b.diff(symbol))


class Flat(StandIn):
    """Its argument, which is constant between jumps."""

    def _eval_derivative(self, symbol: Formula) -> Formula:
        return sp.S.Zero


class Equal(Flat):
    """1 where its arguments are equal, else 0."""


class Magnitude(StandIn):
    """The absolute value of a real number."""

    def fdiff(self, argindex: int = 1) -> Formula:
        return Flat(sp.sign(self.args[0], evaluate=False))


class Modulus(StandIn):
    """The absolute value of a complex number."""

    def _eval_derivative(self, symbol: Formula) -> Formula:
        (z,) = self.args
        return Gate(Flat(1 - Equal(z, 0)), Real(Conjugate(z) * z.diff(symbol)) / self)


class _RealLinear(StandIn):
    @classmethod
    def eval(cls, z: Formula) -> Formula:
        return z if z is sp.S.Zero else None

    def _eval_derivative(self, symbol: Formula) -> Formula:
        return self.func(self.args[0].diff(symbol))


class Real(_RealLinear):
    pass


class Conjugate(_RealLinear):
    pass


class Imaginary(_RealLinear):
    pass


class _Extreme(StandIn):
    def _eval_derivative(self, symbol: Formula) -> Formula:
        winners = [Equal(x, self) for x in self.args]
        shares = (Flat(winner / sp.Add(*winners)) for winner in winners)
        return sp.Add(*(Gate(share, x.diff(symbol)) for share, x in zip(shares, self.args)))


class Largest(_Extreme):
    pass


class Smallest(_Extreme):
    pass


class Remainder(StandIn):
    def fdiff(self, argindex: int = 1) -> Formula:
        return sp.S.One if argindex == 1 else -Flat(Quotient(*self.args))


class Quotient(Flat):
    pass


class Power(StandIn):
    """SymPy's own slope, p * x**p / x, is NaN at 0."""

    def fdiff(self, argindex: int = 1) -> Formula:
        x, p = self.args
        return Gate(p, Power(x, p - 1)) if argindex == 1 else Gate(self, sp.log(x))


class Sinc(StandIn):
    """A derivative of sin(x) / x, of the order that comes second."""

    def fdiff(self, argindex: int = 1) -> Formula:
        return Sinc(self.args[0], self.args[1] + 1)


class Lambert(StandIn):
    """SymPy's own slope, W / (z (1 + W)), is NaN at 0."""

    def fdiff(self, argindex: int = 1) -> Formula:
        return sp.exp(-self) / (1 + self)


class SphericalBessel(StandIn):
    """jn, with a slope that does not divide by x."""

    def fdiff(self, argindex: int = 2) -> Formula:
        n, x = self.args
        return (n * SphericalBessel(abs(n - 1), x) - (n + 1) * SphericalBessel(n + 1, x)) / (2 * n + 1)


class Via(StandIn):
    """Its first argument, with the derivative of the second, which is equal to it."""

    def _eval_derivative(self, symbol: Formula) -> Formula:
        return self.args[1].diff(symbol)


def _elliptic(function: Any, a: Formula) -> Any:
    def stand_in(m: Formula, *incomplete: Formula) -> Formula:
        if incomplete:
            return function(m, *incomplete)
        return Via(function(m), sp.pi / 2 * sp.hyper([a, sp.S.Half], [1], m))

    return stand_in


def _rising(x: Formula, k: Formula) -> Formula:
    return Via(sp.rf(x, k), sp.gamma(x + k) / sp.gamma(x))


_REAL: dict[Any, Any] = {
    sp.Abs: Magnitude,
    sp.re: lambda x: x,
    sp.im: lambda x: sp.S.Zero,
    sp.conjugate: lambda x: x,
    sp.arg: lambda x: Flat(sp.atan2(0, x, evaluate=False)),
    sp.sign: lambda x: Flat(sp.sign(x, evaluate=False)),
}
_COMPLEX: dict[Any, Any] = {
    sp.Abs: Modulus,
    sp.re: Real,
    sp.im: Imaginary,
    sp.conjugate: Conjugate,
    sp.arg: lambda z: sp.atan2(Imaginary(z), Real(z), evaluate=False),
    sp.sign: lambda z: Gate(Flat(1 - Equal(z, 0)), z / Modulus(z)),
}
_EITHER: dict[Any, Any] = {
    sp.Max: Largest,
    sp.Min: Smallest,
    sp.Mod: Remainder,
    sp.frac: lambda x: Remainder(x, 1),
    sp.floor: lambda x: Flat(sp.floor(x, evaluate=False)),
    sp.ceiling: lambda x: Flat(sp.ceiling(x, evaluate=False)),
    sp.Heaviside: lambda x, half=sp.S.Half: Flat(Largest(sp.sign(x, evaluate=False), 0)) + half * Equal(x, 0),
    sp.KroneckerDelta: lambda a, b, *_: Equal(a, b),
    sp.sinc: lambda x: Sinc(x, 0),
    sp.LambertW: lambda z, branch=sp.S.Zero: Lambert(z, branch) if branch.is_Integer else sp.LambertW(z, branch),
    sp.jn: lambda n, x: (SphericalBessel if n.is_Integer and n >= 0 else sp.jn)(n, x),
    sp.elliptic_k: _elliptic(sp.elliptic_k, sp.S.Half),
    sp.elliptic_e: _elliptic(sp.elliptic_e, -sp.S.Half),
    sp.RisingFactorial: _rising,
    sp.FallingFactorial: lambda x, k: _rising(x - k + 1, k),
    sp.harmonic: lambda *args: sp.harmonic(*args).rewrite(sp.polygamma),
    sp.Derivative: lambda *args: sp.Derivative(*args, evaluate=True),
    sp.UnevaluatedExpr: lambda x: x,
}
_REAL_VALUED = sp.Abs, sp.re, sp.im, sp.arg

NOT_ANALYTIC = Modulus, Real, Imaginary, Conjugate
DISCARDING = sp.Piecewise, Largest, Smallest, Flat


def with_stand_ins(formula: Formula, complex_symbols: frozenset[Formula]) -> Formula:
    @functools.cache
    def visit(part: Formula) -> tuple[Formula, bool]:
        """The new formula, and whether its value is complex."""
        if isinstance(part, sp.Expr) and part.is_number:
            return part, part.is_extended_real is False
        if not part.args:
            return part, part in complex_symbols
        args, flags = zip(*map(visit, part.args))
        table = _EITHER | (_COMPLEX if any(flags) else _REAL)
        if part.func in table:
            result = table[part.func](*args)
        elif part.is_Pow and not args[0].is_number and not (args[1].is_Integer or _is_plain_power(*args)):
            result = Power(*args)
        else:
            result = part if args == part.args else part.func(*args)
        return result, (any(flags) and part.func not in _REAL_VALUED) or part.func in (sp.hankel1, sp.hankel2)

    return visit(formula)[0]


def _is_plain_power(base: Formula, exponent: Formula) -> bool:
    """Whether SymPy merges the slope's powers of the base by itself."""
    return bool(exponent.is_Rational and not (base.is_Mul or base.is_Pow))
