"""`scipy.spatial`."""

from gradfuse.compiler.library.scipy_.spatial import distances, rotation

__all__ = ["distances", "rotation"]
