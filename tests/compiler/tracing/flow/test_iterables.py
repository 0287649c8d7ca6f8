"""What a `for` line may run over, and the builtins that run through a generator."""

import bisect
import functools
import itertools
import math

import numpy as np
import pytest
from traced_once import POINTS, SERIES, assert_agrees, assert_traced_once, programs

import gradfuse as gf

RNG = np.random.default_rng(2)
MONTHLY = {m: m / 12 for m in range(12)}
RECORDS = [{"a": float(v), "b": 2.0} for v in RNG.random(400)]
ARRAYS = [RNG.random(3) for _ in range(400)]


def substeps(p, x):
    s = 0.0
    for v in x:
        n = int(abs(v * p[0]) * 5) + 1
        for k in range(n):
            s = s * p[1] + v / n
    return s


def traced_stride(p, x):
    s = 0.0
    for i in range(1, 40):
        for k in range(0, len(x), i):
            s = s * p[1] + x[k]
    return s


def listed_headers(p, x):
    s = 0.0
    for a, b in list(zip(x, x[1:])):
        s = s * p[0] + a * b
    for i in reversed(list(range(len(x)))):
        s = s * p[0] + x[i]
    return s


def as_python_numbers(p, x):
    s = 0.0
    for v in x.tolist():
        s = s * p[0] + v
    for v in list(x):
        s = s * p[0] + v
    return s


def sliced_and_repeated(p, x):
    return sum((p[0] * a * b for a, b in zip(itertools.islice(x, 5, None), itertools.repeat(2.0))))


def ragged_batches(p, x):
    return sum((x[i : i + 7] * p[0]).mean() ** 2 for i in range(0, len(x), 7))


def list_of_records(p, x):
    s = 0.0
    for r in RECORDS:
        s = s * p[0] + r["a"] if s < 1 else 0.0
    return s


def list_of_arrays(p, x):
    s = 0.0
    for r in ARRAYS:
        s = s * p[0] + r @ p if s < 1 else 0.0
    return s


def any_of(p, x):
    return p[0] * 2 if any(v * p[0] > 1.5 for v in x) else p[1]


def all_of(p, x):
    return p[0] * 2 if all(v * p[0] < 1.5 for v in x) else p[1]


def any_of_a_list(p, x):
    return p[0] * 2 if any([v * p[0] > 1.5 for v in x]) else p[1]


def first_of(p, x):
    return p[0] * next((v for v in x if v > p[0] * 3), 0.0)


def sum_with_a_start(p, x):
    return sum((v * p for v in x), np.ones(3)).sum() + sum((v * p[0] for v in x if v > p[1]), start=2.0)


def extreme_by_key(p, x):
    return p[0] * max(x, key=lambda v: -abs(v - p[1])) + x[min(range(len(x)), key=lambda i: abs(x[i] - p[0]))]


def key_in_a_body(p, x):
    s = 0.0
    for v in x:
        s = max(s * p[0], v, key=abs) + min([s, v], key=abs) * 0.1
    return s


def extreme_with_a_default(p, x):
    return max((v * p[0] for v in x if v > p[1] * 5), default=0.0)


def folded(p, x):
    return functools.reduce(lambda s, v: s * p[0] + v, x, 0.0)


def dict_comprehension(p, x):
    s = dict.fromkeys("ab", 0.0)
    for v in x:
        s = {k: u * p[0] + v if u > 0 else v for k, u in s.items()}
    return s["a"]


def monthly_table(p, x):
    return sum(MONTHLY[i % 12] * p[0] * x[i] for i in range(len(x)))


def membership(p, x):
    return sum(
        p[0] * x[i]
        for i in range(len(x))
        if i % 12 in (5, 6, 7) or i in {1, 2} or (i % 12 not in [1, 2] and i in range(50, 90))
    )


def bisected(p, x):
    return sum(p[0] * [1.0, 2.0, 3.0][bisect.bisect([0.0, 1.0], v)] for v in x)


def matched(p, x):
    s = 0.0
    mode = 0
    for v in x:
        match mode:
            case 0:
                s += v * p[0]
                mode = 1 if v > p[1] else 0
            case 1 | 2:
                s *= p[0]
                mode += 1
            case _:
                mode = 0
    return s


def growing_range(p, x):
    s = 0.0
    for i in range(1, len(x)):
        s += np.sum(x[:i] * p[0] ** np.arange(i))
    return s


def growing_zeros(p, x):
    s = 0.0
    for i in range(1, len(x)):
        z = np.zeros(i)
        z[:] = x[:i] * p[0]
        s += (z**2).mean() + np.ones(i) @ z
    return s


def mapped(p, x):
    return (
        sum(map(lambda v: v * p[0] if v > 0 else 0.0, x))
        + max(map(abs, x * p[1]))
        + np.sum(list(map(math.hypot, x, x * p[0])))
    )


def pairs(p, x):
    return sum((p[0] * a * b for a, b in itertools.combinations(x[:40], 2)))


@pytest.mark.parametrize("fn", programs(globals()))
def test_traced_once(fn):
    assert_traced_once(fn)


def test_any_stops_at_the_item_that_decides():
    def fn(p, x):
        return p[0] * (2.0 if any(x[i + 5] > p[1] for i in range(len(x))) else 1.0)

    compiled = assert_traced_once(fn)
    with pytest.raises(IndexError):
        compiled(np.array([0.0, 99.0, 0.0]), SERIES)


def test_next_of_nothing_raises():
    compiled = assert_traced_once(lambda p, x: p[0] * next(v for v in x if v > p[1]))
    with pytest.raises(StopIteration):
        compiled(np.array([0.0, 99.0, 0.0]), SERIES)


def test_a_list_is_made_before_the_loop_writes():
    def fn(p, x):
        y = x * p[0]
        for i, v in enumerate(list(y[:-1])):
            y[i + 1] += v
        return (y**2).sum()

    assert_traced_once(fn)


def test_records_that_change_are_read_again():
    records = [{"a": float(v)} for v in SERIES]

    def fn(p):
        return sum(r["a"] * p for r in records)

    gradient = gf.grad(fn)
    gradient(1.0)
    records[7]["a"] += 5.0
    assert gradient(1.0) == pytest.approx(SERIES.sum() + 5.0)


def test_a_write_to_a_listed_array_reaches_it():
    def fn(p, x):
        parts = [np.ones(2) * 1.0 for _ in "abcdefghij"]
        for part in parts:
            part *= p[0]
        return parts[3].sum() * x[0]

    assert_agrees(gf.compile(fn, *POINTS[0]), fn)
