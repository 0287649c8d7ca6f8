import numpy as np

from op_table import Case, real

CASES = [
    Case(
        "reshape",
        lambda x: (x.reshape(-1), x.reshape(4, 6), np.reshape(x, (3, -1, 1)), x.reshape((6, 4), order="F")),
        real(2, 3, 4),
    ),
    Case(
        "reshape-edges",
        lambda x, e: (x.reshape(1, 1), x[None].reshape(()), e.reshape(3, 0), e.ravel()),
        real(),
        real(0, 3),
    ),
    Case("ravel", lambda x: (x.ravel(), x.flatten("F"), x.T.ravel(), x.T.ravel("K"), x.flat[2]), real(2, 3)),
    Case(
        "transpose",
        lambda x: (x.T, x.mT, x.transpose(1, 0, 2), np.transpose(x, (2, 0, 1)), x.swapaxes(0, -1)),
        real(2, 3, 4),
    ),
    Case(
        "moveaxis",
        lambda x: (np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.rollaxis(x, 2, 1)),
        real(2, 3, 4),
    ),
    Case(
        "unit-axes",
        lambda x: (x.squeeze(), np.squeeze(x, 0), np.expand_dims(x, (0, -1)), np.atleast_3d(x[0, :, 0])),
        real(1, 3, 1),
    ),
    Case("broadcast", lambda x, y: (np.broadcast_to(x, (2, 4, 3)), np.broadcast_arrays(x, y)), real(3), real(2, 1)),
    Case(
        "concatenate",
        lambda x, y: (np.concatenate([x, y, x]), np.concatenate((x.T, y.T), -1), np.concatenate([x, y], None)),
        real(2, 3),
        real(1, 3),
    ),
    Case("concatenate-mixed", lambda x, e: np.concatenate([[1, 2], x, e, np.ones(2, np.float32)]), real(2), real(0)),
    Case(
        "stack",
        lambda x, y: (np.stack([x, y]), np.stack([x, y], -1), np.vstack([x, y]), np.hstack([x, y]), np.dstack([x, y])),
        real(2, 3),
        real(2, 3),
    ),
    Case(
        "stack-vectors", lambda x: (np.column_stack([x, 2 * x]), np.hstack([x[0], x, 1.0]), np.append(x, x[1])), real(3)
    ),
    Case(
        "array-of-values",
        lambda x: (np.array([[x[0], 1], [0, x[1] * x[2]]]), np.asarray([x, x * x]), np.sum([x, x], axis=0)),
        real(3),
    ),
    Case(
        "split",
        lambda x: (np.split(x, 2), np.split(x, [1, 4], 1), np.array_split(x, 3), np.hsplit(x, 3), np.unstack(x)),
        real(4, 6),
    ),
    Case("flip", lambda x: (np.flip(x), np.flip(x, 1), np.flipud(x), np.fliplr(x)), real(2, 3)),
    Case(
        "roll", lambda x: (np.roll(x, 1), np.roll(x, -1, 0), np.roll(x, (1, 6), (0, 1)), np.roll(x, 0, 1)), real(3, 4)
    ),
    Case("roll-by-data", lambda x, k: np.roll(x, k, 1), real(2, 4), np.int64(3)),
    Case(
        "tile-repeat",
        lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 2)), x.repeat(2), np.repeat(x, [1, 0, 3], 1)),
        real(2, 3),
    ),
    Case(
        "diagonals",
        lambda x: (np.diag(x), np.diag(x, 1), np.diag(x[0], -1), x.diagonal(-1), x.trace(), np.diagonal(x, 9)),
        real(3, 4),
    ),
    Case("triangles", lambda x: (np.tril(x), np.triu(x, 1), np.tril(x[0, 0], -1)), real(2, 3, 4)),
    Case(
        "like",
        lambda x: (
            x + np.ones_like(x),
            np.zeros_like(x, shape=2),
            np.full_like(x, x[0]),
            np.full((2, 2), x[1]),
            x.copy(),
        ),
        real(3),
    ),
]
