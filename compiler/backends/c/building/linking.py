"""Kernels that build a module's C and load it. The C file ends with copies of them, out of the reader's way."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from gradfuse.compiler.backends.c.building.blas import link_blas
from gradfuse.compiler.backends.c.building.cache import shared_library
from gradfuse.compiler.backends.c.building.loading import c_digest
from gradfuse.compiler.backends.c.building.quota import cpu_quota
from gradfuse.compiler.ops.ufunc_calls import find_ufunc


def support_mark() -> str:
    return "\n#else\n/* Support code, the same in every module."


def own_text(text: str, name: str) -> tuple[str, int]:
    """What a function is built from, and in how many parts. The first needs nothing of the others."""
    first, mark, others = text.partition(
        "\n\n/* The other functions, each of which is built when it is first called. */"
    )
    if f"\nEXPORTED const Entry gradfuse_{name} = " not in first:
        return text, 1
    support = "\n" + "".join(others.rpartition(support_mark())[1:]) if mark else ""
    return first + support, 1 + first.count("\n#define PART_")


def runtime_text(text: str) -> str:
    return "#if 0" + "".join(text.rpartition(support_mark())[1:])


def runtime_from(path: str) -> ModuleType:
    import importlib.machinery
    import importlib.util

    loader = importlib.machinery.ExtensionFileLoader("gradfuse_runtime", path)
    runtime = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
    loader.exec_module(runtime)
    runtime.set_quota(cpu_quota())
    return runtime


def c_runtime(text: str) -> Any:
    """The extension that calls generated functions. Modules with the same support code share it, and its threads."""
    key = f"gradfuse_runtime_{c_digest(support := runtime_text(text))}"
    if key not in sys.modules:
        with contextlib.ExitStack() as held:
            sys.modules[key] = runtime_from(shared_library(support, ("-DGRADFUSE_RUNTIME",), python=True, held=held))
    return sys.modules[key]


def try_c_runtime(text: str) -> None:
    with contextlib.suppress(OSError, ImportError):
        c_runtime(text)


def linked(runtime: Any, path: str, name: str, how: tuple[Any, ...], blas: bool) -> Any:
    """One function of a library, as a Python callable."""
    pattern, check, constants, callbacks = how
    if blas:
        link_blas(runtime)
    arrays = tuple(np.require(constant, requirements=["C", "A"]) for constant in constants)
    return runtime.function(path, f"gradfuse_{name}", pattern, check, arrays, callbacks, find_ufunc)


def built(text: str, name: str, how: tuple[Any, ...], blas: bool) -> Callable[..., Any]:
    flags = "-Werror=incompatible-pointer-types", "-Werror=int-conversion", "-DGRADFUSE_ONLY"
    beside = threading.Thread(target=try_c_runtime, args=(text,))  # on a new machine, both take a second or so
    beside.start()
    with contextlib.ExitStack() as held:  # after which the library is loaded for as long as its function lives
        try:
            source, parts = own_text(text, name)
            path = shared_library(source, (*flags, f"-DGRADFUSE_ONLY_{name}"), held=held, parts=parts)
        finally:
            beside.join()
        return linked(c_runtime(text), path, name, how, blas)  # type: ignore[no-any-return]
