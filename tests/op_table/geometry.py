"""Image transforms, rotations, and sparse matrices of traced values."""

import numpy as np
import scipy.sparse as sp
from scipy import ndimage
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from op_table import Case, between, positive, real

FIXED = Rotation.from_rotvec([0.3, -0.2, 0.9])
ROWS, COLUMNS = np.array([0, 1, 2, 0, 0]), np.array([1, 2, 0, 1, 0])
BAND = sp.csr_array(np.array([[9.0, 1, 0], [0, 8, 2], [0, 0, 7]]))
LABELS = np.array([[1, 1, 0], [2, 1, 2]])


def rotations(v, q, points):
    r, s = Rotation.from_rotvec(v), Rotation.from_quat(q, scalar_first=True)
    both = FIXED * r * s.inv()
    return (
        both.apply(points),
        both.as_rotvec(),
        s[1].as_quat(True),
        Rotation.concatenate([r, s, FIXED]).magnitude(),
        FIXED.apply(points, inverse=True),
    )


def assembled(data, x, rows):
    A = sp.coo_array((data, (rows, COLUMNS)), shape=(3, 3))
    B = (x[0, 0] * BAND - A.T / 2).tocsr()
    return spsolve(B, x), x.T @ A, B.diagonal(1), A.sum(axis=0), (BAND @ A + BAND).toarray()


def banded(d):
    A = sp.diags([d, d[0], d[:2]], [0, 1, -1]) + sp.spdiags([d, d**2], [1, -2], 3, 3)
    C = sp.csc_matrix((d, [0, 2, 1], [0, 2, 2, 3]))
    return A * d, np.asarray(A.todense()), (A * C).sum(1).A1, sp.diags_array(d, offsets=1, shape=(3, 5)).toarray()


CASES = [
    Case(
        "affine",
        lambda x, m: (
            ndimage.affine_transform(x, m, order=1, mode="nearest"),
            ndimage.affine_transform(x, m[0, :2], m[1, 0], (2, 3), order=1),
        ),
        real(3, 4),
        between(0.2, 0.6, 2, 3),
    ),
    Case("rotate", lambda x, a: ndimage.rotate(x, a, (0, 2), order=1), real(3, 2, 4), between(20, 21)),
    Case(
        "zoom",
        lambda x: (ndimage.zoom(x, 1.5), ndimage.zoom(x, (2, 0.6), None, 1, "reflect", grid_mode=True)),
        real(3, 4),
    ),
    Case("centre", lambda x: (ndimage.center_of_mass(x), ndimage.center_of_mass(x, LABELS, [1, 2])), positive(2, 3)),
    Case("rotations", rotations, real(3), real(2, 4), real(2, 3)),
    Case("euler", lambda a: [Rotation.from_euler(seq, a).as_quat() for seq in ("xyz", "ZXZ")], real(2, 3)),
    Case("angles", lambda v: [(r := Rotation.from_mrp(v) ** 1.5).as_euler("zyx"), r.as_mrp()], real(2, 3)),
    Case("from_matrix", lambda m: Rotation.from_matrix(m + np.eye(3)).as_quat(), between(-0.3, 0.3, 3, 3)),
    Case("assembled", assembled, real(5), positive(3, 2), ROWS),
    Case("banded", banded, real(3)),
]
