"""What random programs of branches and loops have found."""

import types

import numpy as np
import pytest

import gradfuse as gf


def agrees(fn, staged=True):
    """At other points too, if all of it must go into the graph."""
    points = np.random.default_rng(0).uniform(-1, 1, (8, 10))
    f = gf.value_and_grad(fn)
    if staged:
        compiled = gf.compile(fn, points[0])
        assert (compiled.stats.guards, compiled.stats.unrolled) == ([], [])
        f = compiled.value_and_grad
    for x in points:
        value, gradient = f(x)
        np.testing.assert_allclose(value, fn(x), rtol=1e-12)
        np.testing.assert_allclose(gradient, [(fn(x + h) - fn(x - h)) / 2e-6 for h in 1e-6 * np.eye(10)], atol=1e-6)


def returns_from_a_loop(x):
    total = 0.0
    for item in x:
        total += item
        if total > 0.9:
            return total * item
    return total


def swaps_two_buffers(x):
    old, new = x * 2, np.zeros(10)
    for _ in range(9):
        new[1:] = np.sin(old[:-1])
        old, new = new, old
    old[0] = x[1]
    return old @ x + new.sum()


def swaps_on_some_steps(x):
    u, v = x * 2, np.ones(10)
    for i in range(10):
        if x[i] > 0:
            u, v = v, u
        u[i] += np.sin(v[i - 1])
    return u @ x + v.sum()


def writes_to_what_an_arm_may_replace(x):
    u = np.zeros(10)
    for i in range(10):
        if x[i] > -0.5:
            if x[i] > 0:
                u = np.sin(u + x)
            u[i] += x[0]
    return u @ x


def stops_at_once_if_it_starts(x):
    total = x[0]
    for i in range(10):
        for j in range(i):
            total += x[j] * x[i]
            break
    return total


def reads_the_last_of_what_some_steps_append(x):
    records = [(0, x[0]), (0, -1.0)]
    for i in range(10):
        if x[i] > records[-1][1] - 0.3:
            records.append((i, x[i] + 0.1 * records[-2][1]))
        for j in range(8):
            if x[j] > 0.8 + records[-1][1]:
                records.append((j, x[j] * records[-1][0]))
    return records[-1][1] * records[-2][0] + len(records)


def fills_a_plain_array_by_its_rows(x):
    table = np.zeros((10, 10))
    for i in range(10):
        row = table[i]
        row[i:] = x[i] + table[i - 1, i]
    for row in table:
        row *= x
    return np.sum(np.sin(table))


def reads_a_row_after_its_array_is_written(x):
    table = np.ones((10, 10))
    row = table[np.argmax(x)]
    table[:, 0] = x
    return row @ x


def may_write_to_a_row_of_a_plain_array(x):
    table = np.ones((10, 10))
    row = table[np.argmax(x)] if x[0] > 0 else x * 2
    row[1] = x[2]
    return np.sum(table @ x)


def picks_twice_and_writes(x):
    a, b, c = x * 1, x * 2, x * 3
    first = a if x[0] > 0 else b
    second = first if x[1] > 0 else c
    second[0] = 5
    return a @ x


def picks_one_plain_array_twice(x):
    plain = np.ones(10)
    first = plain if x[0] > 0 else x * 2
    second = plain if x[1] > 0 else x * 3
    second[0] = 5
    return first @ x


def keeps_a_name_for_the_second_buffer(x):
    u, v = x * 1, x * 2
    other = v
    for i in range(9):
        u[i] += 1
        u, v = v, u
    return other @ x


def may_hand_on_a_row_that_it_changes(x):
    table, row, total = np.outer(x, x), x * 2, 0.0
    for i in range(9):
        table[0] += 1
        total += row[i]
        row = table[0] if x[i] > 0 else x * 3
    return total


def starts_with_what_may_be_one_array(x):
    u = x * 1
    v = u if x[0] > 0 else x * 2
    total = 0.0
    for i in range(9):
        u[i] += 1
        total += v[i] * x[i]
        u, v = u * 0.5, v * 0.5
    return total


