"""`gf.vmap` inside the current trace: which axes are mapped, and the function's call on one row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff.batching import batch, each_row, for_all, stacked
from gradfuse.compiler.autodiff.closures import apart, rolled, tidy
from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, Node, sizes
from gradfuse.compiler.ir.types import AxisLike
from gradfuse.compiler.ops.basic import GUARD, INPUT, PathError
from gradfuse.compiler.ops.indexing import SLICE, WHOLE
from gradfuse.compiler.ops.rows import varies
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer


def _is_axis(axes: AxisLike) -> bool:
    return axes is None or (isinstance(axes, int | np.integer) and not isinstance(axes, bool))


def require_axes(axes: AxisLike, option: str) -> None:
    if _is_axis(axes):
        return
    if (found := trees.entries(axes)) is None:
        raise BadTypeError(f"{option} holds {axes!r}, which is no axis", "Give ints and None, nested like the values.")
    for item in found[2]:
        require_axes(item, option)


def _axes_of_leaves(axes: Any, tree: trees.Tree, path: str, option: str) -> list[int | None]:
    """An axis for each leaf. One axis stands for all the leaves below it."""
    if _is_axis(axes):
        return [axes] * len(tree.paths())
    _, keys, items = trees.entries(axes) or ("", (), [])
    by_key = dict(zip(tree.keys, items) if tree.kind == "namedtuple" and type(axes) is tuple else zip(keys, items))
    if tree.kind in ("leaf", "static") or len(keys) != len(tree.keys) or set(by_key) != set(tree.keys):
        raise BadTypeError(
            f"{option} has {axes!r} for {path}, which is not nested like that", "Give one axis, or match it."
        )
    steps = ((by_key[key], child, path + trees.step_to(tree.kind, key)) for key, child in zip(tree.keys, tree.children))
    return [axis for step in steps for axis in _axes_of_leaves(*step, option)]


def input_axes(fn: object, args: Sequence[Any], kwargs: dict[str, Any], in_axes: Any) -> list[tuple[str, int | None]]:
    """The path and the mapped axis of each leaf. As in JAX, an array that is passed by keyword has its first."""
    if not _is_axis(in_axes) and (not isinstance(in_axes, tuple | list) or len(in_axes) != len(args)):
        raise BadTypeError(
            f"in_axes={in_axes!r} does not fit {len(args)} positional argument{'s' * (len(args) != 1)}",
            "Give one axis for all, or a tuple with an entry for each; None leaves an argument whole.",
        )
    found: list[tuple[str, int | None]] = []
    for i, (name, arg) in enumerate(zip(program.argument_names(fn, len(args)), args)):
        tree = trees.flatten(arg)[1]
        axes = _axes_of_leaves(in_axes if _is_axis(in_axes) else in_axes[i], tree, name, "in_axes")
        found += zip(tree.paths(name), axes)
    for name, arg in kwargs.items():
        leaves, tree = trees.flatten(arg)
        found += [(path, 0 if np.ndim(leaf) else None) for path, leaf in zip(tree.paths(name), leaves)]
    return found


def _mapped(leaves: list[Any], axes: list[tuple[str, int | None]]) -> dict[int, Node]:
    """The leaves that are mapped, by position, with that axis first."""
    found: dict[int, Node] = {}
    for i, (leaf, (path, axis)) in enumerate(zip(leaves, axes)):
        if axis is None:
            continue
        array = asarray(leaf)
        if not -array.ndim <= axis < array.ndim:
            raise ShapeError(
                f"gf.vmap cannot map axis {axis} of {path}, which has shape {array.shape}",
                "Pass an array with that axis, or give it None in in_axes.",
            )
        found[i] = np.moveaxis(array, axis, 0).node if axis else array.node
        first = next(iter(found))
        if not sizes.agree(found[first].shape[0], array.shape[axis]):
            raise ShapeError(
                f"gf.vmap has {found[first].shape[0]} rows in {axes[first][0]}, but {array.shape[axis]} in {path}",
                "Give an argument that all rows share None in in_axes.",
            )
    if not found:
        raise BadTypeError("gf.vmap has no array to map over", "Give at least one an axis in in_axes.")
    return found


def _private(leaf: object) -> Any:
    """Each row has its own copy of a shared argument, so that writing to it changes no other."""
    return leaf.copy("K") if isinstance(leaf, Tracer | np.ndarray) and leaf.ndim else leaf


def vmap(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], in_axes: object, out_axes: object) -> Any:
    trace, place, example = current(), program.place_of(fn), (tuple(args), kwargs)
    leaves, tree = trees.flatten(example)
    leaves = list(map(hooks.use, leaves))
    mapped = _mapped(leaves, input_axes(fn, args, kwargs, in_axes))
    arrays = list(mapped.values())
    size, forms = arrays[0].shape[0], []

    def on_row(nodes: Sequence[Node]) -> list[Node]:
        rows = dict(zip(mapped, nodes))
        with contextlib.nullcontext() if trace.eager else trace.in_step():
            given = (trace.wrap(rows[i]) if i in rows else _private(leaf) for i, leaf in enumerate(leaves))
            results, form = trees.flatten(program.call_routed(fn, *tree.build(given, example=example)), numbers=True)
            forms.append(form)
            return [trace.lift(hooks.use(leaf)).node for leaf in results]

    if trace.eager:
        rows = [on_row(row) for row in each_row(arrays, size)]
        if any(form != forms[0] for form in forms):
            raise BadTypeError("under gf.vmap, the result is nested differently from row to row", "", place)
        ones, outputs = rows[0], stacked(rows, size)
        for i, axis in enumerate(_axes_of_leaves(out_axes, forms[0], "the result", "out_axes")):
            if axis is None and all(np.array_equal(trace.values[row[i]], trace.values[ones[i]], True) for row in rows):
                outputs[i] = ones[i]
    else:
        ones, outputs = _batched(on_row, arrays, size)
    axes = _axes_of_leaves(out_axes, forms[-1], "the result", "out_axes")
    placed = zip(outputs, ones, axes, forms[-1].paths("the result"))
    return forms[-1].build(_placed(*item, size) for item in placed)


def _batched(
    on_row: Callable[[Sequence[Node]], list[Node]], arrays: list[Node], size: sizes.Dim
) -> tuple[list[Node], list[Node]]:
    """The results for one row, and for all. Python decides by the first row, and each call checks that all agree."""
    trace, whole = current(), Recording()
    firsts = [SLICE.node(x, index=(0, *[WHOLE] * (x.ndim - 1))) for x in arrays]

    def attempt(examples: bool) -> tuple[list[Node], list[Node]]:
        recording = Recording()
        own = [INPUT.like(row, x.name) if examples else trace.input(row.type) for row, x in zip(firsts, arrays)]
        closure = rolled(recording, own, on_row(own)).after(tidy)
        return list(closure.graph.outputs), apart(
            lambda: batch(closure.graph, [*arrays, *closure.captures], size)
        ).inline()

    found = attempt(examples=size != 0)
    if (broken := next(filter(_fails, whole.pinned), None)) is None:
        return found
    whole.abandon()
    with contextlib.suppress(GradfuseError):  # some functions are called for each row if they cannot decide
        return attempt(examples=False)
    whole.abandon()
    raise GradfuseError(
        "the rows of a gf.vmap decide this line differently, and the function is traced once for all of them",
        "Use np.where in place of the decision, or a plain loop over the rows.",
        broken.origin,
    )


def _fails(guard: Node) -> bool:
    inside = (node for body in guard.bodies for node in body.walk())
    decides = guard.op is GUARD or any(node.op is GUARD and "by" in node.params for node in inside)
    try:  # a loop is run only for a decision of Python's: it may be long, and what it raises is for the call
        if decides and current().has_example(guard):
            current().example(guard)
    except PathError:
        return True
    return False


def _placed(output: Node, one: Node, axis: int | None, path: str, size: sizes.Dim) -> Any:
    if axis is None:
        if varies(output, one):
            raise GradfuseError(f"out_axes is None for {path}, which differs from row to row", "Give it an axis.")
        return current().wrap(output)
    if not -one.ndim - 1 <= axis <= one.ndim:
        raise ShapeError(f"out_axes has {axis} for {path}, whose rows have shape {one.shape}", "Check the axis.")
    rows: Array = current().wrap(for_all(output, one, size))
    return current().wrap(np.moveaxis(rows, 0, axis).node)
