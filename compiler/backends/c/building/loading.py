"""Kernels that build a module's C and load it. Saved modules get copies of them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.backends.c.building.blas import link_blas
from gradfuse.compiler.backends.c.building.cache import shared_library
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


def c_digest(text: str) -> str:
    return hashlib.sha256(text.replace("\r\n", "\n").encode()).hexdigest()[:16]


def c_text(module: dict[str, Any], digest: str) -> str | None:
    """The module's C, which gradfuse hands over or which lies beside it; None if it is missing or has changed."""
    try:
        if (text := module.get("_C_SOURCE")) is None:
            with open(os.path.splitext(module["__file__"])[0] + ".c", encoding="utf-8", errors="replace") as file:
                text = file.read()
    except (OSError, KeyError):
        return None
    return text.replace("\r\n", "\n") if c_digest(text) == digest else None


def c_runtime(text: str) -> Any:
    """The extension that calls generated functions. Modules with the same support code share it, and its threads."""
    support = "#if 0" + "".join(text.rpartition(support_mark())[1:])
    key = f"gradfuse_runtime_{c_digest(support)}"
    if key not in sys.modules:
        import importlib.machinery
        import importlib.util

        with contextlib.ExitStack() as held:
            path = shared_library(support, ("-DGRADFUSE_RUNTIME",), python=True, held=held)
            loader = importlib.machinery.ExtensionFileLoader("gradfuse_runtime", path)
            runtime = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
        loader.exec_module(runtime)
        runtime.set_quota(cpu_quota())
        sys.modules[key] = runtime
    return sys.modules[key]


def try_c_runtime(text: str) -> None:
    with contextlib.suppress(OSError, ImportError):
        c_runtime(text)


def c_function(
    module: dict[str, Any],
    name: str,
    pattern: object,
    check: object,
    constants: Any,
    callbacks: object,
    blas: bool = False,
) -> Callable[..., Any]:
    """A stand-in for one of the module's C functions, which builds it when first called and then gives way to it."""

    def build() -> None:
        if (text := module["_C_TEXT"]) is None:
            raise OSError("its .c file is missing, or is not the one that was saved with it")
        flags = (
            "-Werror=incompatible-pointer-types",
            "-Werror=int-conversion",
            "-DGRADFUSE_ONLY",
            f"-DGRADFUSE_ONLY_{name}",
        )
        beside = threading.Thread(target=try_c_runtime, args=(text,))  # on a new machine, both take a second or so
        beside.start()
        with contextlib.ExitStack() as held:  # after which the library is loaded for as long as its function lives
            try:
                source, parts = own_text(text, name)
                path = shared_library(source, flags, held=held, parts=parts)
            finally:
                beside.join()
            runtime = c_runtime(text)
            if blas:
                link_blas(runtime)
            arrays = tuple(np.require(constant, requirements=["C", "A"]) for constant in constants)
            module[f"_c_{name}"] = runtime.function(
                path, f"gradfuse_{name}", pattern, check, arrays, callbacks, find_ufunc
            )

    def first_call(*args: object) -> Any:
        try:
            build()
        except (OSError, ImportError) as error:
            module[f"_c_{name}"] = lambda *args: None
            if not module.get("_WARNED"):
                module["_WARNED"], where = True, module.get("__file__", "this module")
                warnings.warn(f"{where} runs its slower NumPy form: {error}", RuntimeWarning, stacklevel=3)
        return module[f"_c_{name}"](*args)

    vars(first_call)["build"] = build
    return first_call
