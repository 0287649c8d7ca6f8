"""Functions that are too long to write out, or to build in one piece."""

import os

import numpy as np
import pytest
import scipy.special
from native_helpers import agrees_in_c, assert_alike, in_c, native, numpy_forms

import gradfuse as gf
from gradfuse.compiler import tuning

RNG = np.random.default_rng(0)


def varied(w, x, z):
    kept = x[x[:, 0] > 0]
    total, state = 0.0, np.zeros((3, 4))
    for i, word in enumerate("a list of words unrolls this".split()):
        state[i % 3, 1:] += np.tanh(kept @ w).sum(0)[:3] * len(word)
        state = state * np.linalg.slogdet(w + i * np.eye(4))[1] / 9 + np.partition(x[i], 1)
        total += abs(np.fft.fft(state[i % 2] * z))[i % 4]
        for k in range(50):
            if total > k:
                total = total - np.sin(total) * w[1, 1]
    return total, (state, x)


def test_a_table_runs_every_kind_of_node(monkeypatch):
    monkeypatch.setattr(tuning, "C_LONGEST_GRAPH", 30)
    args = RNG.standard_normal((4, 4)), RNG.standard_normal((9, 4)), np.exp(1j * np.arange(4))
    f = agrees_in_c(varied, *args, has_aux=True, tolerance=1e-9)
    assert "switch (" in f.c_source and f.stats.numpy_calls == ["argpartition"]
    result, saved = in_c(f.forward, *args)
    assert_alike((result, in_c(f.backward, saved, 1.0)), f.value_and_grad(*args), 1e-9)


def test_the_c_of_a_table_does_not_grow_with_the_graph(monkeypatch):
    monkeypatch.setattr(tuning, "C_LONGEST_GRAPH", 100)
    steps = np.sin, np.tanh, lambda x: x / (1 + x * x)

    def lines(count):
        plan = [(steps[kind], i % 16, RNG.random()) for i, kind in enumerate(RNG.integers(3, size=count))]

        def fn(x):
            for step, at, weight in plan:
                x = step(x) + weight * x[at]
            return x.sum()

        return agrees_in_c(fn, RNG.random(16), tolerance=1e-8).c_source.count("\n")

    assert lines(400) < lines(100) + 100


def test_a_build_in_parts(monkeypatch, tmp_path):
    def fn(x):
        for _ in "abc":
            x = np.cumsum(scipy.special.j0(x) * np.exp(-x * x), axis=0).T
        return x.sum()

    monkeypatch.setattr(tuning, "C_PART_CALLS", 40)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    f = agrees_in_c(fn, x := RNG.standard_normal((90, 70)))
    assert "\nPART_1 " in f.c_source and not f.stats.numpy_calls
    assert_alike(in_c(f, x), fn(x))  # which is built in one piece


def test_the_other_functions_are_written_when_needed_and_keep_the_first_build(monkeypatch, tmp_path):
    f = native(lambda x, i: np.sum(np.sin(x[i]) * 1.2345), x := np.ones(4), np.array([1, 2]))
    monkeypatch.setenv("CC", "no-such-compiler")
    with numpy_forms() as called, pytest.raises(IndexError):
        f.grad(x, np.array([1, 7]))
    f.save(tmp_path / "m.py")
    for loaded in f, gf.load(tmp_path / "m.py"):
        assert_alike(in_c(loaded.grad, x, np.array([1, 1])), np.array([0, 2.469 * np.cos(1), 0, 0]))
    assert called
