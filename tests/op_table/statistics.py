import statistics

import numpy as np

from op_table import Case, between, positive, real

HOLES = np.array([[0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 1, 0]], bool)
GROUPS = np.array([7, 2, 7, 4, 2, 7])
METHODS = [
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "linear",
    "median_unbiased",
    "normal_unbiased",
    "lower",
    "higher",
    "midpoint",
    "nearest",
]


def with_holes(fn):
    return lambda x: fn(np.where(HOLES, np.nan, x))


def replaced(x, fill):
    y = np.where(HOLES, np.nan, x) + [0, 0, np.inf, 0, -np.inf]
    z = y.copy()
    np.nan_to_num(z[:, :2], copy=False)
    return np.nan_to_num(y, nan=fill, posinf=2 * fill, neginf=-1), z[:, :2]


def grouped(x, groups):
    labels, first, inverse, counts = np.unique(groups, True, True, True)
    means = np.bincount(inverse, x) / counts
    return labels, first, x - means[inverse], np.unique_counts(groups).counts, np.bincount(groups, minlength=9)


def group_extremes(x, groups):
    top, bottom = np.full((8, 2), -1, x.dtype), x.T.copy()
    np.maximum.at(top, groups, x)
    np.minimum.at(bottom, (slice(None), groups - 5), x[:, 0] / 2)
    return top, bottom


def sets(x, k):
    a, b = x[:4], x[[5, 3, 2, 3]]
    both = np.intersect1d(a, b, return_indices=True)
    return np.union1d(a, b), both, np.setdiff1d(a, b), np.setxor1d(a, b), np.setdiff1d(k, [2])


def questions(x, k):
    return (
        x * np.isclose(x, x[0], atol=0.5),
        np.where(np.allclose(x, x) & np.array_equal(k, k + 1) | np.array_equiv(x, x), x, 0),
        np.isin(k, [2, 4]),
        (np.isposinf(x), np.isneginf(x), np.isreal(x), np.iscomplex(x + 1j * (k - 2))),
        (np.digitize(x, [-1, 0, 1]), np.digitize(k, [7, 4, 2], right=True)),
    )


def positions(x):
    best = np.unravel_index(np.argmax(x), x.shape)
    flat = np.ravel_multi_index(np.argwhere(x > 0).T, (2, 5), ("wrap", "raise"), "F")
    return x[best], flat, np.unravel_index(flat, (2, 5), "F"), np.trim_zeros(x[0] * [0, 1, 1, 0])


def from_the_standard_library(x):
    values = [float(v) for v in x]
    return (
        [f(values) for f in (statistics.mean, statistics.median, statistics.variance, statistics.pstdev)],
        (statistics.fmean(v * v for v in x), statistics.stdev(values), statistics.median_low(x)),
        (sorted(x), sorted(values, key=abs, reverse=True)),
    )


CASES = [
    Case("median", lambda x: (np.median(x), np.median(x, 1), np.median(x, (2, 0), keepdims=True)), real(2, 3, 2)),
    Case(
        "quantile",
        lambda x, q: (np.quantile(x, q, 1), np.percentile(x, 30, keepdims=True)),
        real(3, 5),
        between(0, 1, 2),
    ),
    Case("methods", lambda x, q: [np.quantile(x, q, method=m) for m in METHODS], real(6), between(0, 1, 3)),
    Case(
        "weighted-quantile",
        lambda x, w: np.quantile(x, [0, 0.4, 1], 1, method="inverted_cdf", weights=w),
        real(2, 6),
        GROUPS - 2,
    ),
    Case(
        "average",
        lambda x, w: (np.average(x, 0, returned=True), np.average(x, 1, w[:, 0], True), np.average(x, (1, 0), w)),
        real(2, 3),
        positive(3, 2),
    ),
    Case(
        "cov",
        lambda x, w: (np.cov(x), np.cov(x.T, w, False, True), np.cov(x, fweights=GROUPS, aweights=w), np.cov(w)),
        real(2, 6),
        positive(6),
    ),
    Case("corrcoef", lambda x: (np.corrcoef(x[0], x[1]), np.corrcoef(x + 1j * x**2, rowvar=False)), real(4, 3)),
    Case(
        "nan-sums",
        with_holes(lambda x: (np.nansum(x), np.nanprod(x, 1), np.nancumsum(x, 0), np.nancumprod(x, 1))),
        real(3, 5),
    ),
    Case(
        "nan-moments",
        with_holes(lambda x: (np.nanmean(x, 0), np.nanvar(x, 1, ddof=1), np.nanstd(x, keepdims=True))),
        real(3, 5),
    ),
    Case(
        "nan-extremes",
        with_holes(lambda x: (np.nanmax(x, 1), np.nanmin(x, initial=0.0), np.nanargmax(x, 0), np.nanargmin(x))),
        real(3, 5),
    ),
    Case(
        "nan-ranks",
        with_holes(lambda x: (np.nanmedian(x, 1), np.nanquantile(x, [0.2, 1], 0), np.nanpercentile(x, 35))),
        real(3, 5),
    ),
    Case("nan_to_num", replaced, real(3, 5), real()),
    Case("groups", grouped, real(6), GROUPS),
    Case(
        "unique", lambda x: (np.unique_all(x[[0, 1, 0]]), np.unique(x[:, [2, 0, 2]], True, True, True, 1)), real(2, 3)
    ),
    Case("group-extremes", group_extremes, real(6, 2), GROUPS),
    Case("sets", sets, real(6), GROUPS),
    Case(
        "histogram",
        lambda x, w: (
            np.histogram(x, 3, weights=w, density=True),
            np.histogram(x, [-1, 0, 2], weights=w),
            np.histogram(x, "sturges", (-1, 1)),
        ),
        real(9),
        positive(9),
    ),
    Case(
        "histogramdd",
        lambda x, w: (np.histogram2d(*x.T, [-1, 0, 2], weights=w), np.histogramdd(x, (2, 3), [None, (-1, 1)], True, w)),
        real(9, 2),
        positive(9),
    ),
    Case("questions", questions, real(6), GROUPS),
    Case("positions", positions, real(3, 4)),
    Case("standard-library", from_the_standard_library, real(4)),
]
