import numpy as np

from op_table import Case, real

AXES = [None, 0, -1, (0, 2), (2, 1), ()]
MASK = np.array([[True, False, True], [True, True, False]])


def over_axes(function):
    return lambda x: [
        function(x, axis=axis, keepdims=i % 2 == 0) for i, axis in enumerate(AXES[: 5 + (function is np.sum)])
    ]


CASES = [
    *(Case(f.__name__, over_axes(f), real(2, 3, 4)) for f in (np.sum, np.mean, np.max, np.min, np.var, np.std, np.ptp)),
    Case("methods", lambda x: (x.sum(), x.mean(0), x.max(1), x.min(), x.var(1, ddof=1), x.std(ddof=1)), real(3, 4)),
    Case("empty", lambda x: (x.sum(), x.sum(0), x.sum(1), x.max(1), x.max(0, initial=1.0), x.mean(1)), real(0, 3)),
    Case("scalar", lambda x: (np.sum(x), np.mean(x), np.max(x)), real()),
    Case("short-rows", lambda x: (x.sum(-1), x.sum(0), x.sum((0, 2)), x.max(-1), (x * x).mean(-1)), real(70, 2, 3)),
    Case(
        "where-initial",
        lambda x: (x.sum(1, where=MASK, initial=2.0), x.mean(1, where=MASK), x.max(1, where=MASK, initial=-9.0)),
        real(2, 3),
    ),
    Case(
        "any-all",
        lambda x: (x * (x > 0).any(0), x * np.all(x > -1, 1, keepdims=True), np.count_nonzero(x > 0)),
        real(3, 4),
    ),
    Case("arg", lambda x: (x[np.argmax(x[:, 0])], x.argmin(1), x[0, np.argsort(x[1])]), real(3, 4)),
    Case(
        "integer-data",
        lambda x, k: (x * k.sum(), x * k.mean(), x * k.max(0), (k > 1).sum()),
        real(3),
        np.arange(6, dtype=np.int8).reshape(2, 3),
    ),
    Case("complex", lambda x: ((x + 1j * x**2).sum(0), (x * 1j + 1).mean(), np.var(np.exp(1j * x))), real(3, 2)),
    Case(
        "ufunc-reduce",
        lambda x: (
            np.add.reduce(x),
            np.maximum.reduce(x, 1),
            np.logaddexp.reduce(x, 1),
            np.subtract.reduce(x),
            np.hypot.reduce(x),
        ),
        real(3, 4),
    ),
    Case("reduceat", lambda x: np.add.reduceat(x, [0, 3, 2, 4]), real(6)),
]
