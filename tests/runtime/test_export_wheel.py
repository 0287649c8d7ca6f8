"""`export_wheel`, installed by pip and run with no compiler and no gradfuse."""

import pickle
import platform
import shutil
import sys
import zipfile

import numpy as np
import pytest
from exported import build
from scipy import special

import gradfuse as gf

TABLE = np.linspace(0, 1, 40)
RUN = """
import sys; sys.modules["gradfuse"] = None
import numpy as np, catchment
print(*catchment.grad({"k": np.arange(3.0)}, np.ones(5))["k"])
print(*{line.split("/")[-2] for line in open("/proc/self/maps") if "functions.so" in line})
"""


def loss(p, rain):
    level = 0.0
    for day in range(len(rain)):
        level = np.tanh(level + p["k"][1] * rain[day])
    return level + np.sum(special.j0(p["k"][:, None] * TABLE))


@pytest.fixture(scope="module")
def f():
    return gf.compile(loss, {"k": gf.spec(3)}, gf.spec("n"))


@pytest.fixture(scope="module")
def wheel(f, tmp_path_factory):
    return f.export_wheel(tmp_path_factory.mktemp("dist"), name="catchment", version="1.2")


@pytest.fixture(scope="module")
def site(wheel):
    build([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", wheel.parent / "site", wheel])
    return wheel.parent / "site"


@pytest.mark.parametrize(("processor", "level"), [("", ""), ("Nehalem", "base"), ("Haswell", "avx2")])
def test_it_runs_on_each_processor(processor, level, f, site, tmp_path):
    if processor and not (platform.machine() == "x86_64" and shutil.which("qemu-x86_64")):
        pytest.skip("qemu-x86_64 is not installed")
    emulator = [shutil.which("qemu-x86_64"), "-cpu", processor] * bool(processor)
    environment = {"PATH": "", "PYTHONPATH": str(site), "HOME": str(tmp_path)}
    numbers, used = build(
        [*emulator, sys.executable, "-W", "error", "-c", RUN], env=environment, cwd=tmp_path
    ).splitlines()
    np.testing.assert_allclose(np.array(numbers.split(), float), f.grad({"k": np.arange(3.0)}, np.ones(5))["k"])
    assert used == level or (not level and used in ("base", "avx2", "avx512"))
    assert not list(tmp_path.iterdir())


def test_it_declares_what_it_needs(wheel):
    text = zipfile.ZipFile(wheel).read("catchment-1.2.dist-info/METADATA").decode()
    assert [line.split()[1] for line in text.splitlines() if "Requires-Dist" in line] == [
        "numpy>=2.1.2,<3",
        "scipy>=1.17",
    ]
    assert f"-cp3{sys.version_info.minor}-" in wheel.name and platform.machine() in wheel.name


def test_it_replaces_only_its_own_wheel(f, wheel):
    content = wheel.read_bytes()
    assert f.export_wheel(wheel.parent, "catchment", "1.2").read_bytes() == content
    (other := wheel.parent / wheel.name.replace("1.2", "1.3")).write_text("mine")
    with pytest.raises(gf.GradfuseError, match="not a file that gradfuse exported"):
        f.export_wheel(wheel.parent, "catchment", "1.3")
    assert other.read_text() == "mine"


def test_refusals(f, tmp_path, monkeypatch):
    with pytest.raises(gf.GradfuseError, match="not a version"):
        f.export_wheel(tmp_path, version="1.0\nRequires-Dist: other")
    with pytest.raises(gf.GradfuseError, match="unpickled"):
        pickle.loads(pickle.dumps(f)).export_wheel(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(gf.GradfuseError, match="needs a C compiler"):
        gf.compile(lambda x: np.sum(x**7), TABLE).export_wheel(tmp_path)
    assert not list(tmp_path.iterdir())
