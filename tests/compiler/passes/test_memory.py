"""Memory budgets and checkpoints, measured with tracemalloc."""

import math
import re
import tracemalloc

import numpy as np
import pytest
from helpers import close

import gradfuse as gf
from gradfuse.cli import main
from gradfuse.compiler.ir import interpret
from gradfuse.compiler.passes.memory.revolve import next_stop, repeated_steps
from gradfuse.compiler.passes.memory.trim import Footprint, trims
from gradfuse.compiler.tracing.trees import flatten

RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((1024, 32))


def weights(count, *shape):
    return [RNG.standard_normal(shape) / np.sqrt(shape[-2]) for _ in range(count)]


def measured(call, *args):
    """A call's results, and its peak memory less those."""
    tracemalloc.start()
    try:
        leaves = flatten(call(*args))[0]
        return leaves, tracemalloc.get_traced_memory()[1] - sum(leaf.nbytes for leaf in leaves)
    finally:
        tracemalloc.stop()


def same(found, expected):
    for a, b in zip(found, expected, strict=True):
        close(a, b, rtol=1e-8)


def chain(ws, x):
    for w in ws:
        x = np.tanh(x @ w)
    return np.sum(x * x)


def residual(ws, x):
    for up, down in ws:
        x = x + np.maximum(x @ up, 0) @ down / 4
    return np.mean(x**2)


def attention(ws, x):
    x = x.reshape(32, 32, 32)
    for w in ws:
        q, k, v = ((x @ part).reshape(32, 32, 2, 16).swapaxes(1, 2) for part in w)
        scores = np.exp(q @ k.mT / 32)
        x = x + (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape) / 4
    return np.mean(x**2)


def stepper(k, u):
    u = u.copy()
    for _ in range(150):
        u[1:-1] += 0.01 * k * np.sin(u[2:] + u[:-2] - 2 * u[1:-1])
    return np.sum(u**2)


def recurrent(w, x):
    def step(h, row):
        h = np.tanh(h @ w + row)
        return h, h.mean()

    return np.sum(gf.scan(step, x[:256], x[:200])[1] ** 2)


