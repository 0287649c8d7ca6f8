"""The native back end under a CPU quota, with a SciPy that it cannot use, and in a long-lived process."""

import gc
import linecache
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import python
from native_helpers import in_c, native

import gradfuse as gf
from gradfuse.compiler.backends.c.building.quota import cpu_quota

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@needs_proc
def test_a_build_is_unloaded_and_its_source_forgotten_with_its_last_user():
    def held():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        libraries = {line.split(maxsplit=5)[-1] for line in lines if os.environ["GRADFUSE_CACHE_DIR"] in line}
        return len(libraries), sum(name.startswith("<gradfuse") for name in linecache.cache)

    x = np.ones(2)
    native(np.sum, x)  # for the runtime, which stays
    before = held()
    first, twin = (native(lambda x: 1234.5 * x.sum(), x) for _ in range(2))
    assert held() == (before[0] + 1, before[1] + 1)
    del first
    assert held() == (before[0] + 1, before[1] + 1)
    assert in_c(twin.value_and_grad, x)[0] == twin.value(x) == 2469
    del twin
    assert held() == before
    assert in_c(native(lambda x: 1234.5 * x.sum(), x).value_and_grad, x)[0] == 2469


@pytest.mark.parametrize(
    "kind, root, groups, files, cores",
    [
        ("cgroup2 cgroup2 rw", "/", "0::/", {"cpu.max": "150000 100000"}, 2),
        ("cgroup2 cgroup2 rw", "/", "0::/", {"cpu.max": "max 100000"}, 0),
        ("cgroup2 cgroup2 rw", "/", "0::/a:b/c", {"a:b/cpu.max": "300 100", "a:b/c/cpu.max": "800 100"}, 3),
        ("cgroup2 cgroup2 rw", "/", "0::/a", {"a/cpu.max": "10 100", "other/cpu.max": "500 100"}, 1),
        ("cgroup2 cgroup2 rw", "/pod", "0::/elsewhere", {"cpu.max": "100 100"}, 0),
        ("cgroup x rw,cpu,cpuacct", "/docker/1", "3:cpu,cpuacct:/docker/1", {"quota": "400", "period": "100"}, 4),
        ("cgroup x rw,cpu", "/", "1:cpu:/\n0::/", {"quota": "-1", "period": "100"}, 0),
        ("cgroup x rw,cpuset", "/", "1:cpuset:/", {"quota": "100", "period": "100"}, 0),
    ],
)
def test_the_quota_is_the_least_of_a_cgroup_and_its_ancestors(tmp_path, kind, root, groups, files, cores):
    assert cpu_quota(str(tmp_path)) == 0
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n37 1 0:33 {root} {tmp_path}/mounted rw shared:4 - {kind}\n"
    )
    for name, text in files.items():
        path = tmp_path / "mounted" / (name if name.endswith("max") else f"cpu.cfs_{name}_us")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cpu_quota(str(tmp_path)) == cores


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a saved module that uses the pool, BLAS and LAPACK."""
    folder = tmp_path_factory.mktemp("saved")
    fn = lambda x: np.linalg.slogdet(x.T @ x)[1] / 2  # noqa: E731
    native(fn, gf.spec((400, 200))).save(folder / "saved.py")
    return folder


CALL = """
import numpy as np, os, warnings, saved
warnings.showwarning = lambda message, *rest: print(message)
x = np.random.default_rng(0).standard_normal((400, 200))
forms, plain = [], saved._numpy_value_and_grad
saved._numpy_value_and_grad = lambda x: (forms.append("NumPy"), plain(x))[1]
def call():
    assert np.allclose(saved.value_and_grad(x)[1], np.linalg.pinv(x).T)
    print("ran in", *forms or ["C"])
"""


@needs_proc
@pytest.mark.parametrize("asked, threads", [("", 1), ("3", 3)])
def test_the_pool_keeps_to_the_quota_unless_told_otherwise(folder, monkeypatch, asked, threads):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    code = "saved.exec = lambda code, tools: (exec(code, tools), tools.update(_cpu_quota=lambda: 1))\n"
    code += "call(); print(len(os.listdir('/proc/self/task')))"
    assert python(CALL + code, folder) == f"ran in C\n{threads}\n"


WIDE_INTEGERS = """
import ctypes
from scipy.linalg import cython_lapack
name = b"void (char *, int64_t *, __pyx_t_5scipy_6linalg_13cython_lapack_d *, int64_t *, int64_t *)"
make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
cython_lapack.__pyx_capi__["dgesv"] = make(("PyCapsule_New", ctypes.pythonapi))(1, name, None)
"""


@pytest.mark.parametrize(
    "change, cause",
    [(WIDE_INTEGERS, "no dgesv that takes 32-bit integers"), ("import scipy; scipy.__version__ = '1.9.3'", "1.9.3")],
    ids=["wide integers", "old"],
)
def test_a_blas_that_cannot_be_trusted_is_named_and_not_called(folder, change, cause):
    warning, outcome = python(CALL + change + "\ncall()", folder).splitlines()
    assert cause in warning and outcome == "ran in NumPy"


def test_blas_runs_without_threadpoolctl(folder):
    assert python(CALL + "call()", folder, blocked=["threadpoolctl"]) == "ran in C\n"


def test_the_threads_that_c_controls_are_scipys_and_are_given_back(folder):
    code = """
import ctypes, threadpoolctl
from scipy.linalg import cython_blas
from gradfuse.compiler.backends.c.building.blas import blas_thread_controls
get, put = blas_thread_controls(cython_blas.__file__)
def counts():
    return sorted(entry["num_threads"] for entry in threadpoolctl.threadpool_info() if entry["user_api"] == "blas")
with threadpoolctl.threadpool_limits(3):
    call()
    print(set(counts()), ctypes.CFUNCTYPE(ctypes.c_int)(get)())
    ctypes.CFUNCTYPE(None, ctypes.c_long)(put)(1)
    print(counts().count(1))
"""
    pytest.importorskip("threadpoolctl")
    assert python(CALL + code, folder) == "ran in C\n{3} 3\n1\n"
