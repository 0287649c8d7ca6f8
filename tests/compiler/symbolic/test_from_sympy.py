"""gf.from_sympy, against SymPy's own arbitrary-precision evaluation."""

import pickle
import shutil

import numpy as np
import pytest
import sympy as sp
from helpers import agrees, close, python

import gradfuse as gf

x, y = sp.symbols("x y")
POINTS = np.array([0.3, 0.55, 0.8])

SMOOTH = [
    x**3 / 3 - sp.pi * x + sp.Rational(2, 7) + sp.sqrt(2) / x**2,
    sp.exp(-x) * sp.sin(3 * x) / sp.sqrt(1 + x),
    x**x + 2**x + sp.cbrt(x) + x**2.5,
    sp.sec(x) + sp.cot(x) + sp.acot(x) + sp.sech(x) + sp.asech(x) + sp.atan2(x, 1 - x),
    sp.erf(x) + sp.erfc(2 * x) + sp.erfi(x) + sp.erfinv(x),
    sp.gamma(x) + sp.loggamma(x) + sp.factorial(x) + sp.digamma(x) + sp.beta(x, 2) + sp.binomial(x + 3, x),
    sp.besselj(2, x) + sp.bessely(0, x) + sp.besseli(1, x) + sp.besselk(sp.Rational(1, 3), x) + sp.jn(2, x),
    sp.LambertW(x) + sp.Ei(x) + sp.Si(x) + sp.Ci(x) + sp.E1(x) + sp.airyai(x) + sp.fresnelc(x) + sp.sinc(x),
    sp.elliptic_k(x) + sp.elliptic_e(x) + sp.hyper([1, 2], [sp.Rational(7, 2)], x / 2) + sp.zeta(3, x),
    sp.lowergamma(sp.Rational(7, 3), x) + sp.uppergamma(sp.Rational(1, 3), x),
    sp.Sum(x**y / sp.factorial(y), (y, 0, 4)) + sp.Derivative(sp.tan(x), x),
]


def reference(expr, order):
    slope = expr.doit().diff(x, order)
    return [complex(slope.subs(x, sp.Float(point, 20)).evalf()).real for point in POINTS]


@pytest.mark.parametrize("expr", SMOOTH, ids=range(len(SMOOTH)))
def test_values_and_two_derivatives(expr):
    f = gf.from_sympy(expr, x)
    first = gf.grad(lambda v: f(v).sum())
    close(f(POINTS), reference(expr, 0))
    close(first(POINTS), reference(expr, 1))
    close(gf.grad(lambda v: first(v).sum())(POINTS), reference(expr, 2))
    single = POINTS.astype(np.float32)
    assert f(single).dtype == gf.compile(f, single, argnums=None)(single).dtype == np.float32


def test_derivatives_have_no_highest_order():
    f = gf.from_sympy(sp.exp(2 * x), [x])
    for _ in range(6):
        f = gf.grad(f)
    close(f(0.5), 64 * np.e)


def test_it_is_sympy_that_differentiates():
    f = gf.from_sympy(sp.sin(x) ** 2 + sp.cos(x) ** 2 + sp.log(sp.exp(x)), x)
    with np.errstate(over="ignore"):
        assert gf.grad(f)(1000.0) == 1  # the chain rule on numbers would meet inf / inf


def test_broadcasting_and_unused_symbols():
    f = gf.from_sympy(x * sp.exp(y), (x, y, sp.Symbol("unused")))
    column = np.array([[1.0], [2.0]])
    assert f(1.0, 2, np.zeros((4, 1))).shape == (4, 1)
    close(f(POINTS, column, 0), POINTS * np.exp(column))
    agrees(lambda v: f(v, column, v[0]).sum() + f(2.0, v[:2, None], v).sum(), POINTS)
    compiled = gf.compile(lambda a, b: f(a, b, a).sum(), gf.spec("n"), 1.0, argnums=(0, 1))
    close(compiled.grad(POINTS, 0.0)[1], POINTS.sum())


@pytest.mark.parametrize("expr", [x, sp.pi, 2, sp.Rational(1, 3) * x])
def test_trivial_results_are_new_arrays_of_the_right_type(expr):
    f, single = gf.from_sympy(expr, [x, y]), POINTS.astype(np.float32)
    for run in f, gf.compile(f, single, 2.0, argnums=None):
        result = run(single, 2.0)
        assert (result.dtype, result.shape) == (np.float32, (3,)) and not np.shares_memory(result, single)
    assert isinstance(f(1, 2), float) and f([1, 2], 3).dtype == np.float64


