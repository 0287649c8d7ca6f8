"""What `check`, `report`, `profile` and `diagnose` share. Each takes a compiled function, or a plain one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ops.syntax import printable
from gradfuse.compiler.tracing import foreign_arrays, trees
from gradfuse.runtime.compiled import Compiled, compile
from gradfuse.runtime.modules import Loaded
from gradfuse.runtime.variant import Options, Variant


def require_values(args: tuple[Any, ...], task: str) -> None:
    if any(isinstance(leaf, trees.Spec) for leaf in trees.flatten(args)[0]):
        raise BadTypeError(f"{task} needs values, not a gf.spec", "Pass arrays.")


def compiled_form(fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Compiled:
    if isinstance(fn, Loaded):
        raise BadTypeError("a saved module has no trace to look into", "Pass the function that it was compiled from.")
    if not isinstance(fn, Compiled):
        return compile(fn, *args, **options)
    if options:
        raise GradfuseError("a compiled function already has its options", f"Leave out {', '.join(options)}.")
    return fn


def unit_cotangent(result: Any, has_aux: bool) -> Any:
    """The cotangent that gives the gradient of the sum of a result's elements."""
    return trees.map_leaves(np.ones_like, foreign_arrays.converted(result[0] if has_aux else result))


def _run(variant: Variant, options: Options, args: tuple[Any, ...]) -> tuple[Variant, Any, Any]:
    module = variant.module
    if options.argnums is None:
        return variant, module.value(*args), None
    if not variant.no_gradient:
        result, gradient = module.value_and_grad(*args)
        return variant, result, gradient
    result, saved = module.forward(*args)
    return variant, result, module.backward(saved, unit_cotangent(result, options.has_aux))


def run_once(compiled: Compiled, args: tuple[Any, ...]) -> tuple[Variant, Any, Any]:
    """The variant for the path that these arguments take, its result, and the gradient of that result's sum."""
    variant, *results = compiled._dispatcher(lambda path, given: _run(path, compiled._options, given), None, args, {})
    result, gradient = foreign_arrays.converted(results)
    return variant, result, gradient


def aligned(table: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """A table's lines. The columns in `right` are aligned on that side."""
    table = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table)]
    pads = [str.rjust if i in right else str.ljust for i in range(len(widths))]
    return ["  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths)).rstrip() for row in table]
