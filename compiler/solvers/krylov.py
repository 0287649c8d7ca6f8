"""Iterative linear solves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import numpy as np
import scipy.sparse.linalg

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.solvers.calls import Call, Fields, Problem, Result, Solve
from gradfuse.compiler.solvers.functions import Derivative, Function, held, pulled, staged
from gradfuse.compiler.solvers.linear import FAILED, corrected, doubted, linear, warn_if

_LOOSEST = 1e-5  # of the tolerances that a derivative is solved to
_SYMMETRIC = scipy.sparse.linalg.cg, scipy.sparse.linalg.minres


def solver_operator(product: Callable[[Array], Array], like: Array) -> Any:
    import scipy.sparse.linalg

    return scipy.sparse.linalg.LinearOperator((len(like), len(like)), product, dtype=like.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearSystem(Problem):
    """`options` are SciPy's keywords, but for the preconditioner."""

    method: Callable[..., object]
    product: Function
    b: Array
    preconditioner: Function | None
    options: dict[str, Any]

    reads: ClassVar[tuple[str, ...]] = ("x", "info")

    def call(self) -> Call:
        operators = [f and Call(solver_operator, (f, self.b)) for f in (self.product, self.preconditioner)]
        return Call(self.method, (operators[0], self.b), self.options | ({"M": operators[1]} if operators[1] else {}))

    def misses(self, x: Array) -> Array:
        """A method's own account of its residual may be far from the truth, as it is for a singular matrix."""
        residual = self.product(x) - self.options.get("shift", 0) * x - self.b
        return np.linalg.norm(residual) > np.maximum(1e3 * self.options["rtol"], _LOOSEST) * np.linalg.norm(self.b)

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        allowed = np.maximum(self.options["rtol"], self.options.get("atol", 0) / np.linalg.norm(self.b))
        # MINRES measures its residual against |A| |x|, which is more than |b| by up to the condition number.
        margin = 1e-3 if self.method is scipy.sparse.linalg.minres else 1
        rtol = np.fmax(margin * np.fmin(allowed, _LOOSEST), 50 * np.finfo(self.b.dtype).eps)
        kept = {key: value for key, value in self.options.items() if key in ("restart", "shift")}
        solve = linear(inverse, dataclasses.replace(self, options=kept | {"rtol": rtol}))
        shift = self.options.get("shift", 0)
        x = corrected(lambda x: self.product(x) - shift * x - self.b, found["x"], solve, derivative.order)
        return {"x": doubted(x, {FAILED: found["info"] != 0})}

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if self.method is not scipy.sparse.linalg.cg or self.b.dtype.kind != "f":
            return None
        x0, most, atol = (self.options.get(key) for key in ("x0", "maxiter", "atol"))
        if isinstance(x0, str):
            return None
        norm, most = np.linalg.norm(self.b), 10 * self.b.size if most is None else most
        goal = np.maximum(0 if atol is None else atol, self.options["rtol"] * norm)
        x, converged = _conjugate_gradients(self.product, self.preconditioner, self.b, x0, goal, most)
        return converged | (norm == 0), {"x": np.where(norm == 0, self.b, x), "info": 0}


@staged
def _conjugate_gradients(
    product: Function, preconditioner: Function | None, b: Array, x0: Array | None, goal: Array, most: Array
) -> tuple[Array, Array]:
    x = np.zeros_like(b) if x0 is None else x0.copy()
    residual = b.copy() if x0 is None else b - product(x0)
    direction, last, steps = np.zeros_like(b), b.dtype.type(1), 0
    squares = np.sum(residual * residual)
    while (np.sqrt(squares) >= goal) & (squares > 0) & (steps < most):
        eased = residual if preconditioner is None else preconditioner(residual)
        overlap = squares if preconditioner is None else np.sum(residual * eased)
        direction = overlap / last * direction + eased
        image = product(direction)
        stride = overlap / np.sum(direction * image)
        x += stride * direction
        residual -= stride * image
        squares, last, steps = np.sum(residual * residual), overlap, steps + 1
    return x, (np.sqrt(squares) < goal) & (steps < most)


def _solution(system: LinearSystem, rare: bool = False) -> tuple[Array, Array]:
    fields = {"x": Result((0,), system.b.node.type), "info": Result((1,), Type((), np.dtype(np.int64)))}
    plan = Solve(f"scipy.sparse.linalg.{system.method.__name__}", system.call(), system, fields)
    plan.rare = rare
    x, info = plan.arrays().values()
    return x, info


def _transposed(function: Function, like: Array) -> Function:
    return Function.of(lambda x: pulled(function, np.zeros_like(like), x), like)


def _is_symmetric(system: LinearSystem) -> bool:
    """As its method assumes. It may still converge if that is nearly so."""
    return system.method in _SYMMETRIC and system.b.dtype.kind == "f"


def _flipped(system: LinearSystem) -> LinearSystem:
    if _is_symmetric(system):
        with contextlib.suppress(GradfuseError):
            return dataclasses.replace(system, product=_transposed(system.product, system.b))
        return system
    preconditioner = system.preconditioner
    with contextlib.suppress(GradfuseError):  # one that cannot be transposed will do as it is
        preconditioner = preconditioner and _transposed(preconditioner, system.b)
    return dataclasses.replace(system, product=_transposed(system.product, system.b), preconditioner=preconditioner)


@staged
def inverse(_: Derivative, b: Array, transposed: bool, system: LinearSystem) -> Array:
    """The system's solution for another b, which is scaled since some methods have absolute thresholds."""
    largest = np.max(abs(b))
    scale = np.where(largest > 0, largest, 1)
    given = held(dataclasses.replace(system, b=b / scale))
    system = held(_flipped(given)) if transposed else given
    x, info = _solution(given if _is_symmetric(given) else system)
    failed = (info != 0) | system.misses(x)
    if failed & np.isfinite(largest) and "shift" not in system.options:  # a sparse b can break a method down
        robust = {"rtol": system.options["rtol"], "m": 50, "maxiter": 200}
        x, info = _solution(dataclasses.replace(system, method=scipy.sparse.linalg.gcrotmk, options=robust), rare=True)
        failed = (info != 0) | system.misses(x)
    warn_if(failed, "the linear solve for this derivative has not converged")
    return x * scale
