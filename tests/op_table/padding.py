import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from op_table import Case, real


def ends_doubled(vector, widths, axis, options):
    vector[: widths[0]] = options["scale"] * vector[widths[0]]


CASES = [
    Case(
        "constant",
        lambda x, c: (
            np.pad(x, 1),
            np.pad(x, (1, 2), constant_values=c[0]),
            np.pad(x, ((0, 1), (2, 1)), constant_values=((c[0], 1.5), (2, c[1]))),
            np.pad(np.ones(2), [[2, 1]], constant_values=c),
            np.pad(x, 2, "empty")[2:-2, 2:-2],
            np.pad(x[:0], 1),
        ),
        real(2, 3),
        real(2),
    ),
    Case(
        "copies",
        lambda x: [np.pad(x, ((1, 2), (9, 7)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
        real(3, 3),
    ),
    Case(
        "odd",
        lambda x: [
            np.pad(a, ((2, 1), (11, 8)), mode, reflect_type="odd")
            for mode in ("reflect", "symmetric")
            for a in (x, x[:1])
        ],
        real(3, 3),
    ),
    Case(
        "computed",
        lambda x, c: (
            np.pad(x, (2, 3), "linear_ramp", end_values=(c, 1)),
            np.pad(x, 1, "maximum"),
            np.pad(x, 1, "minimum", stat_length=2),
            np.pad(x, (1, 2), "mean", stat_length=((1, 2), (9, 3))),
            np.pad(x, 1, ends_doubled, scale=c),
        ),
        real(3, 4),
        real(),
    ),
    Case(
        "windows",
        lambda x: (
            sliding_window_view(x, 2, axis=1),
            sliding_window_view(x, (2, 3), axis=(0, 2))[:, ::2],
            sliding_window_view(x, (2, 2), axis=(-1, -1)),
            np.exp(sliding_window_view(2 * x, (1, 3, 4))).reshape(-1, 12),
        ),
        real(3, 4, 5),
    ),
]
