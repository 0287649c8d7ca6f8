"""Lists that a loop fills, and what is then done with them."""

import collections
from collections import deque

import numpy as np
import pytest
from traced_once import assert_traced_once, programs


def _states(p, x):
    s = np.zeros(2)
    out = [s]
    for v in x:
        s = p[0] * s + v * p[1:]
        out.append(s)
    return out


def stacked(p, x):
    return (np.stack(_states(p, x)) ** 2).sum() + np.stack(_states(p, x), axis=1)[0].sum()


def concatenated(p, x):
    return (np.concatenate(_states(p, x))[::3] ** 2).sum()


def as_rows(p, x):
    return np.vstack(_states(p, x))[:, 0].sum()


def end_to_end(p, x):
    return np.hstack(_states(p, x))[::3].sum()


def as_columns(p, x):
    return np.column_stack(_states(p, x))[1].sum()


def unzipped(p, x):
    out = []
    s = 0.0
    for v in x:
        s = p[0] * s + v
        out.append((s, s * v))
    a, b = zip(*out)
    return np.mean(a) + sum(b) + np.array(a) @ np.array(b)


def reversed_in_place(p, x):
    out = []
    s = 0.0
    for v in x[::-1]:
        s = p[0] * s + v
        out.append(s)
    out.reverse()
    return np.array(out) @ x + np.array(list(reversed(out))) @ x


def delay_line(p, x):
    buf = [0.0] * 3
    s = 0.0
    for v in x:
        buf.append(v * p[0])
        s = s * p[1] + buf.pop(0)
    return s


def bounded_deque(p, x):
    buf = deque([0.0] * 3, maxlen=3)
    s = 0.0
    for v in x:
        buf.append(v * p[0])
        s = s * p[1] + sum(buf)
    return s


def moving_window(p, x):
    y = [0.0, 0.0, 0.0]
    for v in x:
        y.append(v + p[0] * np.mean(y[-3:]))
    return y[-1]


def autoregression(p, x):
    y = [0.0, 0.0]
    for t in range(2, len(x)):
        y.append(x[t] + p[0] * y[t - 1] + p[1] * y[t - 2])
    return sum(v * v for v in y)


def history_of_dicts(p, x):
    h = []
    s = 0.0
    for i, v in enumerate(x):
        s = s * p[0] + v
        h.append({"t": i, "s": s})
    return np.array([r["s"] for r in h]).sum()


def dict_of_histories(p, x):
    h = collections.defaultdict(list)
    s = 0.0
    for v in x:
        s = s * p[0] + v
        h["s"].append(s)
        h["q"].append(s * s)
    return np.mean(h["q"])


def until_long_enough(p, x):
    y = [0.0]
    while len(y) < len(x):
        y.append(y[-1] * p[0] + x[len(y)])
    return sum(y)


def as_numpy_arguments(p, x):
    y = [v * p[0] for v in x]
    z = [a - b for a, b in zip(y[1:], y)]
    a, b = y[:2]
    return (
        np.dot(z, z)
        + a * b
        + np.diff(y).sum()
        + np.exp(y).sum()
        + np.array([y, y]).sum()
        + np.column_stack([y, x]).sum()
        + np.r_[0, y].sum()
    )


def unzipped_as_tuples(p, x):
    _, scaled = zip(*[(v, v * p[0]) for v in x])
    return np.sum((2.0,) + scaled + (1.0,)) + isinstance(scaled, tuple)


def assigned_after_a_copy(p, x):
    y = [v * p[0] for v in x]
    tail, copy = y[1:], list(y)
    for i in range(len(x)):
        y[i] = 2 * y[i] + 1
    y[3] = 7.0
    return sum(tail) + 2 * sum(copy) + np.dot(y, y)


@pytest.mark.parametrize("fn", programs(globals()))
def test_traced_once(fn):
    assert_traced_once(fn)
