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


def both_kinds(name, fn, *shape, make=real, **options):
    """One row for real matrices and one for complex ones."""
    yield Case(name, fn, make(*shape), **options)
    yield Case(f"{name}-complex", lambda a, b: fn(a + 0.5j * b), make(*shape), real(*shape), **options)


def singular_values(a):
    """With every way of using the vectors that does not depend on an arbitrary choice."""
    u, s, vh = la.svd(a, full_matrices=False)
    whole, k = la.svd(a), s.shape[-1]
    spaces = [x[..., k:] @ x[..., k:].conj().mT for x in (whole.U, whole.Vh.mT)]
    return s, spaces, (u, vh) if a.dtype.kind != "c" or a.shape[-2] >= a.shape[-1] else u[..., :1] * vh[..., :1, :]


def qrs(a):
    q, r = la.qr(a, "complete")
    rest = q[..., a.shape[-1] :]
    return la.qr(a), r, rest @ rest.conj().mT


CASES = [
    *both_kinds(
        "solve",
        lambda a: (la.solve(a, a[0, 0]), la.solve(a[0], a.mT), la.solve(a, a[1, :, :2]), la.inv(a)),
        *(2, 3, 3),
        make=definite,
    ),
    *both_kinds("determinants", lambda a: (la.det(a), la.det(a[0]), la.slogdet(a), la.slogdet(a[1])[0]), 2, 3, 3),
    *both_kinds("eigh", lambda a: (la.eigh(a), la.eigh(a[0], "U").eigenvectors, la.eigvalsh(a, "U")), 2, 3, 3),
    *both_kinds("eig", lambda a: (la.eig(a), la.eigvals(a[0] + a[0].T)), 2, 3, 3, tolerance=5),
    *both_kinds("svd-tall", singular_values, 2, 4, 2),
    *both_kinds("svd-wide", singular_values, 2, 4),
    *both_kinds("svd-square", lambda a: (la.svd(a), la.svd(a, hermitian=True)), 3, 3),
    *both_kinds("qr", lambda a: (qrs(a), qrs(a.mT), la.qr(a[0, :2], "r")), 2, 4, 2),
    *both_kinds("pinv", lambda a: (la.pinv(a), la.pinv(a.T, 0.6), la.pinv(a[:3], hermitian=True)), 4, 3, tolerance=5),
    Case("lstsq", lambda a, b: (la.lstsq(a, b), la.lstsq(a.T, b[:2, 0], rcond=-1)), real(5, 2), real(5, 3)),
    Case(
        "matrix-norms",
        lambda x: (
            [la.norm(x, order, (2, 0)) for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)],
            la.matrix_norm(x, keepdims=True),
            (la.cond(x), la.cond(x[:, :2, :2], 1), la.matrix_rank(x)),
        ),
        real(2, 3, 2),
        tolerance=5,
    ),
    Case(
        "products",
        lambda a, b: (
            [la.matrix_power(a, n) for n in (0, 1, 6, -3)],
            (la.multi_dot([b[0], a, b.T, b]), la.multi_dot([b[0], a, b[1]]), la.multi_dot([b, a])),
            (la.tensorinv(a.reshape(4, 2, 2), 1), la.tensorsolve(a.reshape(2, 2, 4), b[0], (0, 1))),
            (la.trace(a, offset=1), la.diagonal(b), la.cross(b[:, :3], a[0, 1:])),
        ),
        definite(4, 4),
        real(2, 4),
    ),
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
