"""A module's C, built ahead for each width of vector, and the kernels by which a wheel picks one."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from gradfuse.compiler.backends.c.building.cache import shared_library
from gradfuse.compiler.backends.c.building.linking import linked, runtime_from, runtime_text

# What each build may use beyond the architecture's base. Each has all that the one before it has.
_X86_LEVELS = {
    "base": (),
    "avx2": ("sse4.2", "popcnt", "avx", "avx2", "fma", "bmi", "bmi2"),
    "avx512": ("avx512f", "avx512dq", "avx512vl", "avx512bw"),
}
_BASES = {"x86_64": "-march=x86-64", "amd64": "-march=x86-64", "aarch64": "-march=armv8-a", "arm64": "-march=armv8-a"}


def from_wheel(module: dict[str, Any], name: str, how: tuple[Any, ...], blas: bool) -> Any:
    """Load a function, from the build with the widest vectors that this processor has."""
    folder = os.path.join(os.path.dirname(module["__file__"]), "built")
    level = ctypes.CDLL(os.path.join(folder, "processor.so")).level
    level.restype = ctypes.c_char_p
    folder = os.path.join(folder, level().decode())
    if (key := f"{module['__name__']}._runtime") not in sys.modules:
        sys.modules[key] = runtime_from(os.path.join(folder, "runtime.so"))
    return linked(sys.modules[key], os.path.join(folder, "functions.so"), name, how, blas)


def _probe(levels: dict[str, tuple[str, ...]]) -> str:
    """The compiler's own test also asks whether the operating system saves the wide registers."""
    lines = ["__builtin_cpu_init();"] * (len(levels) > 1)
    for level, features in zip(levels, list(levels.values())[1:]):
        lines += [f'if (!__builtin_cpu_supports("{feature}")) return "{level}";' for feature in features]
    lines.append(f'return "{list(levels)[-1]}";')
    return f'__attribute__((visibility("default"))) const char *level(void) {{ {" ".join(lines)} }}\n'


def libraries(text: str) -> dict[str, bytes]:
    """The files of a wheel's `built` folder."""
    base = tuple(filter(None, [_BASES.get(os.uname().machine)]))
    levels = _X86_LEVELS if base == ("-march=x86-64",) else dict(list(_X86_LEVELS.items())[:1])

    def library(source: str, flags: tuple[str, ...], python: bool = False) -> bytes:
        with contextlib.ExitStack() as held:
            return Path(shared_library(source, flags, python, held)).read_bytes()

    files, flags = {"processor.so": library(_probe(levels), base)}, base
    for level, features in levels.items():
        flags += (*(f"-m{feature}" for feature in features), *["-mtune=native"] * (level == "avx2"))
        files[f"{level}/functions.so"] = library(text, flags)
        files[f"{level}/runtime.so"] = library(runtime_text(text), (*flags, "-DGRADFUSE_RUNTIME"), python=True)
    return files
