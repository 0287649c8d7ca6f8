"""A solver that fails does what SciPy's does, and its derivative says so."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from scipy import integrate, optimize
from scipy.integrate import odeint, quad, solve_ivp
from scipy.sparse import linalg

import gradfuse as gf

LINE = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(40, 40), format="csr")
BOTH = pytest.mark.parametrize("target", ["numpy", "native"])


def outcome(run, *args):
    """The value or the exception, and the kinds of the warnings."""
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        try:
            found = run(*args)
        except (ValueError, RuntimeError) as error:
            found = repr(error)
    return found, {warning.category for warning in caught}


def explode(a, **options):
    return solve_ivp(lambda t, y: a * y * y, (0, 1), [1.0], **options)


# With an argument for which each succeeds, and one for which it fails.
FAILING = {
    "no bracket": (lambda a: optimize.brentq(lambda x: x * x - a, 0, 2), 1.0, 9.0),
    "NaN in a bracket": (lambda a: optimize.bisect(lambda x: np.sqrt(x + a) - 1.5, 0, 4), 1.0, -1.0),
    "no root": (lambda a: optimize.newton(lambda x: x * x - a, 1.0, lambda x: 2 * x), 2.0, -1.0),
    "no fixed point": (
        lambda a: optimize.fixed_point(lambda x: a * x + 1, 0.0, maxiter=30, method="iteration"),
        0.1,
        -1.0,
    ),
    "no solution": (lambda a: optimize.fsolve(lambda x: x * x - a, 1.0)[0], 2.0, -1.0),
    "divergent": (lambda a: quad(lambda x: x**a, 0, 1)[0], 2.0, -1.0),
    "blow-up": (lambda a: explode(a).y[0, -1] * 0 + explode(a).status, 0.5, 2.0),
    "times outside": (lambda a: explode(0.5, t_eval=[0.1, a]).y.sum(), 0.5, 2.0),
    "too much work": (lambda a: odeint(lambda y, t: [y[1], -a * y[0]], [1, 0], [0, 9])[0, 0], 1.0, 1e5),
    "too few iterations": (
        lambda a: 1.0 * linalg.cg(LINE + a * scipy.sparse.eye(40), np.ones(40), maxiter=9)[1],
        9.0,
        0.0,
    ),
}


@BOTH
@pytest.mark.parametrize("name", FAILING)
def test_the_same_exception_warning_or_status(name, target):
    fn, *arguments = FAILING[name]
    f = gf.compile(fn, arguments[0], argnums=None, backend=target)
    outcomes = [outcome(fn, a) for a in arguments]
    assert outcomes[0] != outcomes[1]
    for a, (expected, kinds) in zip(arguments, outcomes):
        assert outcome(f, a) == (expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-7), kinds)


DOUBTFUL = {
    "blow-up": (lambda a: explode(a).y[0, -1], 2.0, "not converged"),
    "no solution": (lambda a: optimize.root(lambda x: np.exp(x) + a, 1.0).x[0], 1.0, "not converged|singular"),
    "cut short": (
        lambda a: optimize.newton(lambda x: np.exp(x) - a, 9.0, maxiter=2, disp=False),
        1.0,
        "converged|singular",
    ),
    "fit cut short": (
        lambda a: optimize.minimize(lambda x: np.cosh(x[0] - a), [9], options={"maxiter": 1}).fun,
        1.0,
        "not converged",
    ),
    "double root": (lambda a: optimize.newton(lambda x: x * x - a, 1.0, lambda x: 2 * x), 0.0, "singular"),
    "triple root": (lambda a: optimize.brentq(lambda x: x**3 - a, -1, 2, maxiter=200), 0.0, "singular"),
    "pole for a root": (lambda a: optimize.brentq(lambda x: 1 / (x - a), -1, 2), 0.3, "singular"),
    "dependent equations": (
        lambda a: optimize.fsolve(lambda x: [x.sum() - a, 2 * x.sum() - 2 * a], [0, 0])[0],
        1.0,
        "singular",
    ),
    "flat valley": (lambda a: optimize.minimize(lambda x: (x.sum() - a) ** 2, [0, 0]).x[0], 1.0, "singular"),
    "divergent": (lambda a: quad(lambda x: x**a, 0, 1, full_output=True)[0], -1.0, "not converged"),
    "too few iterations": (lambda a: linalg.cg(LINE * a, np.ones(40), maxiter=3)[0][0], 1.0, "not converged"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_gradient_names_the_line(name):
    fn, a, cause = DOUBTFUL[name]
    with pytest.warns(RuntimeWarning, match=rf"test_solver_failures.py:\d+: .*({cause})") as caught:
        gf.grad(fn)(a)
    assert __file__ in {warning.filename for warning in caught}


@BOTH
def test_a_failure_that_the_function_handles_is_quiet(target):
    def fn(a):
        solution = explode(a, t_eval=[0.25, 1], rtol=1e-7)
        if not solution.success:
            return 5 * a
        return solution.y[0, -1]

    f = gf.compile(fn, 0.5, backend=target)
    with warnings.catch_warnings(action="error"):
        assert f.value_and_grad(0.5) == pytest.approx((2, 4), rel=1e-5)
        assert f.value_and_grad(2.0) == (10, 5)
    assert not f.stats.guards


def test_a_failed_solve_leaves_nan_at_the_times_it_did_not_reach():
    found = gf.compile(lambda a: explode(a, t_eval=[0.25, 1]).y[0], 0.5)(2.0)
    np.testing.assert_allclose(found, [2, np.nan], rtol=1e-3)


def test_a_message_goes_into_an_exception():
    def fn(a):
        solution = explode(a)
        if solution.status < 0:
            raise RuntimeError(f"no luck: {solution.message}")
        return solution.y[0, -1]

    assert outcome(gf.compile(fn, 0.5), 2.0) == outcome(fn, 2.0)
    assert "Required step size" in outcome(fn, 2.0)[0]


def test_a_message_can_be_searched_and_returned():
    def fn(a):
        solution = explode(a)
        return a * ("successfully" in solution.message), solution.message

    f = gf.value_and_grad(fn, has_aux=True)
    for a in 0.5, 2.0, 0.4:
        assert f(a) == (fn(a), fn(a)[0] / a)


def test_the_function_may_catch_a_solvers_exception():
    def fn(a):
        try:
            return optimize.brentq(lambda x: x * x - a, 0, 2)
        except ValueError:
            return -a

    def total(values):
        return sum(fn(a) for a in values)

    f = gf.value_and_grad(fn)
    assert [f(1.0), f(9.0), f(0.25)] == [pytest.approx(pair) for pair in [(1, 0.5), (-9, -1), (0.5, 1)]]
    slopes = gf.grad(total)
    for values in np.linspace(1, 3, 9), np.linspace(1.1, 9, 9):
        np.testing.assert_allclose(slopes(values), np.where(values < 4, 0.5 / np.sqrt(values), -1))


def bowl(x, a):
    return np.sum((x - a) ** 2)


REFUSED = {
    "constraints=": lambda a: optimize.minimize(bowl, [0], (a,), constraints={"type": "eq", "fun": np.sum}).fun,
    "callback=": lambda a: linalg.cg(LINE * a, np.ones(40), callback=print)[0][0],
    "weight='cauchy'": lambda a: quad(lambda x: a * x, -1, 1, weight="cauchy", wvar=0)[0],
    "nan_policy='omit'": lambda a: optimize.curve_fit(bowl, [1, 2], [a, a], nan_policy="omit")[0][0],
    "method=": lambda a: solve_ivp(lambda t, y: a, (0, 1), [0], type("Own", (integrate.RK23,), {})).y[0, -1],
    "BFGS as hess=": lambda a: optimize.minimize(bowl, [0], (a,), "trust-constr", hess=optimize.BFGS()).fun,
    "'hess_inv' of scipy.optimize.minimize has no derivative": lambda a: optimize.minimize(
        bowl, [0], (a,)
    ).hess_inv.sum(),
    "'hess_inv' .* is not available": lambda a: optimize.minimize(bowl, [0], (a,), "L-BFGS-B").hess_inv.todense().sum(),
    "right-hand side gives shape": lambda a: solve_ivp(lambda t, y: [a, a, a], (0, 1), [0, 0]).y[0, -1],
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_supported_is_refused_by_name(words):
    with pytest.raises(gf.GradfuseError, match=rf"test_solver_failures.py:\d+: .*{words}"):
        gf.grad(REFUSED[words])(1.0)


def test_a_call_back_that_remembers_its_calls_is_refused():
    def fn(a):
        last = 0.0

        def rates(t, y):
            nonlocal last
            change, last = a * (t - last), t
            return [change]

        return solve_ivp(rates, (0, 1), [0]).y[0, -1]

    with pytest.raises(gf.GradfuseError, match="depends on what its earlier calls have written"):
        gf.grad(fn)(1.0)


@pytest.mark.parametrize("used", [None, "calls", "seen"])
def test_what_a_call_back_writes_is_unknown_afterwards(used):
    def fn(a):
        log = {"calls": 0, "seen": []}

        def residual(x):
            log["calls"] += 1
            log["seen"].append(x)
            return x - a

        return optimize.brentq(residual, 0, 2) + (np.sum(log[used]) if used else 0)

    if used is None:
        assert gf.grad(fn)(1.0) == 1
    else:
        with pytest.raises(gf.GradfuseError, match="written by a function that a solver calls"):
            gf.grad(fn)(1.0)
