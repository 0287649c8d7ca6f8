"""JAX and PyTorch start threads, beside which other tests could not fork safely. So each has a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradfuse as gf


@pytest.mark.parametrize(("package", "name"), [("torch", "backend"), ("jax", "jax"), ("torch", "torch")])
def test_cases(package, name):
    if importlib.util.find_spec(package) is None and not os.environ.get("GRADFUSE_REQUIRE_FRAMEWORKS"):
        pytest.skip(f"{package} is not installed")
    cases = Path(__file__).with_name(f"{name}_cases.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", cases], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.parametrize("package", ["jax", "torch"])
def test_a_missing_framework_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(gf.GradfuseError, match=f"pip install {package}"):
        getattr(gf, f"to_{package}")(np.sin)


def test_the_torch_back_end_without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(gf.GradfuseError, match="needs PyTorch"):
        gf.compile(np.sin, 1.0, backend="torch")
    with pytest.raises(gf.GradfuseError, match="for the PyTorch back end"):
        gf.compile(np.sin, 1.0, autocast="float16")
