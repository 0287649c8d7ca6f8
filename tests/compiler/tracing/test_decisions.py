"""Decisions that Python takes while it traces, as `bool` asks it to."""

import math
import pickle

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf


def piecewise(x):
    if bool(x[0] > 0):
        return np.sum(x**2)
    return np.sum(np.sqrt(-x[0]) * x[1:])


def halving(x):
    while (x > 1).__bool__():
        x = x / 2
    return x * x


def slope(x):
    return 2 * x if x[0] > 0 else np.array([-0.5 * x[1:].sum() / np.sqrt(-x[0]), *[np.sqrt(-x[0])] * 2])


def test_each_call_takes_its_own_branch():
    f, g = gf.compile(piecewise, X), gf.grad(piecewise)
    for x in X, -X, 2 * X, -2 * X:
        close(f(x), piecewise(x))
        close([f.grad(x), g(x), f.backward(f.forward(x)[1], 1.0)], [slope(x)] * 3)


@pytest.mark.parametrize("make", [lambda: gf.compile(halving, 1.5).grad, lambda: gf.grad(halving)])
def test_past_a_few_paths_it_runs_eagerly_with_one_warning(make):
    grad = make()
    with pytest.warns(RuntimeWarning, match="eagerly") as caught:
        close([grad(0.75 * 2.0**k) for k in range(1, 15)], [1.5 / 2.0**k for k in range(1, 15)])
    assert len(caught) == 1


def test_a_saved_or_unpickled_function_names_the_line_and_the_way_out(tmp_path):
    f = gf.compile(piecewise, X)
    f.save(tmp_path / "module.py")
    for other in gf.load(tmp_path / "module.py"), pickle.loads(pickle.dumps(f)):
        close(other.grad(2 * X), 4 * X)
        with pytest.raises(ValueError, match=r"test_decisions.py:14.*np.where.*\n +if bool\(x\[0\] > 0\):"):
            other.grad(-X)


def test_a_new_path_does_not_break_the_snapshot():
    scale = np.ones(3)
    f = gf.compile(lambda x: np.sum(scale * x) if bool(x[0] > 0) else 0.0 * x[0], X)
    scale[:] = 2
    close(f.grad(X), np.ones(3))
    with pytest.raises(gf.GradfuseError, match="np.where(.|\n)*scale has changed"):
        f.grad(-X)


def test_a_guard_comes_before_what_it_protects():
    def fn(a):
        return np.linalg.cholesky(a).sum() if a[0, 0] > 0 else a.sum()

    close(gf.compile(fn, np.eye(2)).grad(-np.eye(2)), np.ones((2, 2)))


def test_integers_that_python_needs():
    def fn(x):
        return sum(x[i] for i in range(int(x[2]))) + x[: math.floor(x[2])].sum() + {1: 2.0, 2: 3.0}[int(x[2])] * x[0]

    f = gf.compile(fn, X)
    close([f.grad(X), f.grad(X - 0.5)], [[5, 2, 0], [4, 0, 0]])


def test_builtin_min_and_max_and_masks_need_no_guard(tmp_path):
    def fn(x):
        return max(x[0], x[1]) + min(x) + np.sum(x[x > 0] ** 2)

    gf.compile(fn, X).save(tmp_path / "module.py")
    close(gf.load(tmp_path / "module.py").grad(-X), [0, 4, 1])


def test_a_spec_cannot_decide():
    with pytest.raises(gf.GradfuseError, match="gf.spec has no values"):
        gf.compile(piecewise, gf.spec(3))


def outside_the_domain(x):
    try:
        return math.log(x[0]) + 1 / float(x[1])
    except ValueError:
        return 3 * x[0]
    except ZeroDivisionError:
        return 5 * x[0]


def not_positive_definite(x):
    try:
        np.linalg.cholesky(np.diag(x))
    except np.linalg.LinAlgError:
        return 3 * x[0]
    return x[0] if (float(x[0]) > 0) is True else 0.0


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fn, slopes", [(outside_the_domain, [1, 3, 5]), (not_positive_definite, [1, 3, 3])])
def test_an_error_that_the_function_catches_is_a_decision(fn, slopes):
    points = np.array([[1.0, 1.0], [-1.0, 1.0], [1.0, 0.0]])
    for run in gf.value_and_grad(fn), gf.compile(fn, points[0]).value_and_grad, gf.eager.value_and_grad(fn):
        for x, slope in zip(points, slopes):
            value, gradient = run(x)
            assert (value, gradient[0]) == (fn(x), slope)
