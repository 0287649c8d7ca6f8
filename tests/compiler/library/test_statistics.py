"""Running products at zeros, ties, NaNs, data that differs from the example, and refusals."""

import statistics

import numpy as np
import pytest
from op_table.statistics import METHODS

import gradfuse as gf

NAN, INF = np.nan, np.inf


def gradients(fn, x):
    x = np.array(x, float)
    with np.errstate(all="ignore"):
        return [gf.eager.value_and_grad(fn)(x)[1], gf.compile(fn, x).grad(x)]


def hessian(fn, x):
    slope = gf.eager.value_and_grad(fn)
    return [gf.eager.value_and_grad(lambda x, i=i: slope(x)[1][i])(np.array(x))[1] for i in range(len(x))]


def root_of_each(fn):
    """An infinite slope at each 0, and NaN at each negative number."""
    return lambda x: fn(np.sqrt(x))


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda x: np.cumprod(x).sum(), [2, 0, 3, 0], [1, 8, 0, 0]),
        (lambda x: np.cumprod(x)[-1], [1e-200, 1e-200, 2], [2e-200, 2e-200, 0]),
        (lambda x: np.cumprod(x)[-1], [1e-150, 1e-150, 1e200, 1e200], [1e250, 1e250, 1e-100, 1e-100]),
        (lambda x: np.cumprod(x)[1], [2, 3, INF, NAN], [3, 2, 0, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (root_of_each(lambda x: np.cumsum(x)[0]), [4, 0, -1], [0.25, 0, 0]),
        (root_of_each(lambda x: np.cumprod(x)[0]), [4, 0, -1], [0.25, 0, 0]),
        (lambda x: np.maximum.accumulate(x).sum(), [1, 1, 0, 2], [2, 1, 0, 1]),
        (lambda x: np.logaddexp.accumulate(x)[-1], [-INF, -INF, 1000, 1000], [0, 0, 0.5, 0.5]),
        (np.median, [2, 1, 2, 3, 2], [1 / 3, 0, 1 / 3, 0, 1 / 3]),
        (np.median, [1, 1, 2, 3], [0.25, 0.25, 0.5, 0]),
        (root_of_each(np.median), [0, 4, INF], [0, 0.25, 0]),
        (root_of_each(lambda x: np.quantile(x, 1.0)), [0, 4], [0, 0.25]),
        (lambda q: np.quantile(np.array([0.0, 1, 4]), q).sum(), [0, 0.7, 1], [2, 6, 6]),
        (lambda x: np.unique(x).sum(), [1, 2, 1], [0.5, 1, 0.5]),
        (root_of_each(np.nansum), [4, -1], [0.25, 0]),
        (root_of_each(np.nanprod), [4, -1], [0.25, 0]),
        (root_of_each(np.nanmean), [4, -1, 1], [0.125, 0, 0.25]),
        (root_of_each(np.nanmax), [4, -1, 4], [0.125, 0, 0.125]),
        (root_of_each(np.nanmedian), [4, -1, 1], [0.125, 0, 0.25]),
        (root_of_each(np.nanvar), [9, -1, 1], [1 / 6, 0, -0.5]),
        (root_of_each(lambda x: np.nan_to_num(x).sum()), [4, -1], [0.25, 0]),
        (np.nanstd, [1, NAN, 1], [0, 0, 0]),
        (root_of_each(lambda x: np.histogram([0.5, 7], 2, (0, 1), weights=x)[0].sum()), [4, 0], [0.25, 0]),
    ],
)
def test_gradient_at_a_hard_point(fn, x, expected):
    for found in gradients(fn, x):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "reduce", [np.nanmean, np.nanvar, np.nanstd, np.nanmin, np.nanmedian, lambda x, axis: np.nanquantile(x, 0.3, axis)]
)
def test_a_row_of_nans_spoils_nothing(reduce):
    alone = gradients(lambda x: reduce(x, axis=0), [1, 2, 4])[0]
    for found in gradients(lambda x: np.nansum(reduce(x, axis=1) * x[0, 0] ** 0), [[1, 2, 4], [NAN] * 3]):
        np.testing.assert_allclose(found, [alone, [0, 0, 0]])


@pytest.mark.parametrize("x", [[0.0, 0, 3], [2.0, 0, 3], [2.0, 1e-12, 3]])
def test_second_derivatives_of_products(x):
    a, b, c = x
    for fn in np.prod, lambda x: np.cumprod(x)[-1]:
        np.testing.assert_allclose(hessian(fn, x), [[0, c, b], [c, 0, a], [b, a, 0]], rtol=1e-12)


