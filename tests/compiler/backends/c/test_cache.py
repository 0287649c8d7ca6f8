"""The disk cache of native builds. A library is damaged only if another process loaded it, never this one."""

import ctypes
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gradfuse import cli
from gradfuse.compiler.backends.c.building import cache
from gradfuse.compiler.backends.c.building.cache import shared_library
from gradfuse.compiler.backends.numpy.prelude import Prelude

CC = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
pytestmark = pytest.mark.skipif(CC is None, reason="needs a C compiler")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def returning(value):
    return f'__attribute__((visibility("default"))) int answer(void) {{ return {value}; }}\n'


def answer(path):
    return ctypes.CDLL(path).answer()


class Site:
    """A cache folder, a compiler that counts its runs, and the kernels as a saved module has them."""

    def __init__(self, path):
        self.root, self.compiler, self.log = path / 'the "user\'s" [cache] $HOME', path / "my cc", path / "runs"
        self.script = path / "saved.py"
        self.log.touch()
        self.wrap()
        prelude = Prelude()
        name = prelude.function(shared_library)
        standard, others = prelude.import_lines()
        assert not others
        lines = ["import sys", "sys.modules['gradfuse'] = None", "import numpy as np"]
        lines += [f"import {module}" for module in standard] + list(prelude.kernels.values())
        lines += [f"for source in sys.argv[1:]: print(ctypes.CDLL({name}(source)).answer())"]
        self.script.write_text("\n".join(lines))

    def wrap(self, after=""):
        self.compiler.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(self.log))}\n{CC} "$@" || exit\n{after}\n')
        self.compiler.chmod(0o700)

    def runs(self):
        return len(self.log.read_text())

    def files(self):
        return sorted(path for path in self.root.rglob("*") if path.is_file())

    def start(self, *values):
        return subprocess.Popen(
            [sys.executable, self.script, *map(returning, values)],
            stdout=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
        )

    def answers(self, process):
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return [int(word) for word in output.split()]


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("GRADFUSE_CACHE_DIR", str(site.root))
    monkeypatch.setenv("CC", shlex.quote(str(site.compiler)))
    monkeypatch.delenv("GRADFUSE_CACHE_SIZE", raising=False)
    monkeypatch.delenv("GRADFUSE_CFLAGS", raising=False)
    return site


def test_a_saved_copy_shares_the_cache_and_a_warm_start_runs_nothing(site, monkeypatch):
    assert site.answers(site.start(7, 7)) == [7, 7]
    monkeypatch.delattr(os, "posix_spawn")
    assert answer(shared_library(returning(7))) == 7
    assert site.runs() == 1


def test_a_source_can_include_itself_and_the_headers_of_python_and_numpy(site):
    source = "#ifndef AGAIN\n#define AGAIN\n#include <Python.h>\n#include <numpy/npy_common.h>\n#include __FILE__\n"
    source += "#else\n" + returning("PY_MINOR_VERSION + sizeof(npy_int16)") + "#endif\n"
    assert answer(shared_library(source, python=True)) == sys.version_info.minor + 2


def test_whatever_changes_the_build_changes_the_entry(site, monkeypatch):
    source = returning("N")
    assert answer(shared_library(source, ("-DN=1",))) == 1
    assert answer(shared_library(source, ("-DN=2",))) == 2
    monkeypatch.setenv("GRADFUSE_CFLAGS", "-UN '-DN=1 + 2'")
    assert answer(shared_library(source, ("-DN=2",))) == 3
    site.wrap("# upgraded")
    shared_library(source, ("-DN=2",))
    monkeypatch.setattr(np, "__version__", "3.0.0")
    shared_library(source, ("-DN=2",))
    assert site.runs() == len(site.files()) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_key_follows_the_features_of_the_cpu_but_not_its_clock(tmp_path, monkeypatch):
    def identity(clock, flags):
        (tmp_path / "cpu").write_text(f"model name\t: Z\ncpu MHz\t\t: {clock}\nflags\t\t: {flags}\n\n")
        monkeypatch.setitem(cache.host_identity.__globals__, "open", lambda *_, **__: (tmp_path / "cpu").open())
        return cache.host_identity()

    assert identity(800, "avx2") == identity(3000, "avx2") != identity(3000, "avx2 avx512f")


