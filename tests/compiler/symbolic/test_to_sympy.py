"""gf.to_sympy and `gradfuse show --math`, against closed forms, NumPy and central differences."""

import shutil

import numpy as np
import pytest
import scipy.special
import sympy as sp
from helpers import close, differences, python

import gradfuse as gf
from gradfuse.cli import main

V = np.array([0.7, -0.4, 1.3])
M = np.array([[2.0, 0.5], [-0.3, 1.5]])
x, y = sp.symbols("x y", real=True)


def at(formula, values):
    point = {symbol: sp.Float(values[symbol.name]) for symbol in formula.free_symbols}
    return complex(formula.xreplace(point))


def test_a_scalar_function_has_exact_numbers():
    value, gradient = gf.to_sympy(lambda x: np.sin(np.pi * x) / 3 + 2**x + 0.1 * x**2, 1.0)
    assert value == sp.sin(sp.pi * x) / 3 + 2**x + x**2 / 10
    assert gradient == value.diff(x)
    assert gf.to_sympy(lambda x: 0.1 * x + 9.81, np.float32(1))[0] == x / 10 + 9.81
    assert gf.to_sympy(lambda x: 0.3333333 * x, 1.0)[1] == 0.3333333


def test_a_large_formula_equals_the_one_that_sympy_builds():
    def fn(x, y, lib=np):
        return lib.exp(lib.sin(x * y + x**2 + 3) * y - 2 * x) * x + lib.log(x**2 + y**2 + x * y + 1) + 1

    assert gf.to_sympy(fn, 1.0, 2.0)[0] == fn(x, y, sp)


def test_huge_exact_numbers_are_not_worked_out():
    value, _ = gf.to_sympy(lambda x: scipy.special.gamma(0 * x + 1e6) + (3 * x) ** 1e9, 1.0)
    assert str(value) == "(3*x)**1000000000 + gamma(1000000)"


def test_names_and_nesting():
    def fn(p, x, n):
        return n * p["b"] * (p["w"] @ x)[1]

    value, (d_p, d_x) = gf.to_sympy(fn, {"w": gf.spec((2, 2)), "b": 1.0, "tag": "a"}, gf.spec(2), 3, argnums=(0, 1))
    assert str(value) == "3*p_b*(p_w_1_0*x_0 + p_w_1_1*x_1)"
    assert d_p["w"].shape == (2, 2) and d_p["tag"] is None
    assert [str(part) for part in (d_p["w"][0, 0], d_p["w"][1, 0], d_x[1])] == ["0", "3*p_b*x_0", "3*p_b*p_w_1_1"]
    assert len(gf.to_sympy(lambda x, x_0: x[0] * x_0, V, 1.0)[0].free_symbols) == 2


def test_options_and_compiled_functions():
    f = gf.compile(lambda x, y: (x * y**2, np.sort(np.array([x, y]))), 1.0, 2.0, argnums=1, has_aux=True)
    assert gf.to_sympy(f, 1.0, 2.0) == (x * y**2, 2 * x * y)
    assert gf.to_sympy(f, 1.0, 2.0, argnums=0)[1] == y**2
    value, gradient = gf.to_sympy(lambda x: np.array([x, x * x]), 1.0, argnums=None)
    assert (value.tolist(), gradient) == ([x, x**2], None)
    assert gf.to_sympy(gf.grad(lambda x: x**4), 1.0) == (4 * x**3, 12 * x**2)
    assert gf.to_sympy(gf.from_sympy(sp.erf(x) * x, x), 1.0)[1] == (sp.erf(x) * x).diff(x)


def test_the_gradient_is_gradfuses_own():
    doubled = gf.custom_vjp(lambda v: v)
    doubled.defvjp(lambda v: (v, None), lambda _, g: (2 * g,))
    assert gf.to_sympy(lambda x: doubled(x) * gf.stop_gradient(x), 1.0) == (x**2, 2 * x)


def filled(v):
    out = np.zeros((2, 3))
    out[0] = v
    out[1, 1:] += v[:2] ** 2
    np.add.at(out, (np.array([1, 1]), np.array([0, 0])), v[1:])
    return (out * np.roll(out, 1, 1)).sum()


def euler(v):
    for _ in range(4):
        v = v + 0.1 * np.sin(v[::-1])
    return v.sum()


def scanned(v):
    last, rows = gf.scan(lambda state, row: (np.tanh(state * row), state + row), 0.5, v, reverse=True)
    return last * rows[0]


FUNCTIONS = [
    filled,
    euler,
    scanned,
    lambda v: v[[0, 2, 2]].prod() + np.concatenate([v, v * v])[2:5].mean() + v[V > 0].sum(),
    lambda v: np.einsum("i,j,j->", v, v, V) + (M @ v[:2]) @ v[1:] + np.outer(v, v).trace(),
    lambda v: np.where((v > 0) & ~(v > 1), np.sqrt(v), v**2).sum() + (v > 0).sum() * v[0],
    lambda v: v.max() * v.min() + np.clip(v, 0, 1).sum() + np.abs(v).sum() + np.maximum(v, v[::-1])[0],
    lambda v: np.linalg.norm(v) + v.std() + scipy.special.logsumexp(v) + scipy.special.expit(v).sum(),
    lambda v: np.cumsum(v)[1] * np.cumprod(v).sum() + np.maximum.accumulate(v).sum(),
    lambda v: (np.convolve(v, v[:2]) ** 2).sum() + np.lib.stride_tricks.sliding_window_view(v, 2).prod(1).sum(),
    lambda v: np.linalg.det(M + v[:2]) + np.linalg.solve(M * v[0], v[1:])[0] + np.linalg.inv(M + v[2])[0, 1],
    lambda v: np.linalg.slogdet(M - v[1:])[1] + (v % 0.5).sum() + np.round(v).sum() + v.astype(int)[2] * v[0],
    lambda v: np.abs(np.exp(1j * v[0]) + v[1]) + (v[2] * (2 + 1j)).imag,
]


