"""Compile an ordinary NumPy function into a fused, readable forward+backward module.

The names here, and those of `gradfuse.eager` and `gradfuse.testing`, are the public interface. The rest is private.
"""

from gradfuse import eager
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.trees import spec
from gradfuse.runtime.compiled import compile
from gradfuse.runtime.modules import load

__all__ = ["GradfuseError", "compile", "eager", "load", "spec"]
