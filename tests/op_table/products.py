import numpy as np

from op_table import Case, real

MATMUL = [
    ((3,), (3,)),
    ((2, 3), (3,)),
    ((3,), (3, 4)),
    ((2, 3), (3, 4)),
    ((5, 2, 3), (3, 4)),
    ((2, 3), (5, 3, 4)),
    ((5, 2, 3), (5, 3, 4)),
    ((2, 1, 2, 3), (5, 3, 4)),
    ((3,), (2, 3, 4)),
    ((2, 4, 3), (3,)),
    ((0, 3), (3, 2)),
    ((2, 0), (0, 3)),
    ((2, 1), (1, 3)),
    ((1, 3), (3, 1)),
]
EINSUM = {
    "ij,jk": [(2, 3), (3, 4)],
    "ij,kj->ki": [(2, 3), (4, 3)],
    "ij,ij->i": [(2, 60), (2, 60)],
    "ij,ij->j": [(2, 3), (2, 3)],
    "ij,ji->": [(2, 3), (3, 2)],
    "bij,bj->bi": [(2, 3, 60), (2, 60)],
    "bj,bij->ib": [(2, 60), (2, 3, 60)],
    "ii->i": [(3, 3)],
    "ii": [(3, 3)],
    "ijk->kj": [(2, 3, 4)],
    "i,j->ji": [(2,), (3,)],
    "ij,k->i": [(2, 3), (4,)],
    "...ij,...jk->...ik": [(1, 2, 3), (4, 1, 3, 2)],
    "ij,jk,kl,l->i": [(2, 3), (3, 4), (4, 2), (2,)],
    "abcd,dcbe->ea": [(2, 3, 2, 4), (4, 2, 3, 5)],
    "aibj,bjak->kia": [(2, 3, 2, 4), (2, 4, 2, 5)],
    ",i": [(), (3,)],
}

CASES = [
    *(Case(f"matmul-{a}-{b}", lambda x, y: x @ y, real(*a), real(*b)) for a, b in MATMUL),
    *(Case(f"dot-{a}-{b}", lambda x, y: x.dot(y), real(*a), real(*b)) for a, b in [*MATMUL[:7], ((), (3,))]),
    *(
        Case(f"einsum-{spec}", lambda *xs, spec=spec: np.einsum(spec, *xs), *(real(*s) for s in shapes))
        for spec, shapes in EINSUM.items()
    ),
    Case("einsum-lists", lambda a, b: np.einsum(a, [0, 1], b, [1, 2], [2, 0], optimize=True), real(2, 3), real(3, 4)),
    Case(
        "tensordot",
        lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, ([2, 1], [1, 0])), np.tensordot(a, b, 0)),
        real(2, 3, 4),
        real(3, 4, 2),
    ),
    Case(
        "inner-outer",
        lambda a, b: (np.inner(a, b), np.outer(a, b), np.vdot(a, b), np.vecdot(a, b, axis=0)),
        real(2, 3),
        real(2, 3),
    ),
    Case(
        "complex",
        lambda a, b: ((a + 1j * b) @ (b - 2j * a).T, np.vdot(a + 1j * b, b + 1j), np.vecdot(a * 1j + b, b)),
        real(2, 3),
        real(2, 3),
    ),
    Case("integer-data", lambda a, k: (a @ k, a * (k @ k)), real(3), np.arange(9).reshape(3, 3)),
    Case("captured-left", lambda a: (np.ones((2, 3)).dot(a), np.eye(3) @ a, np.dot([1.0, 2.0, 3.0], a)), real(3)),
]
