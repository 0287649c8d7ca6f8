"""Minima, perhaps within bounds: a root of the gradient in the unknowns that no bound holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.calls import Fields, Problem
from gradfuse.compiler.solvers.descent import bfgs
from gradfuse.compiler.solvers.functions import (
    Derivative,
    Function,
    as_reals,
    held,
    jacobian,
    staged,
    valued,
    with_gradient,
)
from gradfuse.compiler.solvers.implicit import Equations
from gradfuse.compiler.solvers.linear import FAILED, doubted, tied
from gradfuse.compiler.solvers.switches import switches_of
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.trace import current

_SLACK = 1e-7
_BESIDE, _AGAINST = 1e-2, 1e-9  # how far short of a bound some methods stop, and how far most do
_MOST_TURNS = 64
_KINKED = "this minimum is at a kink or a jump of its function"

_LOSSES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Minimum(Problem):
    function: Function
    bounds: tuple[Array, Array] | None

    def objective(self, x: Array) -> Array:
        return np.sum(self.function.result(0)(x))

    def gradient(self, x: Array) -> Array:
        return with_gradient(self.objective, x)[1]

    def square(self) -> Function | None:
        x = self.function.arguments[0]
        worth = current().derivatives and x.type.elements >= tuning.SPARSE_UNKNOWNS
        return Function.of(self.gradient, full(x.shape, 0.0)) if worth else None

    def reported(self, name: str, x: Array) -> Array | None:
        """A field other than the solution and the value at it."""
        return self.gradient(x) if name in ("jac", "grad") else None

    @staged
    def _pressed(self, x: Array, bound: Array, sign: int) -> Array:
        """Which unknowns a lower bound holds, or with a sign of -1 an upper one: downhill is beyond it.

        Those that are near it are tried on it, few at a time, since each changes the slopes of the others.
        """
        gap, push = sign * (x - bound) / np.maximum(1, abs(bound)), sign * self.gradient(x)
        near, there = (gap <= _BESIDE) & (push >= 0), push
        short = near & (gap > 0)
        turns = np.cumsum(short) * short - 1
        for turn in range(np.minimum(np.max(turns) + 1, _MOST_TURNS)):
            tried = short & (turns % _MOST_TURNS == turn)
            there = np.where(tried, sign * self.gradient(np.where(tried, bound, x)), there)
        return near & np.where(gap <= _AGAINST, ~(there < 0), (there > 0) & (there < 2 * push))

    def _equations(self, x: Array) -> tuple[Equations, Array]:
        """And the solution, with the derivatives of the bounds that hold it."""
        if self.bounds is None:
            return Equations(self.gradient, x, self.matrices, symmetric=True), x
        lower, upper = (np.broadcast_to(bound, x.shape) for bound in self.bounds)
        below, above = (held(self)._pressed(x, held(bound), sign) for bound, sign in ((lower, 1), (upper, -1)))
        pressed, start = below | above, valued(x, np.where(below, lower, np.where(above, upper, 0)))

        def residual(x: Array) -> Array:
            return np.where(pressed, x - start, self.gradient(np.where(pressed, start, x)))

        return Equations(residual, x, self.matrices, symmetric=True), start

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        equations, start = self._equations(as_reals(found["x"]))
        trusted, fields = found.get("trusted", True), {}
        objective = Function.of(self.objective, start)
        smooth = switches_of(objective, Derivative(2, frozenset()), (True,)) is None
        if "value" in wanted:  # it is stationary in x, so it needs one order less of that
            value = self.objective(equations.root(derivative.order - 1, start))
            fields["value"] = doubted(value, {FAILED: equations.has_failed(trusted, _SLACK)})
        if others := [name for name in wanted if name != "value"]:
            x = equations.checked_root(derivative, trusted, _SLACK)
            reports = {name: x if name == "x" else self.reported(name, x) for name in others}
            fields |= {name: array for name, array in reports.items() if array is not None}
        if smooth:
            return fields
        kinked = equations.is_kinked(_SLACK)
        return {name: doubted(tied(x, kinked, derivative), {_KINKED: kinked}) for name, x in fields.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth(Minimum):
    """One for BFGS. The user's gradient is `slopes`, or the function's second result, or else there is none."""

    x0: Array
    slopes: Function | None
    gtol: float
    most: int

    def _both(self, x: Array) -> tuple[Array, Array]:
        if len(self.function.graph.outputs) == 2:
            value, gradient = self.function(x)
            return value, gradient
        return with_gradient(self.objective, x) if self.slopes is None else (self.function(x), self.slopes(x))

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if self.gtol < 1e-6 and {"success", "status", "message"}.intersection(wanted):
            return None  # SciPy's verdict then hangs on its rounding
        x, value, gradient, converged = bfgs(self._both, self.x0, self.gtol, self.most)
        verdict = {"success": True, "status": 0, "message": "Optimization terminated successfully."}
        return converged, {"x": x, "value": value, "jac": gradient} | verdict


@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquares(Minimum):
    """The function gives the residuals. A `loss` of the user's gives its values, and two derivatives, as rows."""

    loss: str | Function = "linear"
    scale: Array = 1.0
    absolute: bool = False  # the covariance is not scaled by the residuals

    def objective(self, x: Array) -> Array:
        squares = (as_reals(self.function(x)) / self.scale) ** 2
        losses = self.loss(squares)[0] if isinstance(self.loss, Function) else _LOSSES[self.loss](squares)
        return np.sum(losses) * self.scale**2 / 2

    def reported(self, name: str, x: Array) -> Array | None:
        if name in ("fun", "fvec"):
            return self.function(x)
        if name == "norm":
            return np.linalg.norm(self.function(x))
        if name in ("jac", "covariance"):
            if self.loss != "linear":
                return None
            slopes = jacobian(self.function, x)
            spread = 1 if self.absolute else 2 * self.objective(x) / (slopes.shape[0] - slopes.shape[1])
            return slopes if name == "jac" else np.linalg.inv(slopes.T @ slopes) * spread
        return super().reported(name, x)
