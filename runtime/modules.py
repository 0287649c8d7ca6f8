"""Running, saving and loading generated modules."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import re
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from gradfuse.compiler.backends.c.building.linking import support_mark
from gradfuse.compiler.backends.numpy.checks import ArgumentError
from gradfuse.compiler.backends.numpy.module import FORMAT_VERSION, Module
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ops.basic import PathError
from gradfuse.runtime import array_files, tracebacks

_STAMP = re.compile(r"^GRADFUSE_FORMAT = (\d+)\s*$", re.MULTILINE)
_DIGESTS = re.compile(r'^_CONSTANT_\d+ = _STORED\["([0-9a-f]+)"\]', re.MULTILINE)
_MARK = "gradfuse_format"  # the member by which an .npz is known to be a module's, and so safe to replace


def execute(
    source: str, stored: dict[str, Any], live: dict[str, Any], file: str = "", c_source: str | None = None
) -> types.ModuleType:
    if not file:
        file = f"<gradfuse {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    module = types.ModuleType("gradfuse.generated")
    vars(module).update(__file__=file, _STORED=stored, _C_SOURCE=c_source)
    exec(compile(source, file, "exec"), vars(module))
    vars(module).update(live, ArgumentError=ArgumentError, PathError=PathError)
    if "_DEVICE" in vars(module):  # torch.compile would import a module that has a name
        del module.__name__
    return module


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file whole, or not at all."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _read_constants(path: Path) -> dict[str, Any]:
    if not isinstance(arrays := array_files.read(path), dict):
        raise array_files.BadFileError(f"cannot read {path}: it is an .npy file of one array, not an .npz")
    return arrays


def _read_text(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return None


def _write_constants(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as file:
        members: dict[str, Any] = arrays | {_MARK: 1}
        np.savez(file, **members)


def save(module: Module, path: str | os.PathLike[str]) -> None:
    if module.unsavable:
        raise GradfuseError(f"this function cannot be saved: {module.unsavable[0]}", "Use it in this process.")
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {target}: there is no folder {target.parent}")
    constants, old = target.with_suffix(".npz"), {}
    if target.suffix.lower() == ".npz":
        raise GradfuseError(f"{target} is the name of the constants' file", "Save the module as a .py file.")
    with contextlib.suppress(array_files.BadFileError):
        old = _read_constants(constants)
    if module.stored and constants.exists() and _MARK not in old:
        raise GradfuseError(
            f"the module's constants belong in {constants}, but that file holds something else",
            "Save under another name, or move that file away.",
        )
    c_file = target.with_suffix(".c")
    has_c = c_file != target and support_mark() in (_read_text(c_file) or "")
    if module.c_source is not None and (c_file == target or (c_file.exists() and not has_c)):
        raise GradfuseError(
            f"the module's C belongs in {c_file}, but that file holds something else",
            "Save under another name, or move that file away.",
        )
    if module.c_source is not None:  # until the module follows, the old one runs its NumPy form
        with replacing(c_file) as file:
            file.write(module.c_source.encode())
    # Constants are named by their contents, so one file can serve the old module and the new while they change over.
    if module.stored:
        _write_constants(constants, old | module.stored)
    with replacing(target) as file:
        file.write(module.source.encode())
    if has_c and module.c_source is None:
        c_file.unlink()
    if _MARK in old and not module.stored:
        constants.unlink()
    elif module.stored and old.keys() - module.stored.keys() - {_MARK}:
        _write_constants(constants, module.stored)


def _differentiated(module: types.ModuleType, source: str) -> tuple[int | tuple[int, ...] | None, bool]:
    """`argnums` and `has_aux`. A module of an earlier release shows them only in its text."""
    if hasattr(module, "_ARGNUMS"):
        return module._ARGNUMS, module._HAS_AUX
    lines = re.findall(r"^    (\S+): .*?(  \(differentiated\))?$", source.split('\n"""')[0], re.MULTILINE)
    argnums = tuple(i for i, (_, mark) in enumerate(lines) if mark)
    return argnums[0] if len(argnums) == 1 else argnums or None, "(_, _aux), _gradient = " in source


class _Function(functools.partial[Any]):
    """One of a loaded module's functions. Another process cannot import that, so the module is pickled with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (vars(self)["_loaded"], vars(self)["_name"])


class Loaded:
    """A saved module. Calling it gives the value."""

    def __init__(self, source: str, stored: dict[str, Any], file: str, c_source: str | None = None) -> None:
        self.source, self.c_source, self._stored, self._file = source, c_source, stored, file
        module = execute(source, stored, {}, file, c_source)
        self._argnums, self._has_aux = _differentiated(module, source)
        self.value, self.grad, self.value_and_grad, self.forward, self.backward = (
            self._function(module, name) for name in ("value", "grad", "value_and_grad", "forward", "backward")
        )

    def _function(self, module: types.ModuleType, name: str) -> Callable[..., Any]:
        function = _Function(getattr(module, name))
        vars(function).update(_loaded=self, _name=name)
        return functools.update_wrapper(function, function.func, updated=())

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.value(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self.source, self._stored, self._file, self.c_source)

    def __repr__(self) -> str:
        return f"<gradfuse module {self._file}>"


@tracebacks.shortened
def load(path: str | os.PathLike[str]) -> Loaded:
    """Load a module that `save` wrote. It is Python code, so load only what you trust."""
    file = Path(path).absolute()
    source = file.read_text(encoding="utf-8-sig", errors="replace")
    stamp = _STAMP.search(source)
    if stamp is None:
        raise GradfuseError(f"{path} is not a module that gradfuse saved", "Pass the .py file that `save` wrote.")
    if int(stamp[1]) > FORMAT_VERSION:
        raise GradfuseError(
            f"{path} has format {stamp[1]}, and this gradfuse reads up to {FORMAT_VERSION}", "Upgrade gradfuse."
        )
    digests, constants, stored = _DIGESTS.findall(source), file.with_suffix(".npz"), {}
    remedy = "Keep the .py and its .npz together, or save the function again."
    try:
        stored = _read_constants(constants) if digests else {}
    except array_files.BadFileError as error:
        reason = error.cause.removeprefix("cannot read ")
        raise GradfuseError(f"the constants of {path} cannot be read from {reason}", remedy) from None
    if not stored.keys() >= set(digests):
        raise GradfuseError(f"{constants} holds the constants of another module than {path}", remedy)
    try:
        return Loaded(source, stored, str(file), _read_text(file.with_suffix(".c")) if int(stamp[1]) > 1 else None)
    except (SyntaxError, AttributeError) as error:
        raise GradfuseError(f"{path} is damaged: {error}", "Save the function again.") from error
