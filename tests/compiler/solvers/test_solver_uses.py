"""Solvers as SciPy's users call them, and under the rest of gradfuse."""

import tracemalloc

import numpy as np
import pytest
from helpers import python
from scipy import optimize
from scipy.integrate import odeint, quad, solve_ivp
from solver_programs import PROGRAMS, P, check, spring

import gradfuse as gf

IN_C = (
    "ivp-RK45 ivp-Radau ivp_with_many_events odeint_plain bracketed-brentq newton-0 "
    "fsolve_of_a_scalar_from_its_root minimize-BFGS quad_to_infinity-both krylov-cg"
).split()


@pytest.mark.parametrize("name", IN_C)
def test_the_common_solvers_run_whole_in_c(name):
    assert not check(name, backend="native").stats.numpy_calls


@pytest.mark.parametrize("name", ["ivp_at_its_own_steps", "fsolve", "nnls", "quad_weighted-cos", "krylov-gmres"])
def test_the_tape_and_the_unoptimised_module_agree(name):
    expected = check(name, optimize=False).grad(P)
    np.testing.assert_allclose(gf.eager.value_and_grad(PROGRAMS[name])(P)[1], expected, rtol=1e-7)


@pytest.mark.parametrize(
    "name", ["ivp_backward_at_traced_times", "ivp-BDF", "root-hybr", "least_squares-linear", "quad_vec", "krylov-cg"]
)
def test_hessians_and_vmap(name):
    fn, steps = PROGRAMS[name], 1e-3 * np.eye(3)
    slopes = gf.vmap(gf.grad(fn))(P + np.concatenate([steps, -steps]))
    expected = (slopes[:3] - slopes[3:]) / 2e-3
    np.testing.assert_allclose(gf.hessian(fn)(P), expected, atol=1e-4 * np.max(abs(expected)))


@pytest.mark.parametrize("method", ["RK45", "RK23", "Radau"])
def test_c_takes_scipys_steps_at_the_default_tolerances(method):
    def fn(p):
        solution = solve_ivp(spring, (0, 20), [2.5, 0], method, args=(p[0], p[2] / 9))
        return solution.t, solution.y

    for found, expected in zip(gf.compile(fn, P, argnums=None, backend="native")(P), fn(P)):
        np.testing.assert_allclose(
            found, expected, rtol=0, atol=1e-3 if method == "Radau" else 1e-9
        )  # whose Jacobian is exact


def test_results_are_scipys_own_objects():
    def fn(a):
        fit = optimize.minimize(lambda x: np.sum((x - a) ** 2), [0, 0], method="Nelder-Mead")
        return fit, solve_ivp(lambda t, y: -a * y, (0, 1), [1]), optimize.root_scalar(lambda x: x - a, bracket=(0, 9))

    for found, expected in zip(gf.compile(fn, 1.0, argnums=None)(2.0), fn(2.0)):
        assert type(found) is type(expected)
        np.testing.assert_equal(dict(found), dict(expected))


def test_a_loop_of_solves_is_traced_once():
    assert not gf.compile(PROGRAMS["solves_in_a_comprehension"], P).stats.unrolled


def test_named_sizes():
    def fn(rates, times):
        path = odeint(lambda y, t: -rates * y, np.ones_like(rates), times)
        return path.sum() + optimize.root(lambda x: x**3 - rates, np.ones_like(rates)).x.sum()

    f = gf.compile(fn, gf.spec("n"), gf.spec("m"))
    for rates, times in (P, np.arange(4.0)), (np.linspace(1, 2, 5), np.arange(2.0)):
        expected = -times @ np.exp(-np.outer(times, rates)) + rates ** (-2 / 3) / 3
        np.testing.assert_allclose(f.grad(rates, times), expected, atol=1e-6)


def test_single_precision_parameters():
    def fn(p):
        return solve_ivp(lambda t, y: -p[0] * y, (0, 1), p[1:], rtol=1e-6).y[0, -1] + quad(np.cos, 0, p[2])[0]

    gradient = gf.grad(fn)(P.astype(np.float32))
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, [-P[1] * np.exp(-P[0]), np.exp(-P[0]), np.cos(P[2])], rtol=1e-4)


def test_a_function_without_source():
    scope = {"optimize": optimize}
    exec("fn = lambda a: optimize.brentq(lambda x: x * x - a, 0, 9)", scope)
    assert gf.grad(scope["fn"])(4.0) == pytest.approx(0.25)


@pytest.mark.parametrize("target", ["numpy", "native"])
def test_a_saved_module_needs_only_scipy(tmp_path, target):
    def fn(p):
        return sum(PROGRAMS[name](p) for name in ("ivp-DOP853", "bracketed-brentq", "nnls", "krylov-gmres"))

    f = gf.compile(fn, P, backend=target)
    f.save(tmp_path / "solved.py")
    code = f"import numpy, solved; print(*solved.grad(numpy.array({P.tolist()})))"
    np.testing.assert_allclose(list(map(float, python(code, tmp_path, ["gradfuse"]).split())), f.grad(P))


def test_an_ode_keeps_to_a_memory_budget():
    def fn(rates):
        found = solve_ivp(lambda t, y: np.sin(rates * y + t), (0, 3), rates, t_eval=[3], max_step=0.01)
        return found.y.sum()

    rates, budget = np.linspace(1, 2, 2000), 2**21
    free, fitted = gf.compile(fn, rates), gf.compile(fn, rates, memory_budget=budget)
    peaks = []
    for f in free, fitted:
        f.grad(rates)
        tracemalloc.start()
        f.grad(rates)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] <= budget < peaks[0] / 4
    np.testing.assert_allclose(fitted.grad(rates), free.grad(rates), rtol=1e-9)