@pytest.mark.parametrize(
    ("expr", "at", "expected"),
    [
        (sp.Abs(x), 0.0, (0, 0, 0)),
        (sp.Abs(sp.log(x)), 0.5, (np.log(2), -2, 4)),
        (sp.Abs(x) ** 3, -2.0, (8, -12, 12)),
        (sp.sign(x) * x**2, -1.0, (-1, 2, -2)),
        (sp.Heaviside(x) * x, 0.0, (0, 0.5, 0)),
        (sp.Heaviside(x, 1) + sp.floor(x) + sp.ceiling(x), 0.0, (1, 0, 0)),
        (sp.Max(x, 0) + sp.log(1 + sp.exp(-sp.Abs(x))), 0.0, (np.log(2), 0.5, 0)),
        (sp.Max(x, x**2, 1), 1.0, (1, 1, 2 / 3)),
        (sp.Min(x**2, 3), 1.0, (1, 2, 2)),
        (sp.Max(1, sp.sqrt(x)), 0.0, (1, 0, 0)),
        (sp.Piecewise((sp.sqrt(x), x > 0), (x**2, True)), -1.0, (1, -2, 2)),
        (sp.Piecewise((x**2, (x > 0) & (x < 2) | sp.Eq(x, 5)), (1, True)), 5.0, (25, 10, 2)),
        (sp.Piecewise((x, x > 0)), -1.0, (np.nan,) * 3),
        (sp.Mod(7, x) + sp.frac(x), 2.5, (2.5, -1, 0)),
        (sp.sinc(x), 0.0, (1, 0, -1 / 3)),
        (sp.LambertW(x), 0.0, (0, 1, -2)),
        (sp.jn(1, x), 0.0, (0, 1 / 3, 0)),
        (sp.elliptic_k(x) / sp.pi, 0.0, (1 / 2, 1 / 8, 9 / 64)),
        (sp.rf(x, x), 1.0, (1, 2 - np.euler_gamma, (2 - np.euler_gamma) ** 2 + np.pi**2 / 2 - 4)),
        (sp.Abs(x**3).diff(x), -2.0, (-12, 12, -6)),
        (sp.re(x**2) + sp.im(x) + sp.conjugate(x), 3.0, (12, 7, 2)),
        (sp.Abs(x + 4 * sp.I), 3.0, (5, 0.6, 16 / 125)),
    ],
)
def test_kinks_jumps_and_discarded_branches(expr, at, expected):
    f = gf.from_sympy(expr, x)
    close([f(at), gf.grad(f)(at), gf.grad(gf.grad(f))(at)], expected)
    close(gf.eager.value_and_grad(f)(at), expected[:2])


def test_powers_at_zero():
    close(gf.grad(gf.from_sympy(x**y, [x, y]), (0, 1))(0.0, 2.0), (0, 0))
    close(gf.grad(gf.from_sympy((x * y) ** 2.5, [x, y]))(0.0, 2.0), 0)


def test_a_discarded_argument_silences_an_infinite_slope():
    f = gf.from_sympy(sp.Piecewise((x, x > 1), (0, True)), x)
    close(gf.grad(lambda v: f(np.sqrt(v)).sum())(np.array([0.0, 4.0])), [0, 0.25])


@pytest.mark.parametrize("assumptions", [{}, {"real": True}, {"positive": True}, {"integer": True}])
def test_assumptions(assumptions):
    s = sp.Symbol("s", **assumptions)
    close(gf.value_and_grad(gf.from_sympy(sp.Abs(s - 5) * s, s))(2.0), (6, 1))


