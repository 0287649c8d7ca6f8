"""What a long loop raises, and how a mistake in one is reported."""

import runpy

import numpy as np
import pytest
from traced_once import POINTS, SERIES, assert_traced_once, programs

import gradfuse as gf


class Boom(Exception):
    def __init__(s, t, v):
        super().__init__(f"boom at {t}: {v:.2f}")
        s.t = t


class Overflow(ValueError):
    pass


def with_attributes(p, x):
    s = 0.0
    for t, v in enumerate(x):
        s = s * p[0] + v
        if p[0] < 0.5 and s > 1:
            raise Boom(t, s)
    return s


def formatted(p, x):
    s = 0.0
    for t, v in enumerate(x):
        s = s * p[0] + v
        if p[0] < 0.5 and s > 1:
            raise Overflow("at %d: %.3f, " % (t, s) + str(t) + f"{round(s, 2)} {p}")
    return s


def asserted(p, x):
    s = 0.0
    for t, v in enumerate(x):
        s = s * p[0] + v
        assert p[0] > 0.5 or s < 1, (t, s)
    return s


def missing_key(p, x):
    for i, v in enumerate(x):
        if v > 2 and p[0] < 0.5:
            raise KeyError(i)
    return p[0]


def out_of_range(p, x):
    s = 0.0
    k = 0 if p[0] > 0.5 else 5
    for t in range(len(x)):
        s = s * p[0] + x[t + k]
    return s


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_an_exception_keeps_its_attributes(backend):
    compiled = gf.compile(with_attributes, *POINTS[0], backend=backend)
    with pytest.raises(Boom) as plain:
        with_attributes(*POINTS[1])
    with pytest.raises(Boom) as raised:
        compiled.value_and_grad(*POINTS[1])
    assert (raised.value.args, vars(raised.value)) == (plain.value.args, vars(plain.value))


@pytest.mark.parametrize("fn", programs(globals()))
def test_the_same_exception_in_a_saved_module(fn, tmp_path):
    compiled = assert_traced_once(fn, points=POINTS[:1])
    compiled.save(tmp_path / "saved.py")
    with pytest.raises(Exception) as plain:  # noqa: B017
        fn(*POINTS[1])
    for function in compiled.value_and_grad, runpy.run_path(str(tmp_path / "saved.py"))["value_and_grad"]:
        with pytest.raises(plain.type) as raised:
            function(*POINTS[1])
        assert fn is asserted or str(raised.value) == str(plain.value)  # pytest rewrites an assert's message


def test_a_misspelling_raises_only_if_its_arm_is_taken():
    def fn(p, x):
        s = 0.0
        for v in x:
            if v * p[1] < -1.2 * abs(SERIES).max() / 3:
                s += np.sqr(v)
            s += p[0] * v
        return s

    compiled = assert_traced_once(fn, points=POINTS[:1])
    with pytest.raises(AttributeError, match=r"test_failures.py:\d+: .*sqr"):
        compiled(*POINTS[1])


def test_an_endless_loop_is_refused():
    def fn(p):
        i = 0
        while i < 10:
            p = p * 1.1
        return p

    with pytest.raises(gf.GradfuseError, match=r"never ends\n +while i < 10"):
        gf.compile(fn, 1.0)


def test_a_loop_too_long_to_unroll_says_why():
    def fn(p):
        for i in range(1000):
            p = p * len(str(i))
        return p

    with pytest.raises(gf.GradfuseError, match=r"passed 100 operations, since the loop at .* needs a plain value"):
        gf.compile(fn, 1.0, max_nodes=100)
