"""`scipy.sparse`."""

from gradfuse.compiler.library.scipy_.sparse import (
    combining,
    constructors,
    direct,
    exponential,
    iterative,
    plain,
    spectral,
)

__all__ = ["combining", "constructors", "direct", "exponential", "iterative", "plain", "spectral"]
