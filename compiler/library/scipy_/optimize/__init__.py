"""`scipy.optimize`."""

from gradfuse.compiler.library.scipy_.optimize import elementwise, fits, minima, roots

__all__ = ["elementwise", "fits", "minima", "roots"]
