"""`scipy.optimize`."""

from gradfuse.compiler.library.scipy_.optimize import fits, minima, roots

__all__ = ["fits", "minima", "roots"]
