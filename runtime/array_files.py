"""Reading .npy and .npz files, with a cause for each way in which one can be bad."""

from __future__ import annotations

import math
import os
import tokenize
import zipfile
import zlib
from typing import IO

from numpy.lib import format as npy

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.origin import NOWHERE

_ZIP = b"PK"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_AGAIN = "Copy or save it again."
_SAVE = "Save numeric arrays with np.save or np.savez."


class BadFileError(GradfuseError):
    """A file that holds no arrays which can be read."""


def read(path: str | os.PathLike[str]) -> Array | dict[str, Array]:
    """An .npy file's array or an .npz file's arrays, in this machine's byte order. No pickle is ever run."""
    try:
        with open(path, "rb") as file:
            zipped = file.read(len(_ZIP)) == _ZIP
            return _members(file) if zipped else _array(file, os.fstat(file.fileno()).st_size, "it")
    except OSError as error:
        raise BadFileError(f"cannot read {path}: {error.strerror or error}", "", NOWHERE) from None
    except BadFileError as error:
        raise BadFileError(f"cannot read {path}: {error.cause}", error.remedy, NOWHERE) from None


def _members(file: IO[bytes]) -> dict[str, Array]:
    if not zipfile.is_zipfile(file):
        raise BadFileError("it is truncated: it starts as an .npz does, but its list of members is missing", _AGAIN)
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    raise BadFileError(f"it is a zip archive but not an .npz, as it holds {member.filename!r}", _SAVE)
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    arrays[name] = _array(stream, member.file_size, f"its member {name!r}")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BadFileError(f"it is damaged: {error}", _AGAIN) from None
    return arrays


def _array(file: IO[bytes], size: int, subject: str) -> Array:
    file.seek(0)
    start = file.read(npy.MAGIC_LEN + 4)
    if not start:
        raise BadFileError(f"{subject} is empty", _AGAIN)
    if start.startswith(_PICKLES):
        raise BadFileError(f"{subject} is a pickle, which is not loaded since it could run code", _SAVE)
    if not npy.MAGIC_PREFIX.startswith(start[: len(npy.MAGIC_PREFIX)]):
        raise BadFileError(f"{subject} is not in NumPy's .npy or .npz format: it starts with {start!r}", _SAVE)
    first = start[len(npy.MAGIC_PREFIX) : npy.MAGIC_LEN - 1] == b"\x01"  # later versions have room for longer headers
    length = start[npy.MAGIC_LEN :][: 2 if first else 4]
    if len(start) < npy.MAGIC_LEN + 4 or size < npy.MAGIC_LEN + len(length) + int.from_bytes(length, "little"):
        raise BadFileError(f"{subject} is truncated: it ends inside its header, after {size} bytes", _AGAIN)
    try:
        file.seek(npy.MAGIC_LEN)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise BadFileError(
                f"{subject} holds pickled Python objects, which are not loaded since they could run code", _SAVE
            )
        if size < (needed := file.tell() + math.prod(shape) * dtype.itemsize):
            raise BadFileError(f"{subject} is truncated: it has {size:,} of its {needed:,} bytes", _AGAIN)
        file.seek(0)
        array = npy.read_array(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise BadFileError(f"{subject} has a damaged header: {error}", _AGAIN) from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)
