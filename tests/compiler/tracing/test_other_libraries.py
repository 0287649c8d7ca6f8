"""Other libraries' arrays, generators and installed code."""

import importlib
import random
import statistics
import sys

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf


class Foreign:
    """The protocols by which JAX's and PyTorch's arrays are known."""

    def __init__(self, values):
        self._values = np.array(values)

    def __array__(self, dtype=None, copy=None):
        return self._values

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)


@pytest.mark.parametrize("library", ["", "torch", "jax.numpy"])
def test_arrays_as_arguments(library):
    make, traces = pytest.importorskip(library).asarray if library else Foreign, []

    def fn(w, batch):
        traces.append(1)
        return np.sum(w * np.asarray(batch["x"]))

    slope = gf.grad(fn)
    for k in range(4):
        close(slope(X, {"x": make(k * X)}), k * X)
    assert len(traces) == 1
    close(gf.compile(fn, X, {"x": make(X)}).grad(X, {"x": make(-X)}), -X)


def test_tensors():
    torch = pytest.importorskip("torch")
    data = torch.ones(3)
    captured, given = gf.grad(lambda w: w @ data.numpy()), gf.grad(lambda w, d: w @ d.detach().numpy())
    for k in 1, 3, 9:
        close([captured(X), given(X, data)], k)
        data.mul_(3)

    def over_a_filled_array(x):
        array = np.zeros(3)
        tensor = torch.from_numpy(array)
        array[:] = x
        return x.sum() * (tensor > 0).sum().item()

    with pytest.raises(gf.GradfuseError, match="this Tensor holds"):
        gf.grad(over_a_filled_array)(X)


def test_draws_from_pytorch():
    torch = pytest.importorskip("torch")
    generator, layer = torch.Generator(), torch.nn.Dropout()
    for draw in lambda: torch.randn(3), lambda: torch.rand(3, generator=generator), lambda: layer(torch.ones(3)):
        with pytest.raises(gf.GradfuseError, match=r"test_other_libraries.py:\d+: this random draw"):
            gf.grad(lambda x, draw=draw: x @ draw().numpy())(X)
    for draw in (
        lambda: torch.randn(3, generator=torch.Generator().manual_seed(1)),
        lambda: torch.manual_seed(1) and torch.randn(3),
    ):
        close(gf.grad(lambda x, draw=draw: x @ draw().numpy())(X), draw())


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __next__(self):
        return self.generator.random()


@pytest.mark.parametrize("noise", [Noise(random.Random(0)), Noise(np.random.default_rng(0)), None])
def test_draws_that_no_hook_sees(noise):
    with pytest.raises(gf.GradfuseError, match="random draw"):
        gf.grad(lambda x: x * (next(noise) if noise else statistics.NormalDist().samples(1)[0]))(1.0)


def test_installed_code_is_traced_but_not_searched(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_units.py").write_text(
        "REGISTRY = {str(i): [float(i)] for i in range(5000)}\n"
        "GAIN = 2.0\n"
        "class Unit:\n"
        "    def __str__(self): return str(len(REGISTRY))\n"
        "    def scale(self, x): return GAIN * x\n"
    )
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module("installed_units")
    monkeypatch.setitem(sys.modules, "installed_units", sys.modules.pop("installed_units"))
    slope = gf.grad(lambda x: module.Unit().scale(x))
    assert slope(1.0) == 2
    module.GAIN = 3.0
    assert slope(1.0) == 3
    assert len(slope.__variants__.last[0].watch.reads) < 100


def test_a_packages_own_iterator_is_no_state(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_ids.py").write_text(
        "import itertools\n"
        "_ids = itertools.count()\n"
        "class Tagged:\n"
        "    unit = None\n"
        "    def __init__(self, x): self.x, self.id = x, next(_ids)\n"
        "    def __getattr__(self, name): raise AttributeError(name)\n"
        "    def total(self): return self.x if self.unit is None else 0.0\n"
    )
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module("installed_ids")
    monkeypatch.setitem(sys.modules, "installed_ids", sys.modules.pop("installed_ids"))
    slope = gf.grad(lambda x: module.Tagged(2 * x).total())
    assert [slope(1.0) for _ in range(3)] == [2, 2, 2] and next(module._ids) == 1
