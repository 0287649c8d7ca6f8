"""Loops over a series whose length is a name, down to none at all."""

import numpy as np
import pytest
from traced_once import POINTS, assert_traced_once, programs

import gradfuse as gf


def stored_range(p, x):
    s = 0.0
    days = range(1, len(x))
    for i in days:
        s = s * p[0] + x[i]
    return s


def preallocated_list(p, x):
    y = [0.0] * len(x)
    for t in range(1, len(x)):
        y[t] = y[t - 1] * p[0] + x[t]
    return sum(y)


def mean_of_exceedances(p, x):
    y = []
    for t in range(len(x)):
        if x[t] > p[1]:
            y.append(x[t] * p[0])
    return sum(y) / len(y) if y else 0.0


def garch(p, x):
    n = len(x)
    h = np.zeros(n)
    if n == 0:
        return 0.0
    h[0] = x.var() + 1
    for t in range(1, n):
        h[t] = 0.1 + p[0] * h[t - 1] + (0.2 if x[t - 1] < 0 else 0.1) * x[t - 1] ** 2
    return np.sum(np.log(h) + x * x / h) / n


def zipped(p, x):
    return sum((a * b * p[0] for a, b in zip(x, x[1:]))) + sum((i * v for i, v in enumerate(reversed(x))))


def comprehension(p, x):
    return np.array([v * p[0] if v > 0 else 0 for v in x]).sum()


def triangular(p, x):
    return sum(p[0] * x[i] * x[j] for i in range(len(x)) for j in range(i))


def until_a_sum(p, x):
    i = 0
    s = 0.0
    while i < len(x) and s < p[0] * 30:
        s += x[i] ** 2 * p[0]
        i += 1
    return s


@pytest.mark.parametrize("fn", programs(globals()))
def test_any_length(fn):
    assert_traced_once(fn, gf.spec("n"), [(p, x[:n]) for p, x in POINTS for n in (0, 1, 2, 40)])
