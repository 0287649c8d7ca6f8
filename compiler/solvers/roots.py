"""Roots and fixed points. Our own solvers stop as SciPy's do, and leave every failure to those."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.calls import Fields, Problem
from gradfuse.compiler.solvers.functions import (
    EPSILON,
    NO,
    Derivative,
    Function,
    Map,
    as_reals,
    from_reals,
    held,
    length,
    pushed,
    staged,
)
from gradfuse.compiler.solvers.implicit import Equations, direct_solve
from gradfuse.compiler.solvers.matrices import DENSE, Matrices
from gradfuse.compiler.solvers.switches import crossings, switches_of

_SLACK = 100  # times the tolerance, within which a root counts as found
_CONVERGED = {"success": True, "converged": True, "flag": "converged"}
_MOST_NEWTON_STEPS = 30
_MOST_NEWTON_UNKNOWNS = 500


@dataclasses.dataclass(frozen=True, eq=False)
class Root(Problem):
    """`tolerance` is absolute."""

    function: Function
    tolerance: Array

    def square(self) -> Function | None:
        return self.function

    def residual(self, root: Array, derivative: Derivative) -> Map:
        """What keeps its value at the root."""
        return self.function

    def derivable(self, found: Fields, wanted: Collection[str], derivative: Derivative) -> Fields:
        x, residual = found["x"], self.residual(found["x"], derivative)
        equations = Equations(lambda flat: as_reals(residual(from_reals(flat, x))), as_reals(x), self.matrices)
        root = equations.checked_root(derivative, found.get("trusted", False), _SLACK * self.tolerance)
        return {"x": from_reals(root, x)} | ({"fun": self.function(from_reals(root, x))} if "fun" in wanted else {})

    @property
    def is_real(self) -> bool:
        return all(node.dtype == float for node in (*self.function.arguments, *self.function.graph.outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Bracketed(Root):
    method: str
    a: Array
    b: Array
    rtol: Array
    most: int

    def residual(self, root: Array, derivative: Derivative) -> Map:
        """A change of sign may be a jump, as in a sample's quantile."""
        if (switches := switches_of(self.function, derivative._replace(order=1), (True,))) is None:
            return self.function
        reach = 2 * (self.tolerance + (self.rtol + 1e-10) * abs(root))
        (low, left), (high, right) = (pushed(held(self.function), [root + way], [reach]) for way in (-reach, reach))
        crossed = crossings(*(held(switches)(root + way) for way in (-reach, reach)))
        jumps = np.any(crossed) & (abs(high - low) > 10 * (abs(left) + abs(right)))
        return lambda x: np.where(jumps, switches(x)[np.argmax(np.where(crossed, 1.0, 0.0)), 1], self.function(x))

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        checked = isinstance(self.tolerance, float) and isinstance(self.rtol, float)  # SciPy refuses some
        if (
            self.method not in ("brentq", "brenth", "bisect")
            or not checked
            or self.tolerance <= 0
            or self.rtol < 4 * EPSILON
        ):
            return None
        x, converged = (_bisect if self.method == "bisect" else _brent)(self)
        return converged, {"x": x} | _CONVERGED


@staged
def _bisect(problem: Bracketed) -> tuple[Array, Array]:
    f, low, width = problem.function, problem.a, problem.b - problem.a
    first = f(low)
    valid, x, done, steps = np.sign(first) * np.sign(f(problem.b)) < 0, low, NO, 0
    while valid & ~done & (steps < problem.most):
        width = width / 2
        x = low + width
        value = f(x)
        low = np.where(np.sign(value) * np.sign(first) >= 0, x, low)
        done = (value == 0) | (abs(width) < problem.tolerance + problem.rtol * abs(x))
        valid, steps = value == value, steps + 1
    return x, valid & done


@staged
def _brent(problem: Bracketed) -> tuple[Array, Array]:
    """Brent (1973), with inverse quadratic or with hyperbolic extrapolation. The root lies between x and `other`."""
    f, last, x = problem.function, problem.a, problem.b
    f_last, f_x = f(last), f(x)
    other, f_other, stride, earlier = last, f_last, x - last, x - last
    valid, done, steps = np.sign(f_last) * np.sign(f_x) < 0, NO, 0
    while valid & ~done & (steps < problem.most):
        if (f_last < 0) != (f_x < 0):
            other, f_other, stride, earlier = last, f_last, x - last, x - last
        if abs(f_other) < abs(f_x):
            last, x, other, f_last, f_x, f_other = x, other, x, f_x, f_other, f_x
        least, half = (problem.tolerance + problem.rtol * abs(x)) / 2, (other - x) / 2
        done = (f_x == 0) | (abs(half) < least)
        if not done:
            near, far = (f_last - f_x) / (last - x), (f_other - f_x) / (other - x)
            if last == other:
                guess = -f_x * (x - last) / (f_x - f_last)
            elif problem.method == "brentq":
                guess = -f_x * (f_other * far - f_last * near) / (far * near * (f_other - f_last))
            else:
                guess = -f_x * (f_other - f_last) / (f_other * near - f_last * far)
            improving = (abs(earlier) > least) & (abs(f_x) < abs(f_last))
            if improving & (2 * abs(guess) < abs(earlier)) & (2 * abs(guess) < 3 * abs(half) - least):
                earlier, stride = stride, guess
            else:
                earlier, stride = half, half
            last, f_last = x, f_x
            x = x + (stride if abs(stride) > least else least if half > 0 else -least)
            f_x = f(x)
            valid, steps = f_x == f_x, steps + 1
    return x, valid & done


