"""`gf.report`: a function's source, gradient, graph and memory on one page."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.ops.basic import GUARD
from gradfuse.compiler.tracing import program, trees
from gradfuse.runtime import modules, tracebacks
from gradfuse.runtime.compiled import Compiled
from gradfuse.runtime.display import page
from gradfuse.runtime.lazy import Gradient, Lazy
from gradfuse.runtime.tools.subject import compiled_form
from gradfuse.runtime.variant import Variant

_DOT_SUFFIXES = ".dot", ".gv"
_CODE_SUFFIXES = ".py", ".ipynb", ".c", ".npy", ".npz"


def _compiled(fn: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Compiled:
    if isinstance(fn, modules.Loaded) or (isinstance(fn, Compiled) and not isinstance(fn.graph, Graph)):
        raise GradfuseError("a loaded or unpickled function has no graph to report on", "Pass the plain function.")
    if callable(fn) and not args and not isinstance(fn, Compiled):
        raise BadTypeError("a function that is not compiled needs arguments", "Pass arrays or gf.spec after it.")
    if isinstance(fn, Lazy) and "argnums" not in options:  # what a call of it would compile
        fn, options = fn._fn if isinstance(fn, Gradient) else fn, vars(fn._options) | options
    return compiled_form(fn, args, options)


def _variant(compiled: Compiled, args: tuple[Any, ...]) -> Variant:
    """The form that runs for these arguments, which may take another path through the function's decisions."""
    first = compiled._first
    if not args or any(isinstance(leaf, trees.Spec) for leaf in trees.flatten(args)[0]):
        return first
    if len(args) != len(first.parameters):
        wanted = ", ".join(first.parameters)
        raise BadTypeError(f"{first.name} was compiled for the arguments ({wanted})", "Pass all of them, or none.")
    first.module._arguments(*args)
    if not any(node.op is GUARD for node in first.graph.walk()):
        return first
    return compiled._dispatcher(lambda variant, given: (variant, variant.value(given)), None, args, {})[0]


def default_path(fn: object, suffix: str) -> Path:
    name = fn._first.name if isinstance(fn, Compiled) else program.name_of(fn)
    stem = re.sub(r"\W+", "_", name).strip("_")[:50] or "function"
    return Path(f"{stem}_report{suffix}")


def is_dot(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _DOT_SUFFIXES


def _checked(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"path must be a file's name, not {path!r}", 'Write path="report.html".')
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write the report to {target}: it is a folder; name a file in it")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if target.suffix.lower() in _CODE_SUFFIXES or (target.exists() and not target.is_file()):
        raise GradfuseError(f"{target} is no place for a report", "Name an .html file, or a .dot file for the graph.")
    return target


@tracebacks.shortened
def report(
    fn: Callable[..., Any], *args: object, path: str | os.PathLike[str] | None = None, **options: object
) -> Path:
    """Write a self-contained HTML page about a function and its gradient, and return its path.

    `fn` is a compiled function, or a plain one with its arguments (or specs) and `gf.compile`'s options. `path` is
    `<name>_report.html` unless given; one that ends in .dot gets the graph for Graphviz instead.
    """
    target = _checked(default_path(fn, ".html") if path is None else path)
    compiled = _compiled(fn, args, options)
    variant = _variant(compiled, args if compiled is fn else ())
    census = compiled._census if variant is compiled._first else None
    text = page.dot(variant) if is_dot(target) else page.html(variant, compiled._options, census)
    with modules.replacing(target.resolve()) as file:
        file.write(text.encode(errors="backslashreplace"))
    return target
