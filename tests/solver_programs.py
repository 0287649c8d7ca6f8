"""Functions of three parameters that call SciPy's solvers, at tolerances that let differences check their gradients."""

import functools
import warnings

import numpy as np
import pytest
import scipy.sparse
from helpers import differences
from scipy import integrate, optimize, special
from scipy.integrate import odeint, quad, solve_ivp
from scipy.sparse import linalg

import gradfuse as gf

P = np.array([0.7, 1.3, 0.4])
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
TIMES = np.linspace(0.5, 2, 4)
PROGRAMS = {}


def program(*variants):
    def register(fn):
        for variant in variants:
            PROGRAMS[f"{fn.__name__}-{getattr(variant, '__name__', variant)}"] = functools.partial(fn, variant=variant)
        PROGRAMS.update({} if variants else {fn.__name__: fn})
        return fn

    return register


def check(name, **options):
    """Hold a program's value against SciPy's, and its gradient against differences."""
    fn = PROGRAMS[name]
    with warnings.catch_warnings(action="ignore"):
        value, slopes = fn(P), differences(fn, P, step=1e-3)
    f = gf.compile(fn, P, **options)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        found, gradient = f.value_and_grad(P)
    assert found == pytest.approx(value, rel=1e-8)
    np.testing.assert_allclose(gradient, slopes, atol=3e-4 * np.max(abs(slopes)))
    assert not f.stats.guards
    return f


def weighed(x):
    x = np.ravel(x)
    return np.sum(np.cos(np.arange(x.size) + 1.0) * x)


def spring(t, y, stiffness, damping):
    return [y[1], -stiffness * np.sin(y[0]) - damping * y[1]]


# ODEs


@program("RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA")
def ivp(p, variant):
    loose = {"rtol": 1e-8, "atol": 1e-10} if variant in ("RK23", "Radau") else TIGHT
    return weighed(solve_ivp(spring, (0, 2), [p[2], 0], variant, TIMES, args=(p[0], p[1]), **loose).y)


@program()
def ivp_at_its_own_steps(p):
    solution = solve_ivp(lambda t, y: -p[0] * y * t, (p[2], 2 * p[1]), [1.0, p[1]], **TIGHT)
    return weighed(solution.y[:, -1]) + solution.t[-1] * solution.t[0] + solution.y[1, 0]


@program()
def ivp_backward_at_traced_times(p):
    solution = solve_ivp(spring, [2 * p[1], 0], p[:2], t_eval=p[1] * TIMES[::-1], args=[p[0], 0.1], **TIGHT)
    return weighed(solution.y) + weighed(solution.t)


class Reactor:
    def __init__(self, p):
        self.rate, self.feed, self.calls, self.change = p[0], p[1], 0, np.zeros(2)

    def __call__(self, t, y):
        self.calls += 1
        self.change[0] = self.feed - self.rate * y[0] ** 2
        self.change[1] = y[0] - y[1]
        return self.change.copy()


@program()
def ivp_of_an_object_with_a_buffer(p):
    reactor = Reactor(p)
    first = solve_ivp(reactor, (0, 1), [0.0, 0.0], **TIGHT).y[:, -1]
    return weighed(solve_ivp(reactor, (1, 2), first * p[2], t_eval=[1.5, 2], **TIGHT).y)


@program()
def ivp_with_interpolated_forcing(p):
    def rates(t, y):
        change = np.zeros_like(y)
        change[0] = np.interp(t, [0, 1, 2], p) - y[0]
        change[1:] += y[:-1]
        return change

    return weighed(solve_ivp(rates, (0, 2), np.zeros(3), t_eval=TIMES, **TIGHT).y)


@program("RK45", "Radau")
def ivp_with_a_switch_in_time(p, variant):
    def rates(t, y):
        return -p[0] * y + (p[2] if t < p[1] else -1.0)

    return weighed(solve_ivp(rates, (0, 2), [1.0], variant, TIMES, rtol=1e-11, atol=1e-13).y)


@program()
def ivp_with_nested_switches_in_state(p):
    def rates(t, y):
        if y[0] > p[2]:
            if y[0] > 0.8:
                return [-2 * p[0], y[0]]
            return [-p[1] * y[0], 1.0]
        return [-0.1, -y[1]]

    return weighed(solve_ivp(rates, (0, 2), [1.0, 0.0], t_eval=TIMES, rtol=1e-12, atol=1e-14).y)


