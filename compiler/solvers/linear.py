"""Linear maps that are not differentiated through: a solve, whose derivative is the transposed solve, and a warning."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.ops.control.custom import CUSTOM
from gradfuse.compiler.solvers.functions import Derivative, Map, held, packed, staged, unpacked, valued
from gradfuse.compiler.solvers.plans import later
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow import errors
from gradfuse.compiler.tracing.trace import current

FAILED = "this solve has not converged"
_SLIGHT = np.float64(1e-200)
SINGULAR = "the Jacobian at this solution is singular, or nearly so"


def linear(apply: Callable[..., Array], *operands: object) -> Map:
    """The map `apply(derivative, x, transposed, *operands)` of x, in which the operands are held."""
    template, nodes = packed(held(operands))

    def mapped(x: Array, arrays: Sequence[Array], transposed: bool) -> Array:
        def rule(cotangents: Sequence[Array], further: Sequence[Array]) -> list[Array]:
            return [mapped(cotangents[0], further, not transposed)]

        (value,) = later(apply, [x.node.type], held(x), transposed, *unpacked(template, arrays))
        return CUSTOM(value, x, *arrays, results=1, arguments=1, rule=rule, linear=True)[0]

    return lambda x: mapped(asarray(x), list(map(current().wrap, nodes)), False)


def corrected(residual: Map, x: Array, solve: Map, order: int) -> Array:
    """A root x, with its derivatives. Each step of Newton's method with a fixed Jacobian makes one more order right."""
    for _ in range(order):
        x = valued(x, x - solve(residual(x)))
    return x


def _warn(cause: str) -> None:
    place = current().here().origin
    message = f"{place.label}: {cause}, so the derivative through it may be wrong\n    {place.text}"
    errors.add(RuntimeWarning(message), place)


@staged
def warn_if(doubtful: Array, cause: str) -> None:
    if doubtful:
        _warn(cause)


def _checked(_: Derivative, change: Array, transposed: bool, doubts: dict[str, Array]) -> Array:
    for cause, doubtful in doubts.items():
        warn_if(doubtful & np.any(change != 0), cause)
    return change


def doubted(x: Array, doubts: dict[str, Array]) -> Array:
    """x, with a warning for each cause that holds, on a call in which a derivative does pass through it."""
    return valued(x, linear(_checked, doubts)(x))


def tied(x: Array, doubtful: Array, derivative: Derivative) -> Array:
    """If doubtful, x moves very slightly with the inputs, so that a derivative that seems to be 0 gets its warning."""
    inputs = (current().wrap(node) for node in sorted(derivative.sources, key=lambda node: node.serial))
    return x + np.where(doubtful, _SLIGHT * sum(np.sum(np.real(each)) for each in inputs), 0)
