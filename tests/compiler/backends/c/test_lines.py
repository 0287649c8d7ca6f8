"""The short routines that loops call in C, against NumPy at their edges."""

import itertools

import numpy as np
import pytest
from native_helpers import agrees_in_c, assert_alike, in_c, native

EDGES = np.array([-np.inf, -7.5, -1.0, -0.0, 0.0, 0.1, 1.0, 1.0, 2.5, 1e30, np.inf, np.nan])
FLOATS = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def value_in_c(fn, *args):
    f = native(fn, *args, argnums=None)
    assert not f.stats.numpy_calls
    return in_c(f, *args)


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
