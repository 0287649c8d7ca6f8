"""`gradfuse cache`."""

from __future__ import annotations

import argparse
import os
import stat

from gradfuse.compiler.backends.c.building.cache import cache_bound, cache_entries, cache_folder, trim_cache
from gradfuse.compiler.backends.c.building.toolchain import require_posix

HELP = "show or clear the cache of native builds"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["clear"], help="the same as --clear")
    parser.add_argument("--clear", action="store_true", help="delete every build, and nothing else")


def run(given: argparse.Namespace) -> int:
    require_posix()
    folder = cache_folder()
    if os.path.lexists(folder):
        status = os.lstat(folder)
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(f"{folder} is not a folder of yours, so no build is kept; set GRADFUSE_CACHE_DIR to another")
    entries = cache_entries(folder)
    size = sum(size for _, size, _ in entries)
    if given.clear or given.action:
        trim_cache(folder, bound=-1, age=float("-inf"))  # emptied entries too, and leftovers of any date
        if left := set(entries) & set(cache_entries(folder)):
            raise OSError(f"could not delete {_count(len(left))} from {folder}; check that it can be written to")
        print(f"deleted {_count(len(entries))}, {_bytes(size)}, from {folder}")
    else:
        print(f"folder:  {folder}\nentries: {len(entries)}\nsize:    {_bytes(size)}\nbound:   {_bytes(cache_bound())}")
    return 0


def _count(entries: int) -> str:
    return "1 entry" if entries == 1 else f"{entries} entries"


def _bytes(size: int) -> str:
    return f"{size} bytes" if size < 2**20 else f"{size} bytes ({size / 2**20:.1f} MiB)"
