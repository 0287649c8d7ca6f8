"""What the rules of SciPy's special functions are written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from gradfuse.compiler.errors import WAY_ON, GradfuseError
from gradfuse.compiler.ir import Array, Facts, Type
from gradfuse.compiler.ops.c_forms import Form
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.ufunc_calls import through_ufunc
from gradfuse.compiler.tracing.define import cast, implements


def no_rule(function: Callable[..., Array], argument: str) -> Callable[..., Array]:
    def refuse(*args: Any, **params: object) -> Array:
        raise GradfuseError(
            f"gradfuse has no derivative for scipy.special.{function.__name__} in its argument {argument}",
            f"Put that argument in gf.stop_gradient, or {WAY_ON}",
        )

    vars(refuse)["refuses"] = True
    return refuse


def define(
    function: Callable[..., Array],
    *slopes: Callable[..., Array] | str,
    name: str = "",
    c: Form | None = None,
    **facts: Unpack[Facts],
) -> Elementwise:
    """A primitive from its slopes, each `slope(out, *inputs)`, or the argument's name where none is known."""

    def rule(slope: Callable[..., Array] | str) -> Callable[..., Array]:
        if isinstance(slope, str):
            return no_rule(function, slope)
        return lambda g, *values, **params: g * slope(*values, **params)

    def probed(*dtypes: Any) -> Any:
        return function(*[np.full(1, 2, dtype) for dtype in dtypes]).dtype

    dtype = None if isinstance(function, np.ufunc) else probed
    return Elementwise(function, *map(rule, slopes), name=name, dtype=dtype, c=c, **facts)


def define_several(ufunc: Any, slopes: Callable[..., tuple[Array, ...]]) -> None:
    """A ufunc of one argument with several results, from `slopes(results, x)`."""

    def pull(i: int, g: tuple[Array, ...], out: tuple[Array, ...], x: Array) -> Array:
        first, *rest = [part * slope for part, slope in zip(g, slopes(op(x), x)) if part is not None]
        return sum(rest, first)

    def written_out(x: Array) -> Array:
        axes, results = "->" + "," * (ufunc.nout - 1), (((), x.dtype),) * ufunc.nout
        return through_ufunc("scipy.special", ufunc.__name__, axes, (x,), results)

    op: Kernel = Kernel(ufunc, lambda x: Type.several([x] * ufunc.nout), pull, core=(0,), written_out=written_out)

    @implements(ufunc)
    def traced(x: Array) -> Any:
        return op(cast(x, ufunc(np.ones(1, x.dtype))[0].dtype))


def polynomial(x: Array, coefficients: list[float]) -> Array:
    """Horner's rule, with the constant term first."""
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
