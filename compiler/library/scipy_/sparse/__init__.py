"""`scipy.sparse`."""

from gradfuse.compiler.library.scipy_.sparse import constant, constructors

__all__ = ["constant", "constructors"]
