"""`scipy.ndimage`."""

from gradfuse.compiler.library.scipy_.ndimage import filters, geometry, resampling

__all__ = ["filters", "geometry", "resampling"]
