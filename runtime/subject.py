"""What `check`, `report`, `profile` and `diagnose` take: a compiled function, or a plain one with its options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradfuse.compiler import trees
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.runtime.compiled import Compiled, compile


def require_values(args: tuple[Any, ...], task: str) -> None:
    if any(isinstance(leaf, trees.Spec) for leaf in trees.flatten(args)[0]):
        raise BadTypeError(f"{task} needs values, not a gf.spec", "Pass arrays.")


def compiled_form(fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Compiled:
    if not isinstance(fn, Compiled):
        return compile(fn, *args, **options)
    if options:
        raise GradfuseError("a compiled function already has its options", f"Leave out {', '.join(options)}.")
    return fn