@pytest.mark.parametrize("fn", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_formulas_give_numpys_numbers(fn):
    value, gradient = gf.to_sympy(fn, gf.spec(3))
    values = {f"v_{i}": number for i, number in enumerate(V)}
    with np.errstate(invalid="ignore"):
        close(at(value, values), fn(V))
        close([at(part, values) for part in gradient], differences(fn, V), rtol=1e-6)


def test_integer_arrays_keep_their_values():
    value, _ = gf.to_sympy(lambda x, labels: x[labels].sum() + x[labels > 0][0], V, np.array([0, 2, 2]))
    assert str(value) == "x_0 + x_1 + 2*x_2"


def test_what_is_discarded_has_slope_zero():
    assert gf.to_sympy(lambda x: np.where(x > 0, np.sqrt(x), 0.0), 1.0)[1].subs(x, 0) == 0
    slope = gf.to_sympy(lambda v: np.linalg.norm(v), V)[1][0]
    assert slope.subs(dict.fromkeys(slope.free_symbols, 0)) == 0


def test_a_python_decision_limits_where_the_formulas_hold():
    value, gradient = gf.to_sympy(lambda x: x**2 if x > 0 else -x, 1.0)
    assert (value.subs(x, 3), gradient.subs(x, 3)) == (9, 6)
    assert value.subs(x, -3) is gradient.subs(x, -3) is sp.nan


def repeated(step, count):
    def fn(x):
        for _ in range(count):
            x = step(x)
        return x

    return fn


@pytest.mark.parametrize(
    ("fn", "arg", "message"),
    [
        (lambda w: w.sum(), gf.spec((10**5, 10**5)), "the arguments have 10,000,000,000 elements"),
        (lambda w: w.sum(), gf.spec("n"), "a number for the size n"),
        (lambda w: np.outer(w, w).sum(), gf.spec(400), "an array has more than"),
        (lambda w: (w @ w @ w).sum(), gf.spec((20, 20)), "at least 16,000 operations"),
        (lambda x: gf.scan(lambda c, _: (np.sin(c), None), x, length=10**9)[0], 1.0, "at least"),
        (np.linalg.det, np.eye(20), "operations on single elements"),
        (repeated(np.sin, 10**9), 1.0, "runs more than 2,000 operations"),
        (repeated(np.sin, 200), 1.0, "nests more than 100 deep"),
        (repeated(lambda x: np.sin(x) + np.cos(x), 60), 1.0, "one has more than"),
        (repeated(lambda x: 3 * x * x, 60), 1.0, "one has more than"),  # only its coefficient grows
        (lambda v: v.max() + v.sum() ** 2, gf.spec(45), "together"),
        (lambda v: np.sort(v)[0], V, "no formula for argsort"),
        (lambda v: v[v > 0].sum(), V, "np.where"),
        (lambda v: v * 2, V, "one real scalar"),
    ],
)
def test_refusals(fn, arg, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.to_sympy(fn, arg)


def test_show_math(tmp_path, capsys):
    (tmp_path / "math_model.py").write_text("def my_loss(w, b):\n    return (w**2).sum() / b\n")
    command = ["show", f"{tmp_path}/math_model.py:my_loss", "--arg", "f64[2]", "--arg", "2.0"]
    assert main([*command, "--math"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "my_loss = (w_0**2 + w_1**2)/b",
        "d my_loss / d w_0 = 2*w_0/b",
        "d my_loss / d w_1 = 2*w_1/b",
    ]
    assert main([*command, "--math", "--latex"]) == 0
    assert r"\frac{\partial\, \mathrm{my\_loss}}{\partial w_{1}} &= \frac{2 w_{1}}{b}" in capsys.readouterr().out
    assert main([*command[:3], "f64[1000]", *command[4:], "--math"]) == 1
    assert "too large" in capsys.readouterr().err


@pytest.mark.skipif(not any(map(shutil.which, ("cc", "gcc", "clang"))), reason="there is no C compiler")
def test_show_c(tmp_path, capsys):
    (tmp_path / "c_model.py").write_text("def loss(w):\n    return (w**2).sum()\n")
    command = ["show", f"{tmp_path}/c_model.py:loss", "--arg", "f64[64]", "--c"]
    assert main([*command, "--backend", "native"]) == 0
    assert "#include" in capsys.readouterr().out
    assert main(command) == 1
    assert "--backend native" in capsys.readouterr().err


def test_importing_gradfuse_needs_no_sympy(tmp_path):
    assert python("import gradfuse; print(gradfuse.to_sympy.__name__)", tmp_path, ("sympy",)) == "to_sympy\n"