@dataclasses.dataclass(frozen=True, eq=False)
class Open(Root):
    """A search from one point: by secants, by Newton's method if there is a `slope`, by Halley's with a `bend` too."""

    x0: Array
    x1: Array | None
    slope: Function | None
    bend: Function | None
    rtol: Array
    most: int

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if self.x0.ndim or not self.is_real:
            return None
        x, converged = _secant(self) if self.slope is None else _newton(self, self.slope)
        return converged, {"x": x} | _CONVERGED


@staged
def _newton(problem: Open, slope_at: Function) -> tuple[Array, Array]:
    x, done, steps = problem.x0, NO, 0
    while ~done & np.isfinite(x) & (steps < problem.most):
        value, slope = problem.function(x), slope_at(x)
        stride = np.where(value == 0, 0, value / slope)
        if problem.bend is not None:
            share = stride * problem.bend(x) / slope / 2
            stride = np.where(abs(share) < 1, stride / (1 - share), stride)
        done = abs(stride) <= problem.tolerance + problem.rtol * abs(x)
        x, steps = x - stride, steps + 1
    return x, done


@staged
def _secant(problem: Open) -> tuple[Array, Array]:
    f, last, beside = problem.function, problem.x0, problem.x0 * (1 + 1e-4)
    x = beside + np.where(beside >= 0, 1e-4, -1e-4) if problem.x1 is None else problem.x1
    f_last, f_x, done, steps = f(last), f(x), NO, 0
    if abs(f_x) < abs(f_last):
        last, x, f_last, f_x = x, last, f_x, f_last
    while ~done & (f_x != f_last) & np.isfinite(f_x) & (steps < problem.most):
        stride = f_x * (x - last) / (f_x - f_last)
        done = abs(stride) <= problem.tolerance + problem.rtol * abs(x)
        last, f_last, x, steps = x, f_x, x - stride, steps + 1
        if not done:
            f_x = f(x)
    return x, done


@dataclasses.dataclass(frozen=True, eq=False)
class FixedPoint(Root):
    x0: Array
    accelerated: bool
    most: int

    def residual(self, root: Array, derivative: Derivative) -> Map:
        return lambda x: self.function(x) - x

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if not self.is_real:
            return None
        x, converged = _iterate(self)
        return converged, {"x": x}


@staged
def _iterate(problem: FixedPoint) -> tuple[Array, Array]:
    """Plain iteration, or with Aitken's extrapolation."""
    x, done, steps = problem.x0, NO, 0
    while ~done & (steps < problem.most):
        new = problem.function(x)
        if problem.accelerated:
            further = problem.function(new)
            bend = further - 2 * new + x
            new = np.where(bend != 0, x - (new - x) ** 2 / bend, further)
        done = np.all(abs(np.where(x != 0, (new - x) / x, new)) < problem.tolerance)
        x, steps = new, steps + 1
    return x, done


@dataclasses.dataclass(frozen=True, eq=False)
class System(Root):
    """Equations for MINPACK. `tolerance` is also relative. With no `x0`, there are options that only SciPy knows."""

    x0: Array | None

    def solved(self, wanted: Collection[str]) -> tuple[Array, Fields] | None:
        if self.x0 is None or not self.is_real:
            return None
        if self.matrices is DENSE and self.x0.node.type.elements > _MOST_NEWTON_UNKNOWNS:
            return None
        x, residual, converged = _contracting_newton(self.function, self.matrices, self.x0, self.tolerance)
        return converged, {"x": x, "fun": residual, "success": True, "status": 1, "message": "The solution converged."}


@staged
def _contracting_newton(f: Function, matrices: Matrices, x: Array, tolerance: Array) -> tuple[Array, Array, Array]:
    """Newton's method, for as long as each step halves the residual. Any local method then finds the same root."""
    residual, steps = f(x), 0
    valid, done = np.all(np.isfinite(residual)), np.all(residual == 0)
    while valid & ~done & (steps < _MOST_NEWTON_STEPS):
        stride = direct_solve(None, residual, False, matrices, matrices.jacobian(f, x))
        x, before = x - stride, length(residual)
        residual = f(x)
        done = (length(stride) <= tolerance * length(x)) | np.all(residual == 0)
        valid, steps = (length(residual) <= before / 2) | (done & np.all(np.isfinite(residual))), steps + 1
    return x, residual, valid & done
