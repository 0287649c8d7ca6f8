"""The places in which a loop may keep its state, and the statements round it."""

import dataclasses
import logging
import math
import time
from collections import namedtuple

import numpy as np
import pytest
from traced_once import POINTS, assert_agrees, assert_traced_once, programs

import gradfuse as gf

State = namedtuple("State", "a b")
TOTAL = 0.0
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Pair:
    a: float = 0.0
    b: float = 1.0


class Store:
    __slots__ = ("__v", "k")

    def __init__(s, k):
        s.__v = 0.0
        s.k = k

    @property
    def v(s):
        return s.__v

    @v.setter
    def v(s, u):
        if u < 0:
            u = 0
        s.__v = u


class Leaky(Store):
    def add(self, v):
        if v > 0:
            self.v += v
        else:
            self.v = super().v * self.k


def named_tuple(p, x):
    s = State(0.0, 1.0)
    for v in x:
        s = s._replace(a=s.a * p[0] + v) if v > p[1] else State(s.b, s.a)
    return s.a + s.b


def dataclass(p, x):
    s = Pair()
    for v in x:
        s = dataclasses.replace(s, a=s.a * p[0] + v) if v > p[1] else Pair(s.b, s.a)
    return s.a + s.b


def history_of_objects(p, x):
    h = [Pair()]
    for v in x:
        h.append(Pair(h[-1].a * p[0] + v, v))
    return sum(s.a * s.b for s in h)


def slots_and_properties(p, x):
    s = Leaky(p[0])
    for v in x:
        s.add(v)
    return s.v


def closure(p, x):
    s = 0.0

    def add(v):
        nonlocal s
        if v > p[1]:
            s = s * p[0] + v

    for v in x:
        add(v)
    return s


def global_variable(p, x):
    global TOTAL
    TOTAL = 0.0
    for v in x:
        if v > p[1]:
            TOTAL = TOTAL * p[0] + v
    return TOTAL


def timed_and_logged(p, x):
    s = 0.0
    t0 = time.time()
    for i, v in enumerate(x):
        s = s * p[0] + v
        if i % 100 == 0:
            log.debug("step %d %f after %.1f", i, s, time.time() - t0)
    return s


def inside_try(p, x):
    s = 0.0
    try:
        for v in x:
            if v > p[1]:
                s = s * p[0] + v
    except ValueError:
        return 1000000000.0
    return s


def around_try(p, x):
    s = 0.0
    for v in x:
        try:
            s = s * p[0] + v
        except OverflowError:
            s = 0.0
        finally:
            s += 1
    return s


def starts_as_none(p, x):
    s = 0.0
    prev = None
    for v in x:
        if prev is not None:
            s += abs(v - prev * p[0])
        prev = v
    return s


def best_so_far(p, x):
    best = None
    bi = -1
    for i, v in enumerate(x):
        d = (v - p[0]) ** 2
        if best is None or d < best:
            best, bi = (d, i)
    return best + x[bi]


def newton(p, x):
    z = 1.0
    for it in range(100):
        n = (z + (2 + p[0]) / z) / 2
        if abs(n - z) < 1e-12:
            break
        z = n
    else:
        raise RuntimeError(f"no convergence after {it} steps")
    return z


def python_ints(p, x):
    s = 0.0
    k = 12345
    for i, v in enumerate(x):
        k = (1103515245 * k + 12345) % 2**31
        s += (
            p[0] * (k // 7 % 5) * (-1) ** i
            + 2.0 ** (-i)
            + (i - 150) // 7
            + (i - 150) % 7
            + divmod(i, 12)[1]
            + (i >> 1 & 3)
        )
    return s


def negative_powers(p, x):
    return sum(p[0] * 2 ** (-i) * x[i] for i in range(len(x)))


def complex_state(p, x):
    z = 0j
    for i, v in enumerate(x):
        z = z * p[0] * np.exp(1j * p[1] * i) + v
        if abs(z) > 2:
            z = z / 2
    return abs(z)


def deleted(p, x):
    s = 0.0
    for v in x:
        w = v * p[0]
        if w > 0:
            s += w
        del w
    try:
        int("a")
    except ValueError as e:
        if s > 0:
            s += len(str(e))
    return s


def scopes(p, x):
    v = 3.0
    i = 7
    s = sum(v * p[0] for v in x) + sum([x * x for x in x])
    for i in range(0):
        pass
    for k in range(len(x)):
        s += x[k]
    return s + v + i + k


@pytest.mark.parametrize("fn", programs(globals()))
def test_traced_once(fn):
    assert_traced_once(fn)


def test_large_ints_meet_floats():
    def fn(p, x):
        return sum((30 * p[0]) ** i / math.factorial(i) + x[i] / 2 ** (3 * i) for i in range(30))

    assert_agrees(gf.compile(fn, *POINTS[0]), fn)


def test_recursion_goes_as_deep_as_in_python():
    def depth(n, a):
        if n >= 0:  # noqa: SIM102
            if n > 0:
                return depth(n - 1, a)
        return a * a

    assert gf.grad(lambda a: depth(400, a))(3.0) == 6.0
    with pytest.raises(gf.GradfuseError, match="RecursionError"):
        gf.grad(lambda a: depth(10**9, a))(3.0)
