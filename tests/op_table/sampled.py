import numpy as np

from op_table import Case, Draw, between, positive, real

MODES = "full", "same", "valid"


def increasing(n):
    return Draw(lambda rng: np.cumsum(rng.uniform(0.3, 1, n)) - 1.5)


CASES = [
    Case("convolve", lambda a, v: [np.convolve(*p, m) for m in MODES for p in ((a, v), (v, a))], real(7), real(4)),
    Case(
        "correlate",
        lambda a, v: [np.correlate(*p, m) for m in MODES for p in ((a, v * (1 + 2j)), (v, a), (v, v), (a[:3], v))],
        real(7),
        real(4),
    ),
    Case(
        "interp",
        lambda x, xp, fp: (
            np.interp(x, xp, fp),
            np.interp(x, xp, 1j * fp, left=fp[1], right=2),
            np.interp(x[0, 0], [-3, 0, 3], [1, 4, 2]),
            np.interp(x, xp[::-1], fp, period=1 + xp[0] ** 2),
            np.interp(x, xp[:1], fp[:1], 0.5),
        ),
        between(-2, 3, 3, 4),
        increasing(5),
        real(5),
    ),
    Case("sinc", lambda x: (np.sinc(x), np.sinc(0.1 * x), np.sinc(x * (1 + 0.3j)), np.sinc(x[0])), real(6)),
    Case("i0", lambda x, b: (np.i0(3 * x), np.i0(x[0]), np.kaiser(6, 4 * b), np.kaiser(1, b)), real(6), positive()),
    Case(
        "emath",
        lambda x: (
            [f(y) for f in (np.emath.sqrt, np.emath.log, np.emath.log2, np.emath.log10) for y in (x, -x)],
            [f(x / 3) for f in (np.emath.arccos, np.emath.arcsin, np.emath.arctanh)],
            np.emath.logn(x + 1, -x),
            np.emath.power(-x, x),
            np.real_if_close(x + 0j),
            np.real_if_close(x * 1j),
        ),
        positive(3),
    ),
]
