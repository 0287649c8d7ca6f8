"""What a module needs above its functions: imports, copies of kernels, constants and messages."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.backends import wrapping
from gradfuse.compiler.ir import Type
from gradfuse.compiler.library.foreign import import_path
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import Data

_INLINE_ELEMENTS = 16  # larger constants go in the .npz


def is_kernel(value: Any) -> bool:
    return isinstance(inspect.unwrap(value), types.FunctionType) and str(value.__module__).startswith("gradfuse.")


@functools.cache
def kernel_source(kernel: Any) -> tuple[str, tuple[Any, ...]]:
    """A kernel's text without annotations, and the modules and other kernels that it uses."""
    text, scope = inspect.getsource(kernel), inspect.unwrap(kernel).__globals__
    tree, raw = ast.parse(text), text.encode()
    starts = [0]
    for line in raw.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))

    def span(node: Any) -> tuple[int, int]:
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    edits: list[tuple[int, int, str]] = []
    uses = []
    local = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local |= {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
    stack: list[Any] = [tree]
    while stack:
        node = stack.pop()
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None:
            start, end = span(annotation)
            if isinstance(node, ast.arg) and raw[end : end + 3] == b" = ":
                edits.append((start - 2, end + 3, "="))
            else:
                edits.append((start - len(" -> " if isinstance(node, ast.FunctionDef) else ": "), end, ""))
        if isinstance(node, ast.Name) and node.id in scope and node.id not in local:
            value = scope[node.id]
            if callable(value) and is_kernel(value):
                edits.append((*span(node), kernel_name(value)))
            elif isinstance(value, int | float):
                edits.append((*span(node), syntax.operand(syntax.number(value))))
            uses.append(value)
        stack += [child for child in ast.iter_child_nodes(node) if child is not annotation]
    for start, end, replacement in sorted(edits, reverse=True):
        raw = raw[:start] + replacement.encode() + raw[end:]
    lines = [line.partition("  # type: ignore")[0].partition("  # noqa")[0] for line in raw.decode().splitlines()]
    text = "\n".join(lines).replace(f"def {kernel.__name__}(", f"def {kernel_name(kernel)}(", 1)
    return _within_limit(text), tuple(uses)


def _within_limit(text: str) -> str:
    """Renaming lengthens a line, and so does the mark of a comment in C."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)) if max(map(len, lines)) > wrapping.LONGEST_LINE - 2 else ():
        if isinstance(node, ast.stmt) and node.lineno == node.end_lineno:
            lines[node.lineno - 1] = "\n".join(line[2:] for line in wrapping.python(f"  {lines[node.lineno - 1]}"))
    return "\n".join(lines)


def imported(module: str, name: str) -> Any:
    """One of the user's functions, imported when it is first called."""
    return lambda *a, **k: functools.reduce(getattr, name.split("."), importlib.import_module(module))(*a, **k)  # type: ignore[operator]


def kernel_name(kernel: Any) -> str:
    return "_" + str(kernel.__name__).lstrip("_")


class Prelude:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.kernels: dict[str, str] = {}
        self.definitions: list[str] = []
        self.stored: dict[str, Any] = {}  # the arrays of the .npz, by a digest of their contents
        self.live: dict[str, Any] = {}  # the objects that replace their stand-ins, in the process that compiled
        self.unsavable: list[str] = []  # why the module cannot run in another process
        self._named: dict[Any, str] = {}
        self._counts: dict[str, int] = {}

    def function(self, function: Callable[..., Any]) -> str:
        if function not in self._named:
            if is_kernel(function):
                self._named[function] = kernel_name(function)
                self._copy(function)
            elif (path := import_path(function)) is None:
                self._named[function] = self._users_function(function)
            else:
                self.imports.update([path[0]] if not path[0].startswith("numpy") else [])
                self._named[function] = ".".join(path).replace("numpy", "np", 1)
        return self._named[function]

    def _users_function(self, function: object) -> str:
        module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
        try:
            found = functools.reduce(getattr, name.split("."), sys.modules.get(module))
        except AttributeError:
            found = None
        if found is not function or module == "__main__":
            self.unsavable.append(
                f"it calls back {name or type(function).__name__}, which another process could not import by name; "
                "define that at the top level of a module other than the main script"
            )
        text = syntax.call(self.function(imported), syntax.string(module), syntax.string(name))
        return self.stand_in("FUNCTION", function, text)

    def _copy(self, kernel: object) -> None:
        text, uses = kernel_source(kernel)
        if self.kernels.setdefault(kernel_name(kernel), text) != text:
            raise AssertionError(f"two kernels are called {kernel_name(kernel)}")
        for value in uses:
            if isinstance(value, types.ModuleType) and value is not np:
                self.imports.add(value.__name__)
            elif callable(value) and is_kernel(value):
                self.function(value)

    def define(self, stem: str, key: object, text: Callable[[], str]) -> str:
        """A name at the top of the module for the value of `text()`, the same for the same key."""
        if (stem, key) not in self._named:
            number = self._counts[stem] = self._counts.get(stem, 0) + 1
            self._named[stem, key] = name = f"_{stem}_{number}"
            self.definitions.append(f"{name} = {text()}")
        return self._named[stem, key]

    def constant(self, data: Data) -> str:
        array = data.array

        def nested(part: Any) -> str:
            return f"[{', '.join(map(nested, part))}]" if part.ndim else syntax.number(part)

        def text() -> str:
            dtype = syntax.dtype_name(array.dtype)
            if not array.size:
                return f"np.zeros({array.shape}, {dtype})"
            if array.size <= _INLINE_ELEMENTS:
                return f"np.array({nested(array)}, {dtype})"
            digest = hashlib.sha256(repr(data.key[:2]).encode() + data.key[2]).hexdigest()[:16]
            self.stored[digest] = array
            return f'_STORED["{digest}"]  # {Type(array.shape, array.dtype)}'

        return self.define("CONSTANT", data, text)

    def dtype(self, dtype: np.dtype[Any]) -> str:
        """A dtype object made once, which compares faster than a scalar type does."""
        name = f"_{dtype.name.upper()}"
        if self._named.setdefault(name, "") == "":
            self._named[name] = name
            self.definitions.append(f'{name} = np.dtype("{dtype.name}")')
        return name

    def message(self, text: str) -> str:
        return self.define("MESSAGE", text, lambda: syntax.string(text))

    def stand_in(self, stem: str, value: object, text: str) -> str:
        """A name for one of the user's objects. A saved module, which does not have it, uses `text`."""
        name = self.define(stem, id(value), lambda: text)
        self.live[name] = value
        return name

    def import_lines(self) -> tuple[list[str], list[str]]:
        """The standard library's modules, and the others."""
        ordered = sorted(self.imports)
        standard = [name for name in ordered if name.partition(".")[0] in sys.stdlib_module_names]
        return standard, [name for name in ordered if name not in standard]
