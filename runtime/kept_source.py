"""Generated source is in `linecache`, for tracebacks. It stays there only while its code can still run."""

from __future__ import annotations

import linecache
import types
import weakref


class _Hold:
    def __init__(self, file: str) -> None:
        _HOLDS[file] = self
        weakref.finalize(self, linecache.cache.pop, file, None)


_HOLDS: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()  # equal sources have one name


def expire_with(module: types.ModuleType) -> None:
    """The hold goes in the globals, since a module's functions and their frames may outlive the module."""
    file = vars(module)["__file__"]
    vars(module)[f"_hold on {file}"] = _HOLDS.get(file) or _Hold(file)
