"""One row of the table of distributions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Formula: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Family:
    """A distribution at loc 0 and scale 1. Each formula takes (x, *shapes), and need hold only inside the support.

    A logarithm that is left out is derived from `cdf` and `sf`, and they in turn from their logarithms.
    """

    log_density: Formula
    support: tuple[float, float] | Formula = (-np.inf, np.inf)  # a formula takes (*shapes)
    open: bool = False  # the density is 0 at the ends of the support
    valid: Formula | None = None  # of (*shapes); by default, all must be positive
    cdf: Formula | None = None
    sf: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    ppf: Formula | None = None
    isf: Formula | None = None
    vanishing: Formula | None = None  # the mass where a parameter makes it 0, and its logarithm has no slope

    def formula(self, method: str) -> Formula | None:
        if (given := getattr(self, method)) is not None or method in ("ppf", "isf"):
            return given  # type: ignore[no-any-return]
        if method in ("cdf", "sf"):
            log = getattr(self, f"log{method}")
            return None if log is None else lambda *args: np.exp(log(*args))
        own, other = self.formula(method[3:]), self.formula("sf" if method == "logcdf" else "cdf")
        if own is None or other is None:
            return None

        def logarithm(*args: Any) -> Any:
            p = own(*args)
            return np.where(p < 0.5, np.log(p), np.log1p(-other(*args)))

        return logarithm
