"""scipy.special. Its primitives are here, not in `ops`, because making them imports SciPy."""

from gradfuse.compiler.library.scipy_.special import (
    bessel,
    degrees,
    elliptic,
    gamma,
    gaussian,
    incomplete,
    logistic,
    series,
)

__all__ = ["bessel", "degrees", "elliptic", "gamma", "gaussian", "incomplete", "logistic", "series"]
