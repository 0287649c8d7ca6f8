"""Functions and gradients that run op by op, on a tape of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import derivatives
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trace import Trace
from gradfuse.runtime import observers, tracebacks

traced_value_and_grad = derivatives.value_and_grad


def private_copy(leaf: Any) -> Any:
    """For a function that may write to its arguments."""
    if tables.is_labelled(leaf):
        return leaf.copy()
    return leaf.copy("K") if type(leaf) is np.ndarray else leaf


def run_eagerly(fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call a function that makes traced values on a new tape, and return its results as NumPy's."""

    with Trace(eager=True).active() as trace:
        args, kwargs = trees.map_leaves(private_copy, (args, kwargs))
        result = fn(*args, **kwargs)
        return trees.map_leaves(lambda leaf: np.array(trace.values[trace.lift(leaf).node])[()], result)


def value_and_grad(fn: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `gf.value_and_grad`, but op by op on a tape: no passes, no generated code, and any Python control flow."""

    @functools.wraps(fn, updated=())
    def taped(*args: object, **kwargs: object) -> Any:
        if context.ACTIVE.get() is not None:
            return traced_value_and_grad(fn, args, kwargs, argnums, has_aux)
        observers.tell(observers.Differentiated(fn, argnums, has_aux), args, kwargs)
        try:
            with program.blaming(program.place_of(fn)):
                return run_eagerly(lambda *a, **k: traced_value_and_grad(fn, a, k, argnums, has_aux), *args, **kwargs)
        except Exception as error:
            tracebacks.shorten(error)
            raise

    return taped
