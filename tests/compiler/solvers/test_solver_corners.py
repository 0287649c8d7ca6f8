"""Problems near the edge of what has a derivative: each is right in silence, or has a warning."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import optimize
from scipy.integrate import odeint, quad, solve_ivp
from scipy.sparse import linalg

import gradfuse as gf

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
T = np.linspace(0, 4, 15)
Y = 2 * np.exp(-0.6 * T) + 0.05 * np.sin(7 * T)
A = scipy.sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], shape=(8, 8)).tocsr()
B = np.arange(1.0, 9)
FLOATING = A.toarray() - np.diag([1.5, *[0.5] * 6, 1.5])  # singular, as with no boundary held


def decay(x, t, y):
    return x[0] * np.exp(-x[1] * t) - y


def by_argmax(p, x):
    return np.array([1.0, 3.0])[np.argmax(np.array([p, x]))]


def peak_in_metres(p):
    counts = 1e4 * np.exp(-((T - 1 - p) ** 2)) + Y
    start = [1e4, 502e-9, 1e-9]
    found = optimize.curve_fit(lambda x, a, m, s: a * np.exp(-((x - m) ** 2) / s**2), (500 + T) * 1e-9, counts, start)
    return 1e9 * found[0][1]


def scalar_minimum(function, start):
    return optimize.minimize(function, [start], method="Nelder-Mead", tol=1e-10).x[0]


def step_event(p):
    def event(t, y):
        return -1.0 if y[0] < 0.5 else 1.0

    event.terminal = True
    return solve_ivp(lambda t, y: -p * y, [0, 9], [1], events=event, **TIGHT).t[-1]


def clipped(p):
    def rates(t, y):
        y[y < 0] = 0
        return -p + 0 * y

    return solve_ivp(rates, [0, 3], [0.7], **TIGHT).y[0, -1]


class Shifted(linalg.LinearOperator):
    def __init__(self, shift):
        super().__init__(float, A.shape)
        self.shift = shift

    def _matvec(self, x):
        return A @ x + self.shift * x


RIGHT = {
    "an operator's subclass": lambda p: linalg.cg(Shifted(p), B, rtol=1e-10)[0].sum(),
    "a scaled operator": lambda p: linalg.cg(p * linalg.aslinearoperator(A) * p, B, rtol=1e-10)[0].sum(),
    "a sum of operators": lambda p: linalg.cg(Shifted(p) + linalg.aslinearoperator(A), B, rtol=1e-10)[0].sum(),
    "argmax in an ODE": lambda p: solve_ivp(lambda t, y: [by_argmax(p, y[0])], [0, 3], [0], **TIGHT).y[0, -1],
    "argmax in an integral": lambda p: quad(lambda x: by_argmax(p, x), 0, 3)[0],
    "arctan2's cut": lambda p: quad(lambda x: np.arctan2(x - p, -1), 0, 3)[0],
    "jumps that move together": lambda p: solve_ivp(lambda t, y: [t > p, t <= p], [0, 3], [0, 0], **TIGHT).y[0, -1],
    "rates without the state": lambda p: odeint(lambda y, t: p * np.cos(t), 0, [0, 1])[-1, 0],
    "stiff, without the state": lambda p: solve_ivp(lambda t, y: [p * t], [0, 1], [0], "BDF", **TIGHT).y[0, -1],
    "no states": lambda p: p + solve_ivp(lambda t, y: p * y, [0, 4], []).y.sum(),
    "cg, not quite symmetric": lambda p: linalg.cg(
        A + scipy.sparse.eye(8, k=1) / 10, B * p, None, rtol=1e-10, maxiter=999
    )[0][0],
    "an array of args": lambda p: optimize.newton(lambda x, a, b=1: np.sum(b * x * x - a), 1, args=np.array([p, 2])),
    "a list of args": lambda p: optimize.least_squares(decay, [1, 1], args=[T, Y * p]).x.sum(),
    "a list as one argument": lambda p: optimize.brentq(lambda x, a: a[1] * x * x - a[0], 0, 2, args=[p, 2.0]),
    "a series": lambda p: optimize.curve_fit(lambda t, a: a * np.exp(-t.values), pd.Series(T), Y * p)[0][0],
    "a series in sums": lambda p: optimize.curve_fit(lambda t, a: np.exp(-a * t), pd.Series(T), Y * p)[0][0],
    "active_mask": lambda p: p * optimize.least_squares(lambda x: x - p, [0.1], bounds=(0, 1)).active_mask[0],
    "leastsq": lambda p: optimize.leastsq(decay, [1, 1], (T, Y + p))[0].sum(),
    "its covariance": lambda p: optimize.leastsq(decay, [1, 1], (T, Y * p), full_output=True)[1][1, 1],
    "a fit in metres": peak_in_metres,
    "mixed units": lambda p: optimize.fsolve(lambda x: [x[0] * x[1] - p, x[0] / 1e9 + x[1] * 2e9 - 4], [5e8, 1.5e-9])[
        0
    ],
    "a minimum away from its kink": lambda p: optimize.minimize_scalar(lambda x: abs(x) + (x - p) ** 2).fun,
    "a failed quad's message": lambda p: p * len(quad(lambda x: p / x, 0, 1, full_output=1)),
}

TOLD = {
    "a minimum at a kink": ("kink", lambda p: optimize.minimize_scalar(lambda x: abs(x - p) + 0.1 * x * x).x),
    "a minimax": ("kink", lambda p: optimize.minimize_scalar(lambda x: np.max(np.array([p * x, 0.7 - x]))).fun),
    "a hinge": ("kink", lambda p: scalar_minimum(lambda x: np.maximum(0, 1 - x * Y * p).sum() + 4 * x @ x, 1)),
    "a median": ("kink", lambda p: scalar_minimum(lambda x: abs(Y * p - x).sum(), 1)),
    "a wall": ("kink|singular", lambda p: scalar_minimum(lambda x: np.inf if x[0] < p else x[0] ** 2, 3)),
    "an event that is a step": ("no slope", step_event),
    "jumps that meet": (
        "move apart",
        lambda p: solve_ivp(lambda t, y: [(t < p) + 3 * (t > 1.3)], [0, 3], [0]).y[0, -1],
    ),
    "dry friction": (
        "slides",
        lambda p: solve_ivp(lambda t, y: 0.3 - p * np.sign(y), [0, 0.8], [0.7], "RK23", atol=1e-3).y[0, -1],
    ),
    "a write to the state": ("writes to its state", clipped),
    "a singular cg": ("not converged", lambda p: linalg.cg(FLOATING * p, B - B.mean(), rtol=1e-10)[0][0]),
    "a failed root's residual": ("singular|not converged", lambda p: optimize.root(lambda x: x**2 + p, [1]).fun[0]),
}


def assert_right(fn, p=1.3, **options):
    with warnings.catch_warnings(action="error"):
        value, gradient = gf.value_and_grad(fn, **options)(p)
    assert value == pytest.approx(fn(p), rel=1e-5)
    assert gradient == pytest.approx((fn(p + 1e-3) - fn(p - 1e-3)) / 2e-3, rel=1e-3)


@pytest.mark.parametrize("name", RIGHT)
def test_it_is_right_with_no_warning(name):
    assert_right(RIGHT[name])


@pytest.mark.parametrize("name", TOLD)
def test_a_doubtful_derivative_has_a_warning(name):
    cause, fn = TOLD[name]
    with warnings.catch_warnings(action="ignore"), pytest.warns(RuntimeWarning, match=rf"corners.py:\d+: .*({cause})"):
        gf.grad(fn)(1.3)


def test_small_unknowns_are_not_taken_to_be_on_their_bounds():
    rng = np.random.default_rng(3)
    matrix, x, noise = rng.normal(size=(12, 6)), rng.uniform(0.1, 1, 6), 0.06 * rng.normal(size=12)
    slope = gf.grad(lambda p: 1e3 * optimize.nnls(matrix, 1e-3 * (matrix @ x * p + noise))[0].sum())
    np.testing.assert_allclose([slope(p) for p in np.linspace(0.6, 1.5, 30)], x.sum())


def test_limits_may_turn_out_infinite():
    slope = gf.grad(lambda p, a, b: quad(lambda x: np.exp(-p * x * x), a, b)[0])
    for a, b, halves in (-np.inf, np.inf, 2), (-np.inf, 0, 1), (0, np.inf, 1), (np.inf, -np.inf, -2):
        assert slope(np.pi, np.float64(a), np.float64(b)) == pytest.approx(-halves / 4 / np.pi)


def test_lm_may_end_where_there_is_no_root():
    slope = gf.grad(lambda p: optimize.root(lambda x: x**2 + 2 + p * x, [1], method="lm").x[0])(1.3)
    assert slope == pytest.approx(-0.5, rel=1e-2)


def test_dense_output_may_be_returned():
    def fn(p):
        solution = solve_ivp(lambda t, y: -p * y, [0, 3], [1], dense_output=True)
        return solution.y[0, -1], solution

    np.testing.assert_allclose(gf.grad(fn, has_aux=True)(1.3)[1].sol(T / 2), fn(1.3)[1].sol(T / 2), rtol=1e-6)


def test_too_few_equations_are_refused():
    with pytest.raises(gf.GradfuseError, match=r"gives shape \(\) for unknowns of shape \(2,\)"):
        gf.grad(lambda p: optimize.fsolve(lambda x: x[0] + x[1] - p, [1, 1])[0])(1.3)


def chain(x, p):
    return np.diff(np.concatenate([[0], x, [0]]), 2) - x**3 + p


def sheet(x, p):
    u = np.pad(x.reshape(60, 60), 1)
    return (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]).ravel() - 4 * x - x**3 + p


@pytest.mark.parametrize(
    ("residual", "n", "backend"), [(chain, 90, "numpy"), (chain, 90, "native"), (sheet, 3600, "numpy")]
)
def test_a_large_sparse_system_is_factorised_as_such(residual, n, backend):
    def lopsided(x, p):
        return residual(x, p) + 0.2 * np.concatenate([x[1:], [0]])

    def fn(p):
        return optimize.root(lopsided, np.ones(n), p, "df-sane" if n > 99 else "hybr", tol=1e-12).x @ np.cos(
            np.arange(n)
        )

    f = gf.compile(fn, 1.3, backend=backend)
    assert ("band_decompose" if residual is chain else "sparse_solve") in f.source
    assert f.grad(1.3) == pytest.approx((fn(1.3001) - fn(1.2999)) / 2e-4, rel=1e-5)


def test_a_stiff_system_of_hundreds_of_states():
    n = 300
    wave, rate = np.sin(np.pi * np.arange(1, n + 1) / (n + 1)), -4 * np.sin(np.pi / 2 / (n + 1)) ** 2 * 1e4

    def fn(p):
        return solve_ivp(lambda t, y: 1e4 * p * np.diff(np.pad(y, 1), 2), [0, 1], wave, "BDF", rtol=1e-6).y[n // 2, -1]

    assert gf.grad(fn)(1.3) == pytest.approx(rate * np.exp(1.3 * rate) * wave[n // 2], rel=1e-4)
