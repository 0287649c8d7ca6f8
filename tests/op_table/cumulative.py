import numpy as np

from op_table import Case, Draw, between, positive, real

WITH_ZEROS = Draw(lambda rng: rng.uniform(0.5, 2, (3, 5)) * [[1, 0, 1, 1, 1], [0, 1, 1, 0, 1], [1, 1, 1, 1, 1]])
GRID = Draw(lambda rng: np.cumsum(rng.uniform(0.5, 1.5, 5)))


def cumulative(x):
    return (
        np.cumulative_sum(x, axis=0, include_initial=True),
        np.cumulative_prod(x, axis=-1, include_initial=True),
        np.cumulative_sum(x[0]),
    )


def in_place(x):
    y, z = x.copy(), x.copy()
    y[:, 1:].sort(axis=0)
    z.partition(2)
    return y, z[:, 2]


def on_complex(x):
    z = x + 1j * x[::-1]
    return z.cumsum(), z.cumprod(), z.prod(), np.sort(z), np.diff(z), np.sort_complex(x), np.gradient(z)


CASES = [
    Case(
        "cumsum", lambda x: (np.cumsum(x), x.cumsum(0), np.cumsum(x, -1, np.float64), x.sum().cumsum()), real(2, 3, 2)
    ),
    Case("cumprod", lambda x: (np.cumprod(x), x.cumprod(0), np.cumprod(x, 1)), positive(2, 3)),
    Case("cumprod-zeros", lambda x: (np.cumprod(x, 1), x.cumprod(0) ** 2), WITH_ZEROS),
    Case("prod", lambda x: (np.prod(x), x.prod(1), np.prod(x, (0, 2), keepdims=True)), positive(2, 3, 2)),
    Case("prod-zeros", lambda x: (x.prod(1), x.prod(0), x[:2].prod()), WITH_ZEROS),
    Case("cumulative", cumulative, real(2, 3)),
    Case("empty", lambda x: (x.cumsum(0), x.cumprod(0), x.prod(0), np.diff(x, axis=0), np.sort(x, 0)), real(0, 2)),
    Case("complex", on_complex, real(4)),
    Case(
        "accumulate",
        lambda x: [
            f.accumulate(x, i % 2) for i, f in enumerate((np.add, np.maximum, np.multiply, np.logaddexp, np.minimum))
        ],
        real(4, 7),
    ),
    Case(
        "integer-data",
        lambda x, k: (
            x,
            k.cumsum(),
            np.cumsum(k > 1),
            k.cumprod(dtype=np.int8),
            np.diff(k > 1),
            np.unwrap(k, period=4),
        ),
        real(),
        np.array([3, 1, 2, 7], np.int8),
    ),
    Case(
        "diff",
        lambda x: (np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=0, append=x[:, :1]), np.ediff1d(x, [1.0], x[0, 0])),
        real(3, 4),
    ),
    Case("gradient", lambda f, h: (np.gradient(f), np.gradient(f, h, axis=0, edge_order=2)), real(3, 4), positive()),
    Case("gradient-grid", lambda f, x: (np.gradient(f, 2, x), np.gradient(f[0], x, edge_order=2)), real(2, 5), GRID),
    Case(
        "trapezoid",
        lambda y, x: (np.trapezoid(y), np.trapezoid(y, x, axis=0), np.trapezoid(y, dx=x[0]), np.trapezoid(y, y**2)),
        real(5, 2),
        GRID,
    ),
    Case("unwrap", lambda p, t: (np.unwrap(p), np.unwrap(p, 1.5, 0, period=t)), between(-9, 9, 3, 4), positive()),
    Case("sort", lambda x: (np.sort(x), np.sort(x, 0), np.sort(x, None), x[0, np.lexsort(x)]), real(3, 4)),
    Case(
        "partition", lambda x: (np.partition(x, 2)[:, :2].sum(1), np.partition(x, (1, -1), None)[[1, -1]]), real(3, 5)
    ),
    Case("in-place", in_place, real(3, 5)),
]
