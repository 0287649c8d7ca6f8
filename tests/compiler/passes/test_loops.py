"""Plain `for` loops: that they roll, stay right, and update in place."""

import re
import tracemalloc

import numpy as np
import pytest
from helpers import agrees, close
from loop_programs import OTHERS, ROLLED, dynamic_programming, fill_rows, fill_vector, nested_total, pair_forces

import gradfuse as gf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DATA = np.random.default_rng(0).uniform(-1, 1, (16, 3))
X = DATA[:12]


def right_in_every_mode(f, fn, x, rtol=1e-9):
    value, slope = gf.eager.value_and_grad(fn)(x)
    before = x.copy()
    close(value, fn(x.copy()), rtol)
    (fused, gradient), (first, saved) = f.value_and_grad(x), f.forward(x)
    close([fused, first, f.value(x)], [value] * 3, rtol)
    for found in gradient, f.backward(saved, 1.0), f.backward(saved, 1.0):
        assert found.dtype == x.dtype and np.isfinite(found).all()
        close(found, slope, rtol)
    np.testing.assert_equal(x, before)


@pytest.mark.parametrize("fn", ROLLED)
def test_rolls(fn):
    f = gf.compile(fn, X)
    right_in_every_mode(f, fn, X)
    assert "scan(" in str(f.graph)
    assert len(gf.compile(fn, DATA).graph) <= len(f.graph) + 3  # a larger constant may not fold


@pytest.mark.parametrize("fn", OTHERS)
def test_right_whether_or_not_it_rolls(fn):
    right_in_every_mode(gf.compile(fn, X), fn, X)


def test_saved(tmp_path):
    gf.compile(dynamic_programming, X).save(tmp_path / "table.py")
    right_in_every_mode(gf.load(tmp_path / "table.py"), dynamic_programming, X)


def test_float32():
    def fn(x):
        h, total = x[0], 0.0
        for i, row in enumerate(x):
            h = np.sin(h * (0.1 * i) + row)
            total += h @ h
        return total

    x = X.astype(np.float32)
    f = gf.compile(fn, x)
    right_in_every_mode(f, fn, x, 1e-3)
    assert f.value(x).dtype == np.float32 and "float64" not in f.source[f.source.index("def value_and_grad") :]


def test_named_size_in_the_body():
    def fn(x):
        v = np.zeros((12, x.shape[0]))
        for t in range(1, 12):
            v[t] = np.sin(v[t - 1] + x[:, t % 3] / x.shape[0])
            v[t, 1:] += v[t, :-1].mean()
        return np.sum(v**2)

    f = gf.compile(fn, gf.spec(("n", 3)))
    assert "scan(" in str(f.graph)
    for n in 2, 7:
        right_in_every_mode(f, fn, X[:n])


def test_a_guard_that_fails_at_one_step():
    def fn(x):
        h = x[0]
        for row in x:
            h = np.sin(h + row) if row[0] < 2 else h * row
        return h.sum()

    other = X.copy()
    other[7, 0] = 3
    right_in_every_mode(gf.compile(fn, X), fn, other)


def test_large_snapshots_cut_a_loop_rather_than_stack_each_step():
    def fn(x):
        u, kept = x, []
        for i in range(60):
            u = 0.9 * u + x
            if i % 20 == 19:
                kept.append(u)
        return np.vdot(kept[0], kept[1]) + kept[2].sum()

    x = np.linspace(0, 1, 50_000)
    f = gf.compile(fn, x)
    right_in_every_mode(f, fn, x)
    assert "scan(" in str(f.graph) and f.stats.peak_bytes < 20 * x.nbytes


def test_aux_and_disconnected():
    def fn(x, y):
        h, history = x[0], []
        for row in x:
            h, y = np.sin(h + row), y * h
            history.append(y)
        return h.sum(), history

    f = gf.compile(fn, X, X[0], argnums=(0, 1), has_aux=True)
    (_, history), (_, d_y) = f.value_and_grad(X, X[0])
    close(history, fn(X, X[0])[1])
    assert not np.shares_memory(history[0], history[1])
    assert f.stats.disconnected == ["y"] and not d_y.any()


def shifts_in_place(x):
    h = x[0] * 2
    for _ in range(10):
        h[1:] = h[:-1]
    return np.sin(h).sum()


def overlapping_window(x):
    v = x[:, 0] * 2
    for i in range(10):
        v[i - 2] = np.sin(v[i : i + 2].sum())
    return v @ x[:, 1]


@pytest.mark.parametrize("fn", [shifts_in_place, overlapping_window])
def test_a_carry_is_read_before_it_is_replaced(fn):
    agrees(fn, X)


def lags_a_row(x):
    rows, last, total = np.sin(x), x[0], 0.0
    for row in rows:
        total += np.sin(last @ x[1])
        last = row
    rows[:, 1] = 0
    return total + rows.sum()


def lags_its_first_value(x):
    first = np.sin(x[0])
    a, b = x[1], first
    for row in x:
        a, b = b, np.sin(a * row)
    first[1] = 0
    return a @ b + first @ first


@pytest.mark.parametrize("fn", [lags_a_row, lags_its_first_value])
def test_a_later_write_does_not_reach_the_tape(fn):
    agrees(fn, X)


def test_the_eager_tape_keeps_one_state_of_an_array():
    def fn(x):
        v = np.ones((50, 1000))
        for t in range(1, 50):
            v[t, :3] = np.sin(v[t - 1, :3]) * x[t % 12]
            if t == 20:
                middle = np.sum(v**2)
        return middle + v.sum()

    tracemalloc.start()
    gradient = gf.eager.value_and_grad(fn)(X)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(gradient, gf.grad(fn)(X))
    assert peak < 20 * 8 * 50_000


def loop_lines(source):
    inside = False
    for line in source.splitlines():
        inside = line.startswith("    for ") or (inside and (not line or line.startswith(" " * 8)))
        if inside:
            yield line


@pytest.mark.parametrize("fn", [fill_vector, fill_rows, dynamic_programming, nested_total, pair_forces])
def test_no_whole_array_is_made_in_a_loop(fn):
    source = gf.compile(fn, X).source
    assert not [line for line in loop_lines(source) if re.search(r"\w\.copy\(\)|np\.zeros\(\(", line)]


@pytest.mark.parametrize("steps", [5, 40])
def test_an_update_needs_no_copy(steps):
    def fn(x):
        v = np.zeros((steps, 200_000 // steps))
        for t in range(1, steps):
            v[t, 0] = np.sin(v[t - 1, 0]) + x[t % 12, 0]
        return np.vdot(v, v)

    f = gf.compile(fn, X)
    tracemalloc.start()
    f.grad(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 8 * 200_000


def test_equal_loops_keep_their_own_lines():
    def fn(x, y):
        for _ in range(20):
            x = np.sin(x) * 2
        for _ in range(20):
            y = np.sin(y) * 2
        return x @ y

    source = gf.compile(fn, np.ones(3), np.ones(3), argnums=(0, 1)).source
    assert "x = np.sin(x) * 2\n" in source and "y = np.sin(y) * 2\n" in source
