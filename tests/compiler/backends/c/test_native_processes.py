"""The native back end among threads and processes, saved, and where a compiler or SciPy is missing."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import python
from native_helpers import assert_alike, in_c, native

import gradfuse as gf

RNG = np.random.default_rng(0)
ARGS = RNG.standard_normal((210, 203)) / 12, RNG.standard_normal((1001, 210)), RNG.integers(0, 40, 1001)
OFFSETS = RNG.standard_normal(203)

# Loads the saved module, and fails on any warning.
START = """
import hashlib, os, warnings, numpy as np
warnings.simplefilter("error")
import saved
*args, value, gradient = np.load("data.npz").values()
def bits(_=None):
    found = saved.value_and_grad(*args)
    assert np.allclose(found[0], value, rtol=1e-11) and np.allclose(found[1], gradient, rtol=0, atol=1e-7)
    return hashlib.sha256(found[0].tobytes() + found[1].tobytes()).hexdigest()
"""
WARNINGS = """
with warnings.catch_warnings(record=True, action="always") as caught:
    bits(), bits(), saved.value(*args), saved.backward(saved.forward(*args)[1], 1.0)
print(len(caught), caught[0].message)
"""


def loss(w, x, groups):
    hidden = np.tanh(x @ w + OFFSETS)
    totals = np.zeros((40, 203))
    np.add.at(totals, groups, hidden)
    return np.sum(np.sin(totals)) + np.sum((hidden - hidden.mean(0)) ** 2)


@pytest.fixture(scope="module")
def f():
    return native(loss, *ARGS)


@pytest.fixture
def folder(f, tmp_path):
    f.save(tmp_path / "saved.py")
    np.savez(tmp_path / "data.npz", *ARGS, *gf.value_and_grad(loss)(*ARGS))
    return tmp_path


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setenv("GRADFUSE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.delenv("CC", raising=False)


def test_a_call_releases_the_gil(f):
    """With a switch interval this long, another thread runs only when this one lets go."""
    may_go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(may_go.wait()))
    f.value_and_grad(*ARGS)
    sys.setswitchinterval(1000)
    try:
        other.start()
        may_go.set()
        assert any(in_c(f.value_and_grad, *ARGS) and ran for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_concurrent_calls_give_the_bits_of_single_ones(f):
    def call(number):
        return in_c(f.value_and_grad, ARGS[0] * (1 + number % 4), *ARGS[1:])

    expected = [call(number) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_alike(list(pool.map(call, range(24))), expected * 6, tolerance=0)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
def test_omp_num_threads_is_honoured_and_changes_no_bit(folder, monkeypatch):
    code = "print(len({bits() for _ in range(5)}), bits(), len(os.listdir('/proc/self/task')))"
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    digests = set()
    for count in "1", "2", "5":
        monkeypatch.setenv("OMP_NUM_THREADS", count)
        different, digest, threads = python(START + code, folder, blocked=["gradfuse"]).split()
        assert (different, threads) == ("1", count)
        digests.add(digest)
    assert len(digests) == 1


def test_a_forked_child_works_after_the_parent_has_used_threads(folder, monkeypatch):
    code = """
import multiprocessing
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
first = bits()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print({*pool.map_async(bits, range(4)).get(60), bits()} == {first})
"""
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert python(START + code, folder) == "True\n"


def test_a_missing_compiler_gets_one_clear_message(no_compiler):
    with pytest.raises(gf.GradfuseError, match=r'needs a C compiler(.|\n)*install gcc(.|\n)*backend="numpy"'):
        native(np.sum, np.ones(3))


def test_a_warm_start_runs_no_compiler(tmp_path):
    code = """
import numpy as np, gradfuse as gf
started = []
sys.addaudithook(lambda event, args: event in ("subprocess.Popen", "os.posix_spawn") and started.append(args))
def fn(x):
    for _ in range(20):
        x = np.sin(x) * np.roll(x, 1) + x[x.size // 2]
    return x.sum()
gf.compile(fn, np.ones(5), backend="native").grad(np.ones(5))
print(len(started))
"""
    python(code, tmp_path)
    assert python(code, tmp_path) == "0\n"


def test_save_writes_the_c_beside_the_module(f, folder):
    assert (folder / "saved.c").read_text(encoding="utf-8") == f.c_source
    loaded = gf.load(folder / "saved.py")
    assert_alike(in_c(loaded.value_and_grad, *ARGS), f.value_and_grad(*ARGS), tolerance=0)
    gf.compile(np.sum, np.ones(3)).save(folder / "saved.py")
    assert not (folder / "saved.c").exists()


def test_save_never_touches_a_users_own_c(f, tmp_path):
    own = tmp_path / "model.c"
    own.write_text("int main(void) { return 0; }\n")
    with pytest.raises(gf.GradfuseError, match="model.c, but that file holds something else"):
        f.save(tmp_path / "model.py")
    assert list(tmp_path.iterdir()) == [own]
    gf.compile(np.sum, np.ones(3)).save(tmp_path / "model.py")
    assert own.read_text() == "int main(void) { return 0; }\n"


def test_a_saved_module_with_no_compiler_warns_once_and_is_right(folder, no_compiler):
    printed = python(START + WARNINGS, folder, blocked=["gradfuse"])
    assert printed.startswith("1 ") and "slower NumPy form" in printed and "needs a C compiler" in printed


@pytest.mark.parametrize("change", [os.remove, lambda path: shutil.copy(path.with_suffix(".py"), path)])
def test_a_saved_module_whose_c_is_missing_or_changed_warns_once_and_is_right(folder, change):
    change(folder / "saved.c")
    printed = python(START + WARNINGS, folder, blocked=["gradfuse"])
    assert printed.startswith("1 ") and ".c file is missing, or is not the one" in printed


def test_a_saved_module_that_never_called_scipy_does_not_need_it(folder):
    native(lambda a: np.linalg.cholesky(a).trace(), np.eye(20)).save(folder / "factor.py")
    code = "import factor; print(len(bits()), factor.grad(np.eye(20)).trace())"
    assert python(START + code, folder, blocked=["gradfuse", "scipy"]) == "64 10.0\n"


def test_compiling_without_scipy(tmp_path):
    code = """
import warnings, numpy as np, gradfuse as gf
warnings.simplefilter("error")
def fn(x):
    return np.log(np.diag(np.linalg.cholesky(x.T @ x))).sum()
x = np.random.default_rng(0).standard_normal((400, 200))
f = gf.compile(fn, x, backend="native")
print(np.allclose(f.grad(x), np.linalg.pinv(x).T), not f.stats.numpy_calls)
"""
    assert python(code, tmp_path, blocked=["scipy"]) == "True True\n"
