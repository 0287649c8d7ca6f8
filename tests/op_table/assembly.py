import numpy as np
from numpy.lib.stride_tricks import as_strided

from op_table import Case, real


def written(x, v):
    a, b, c, d, e = (x.T.copy("K") for _ in range(5))
    np.put(a, [0, -1, 4, 0], v)
    a.put([7, 20], v[0], mode="clip")
    np.place(b, x.T > 0, v)
    np.putmask(c, x.T > 0, v)
    d.flat[::4] += v[1]
    d.flat[1:6] = v
    before = d.flat[:2]
    d.flat[1] = 7
    e[1:, ::2].flat[[0, 3]] = v[:2]
    plain = np.zeros(4)
    np.put(plain, [1, 2], v)
    return a, b, c, d, e, before, plain, np.array(list(x.T.flat)), np.sum(x.flat)


def bend(t, scale=1.0):
    return scale * t * t if t > 0 else np.sin(t)


BEND = np.vectorize(bend)

CASES = [
    Case(
        "kron",
        lambda a, b: (np.kron(a, b), np.kron(b, a), np.kron(np.eye(2), a), np.kron(b[0], a), np.kron(b[0], b[1])),
        real(2, 3),
        real(2),
    ),
    Case(
        "cross",
        lambda a, b: (np.cross(a, b), np.cross(b, [0, 0, 1]), np.cross(a.T, a.T**2, axis=0), np.cross(b, a, axisc=0)),
        real(4, 3),
        real(3),
    ),
    Case(
        "block",
        lambda a, v: (np.block([[a, v[:, None]], [v, v[0]]]), np.block([v, 1, v]), np.block([[[v]], [[v]]])),
        real(2, 2),
        real(2),
    ),
    Case(
        "delete",
        lambda x, i: (
            [np.delete(x, obj, 1) for obj in (0, -1, [0, 2, 0], slice(1, None, 2), [], i, i[0], x[0] > 0)],
            np.delete(x, 5),
        ),
        real(3, 4),
        np.array([-1, 1, 3]),
    ),
    Case(
        "insert",
        lambda x, v, i: (
            [np.insert(x, obj, v, 1) for obj in (0, -1, 4, [1], [3, 0, 3], slice(1, None), i, i[0])],
            np.insert(x, [1], v[:, None], 1),
            np.insert(x, 2, v),
            np.insert(x, [1, 3], 0.5, 0),
        ),
        real(3, 4),
        real(3),
        np.array([-1, 1, 3]),
    ),
    Case(
        "rearrange",
        lambda x: (
            [np.resize(x, shape) for shape in (4, (3, 5), 0)],
            [np.rot90(x, k) for k in range(-1, 3)],
            np.rot90(x[None], axes=(2, 0)),
            np.diagflat(x, -1),
            np.fix(3 * x) * x,
            np.einsum("ij,ij", x, x, optimize=np.einsum_path("ij,ij", x, x)[0]),
            sum(i * v for (i, _), v in np.ndenumerate(x)),
            [np.vander(x[0]), np.vander(x[0], 5, increasing=True), np.vander(x[0], 0)],
            np.require(x.T, requirements=["C", "W"]),
            as_strided(x, (2, 2, 2), (*x.strides, x.strides[1])),
            as_strided(x[:, 1], (3, 2), (0, x.strides[0])),
        ),
        real(2, 3),
    ),
    Case(
        "select",
        lambda x, i: (
            np.select([x > 1, x[0] < 0], [x**2, 3], x[1]),
            np.choose(i, [x, x[0] ** 2, 1.5]),
            i.choose(x),
            np.array([0, 5, -1]).choose(x, mode="wrap"),
            np.compress([0, 1, 1], x, 1),
            x.compress(x[0] > 0),
            np.extract(x > 0, x),
        ),
        real(3, 3),
        np.array([2, 0, 1]),
    ),
    Case("put", written, real(3, 4), real(3)),
    Case(
        "piecewise",
        lambda x, w: (
            np.piecewise(x, [x < -0.5, x > 0.5], [lambda t: np.log(-t), w, np.exp]),
            np.piecewise(x, x > 0, [lambda t, k: k * (t - t.sum())], 2),
            np.piecewise(w, [w < 0, w >= 0], [np.sin, np.cos]),
            np.piecewise(np.arange(3.0), [[True, False, True]], [lambda t: w * t, 1]),
        ),
        real(8),
        real(),
    ),
    Case(
        "apply",
        lambda x: (
            np.apply_along_axis(lambda r, k: np.array([r[0], k * r[1]]), 1, x, 2),
            np.apply_along_axis(lambda r: np.outer(r, r), 0, x[0]),
            np.apply_along_axis(lambda r: r @ x[0, 0], -1, np.ones((3, 2))),
            np.apply_over_axes(np.sum, x, [0, -1]),
            np.fromfunction(lambda i, j: x[0, i, j] * i, (2, 2), dtype=int),
        ),
        real(2, 3, 2),
    ),
    Case(
        "vectorize",
        lambda x, w: (
            BEND(x),
            np.frompyfunc(bend, 2, 1)(x, w).astype(x.dtype),
            BEND(x[0], scale=x[:, :1]),
            np.vectorize(lambda t: (w[0] * t, t), otypes=[float, float])([1.0, 2.0]),
            np.vectorize(lambda t, c: t * c[1], excluded={1})(x[0], w),
            np.vectorize(np.dot, signature="(n),(n)->()")(x, w),
        ),
        real(2, 2),
        real(2),
    ),
]
