"""Compile an ordinary NumPy function into a fused, readable forward+backward module.

The names here, and those of `gradfuse.eager`, `.testing`, `.nn`, `.optim` and `.distributed`, are the public
interface. The rest is private.
"""

from gradfuse import eager, nn, optim, testing
from gradfuse._sympy import from_sympy, to_sympy
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.library.gradfuse_.black_box import black_box
from gradfuse.compiler.library.gradfuse_.custom import custom_vjp, stop_gradient
from gradfuse.compiler.library.gradfuse_.ravel import ravel
from gradfuse.compiler.library.gradfuse_.scan import checkpoint, scan
from gradfuse.compiler.tracing.trees import spec
from gradfuse.runtime import migrations as _migrations  # noqa: F401
from gradfuse.runtime.compiled import compile
from gradfuse.runtime.frameworks import to_jax, to_torch
from gradfuse.runtime.lazy import grad, value_and_grad
from gradfuse.runtime.modules import load
from gradfuse.runtime.products import jvp, vjp
from gradfuse.runtime.tools.checking import check
from gradfuse.runtime.tools.diagnosis import diagnose
from gradfuse.runtime.tools.profiling import profile
from gradfuse.runtime.tools.report import report
from gradfuse.runtime.transforms import hessian, hvp, jacobian, vmap

__all__ = [
    "GradfuseError",
    "black_box",
    "check",
    "checkpoint",
    "compile",
    "custom_vjp",
    "diagnose",
    "eager",
    "from_sympy",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "load",
    "nn",
    "optim",
    "profile",
    "ravel",
    "report",
    "scan",
    "spec",
    "stop_gradient",
    "testing",
    "to_jax",
    "to_sympy",
    "to_torch",
    "value_and_grad",
    "vjp",
    "vmap",
]
