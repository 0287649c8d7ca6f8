import numpy as np
import scipy.linalg as sl

from op_table import Case, definite, real
from op_table.linalg import both_kinds


def assumed(a):
    kinds = "gen", "sym", "her", "pos", "lower triangular", "tridiagonal", "diagonal"
    a = a + 0.1 * a[::-1] + np.eye(3)
    return [sl.solve(a, a[0] + 1, lower=bool(i % 2), assume_a=kind) for i, kind in enumerate(kinds)]


def factored(a):
    packed, lower = sl.cho_factor(a + 2 * np.eye(3), lower=True)
    upper = sl.cholesky(a + 2 * np.eye(3))
    return np.tril(packed), sl.cho_solve((packed, lower), a[0]), sl.cho_solve((upper, False), a), sl.inv(a), sl.det(a)


def eliminated(a):
    factors = sl.lu_factor(a[0, :3])
    solutions = [sl.lu_solve(factors, a[1, 0], trans) for trans in (0, 2)]
    return sl.lu(a), sl.lu(a[0].T, permute_l=True), sl.lu(a[1], p_indices=True), factors, solutions


def banded(a):
    stronger = np.array([0, 6, 0, 0], a.dtype)[:, None]
    return (
        sl.solve_banded((2, 1), a + stronger, a.T),
        sl.solveh_banded((a + stronger)[:2], a[3]),
        sl.solveh_banded((a + stronger)[1:], a[0], lower=True),
    )


def eigenproblems(a):
    b = a @ a.conj().T + np.eye(3, dtype=a.dtype)
    pairs = sl.eigh(a), sl.eigh(a, subset_by_index=[1, 2]), sl.eigh(a, b, subset_by_index=[0, 0], type=3)
    unsigned = [(w, v * v[:1].conj()) for w, v in pairs]  # rounding errors decide these drivers' signs
    return unsigned, sl.eigh(a, driver="evd"), sl.eigh(a, b, lower=False), sl.eigvalsh(a, b, type=2)


def general_eigenproblems(a):
    w, v = sl.eig(a)
    return w, v * v, sl.eigvals(a + a.T)  # SciPy's own signs differ between single and double precision


def equations(a):
    stable = a / 4
    return (
        sl.solve_sylvester(a + 3 * np.eye(3, dtype=a.dtype), stable[:2, :2], a[:, :2]),
        sl.solve_continuous_lyapunov(stable - np.eye(3, dtype=a.dtype), a),
        [sl.solve_discrete_lyapunov(stable, a, method) for method in ("direct", "bilinear")],
    )


CASES = [
    *both_kinds("solve", assumed, 3, 3, make=definite),
    Case("transposed", lambda a, b: (sl.solve(a, b, transposed=True), sl.inv(a @ a.T)), real(3, 3), real(3, 2)),
    *both_kinds("cholesky", factored, 3, 3, make=definite),
    *both_kinds("lu", eliminated, 2, 4, 3, tolerance=5),
    *both_kinds("banded", banded, 4, 5),
    *both_kinds("eigh", eigenproblems, 3, 3, tolerance=5),
    Case("eig", general_eigenproblems, real(3, 3), tolerance=5),
    Case(
        "orthogonal",
        lambda a, b: (
            (sl.svd(a, False, lapack_driver="gesvd"), sl.svdvals(a), sl.qr(a, mode="economic", pivoting=True)),
            (sl.qr(a, mode="r"), sl.pinv(a, return_rank=True), sl.pinvh(a[:2], lower=False), sl.lstsq(a, b)),
            (sl.norm(b), sl.norm(a, 1), sl.norm(a, axis=0)),
        ),
        real(4, 2),
        real(4),
        tolerance=5,
    ),
    *both_kinds("expm", sl.expm, 2, 3, 3),
    Case("roots", lambda a, b: (sl.sqrtm(a + 0.2 * b), sl.sqrtm(a + 0.3j * b)), definite(3, 3), real(3, 3)),
    Case("logm", lambda a, b: sl.logm(a + 0.2 * b), definite(2, 2), real(2, 2)),
    *both_kinds("equations", equations, 3, 3),
    Case(
        "structured",
        lambda c, r: (
            (sl.toeplitz(c, r), sl.toeplitz(c + 1j), sl.circulant(c), sl.hankel(c), sl.hankel(c, r)),
            sl.block_diag(c, [[1, 2], [3, 4]], r[0], r[:, None]),
        ),
        real(3),
        real(4),
    ),
]
