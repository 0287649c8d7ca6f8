"""Provenance: which line of the user's code a node, or an error, comes from."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dis
import functools
import itertools
import linecache
import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple, TypeGuard

_LIBRARIES = frozenset({"gradfuse", "numpy", "scipy", "pandas", "sympy", "jinja2", "jax", "jaxlib", "torch"})
_OURS = os.path.dirname(__file__) + os.sep  # most frames, and quicker to tell
_STDLIB = os.path.dirname(os.__file__) + os.sep
_PYTHONS_WORK = "gradfuse.compiler.tracing.", "gradfuse.compiler.library.python"
_HOOKS = tuple(
    f"gradfuse.compiler.tracing.{name}"
    for name in ("captured.randomness", "python.exposing", "python.hooks", "python.routing", "python.scopes")
)
_INSTALLED = "-packages" + os.sep
_TRACING_STARTS = "trace_program", "_run"
_NEAR_THE_TOP = 2000  # bytes into a function's code
_LINE_TABLES: dict[int, list[tuple[int, int]]] = {}  # by the id of a long function's code, for as long as that lives


class _Line(NamedTuple):
    file: str
    line: int
    text: str


class Origin(_Line):
    __slots__ = ()

    def __new__(cls, file: str, line: int, text: str, *unused: object) -> Origin:  # older pickles have more fields
        return tuple.__new__(cls, (file, line, text))

    @property
    def label(self) -> str:
        """The place without its folder, so that generated source is the same on every machine."""
        return f"{os.path.basename(self.file)}:{self.line}"


class Within(Origin):
    """A line of an installed package. `outer` is the user's own that led there, and `call` what that line calls."""

    outer: Origin
    call: str


NOWHERE = Origin("", 0, "")
USER = "user"
HOOKS = "_gradfuse_"  # the free variable through which routed code reaches its hooks


@functools.lru_cache(maxsize=4096)
def is_library(module: str, file: str) -> bool:
    """Whether code of this module and file is gradfuse's, NumPy's, SciPy's or Python's rather than the user's."""
    if module.partition(".")[0] in _LIBRARIES or file.startswith("<frozen"):
        return True
    return file.startswith(_STDLIB) and "-packages" not in file


def is_users(function: object) -> TypeGuard[FunctionType]:
    """Whether this is a plain function of the user's."""
    if not isinstance(function, FunctionType):
        return False
    return not is_library(function.__globals__.get("__name__") or "", function.__code__.co_filename)


def is_ours(place: Origin) -> bool:
    return place.file.startswith(_OURS)


def is_staged(module: str, file: str) -> bool:
    """Whether the loops and branches of such code go into the graph: the user's, and those of our own solvers."""
    return not is_library(module, file) or module.startswith("gradfuse.compiler.solvers.")


def is_installed(module: str) -> bool:
    """Whether a module came with a package that was installed. Its functions are traced, but never searched."""
    return _INSTALLED in (getattr(sys.modules.get(module), "__file__", None) or "")


