"""What each elementwise primitive means, as a formula in its inputs. Keyed by the op's name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair

from gradfuse.compiler.ir import Op
from gradfuse.compiler.symbolic.exact import Formula

Form = Callable[..., Formula]

_LARGEST_EXPONENT = 64  # to which an exact number is raised
_DEGREE = sp.pi / 180


def choose(condition: Formula, a: Formula, b: Formula) -> Formula:
    """`a` where the condition holds, else `b`. Piecewise's own constructor can take exponential time."""
    if condition is sp.true or a == b:
        return a
    if condition is sp.false:
        return b
    rest = b.args if isinstance(b, sp.Piecewise) else [sp.Basic.__new__(ExprCondPair, b, sp.true)]
    return sp.Basic.__new__(sp.Piecewise, sp.Basic.__new__(ExprCondPair, a, condition), *rest)


def indicator(condition: Formula) -> Formula:
    return choose(condition, sp.S.One, sp.S.Zero)


def _is_masked(x: Formula) -> bool:
    if x.is_Add or x.is_Mul:
        return (all if x.is_Add else any)(map(_is_masked, x.args))
    return isinstance(x, sp.Piecewise) and len(x.args) == 2 and x.args[1].args == (0, True)


def absorbing_multiply(a: Formula, b: Formula, both: bool = False) -> Formula:
    """a * b, with b moved inside a's masks, so that it is not looked at where it is discarded."""
    if a is sp.S.Zero or (both and b is sp.S.Zero):
        return sp.S.Zero
    if not _is_masked(a):
        return a * b
    if a.is_Add:
        return sp.Add(*(absorbing_multiply(term, b) for term in a.args))
    if a.is_Mul:
        i = next(i for i, factor in enumerate(a.args) if _is_masked(factor))
        return absorbing_multiply(a.args[i], sp.Mul(*a.args[:i], *a.args[i + 1 :], b))
    value, condition = a.args[0].args
    if isinstance(condition, sp.Ne):  # the rules guard a divisor against the 0 that this mask excludes
        b = b.xreplace({~condition: sp.false})
    return choose(condition, absorbing_multiply(value, b), sp.S.Zero)


def power(x: Formula, p: Formula) -> Formula:
    return sp.Pow(x, p, evaluate=not (p.is_Rational and abs(p) > _LARGEST_EXPONENT))


def _extreme(function: Any) -> Form:
    def form(*values: Formula) -> Formula:
        rivals = {x for value in values for x in function.make_args(value)} - {function.identity}
        return function(*rivals, evaluate=len(rivals) < 2 or all(x.is_Number for x in rivals))

    return form


def _ordering(relation: Any) -> Form:
    return lambda a, b: sp.false if sp.nan in (a, b) else relation(a, b)


def _is_among(*special: Formula) -> Form:
    """Symbols stand for finite numbers, so only what was written as an infinity or NaN is one."""

    def test(x: Formula) -> Formula:
        if not isinstance(x, sp.Piecewise):
            return sp.true if x in special else sp.false
        found = sp.false
        for branch, condition in reversed(x.args):
            found = (condition & test(branch)) | (~condition & found)
        return found

    return test


def _absolute(x: Formula) -> Formula:
    """SymPy's own modulus is a root of complex terms, which it cannot then compare with 0."""
    if x.has(sp.I) or not all(symbol.is_real for symbol in x.free_symbols):
        return sp.sqrt(sp.re(x) ** 2 + sp.im(x) ** 2)
    return sp.Abs(x)


def _share(a: Formula, b: Formula) -> Formula:
    return indicator(a > b) if {a, b} & {sp.oo, -sp.oo} and a != b else sp.Heaviside(a - b if a != b else 0)


def truncated(x: Formula) -> Formula:
    return choose(x < 0, sp.ceiling(x), sp.floor(x))


def _rint(x: Formula) -> Formula:
    """Halves go to the even neighbour."""
    return sp.floor(x + sp.S.Half) - indicator(sp.Eq(sp.Mod(x, 2), sp.S.Half))


def _sinc_derivative(x: Formula, order: int = 0) -> Formula:
    if not order:
        return sp.sinc(sp.pi * x)
    t = sp.Dummy()
    at_zero = (sp.I * sp.pi) ** order / (order + 1) if order % 2 == 0 else sp.S.Zero
    return choose(sp.Eq(x, 0), at_zero, (sp.sin(sp.pi * t) / (sp.pi * t)).diff(t, order).subs(t, x))


def _ndtr(x: Formula) -> Formula:
    return sp.erfc(-x / sp.sqrt(2)) / 2


def _ndtri(p: Formula) -> Formula:
    return sp.sqrt(2) * sp.erfinv(2 * p - 1)


def _betainc(a: Formula, b: Formula, x: Formula) -> Formula:
    return sp.betainc_regularized(a, b, 0, x)


def _huber(delta: Formula, r: Formula) -> Formula:
    return choose(abs(r) <= delta, r**2 / 2, delta * (abs(r) - delta / 2))


def _boxcox(x: Formula, p: Formula) -> Formula:
    return choose(sp.Eq(p, 0), sp.log(x), (x**p - 1) / p)


