"""The examples' own code, with nothing downloaded."""

import re
import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import python

import gradfuse as gf

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import gpt2

    monkeypatch.setattr(gpt2, "HEAD_WIDTH", 8)
    return gpt2


def tiny_gpt(layers=2, batch=2, length=8, width=16, words=50):
    rng = np.random.default_rng(0)
    shapes = {"ln_f": (width,)}
    for layer in range(layers):
        shapes |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    params = {"wte.weight": rng.normal(0, 0.2, (words, width)), "wpe.weight": rng.normal(0, 0.2, (length + 3, width))}
    for name, shape in shapes.items():
        params[f"{name}.weight"] = rng.normal("ln_" in name, 0.2, shape)
        params[f"{name}.bias"] = rng.normal(0, 0.2, shape[-1])
    return {name: w.astype(np.float32) for name, w in params.items()}, rng.integers(words, size=(batch, length + 1))


def test_digits(monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.syspath_prepend(EXAMPLES)
    import digits

    assert digits.main()


def test_catchment(tmp_path):
    example = runpy.run_path(EXAMPLES / "catchment.py")
    f, fitted = example["main"](tmp_path / "plot.png", years=4)
    np.testing.assert_allclose(fitted, example["TRUTH"], rtol=0.1)
    assert f.stats.guards == f.stats.unrolled == []
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_epidemic(tmp_path):
    example = runpy.run_path(EXAMPLES / "epidemic.py")
    fitted, errors = example["main"](tmp_path / "plot.png")
    assert np.all(abs(fitted - example["TRUTH"]) < 3 * errors)
    assert np.all(errors < 0.3 * fitted)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_topology(tmp_path):
    example = runpy.run_path(EXAMPLES / "topology.py")
    design, history = example["main"](tmp_path / "plot.png", width=30, height=10, steps=20)
    assert history[0] == pytest.approx(example["half_beam"](30, 10)[1](np.full((30, 10), 0.5)))
    assert history[-1] < history[0] / 3
    assert design.mean() == pytest.approx(0.5)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_gpt2_imports_without_its_extras():
    python("import gpt2", EXAMPLES, blocked=["huggingface_hub", "safetensors", "tokenizers", "torch", "transformers"])


def test_gpt2_passes_the_check(gpt2):
    params, tokens = tiny_gpt()
    assert gpt2.loss(params, tokens).dtype == np.float32
    report = gf.check(gpt2.loss, params, tokens)
    assert report.ok, str(report)


def test_gpt2_keeps_its_gradient_within_a_budget(gpt2):
    args = tiny_gpt(layers=4, batch=8, length=64, width=32)
    free = gf.compile(gpt2.loss, *args)
    budget = gpt2.measured_peak(free, *args) // 2
    bound = gf.compile(gpt2.loss, *args, memory_budget=budget)
    assert gpt2.measured_peak(bound, *args) <= budget
    assert bound.stats.peak_bytes <= budget
    assert bound.stats.recompute_cost > 0
    found = bound.grad(*args)
    for name, expected in free.grad(*args).items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5 * np.abs(expected).max(), strict=True)


def test_gpt2_learns(gpt2):
    args = tiny_gpt()
    losses = gpt2.fine_tune(gf.compile(gpt2.loss, *args), *args, steps=4, rate=0.01)
    assert all(after < before for before, after in pairwise(losses))


def test_gpt2_keeps_to_its_smallest_budget_when_a_nan_forces_a_second_attempt(gpt2):
    params, tokens = tiny_gpt(layers=1, batch=8, length=64, width=32, words=2000)
    with pytest.raises(gf.GradfuseError) as refusal:
        gf.compile(gpt2.loss, params, tokens, memory_budget=1)
    budget = int(re.search(r"smallest that can is (\d+)", str(refusal.value))[1])
    f = gf.compile(gpt2.loss, params, tokens, memory_budget=budget)
    params["ln_f.bias"][0] = np.nan
    assert gpt2.measured_peak(f, params, tokens) <= budget


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_dropout_network():
    pytest.importorskip("sklearn")
    assert runpy.run_path(EXAMPLES / "dropout_network.py")["main"](epochs=8) > 0.93


def test_variational_posterior():
    example = runpy.run_path(EXAMPLES / "variational.py")
    (mean, covariance), (exact_mean, exact_covariance) = example["main"]()
    spread = np.sqrt(np.diag(exact_covariance))
    assert np.all(abs(mean - exact_mean) < 0.15 * spread)
    assert np.all(abs(covariance - exact_covariance) < 0.15 * np.outer(spread, spread))