@program()
def ivp_with_periodic_dosing(p):
    def rates(t, y):
        return np.where(t % p[0] < p[2], p[1], 0.0) - y

    return weighed(solve_ivp(rates, (0, 2), [0.0], t_eval=TIMES, max_step=0.1, rtol=1e-12, atol=1e-14).y)


def landing(t, y):
    return y[0]


landing.terminal, landing.direction = True, -1


@program("RK45", "Radau", "DOP853")
def ivp_to_an_event(p, variant):
    def flight(t, y):
        return [y[1], -9.8 * p[0] - p[2] * y[1]]

    solution = solve_ivp(flight, (0, np.inf), [p[1], 3.0], variant, events=[landing, lambda t, y: y[1]], **TIGHT)
    return solution.t[-1] + weighed(solution.y[:, -1]) + solution.y_events[1][0, 0] + 2 * solution.t_events[1][0]


@program()
def ivp_with_many_events(p):
    def level(t, y, *rest):
        return y[0] - 0.1 * p[2]

    level.terminal = 3
    times = np.linspace(0, 30, 16)
    solution = solve_ivp(spring, (0, 30), [1.0, 0], t_eval=times, events=level, args=(p[0], p[1] / 10), **TIGHT)
    return np.sum(solution.t_events[0] ** 2) + np.sum(solution.y_events[0]) + np.sum(solution.y) + solution.status


@program()
def ivp_bouncing(p):
    t, y = 0.0, np.array([p[1], 0.0])
    for _ in range(8):
        solution = solve_ivp(lambda t, y: [y[1], -p[0]], (t, t + 50), y, events=landing, max_step=0.5, **TIGHT)
        t, y = solution.t_events[0][0], np.array([1e-3, -(p[2] + 0.5) * solution.y_events[0][0][1]])
    return t


@program("RK45", "BDF")
def ivp_dense(p, variant):
    solution = solve_ivp(spring, (0, 3), [p[2], 0], variant, dense_output=True, args=(p[0], 0.2), **TIGHT)
    return weighed(solution.sol(TIMES)) + solution.sol(p[1])[0]


@program()
def ivp_complex(p):
    solution = solve_ivp(
        lambda t, y: 1j * p[0] * y[::-1] - p[2] * y, (0, 2), [1 + 0j, 1j * p[1]], t_eval=TIMES, **TIGHT
    )
    return weighed(solution.y.real) + weighed(abs(solution.y))


@program()
def ivp_vectorised_with_a_jacobian(p):
    matrix = np.array([[-p[0], 1.0], [p[2], -50 * p[1]]])
    options = {"vectorized": True, "jac": lambda t, y: matrix}
    return weighed(solve_ivp(lambda t, y: matrix @ y, (0, 2), [1, 1], integrate.BDF, TIMES, **options, **TIGHT).y)


@program()
def odeint_plain(p):
    return weighed(odeint(lambda y, t, *k: spring(t, y, *k), [p[2], 0], [0, 0, *TIMES], args=(p[0], p[1]), **TIGHT))


@program()
def odeint_stiff(p):
    def rates(t, y):
        return [-1e5 * p[0] * (y[0] - np.cos(p[1] * t)), y[0] - p[2] * y[1]]

    path, report = odeint(rates, [1.0, 0.0], [0, *TIMES], tfirst=True, full_output=True, rtol=1e-9, atol=1e-11)
    return weighed(path) * (report["nst"][-1] > 0)


@program()
def odeint_of_a_scalar_at_traced_times(p):
    return weighed(odeint(lambda y, t: -p[0] * y * t, p[2], np.linspace(p[2], p[1], 5), **TIGHT))


# Roots


@program(optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748)
def bracketed(p, variant):
    return variant(lambda x, k: x**3 + k * x - p[1], -p[2], 3, args=(p[0],), xtol=1e-14)


@program(0, 1, 2)
def newton(p, variant):
    slopes = {"fprime": lambda x: 3 * x**2 + p[0], "fprime2": lambda x: 6 * x}
    given = dict(list(slopes.items())[:variant])
    root, report = optimize.newton(lambda x: x**3 + p[0] * x - p[1], p[2], tol=1e-13, full_output=True, **given)
    return root * report.root * report.converged


@program()
def newton_on_arrays(p):
    return weighed(optimize.newton(lambda e: e - p[2] * np.sin(e) - TIMES * p[0], TIMES, tol=1e-13))


@program()
def newton_complex(p):
    return optimize.newton(lambda z: z**2 + p[0] * z + p[1], 1j, lambda z: 2 * z + p[0]).imag


