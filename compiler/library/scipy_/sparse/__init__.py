"""`scipy.sparse`."""

from gradfuse.compiler.library.scipy_.sparse import constant, constructors, writing

__all__ = ["constant", "constructors", "writing"]
