import numpy as np
import scipy.linalg as sl
from numpy import linalg as la

from op_table import Case, definite, real


def triangular_solves(a, b):
    return (
        sl.solve_triangular(a, b, lower=True),
        sl.solve_triangular(a, b[..., 0, :], "T") if b.ndim == 2 else sl.solve_triangular(a[0], b),
        sl.solve_triangular(a + 0.3j * a.mT, b, 2, True, unit_diagonal=True),
    )


def choleskys(a, b):
    return la.cholesky(a + 0.1 * b), la.cholesky(a + 0.1j * b), la.cholesky(a + 0.1j * b, upper=True)


CASES = [
    Case("cholesky", choleskys, definite(4, 4), real(4, 4)),
    Case("cholesky-batched", choleskys, definite(2, 3, 3), real(3, 3)),
    Case("triangular", triangular_solves, definite(3, 3), real(3, 3)),
    Case("triangular-batched", triangular_solves, definite(2, 3, 3), real(2, 3, 1)),
    Case(
        "vector-norms",
        lambda x: (
            [la.norm(x, order, 1) for order in (None, 0, 1, 3, 0.5, -1.5, np.inf, -np.inf)],
            la.norm(x + 1j, keepdims=True),
            la.vector_norm(x, axis=(0, 2), ord=3, keepdims=True),
        ),
        real(2, 3, 2),
    ),
]