def _inverse_boxcox(y: Formula, p: Formula) -> Formula:
    return choose(sp.Eq(p, 0), sp.exp(y), (1 + p * y) ** (1 / p))


# These do little work however large their inputs are, and some look inside them.
DIRECT: dict[str, Form] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "negative": lambda x: -x,
    "positive": lambda x: x,
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "absorbing_multiply": absorbing_multiply,
    "absorbing_divide": lambda a, b: absorbing_multiply(a, 1 / b),
    "where": choose,
    "isnan": _is_among(sp.nan),
    "isinf": _is_among(sp.oo, -sp.oo),
    "isfinite": lambda x: ~_is_among(sp.oo, -sp.oo, sp.nan)(x),
}

# Where the inputs are conditions.
LOGICAL: dict[str, Form] = {
    **dict.fromkeys(("logical_and", "bitwise_and", "multiply", "minimum"), sp.And),
    **dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), sp.Or),
    **dict.fromkeys(("logical_xor", "bitwise_xor", "not_equal"), sp.Xor),
    **dict.fromkeys(("logical_not", "invert"), sp.Not),
    "equal": lambda a, b: ~(a ^ b),
    "absorbing_multiply": lambda a, b, both=False: a & b,
    "where": lambda c, a, b: (c & a) | (~c & b),
}

_NUMPY: dict[str, Form] = {
    **{name: getattr(sp, name) for name in "sqrt exp log cos tan sinh cosh tanh sign floor conjugate".split()},
    **{f"arc{name}": getattr(sp, f"a{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},
    **dict.fromkeys(("maximum", "fmax", "first_maximum"), _extreme(sp.Max)),
    **dict.fromkeys(("minimum", "fmin"), _extreme(sp.Min)),
    **dict.fromkeys(("absolute", "fabs"), _absolute),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * _DEGREE),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x / _DEGREE),
    **dict.fromkeys(("cbrt", "scipy_cbrt"), lambda x: sp.sign(x) * sp.cbrt(abs(x))),
    **dict.fromkeys(("exp2", "scipy_exp2"), lambda x: power(sp.Integer(2), x)),
    **dict.fromkeys(("expm1", "scipy_expm1"), lambda x: sp.exp(x) - 1),
    **dict.fromkeys(("log1p", "scipy_log1p"), lambda x: sp.log(1 + x)),
    **dict.fromkeys(("sinc", "sinc_derivative"), _sinc_derivative),
    "power": power,
    "norm_root": sp.sqrt,
    "share": _share,
    "real_part": sp.re,
    "imaginary_part": sp.im,
    "complex_from": lambda a, b: a + sp.I * b,
    "log2": lambda x: sp.log(x) / sp.log(2),
    "log10": lambda x: sp.log(x) / sp.log(10),
    "hypot": lambda a, b: sp.sqrt(a**2 + b**2),
    "logaddexp": lambda a, b: sp.log(sp.exp(a) + sp.exp(b)),
    "logaddexp2": lambda a, b: sp.log(power(sp.Integer(2), a) + power(sp.Integer(2), b)) / sp.log(2),
    "copysign": lambda a, b: choose(b < 0, -abs(a), abs(a)),
    "remainder": lambda a, b: a - b * sp.floor(a / b),
    "fmod": lambda a, b: a - b * truncated(a / b),
    "floor_divide": lambda a, b: sp.floor(a / b),
    "heaviside": lambda x, half: choose(sp.Eq(x, 0), half, indicator(x > 0)),
    "ldexp": lambda x, n: x * power(sp.Integer(2), n),
    "ceil": sp.ceiling,
    "trunc": truncated,
    "rint": _rint,
    "less": _ordering(sp.Lt),
    "less_equal": _ordering(sp.Le),
    "greater": _ordering(sp.Gt),
    "greater_equal": _ordering(sp.Ge),
    "equal": sp.Eq,
    "not_equal": sp.Ne,
    "signbit": lambda x: x < 0,
    "logical_and": lambda a, b: sp.Ne(a, 0) & sp.Ne(b, 0),
    "logical_or": lambda a, b: sp.Ne(a, 0) | sp.Ne(b, 0),
    "logical_not": lambda x: sp.Eq(x, 0),
}

_BESSEL = {"j": sp.besselj, "y": sp.bessely, "i": sp.besseli, "k": sp.besselk}

