"""NumPy and SciPy each bring a BLAS, whose idle threads spin. A function that uses both can run at half speed.

So where a graph calls SciPy's LAPACK, its large products go through SciPy's BLAS too.
"""

from __future__ import annotations

import functools

from gradfuse.compiler.backends.numpy.prelude import is_kernel, kernel_source
from gradfuse.compiler.ir import Array, Graph
from gradfuse.compiler.ops.kernel import Kernel
from gradfuse.compiler.ops.linalg.common import scipy_routine


@functools.cache
def _calls_lapack(function: object) -> bool:
    if not callable(function) or not is_kernel(function):
        return str(getattr(function, "__module__", "")).startswith("scipy.linalg")
    text, uses = kernel_source(function)
    return "scipy.linalg" in text or any(_calls_lapack(used) for used in uses if used is not function)


def uses_scipy(graph: Graph) -> bool:
    large = (node for node in graph.nodes if isinstance(node.op, Kernel) and node.inputs[0].type.elements >= 64 * 64)
    return any(_calls_lapack(node.op.function) for node in large)  # type: ignore[attr-defined]


def scipy_matmul(a: Array, b: Array) -> Array:
    """a @ b through SciPy's BLAS, whose threads the factorisations keep busy anyway."""
    if (gemm := scipy_routine("gemm", a.dtype)) is None:
        return a @ b
    x, y = a.reshape(-1, a.shape[-1]), b.reshape(len(b), -1)
    flip_x, flip_y = x.flags.f_contiguous, y.flags.f_contiguous  # BLAS takes columns, so it computes y.T @ x.T
    product = gemm(1, y if flip_y else y.T, x if flip_x else x.T, trans_a=flip_y, trans_b=flip_x)
    return product.T.reshape(a.shape[:-1] + b.shape[1:])
