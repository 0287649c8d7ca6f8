"""`scipy.ndimage`."""

from gradfuse.compiler.library.scipy_.ndimage import filters, resampling

__all__ = ["filters", "resampling"]
