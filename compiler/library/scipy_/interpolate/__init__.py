"""`scipy.interpolate`, in one dimension."""

from gradfuse.compiler.library.scipy_.interpolate import lookup, splines

__all__ = ["lookup", "splines"]
