"""A warm value-and-gradient call through a library, beside the same arithmetic written out.

    python benchmarks/libraries.py [rows ...]

Both run on the native back end, and must agree first. A time is the least of alternating rounds.
"""

import sys
import timeit

import numpy as np
import pandas as pd
from astropy import units
from scipy import stats
from sklearn import metrics, preprocessing

import gradfuse as gf

ROUNDS, SECONDS = 15, 0.02


def pairs(rows):
    rng = np.random.default_rng(0)
    x, y, group = rng.standard_normal((rows, 3)), rng.uniform(1, 2, rows), np.arange(rows) % 10
    counts, frame = np.bincount(group), pd.DataFrame({"y": y, "note": [f"row {i}" for i in range(rows)]})

    def scaled(w):
        z = x * w + w**2 * x**2
        return np.sum(np.tanh((z - z.mean(0)) / z.std(0)))

    def gumbel(w):
        z = (y - x @ w) / w[0]
        return np.sum(-z - np.exp(-z) - np.log(w[0]))

    return {
        "sklearn, mean_squared_error": (
            lambda w: metrics.mean_squared_error(y, x @ w),
            lambda w: np.mean((y - x @ w) ** 2),
        ),
        "sklearn, StandardScaler": (
            lambda w: np.sum(np.tanh(preprocessing.StandardScaler().fit_transform(x * w + w**2 * x**2))),
            scaled,
        ),
        "scipy, gumbel_r.logpdf": (lambda w: stats.gumbel_r.logpdf(y, x @ w, w[0]).sum(), gumbel),
        "astropy, Quantity": (
            lambda w: np.sum(((x @ w) * units.km / (y * units.hour)).to_value("m/s") ** 2),
            lambda w: np.sum((x @ w / y / 3.6) ** 2),
        ),
        "pandas, groupby": (
            lambda w: (pd.Series(x @ w).groupby(group).mean() ** 2).sum(),
            lambda w: np.sum((np.bincount(group, x @ w) / counts) ** 2),
        ),
        "pandas, a frame with a text column": (
            lambda w: ((frame["y"] - x @ w) ** 2).sum(),
            lambda w: np.sum((y - x @ w) ** 2),
        ),
    }


def main(sizes):
    w = np.array([1.5, 0.3, -0.2])
    print("| Call | Rows | Through the library (us) | Written out (us) | Ratio |\n|---|--:|--:|--:|--:|")
    for rows in sizes:
        for name, pair in pairs(rows).items():
            both = [gf.value_and_grad(fn, backend="native") for fn in pair]
            np.testing.assert_allclose(*(np.append(*f(w)) for f in both), rtol=1e-7, atol=1e-8)
            timers = [timeit.Timer(lambda f=f: f(w)) for f in both]
            number = max(1, int(SECONDS / timers[0].timeit(1)))
            theirs, ours = np.min([[t.timeit(number) / number * 1e6 for t in timers] for _ in range(ROUNDS)], axis=0)
            print(f"| {name} | {rows:,} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [1000, 200_000])
