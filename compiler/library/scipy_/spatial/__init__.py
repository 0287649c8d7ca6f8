"""`scipy.spatial`."""

from gradfuse.compiler.library.scipy_.spatial import distances, neighbours, rotation

__all__ = ["distances", "neighbours", "rotation"]
