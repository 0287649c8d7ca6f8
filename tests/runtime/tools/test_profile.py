"""`gf.profile`. Times are read from a clock that the function under test moves, so no test depends on speed."""

import inspect
import sys
import time
import tracemalloc

import numpy as np
import pytest

import gradfuse as gf
from gradfuse.runtime.tools import profiling

X = np.linspace(0.5, 1, 4)


@pytest.fixture
def taking(monkeypatch):
    """Makes an identity function whose value and derivative take these many seconds. A look at the clock takes 1 ms."""
    now = [0.0]

    def clock():
        now[0] += 1e-3
        return now[0]

    def wait(x, seconds):
        copy = np.frombuffer(x.tobytes())  # cannot be traced, so this is called back
        now[0] += seconds
        return copy

    def make(forward, backward):
        slow = gf.custom_vjp(lambda x: wait(x, forward))
        slow.defvjp(lambda x: (slow(x), None), lambda _, g: (wait(g, backward),))
        return slow

    monkeypatch.setattr(time, "perf_counter", clock)
    return make


def by_text(found):
    return {line.text: (line.forward_seconds, line.backward_seconds) for line in found.lines}


def near(*seconds):
    return pytest.approx(seconds, rel=0.01, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"backend": "native"}])
def test_time_goes_to_the_line_that_takes_it(taking, options):
    first, second = taking(2, 3), taking(1, 0.5)

    def loss(x):
        x = first(x)
        for _ in range(10):
            x = second(x)
        return np.sum(x * x)

    found = gf.profile(loss, X, **options)
    assert (found.forward_seconds, found.backward_seconds) == near(12, 8)
    assert found.lines[0].text.startswith("slow.defvjp(") and found.lines[0][3:] == near(12, 0)
    assert found.lines[1][:3] == (__file__, inspect.getsourcelines(loss)[1] + 3, "x = second(x)")
    assert found.lines[1][3:] == near(0, 5)
    assert by_text(found)["x = first(x)"] == near(0, 3)
    assert "60.0%" in str(found)
    assert ("estimate" in str(found)) == (gf.compile(np.sum, X, **options).c_source is not None)


def test_the_clock_is_kept_out_of_the_figures(taking):
    slow = taking(1, 1)

    def loss(x):
        y = gf.scan(lambda c, _: (np.sin(c), None), x, length=2000)[0]
        return np.sum(slow(y) ** 2)

    found = gf.profile(loss, X)
    assert (found.seconds,) == near(2)
    assert found.lines[0].seconds + found.lines[1].seconds > 1.9  # the loop's 4,000 looks at the clock took 4 s


def test_other_kinds_of_result(taking):
    slow = taking(2, 3)
    for fn, options, expected in [
        (lambda x: {"y": slow(x), "n": np.sum(x > 0)}, {}, (2, 3)),
        (lambda x: (slow(x), x), {"has_aux": True}, (2, 3)),
        (lambda x: (np.sum(slow(x) ** 2), "note"), {"has_aux": True}, (2, 3)),
        (lambda x: slow(x), {"argnums": None}, (2, 0)),
    ]:
        found = gf.profile(fn, X, **options)
        assert (found.forward_seconds, found.backward_seconds) == near(*expected)
        assert tuple(np.sum([line[3:] for line in found.lines], 0)) == near(*expected)


def test_a_slow_numpy_form_gives_way_to_the_cost_model(monkeypatch):
    monkeypatch.setattr(profiling, "_NUMPY_FORM_SECONDS", 0)
    monkeypatch.setattr(profiling, "_SLOWDOWN", 0)
    found = gf.profile(chain, *chain_arguments(), backend="native", seconds=0)
    assert "cost model" in str(found) and found.lines[0].text == "x = np.tanh(x @ w)"
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.seconds, rel=0.05)


def test_fused_blocks_and_arguments():
    def loss(x):
        x *= 2
        y = np.exp(np.sin(x))
        return np.sum(y * y)

    x = np.ones(400_000)
    f = gf.compile(loss, x)
    found = gf.profile(f, x, seconds=0)
    assert "# Fused" in f.source and np.all(x == 1) and found.calls == 1
    assert min(by_text(found)["y = np.exp(np.sin(x))"]) > 0
    assert sum(line.seconds for line in found.lines) <= found.seconds * (1 + 1e-12)  # the shares are rounded


def chain(ws, x):
    for w in ws:
        x = np.tanh(x @ w)
        x = x - x.mean(0)
    return np.sum(x * x)


def chain_arguments():
    return [np.eye(32)] * 4, np.random.default_rng(0).random((2000, 32))


@pytest.mark.parametrize("options", [{}, {"backend": "native"}, {"memory_budget": "2500KiB"}])
def test_peak_bytes_agree_with_the_plan(options):
    args = chain_arguments()
    f = gf.compile(chain, *args, **options)
    assert f.stats.peak_bytes > args[1].nbytes
    assert gf.profile(f, *args, seconds=0).peak_bytes == pytest.approx(f.stats.peak_bytes, rel=0.3)
    assert not tracemalloc.is_tracing()


def test_tracemalloc_and_a_debugger_go_on():
    args, seen, before = chain_arguments(), [], sys.gettrace()
    f = gf.compile(chain, *args)
    alone = gf.profile(f, *args, seconds=0).peak_bytes

    def debugger(frame, event, arg):
        seen.append(frame.f_code.co_name)

    tracemalloc.start()
    sys.settrace(debugger)
    try:
        np.empty(10**8, np.uint8)
        peak = tracemalloc.get_traced_memory()[1]
        found = gf.profile(f, *args, seconds=0)
        assert sys.gettrace() is debugger and tracemalloc.get_traced_memory()[1] == peak
    finally:
        sys.settrace(before)
        tracemalloc.stop()
    assert found.peak_bytes == pytest.approx(alone, rel=0.02) and "value_and_grad" in seen


def test_another_path_is_profiled_as_it_runs():
    def branching(x):
        if bool(x[0] > 0):
            return np.sum(np.sin(x))
        return np.sum(np.cos(x))

    texts = by_text(gf.profile(gf.compile(branching, X), -X, seconds=0))
    assert "return np.sum(np.cos(x))" in texts and "return np.sum(np.sin(x))" not in texts


@pytest.mark.parametrize("seconds", [-1, float("inf"), float("nan"), "1"])
def test_bad_seconds(seconds):
    with pytest.raises(gf.GradfuseError, match="seconds must be"):
        gf.profile(np.sum, X, seconds=seconds)
