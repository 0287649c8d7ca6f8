"""The disk cache of built libraries. Saved modules get copies of these functions (see `Kernel`).

An entry is one file, `native-<user id>/<key>/<compiler>-<checksum>.so`, so one rename publishes it whole and a hit
lists one tiny folder. Its modification time is its last use. Nothing is locked: a process whose files another has
deleted builds again.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import glob
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time

from gradfuse.compiler.backends.c.building.processes import watched_folder
from gradfuse.compiler.backends.c.building.toolchain import (
    c_compiler,
    compiler_identity,
    compiler_options,
    host_identity,
    no_compiler_message,
    python_includes,
    require_posix,
    run_compiler,
)

_DEFAULT_BOUND = 512 * 2**20
_ABANDONED_SECONDS = 3600  # no live build is this old
_ATTEMPTS = 5
_ENTRIES_PER_BUILD = 256  # that trimming looks at, on average


def shared_library(
    source: str,
    flags: tuple[str, ...] = (),
    python: bool = False,
    held: contextlib.ExitStack | None = None,
    parts: int = 1,
) -> str:
    """The path of a library built from the C text `source`. Raises OSError, with a remedy, if there can be none.

    It is loaded until `held` closes, or else until exit. So long, `dlopen` finds it by this path even if another
    process has evicted the file.
    """
    require_posix()
    if held is None:
        atexit.register((held := contextlib.ExitStack()).close)
    text, options, compiler = source.encode(errors="backslashreplace"), compiler_options(flags, python), c_compiler()
    key = cache_digest([options, python, host_identity()], text)
    maker = cache_digest(compiler_identity(compiler)) if compiler else ""  # with no compiler, any one's build will do
    folder, bound = cache_folder(), cache_bound()
    if path := cached_library(folder, key, maker, held):
        return path
    if not compiler:
        raise OSError(no_compiler_message())
    options += python_includes() if python else []
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):  # another process cleared or trimmed the cache
            folder = writable_cache(folder, key, held)
            with watched_folder(folder, "build-", ".partial") as (work, group):
                path = store_library(
                    run_compiler(compiler, options, text, work, group, parts), folder, key, maker, held
                )
            # Trimming looks at every entry, so in a large cache only a share of the builds do it.
            if int(key, 16) % (1 + len(os.listdir(folder)) // _ENTRIES_PER_BUILD) == 0:
                trim_cache(folder, bound, keep=path)
            return path
    raise OSError(f"Files keep vanishing from {folder} during the build; set GRADFUSE_CACHE_DIR to another folder.")


def cache_digest(facts: object, data: bytes = b"") -> str:
    return hashlib.sha256(ascii(facts).encode() + data).hexdigest()[:32]


def cache_folder() -> str:
    """A subfolder for this user alone, since the folder that was chosen may be shared or hold other things."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    chosen = os.path.expanduser(os.environ.get("GRADFUSE_CACHE_DIR", ""))
    return os.path.join(os.path.abspath(chosen) if chosen else os.path.join(base, "gradfuse"), f"native-{os.geteuid()}")


def cache_bound() -> int:
    text = os.environ.get("GRADFUSE_CACHE_SIZE", "").strip()
    if text and not text.isdecimal():
        raise OSError(f"GRADFUSE_CACHE_SIZE must be a whole number of bytes, such as 100000000, not {text!r}")
    return int(text) if text else _DEFAULT_BOUND


def is_private(path: str) -> bool:
    """Whether this user owns `path` and no other can write to it."""
    status = os.lstat(path)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022 and not stat.S_ISLNK(status.st_mode)


def make_private_folder(path: str) -> None:
    missing = [path]
    while not os.path.lexists(parent := os.path.dirname(missing[-1])):
        missing.append(parent)
    for folder in reversed(missing):  # os.makedirs would give the mode to the last one only
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    status = os.lstat(path)
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{path} is not a folder that this user owns")
    if status.st_mode & 0o077:
        os.chmod(path, status.st_mode & 0o700)


def writable_cache(folder: str, key: str, held: contextlib.ExitStack) -> str:
    """`folder` if a library can be kept there and loaded, or else one that lasts until `held` closes."""
    with contextlib.suppress(OSError):
        if os.path.isabs(folder):  # it begins with ~ for a user without a home
            make_private_folder(folder)
            with contextlib.suppress(FileNotFoundError):  # another process swept the empty folder
                make_private_folder(os.path.join(folder, key))
                tempfile.TemporaryFile(dir=os.path.join(folder, key)).close()
            if os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
                return folder
    return held.enter_context(watched_folder(tempfile.gettempdir(), "gradfuse-"))[0]


def hold_library(path: str, held: contextlib.ExitStack) -> None:
    """Load a library until `held` closes. ctypes itself never unloads one."""
    held.callback(ctypes.pythonapi.dlclose, ctypes.c_void_p(ctypes.CDLL(path)._handle))


def library_checksum(path: str, key: str) -> str:
    with open(path, "rb") as file:
        return cache_digest(key, file.read())


def cached_library(folder: str, key: str, maker: str, held: contextlib.ExitStack) -> str | None:
    """Load an intact entry, and delete the damaged ones on the way."""
    for path, _, _ in cache_entries(folder, key):
        made_by, _, checksum = os.path.basename(path).removesuffix(".so").partition("-")
        with contextlib.suppress(OSError):
            if maker not in ("", made_by) or not (is_private(folder) and is_private(os.path.dirname(path))):
                continue
            if not is_private(path) or library_checksum(path, key) != checksum:
                os.unlink(path)
                continue
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            hold_library(path, held)
            return path
    return None


def store_library(built: str, folder: str, key: str, maker: str, held: contextlib.ExitStack) -> str:
    checksum = library_checksum(built, key)
    path = os.path.join(folder, key, f"{maker}-{checksum}.so")
    make_private_folder(os.path.dirname(path))
    os.chmod(built, 0o700)
    os.replace(built, path)
    try:
        hold_library(path, held)
    except OSError as error:
        os.unlink(path)  # raises FileNotFoundError if eviction was the cause
        raise OSError(
            f"The C compiler built a library that does not load; check CC and GRADFUSE_CFLAGS: {error}"
        ) from None
    return path


def cache_entries(folder: str, key: str = "") -> list[tuple[str, int, int]]:
    """The path, size and time of last use of every entry, or of those for one key, the stalest first."""
    digest, entries = "[0-9a-f]" * 32, []
    for path in glob.glob(os.path.join(glob.escape(folder), key or digest, f"{digest}-{digest}.so")):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            entries.append((path, status.st_size, status.st_mtime_ns))
    return sorted(entries, key=lambda entry: entry[2])


def trim_cache(folder: str, bound: int, keep: str = "", age: float = _ABANDONED_SECONDS) -> None:
    """Evict down to `bound` bytes, and sweep what builds left behind at least `age` seconds ago."""
    entries = cache_entries(folder)
    total = sum(size for _, size, _ in entries)
    occupied = set()
    for path, size, _ in entries:
        if total > bound and path != keep:
            total -= size
            with contextlib.suppress(OSError):
                os.unlink(path)
        else:
            occupied.add(os.path.dirname(path))
    for path in set(glob.glob(os.path.join(glob.escape(folder), "[0-9a-f]" * 32))) - occupied:
        with contextlib.suppress(OSError):
            os.rmdir(path)
    for path in glob.glob(os.path.join(glob.escape(folder), "build-*.partial")):
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(path).st_mtime >= age:
                shutil.rmtree(path)
