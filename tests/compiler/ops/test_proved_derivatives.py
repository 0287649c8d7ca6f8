"""SymPy proves each elementwise derivative rule: the formula of what the rule traces, less SymPy's slope, is 0.

A point only picks the branch of each `where`, `abs` and `max`. The proof is in symbols, and holds on all that branch.
"""

import itertools

import numpy as np
import pytest
import scipy.special  # noqa: F401
import scipy.stats  # noqa: F401
import sympy as sp
from proving import is_zero, near, outputs

from gradfuse import GradfuseError
from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.ir import Graph, Op, Type
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.symbolic.forms import FORMS
from gradfuse.compiler.tracing import table

table.load_pending()
OPS = {name: op for name, op in Op.registry.items() if isinstance(op, Elementwise) and op.rules}

# An op, or (op, input). tests/compiler/ops/test_ops.py holds these against differences.
UNPROVED = {
    **dict.fromkeys(("nextafter", "spacing"), "it is about the floats, and has no form over the reals"),
    **dict.fromkeys(
        "amplitude owens_t skewnorm_cdf stdtr stdtrit gammaincinv gammainccinv betaincinv betainccinv".split(),
        "SymPy lacks the function",
    ),
    **dict.fromkeys(("gamma_tail", "beta_tail"), "it is a quadrature"),
    **dict.fromkeys(
        [("gammainc", 0), ("gammaincc", 0), *itertools.product(("betainc", "betaincc"), (0, 1))],
        "the slope in a shape is a quadrature",
    ),
    **dict.fromkeys(("riemann_zeta", ("hurwitz_zeta", 0)), "the slope in s is a truncated series"),
    **dict.fromkeys(
        itertools.product("jv yv iv ive kv kve hankel1 hankel2".split(), [0]), "the slope in the order is a difference"
    ),
    "voigt_profile": "SymPy cannot take the real part of erfc",
}

SIGNS = [(0.3,), (-0.3,)]
PAIRS = [(0.3, 0.7), (0.7, 0.3), (-0.7, 0.3), (0.7, -0.3)]
Z, W = 0.3 + 0.7j, 0.6 - 0.2j
DEGREES = range(5)

# Floats and complex numbers become symbols, and ints and bools stay. By default: 0.3, 0.7, 1.1 and so on.
POINTS = {
    **dict.fromkeys("absolute sign conjugate arcsinh".split(), [*SIGNS, (Z,)]),
    **dict.fromkeys("fabs cbrt scipy_cbrt i0e i1e log_ndtr trunc gammaln math_lgamma".split(), SIGNS),
    **dict.fromkeys("maximum minimum first_maximum fmax fmin share".split(), PAIRS),
    **dict.fromkeys("copysign remainder fmod hypot arctan2 heaviside".split(), PAIRS),
    **dict.fromkeys(("multiply", "divide"), [(0.3, 0.7), (Z, W)]),
    **dict.fromkeys(("real_part", "imaginary_part", "wofz"), [(Z,)]),
    **dict.fromkeys(("huber", "pseudo_huber", "ive"), [(0.3, 0.7), (0.7, 0.3), (0.3, -0.7)]),
    **dict.fromkeys(("boxcox", "boxcox1p", "inv_boxcox", "inv_boxcox1p"), [(0.3, 0.7), (9.0, 2.5)]),
    **dict.fromkeys(("ellipk", "ellipe"), [(0.1,), (0.6,)]),
    **dict.fromkeys(("yn", "kn", "expn", "spherical_jn", "spherical_yn"), [(n, 0.3) for n in range(3)]),
    **{f"eval_{name}": [(n, 0.3) for n in DEGREES] for name in "legendre chebyt hermite hermitenorm laguerre".split()},
    **{f"eval_{name}": [(n, 0.7, 0.3) for n in DEGREES] for name in ("gegenbauer", "genlaguerre")},
    "ive": [(2, 0.7), (2, -0.7), (0.3, 0.7)],
    "power": [(0.3, 0.7), (-0.3, 3), (0.3, 0)],
    "where": [(True, 0.3, 0.7), (False, 0.3, 0.7)],
    "arccosh": [(1.3,)],
    "exprel": [(0.3,), (1.3,)],
    "ldexp": [(0.3, 3)],
    "hurwitz_zeta": [(2.3, 0.7)],
    "ndtri_exp": [(-0.3,), (-1.3,)],
    "lambertw": [(0.3, 0)],
    "hyp2f1": [(0.3, 0.7, 1.1, 0.4)],
    **dict.fromkeys(("betainc", "betaincc"), [(0.3, 0.7, 0.4)]),
}
PARAMS = {
    "cast": [{"dtype": np.dtype("float32")}],
    "absorbing_multiply": [{}, {"both": True}],
    "lambertw": [{"tol": 1e-14}],
    **dict.fromkeys(
        ("polygamma", "polygamma_gap", "sinc_derivative", "modified_bessel"), [{"order": n} for n in (0, 1, 2)]
    ),
}
KEPT = "ldexp lambertw spherical_jn spherical_yn yn kn expn eval_hermite eval_hermitenorm".split()  # they take ints


