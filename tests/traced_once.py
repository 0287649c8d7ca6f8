"""Holding a function of parameters and a series against plain Python, at points that take other paths."""

import numpy as np
import pytest

import gradfuse as gf

SERIES = np.random.default_rng(0).normal(size=400)
POINTS = [(np.array([0.6, 0.3, -0.2]), SERIES), (np.array([0.2, -0.4, 0.5]), 1.3 * SERIES[::-1])]
DIRECTION = np.array([0.3, -0.5, 0.7])


def programs(namespace):
    """A module's functions of `p` and `x`, for `parametrize`."""
    found = [f for f in namespace.values() if hasattr(f, "__code__") and f.__code__.co_varnames[:2] == ("p", "x")]
    return [pytest.param(f, id=f.__name__) for f in found if not f.__name__.startswith(("test_", "_"))]


def assert_agrees(compiled, fn, points=POINTS):
    for p, x in points:
        value, gradient = compiled.value_and_grad(p, x)
        assert value == pytest.approx(fn(p, x), rel=1e-9)
        slope = (fn(p + 1e-7 * DIRECTION, x) - fn(p - 1e-7 * DIRECTION, x)) / 2e-7
        assert gradient @ DIRECTION == pytest.approx(slope, rel=1e-4, abs=1e-5)


def assert_traced_once(fn, example=SERIES, points=POINTS):
    """No room is left for an operation for each step, and Python decides nothing."""
    compiled = gf.compile(fn, POINTS[0][0], example, max_nodes=400)
    assert not compiled.stats.guards
    assert not compiled.stats.unrolled
    assert_agrees(compiled, fn, points)
    return compiled
