"""Constant sparse matrices with traced arrays."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import gradfuse as gf

DENSE = np.array([[2.0, 0, 1], [0, 0, 0], [0, -3, 0], [1, 0, 4]])


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_products(format, kind):
    def loss(A):
        return lambda x, y: np.sum((A @ x) ** 2) + np.sum((y @ A) ** 3) + A.dot(x[:, 0]) @ y + np.sum(A.T @ y)

    args = np.arange(6.0).reshape(3, 2), np.arange(4.0)
    matrices = getattr(sp, f"{format}_{kind}")(DENSE), DENSE
    found, expected = (gf.compile(loss(A), *args, argnums=(0, 1)).value_and_grad(*args) for A in matrices)
    assert_allclose(found[0], expected[0])
    for mine, theirs in zip(found[1], expected[1]):
        assert_allclose(mine, theirs)


def test_star_is_a_product_only_for_the_matrix_classes():
    matrix, array, x = sp.csr_matrix(DENSE), sp.csr_array(DENSE), np.ones(3)
    assert_allclose(gf.compile(lambda x: np.sum(matrix * x) + np.sum(x * matrix.T), x).grad(x), 2 * DENSE.sum(0))
    assert_allclose(gf.compile(lambda x: (array * x)[0, 2], x).grad(x), [0, 0, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float64, np.complex64])
def test_dtypes(dtype):
    A, x = sp.csr_array(DENSE.astype(dtype)), np.ones(3, np.float32)
    assert_allclose(gf.compile(lambda x: A @ x, x, argnums=None)(x), A @ x, strict=True)


def test_large_matrix_stays_sparse_when_saved(tmp_path):
    n = 100_000
    A = sp.diags([1.0, -2.0], [0, 1], shape=(n, n), format="csr")
    x = np.linspace(0, 1, n)
    gf.compile(lambda x: np.sum((A @ x) ** 2), x).save(tmp_path / "model.py")
    assert_allclose(gf.load(tmp_path / "model.py").grad(x), 2 * A.T @ (A @ x), atol=1e-12)


def test_captured_matrix_is_a_snapshot():
    A = sp.csr_array(DENSE)
    compiled = gf.compile(lambda x: np.sum(A @ x), np.ones(3))
    A.data *= 2
    assert_allclose(compiled.grad(np.ones(3)), DENSE.sum(0))


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_spsolve(shape):
    square = DENSE[[0, 2, 3]]
    A, b = sp.csc_array(square), np.ones(shape)
    assert_allclose(gf.compile(lambda b: spsolve(A, b), b, argnums=None)(b), spsolve(A, b), strict=True)
    inverse = np.linalg.inv(square)
    assert_allclose(gf.compile(lambda b: np.sum(spsolve(A, b) ** 2), b).grad(b), 2 * inverse.T @ inverse @ b)


@pytest.mark.parametrize("make", [sp.csr_array, sp.coo_matrix, sp.lil_array, sp.dok_array])
def test_captured_matrix_is_followed(make):
    A = make(DENSE)
    gradient = gf.grad(lambda x: np.sum(A @ x))
    gradient(np.ones(3))
    if A.format == "coo":
        A.data[0] = 7
    else:
        A[0, 0] = 7
    assert_allclose(gradient(np.ones(3)), A.toarray().sum(0))


def test_matrix_as_an_argument():
    gradient = gf.grad(lambda x, A: np.sum(A @ x))
    for scale in 1, 2:
        assert_allclose(gradient(np.ones(3), sp.csr_array(scale * DENSE)), scale * DENSE.sum(0))
