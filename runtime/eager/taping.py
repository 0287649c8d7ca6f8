"""Functions and gradients that run op by op, on a tape of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import derivatives
from gradfuse.compiler.ir import Node, context
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.compiler.tracing.captured import buffers
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trace import Trace
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import observers, tracebacks

traced_value_and_grad = derivatives.value_and_grad
WAS_TRACED = ContextVar("gradfuse_was_traced", default=False)  # then any warning about its state has been given


def private_copy(leaf: Any) -> Any:
    """For a function that may write to its arguments."""
    if tables.is_labelled(leaf):
        return leaf.copy()
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def run_eagerly(fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call a function that makes traced values on a new tape, and return its results as NumPy's."""
    return _run(Trace(eager=True), fn, args, kwargs)[0]


def _run(trace: Trace, fn: Callable[..., Any], args: Nested, kwargs: Nested) -> tuple[Nested, list[Node]]:
    with trace.active():
        args, kwargs = trees.map_leaves(private_copy, (args, kwargs))
        result = trees.returned(fn(*args, **kwargs))
        nodes = [trace.lift(leaf).node for leaf in trees.flatten(result, opens=trees.TRACED)[0]]
        return trees.map_leaves(lambda x: np.array(trace.values[trace.lift(x).node])[()], result, trees.TRACED), nodes


def _run_watched(users: Callable[..., Any], fn: Callable[..., Any], args: Nested, kwargs: Nested) -> Nested:
    """`run_eagerly`, with a warning if the user's function carries state to its next call."""
    trace = Trace(eager=True, watch=(watch := Watch()))
    for path, part in trees.flatten((args, kwargs))[1].walk("arguments"):
        if isinstance(part.cls, trees.Static):
            watch.root(part.cls.value, path)
    watch.root(users, "")
    watch.root(getattr(users, "__self__", None), "self")
    result, outputs = _run(trace, fn, args, kwargs)
    watch.report(trace.changes, buffers.fed_on(trace, outputs), program.place_of(users))
    return result


def value_and_grad(fn: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `gf.value_and_grad`, but op by op on a tape: no passes, no generated code, and any Python control flow."""
    watched = False  # watching is slow, so only the first call is

    def run(*args: object, **kwargs: object) -> Any:
        return traced_value_and_grad(fn, args, kwargs, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def taped(*args: object, **kwargs: object) -> Any:
        nonlocal watched
        if context.ACTIVE.get() is not None:
            return run(*args, **kwargs)
        observers.tell(observers.Differentiated(fn, argnums, has_aux), args, kwargs)
        try:
            with program.blaming(program.place_of(fn)):
                if watched or WAS_TRACED.get():
                    return run_eagerly(run, *args, **kwargs)
                result, watched = _run_watched(fn, run, args, kwargs), True
                return result
        except Exception as error:
            tracebacks.shorten(error)
            raise

    return taped
