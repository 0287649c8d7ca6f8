"""SciPy's solvers, `gf.ravel`, the command line's transforms and the two examples that use them."""

import dataclasses
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import X, close
from scipy import integrate, optimize

import gradfuse as gf
from gradfuse.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
T = np.linspace(0, 3, 20)


def valley(x, steepness, centre):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (centre - x[:-1]) ** 2)


SECOND = {"hess": gf.hessian(valley), "hessp": gf.hvp(valley)}
FIRST = gf.value_and_grad(valley)


@pytest.mark.parametrize(
    "method, second",
    [("trust-exact", "hess"), ("Newton-CG", "hess"), ("Newton-CG", "hessp"), ("trust-constr", "hessp")],
)
def test_minimize(method, second):
    found = optimize.minimize(FIRST, [0, 0, 0], (10, 1.0), method, jac=True, tol=1e-10, **{second: SECOND[second]})
    np.testing.assert_allclose(found.x, 1, atol=1e-6)


def test_hessp_takes_any_integers():
    close(SECOND["hessp"](X, np.array([1, 0, -1], np.int8), 100, 1.0), optimize.rosen_hess(X) @ [1, 0, -1])
    close(SECOND["hess"](np.arange(3), 100, 1.0), optimize.rosen_hess(np.arange(3.0)))


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def test_least_squares_and_curve_fit():
    def residuals(p, t, y, weight=1.0):
        return weight * (decay(t, *p) - y)

    y, jacobian = decay(T, 2, 0.7), gf.jacobian(residuals)
    close(optimize.least_squares(residuals, [1, 1], jacobian, args=(T, y), kwargs={"weight": 3.0}).x, [2, 0.7], 1e-6)
    slopes = gf.jacobian(decay, (1, 2))
    close(optimize.curve_fit(decay, T, y, jac=lambda t, *p: np.stack(slopes(t, *p), -1))[0], [2, 0.7], 1e-6)


@pytest.mark.parametrize("method", ["hybr", "lm"])
def test_root_of_a_function_that_returns_a_list(method):
    def equations(x, area):
        return [x[0] * x[1] - area, x[0] - 2 * x[1]]

    close(optimize.root(equations, [3, 1], (8,), method, gf.jacobian(equations)).x, [4, 2], 1e-8)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_solve_ivp(method):
    def rates(t, y, stiffness):
        return [-stiffness * (y[0] - np.cos(t)) - y[1] * np.sin(t), 0]

    jacobian = gf.jacobian(rates, argnums=1)
    close(jacobian(0, np.ones(2), 1e4), [[-1e4, 0], [0, 0]])
    found = integrate.solve_ivp(rates, (0, 2), [1, 1], method, args=(1e4,), jac=jacobian, rtol=1e-7, atol=1e-9)
    assert found.njev > 0
    close(found.y[0, -1], np.cos(2), 1e-5)


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    kind: str


def test_ravel():
    tree = {"scale": 2.0, "layer": Layer(np.float32([[1, 2], [3, 4]]).T, "tanh"), "count": 3}
    flat, unravel = gf.ravel(tree)
    np.testing.assert_array_equal(flat, np.array([1.0, 3, 2, 4, 2]), strict=True)
    back = pickle.loads(pickle.dumps(unravel))(flat)
    np.testing.assert_array_equal(back["layer"].weights, tree["layer"].weights, strict=True)
    assert (list(back), back["scale"], back["layer"].kind, back["count"]) == (list(tree), 2.0, "tanh", 3)
    assert not np.shares_memory(gf.ravel(X)[1](X), X) and not np.shares_memory(gf.ravel(X)[0], X)
    with pytest.raises(gf.GradfuseError, match=r"shape \(5,\)"):
        unravel(X)
    with pytest.raises(gf.GradfuseError, match="no array or float"):
        gf.ravel([1, 2])


def test_ravel_and_its_inverse_are_traced():
    flat, unravel = gf.ravel({"b": 2.0, "a": X})
    close(gf.grad(lambda flat: unravel(flat)["b"] * unravel(flat)["a"].sum())(flat), [2, 2, 2, X.sum()])

    def reversed_(tree):
        flat, unravel = gf.ravel(tree)
        return unravel(flat[::-1])

    f = gf.compile(reversed_, (gf.spec("n"), 1.0), argnums=None)
    np.testing.assert_equal(f((X, 7.0)), ([7, 2, -1.5], 0.5))


@pytest.mark.parametrize(
    "line, saved, args, expected",
    [
        ("cube --transform hessian --arg f64[n]", "cube_hessian", [X], np.diag(X)),
        ("second --argnums none --arg f64[3]", "second_grad", [X], np.diag(X)),
        (
            "cube --transform hvp --transform vmap --in-axes none,0 --arg f64[3] --arg f64[n,3]",
            "cube_hvp_vmap",
            [X, np.eye(3)],
            np.diag(X),
        ),
        ("cube --transform grad --transform vmap --arg f64[n]", "cube_grad_vmap", [X], X**2 / 2),
    ],
)
def test_command_line(line, saved, args, expected, tmp_path, monkeypatch):
    source = "import gradfuse as gf\n\ndef cube(x):\n    return (x**3).sum() / 6\n\nsecond = gf.hessian(cube)\n"
    (tmp_path / "cubes.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(f"compile cubes.py:{line}".split()) == 0
    close(gf.load(f"{saved}.py")(*args), expected)
    assert main(f"check cubes.py:{line}".split()) == 0


def test_curve_fit_example(tmp_path):
    example = runpy.run_path(EXAMPLES / "curve_fit.py")
    p, errors = example["main"](tmp_path / "plot.png")
    assert np.all(abs(p - list(example["TRUTH"].values())) < 3 * errors)
    t = np.linspace(0, 8, 60)
    slopes = gf.jacobian(example["model"])(p, t) / example["NOISE"]
    close(errors, np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes))), 0.2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_hmc_example(tmp_path):
    chain, rate = runpy.run_path(EXAMPLES / "hmc.py")["main"](tmp_path / "plot.png")
    np.testing.assert_allclose([chain.mean(0), chain.var(0)], [[0, 0.5], [1, 0.75]], atol=0.15)
    assert rate > 0.9 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
