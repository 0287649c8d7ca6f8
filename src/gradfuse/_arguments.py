"""What the command line's words stand for: the user's function, and its arguments."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.tracing import trees
from gradfuse.runtime import array_files

_DTYPE = re.compile(r"([fiuc])(\d+)")
_EXAMPLE_SIZE = 5  # of a named size, where values must be made up
_FORMS = (
    "Give a spec such as 'f64[3]' or 'f32[n,784]', a Python literal such as 0.5 or \"'rbf'\", or an .npy or .npz file."
)


def _error(cause: str, remedy: str = "") -> GradfuseError:
    return GradfuseError(cause, remedy, origin.NOWHERE)


def _module(source: str) -> Any:
    if not source.lower().endswith(".py") and Path(source).name == source:
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source)
    if not path.is_file():
        raise _error(f"there is no file {source}")
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path.absolute()):
        return sys.modules[path.stem]
    # Under its own name if that is free, so that a saved module can import call-backs from it.
    name = path.stem if path.stem not in sys.modules else f"<{path.stem}>"
    # Python itself knows the suffix only in lower case.
    loader = importlib.machinery.SourceFileLoader(name, str(path.absolute())) if path.suffix.lower() == ".py" else None
    found = importlib.util.spec_from_file_location(name, path.absolute(), loader=loader)
    if found is None or found.loader is None:
        raise _error(f"{source} is not a Python file")
    sys.path.insert(0, str(path.absolute().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def resolve(target: str) -> Any:
    """The object that `model.py:name` or `package.module:name` names."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise _error(f"{target!r} does not name a function", "Write model.py:loss or package.module:loss.")
    try:
        module = _module(source)
    except GradfuseError:
        raise
    except Exception as error:
        place = origin.of_exception(error)
        raise GradfuseError(f"importing {source} failed: {type(error).__name__}: {error}", origin=place) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise _error(f"{source} has no {name!r}", f"It defines: {', '.join(own) or 'no functions'}.") from None


def example_arguments(target: str) -> tuple[Any, ...]:
    """A tuple of arguments, or a function that returns one. Anything else is the only argument."""
    found = resolve(target)
    found = found() if callable(found) else found
    return found if type(found) is tuple else (found,)


def _dtype(name: str) -> Any:
    short = _DTYPE.fullmatch(name)
    return f"{short[1]}{int(short[2]) // 8}" if short and int(short[2]) % 8 == 0 else "?" if name == "bool" else name


def _value(node: ast.expr) -> Any:
    """A literal, in which specs may stand for arrays."""
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        shape = [part.id if isinstance(part, ast.Name) else ast.literal_eval(part) for part in parts]
        return trees.spec(shape, _dtype(node.value.id))
    if isinstance(node, ast.Tuple | ast.List):
        return (tuple if isinstance(node, ast.Tuple) else list)(map(_value, node.elts))
    if isinstance(node, ast.Dict):
        return {ast.literal_eval(key or node): _value(item) for key, item in zip(node.keys, node.values)}
    return ast.literal_eval(node)


def parse(text: str) -> Any:
    """One `--arg`."""
    text = text.strip()
    if text.lower().endswith((".npy", ".npz")):
        return array_files.read(text)
    try:
        return _value(
            ast.parse(re.sub(r"\b([fiuc]\d+|bool|float\d+|u?int\d+)\[\s*\]", r"\1[()]", text), mode="eval").body
        )
    except GradfuseError as error:
        raise _error(f"--arg {text!r}: {error.cause}", _FORMS) from error
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise _error(f"--arg {text!r} is not a spec, a literal or an array file", _FORMS) from None


def with_values(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments with seeded random arrays for their specs: floats in (0.25, 1), and integers 0 or 1."""
    rng = np.random.default_rng(0)

    def drawn(leaf: object) -> Any:
        if not isinstance(leaf, trees.Spec):
            return leaf
        shape = [_EXAMPLE_SIZE if isinstance(size, sizes.Size) else size for size in leaf.shape]
        return np.asarray(
            rng.uniform(0.25, 1, shape) if leaf.dtype.kind in "fc" else rng.integers(2, size=shape), leaf.dtype
        )[()]

    return trees.map_leaves(drawn, args)  # type: ignore[no-any-return]