def test_second_derivatives_where_a_function_is_smooth_across_a_kink():
    np.testing.assert_allclose(hessian(lambda x: np.sum(np.sort(x) ** 2), [1.0, 1, 1]), 2 * np.eye(3))
    built_in = hessian(lambda x: np.corrcoef(x, [-1, 0, 1])[0, 1], [-1.0, 0, 1])
    np.testing.assert_allclose(built_in, -np.outer([1, -2, 1], [1, -2, 1]) / 12, atol=1e-12)


ANY_LENGTH = {
    "running": lambda x: [np.cumsum(x), np.cumprod(x), np.maximum.accumulate(x), np.diff(x), np.unwrap(3 * x)],
    "ranks": lambda x: [np.sort(x), np.median(x), np.nanmedian(x), np.median(x[x > 2])],
    "quantiles": lambda x: [np.nanquantile(x, np.linspace(0, 1, 15), method=method) for method in METHODS],
    "weighted": lambda x: [np.nanquantile(x, [0, 0.5], method="inverted_cdf", weights=np.arange(len(x)) + 1)],
    "nans": lambda x: [np.nanmean(x), np.nanvar(x, ddof=1), np.nanmax(x), np.nan_to_num(x)],
    "unique": lambda x: [*np.unique(x, True, True, True), *np.unique_counts(x), np.trim_zeros(x)],
    "bins": lambda x: [*np.histogram(x[x > 2], 3), np.digitize(x, [2, 1, 0]), np.bincount(2 * (x > 1), x)],
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ANY_LENGTH)
def test_one_module_serves_all_data(name, tmp_path):
    fn = ANY_LENGTH[name]
    gf.compile(lambda x: (sum(np.sum(r) for r in fn(x)), fn(x)), gf.spec(("n",)), has_aux=True).save(tmp_path / "m.py")
    module = gf.load(tmp_path / "m.py")
    for x in map(np.array, ([0.0, 1, 2, 2, 1, 3, 0], [1, NAN, 4, NAN, 0, 5], [NAN, NAN], [1.0])):
        for found, expected in zip(module.value_and_grad(x)[0][1], fn(x), strict=True):
            np.testing.assert_allclose(found, expected, strict=True)


def test_sorted_and_statistics_need_no_guards():
    def fn(x):
        values = [x[0], 2 * x[1], 1.5, x[2]]
        return sorted(values)[0] + sorted(values, key=lambda v: -v)[1] + statistics.median(values)

    compiled = gf.compile(fn, gf.spec((3,)))
    np.testing.assert_equal(compiled.grad(np.array([0.0, 1, 3])), [1, 3, 0])
    np.testing.assert_equal(compiled.grad(np.array([3.0, 0, 2])), [0, 2, 1.5])


def test_sorted_leaves_other_items_to_python():
    def fn(x):
        names = sorted({"b": 0, "a": 1}, reverse=True)
        return x[names.index("a")] + 2 * x[sorted(range(3), key=lambda i: x[i])[0]] + statistics.mean([1, 2])

    for found in gradients(fn, [3, 2, 1]):
        np.testing.assert_equal(found, [0, 1, 2])


def test_a_saved_module_checks_q(tmp_path):
    x = np.arange(4.0)
    gf.compile(lambda x, q: np.quantile(x, q), x, 0.5).save(tmp_path / "m.py")
    with pytest.raises(ValueError, match="between 0 and 1"):
        gf.load(tmp_path / "m.py").value(x, 1.5)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: np.percentile(x, 101), "between 0 and 100"),
        (lambda x: np.quantile(x, 0.5, method="best"), "no method"),
        (lambda x: np.quantile(x, 0.5, weights=x), "with weights"),
        (lambda x: np.quantile(x + 1j, 0.5), "complex"),
        (lambda x: np.sort(x, order="name"), "order="),
        (lambda x: np.partition(x, 3), "out of bounds"),
        (lambda x: np.diff(x, -1), "order"),
        (lambda x: np.gradient(x[:2], edge_order=2), "at least 3"),
        (lambda x: np.average(x, weights=[1, 2]), "do not fit"),
        (lambda x: np.cov(x, fweights=[1, 0.5, 1]), "whole"),
        (lambda x: np.bincount(x), "integers"),
        (lambda x: np.bincount([0], x), "do not fit"),
        (lambda x: np.digitize(x, [0, 2, 1]), "rise or fall"),
        (lambda x: np.histogram(x, [1, 0])[0], "rise"),
        (lambda x: statistics.mean(x.astype(int)), "integers"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.compile(lambda x: np.sum(fn(x)) * 1.0, np.ones(3))