class Case:
    """One op on scalar symbols, near a point."""

    def __init__(self, op, values, params):
        self.point, self.arguments, self.parts, inputs = {}, [], [], []
        for i, value in enumerate(values):
            symbolic = isinstance(value, float | complex)
            value = float(value) if type(value) is int and op.name not in KEPT else value
            parts = [value.real, value.imag][: 1 + isinstance(value, complex)] if symbolic else []
            symbols = [self._symbol(f"x{i}{j}", part) for j, part in enumerate(parts)]
            self.parts.append(symbols)
            self.arguments.append(sum(s * sp.I**j for j, s in enumerate(symbols)) if symbolic else np.array(value))
            inputs.append(INPUT.new(Type((), np.asarray(value).dtype)))
        self.node = op.node(*inputs, **params)
        self.graph = Graph.reaching(inputs, [self.node])
        self.value = near(outputs(self.graph, self.arguments)[0], self.point)
        self.number = op.evaluate(*(x.dtype.type(value) for x, value in zip(inputs, values)), **params)

    def _symbol(self, name, value):
        symbol = sp.Symbol(name, positive=value > 0, negative=value < 0, real=True, nonzero=True)
        self.point[symbol] = sp.Rational(str(value))
        return symbol

    def error(self, i):
        """What the rule gives for input `i`, less what it should."""
        graph, _ = adjoint.differentiate(self.graph, [self.graph.inputs[i]], {0: INPUT.new(self.node.type)})
        g = self._symbol("g", 0.9) + (sp.I * self._symbol("h", 0.4) if self.node.dtype.kind == "c" else 0)
        found = near(outputs(graph, [*self.arguments, g])[1], self.point)
        slopes = [g * self.value.diff(symbol) for symbol in self.parts[i]]
        if self.node.dtype.kind != "c" and len(slopes) == 1:
            return found - slopes[0]
        if len(slopes) == 2 and is_zero(slopes[1] - sp.I * slopes[0]):  # analytic
            return found - slopes[0]
        if len(slopes) == 1 and found.func is sp.re:
            return sp.re(sp.expand(found.args[0] - slopes[0]))
        return sp.expand_complex(found - sum(sp.re(slope) * (-sp.I) ** j for j, slope in enumerate(slopes)))


def cases(op):
    default = [tuple(round(0.3 + 0.4 * i, 1) for i in range(len(op.rules)))]
    for values, params in itertools.product(POINTS.get(op.name, default), PARAMS.get(op.name, [{}])):
        yield Case(op, values, params)


@pytest.mark.parametrize("name", sorted(OPS.keys() - UNPROVED.keys()))
def test_rule(name):
    proved = 0
    for case in cases(OPS[name]):
        # The formula must be that of the function that runs, or the proof would be about another.
        np.testing.assert_allclose(complex(case.value.xreplace(case.point).evalf()), case.number, rtol=1e-7)
        for i, symbols in enumerate(case.parts):
            if symbols and (name, i) not in UNPROVED:
                try:
                    error = case.error(i)
                except GradfuseError as refusal:
                    assert "has no derivative" in refusal.cause  # then there is no rule to prove
                else:
                    assert is_zero(error), (i, case.point, error)
                    proved += 1
    assert proved


def test_only_what_has_no_formula_goes_unproved():
    for key in UNPROVED:
        assert (key if isinstance(key, str) else key[0]) in OPS
    assert {key for key in UNPROVED if key in FORMS} == {"riemann_zeta"}


@pytest.mark.parametrize(
    "wrong", [lambda g, out, x: g * (1 + out * out), lambda g, out, x: 1 - out * out, lambda g, out, x: g * 1.0000001]
)
def test_a_wrong_rule_is_not_proved(wrong, monkeypatch):
    monkeypatch.setattr(OPS["tanh"], "rules", (wrong,))
    assert not is_zero(Case(OPS["tanh"], (0.3,), {}).error(0))
