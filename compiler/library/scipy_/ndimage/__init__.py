"""`scipy.ndimage`."""

from gradfuse.compiler.library.scipy_.ndimage import filters, geometry, ranks, resampling

__all__ = ["filters", "geometry", "ranks", "resampling"]
