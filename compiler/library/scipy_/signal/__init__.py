"""`scipy.signal`."""

from gradfuse.compiler.library.scipy_.signal import convolution, recursive, smoothing

__all__ = ["convolution", "recursive", "smoothing"]
