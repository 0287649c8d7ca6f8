"""Stacks of small matrices, factorisations and products in C, against NumPy and SciPy."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from native_helpers import agrees_in_c, assert_alike, in_c, native, value_in_c

import gradfuse as gf

RNG = np.random.default_rng(0)
FLOATS = pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-10), (np.float32, 2e-3)])


@FLOATS
def test_stacks_whose_last_vector_is_not_full(dtype, tolerance):
    def fn(stacks):
        results = []
        for root in stacks:
            a = root @ root.mT + np.eye(root.shape[-1], dtype=dtype)
            factor = np.linalg.cholesky(a)
            results += [factor, np.linalg.eigvalsh(a + np.tril(root, -1), "U"), scipy.linalg.expm(root)]
            results += [scipy.linalg.solve_triangular(factor, root[..., :2], lower=True, trans=1), np.linalg.det(root)]
        return sum(np.sin(x).sum() for x in results), results

    stacks = [RNG.normal(0, 0.5, shape).astype(dtype) for shape in [(3, 67, 3, 3), (5, 7, 7)]]
    assert not agrees_in_c(fn, stacks, has_aux=True, tolerance=tolerance).stats.numpy_calls


def test_a_bad_matrix_anywhere_in_a_stack_raises():
    stack = np.tile(np.eye(3), (3001, 1, 1))
    f = native(lambda a: np.linalg.cholesky(a) + np.linalg.inv(a), stack, argnums=None)
    assert_alike(in_c(f, stack), 2 * stack)
    stack[-1, 2, 2] = 0
    with pytest.raises(np.linalg.LinAlgError):
        f(stack)


def test_eigenvalues_that_are_repeated_zero_huge_or_tiny():
    turn = np.linalg.qr(RNG.standard_normal((4, 4)))[0]
    spectra = np.array([[0, 0, 0, 0], [1, 1, 1, 2], [-1, 0, 0, 1], [1e-17, 1e-9, 1, 1]] * 3)
    scales = np.repeat([1, 1e290, 1e-290], 4)[:, None]
    found = value_in_c(np.linalg.eigvalsh, turn * (spectra * scales)[:, None] @ turn.T)
    np.testing.assert_allclose(found / scales, spectra, atol=2e-15)


def test_exponentials_of_stiff_decaying_and_far_from_normal_matrices():
    stack = np.array([[[-1e10, 0], [1e10, -1]], [[-50, 0], [1, -300]], [[1, 1e8], [0, -1]], [[0, 40], [-40, 0.0]]])
    with mpmath.workprec(200):
        exact = [np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float) for a in stack]
    np.testing.assert_allclose(value_in_c(scipy.linalg.expm, stack), exact, rtol=1e-12)


@FLOATS
def test_larger_factorisations_have_the_signs_of_numpy_and_scipy(dtype, tolerance):
    def fn(a, bands):
        symmetric, z = a @ a.T / 30 + np.eye(30, dtype=dtype), a + 1j * a.T
        results = [*np.linalg.eigh(symmetric), *np.linalg.svd(a[:20], False), *np.linalg.qr(a[:, :9])]
        results += [*scipy.linalg.eigh(a + a.T), *scipy.linalg.lu(a), np.linalg.inv(symmetric), np.linalg.pinv(a[:7])]
        results += [np.linalg.slogdet(a)[1], np.linalg.det(symmetric), scipy.linalg.expm(z / 9)]
        results += [np.linalg.solve(z, z.T[:, :2]), np.linalg.inv(z[:3, :3]), np.sort(abs(np.linalg.eigvals(z)))]
        results += [scipy.linalg.solve_banded((2, 1), bands, a[:, :3])]
        return sum(np.sum(abs(np.tanh(x.real)) ** 2) for x in results), results

    a, bands = RNG.standard_normal((30, 30)), RNG.standard_normal((4, 30)) + [[0], [4], [0], [0]]
    f = agrees_in_c(fn, a.astype(dtype), bands.astype(dtype), has_aux=True, tolerance=tolerance)
    assert set(f.stats.numpy_calls) <= {"slice", "contract", "put_slice"}  # of empty arrays


@FLOATS
def test_cholesky_and_symmetric_products_of_awkward_sizes(dtype, tolerance):
    def fn(x):
        factor = np.linalg.cholesky(np.cov(x, rowvar=False, dtype=dtype) + np.eye(x.shape[1], dtype=dtype))
        return np.sum(np.sin(scipy.linalg.solve_triangular(factor, x[:9].T, lower=True))), (factor, x @ x.T)

    x = RNG.standard_normal((211, 157)).astype(dtype)
    f = agrees_in_c(fn, x, has_aux=True, tolerance=tolerance)
    direction, exact = RNG.standard_normal(x.shape), x.astype(float)
    if dtype is np.float64:  # both back ends reverse the factorisation by halves
        slope = (fn(exact + 1e-6 * direction)[0] - fn(exact - 1e-6 * direction)[0]) / 2e-6
        assert np.vdot(f.grad(x)[0], direction) == pytest.approx(slope, rel=1e-6)
    assert f.c_source.count("SYMMETRIC, (Matrix)") + f.c_source.count("SYMMETRIC,\n") >= 2


def test_the_second_derivative_of_small_determinants_at_singular_ones():
    for n in 2, 3:
        a, h = np.ones((n, n)) + np.arange(n), RNG.standard_normal((n, n))
        slope = gf.grad(np.linalg.det)
        np.testing.assert_allclose(gf.jvp(slope, [a], [h])[1], (slope(a + h) - slope(a - h)) / 2, atol=1e-12)


def test_ties_still_warn():
    f = native(lambda a: np.linalg.eigh(a)[1][0, 0] ** 2 + np.linalg.eigh(a)[1][1, 0], np.diag([1.0, 2, 3]))
    assert not f.stats.numpy_calls
    with pytest.warns(RuntimeWarning, match="repeated eigenvalue"):
        f.grad(np.diag([1.0, 1, 3]))
