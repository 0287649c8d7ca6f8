"""Functions of matrices, and matrix equations."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.numpy_ import linalg
from gradfuse.compiler.library.numpy_._matrices import matrices, same_batch, square
from gradfuse.compiler.library.scipy_.linalg.solvers import floats
from gradfuse.compiler.ops.linalg.common import adjoint, conjugate, identity
from gradfuse.compiler.ops.linalg.functions import MATRIX_EXP, MATRIX_LOG, MATRIX_ROOT, SOLVE_SYLVESTER
from gradfuse.compiler.tracing.define import cast, implements, inexact

_DIRECT_BELOW = 10  # where SciPy changes its method


@implements(scipy.linalg.expm)
def expm(A: Array) -> Array:
    return MATRIX_EXP(square(inexact(np.atleast_2d(A))))


def _real_if_possible(function: Callable[[Array], Array], a: Array) -> Array:
    """SciPy decides on the values whether the result is real, so each call checks this decision."""
    result = function(cast(square(a), np.result_type(a.dtype, 1j)))
    return result.real if a.dtype.kind != "c" and np.all(result.imag == 0) else result


@implements(scipy.linalg.sqrtm)
def sqrtm(A: Array) -> Array:
    return _real_if_possible(MATRIX_ROOT, inexact(A))


@implements(scipy.linalg.logm)
def logm(A: Array) -> Array:
    return _real_if_possible(MATRIX_LOG, cast(A, np.promote_types(A.dtype, np.float64)))


@implements(scipy.linalg.solve_sylvester)
def solve_sylvester(a: Array, b: Array, q: Array) -> Array:
    a, b, q = same_batch(*map(matrices, floats(a, b, q)))
    if not (sizes.agree(square(a).shape[-1], q.shape[-2]) and sizes.agree(square(b).shape[-1], q.shape[-1])):
        raise ShapeError(f"shapes {a.shape}, {b.shape} and {q.shape} do not make an equation a @ x + x @ b = q")
    return SOLVE_SYLVESTER(a, b, q)


@implements(scipy.linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Array, q: Array) -> Array:
    return solve_sylvester(a, adjoint(square(a)), q)


@implements(scipy.linalg.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Array, q: Array, method: str | None = None) -> Array:
    a, q = same_batch(square(a), square(q))
    *batch, _, n = a.shape
    method = method or ("direct" if sizes.typical(n) < _DIRECT_BELOW else "bilinear")
    if method.lower() == "direct":
        pairs = (a[..., :, None, :, None] * conjugate(a)[..., None, :, None, :]).reshape(*batch, n * n, n * n)
        system = identity(pairs) - cast(pairs, np.promote_types(a.dtype, np.float64))
        return linalg.solve(system, q.reshape(*batch, n * n, 1)).reshape(q.shape)
    if method.lower() != "bilinear":
        raise unhandled("scipy.linalg.solve_discrete_lyapunov", f"method={method!r}")
    a = cast(a, np.promote_types(a.dtype, np.float64))
    inverse = linalg.inv(a + identity(a))  # Cayley's transform turns it into the continuous equation
    return solve_continuous_lyapunov(identity(a) - 2 * inverse, -2 * inverse @ q @ adjoint(inverse))