MODELS = {
    "chain": (chain, weights(40, 32, 32)),
    "stacked": (chain, np.array(weights(64, 32, 32))),
    "residual": (residual, [(*weights(1, 32, n), *weights(1, n, 32)) for n in [16, 64, 32] * 6]),
    "attention": (attention, weights(12, 3, 32, 32)),
    "stepper": (stepper, np.ones(32)),
    "recurrent": (recurrent, weights(1, 32, 32)[0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_quarter_of_the_memory_for_about_one_more_forward_pass(name):
    fn, params = MODELS[name]
    free = gf.compile(fn, params, DATA)
    expected, full = measured(free.value_and_grad, params, DATA)
    assert free.stats.peak_bytes == pytest.approx(full, rel=0.1) and not free.stats.recomputed
    f = gf.compile(fn, params, DATA, memory_budget=full // 4)
    found, peak = measured(f.value_and_grad, params, DATA)
    same(found, expected)
    assert peak <= f.stats.peak_bytes <= full // 4 and f.stats.peak_bytes == pytest.approx(peak, rel=0.1)
    assert f.stats.kept and f.stats.recompute_cost <= 1.1
    if f.c_source and name in ("chain", "residual"):  # C holds only a block of their rows at a time
        assert not f.stats.recomputed and not f.stats.numpy_calls
    else:
        assert f.stats.recomputed and f.stats.recompute_cost > 0 and "# recomputed: " in f.source
    gradient, peak = measured(f.backward, f.forward(params, DATA)[1], 1.0)
    same(gradient, expected[1:])
    assert peak <= full // 4


@pytest.mark.parametrize("fn, params", [(chain, weights(24, 32, 32)), MODELS["recurrent"]])
def test_a_refusal_gives_the_smallest_budget_that_can_be_met(fn, params):
    with pytest.raises(gf.GradfuseError, match="1000 bytes cannot be met") as caught:
        gf.compile(fn, params, DATA, memory_budget="1kB")
    smallest = int(re.search(r"smallest that can is (\d+) bytes", str(caught.value))[1])
    f = gf.compile(fn, params, DATA, memory_budget=smallest)
    found, peak = measured(f.value_and_grad, params, DATA)
    same(found, flatten(gf.value_and_grad(fn)(params, DATA))[0])
    assert peak <= smallest and f.stats.recompute_cost > 1.5  # it nests
    with pytest.raises(gf.GradfuseError, match="cannot be met"):
        gf.compile(fn, params, DATA, memory_budget=int(0.95 * smallest))


def test_the_budget_holds_when_discarded_infinities_force_a_second_attempt():
    def fn(ws, x):
        for w in ws:
            x = np.where(x > 0, np.sqrt(x), x) @ w
        return np.mean(x)

    params = weights(16, 32, 32)
    f = gf.compile(fn, params, DATA, memory_budget="3MiB")
    found, peak = measured(f.value_and_grad, params, DATA)
    with np.errstate(invalid="ignore"):
        same(found, flatten(gf.eager.value_and_grad(fn)(params, DATA))[0])
    assert peak <= 3 * 2**20 and all(np.isfinite(leaf).all() for leaf in found)


def test_fused_regions_take_smaller_blocks_before_anything_is_recomputed():
    params, x = weights(32, 32, 32), np.tile(DATA, (8, 1))
    expected, full = measured(gf.compile(chain, params, x).value_and_grad, params, x)
    f = gf.compile(chain, params, x, memory_budget=full // 2)
    found, peak = measured(f.value_and_grad, params, x)
    same(found, expected)
    assert peak <= full // 2 < 32 * x.nbytes / 4


def test_a_budget_that_is_not_needed_recomputes_nothing():
    assert gf.compile(*MODELS["chain"], DATA, memory_budget="1 GiB").stats.recomputed == []


def test_named_sizes_need_a_bound_which_calls_check(tmp_path):
    fn, params = MODELS["chain"]
    with pytest.raises(gf.GradfuseError, match="upper bound for the size n(.|\n)*max_sizes"):
        gf.compile(fn, params, gf.spec(("n", 32)), memory_budget="3MiB")
    gf.compile(fn, params, gf.spec(("n", 32)), memory_budget="3MiB", max_sizes={"n": 1024}).save(tmp_path / "m.py")
    module = gf.load(tmp_path / "m.py")
    for x in DATA, DATA[:5]:
        found, peak = measured(module.value_and_grad, params, x)
        same(found, flatten(gf.value_and_grad(fn)(params, x))[0])
        assert peak <= 3 * 2**20
    with pytest.raises(ValueError, match="size n is 2048 in x, but max_sizes allows 1024"):
        module.grad(params, np.vstack([DATA, DATA]))


def test_a_loop_of_named_length_under_a_budget():
    def fn(k, xs):
        return gf.scan(lambda u, x: (np.sin(k * u + x), None), k, xs)[0].sum()

    k = np.linspace(0.5, 1, 2000)
    f = gf.compile(fn, k, gf.spec("n"), memory_budget="400KiB", max_sizes={"n": 500})
    for n in 0, 1, 37, 500:
        found, peak = measured(f.value_and_grad, k, DATA[:n, 0])
        same(found, gf.eager.value_and_grad(fn)(k, DATA[:n, 0]))
        assert peak <= 400 * 1024


def test_a_new_path_is_not_traced_under_a_budget():
    def fn(x):
        return x.sum() if bool(x[0] > 0) else -x.sum()

    for grad in gf.compile(fn, np.ones(2), memory_budget="1MB").grad, gf.grad(fn, memory_budget="1MB"):
        close(grad(np.ones(2)), 1)
        with pytest.raises(ValueError, match="np.where"):
            grad(-np.ones(2))


@pytest.mark.parametrize("budget", ["lots", "-1", -1, True, "1 parsec", "", math.inf, [1]])
def test_a_budget_that_is_not_a_size(budget):
    with pytest.raises(gf.GradfuseError, match="is not a size"):
        gf.compile(np.sum, DATA, memory_budget=budget)


def test_the_command_line(tmp_path, capsys):
    (tmp_path / "deep.py").write_text(
        "import numpy as np\ndef f(x):\n for _ in range(99): x = np.sin(x)\n return x.sum()"
    )
    line = ["show", f"{tmp_path / 'deep.py'}:f", "--arg", "f64[n]", "--max-size", "n=4096", "--memory-budget"]
    assert main([*line, "0.5MiB"]) == 0 and "checkpoints" in capsys.readouterr().out
    assert main([*line, "9kB"]) == 1 and "smallest" in capsys.readouterr().err


@pytest.mark.parametrize("blocks", [6, 12])  # the longer loop is rolled
@pytest.mark.parametrize("optimize", [True, False])
def test_a_region_that_is_marked_by_hand(blocks, optimize):
    def block(w, x):
        return np.sin(np.tanh(np.sin(x @ w) @ w) @ w)

    def loss(w, x, block):
        for _ in range(blocks):
            x = block(w, x)
        return x.sum()

    w, marked = weights(1, 32, 32)[0], gf.checkpoint(block)
    expected, full = measured(gf.compile(loss, w, DATA, block, optimize=optimize).value_and_grad, w, DATA, block)
    f = gf.compile(loss, w, DATA, marked, optimize=optimize)
    found, peak = measured(f.value_and_grad, w, DATA, marked)
    same(found, expected)
    same([f.backward(f.forward(w, DATA, marked)[1], 1.0), loss(w, DATA, marked)], expected[::-1])
    assert peak < 0.55 * full and f.stats.recomputed and "# recomputed: " in f.source


@pytest.mark.parametrize("length, slots, ratio", [(1, 2, 0), (30, 2, 0), (100, 5, 0), (500, 9, 0.5), (64, 13, 1)])
def test_the_binomial_schedule_stays_within_its_slots_and_its_estimate(length, slots, ratio):
    stack, steps, end = [0], 0, length
    while end:
        stop = next_stop(stack[-1], end, slots - len(stack), ratio)
        steps += stop - stack[-1] if stop == end or end < length else 0
        assert len(stack) + (stop - stack[-1] - 1) / (ratio or 1e-9) * (stop == end) <= slots
        if stop < end:
            stack.append(stop)
        else:
            end = stack.pop()
    assert steps == pytest.approx(repeated_steps(length, slots, ratio), rel=0.1)


def test_a_runaway_loop_is_refused_with_its_line():
    def fn(x):
        while True:
            x = np.sin(x)

    with pytest.raises(gf.GradfuseError, match=r"passed 5,000 operations\n +x = np.sin\(x\)\n.*max_nodes"):
        gf.compile(fn, 1.0, max_nodes=5000)


def test_a_budget_with_a_range_as_long_as_a_selection():
    def fn(x):
        kept = x[x > 0]
        ramp = np.arange(len(kept))
        for _ in range(6):
            kept = np.sin(kept * 2) * np.cos(ramp)
        return np.sum(kept[ramp] ** 2)

    x = np.sin(np.arange(20000.0))
    np.testing.assert_allclose(gf.compile(fn, x, memory_budget="1.6MiB").grad(x), gf.grad(fn)(x), atol=1e-12)


def test_evicting_meets_limits_that_dropping_single_values_does_not():
    def fn(w, x):
        a = np.tanh(x @ w)
        b = a * x
        return np.sum(np.sin((b * x + a) * b * a))

    args = weights(1, 32, 32)[0], DATA
    graph = gf.compile(fn, *args).graph
    profile = Footprint(graph)
    while leaner := profile.lowered():
        profile = leaner
    *_, leanest = trims(graph, 32)
    assert Footprint(leanest).peak < profile.peak
    same(interpret.run(leanest, args), gf.eager.value_and_grad(fn)(*args))
