import numpy as np

from op_table import Case, real

S = np.s_
I, J = np.array([2, 0, 2, -1]), np.array([[1], [0]])  # noqa: E741
MASK = np.array([True, False, True])
KEYS = [
    S[1], S[-1, 2, 0], S[1:], S[::-1, 1::2], S[:, -2:0:-1], S[..., 1], S[None, 1, ..., None], S[5:], S[...], S[()],
    S[I], S[:, I], S[J, I], S[J, :, I], S[1, :, I], S[:, 1, I], S[I, None, I], S[..., J, I], S[I, ..., I],
    S[[0, 1]], S[[]], S[MASK], S[MASK, :, 1], S[MASK, [0, 3]], S[np.arange(12).reshape(3, 4) % 5 < 2],
]  # fmt: skip


def assigning(key):
    def assign(x, v):
        y, z = x * 2, x * 3
        y[key] = v * np.arange(1.0, y[key].size + 1, dtype=x.dtype).reshape(y[key].shape)
        z[key] *= v
        return y, z

    return assign


def at(x, v):
    y, z, w = x * 1, x * 2, x * 3
    np.add.at(y, I, v)
    np.subtract.at(z, (I, I), v)
    np.multiply.at(w, I, v[0])
    return y, z, w


def masked(x):
    y, z = x * 2, x * 3
    y[y < 0] = 0
    z[x > 0] = x[x > 0] ** 2
    return y, z, x[x > 0].mean(), x[x[:, 0] > -9].sum(0), np.sum(x[np.where(x < 0)] ** 3)


def filled(x):
    y, z = np.outer(x, x), np.outer(x, x)
    np.fill_diagonal(y, x)
    np.put_along_axis(z, np.array([[0], [2], [1]]), x[:, None] ** 3, 1)
    return y, z


CASES = [
    *(Case(f"get-{i}", lambda x, key=key: x[key], real(3, 4, 5)) for i, key in enumerate(KEYS)),
    *(Case(f"set-{i}", assigning(key), real(3, 4, 5), real()) for i, key in enumerate(KEYS)),
    Case(
        "index-argument", lambda x, i, k: (x[i], x[k], x[k, i], x[:, k], x[i, i], x[k, k]), real(3, 4), I, np.int64(1)
    ),
    Case("captured-table", lambda x, i: x * np.arange(5.0)[i], real(4), I),
    Case("at", at, real(3, 4), real(4)),
    Case("masks", masked, real(4, 3)),
    Case(
        "take",
        lambda x: (
            x.take(I),
            np.take(x, J, 1),
            np.take(x, [7, -9], 0, mode="wrap"),
            np.take_along_axis(x, np.argsort(x, 1), 1),
        ),
        real(3, 4),
    ),
    Case("fill", filled, real(3)),
    Case("iterate", lambda x: [a * b for a, b in x], real(3, 2)),
]