@program("brentq", "secant", "newton", "halley")
def root_scalar(p, variant):
    def with_slopes(x, k):
        return x**3 + k * x - p[1], 3 * x**2 + k, 6 * x

    start = {"bracket": [0, 3]} if variant == "brentq" else {"x0": 0.5, "x1": 0.6}
    found = optimize.root_scalar(with_slopes, p[0], variant, fprime2=True, xtol=1e-13, **start)
    return found.root if found.converged else np.nan


def coupled(x, p):
    return [x[0] + p[0] * (x[0] - x[1]) ** 3 - 1, p[1] * (x[1] - x[0]) ** 3 + x[1] - p[2]]


@program()
def fsolve(p):
    x, report, verdict, message = optimize.fsolve(coupled, [0, 0], p, full_output=True, xtol=1e-12)
    if verdict != 1 and np.max(abs(report["fvec"])) > 1e-9:
        raise RuntimeError(f"no root: {message}")
    return weighed(x)


@program()
def fsolve_of_a_scalar_from_its_root(p):
    return optimize.fsolve(lambda x: np.tanh(x - p[0]) + (x - p[0]) * p[1], p[0], xtol=1e-12)[0] ** 2


@program("hybr", "lm", "broyden1", "krylov", "df-sane")
def root(p, variant):
    return weighed(optimize.root(coupled, [0.8, 0.6], (p,), variant, tol=1e-12).x)


@program()
def root_of_many_unknowns(p):
    def residual(u):
        return 4 * u - np.roll(u, 1, 0) - p[2] * np.roll(u, -1, 1) + p[0] * u**3 - p[1] * np.cos(np.arange(40))

    return np.mean(optimize.root(residual, np.zeros((30, 40)), method="krylov", options={"fatol": 1e-12}).x ** 2)


@program("del2", "iteration")
def fixed_point(p, variant):
    return weighed(
        optimize.fixed_point(lambda x: np.cos(p[2] * x[::-1]) * p[:2] / 2, [1, 1], xtol=1e-12, method=variant)
    )


# Inner fits


def bowl(x, p):
    return np.sum(np.cosh(x - p[:2])) + p[2] * x[0] * x[1]


def bowl_slopes(x, p):
    return np.sinh(x - p[:2]) + p[2] * x[::-1]


@program("BFGS", "CG", "Newton-CG", "trust-ncg")
def minimize(p, variant):
    curved = {"hess": lambda x, p: np.diag(np.cosh(x - p[:2])) + p[2] * np.eye(2)[::-1]} if "n" in variant else {}
    fit = optimize.minimize(bowl, np.zeros(2), (p,), variant, bowl_slopes, tol=1e-10, **curved)
    return weighed(fit.x) + fit.fun


@program("Nelder-Mead", "Powell", "BFGS", "SLSQP")
def minimum_value(p, variant):
    return optimize.minimize(bowl, [0, 0], p, variant, tol=1e-10 if variant != "BFGS" else 1e-6).fun


@program("L-BFGS-B", "TNC", "SLSQP")
def minimize_within_bounds(p, variant):
    def both(x):
        return bowl(x, p), bowl_slopes(x, p)

    fit = optimize.minimize(both, [0, 0], method=variant, jac=True, bounds=[(None, 5), (-1, p[0])], tol=1e-15)
    return weighed(fit.x) + fit.fun


@program()
def minimize_within_a_bounds_object(p):
    bounds = optimize.Bounds([p[1], -5], np.inf)
    return weighed(optimize.minimize(bowl, [2, 2], (p,), jac=bowl_slopes, bounds=bounds, tol=1e-15).x)


@program("brent", "golden", "bounded")
def minimize_scalar(p, variant):
    bounds = {"bounds": (-1, 3), "options": {"xatol": 1e-9}} if variant == "bounded" else {}
    return optimize.minimize_scalar(lambda x: np.cosh(x - p[0]) + p[1] * x**2, method=variant, **bounds).fun


@program()
def fminbound(p):
    return optimize.fminbound(lambda x: (x - p[0]) ** 2 * p[1] + x * p[2], -1, 3, xtol=1e-10)


DAYS = np.linspace(0, 3, 12)
EXACTLY = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def decay_slopes(t, height, rate):
    return np.stack([np.exp(-rate * t), -t * decay(t, height, rate)], 1)