@pytest.mark.parametrize(
    "expr", [sp.exp(x) * x, sp.Abs(x) ** 2 * x, sp.conjugate(x) * sp.im(x), sp.arg(x) + sp.sign(x), sp.sqrt(x)]
)
def test_complex_arguments(expr):
    f = gf.from_sympy(expr, x)
    close(f(1 - 2j), complex(expr.subs(x, 1 - 2 * sp.I)))
    agrees(lambda v: (f(v[0] + 1j * v[1:]) * (2 + 3j)).real.sum(), POINTS)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: gf.hessian(lambda v: f(v, v[::-1]).sum()),
        lambda f: gf.jacobian(lambda v: f(v, v[0])),
        lambda f: lambda v: gf.jvp(f, (v, v), (v, 2 * v))[1],
        lambda f: gf.grad(lambda v: (POINTS * gf.vmap(f, (None, 0))(v, v) ** 2).sum()),
        lambda f: gf.hessian(lambda v: gf.vmap(gf.grad(f))(v, v[::-1]).sum()),
    ],
)
def test_transforms(transform):
    f = gf.from_sympy(sp.Max(x, 0.5) ** 3 * y + sp.sin(x * y), [x, y])
    close(transform(f)(POINTS), transform(lambda a, b: np.maximum(a, 0.5) ** 3 * b + np.sin(a * b))(POINTS))


@pytest.mark.skipif(not any(map(shutil.which, ("cc", "gcc", "clang"))), reason="there is no C compiler")
def test_the_native_back_end():
    f = gf.from_sympy(sp.Piecewise((sp.erf(x) * y, x > 0.5), (sp.Max(x, y) ** 2, True)), [x, y])
    results = [
        gf.value_and_grad(lambda v: f(v, v[::-1]).sum(), backend=backend)(POINTS) for backend in ("native", "numpy")
    ]
    for found, expected in zip(*results):
        close(found, expected)


def test_loops():
    f = gf.from_sympy(sp.Max(x, 0) * sp.cos(x * y), [x, y])

    def unrolled(v):
        state = v
        for _ in range(20):
            state = state + 0.1 * f(state, v)
        return state.sum()

    assert "for " in agrees(unrolled, POINTS).source
    agrees(lambda v: gf.scan(lambda state, row: (f(state, row), None), v[0], v)[0], POINTS)


def test_names_stay_text_and_the_saved_module_needs_only_numpy(tmp_path):
    symbols = [sp.Symbol(name) for name in ('a"""\nraise SystemExit(3) #', "lambda", "np")]
    f = gf.from_sympy(sp.Max(symbols[0], 0) * sp.sin(symbols[1]) + symbols[2], symbols)
    gf.compile(f, 1.0, 2.0, 3.0).save(tmp_path / "saved.py")
    printed = python("import saved; print(saved.grad(1.0, 2.0, 3.0))", tmp_path, ("sympy", "scipy", "gradfuse"))
    close(float(printed), np.sin(2))


def test_keywords_indexed_symbols_and_pickling():
    f = pickle.loads(pickle.dumps(gf.from_sympy(x / y, [x, y])))
    assert f(y=4.0, x=2.0) == 0.5
    a = sp.IndexedBase("a")
    close(gf.grad(gf.from_sympy(a[0] * a[1] ** 2, [a[0], a[1]]), 1)(2.0, 3.0), 12)


def test_a_missing_derivative_is_an_error_only_where_it_is_needed():
    f = gf.from_sympy(sp.besselj(y, x), [x, y])
    close(gf.grad(f)(1.0, 0.0), -float(sp.besselj(1, 1)))
    with pytest.raises(gf.GradfuseError, match="derivative in 'y'"):
        gf.grad(f, 1)(1.0, 0.0)


@pytest.mark.parametrize(
    ("expr", "symbols", "message"),
    [
        ("x + 1", x, "not text"),
        (x + y, x, "'y', which is not listed"),
        (x, sp.Symbol("x", real=True), "other assumptions"),
        (sp.Function("g")(x), x, "g has no numerical form"),
        (sp.DiracDelta(x), x, "DiracDelta has no numerical form"),
        (sp.Integral(sp.exp(y**3), (y, 0, x)), x, "Integral has no numerical form"),
        (sp.expint(sp.S.Half + sp.pi, x), x, "expint has no numerical form"),
        (sp.Matrix([x, x]), x, "one scalar"),
        (x, "x", "a SymPy symbol is needed"),
        (x + y, {x, y}, "not a set"),
        (x, [x, x], "listed twice"),
    ],
)
def test_refusals(expr, symbols, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.from_sympy(expr, symbols)


def test_bad_calls():
    f = gf.from_sympy(x + y, [x, y])
    with pytest.raises(TypeError, match="one argument for each symbol"):
        f(1.0)
    with pytest.raises(TypeError, match="takes numbers"):
        f("1", 2.0)
    with pytest.raises(ValueError, match="broadcast"):
        f(np.ones(2), np.ones(3))
