"""Writing a compiled function out as plain C, or as a wheel."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import keyword
import os
import platform
import re
import sys
import sysconfig
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gradfuse.compiler.backends.c.building import wheels
from gradfuse.compiler.backends.c.building.toolchain import require_posix
from gradfuse.compiler.backends.numpy.module import Module
from gradfuse.compiler.backends.text import templates
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.versions import OLDEST_NUMPY, OLDEST_SCIPY
from gradfuse.runtime.modules import replacing
from gradfuse.runtime.variant import Variant

_NAME = re.compile(r"[A-Za-z](\w{0,62}[A-Za-z0-9])?", re.ASCII)
_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?", re.ASCII)
_C_HEADERS = "math", "stdlib", "string", "stddef", "stdint", "stdio", "features", "strings", "alloca", "endian"
_REQUIREMENTS = {"numpy": f">={OLDEST_NUMPY},<3", "scipy": f">={OLDEST_SCIPY}", "threadpoolctl": ">=3.5"}
_SEAL = b"/* gradfuse replaces this file only as long as it is unchanged: %s */\n"
_GENERATOR = b"Generator: gradfuse\n"


def _require_name(name: object, taken: Callable[[str], bool], by: str) -> None:
    remedy = 'Use letters, digits and underscores, with a letter first, as in name="catchment".'
    if not isinstance(name, str) or not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise BadTypeError(f"{name!r} is not a valid identifier, so it cannot be the name of an export", remedy)
    if taken(name):
        raise GradfuseError(f"the name {name!r} would hide {by}", "Choose another.")


def _publish(folder: str | os.PathLike[str], files: dict[str, bytes], is_ours: Callable[[bytes], bool]) -> Path:
    """Write all the files or none. Returns the path of the first."""
    new = {Path(folder, name): content for name, content in files.items()}
    for path in new:
        if os.path.lexists(path) and not (path.is_file() and is_ours(path.read_bytes())):
            cause = f"{path} is not a file that gradfuse exported, or it has been changed since"
            raise GradfuseError(cause, "Export under another name, or move that file away.")
    old = {path: path.read_bytes() for path in new if path.exists()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:  # all are written before any is renamed
            for path, content in new.items():
                file = stack.enter_context(replacing(path))
                file.write(content)
                file.flush()
    except BaseException:
        for path in (path for path in new if path.is_file() and path.read_bytes() != old.get(path)):
            if path in old:
                path.write_bytes(old[path])
            else:
                path.unlink()
        raise
    return next(iter(new))


def _sealed(text: bytes) -> bytes:
    return text + _SEAL % hashlib.sha256(text).hexdigest()[:16].encode()


def _is_sealed(content: bytes) -> bool:
    content = content.replace(b"\r\n", b"\n")
    return _sealed(content[: -len(_sealed(b""))]) == content


def export_c(variant: Variant, folder: str | os.PathLike[str], name: str) -> Path:
    _require_name(name, lambda name: name.lower() in _C_HEADERS, "a header of the C library")
    source, header = variant.lowered(lambda passes, bounds: passes.exported(bounds, name))
    files = {f"{name}.c": _sealed(f"{source}\n".encode()), f"{name}.h": _sealed(f"{header}\n".encode())}
    return _publish(folder, files, _is_sealed)


def _tag(is_built: bool) -> str:
    """Where the wheel runs. Its libraries need the C library that they were built with, or a later one."""
    if not is_built:
        return "py3-none-any"
    python, system = f"cp{sysconfig.get_config_var('py_version_nodot')}", sysconfig.get_platform()
    if (libc := platform.libc_ver())[0] == "glibc":
        system = f"manylinux_{libc[1]}_{platform.machine()}"
    elif sys.platform == "darwin":
        system = f"macosx_{platform.mac_ver()[0].partition('.')[0]}_0_{platform.machine()}"
    return f"{python}-{python}{sys.abiflags}-{re.sub('[-.]', '_', system)}"


def _contents(module: Module) -> dict[str, bytes]:
    """The files of the package."""
    files = {"__init__.py": module.source.encode()}
    if module.stored:
        np.savez(constants := io.BytesIO(), **module.stored)
        files["__init__.npz"] = constants.getvalue()
    if module.c_source is not None:
        files |= {f"built/{path}": library for path, library in wheels.libraries(module.c_source).items()}
    return files


def _zipped(files: dict[str, bytes], record: str) -> bytes:
    def row(path: str, content: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        return f"{path},sha256={digest},{len(content)}\n"

    files = files | {record: "".join([*map(row, files, files.values()), f"{record},,\n"]).encode()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, content in files.items():
            member = zipfile.ZipInfo(path)  # with no date, so that equal wheels have equal bytes
            member.external_attr = 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _is_our_wheel(content: bytes) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        return any(_GENERATOR in archive.read(path) for path in archive.namelist() if path.endswith("-info/WHEEL"))
    return False


def export_wheel(variant: Variant, folder: str | os.PathLike[str], name: str, version: str) -> Path:
    hidden = {*sys.stdlib_module_names, *_REQUIREMENTS, "gradfuse", "pip"}
    _require_name(name, lambda name: name in hidden or name.lower() in _REQUIREMENTS, "a module of that name")
    if not isinstance(version, str) or not _VERSION.fullmatch(version):
        raise BadTypeError(f"{version!r} is not a version that pip takes", 'Write version="1.2.0", say.')
    module = variant.lowered(lambda passes, bounds: passes.native(bounds, prebuilt=True).module)
    if module.unsavable:
        raise GradfuseError(f"this function cannot be exported: {module.unsavable[0]}", "Use it in this process.")
    try:
        require_posix()
        files = {f"{name}/{path}": content for path, content in _contents(module).items()}
    except OSError as error:
        raise GradfuseError(str(error), origin=variant.place) from None
    needs = {"numpy", *module.needs, *re.findall(r"^ *(?:import|from) (scipy)\b", module.source, re.MULTILINE)}
    stem, tag = f"{re.sub('_+', '_', name.lower())}-{version}", _tag(module.c_source is not None)
    requirements = [package + _REQUIREMENTS[package] for package in sorted(needs)]
    metadata = templates().get_template("wheel_metadata.j2").render(name=name, version=version, needs=requirements)
    files[f"{stem}.dist-info/METADATA"] = metadata.encode()
    files[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\n%sRoot-Is-Purelib: %s\nTag: %s\n" % (
        _GENERATOR,
        b"true" if module.c_source is None else b"false",
        tag.encode(),
    )
    return _publish(folder, {f"{stem}-{tag}.whl": _zipped(files, f"{stem}.dist-info/RECORD")}, _is_our_wheel)
