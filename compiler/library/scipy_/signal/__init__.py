"""`scipy.signal`."""

from gradfuse.compiler.library.scipy_.signal import convolution, recursive, resampling, smoothing

__all__ = ["convolution", "recursive", "resampling", "smoothing"]