def test_a_warm_cache_outlives_its_compiler(site, monkeypatch):
    path = shared_library(returning(1))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert shared_library(returning(1)) == path
    with pytest.raises(OSError, match="none of cc, gcc and clang") as caught:
        shared_library(returning(2))
    for remedy in ["apt install", "dnf install", "xcode-select", "conda install", "WSL", 'backend="numpy"']:
        assert remedy in str(caught.value)


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("CC", "no-such-cc -m64", "(?s)CC='no-such-cc -m64' names no program.*apt install"),
        ("CC", "false", r"(?s)built no library \(exit status 1\).*Set CC"),
        ("CC", "true", r"built no library \(exit status 0\)"),
        ("CC", "'cc", "CC=.* cannot be split"),
        ("CC", "sh -c 'echo junk > module.so'", "does not load"),
        ("GRADFUSE_CFLAGS", "--no-such-flag", "(?s)no-such-flag.*GRADFUSE_CFLAGS"),
        ("GRADFUSE_CACHE_SIZE", "-1", "whole number of bytes"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_file(site, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(OSError, match=message):
        shared_library(returning(1))
    assert not site.files()


def test_other_failures_say_what_is_wrong(site, monkeypatch, tmp_path):
    with pytest.raises(OSError, match="complaint 0") as caught:
        shared_library("".join(f"#error complaint {i}\n" for i in range(100)))
    assert len(str(caught.value).splitlines()) < 20
    site.compiler.write_text("#!/no/such/shell\n")
    with pytest.raises(OSError, match="could not be run"):
        shared_library(returning(1))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(OSError, match="no Python.h.*python3-dev"):
        shared_library(returning(1), python=True)


def test_damaged_entries_are_rebuilt(site):
    values = list(range(5))
    site.answers(site.start(*values))
    paths = site.files()
    data = [path.read_bytes() for path in paths]
    flipped = bytearray(data[3])
    flipped[len(flipped) // 2] ^= 1
    for path, damaged in zip(paths, [data[0][:1000], b"", b"x" * len(data[2]), flipped, data[0]], strict=True):
        path.write_bytes(damaged)
    assert [answer(shared_library(returning(value))) for value in values] == values
    assert site.runs() == 10 and len(site.files()) == 5


@pytest.mark.parametrize("bound", ["", "0"])
def test_processes_and_threads_build_at_once(site, monkeypatch, bound):
    monkeypatch.setenv("GRADFUSE_CACHE_SIZE", bound)
    processes = [site.start(1, 2, 3) for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: answer(shared_library(returning(n))), [1, 1, 2, 3])) == [1, 1, 2, 3]
    assert [site.answers(process) for process in processes] == [[1, 2, 3]] * 3
    assert len(site.files()) <= (1 if bound else 3)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("usable", [True, False], ids=["cache", "temporary"])
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_kill_in_mid_write_leaves_no_process_and_no_file(site, tmp_path, monkeypatch, sent, usable):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    if not usable:
        monkeypatch.setenv("GRADFUSE_CACHE_DIR", str(site.log))
    os.mkfifo(pipe := tmp_path / "alive")  # open for as long as the compiler, or its stubborn child, lives
    site.wrap(f"exec 3> {shlex.quote(str(pipe))}; (trap '' TERM; echo half > module.so; echo >&3; sleep 200) & wait")
    with site.start(4) as process, pipe.open("rb", buffering=0) as alive:
        assert alive.read(1)
        process.send_signal(sent)
        assert process.wait(timeout=120) == -sent
        assert select.select([alive], [], [], 60)[0] and not alive.read(1)
    assert not site.files() and not list(site.root.glob("*/*.partial"))
    assert eventually(lambda: not os.listdir(temporary))


def test_what_a_power_cut_leaves_is_swept_once_old(site):
    (leftover := Path(shared_library(returning(3))).parents[1] / "build-cut.partial").mkdir()
    (leftover / "module.so").write_text("half")
    assert answer(shared_library(returning(4))) == 4
    assert leftover.exists()  # it could be a build in progress
    os.utime(leftover, (0, 0))
    shared_library(returning(5))
    assert not leftover.exists() and len(site.files()) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_build_holds_up_neither_process(site, tmp_path):
    once, go = tmp_path / "once", tmp_path / "go"
    site.wrap(f"if mkdir '{once}' 2> /dev/null; then until [ -e '{go}' ]; do sleep 0.01; done; fi")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(shared_library, returning(1))
        assert eventually(once.exists)
        if not (child := os.fork()):
            try:
                if answer(shared_library(returning(2))) == 2:
                    go.touch()
                    time.sleep(200)
            finally:
                os._exit(1)
        try:
            assert answer(building.result(timeout=60)) == 1
        finally:
            go.touch()
            os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL and len(site.files()) == 2


def test_a_large_cache_is_trimmed_by_a_share_of_the_builds(site, monkeypatch):
    monkeypatch.setattr(cache, "_ENTRIES_PER_BUILD", 2)
    monkeypatch.setattr(cache, "trim_cache", lambda *args, **kwargs: trimmed.append(args))
    trimmed, folder = [], Path(cache.cache_folder())
    for number in range(2000):
        (folder / f"{number:032x}").mkdir(parents=True)
    assert [answer(shared_library(returning(value))) for value in range(3)] == [0, 1, 2] and len(trimmed) < 3


def test_a_build_survives_the_cache_being_deleted_under_it(site, tmp_path):
    once = shlex.quote(str(tmp_path / "deleted"))
    site.wrap(f"if mkdir {once} 2> /dev/null; then rm -r {shlex.quote(str(site.root))}; fi")
    assert answer(shared_library(returning(6))) == 6
    assert site.runs() == 2


def test_the_least_recently_used_go_first(site, monkeypatch):
    first, second = shared_library(returning(1)), shared_library(returning(2))
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    shared_library(returning(1))
    monkeypatch.setenv("GRADFUSE_CACHE_SIZE", str(os.path.getsize(first) * 5 // 2))
    third = shared_library(returning(3))
    assert set(site.files()) == {Path(first), Path(third)}
    assert answer(second) == 2  # evicted between the return and the caller's dlopen
    monkeypatch.setenv("GRADFUSE_CACHE_SIZE", "1")
    fourth = shared_library(returning(4))
    assert site.files() == [Path(fourth)] and len(os.listdir(cache.cache_folder())) == 1


def test_everything_is_private_whatever_the_umask(site, monkeypatch):
    monkeypatch.setenv("GRADFUSE_CACHE_DIR", str(site.root / "a" / "b"))
    before = os.umask(0)
    try:
        shared_library(returning(1))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in [site.root, *site.root.rglob("*")]} == {0o700}


@pytest.mark.parametrize("level", [0, 1, 2], ids=["file", "key", "folder"])
@pytest.mark.parametrize("change", ["loosened", pytest.param("given away", marks=needs_root)])
def test_what_another_user_could_have_written_is_not_loaded(site, level, change):
    path = Path(shared_library(returning(1)))
    exposed = [path, *path.parents][level]
    if change == "loosened":
        exposed.chmod(0o770)
    else:
        os.chown(exposed, 12345, -1)
    path = Path(shared_library(returning(1)))
    assert site.runs() == 2
    for part in [path, *path.parents[:2]]:
        assert part.stat().st_uid == os.geteuid() and not part.stat().st_mode & 0o077


def test_a_shared_folder_is_used_and_left_as_it_is(site):
    site.root.mkdir()
    site.root.chmod(0o1777)
    assert shared_library(returning(1)) == shared_library(returning(1))
    assert site.runs() == 1 and site.root.stat().st_mode & 0o7777 == 0o1777


def test_without_a_usable_folder_a_temporary_one_serves_until_exit(site, monkeypatch, tmp_path):
    site.root.write_text("a file")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    assert site.answers(site.start(8)) == [8]
    assert not os.listdir(tmp_path / "tmp") and site.root.read_text() == "a file"


def test_the_default_folder_is_the_platforms(monkeypatch):
    monkeypatch.delenv("GRADFUSE_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/u")
    for platform, xdg, parent in [
        ("linux", "/xdg", "/xdg/gradfuse"),
        ("linux", "relative", "/home/u/.cache/gradfuse"),
        ("darwin", "", "/home/u/Library/Caches/gradfuse"),
    ]:
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert os.path.dirname(cache.cache_folder()) == parent


@pytest.mark.parametrize("clear", ["--clear", "clear"])
def test_the_command_shows_and_clears_only_the_caches_own_files(site, capsys, clear):
    assert cli.main(["cache", clear]) == cli.main(["cache"]) == 0
    assert "entries: 0" in capsys.readouterr().out and not site.root.exists()
    paths = [Path(shared_library(returning(value))) for value in (1, 2)]
    folder = paths[0].parents[1]
    mine = sorted([site.root / "mine.so", folder / "module.c", paths[0].with_name("notes.so")])
    for path in mine:
        path.write_text("mine")
    (folder / "build-killed.partial").mkdir()
    (folder / "build-killed.partial" / "module.c").touch()
    assert cli.main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"folder:  {folder}",
        "entries: 2",
        f"size:    {sum(path.stat().st_size for path in paths)} bytes",
        "bound:   536870912 bytes (512.0 MiB)",
    ]
    assert cli.main(["cache", clear]) == 0
    assert "deleted 2 entries" in capsys.readouterr().out
    assert site.files() == mine


def test_the_command_does_not_follow_a_link_in_place_of_the_folder(site, capsys, tmp_path):
    shared_library(returning(1))
    folder = Path(cache.cache_folder())
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert cli.main(["cache", "--clear"]) == 1
    assert "not a folder of yours" in capsys.readouterr().err
    assert list((tmp_path / "elsewhere").rglob("*.so"))
