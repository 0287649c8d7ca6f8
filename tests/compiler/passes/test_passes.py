"""Each pass does what it is for, and leaves the results as the unoptimised module has them."""

import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import close

import gradfuse as gf
from gradfuse.compiler.ir import interpret
from gradfuse.compiler.ir.verifier import verify
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.trees import flatten
from gradfuse.runtime.variant import Options, Variant

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
from workloads import WORKLOADS  # noqa: E402

RNG = np.random.default_rng(0)
SMALL, LONG, POINTS = RNG.standard_normal((4, 5)), RNG.standard_normal(300_000), RNG.standard_normal((96, 3))


def softmax_loss(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return np.sum((e / e.sum(axis=1, keepdims=True)) ** 2)


def looped(x):
    for i in iter(range(20)):  # which only Python can run over
        x = np.sin(x * i / 20) + x[0] @ SMALL.T @ SMALL / 30
    return x.sum()


def pairs(p):
    return np.sum(np.exp(-np.sum((p[:, None] - p) ** 2, axis=-1)))


# For each pass: a function, its argument, and an op of which that pass leaves fewer (-) or more (+).
PASSES = {
    "roll": (looped, SMALL, "+scan"),
    "prepare": (lambda x: np.sum(x.T.T * 1), SMALL, "-transpose"),
    "stabilise": (softmax_loss, SMALL, "+stop_gradient"),
    "unmark": (lambda x: np.sum(x * gf.stop_gradient(x)), SMALL, "-stop_gradient"),
    "fold": (lambda x: np.sum(x**5), SMALL, "-where"),
    "simplify": (lambda x: np.sum(x**5), SMALL, "-power"),
    "cse": (lambda x: np.sum(np.sin(x) + np.cos(x)), SMALL, "-cos"),
    "dce": (lambda x: np.sum(np.sin(x)), SMALL, "-broadcast"),
    "relax": (lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)), SMALL, "-absorbing_divide"),
    "regroup": (lambda x: np.sum(x * np.sin(x)), SMALL, "+contract"),
    "layout": (pairs, POINTS, "+contiguous"),
    "recompute": (lambda x: gf.checkpoint(lambda y: np.sin(np.sin(y)))(x).sum(), SMALL, "+sin"),
    "fuse": (lambda x: np.sum(np.tanh(np.exp(x) * x - 1) ** 2), LONG, "+blocks"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PASSES)
def test_pass(name):
    fn, x, (sign, *op) = PASSES[name]
    graphs = {}
    variant = Variant(fn, [x], {}, Options(), Watch(), graphs.__setitem__)
    before, after = graphs[list(graphs)[list(graphs).index(name) - 1]], graphs[name]
    verify(after)
    counts = [sum(node.op.name == "".join(op) for node in graph.nodes) for graph in (before, after)]
    assert np.sign(counts[1] - counts[0]) == int(f"{sign}1")
    value, gradient = gf.compile(fn, x, optimize=False).value_and_grad(x)
    close(variant.module.value_and_grad(x)[1], gradient)
    found = interpret.run(after, [x])
    close(found[0], value)
    if len(found) > 1 and name != "relax":  # which leaves NaN for the generated code to catch
        close(found[1], gradient)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_optimised_against_unoptimised(name):
    fn, args = WORKLOADS[name]()
    found, expected = (flatten(gf.compile(fn, *args, optimize=flag).value_and_grad(*args))[0] for flag in (True, False))
    for a, b in zip(found, expected, strict=True):
        tolerance = 1e-4 if a.dtype == np.float32 else 1e-10
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), strict=True)


def test_buffers_are_overwritten_in_place():
    x = LONG[:100_000]
    f = gf.compile(lambda x: np.exp(np.sin(2 * x + 1) - 3) * 4, x, argnums=None)
    tracemalloc.start()
    result = f(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(result, np.exp(np.sin(2 * x + 1) - 3) * 4)
    assert peak < 1.1 * x.nbytes


def test_a_graph_that_discards_nothing_has_no_protection():
    source = gf.compile(lambda w: np.sum(np.log1p(np.tanh(SMALL @ w) ** 2)), SMALL[0]).source
    assert not re.search("finite|absorbing|where|errstate", source[: source.index("def grad")])


@pytest.mark.parametrize(
    "fn, x",
    [
        (lambda x: (x + 1e16) - 1e16, 0.5),
        (lambda x: x * 1e200 * 1e200, 1e-300),
        (lambda x: x / 1e-310, 1e-300),
        (lambda x: x**-2, 1e160),
        (lambda x: np.log(np.exp(x)), -800.0),
        (lambda x: x * 0.0, np.inf),
        (lambda x: 1 / (x + 0.0), -0.0),
    ],
)
def test_rewrites_keep_what_the_user_wrote_on_purpose(fn, x):
    x = np.full(2, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(gf.compile(fn, x, argnums=None)(x), fn(x), rtol=1e-3)


def test_a_shift_that_does_not_cancel_keeps_its_gradient():
    x = np.array([[1.0, 3.0], [2.0, 0.0]])
    gf.testing.assert_gradients(
        lambda x: np.sum(np.exp(x - x.max(0)) / np.exp(x - x.max(0)).sum(1, keepdims=True) * x), x
    )


def test_python_floats_give_what_numpy_gives():
    def fn(x):
        for k in range(7):
            x = x + k * x * x - 2 * x * x * k + k * x * x
        return 1 / x + np.log(x) + np.sqrt(x) + np.exp(1e4 * x) + np.sin(1 / x)

    f = gf.compile(fn, 1.0)
    assert "_divide(" in f.source
    with np.errstate(all="ignore"):
        for x in np.array([0.0, -1.0, 1.0, 1e200, np.nan]):
            np.testing.assert_equal(f(x), fn(x))
