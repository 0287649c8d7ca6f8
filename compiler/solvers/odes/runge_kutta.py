"""Explicit Runge-Kutta pairs: Dormand and Prince's of order 5, and Bogacki and Shampine's of order 3."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.integrate

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.solvers.functions import NO, Function, length, staged
from gradfuse.compiler.solvers.matrices import Matrices
from gradfuse.compiler.solvers.odes.marching import (
    MOST_GROWTH,
    MOST_SHRINKING,
    SAFETY,
    Attempt,
    Rates,
    System,
    rms,
    within,
)
from gradfuse.compiler.tracing.define import full

_STABLE = 3.0  # about the largest step times eigenvalue at which Dormand and Prince's pair is stable
_STIFF_STEPS = 100  # more steps at that limit than away from it


class RungeKutta:
    """The coefficients are those of SciPy's class. A `wary` one gives up on a stiff problem."""

    is_implicit, inner = False, 1

    def __init__(self, tableau: Any, wary: bool = False) -> None:
        count = self._stages = tableau.n_stages
        self.error_order, self.degree, self._wary = tableau.error_estimator_order, tableau.P.shape[1], wary
        # One more stage is the rate at the step's end, which is also the first of the next step.
        self._weights = np.zeros((count + 1, count + 1))
        self._weights[:count, : tableau.A.shape[1]], self._weights[count, :count] = tableau.A, tableau.B
        self._times, self._errors, self._polynomial = np.append(tableau.C, 1.0), tableau.E, tableau.P.T.copy()

    def start(self, system: System, y: Array) -> tuple[Array, Array]:
        """Whether the last attempt was rejected, and the evidence of stiffness."""
        return NO, np.int64(0)

    @staged
    def _slopes(self, rates: Rates, t: Array, y: Array, h: Array, first: Array | None, count: int) -> Array:
        slopes = full((self._stages + 1, y.shape[0]), 0.0)
        if first is not None:
            slopes[0] = first
        for i in range(0 if first is None else 1, count):
            slopes[i] = rates(t + self._times[i] * h, y + h * (self._weights[i] @ slopes))
        return slopes

    def advanced(self, rates: Rates, t: Array, y: Array, h: Array) -> Array:
        return y + h * (self._weights[-1] @ self._slopes(rates, t, y, h, None, self._stages))

    def replayed(
        self, rates: Function, matrices: Matrices, t: Array, y: Array, h: Array, inner: Array, order: int
    ) -> Array:
        return self.advanced(rates, t, y, h)

    def attempt(self, system: System, t: Array, y: Array, rates: Array, h: Array, memory: Any) -> Attempt:
        rejected, evidence = memory
        slopes = self._slopes(system.rates, t, y, h, rates, self._stages + 1)
        after = y + h * (self._weights[-1] @ slopes)
        error = rms(h * (self._errors @ slopes) / system.scale(y, after))
        most = np.where(rejected, 1.0, MOST_GROWTH)
        factor = within(SAFETY * error ** (-1 / (self.error_order + 1)), MOST_SHRINKING, most)
        if self._wary:  # the last two stages are at the same time (Hairer and Wanner, section IV.2)
            apart = length((self._weights[-1] - self._weights[-2]) @ slopes)
            limited = length(slopes[-1] - slopes[-2]) > _STABLE * apart
            evidence = np.maximum(evidence + np.where(limited, 3, -1), 0)
        memory, polynomial = (~(error < 1), evidence), h * (self._polynomial @ slopes)
        return Attempt(
            error < 1, after, slopes[-1], polynomial, after[None], h * factor, memory, evidence > 3 * _STIFF_STEPS
        )


RK23, RK45 = RungeKutta(scipy.integrate.RK23), RungeKutta(scipy.integrate.RK45)
WARY_RK45 = RungeKutta(scipy.integrate.RK45, wary=True)


def shifted(rates: Rates, t: Array, y: Array, delay: Array, order: int) -> Array:
    """The state after a delay whose value is 0. So short a step has exact derivatives, up to the method's order."""
    if order > 5:
        raise GradfuseError("a solution has no more than five derivatives in a time or a limit", "Take fewer.")
    return y + delay * rates(t, y) if order == 1 else RK45.advanced(rates, t, y, delay)
