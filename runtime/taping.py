"""Gradients taken inside the current trace: op by op if that is eager, and as part of its graph if not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler import adjoint, context, program, tables, trees
from gradfuse.compiler.codegen.interface import describe
from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ops.basic import IDENTITY
from gradfuse.compiler.tracing import hooks
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.trace import Trace, current


def traced_value_and_grad(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], argnums: Any, has_aux: bool
) -> tuple[Any, Any]:
    trace = current()
    trace.orders += 1
    try:
        return _value_and_grad(trace, fn, args, kwargs, argnums, has_aux)
    finally:
        trace.orders -= 1


def _value_and_grad(
    trace: Trace, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], argnums: Any, has_aux: bool
) -> tuple[Any, Any]:
    place = program.place_of(fn)
    argnums = program.checked_argnums(argnums, len(args))
    if argnums is None:
        raise BadTypeError("argnums=None leaves nothing to differentiate", "Use gf.compile for the value alone.")
    given, sources, shapes = list(args), [], []
    for position in program.positions(argnums):
        name = program.argument_names(fn, len(args))[position]
        leaves, tree = trees.flatten(args[position])
        program.require_floats(name, tree, list(map(program.leaf_type, leaves, tree.paths(name))), place)
        # New nodes, so that what the function captures is constant even if it is this very array.
        nodes = [trace.add(IDENTITY, (trace.lift(hooks.use(leaf)).node,), {}) for leaf in leaves]
        arrays = [
            program.labelled_like(program.traced_leaf(trace, node, leaf), leaf) for node, leaf in zip(nodes, leaves)
        ]
        given[position] = tree.build(iter(arrays), example=args[position])
        sources += nodes
        shapes.append((tree, args[position]))
    result = program.call_routed(fn, given, kwargs)
    if has_aux:
        program.require_pair(result, place)
    outputs, tree = program.result_leaves(trace, result, has_aux)
    value = tree.children[0] if has_aux else tree
    if value.kind != "leaf" or outputs[0].ndim or outputs[0].dtype.kind != "f":
        raise BadTypeError(
            f"{program.name_of(fn)} returns {describe(value, (node.type for node in outputs))}, "
            "and a gradient needs one real scalar",
            "Return a sum, use has_aux=True for further results, or use gf.compile and its forward and backward.",
            place,
        )
    with np.errstate(all="ignore"):
        found = adjoint.pull_back(trace, sources, [(outputs[0], full((), 1, outputs[0].dtype).node)], sparse=False)
    gradients = iter([full(s.shape, 0, s.dtype) if g is None else trace.wrap(g) for g, s in zip(found, sources)])
    parts = tuple(shape.build(gradients, statics=False, example=example) for shape, example in shapes)
    return tree.build(map(trace.wrap, outputs)), parts if isinstance(argnums, tuple) else parts[0]


def private_copy(leaf: Any) -> Any:
    """For a function that may write to its arguments."""
    if tables.is_labelled(leaf):
        return leaf.copy()
    return leaf.copy("K") if type(leaf) is np.ndarray else leaf


def run_eagerly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that makes traced values on a new tape, and return its results as NumPy's."""

    with Trace(eager=True).active() as trace:
        args, kwargs = trees.map_leaves(private_copy, (args, kwargs))
        result = fn(*args, **kwargs)
        return trees.map_leaves(lambda leaf: np.array(trace.values[trace.lift(leaf).node])[()], result)


def value_and_grad(fn: Callable[..., Any], argnums: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `gf.value_and_grad`, but op by op on a tape: no passes, no generated code, and any Python control flow."""

    @functools.wraps(fn, updated=())
    def taped(*args: Any, **kwargs: Any) -> Any:
        if context.ACTIVE.get() is not None:
            return traced_value_and_grad(fn, args, kwargs, argnums, has_aux)
        with program.blaming(program.place_of(fn)):
            return run_eagerly(lambda *a, **k: traced_value_and_grad(fn, a, k, argnums, has_aux), *args, **kwargs)

    return taped
