"""`scipy.integrate`."""

from gradfuse.compiler.library.scipy_.integrate import odes, quadrature, sampled

__all__ = ["odes", "quadrature", "sampled"]
