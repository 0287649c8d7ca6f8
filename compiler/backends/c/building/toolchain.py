"""Finding the system's C compiler and running it. Saved modules get copies of these functions (see `Kernel`)."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig

import numpy as np

from gradfuse.compiler.backends.c.building.processes import run_in
from gradfuse.compiler.backends.c.building.quota import cpu_quota

_LINES_SHOWN = 12  # of a failed compiler's output


def require_posix() -> None:
    if os.name != "posix" or not hasattr(os, "geteuid"):
        raise OSError('backend="native" does not run on Windows. Use WSL, or backend="numpy", which needs no compiler.')


def environment_words(name: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(name, ""))
    except ValueError as error:
        raise OSError(f"{name}={os.environ[name]!r} cannot be split into words ({error}); mend or unset it") from None


def c_compiler() -> list[str]:
    """The command that compiles C, or an empty list if there is none."""
    named = environment_words("CC")
    for program, *arguments in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(program):
            return [os.path.abspath(found), *arguments]
    return []


def no_compiler_message() -> str:
    if environment_words("CC"):
        cause = f"CC={os.environ['CC']!r} names no program that can be run. Mend or unset CC, or install a compiler"
    else:
        cause = "none of cc, gcc and clang is on PATH. Set CC to a compiler, or install one"
    return (
        f'backend="native" needs a C compiler, and {cause}:\n'
        "  Debian, Ubuntu:  sudo apt install gcc python3-dev\n"
        "  Fedora:          sudo dnf install gcc python3-devel\n"
        "  macOS:           xcode-select --install\n"
        "  conda:           conda install -c conda-forge c-compiler\n"
        "  Windows:         not supported; use WSL\n"
        'backend="numpy" needs no compiler.'
    )


def compiler_identity(command: list[str]) -> list[object]:
    """What tells one compiler from another without running it. In `ccache gcc` both programs count."""
    identity: list[object] = [command[1:]]
    for program in filter(None, map(shutil.which, command)):
        status = os.stat(program)
        identity += [os.path.realpath(program), status.st_size, status.st_mtime_ns]
    return identity


def host_identity() -> list[object]:
    """What a build depends on in this machine: the ABIs of C, Python and NumPy, and the CPU's model and features."""
    system = os.uname()
    identity: list[object] = [system.sysname, system.machine, platform.libc_ver()]
    identity += [sys.implementation.cache_tag, sys.abiflags, sys.maxsize, np.__version__]
    fields = ("vendor_id", "cpu", "cpu family", "model", "model name", "flags", "features", "isa")
    fields_on_arm = ("CPU implementer", "CPU part", "Features")
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.partition(":")[0].strip() in fields + fields_on_arm:
                identity.append(line)
            elif line.isspace():  # the first processor stands for all
                return identity
    # Elsewhere NumPy knows the features, and the kernel's version names Apple's chips.
    return [*identity, system.version, np.show_config(mode="dicts").get("SIMD Extensions")]


def compiler_options(flags: tuple[str, ...], python: bool) -> list[str]:
    options = "-O2 -fPIC -shared -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv".split()
    options += ["-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"]
    if not any(flag.startswith("-march=") for flag in flags):
        host = {"x86_64": ["-march=native"], "amd64": ["-march=native"], "aarch64": ["-mcpu=native"]}
        options += host.get(os.uname().machine, [])
    options.append("-lm")
    if python:
        options += {"darwin": ["-undefined", "dynamic_lookup"], "linux": ["-ldl"]}.get(sys.platform, [])
    return [*options, *flags, *environment_words("GRADFUSE_CFLAGS")]


def python_includes() -> list[str]:
    folders = [sysconfig.get_path("include"), sysconfig.get_path("platinclude"), np.get_include()]
    if not os.path.isfile(os.path.join(folders[0], "Python.h")):
        raise OSError(
            f'backend="native" needs the headers of Python, and there is no Python.h in {folders[0]}. Install '
            'python3-dev (Debian, Ubuntu) or python3-devel (Fedora). backend="numpy" needs no headers.'
        )
    return ["-I" + folder for folder in folders]


def share_of(options: list[str], number: int, count: int, parts: int) -> list[str]:
    """The options of one of `count` compilers. The first also builds the function that calls the parts."""
    own = [option for option in options if not (number and option.startswith("-DGRADFUSE_ONLY_"))]
    shares = [f"-DPART_{part}={'' if part % count == number else 'ELSEWHERE'}" for part in range(1, parts)]
    return [*own, "-w", "-DGRADFUSE_IN_PARTS", *shares]


def run_compiler(compiler: list[str], options: list[str], source: bytes, work: str, group: int, parts: int = 1) -> str:
    """Build `source` in `work`, an empty watched folder, and return the library's path."""
    text, library = os.path.join(work, "module.c"), os.path.join(work, "module.so")
    with open(os.open(text, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(source)
    # By a relative name, since `#include __FILE__` fails on a path with a quote in it.
    inputs, status, output = ["module.c"], 0, ""
    if (count := min(parts, os.cpu_count() or 1, cpu_quota() or parts)) > 1:
        inputs = [f"part{i}.o" for i in range(count)]
        commands = [
            [*compiler, "-c", "module.c", "-o", inputs[i], *share_of(options, i, count, parts)] for i in range(count)
        ]
        status, output = run_in(work, group, *commands)
    if status == 0:
        status, output = run_in(work, group, [*compiler, *inputs, "-o", "module.so", *options])
    if status == 0 and os.path.isfile(library):
        return library
    failure = "could not be run" if status in (126, 127) else "built no library"
    outcome = "\n  ".join([f"{failure} (exit status {status})", *output.splitlines()[:_LINES_SHOWN]])
    os.stat(text)  # raises if the cache was cleared meanwhile, which is no fault of the compiler's
    raise OSError(
        f"The C compiler `{shlex.join(compiler)}` {outcome}\n"
        'Set CC to a working gcc or clang and check GRADFUSE_CFLAGS, or use backend="numpy", which needs no compiler.'
    )