_SPECIAL: dict[str, Form] = {
    **{name: getattr(sp, name) for name in "erf erfc erfi erfinv gamma loggamma beta hankel1 hankel2".split()},
    **{f"math_{name}": getattr(sp, name) for name in ("erf", "erfc", "gamma")},
    **{f"{kind}v": function for kind, function in _BESSEL.items()},
    **{f"{kind}{n}": lambda x, f=function, n=n: f(n, x) for kind, function in _BESSEL.items() for n in (0, 1)},
    **{f"i{n}e": lambda x, n=n: sp.besseli(n, x) * sp.exp(-abs(x)) for n in (0, 1)},
    **{f"k{n}e": lambda x, n=n: sp.besselk(n, x) * sp.exp(x) for n in (0, 1)},
    **dict.fromkeys(("numpy_i0", "scipy_i0", "modified_bessel"), lambda x, order=0: sp.besseli(order, x)),
    **dict.fromkeys(("gammaln", "math_lgamma"), lambda x: sp.log(abs(sp.gamma(x)))),
    **dict.fromkeys(("psi", "polygamma"), lambda x, order=0: sp.polygamma(order, x)),
    **dict.fromkeys(("hurwitz_zeta", "riemann_zeta"), sp.zeta),
    "yn": sp.bessely,
    "kn": sp.besselk,
    "ive": lambda v, x: sp.besseli(v, x) * sp.exp(-abs(sp.re(x))),
    "kve": lambda v, x: sp.besselk(v, x) * sp.exp(x),
    "spherical_jn": sp.jn,
    "spherical_yn": sp.yn,
    "sindg": lambda x: sp.sin(x * _DEGREE),
    "cosdg": lambda x: sp.cos(x * _DEGREE),
    "rgamma": lambda x: 1 / sp.gamma(x),
    "gammasgn": lambda x: sp.sign(sp.gamma(x)),
    "betaln": lambda a, b: sp.log(abs(sp.beta(a, b))),
    "binom": lambda n, k: sp.gamma(n + 1) / (sp.gamma(k + 1) * sp.gamma(n - k + 1)),
    "poch": lambda z, m: sp.gamma(z + m) / sp.gamma(z),
    "erfcinv": lambda y: sp.erfinv(1 - y),
    "erfcx": lambda x: sp.exp(x**2) * sp.erfc(x),
    "dawsn": lambda x: sp.sqrt(sp.pi) / 2 * sp.exp(-(x**2)) * sp.erfi(x),
    "wofz": lambda z: sp.exp(-(z**2)) * sp.erfc(-sp.I * z),
    "ndtr": _ndtr,
    "log_ndtr": lambda x: sp.log(_ndtr(x)),
    "ndtri": _ndtri,
    "ndtri_exp": lambda y: _ndtri(sp.exp(y)),
    "gammainc": lambda a, x: sp.lowergamma(a, x, evaluate=False) / sp.gamma(a),
    "gammaincc": lambda a, x: sp.uppergamma(a, x, evaluate=False) / sp.gamma(a),
    "betainc": _betainc,
    "betaincc": lambda a, b, x: 1 - _betainc(a, b, x),
    "expit": lambda x: 1 / (1 + sp.exp(-x)),
    "log_expit": lambda x: -sp.log(1 + sp.exp(-x)),
    "logit": lambda p: sp.log(p / (1 - p)),
    "exp10": lambda x: power(sp.Integer(10), x),
    "cosm1": lambda x: sp.cos(x) - 1,
    "exprel": lambda x: choose(sp.Eq(x, 0), sp.S.One, (sp.exp(x) - 1) / x),
    "xlogy": lambda x, y: absorbing_multiply(x, sp.log(y)),
    "xlog1py": lambda x, y: absorbing_multiply(x, sp.log(1 + y)),
    "entr": lambda x: -absorbing_multiply(x, sp.log(x)),
    "rel_entr": lambda x, y: absorbing_multiply(x, sp.log(x / y)),
    "kl_div": lambda x, y: absorbing_multiply(x, sp.log(x / y)) - x + y,
    "huber": _huber,
    "pseudo_huber": lambda delta, r: delta * (sp.sqrt(delta**2 + r**2) - delta),
    "boxcox": _boxcox,
    "boxcox1p": lambda x, p: _boxcox(1 + x, p),
    "inv_boxcox": _inverse_boxcox,
    "inv_boxcox1p": lambda y, p: _inverse_boxcox(y, p) - 1,
    "hyp0f1": lambda v, z: sp.hyper([], [v], z),
    "hyp1f1": lambda a, b, z: sp.hyper([a], [b], z),
    "hyp2f1": lambda a, b, c, z: sp.hyper([a, b], [c], z),
    "eval_gegenbauer": sp.gegenbauer,
    "eval_legendre": sp.legendre,
    "eval_chebyt": sp.chebyshevt,
    "eval_hermite": sp.hermite,
    "eval_hermitenorm": sp.hermite_prob,
    "eval_laguerre": sp.laguerre,
    "eval_genlaguerre": sp.assoc_laguerre,
    "expi": sp.Ei,
    "exp1": sp.E1,
    "expn": sp.expint,
    "ellipk": sp.elliptic_k,
    "ellipe": sp.elliptic_e,
    "ellipkm1": lambda p: sp.elliptic_k(1 - p),
    "ellipkinc": sp.elliptic_f,
    "ellipeinc": sp.elliptic_e,
    "lambertw": lambda z, k, tol: sp.LambertW(z, k),
}

FORMS: dict[str, Form] = DIRECT | _NUMPY | _SPECIAL


def form_of(name: str) -> Form | None:
    """From the tables above, or else the op's own `formula`."""
    own = getattr(Op.registry.get(name), "formula", None)
    return FORMS.get(name) or (own and functools.partial(own, sp))
