import numpy as np

from op_table import Case, positive, real

CASES = [
    Case(
        "r_",
        lambda x, m: (
            np.r_[0.0, x, 4, x[0]],
            np.r_[x, 1:3, [x[1], 2.0]],
            np.r_[x[0] : x[1] : 4j],
            np.r_["1", m, m],
            np.r_["0,2", x, m],
            np.r_["1,2,0", x, x],
            np.r_["0,3,-2", x, x],
            np.c_[x, m.T, np.ones(3)],
            np.c_[x[0], 1],
        ),
        real(3),
        real(2, 3),
    ),
    Case(
        "linspace",
        lambda a, b: (
            np.linspace(a, 2, 5),
            np.linspace(a, b, 4, endpoint=False, retstep=True, axis=-1),
            np.linspace(a, b, 1),
            np.linspace(1j, b, 0),
            np.logspace(a, 1, 3),
            np.logspace(0, a, 3, base=b, axis=1),
            np.geomspace(a, b, 4),
            np.geomspace(-a, -3, 3, endpoint=False),
            np.geomspace(1j * a, b, 3),
        ),
        positive(),
        positive(2),
    ),
    Case(
        "meshgrid",
        lambda x, y: (
            np.meshgrid(x, y),
            np.meshgrid(x, y, [1, 2], indexing="ij", sparse=True),
            np.mgrid[x[0] : x[1] : 3j, 0:2],
            np.ogrid[x[0] : x[1] : 3j, 0:2],
        ),
        real(3),
        real(2),
    ),
    Case(
        "indices",
        lambda x, i: (
            x[np.ix_(i, [True, False, True])],
            x[np.triu_indices_from(x, 1)],
            x[np.tril_indices_from(x)],
            x[np.diag_indices_from(x)],
        ),
        real(3, 3),
        np.array([2, 0, 2]),
    ),
]
