"""Decisions that hide a derivative are flagged, and ordinary ones are not."""

import warnings

import numpy as np
import pytest
from helpers import X, close
from scipy import optimize, stats

import gradfuse as gf

DATA = np.array([0.5, 1.2, 2.0, 3.5])


def boxcox(is_zero):
    def transformed(p):
        if is_zero(p[0]):
            return p[1] * np.sum(np.log(DATA))
        return p[1] * np.sum((DATA ** p[0] - 1) / p[0])

    return transformed


def bisection(a, high=4.0, steps=40):
    low = 0.0
    for _ in range(steps):
        middle = (low + high) / 2
        if middle * middle > a:
            high = middle
        else:
            low = middle
    return low


def halve(bounds, a):
    middle = (bounds[0] + bounds[1]) / 2
    above = middle * middle > a
    return np.where(above, bounds[0], middle), np.where(above, middle, bounds[1])


def bisection_of_arrays(a):
    bounds = np.zeros(4), np.full(4, 4.0)
    for _ in range(30):
        bounds = halve(bounds, a)
    return bounds[0].sum()


def golden_section(a):
    low, high = -5.0, 5.0
    while high - low > 1e-6:
        left, right = high - 0.618034 * (high - low), low + 0.618034 * (high - low)
        low, high = (low, right) if (left - a) ** 2 < (right - a) ** 2 else (left, high)
    return low


def remembered(x, at=X.copy()):  # noqa: B008
    return 6.5 if np.array_equal(x, at) else np.sum(x**2)


ZERO = np.array([0.0, 2.0])
HIDDEN = {
    "equal": (boxcox(lambda lam: lam == 0), ZERO),
    "truth": (boxcox(lambda lam: not lam), ZERO),
    "tiny": (boxcox(lambda lam: abs(lam) < 1e-12), ZERO),
    "tolerance": (boxcox(lambda lam: abs(lam) < 1e-6), ZERO),
    "isclose": (lambda lam: 1.0 if np.isclose(lam, 1) else np.log(lam) / (lam - 1), 1.0),
    "float32": (boxcox(lambda lam: lam == 0), ZERO.astype("f")),
    "no element": (lambda x: np.sum(np.sin(x)) if x.any() else 0.0, np.zeros(3)),
    "remembered": (remembered, X),
    "bisection": (bisection, 2.0),
    "bisection that hits": (bisection, 4.0),
    "short bisection": (lambda a: a * bisection(a, steps=16), 3.0),
    "moving bracket": (lambda a: bisection(a, high=a), 2.0),
    "bisection of arrays": (bisection_of_arrays, DATA),
    "bisection in a scan": (lambda a: gf.scan(lambda b, _: (halve(b, a), None), (0.0, 4.0), length=30)[0][0], 2.0),
    "golden section": (golden_section, 1.3),
}


@pytest.mark.parametrize("transform", [gf.grad, gf.hessian])
@pytest.mark.parametrize("name", HIDDEN)
def test_one_warning_at_the_users_line(name, transform):
    fn, x = HIDDEN[name]
    with pytest.warns(RuntimeWarning, match="shortcut|by comparisons") as caught:
        transform(fn)(x)
    assert [warning.filename for warning in caught] == [__file__]


def newton(start):
    return lambda a: optimize.newton(lambda x: x * x - a, start, fprime=lambda x: 2 * x)


def test_a_solver_that_starts_at_its_root_takes_none():
    assert gf.grad(newton(2.0))(4.0) == 0.25


@pytest.mark.parametrize(
    "fn, x", [(lambda lam: stats.boxcox_llf(lam, DATA), 0.0), (lambda p: stats.pmean(DATA, p), 0.0)]
)
def test_a_shortcut_in_scipy_is_refused(fn, x):
    with pytest.raises(gf.GradfuseError, match=r"test_shortcuts.py:\d+: scipy.* takes a shortcut"):
        gf.grad(fn)(x)
    close(gf.grad(fn)(x + 0.1), (fn(x + 0.1 + 1e-5) - fn(x + 0.1 - 1e-5)) / 2e-5, rtol=1e-6)


def fixed_point(a):
    x, last = 1.0, 0.0
    while abs(x - last) > 1e-14:
        x, last = np.cos(a * x), x
    return x


def tent_map(x):
    for _ in range(40):
        x = 1.9 * x if x < 0.5 else 1.9 * (1 - x)
    return x


def bounce(v):
    height = 1.0
    for _ in range(200):
        height, v = height + 0.01 * v, v - 0.1
        if height < 0:
            v = abs(v) * 0.8
    return height


def checked(p):
    assert p.sum() == 1
    return p @ p


ORDINARY = {
    "relu": (lambda x: sum(v if v > 0 else 0.0 for v in x) + 0 * x[0], np.array([-1.0, 0.0, 0.0, 2.0])),
    "flat": (lambda x: x if x > 0 else 0.0, -1.0),
    "clipping": (lambda x: min(max(x, 0.0), 1.0), 1.0),
    "hinge": (lambda w: sum(max(0.0, 1 - w * v) for v in np.random.default_rng(0).normal(1, 1, 300)), 1.0),
    "signs": (lambda x: x.sum() if (np.diff(x) >= 0).all() else 0.0, np.zeros(9)),
    "mask": (lambda x: np.sum(np.where(x == 0, 1.0, 2.0) * x) + x[x != 0].sum(), ZERO),
    "self-distance": (lambda x: sum(1 / (a - b) ** 2 for a in x for b in x if a != b), X),
    "the largest": (lambda x: sum(v for v in x if v == x.max()), X),
    "unmoved": (boxcox(lambda lam: gf.stop_gradient(lam) == 0), ZERO),
    "beside a shortcut": (boxcox(lambda lam: lam == 0), ZERO + 1e-6),
    "series": (lambda x: 1 + x[0] / 2 if abs(x[0]) < 1e-6 else np.expm1(x[0]) / x[0], ZERO),
    "dead zone": (lambda v: 0.0 if abs(v) < 1e-3 else v, 0.0),
    "validation": (lambda a: np.trace(a) if np.allclose(a, a.T) else np.nan, np.eye(2)),
    "assertion": (checked, np.array([0.25, 0.75])),
    "newton": (newton(1.0), 4.0),
    "fixed point": (fixed_point, 0.9),
    "chaos": (tent_map, 0.3),
    "contact": (bounce, 0.0),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_decisions_are_not_flagged(name):
    fn, x = ORDINARY[name]
    with warnings.catch_warnings(action="error"):
        close(gf.value_and_grad(fn)(x)[0], fn(x))