def measured(p):
    return p[1] / (1 + p[0] * DAYS) + 0.1 * p[2] * np.sin(5 * DAYS)


@program("linear", "soft_l1", "huber", "cauchy")
def least_squares(p, variant):
    def residuals(x, data):
        return decay(DAYS, *x) - data

    options = {"loss": variant, "f_scale": 0.1 * p[2], "kwargs": {"data": measured(p)}} | EXACTLY
    fit = optimize.least_squares(residuals, [1, 1], lambda x, data: decay_slopes(DAYS, *x), **options)
    return weighed(fit.x) + fit.cost + weighed(fit.fun)


@program("trf", "dogbox")
def least_squares_within_bounds(p, variant):
    data, bounds = measured(p), ([0, 2 * p[2]], np.inf)
    fit = optimize.least_squares(lambda x: decay(DAYS, *x) - data, [1, 1], "3-point", bounds, variant, **EXACTLY)
    return weighed(fit.x)


@program("plain", "weighted", "correlated", "bounded")
def curve_fit(p, variant):
    sigma = {"weighted": 1 + p[2] * DAYS, "correlated": np.eye(12) + p[2] / 12}.get(variant)
    bounds = {"bounds": (0, 5)} if variant == "bounded" else {}
    best, covariance = optimize.curve_fit(decay, DAYS, measured(p), sigma=sigma, jac=decay_slopes, **bounds, **EXACTLY)
    return weighed(best) + np.sum(np.sqrt(np.diag(covariance)))


@program()
def nnls(p):
    x, distance = optimize.nnls(
        np.stack([np.exp(-k * DAYS) for k in (0.1, p[2], 2 * p[1], 9)], 1), measured(p) - DAYS / 9
    )
    return weighed(x) + distance


# Integrals


@program()
def quad_between_traced_limits(p):
    return quad(lambda x, k: np.sin(k * x * x), p[2], 3 * p[1], args=p[0])[0]


@program("upper", "lower", "both", "reversed")
def quad_to_infinity(p, variant):
    limits = {"upper": (p[2], np.inf), "lower": (-np.inf, p[2]), "both": (-np.inf, np.inf), "reversed": (np.inf, p[2])}
    return quad(lambda x: np.exp(-p[0] * (x - p[1]) ** 2), *limits[variant], epsabs=1e-12, epsrel=1e-12)[0]


@program()
def quad_with_singular_ends(p):
    lower = quad(lambda x: x ** (p[2] - 0.8) * np.log(x) * np.exp(x), 0, p[1], epsabs=1e-11, epsrel=1e-11)[0]
    return lower + quad(lambda x: np.exp(x) / np.sqrt(p[0] ** 2 - x * x), 0, p[0], epsabs=1e-10, epsrel=1e-10)[0]


@program("found", "given")
def quad_with_a_jump(p, variant):
    points = [p[0]] if variant == "given" else None
    return quad(
        lambda x: x * p[1] if x < p[0] else np.cos(x), 0, 2, points=points, epsabs=1e-13, epsrel=1e-13, limit=99
    )[0]


@program("cos", "alg")
def quad_weighted(p, variant):
    shape = 9 * p[1] if variant == "cos" else (p[2] - 0.6, p[1])
    return quad(lambda x: np.exp(p[0] * x), 0, p[1], weight=variant, wvar=shape)[0]


@program()
def quad_complex(p):
    return abs(quad(lambda x: np.exp(1j * p[0] * x * x), 0, p[1], complex_func=True)[0])


@program()
def quad_with_a_report(p):
    value, error, report = quad(lambda x: np.exp(-p[0] * x), 0, p[1], full_output=True)
    return value * report["neval"] + (error > 1)


@program()
def quad_vec(p):
    return weighed(integrate.quad_vec(lambda x: np.outer(np.exp(-p * x), [1, x]), p[2], np.inf, epsrel=1e-11)[0])


@program()
def dblquad(p):
    return integrate.dblquad(lambda y, x, k: np.exp(k * x * y) * x, 0, p[1], p[2], lambda x: 1 + p[2] * x, (p[0],))[0]


@program()
def tplquad(p):
    return integrate.tplquad(lambda z, y, x: p[0] * x * z + y, 0, p[1], 0, lambda x: x, 0, lambda x, y: x + p[2] * y)[0]


@program()
def nquad(p):
    return integrate.nquad(lambda x, y: np.sin(p[0] * x + y * y), [lambda y: (0, y), (p[2], p[1])])[0]


