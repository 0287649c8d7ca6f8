"""Compile an ordinary NumPy function into a fused, readable forward+backward module.

The names here, and those of `gradfuse.eager` and `gradfuse.testing`, are the public interface. The rest is private.
"""

from gradfuse import eager, nn, optim, testing
from gradfuse.compiler.custom import custom_vjp, stop_gradient
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.scan import checkpoint, scan
from gradfuse.compiler.trees import spec
from gradfuse.runtime.checking import check
from gradfuse.runtime.compiled import compile
from gradfuse.runtime.lazy import grad, value_and_grad
from gradfuse.runtime.modules import load

__all__ = [
    "GradfuseError",
    "check",
    "checkpoint",
    "compile",
    "custom_vjp",
    "eager",
    "grad",
    "load",
    "nn",
    "optim",
    "scan",
    "spec",
    "stop_gradient",
    "testing",
    "value_and_grad",
]