def in_library(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__") or "", frame.f_code.co_filename)


def at(file: str, line: int) -> Origin:
    return Origin(file, line, linecache.getline(file, line).strip())


@functools.lru_cache(maxsize=4096)
def function_at(place: Origin) -> str:
    """The name of the innermost function that a line is in, or ""."""
    lines = linecache.getlines(place.file)[: place.line] if place.text else []
    depth = sys.maxsize
    for line in reversed(lines):
        text = line.lstrip()
        if text and text[0] not in "#)" and len(line) - len(text) < depth:
            if text.startswith("def "):
                return text[4:].partition("(")[0].strip()
            depth = len(line) - len(text)
    return ""


def _line_of(frame: FrameType) -> int:
    """Python finds a line by reading the function's table from the top, which would make a long trace quadratic."""
    if frame.f_lasti < _NEAR_THE_TOP:
        return frame.f_lineno
    code = frame.f_code
    if (table := _LINE_TABLES.get(id(code))) is None:
        table = _LINE_TABLES[id(code)] = list(dis.findlinestarts(code))
        weakref.finalize(code, _LINE_TABLES.pop, id(code))
    return table[bisect.bisect(table, (frame.f_lasti + 1,)) - 1][1] or 0


def users_frame() -> FrameType | None:
    """The innermost frame of the user's code on the stack."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (frame.f_code.co_filename.startswith(_OURS) or in_library(frame)):
        frame = frame.f_back
    return frame


def asking(frame: FrameType | None) -> FrameType | None:
    """The user's frame for which `frame` does Python's own work, through hooks or the standard library, if any."""
    while frame is not None and in_library(frame):
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] in _LIBRARIES and not module.startswith(_HOOKS):
            return None
        frame = frame.f_back
    return frame


def deciding() -> str:
    """Whose code needs a traced value: USER's, that of a library's function by name, or "" for gradfuse's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := frame.f_globals.get("__name__") or "").startswith(_PYTHONS_WORK):
        frame = frame.f_back
    if frame is None or module.startswith("gradfuse."):
        return ""
    is_foreign = module.partition(".")[0] in _LIBRARIES
    return f"{module.partition('._')[0]}.{frame.f_code.co_name}" if is_foreign else USER


def came_installed(frame: FrameType) -> bool:
    file = frame.f_code.co_filename  # which names no folder for Cython's code, or a dataclass's
    return (
        _INSTALLED in (file if file.endswith(".py") else frame.f_globals.get("__file__") or "")
        or file == "<stringsource>"
    )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _written_call(code: CodeType, offset: int) -> str:
    """The function that an instruction calls, as the source spells it; "" if it is no call."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None), (None,) * 4)
    if not first or not last:
        return ""
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
    with contextlib.suppress(SyntaxError, ValueError, IndexError):
        lines[-1] = lines[-1][:end]
        if isinstance(call := ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body, ast.Call):
            return re.sub(r"\(.*\)", "(...)", ast.unparse(call.func))
    return ""


def _placed(steps: Iterator[tuple[FrameType, int, int]]) -> Origin:
    """The innermost line of the user's, from frames with their offsets and lines, the innermost first."""
    frames = []
    for step in steps:
        if step[0].f_code.co_name in _TRACING_STARTS and step[0].f_globals.get("__name__", "").startswith("gradfuse."):
            break
        if not in_library(step[0]):
            frames.append(step)
            if not came_installed(step[0]):
                break
    if not frames:
        return NOWHERE
    inner = at(frames[0][0].f_code.co_filename, frames[0][2])
    # If all were installed, the package of the function that is traced is the user's.
    outermost = frames[-1][0]
    own = (i for i, (frame, *_) in enumerate(frames) if _package(frame) == _package(outermost))
    if not (position := next(own) if came_installed(outermost) else len(frames) - 1):
        return inner
    frame, offset, line = frames[position]
    place = Within(*inner)
    place.outer = at(frame.f_code.co_filename, line)
    place.call = _written_call(frame.f_code, offset) or _package(frames[position - 1][0])
    return place


def of_frame(frame: FrameType | None) -> Origin:
    if frame is None or not came_installed(frame):
        return NOWHERE if frame is None else at(frame.f_code.co_filename, _line_of(frame))
    return _placed((outer, outer.f_lasti, line) for outer, line in traceback.walk_stack(frame))


def called() -> str:
    """The function that the user's innermost line is calling, as it is spelled there."""
    frame = users_frame()
    return _written_call(frame.f_code, frame.f_lasti) if frame else ""


def caller() -> Origin:
    return of_frame(users_frame())


def of_exception(error: BaseException) -> Origin:
    """The innermost line of the user's code that an exception passed through."""
    steps, entry = [], error.__traceback__
    while entry is not None:
        steps.append((entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return _placed(reversed(steps))
