"""What gradfuse takes for granted of the system, of NumPy and of SciPy."""

import re
import tomllib
from pathlib import Path

import pytest
from helpers import python

from gradfuse.compiler.versions import scipy_too_old

ROOT = Path(__file__).parents[1]

# Other packages are imported first, as they choose their own ways by the real platform.
LIKE_WINDOWS = """
import os, select, signal, time, warnings, ctypes, pathlib, shutil, subprocess, tempfile, uuid, zipfile
import importlib.metadata, jinja2, numpy as np, sympy
def keep_only(module, names):
    for name in set(vars(module)) - set(names.split()):
        if name[0] != "_" and not isinstance(getattr(module, name), type | type(os)):
            delattr(module, name)
keep_only(os, '''abort access altsep chdir chmod close closerange cpu_count curdir defpath device_encoding devnull dup
    dup2 environ execv execve extsep fdopen fsdecode fsencode fspath fstat fsync ftruncate get_exec_path get_inheritable
    get_terminal_size getcwd getenv getlogin getpid getppid isatty kill linesep link listdir lseek lstat makedirs mkdir
    name open pardir pathsep pipe popen putenv read readlink remove removedirs rename replace rmdir scandir sep
    set_inheritable stat strerror symlink system times truncate umask unlink unsetenv urandom utime waitpid walk write
    supports_bytes_environ supports_dir_fd supports_fd supports_follow_symlinks F_OK R_OK W_OK X_OK O_APPEND O_CREAT
    O_EXCL O_RDONLY O_RDWR O_TRUNC O_WRONLY SEEK_CUR SEEK_END SEEK_SET''')
keep_only(signal, "SIGABRT SIGFPE SIGILL SIGINT SIGSEGV SIGTERM SIG_DFL SIG_IGN getsignal raise_signal signal")
keep_only(select, "")  # Windows selects on sockets alone
del sys.abiflags, sys.getdlopenflags, time.clock_gettime, time.tzset
sys.modules.update(dict.fromkeys("curses fcntl grp posix pty pwd readline resource syslog termios tty".split()))
warnings.filterwarnings("error", category=EncodingWarning, module="gradfuse")  # the default is not UTF-8 there
"""
ON_WINDOWS = """
import tracemalloc, gradfuse as gf, gradfuse.nn, gradfuse.optim, gradfuse.testing
from gradfuse import cli
pathlib.Path("model.py").write_text(
    "import numpy as np\\nT = np.arange(20.0)\\ndef loss(θ):\\n    return np.sum(θ**2) + np.sum(θ[0] * T)", "utf-8"
)
from model import loss
x, expected = np.ones(3), [192, 2, 2]
f = gf.compile(loss, gf.spec("n"))
f.save("saved.py")
for slope in f.grad, gf.grad(loss), gf.load("saved.py").grad, __import__("saved").grad:
    assert slope(x).tolist() == expected
assert gf.eager.value_and_grad(loss)(x)[1].tolist() == expected
assert gf.hessian(loss)(x).tolist() == (2 * np.eye(3)).tolist()
for command in ["show"], ["check"], ["compile", "-o", "other.py"], ["report", "-o", "report.html"]:
    assert cli.main([command[0], "model.py:loss", "--arg", "f64[3]", *command[1:]]) == 0
tracemalloc.start()
assert gf.profile(f, x, seconds=0.01).peak_bytes is None
sys.stderr = sys.stdout
assert cli.main(["cache"]) == cli.main(["show", "model.py:loss", "--arg", "f64[3]", "--backend", "native"]) == 1
"""


def test_the_numpy_back_end_needs_nothing_that_windows_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNDEFAULTENCODING", "1")
    printed = python(LIKE_WINDOWS + ON_WINDOWS, tmp_path, blocked=["scipy"])
    assert printed.count("does not run on Windows") == 2


def test_nothing_private_of_numpy_is_used():
    private = re.compile(r"\b(np|numpy)(\.\w+)*\.(_[^_]|core\b)|^\s*from numpy\S* import (.*[ (])?_", re.MULTILINE)
    files = [path for folder in ("compiler", "runtime", "src/gradfuse") for path in (ROOT / folder).rglob("*.py")]
    assert len(files) > 100
    assert not [(path.name, found[0]) for path in files if (found := private.search(path.read_text("utf-8")))]


def test_the_oldest_scipy_is_the_one_that_the_extra_asks_for():
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["scipy"]
    major, minor = map(int, wanted.removeprefix("scipy>=").split("."))
    assert not any(map(scipy_too_old, [f"{major}.{minor}.0rc1", f"{major}.{minor + 100}.1", f"{major + 1}.0.0.dev0"]))
    assert all(f"{major}.{minor} or newer" in scipy_too_old(old) for old in [f"{major}.{minor - 1}.9", "1.9.3"])


@pytest.mark.parametrize("damage, outcome", [("", "0.25"), ("del special.log_expit", "cannot be traced")])
def test_an_old_scipy_is_named(tmp_path, damage, outcome):
    code = f"""
import warnings, scipy, gradfuse as gf
from scipy import special
scipy.__version__ = "1.7.3"
{damage}
warnings.showwarning = print
try:
    print(gf.grad(lambda x: special.expit(x))(0.0))
except gf.GradfuseError as error:
    print(error)
"""
    printed = python(code, tmp_path)
    assert printed.count("or newer, and this is SciPy 1.7.3") == 1 and outcome in printed