@pytest.mark.parametrize(
    "fn",
    [
        returns_from_a_loop,
        swaps_two_buffers,
        swaps_on_some_steps,
        writes_to_what_an_arm_may_replace,
        stops_at_once_if_it_starts,
        fills_a_plain_array_by_its_rows,
        reads_a_row_after_its_array_is_written,
        reads_the_last_of_what_some_steps_append,
    ],
)
def test_it_goes_into_the_graph(fn):
    agrees(fn)


@pytest.mark.parametrize(
    "fn",
    [
        may_write_to_a_row_of_a_plain_array,
        picks_twice_and_writes,
        picks_one_plain_array_twice,
        keeps_a_name_for_the_second_buffer,
        may_hand_on_a_row_that_it_changes,
        starts_with_what_may_be_one_array,
    ],
)
def test_a_write_shows_under_each_name(fn):
    agrees(fn, staged=False)


@pytest.mark.parametrize("fn", [reads_a_row_after_its_array_is_written, may_write_to_a_row_of_a_plain_array])
def test_a_row_at_a_traced_index_is_a_view_in_eager_mode_too(fn):
    x = np.linspace(1, 2, 10)
    assert gf.eager.value_and_grad(fn)(x)[0] == pytest.approx(fn(x))


def test_a_row_at_a_traced_index_is_a_view_when_all_is_left_to_python():
    def fn(x):
        table = np.ones((10, 10))
        row = table[np.argmax(x)]
        row *= x
        return np.sum(table) if x[0] > 0 else x @ x[1:]

    x = np.linspace(1, 2, 10)
    f = gf.compile(fn, x)
    assert f.stats.guards
    np.testing.assert_allclose(f.grad(x), np.ones(10))


@pytest.mark.filterwarnings("ignore:.*next call")
def test_a_trace_that_starts_again_writes_to_outside_state_once():
    held = types.SimpleNamespace(calls=0, log=[], table={"seen": 0}, buffer=np.ones(2))

    def fn(x):
        held.calls += 1
        held.log.append(1.0)
        held.table["seen"] += 1
        held.buffer[0] *= 2
        return picks_twice_and_writes(x) * (held.calls + len(held.log) + held.table["seen"] + held.buffer[0])

    x = np.linspace(1, 2, 10)
    assert gf.value_and_grad(fn)(x)[0] == pytest.approx(5 * picks_twice_and_writes(x))
    assert (held.calls, held.log, held.table, held.buffer[0]) == (1, [1.0], {"seen": 1}, 2)


def test_native_backward_takes_what_the_numpy_form_saved():
    def fn(x):
        level = 0.0
        for item in x:
            level = np.sin(0.5 * level + np.exp(item) * (item + 1))
        return level

    x = np.linspace(-1, 1, 40)
    f, expected = gf.compile(fn, x, backend="native"), gf.eager.value_and_grad(fn)(x)[1]
    assert "_numpy_backward" in f.source  # which also writes the functions that come on demand
    forms = f._module.forward.__globals__
    for forward, backward in ("_numpy_forward", "backward"), ("forward", "_numpy_backward"):
        np.testing.assert_allclose(forms[backward](forms[forward](x)[1], 1.0), expected, atol=1e-12)


def test_an_arm_keeps_an_array_whose_size_numpy_finds():
    def fn(x):
        total = 0.0
        for i in range(10):
            if x[i] > 0:
                total += np.sum(np.sin(x[np.flatnonzero(x > x[i] - 1)]))
        return total

    x = np.random.default_rng(0).uniform(-1, 1, 500)
    found = gf.compile(fn, x, backend="native").value_and_grad(x)
    np.testing.assert_allclose(found[0], fn(x), rtol=1e-12)
    np.testing.assert_allclose(found[1], gf.eager.value_and_grad(fn)(x)[1], atol=1e-12)


def test_a_decision_reads_an_example_and_the_size_of_a_spec():
    def fn(scale, x):
        return np.sum(x) * (scale if np.sum(np.ones(len(x))) > scale else scale**2)

    f = gf.compile(fn, 2.5, gf.spec(("n",)))
    assert (f.grad(2.5, np.ones(3)), f.grad(2.5, np.ones(2))) == (3, 10)
