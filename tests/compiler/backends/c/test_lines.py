"""The short routines that loops call in C, against NumPy at their edges."""

import itertools

import numpy as np
import pytest
from native_helpers import agrees_in_c, assert_alike, in_c, native, value_in_c
from scipy import interpolate, signal, spatial, special

import gradfuse as gf

EDGES = np.array([-np.inf, -7.5, -1.0, -0.0, 0.0, 0.1, 1.0, 1.0, 2.5, 1e30, np.inf, np.nan])
FLOATS = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@FLOATS
def test_searches_remainders_and_masks(dtype):
    def fn(edges, pairs, triples):
        a, b = pairs.T
        searches = [np.searchsorted(edges, a, side) for side in ("left", "right")]
        extremes = [triples.argmax(1), triples.argmin(-1, keepdims=True), np.argmax(triples), triples.argmin(0)]
        return *searches, *extremes, a % b, a // b, np.flatnonzero(a > 1), a[a < b], np.cumprod(triples, 1)

    args = [np.array(x, dtype) for x in (EDGES, *(list(itertools.product(EDGES, repeat=n)) for n in (2, 3)))]
    with np.errstate(all="ignore"):
        for found, expected in zip(value_in_c(fn, *args), fn(*args), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
            np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@FLOATS
def test_small_matrices_and_their_gradients(dtype):
    def fn(stacks):
        total = 0.0
        for a in stacks:
            sign, logarithm = np.linalg.slogdet(a)
            total += np.sum(np.sin(np.linalg.inv(a))) + np.sum(np.linalg.det(a) + sign * logarithm)
            total += np.sum(np.linalg.solve(a.mT, a[..., :2] + 1) ** 2)
        return total

    rng = np.random.default_rng(0)
    stacks = [(rng.normal(0, 0.2, (3, n, n)) + np.eye(n)[::-1]).astype(dtype) for n in (1, 2, 3, 8)]
    assert not agrees_in_c(fn, stacks, tolerance=1e-4 if dtype is np.float32 else 1e-11).stats.numpy_calls


def test_singular_and_badly_scaled_matrices():
    singular, scaled = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]), np.diag([1e200, 1e200, 1e-300])
    determinant = native(np.linalg.det, singular)
    assert in_c(determinant, singular) == 0
    assert_alike(determinant(scaled), np.float64(1e100))
    assert_alike(determinant.grad(singular), np.array([[4.0, 4, -4], [-2, -2, 2], [0, 0, 0]]))
    assert value_in_c(lambda a: tuple(np.linalg.slogdet(a)), singular) == (0, -np.inf)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        native(np.linalg.inv, scaled, argnums=None)(singular)


@pytest.mark.parametrize("compiled", [value_in_c, lambda fn, *args: gf.compile(fn, *args, argnums=None)(*args)])
@FLOATS
def test_long_sorts_and_many_searches(dtype, compiled):
    def fn(rows, counts, x, tables):
        orders = np.argsort(rows, kind="stable"), np.argsort(rows[0]), np.argsort(counts, stable=True), np.sort(rows, 0)
        return orders, [np.searchsorted(table, x, side) for table in tables for side in ("left", "right")]

    rng = np.random.default_rng(0)
    close = 1 + np.finfo(dtype).eps * rng.integers(900, size=1000)  # which differ only in their lowest bits
    rows = np.array([rng.standard_normal(1000), close, rng.choice(EDGES, 1000)], dtype)
    even = np.linspace(-2, 2, 41, dtype=dtype)
    tables = [even, even**3, np.repeat(even, 2), EDGES.astype(dtype), even[:1]]
    x = np.concatenate([rng.standard_normal(9000), even, even**3, EDGES], dtype=dtype)
    args = rows, rng.integers(-(2**62), 2**62, 500) // 2 ** rng.integers(62, size=500), x, tables
    np.testing.assert_equal(compiled(fn, *args), fn(*args))


@FLOATS
def test_scans_filters_and_bins_with_their_gradients(dtype):
    def fn(x, taps, groups):
        results = [np.cumprod(x, 1), np.maximum.accumulate(x, 1), np.logaddexp.accumulate(x, 0), np.median(x, 1)]
        results += [signal.lfilter(taps[:2], [1, *taps[2:] / 9], x), signal.convolve2d(x, taps.reshape(2, 2))]
        results += [np.convolve(taps, x[0]), np.bincount(groups, x[1], 6), np.interp(x, np.arange(4) - 1.5, taps)]
        results += [interpolate.CubicSpline(np.arange(4.0), taps)(x[2]), spatial.distance.pdist(x)]
        np.maximum.at(top := np.zeros(9, x.dtype), groups, x[3])
        return sum(np.sum(np.tanh(r)) for r in (*results, top)), results

    rng = np.random.default_rng(1)
    x, taps = rng.standard_normal((5, 11)).round(1).astype(dtype), rng.standard_normal(4).astype(dtype)
    options = {"argnums": (0, 1), "has_aux": True, "tolerance": 1000 * np.finfo(dtype).eps}
    assert not agrees_in_c(fn, x, taps, rng.integers(8, size=11), **options).stats.numpy_calls


def test_special_functions_by_their_own_loops_and_written_out():
    def fn(x, order):
        y = 0.2 + x * x
        results = [special.jv(order, x), special.j1(x), special.i1e(x), special.i1(x), special.gamma(y), np.sinc(x)]
        results += [special.betaln(y, 1e-6 + y[::-1] ** 9), special.psi(y), special.xlogy(x, y), special.airy(x)[2]]
        results += [special.zeta(3, y), special.hankel1(0, y).imag]
        return sum(np.sum(np.tanh(r)) for r in results), results

    args = np.linspace(-3, 3, 601), np.arange(3.0)[:, None]
    assert not agrees_in_c(fn, *args, has_aux=True, tolerance=1e-10).stats.numpy_calls


@pytest.mark.parametrize("backend", ["numpy", "native"])
@FLOATS
def test_tables_of_whole_powers(dtype, backend):
    def fn(x):
        k = np.arange(40, dtype=dtype)
        return x[:, None] ** k, x ** k[:0:-3, None], x[:, None] ** k[[5, 0, 2, 2]]

    x = np.concatenate([EDGES, np.linspace(-1.5, 1.5, 31)], dtype=dtype)
    f = gf.compile(fn, x, argnums=None, backend=backend)
    with np.errstate(all="ignore"):
        for found, expected in zip(f(x), fn(x)):
            np.testing.assert_allclose(found, expected, rtol=20 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)
    assert "power(" not in str(f.graph)
    slope = gf.grad(lambda x: np.sum(x[:, None] ** np.arange(5)), backend=backend)(x := x[2:9])
    np.testing.assert_allclose(slope, 1 + 2 * x + 3 * x**2 + 4 * x**3, rtol=1e-6)
