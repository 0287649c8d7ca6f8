"""`scipy.sparse`."""

from gradfuse.compiler.library.scipy_.sparse import constant, constructors, iterative, writing

__all__ = ["constant", "constructors", "iterative", "writing"]
