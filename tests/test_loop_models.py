"""The benchmarks' models with loops, made small: each is traced once, and is right at a point that it never saw."""

import inspect
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from native_helpers import assert_alike, in_c, native

import gradfuse as gf

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import loops
import more_loops
from simulate import fault

MODELS = loops.MODELS | more_loops.MODELS
SMALL = {"dt": 0.02, "sweeps": 9, "points": 900, "teams": 7, "m": 5, "k": 4, "c": 3}  # any other size is 36
SMALLER = {"cavity": {"n": 9}, "nbody": {"n": 9, "steps": 9}, "relaxation": {"side": 12}}
IN_C = "snowmelt factorisation orbit american_put bins csr queue upwind".split()


def small(name):
    sizes = {key: SMALL.get(key, 36) for key in inspect.signature(MODELS[name]).parameters if key != "jit"}
    fn, (start, *data) = MODELS[name](**sizes | SMALLER.get(name, {}))
    return fn, start, start * (1 + 0.05 * np.random.default_rng(0).uniform(-1, 1, start.shape)), data


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_traced_once(name):
    fn, start, point, data = small(name)
    f = gf.compile(fn, start, *data, max_nodes=2000)
    value, gradient = f.value_and_grad(point, *data)
    assert_alike(value, np.float64(fn(point, *data)), 1e-10)
    assert fault(fn, point, data, value, gradient) is None
    assert not f.stats.guards
    assert all("has only" in note.reason for note in f.stats.unrolled)


@pytest.mark.parametrize("name", IN_C)
def test_a_model_runs_whole_in_c(name):
    fn, start, point, data = small(name)
    f = native(fn, start, *data)
    assert fault(fn, point, data, *in_c(f.value_and_grad, point, *data)) is None
    assert not f.stats.numpy_calls


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_factorisation_tapes_what_it_overwrites(backend):
    fn, (a,) = loops.factorisation(n=120)
    f = gf.compile(fn, a, backend=backend)
    tracemalloc.start()
    gradient = f.grad(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * a.nbytes  # the slices that it reads come to 40 times the matrix

    def whole(a):
        low = np.linalg.cholesky(a)
        return np.sum(np.log(np.diag(low))) + np.sum(low[-1])

    assert_alike(gradient, gf.eager.value_and_grad(whole)(a)[1])


def clipped_in_place(x):
    y, hits = x * 2, np.zeros(len(x))
    for i in range(len(x)):
        if x[i] > 0.5:
            y[i] = np.log(y[i])
            hits[i] += x[i] ** 2
        elif x[i] < 0:
            y[i] = -y[i] * x[i]
    return np.sum(np.sin(y) * (1 + hits))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_arms_that_write_their_own_element_need_no_loop(backend):
    x = np.linspace(-2, 2, 41) * np.linspace(1, 1.1, 41) + 0.01
    f = gf.compile(clipped_in_place, x, backend=backend)
    assert fault(clipped_in_place, -x, (), *f.value_and_grad(-x)) is None
    assert "scan" not in str(f.graph)
