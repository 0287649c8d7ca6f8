"""Kernels by which a module finds its C. Saved modules get copies of them."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any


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


def from_source(module: dict[str, Any], name: str, how: object, blas: bool) -> Any:
    """Build a function, by the Python in the last comment of its C."""
    if (text := module["_C_TEXT"]) is None:
        raise OSError("its .c file is missing, or is not the one that was saved with it")
    tools: dict[str, Any] = {"__name__": module["__name__"]}
    exec(compile(text.rpartition("\n//#")[2].replace("\n//", "\n"), "<builder>", "exec"), tools)
    return tools["_built"](text, name, how, blas)


def c_function(module: dict[str, Any], make: Callable[..., Any], name: str, *how: object, blas: bool = False) -> Any:
    """A stand-in for one of the module's C functions, which makes it when first called and then gives way to it."""

    def build() -> None:
        module[f"_c_{name}"] = make(module, name, how, blas)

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
