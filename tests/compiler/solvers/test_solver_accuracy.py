"""Solvers against closed forms: the derivative is the solution's, to the tolerance that was asked for."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy import integrate, optimize, special
from scipy.integrate import odeint, quad, solve_ivp
from scipy.sparse import linalg

import gradfuse as gf

P = np.array([0.7, 1.3])
TIMES = np.array([1.0, 2.5, 4.0])
METHODS = "RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA"
LINE = scipy.sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(200, 200), format="csr")
LOAD = np.cos(np.arange(200.0) / 9)


def logistic(p):
    return np.sum(p[1] / (1 + (10 * p[1] - 1) * np.exp(-p[0] * TIMES)))


def by_ivp(method):
    def fn(p, tol):
        found = solve_ivp(
            lambda t, y: p[0] * y * (1 - y / p[1]), (0, 4), [0.1], method, TIMES, rtol=tol, atol=tol / 100
        )
        return found.y.sum()

    return fn, logistic


def by_odeint(p, tol):
    return odeint(lambda y, t: p[0] * y * (1 - y / p[1]), 0.1, [0, *TIMES], rtol=tol, atol=tol / 100)[1:].sum()


def of_root(solve):
    return lambda p, tol: np.sum(solve(lambda x: np.exp(p[0] * x) - 3 * p[1], tol)), lambda p: np.log(3 * p[1]) / p[0]


def of_minimum(solve):
    def fn(p, tol):
        return np.sum(solve(lambda x: np.sum(np.exp(p[0] * x) / p[0] - 3 * p[1] * x), tol).x)

    return fn, lambda p: np.log(3 * p[1]) / p[0]


def by_least_squares(p, tol):
    fit = optimize.least_squares(
        lambda x: np.exp(p[0] * x) - p[1] * TIMES, 0, "3-point", gtol=tol, xtol=None, ftol=None
    )
    return fit.x[0]


def by_krylov(method):
    def fn(p, tol):
        return method(p[0] * LINE + p[1] / 99 * scipy.sparse.eye_array(200), LOAD, rtol=tol)[0][7]

    return fn, lambda p: np.linalg.solve(p[0] * LINE.toarray() + p[1] / 99 * np.eye(200), LOAD)[7]


def by_quad(rule):
    def fn(p, tol):
        return rule(lambda x: 1 / (p[0] ** 2 / 1e4 + x * x), -1, p[1], epsabs=0, epsrel=tol)[0]

    return fn, lambda p: 100 * (np.arctan(100 * p[1] / p[0]) + np.arctan(100 / p[0])) / p[0]


CLOSED_FORMS = {
    **{method: by_ivp(method) for method in METHODS},
    "odeint": (by_odeint, logistic),
    "brentq": of_root(lambda f, tol: optimize.brentq(f, 0, 5, xtol=tol)),
    "brenth": of_root(lambda f, tol: optimize.brenth(f, 0, 5, xtol=tol)),
    "bisect": of_root(lambda f, tol: optimize.bisect(f, 0, 5, xtol=tol)),
    "newton": of_root(lambda f, tol: optimize.newton(f, 1, tol=tol)),
    "root_scalar": of_root(lambda f, tol: optimize.root_scalar(f, x0=1, xtol=tol).root),
    "fsolve": of_root(lambda f, tol: optimize.fsolve(f, 1, xtol=tol)),
    "root": of_root(lambda f, tol: optimize.root(f, 1, tol=tol).x),
    "fixed_point": of_root(lambda f, tol: optimize.fixed_point(lambda x: x - f(x) / 5, 1, (), tol, 99, "iteration")),
    "minimize": of_minimum(lambda f, tol: optimize.minimize(f, 1, jac="3-point", tol=tol)),
    "minimize_scalar": of_minimum(lambda f, tol: optimize.minimize_scalar(f, (0, 1), method="golden", tol=tol)),
    "least_squares": (by_least_squares, lambda p: np.log(p[1] * TIMES.mean()) / p[0]),
    "quad": by_quad(quad),
    "quad_vec": by_quad(integrate.quad_vec),
    **{method.__name__: by_krylov(method) for method in (linalg.cg, linalg.gmres, linalg.bicgstab, linalg.minres)},
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_gradients_error_falls_with_the_tolerance(name):
    fn, exact = CLOSED_FORMS[name]
    f, truth = gf.compile(fn, P, 1e-3), gf.grad(exact)(P)
    loose, tight = (np.max(abs(f.grad(P, tol) - truth) / np.max(abs(truth))) for tol in (1e-3, 1e-8))
    assert loose < 0.1
    assert tight < min(3e-7, max(loose / 10, 1e-11))


@pytest.mark.parametrize("method", ["RK45", "BDF", "LSODA"])
def test_an_ode_at_rest_still_has_a_derivative(method):
    def fn(p):
        found = solve_ivp(lambda t, y: [y[1], p[0] - 9 * y[0]], (0, 5), [p[1], 0], method, rtol=1e-7, atol=1e-9)
        return found.y[0, -1]

    np.testing.assert_allclose(gf.grad(fn)(np.zeros(2)), [(1 - np.cos(15)) / 9, np.cos(15)], atol=3e-6)


def test_dense_output_at_rest_has_a_derivative():
    def fn(force):
        found = solve_ivp(
            lambda t, y: [y[1], force - 9 * y[0]], (0, 9), [0, 0], dense_output=True, rtol=1e-7, atol=1e-9
        )
        return found.sol(TIMES)[0]

    np.testing.assert_allclose(gf.jacobian(fn)(0.0), (1 - np.cos(3 * TIMES)) / 9, atol=1e-6)


def test_an_integrand_that_is_zero_still_has_a_derivative():
    slope = gf.grad(lambda a: quad(lambda x: a * np.sin(40 * x), 0, 3)[0])(0.0)
    assert slope == pytest.approx((1 - np.cos(120)) / 40, abs=1e-9)


def test_a_linear_solve_of_zeros_has_a_derivative():
    slopes = gf.grad(lambda b: linalg.cg(LINE, b, rtol=1e-10)[0] @ LOAD)(np.zeros(200))
    np.testing.assert_allclose(slopes, np.linalg.solve(LINE.toarray(), LOAD), rtol=1e-4, atol=1e-4)


def test_a_search_that_starts_at_its_root_has_a_derivative():
    def fn(a):
        return optimize.brentq(lambda x: x * x - a, 2, 3) + optimize.newton(lambda x: x * x - a, 2.0, lambda x: 2 * x)

    assert gf.grad(fn)(4.0) == pytest.approx(0.5)
    assert gf.grad(gf.grad(gf.grad(fn)))(4.0) == pytest.approx(2 * 3 / 8 * 4**-2.5)


def test_a_bracketed_root_at_a_jump_moves_with_it():
    def quantile(data):
        return optimize.brentq(lambda x: np.mean(data < x) - 0.5, 0, 9)

    np.testing.assert_allclose(gf.grad(quantile)(np.array([4.0, 1.0, 2.5])), [0, 0, 1])
    assert gf.grad(lambda a: optimize.brentq(lambda x: 2 * x - a if x > 0 else 2 * x - a + x * x, -1, 2))(
        0.0
    ) == pytest.approx(0.5)


def test_interpolated_forcing():
    def fn(levels):
        return solve_ivp(lambda t, y: [np.interp(t, [0, 1, 3], levels)], (0, 3), [0], rtol=1e-9, atol=1e-12).y[0, -1]

    np.testing.assert_allclose(gf.grad(fn)(np.array([0.7, 1.3, 0.4])), [0.5, 1.5, 1], rtol=1e-6)


def test_second_derivatives_through_jumps_and_kinks():
    def dosed(p):
        return solve_ivp(lambda t, y: (t < p[1]) - p[0] * y, (0, 2), [0], rtol=1e-9, atol=1e-12).y[0, -1]

    def exact(p):
        return (1 - np.exp(-p[0] * p[1])) / p[0] * np.exp(-p[0] * (2 - p[1]))

    np.testing.assert_allclose(gf.hessian(dosed)(P), gf.hessian(exact)(P), rtol=1e-6)
    assert gf.hessian(lambda a: quad(lambda x: abs(x - a), 0, 1)[0])(0.3) == pytest.approx(2)
    assert gf.hessian(lambda a: quad(lambda x: np.interp(x - a, [-2, 0, 2], [2, 0, 2]), 0, 1)[0])(0.3) == pytest.approx(
        2
    )


def test_a_switch_inside_a_loop_of_the_right_hand_side():
    def fn(starts):
        def rates(t, y):
            total = 0.0
            for start in starts:
                if t > start:
                    total += t
            return [total]

        return solve_ivp(rates, (0, 2), [0], rtol=1e-8, atol=1e-10).y[0, -1]

    starts = np.linspace(0.1, 1.9, 9)
    np.testing.assert_allclose(gf.grad(fn)(starts), -starts, rtol=1e-6)


def test_an_events_time_and_its_curvature():
    def fn(p):
        def ground(t, y):
            return y[0]

        ground.terminal = True
        return solve_ivp(lambda t, y: [y[1], -p[0]], (0, 9), [p[1], 0], events=ground).t_events[0][0]

    np.testing.assert_allclose(gf.hessian(fn)(P), gf.hessian(lambda p: np.sqrt(2 * p[1] / p[0]))(P), rtol=1e-8)


def test_an_infinite_limit_that_only_the_call_knows():
    f = gf.compile(lambda p, end: quad(lambda x: np.exp(-p[0] * x * x), 0, end)[0], P, 1.0)
    for end in 1.0, np.inf:
        exact = gf.grad(lambda p: np.sqrt(np.pi / p[0]) / 2 * special.erf(np.sqrt(p[0]) * min(end, 99)))(P)  # noqa: B023
        np.testing.assert_allclose(f.grad(P, end), exact, atol=1e-8)


def test_a_stiff_system_of_many_states():
    n = 150
    spread = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(n, n)) * n**2
    start = np.sin(np.pi * np.arange(1, n + 1) / (n + 1))
    rate = (spread @ start)[0] / start[0]

    def fn(p):
        def rates(t, y):
            return p[0] * (spread @ y) - p[1] * y

        return solve_ivp(rates, (0, 0.1), start, "BDF", rtol=1e-5, atol=1e-8, jac_sparsity=spread).y[:, -1].sum()

    value = start.sum() * np.exp(0.1 * (P[0] * rate - P[1]))
    np.testing.assert_allclose(gf.grad(fn)(P), [0.1 * rate * value, -0.1 * value], rtol=1e-4)


def test_a_minimum_in_many_unknowns_is_differentiated_without_its_hessian():
    weights = np.linspace(1, 2, 3000)

    def fn(target):
        def both(x):
            return np.sum(weights * (x - target) ** 2) + x.mean() ** 2, 2 * weights * (
                x - target
            ) + 2 * x.mean() / x.size

        return optimize.minimize(both, np.zeros(3000), jac=True, method="L-BFGS-B", tol=1e-14).x.sum()

    f = gf.compile(fn, weights)
    np.testing.assert_allclose(f.grad(weights), 1 / (1 + np.sum(1 / weights) / 3000**2), rtol=1e-7)
    assert f.stats.peak_bytes < 3000**2


def test_a_linear_odes_gradient_in_many_parameters():
    matrix, start = np.random.default_rng(0).normal(size=(20, 20)) / 5, np.ones(20)

    def fn(a):
        return solve_ivp(lambda t, y: a @ y, (0, 1), start, rtol=1e-8, atol=1e-10).y[:, -1].sum()

    exact = scipy.linalg.expm_frechet(matrix.T, np.outer(start, start), compute_expm=False)
    np.testing.assert_allclose(gf.grad(fn)(matrix), exact, atol=1e-7)
