"""`scipy.optimize.elementwise`, as a loop over the solvers in one unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import optimize
from scipy.optimize import elementwise

from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, implements
from gradfuse.compiler.tracing.flow import branches, gathering
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current


def _solved(f: Any, init: Sequence[Any], args: Any, solve: Callable[..., Array], brackets: Callable[..., Array]) -> Any:
    """NaN where the first points are no bracket, as in SciPy."""
    function, count = hooks.route(f), len(init)
    arrays = np.broadcast_arrays(*(asarray(x, float) for x in (*init, *(args if np.iterable(args) else [args]))))
    valid = brackets(*(hooks.use(function(x, *arrays[count:])) for x in arrays[:count]))

    def one(row: Array) -> object:
        def scalar(x: Array) -> Array:
            return asarray(hooks.use(function(x, *row[count:-1])))[()]

        return branches.branch(row[-1] > 0, lambda: asarray(solve(scalar, *row[:count]))[()], lambda: np.float64("nan"))

    with current().routing():
        rows = np.stack([*arrays, valid], -1).reshape(-1, len(arrays) + 1)
        x = asarray(gathering.mapped(one, rows)).reshape(valid.shape)[()]
    return optimize.OptimizeResult(x=x, f_x=function(x, *arrays[count:]), success=valid, status=valid.astype(int) - 1)


@implements(elementwise.find_root)
def find_root(f: Any, init: Any, *, args: Any = (), tolerances: Any = None, maxiter: int | None = None) -> Any:
    def solve(function: Any, low: Array, high: Array) -> Array:
        return table.call(optimize.brentq, function, low, high, xtol=1e-300, maxiter=maxiter or 2000)

    return _solved(f, init, args, solve, lambda low, high: np.sign(low) * np.sign(high) <= 0)


@implements(elementwise.find_minimum)
def find_minimum(f: Any, init: Any, *, args: Any = (), tolerances: Any = None, maxiter: int = 100) -> Any:
    def solve(function: Any, *bracket: Array) -> Array:
        return table.call(optimize.minimize_scalar, function, bracket, method="brent").x

    return _solved(f, init, args, solve, lambda low, middle, high: (middle < low) & (middle < high))