@program()
def fixed_quad(p):
    return integrate.fixed_quad(lambda x, k: np.sin(k * x), p[2], p[1], (p[0],), n=7)[0]


# Iterative linear solves

LINE = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(30, 30), format="csr")
LOAD = np.cos(np.arange(30.0))


@program(linalg.cg, linalg.minres, linalg.gmres, linalg.bicgstab, linalg.lgmres)
def krylov(p, variant):
    drift = 0 if variant in (linalg.cg, linalg.minres) else p[2]
    matrix = p[0] * LINE + scipy.sparse.diags_array([p[1] + LOAD**2, drift * np.ones(29)], offsets=[0, 1])
    x, info = variant(matrix, LOAD + p[2], rtol=1e-13, M=scipy.sparse.diags_array(1 / matrix.diagonal()))
    return x[3] + info


@program(linalg.cg, linalg.gmres)
def krylov_on_an_operator(p, variant):
    operator = linalg.LinearOperator((30, 30), lambda x: p[0] * (LINE @ x) + p[1] * np.mean(x))
    easing = linalg.LinearOperator((30, 30), linalg.spilu(LINE.tocsc()).solve)
    x = variant(operator + linalg.aslinearoperator(np.diag(LOAD**2 * p[2])), LOAD, LOAD * p[0], rtol=1e-13, M=easing)[0]
    return weighed(x) + weighed(operator @ LOAD)


SCATTERED = scipy.sparse.random_array((30, 30), density=0.1, rng=0) + 3 * scipy.sparse.eye_array(30)


@program("scattered", "dense", "complex", "shifted")
def krylov_on_other_matrices(p, variant):
    if variant == "shifted":
        return weighed(linalg.minres(LINE, LOAD * p[1], shift=p[2], rtol=1e-14)[0])
    matrix = {"scattered": SCATTERED, "dense": SCATTERED.toarray(), "complex": SCATTERED * (1 + 0.3j)}[variant]
    return weighed(abs(linalg.gmres(matrix * p[0], (LOAD + p[1])[:, None], rtol=1e-13)[0]))


# One inside another, and inside loops and branches


@program()
def shooting(p):
    def miss(speed):
        return solve_ivp(spring, (0, 1), [0, speed], args=(p[0], p[2]), **TIGHT).y[0, -1] - p[1] / 2

    return optimize.brentq(miss, 0, 3, xtol=1e-13)


@program()
def root_inside_an_ode(p):
    def rates(t, y):
        return [-optimize.brentq(lambda free: free + p[0] * free / (p[2] + free) - y[0], 0, 9, xtol=1e-14)]

    return solve_ivp(rates, (0, 1), [p[1]], t_eval=[1], **TIGHT).y[0, 0]


@program()
def quantile_of_an_integral(p):
    return optimize.newton(lambda x: quad(lambda s: np.exp(-p[0] * s ** (1 + p[1])), 0, x)[0] - p[2], 0.5, tol=1e-12)


@program()
def integral_of_dense_output(p):
    solution = solve_ivp(spring, (0, 2), [p[2], 0], dense_output=True, args=(p[0], 0.2), **TIGHT)
    return quad(lambda t: solution.sol(t)[0] ** 2, 0, p[1])[0]


@program()
def fit_of_an_ode(p):
    def residuals(rate):
        return odeint(lambda y, t: -rate[0] * y, p[1], DAYS, rtol=1e-12, atol=1e-14)[:, 0] - measured(p)

    return optimize.least_squares(residuals, [0.5], "3-point", diff_step=1e-4, **EXACTLY).x[0]


@program()
def solves_in_a_loop_and_a_branch(p):
    x, total = 0.5, 0.0
    for level in np.linspace(0.1, 0.9, 10):
        if level < p[0] + 0.05:
            x = optimize.newton(lambda x: special.expit(p[1] * x) - level, x, tol=1e-13)  # noqa: B023
        else:
            x = quad(lambda s: np.cos(p[2] * s), 0, x)[0]
        total += x
    return total


@program()
def solves_in_a_comprehension(p):
    return weighed(np.array([optimize.brentq(lambda x: x**3 + p[0] * x - k * p[1], -9, 9, xtol=1e-14) for k in LOAD]))  # noqa: B023


@program()
def solve_of_constants(p):
    return (
        p[0] * quad(np.cos, 0, 1)[0]
        + p[1] * solve_ivp(spring, (0, 1), [1, 0], args=(1, 1), dense_output=True).sol(1)[0]
    )
