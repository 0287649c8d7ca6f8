"""Linear algebra where the textbook rules break down, against closed forms."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as la
from numpy.testing import assert_allclose

import gradfuse as gf

pytestmark = pytest.mark.filterwarnings("error:the gradient may be incomplete")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def definite(*shape):
    a = normal(*shape)
    return a @ a.mT / shape[-1] + np.eye(shape[-1])


def assert_gradient(fn, a, expected, tolerance=1e-11):
    for run in gf.eager.value_and_grad(fn), gf.compile(fn, a).value_and_grad:
        value, gradient = run(a)
        assert_allclose(value, fn(a), atol=1e-12)
        assert_allclose(gradient, expected, atol=tolerance, equal_nan=False)


def differences(fn, a, step=1e-6):
    steps = step * np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([(fn(a + h) - fn(a - h)) / (2 * step) for h in steps], a.shape)


def likelihood(a):
    factor = la.cholesky(a)
    return 2 * np.log(la.diagonal(factor)).sum()


def folded(symmetric):
    return np.tril(symmetric) + np.tril(symmetric, -1)


@pytest.mark.parametrize("shape", [(3, 3), (150, 150), (2, 3, 3), (2, 30, 30)])
def test_cholesky_ignores_the_other_triangle(shape):
    a = definite(*shape)
    assert_gradient(likelihood, np.where(np.tri(shape[-1]), a, np.nan), folded(la.inv(a)))


def test_stack_of_large_triangular_systems():
    a, b = np.triu(definite(2, 20, 20)), normal(2, 20, 1)
    assert_gradient(lambda b: sl.solve_triangular(a, b).sum(), b, la.inv(a).sum(-2)[..., None])


@pytest.mark.parametrize("fn", [la.cholesky, la.inv, lambda a: sl.solve_triangular(a, a[0]), lambda a: la.solve(a, a)])
def test_failure_is_numpys(fn):
    compiled = gf.compile(lambda a: fn(a).sum(), np.eye(2))
    with pytest.raises(la.LinAlgError):
        compiled.value_and_grad(np.zeros((2, 2)))


def test_saved_module_runs_without_scipy(tmp_path):
    a = definite(5, 5)
    gf.compile(likelihood, a).save(tmp_path / "model.py")
    np.savez(tmp_path / "case.npz", a=a, expected=folded(la.inv(a)))
    script = (
        "import sys; sys.modules['scipy'] = sys.modules['gradfuse'] = None\n"
        "import numpy as np, model; case = np.load('case.npz')\n"
        "np.testing.assert_allclose(model.grad(case['a']), case['expected'], atol=1e-12)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("a", [[[2, 0, 1], [1, 3, -1], [4, 0, 2]], np.ones((3, 3)), np.zeros((3, 3))])
def test_determinant_of_a_singular_matrix(a):
    def cofactors(a):
        return np.cross(a[[1, 2, 0]], a[[2, 0, 1]])

    a, h = np.array(a, float), normal(3, 3)
    assert_gradient(la.det, a, cofactors(a))
    slope = gf.eager.value_and_grad(la.det)
    assert_gradient(lambda a: np.sum(slope(a)[1] * h), a, (cofactors(a + h) - cofactors(a - h)) / 2)


def test_third_derivative_of_determinant():
    h = normal(3, 3)

    def along(fn):
        return lambda a: np.sum(gf.eager.value_and_grad(fn)(a)[1] * h)

    assert_allclose(along(along(along(la.det)))(definite(3, 3)), 6 * la.det(h))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "fn, bad",
    [
        (lambda a: la.slogdet(a)[1], 0.0),
        (la.det, np.nan),
        (la.inv, np.nan),
        (lambda a: la.solve(a, np.ones(2)), np.nan),
        (lambda a: sl.solve_triangular(a, np.ones((2, 2, 1)), check_finite=False), np.nan),
    ],
)
def test_discarded_matrix_contributes_nothing(fn, bad):
    good = np.stack([definite(2, 2)] * 2)
    a = np.stack([good[0], np.full((2, 2), bad)])
    assert_gradient(lambda a: fn(a)[0].sum(), a, differences(lambda a: fn(a)[0].sum(), good), 1e-8)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: np.sum(la.eigvalsh(a) ** 3),
        lambda a: la.eigh(a)[0].sum() + np.sum(la.eigh(a)[1][:, -1] ** 2 * np.arange(3)),
        lambda a: np.sum(((v := la.eigh(a)[1][:, :2]) @ v.T) * normal(3, 3)),
        lambda a: np.sum(np.matmul(*la.svd(a)[::2]) * normal(3, 3)),
        lambda a: la.norm(a, "nuc"),
        lambda a: np.sum(la.pinv(a) * normal(3, 3)),
        lambda a: np.sum(sl.expm(a) * normal(3, 3)),
        lambda a: np.sum(sl.sqrtm(a).real * normal(3, 3)),
    ],
)
@pytest.mark.parametrize("basis", [np.eye(3), la.qr(normal(3, 3)).Q])
def test_smooth_functions_at_repeated_values(fn, basis):
    a = basis @ np.diag([1.0, 1.0, 3.0]) @ basis.T
    assert_gradient(fn, a, differences(fn, a), 1e-7)


def rebuilt(f, form=lambda v, x: (v * x[..., None, :]) @ v.conj().mT):
    def fn(a):
        w, v = la.eigh(a)
        return form(v, f(w))

    return fn


def stretched(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return (u * s**3) @ vh


def whitened(a):
    w, v = la.eigh(a)
    return np.sum(((v / np.sqrt(w)).T @ normal(3)) ** 2)


def from_two_calls(a):
    squares = la.eigvalsh(0.5 * (a + a.T)) ** 2
    v = la.eigh(0.5 * (a + a.T))[1]
    return (v * squares) @ v.T


@pytest.mark.parametrize(
    "fn, same",
    [
        (rebuilt(np.exp), sl.expm),
        (rebuilt(np.log, lambda v, x: v @ np.diag(x) @ v.T), lambda a: sl.logm(a).real),
        (rebuilt(np.square, lambda v, x: np.einsum("ik,k,jk->ij", v, x, v)), lambda a: a @ a),
        (rebuilt(np.reciprocal, lambda v, x: v @ (x * (v.T @ normal(3)))), lambda a: la.solve(a, normal(3))),
        (whitened, lambda a: normal(3) @ la.solve(a, normal(3))),
        (from_two_calls, lambda a: a @ a),
        (stretched, lambda a: a @ a.T @ a),
    ],
)
def test_matrix_function_at_and_near_ties(fn, same):
    def loss(fn):
        return lambda a: np.sum(np.sin(0.1 * fn(a + a.T) + normal(3, 3)))

    q = la.qr(normal(3, 3)).Q
    runs = gf.eager.value_and_grad(loss(fn)), gf.compile(loss(fn), np.eye(3)).value_and_grad
    for gap, a in (0, np.eye(3)), *[(x, q * [1, 1 + x, 2] @ q.T) for x in (0, *10.0 ** np.arange(-15, -3))]:
        error = 1e-12 + 10 * min(gap, 1e-15 / (gap or 1))  # of the limit, or of the quotient
        expected = gf.eager.value_and_grad(loss(same))(a / 2)[1]
        for run in runs:
            assert_allclose(run(a / 2)[1], expected, rtol=0, atol=error)


def test_ties_in_complex_stacked_and_tall_matrices():
    def loss(fn):
        def of(x):
            a = x[0] + 1j * x[1]
            return np.sum(np.abs(fn(a + a.conj().mT) + normal(2, 3, 3) * (1 + 2j)) ** 2)

        return of

    x = np.array([[np.eye(3), normal(3, 3)], [np.zeros((3, 3)), definite(3, 3)]])
    assert_gradient(loss(rebuilt(np.square)), x, gf.eager.value_and_grad(loss(lambda a: a @ a))(x)[1], 1e-9)
    for a in np.eye(3, 2), np.eye(2, 3):
        assert_gradient(reassembled, a, np.ones_like(a))
    assert_gradient(lambda a: rebuilt(np.log)(a)[1, 0], np.eye(2), [[0, 0], [1, 0]])
    assert_gradient(lambda a: rebuilt(np.exp)(a)[1, 0], np.diag([1e-13, 2e-13]), [[0, 0], [1, 0]])


def test_hessian_of_a_function_of_repeated_eigenvalues():
    slope, h = gf.eager.value_and_grad(lambda a: np.sum(la.eigvalsh(a + a.T) ** 2)), normal(3, 3)
    assert_gradient(lambda a: np.sum(slope(a)[1] * h), np.eye(3), 4 * (h + h.T))


def test_saved_module_looks_for_the_limit_only_at_a_tie(tmp_path):
    gf.compile(lambda a: rebuilt(np.log)(a)[1, 0], definite(2, 2)).save(tmp_path / "model.py")
    script = (
        "import sys; sys.modules['gradfuse'] = None\n"
        "import numpy as np, model\n"
        "np.testing.assert_allclose(model.grad(np.eye(2)), [[0, 0], [1, 0]], atol=1e-14)\n"
        "del model._tie_correction\n"
        "model.grad(np.diag([1.0, 2.0]))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_tie_before_a_custom_rule():
    square = gf.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

    def fn(a):
        return np.log(square(rebuilt(np.exp)(a)).sum())

    assert_gradient(fn, definite(2, 2), differences(fn, definite(2, 2)), 1e-5)
    with pytest.warns(RuntimeWarning, match="may be incomplete"):
        assert np.isfinite(gf.compile(fn, np.eye(2)).grad(np.eye(2))).all()


def chained(a, count=2):
    for _ in range(count):
        a = rebuilt(np.log1p)(a)
    return a[1, 0]


def test_chain_of_decompositions():
    a = definite(3, 3)
    assert_gradient(lambda a: chained(a, 30), a, differences(lambda a: chained(a, 30), a), 1e-8)


def through_eig(a):
    w, v = la.eig(a)
    return ((v * np.log(w)) @ la.inv(v))[0, 1].real


def reassembled(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return ((u * s) @ vh).sum()


@pytest.mark.parametrize(
    "fn, a",
    [
        (chained, np.zeros((2, 2))),
        (lambda a: ((v := la.eigh(a)[1]) * np.diag(v.T @ a @ v) @ v.T)[1, 0], np.eye(2)),
        (through_eig, np.eye(2)),
        (lambda a: rebuilt(lambda w: np.log(w) * [1, 2])(a)[1, 0], np.eye(2)),
        (lambda a: la.eigh(a)[1][1, 0], np.eye(2)),
        (lambda a: np.sum(gf.eager.value_and_grad(lambda a: rebuilt(np.log)(a)[1, 0])(a)[1]), np.eye(2)),
        (lambda a: stretched(a)[0, 1] + reassembled(a * [[0, 1], [0, 0]]), np.eye(2)),
        (reassembled, np.eye(3, 2) * [1, 0]),
        (reassembled, np.zeros((2, 2))),
        (lambda a: la.svd(a).U[0, -1], normal(4, 2)),
    ],
)
def test_gradient_that_the_chain_rule_cannot_give_is_not_silent(fn, a):
    with pytest.warns(RuntimeWarning, match="may be incomplete"):
        assert np.isfinite(gf.compile(fn, a).grad(a)).all()


@pytest.mark.parametrize("a", [np.eye(4, 3) * [2, 0, 0], np.outer(normal(3), normal(4))])
def test_leading_singular_vectors_of_a_matrix_of_low_rank(a):
    def fn(a):
        u, s, vh = la.svd(a)
        return np.sum(s[0] * np.outer(u[:, 0], vh[0]) * normal(*a.shape))

    assert_gradient(fn, a, differences(fn, a), 1e-7)


@pytest.mark.parametrize("order", [None, 1, 2, 3, 0.5, np.inf, "nuc", "fro"])
def test_norms_have_slope_zero_at_zero(order):
    zero = np.zeros((2, 3) if isinstance(order, str) else 3)
    assert_gradient(lambda x: la.norm(x, order), zero, zero)


def test_scipys_norm_does_not_overflow():
    assert_gradient(sl.norm, np.array([3e200, 4e200]), [0.6, 0.8])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_expm_is_linear_in_its_cotangent(scale):
    a = normal(3, 3)
    assert_allclose(gf.compile(lambda a: scale * np.trace(sl.expm(a)), a).grad(a), scale * sl.expm(a).T)


def test_logarithm_with_negative_eigenvalues():
    def fn(a):
        return np.sum(np.abs(sl.logm(a)) * normal(4, 4))

    a = np.diag([-1.0, -2.0, 1.0, 3.0]) + 0.1 * normal(4, 4)
    assert_gradient(fn, a, differences(fn, a), 1e-6)


def test_results_that_depend_on_values():
    eigvals = gf.compile(la.eigvals, np.eye(2), argnums=None)
    assert eigvals(np.diag([1.0, 2.0])).dtype == la.eigvals(np.eye(2)).dtype
    for a in np.diag([1.0, 2.0]), np.array([[1.0, -2.0], [2.0, 1.0]]):
        assert_gradient(lambda a: np.sum(np.abs(la.eigvals(a)) ** 2), a, 2 * a)
    residuals = gf.compile(lambda a: la.lstsq(a, np.arange(3.0))[1], normal(3, 2), argnums=None)
    assert [residuals(a).shape for a in (normal(3, 2), np.ones((3, 2)))] == [(1,), (0,)]


def many(a):
    return (la.cholesky(a), la.solve(a, a), la.inv(a), la.det(a), *la.slogdet(a), *la.eigh(a), *la.svd(a), *la.qr(a))


def total(a):
    return sum(np.sum(x**2 + x**4) for x in (*many(a), la.pinv(a)))


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (1, 1)])
def test_empty_and_tiny(shape):
    a = np.ones(shape)
    assert_gradient(total, a, differences(total, a) if a.size else a, 1e-7)


def test_named_sizes():
    def square(a):
        parts = sl.lu(a)[1], sl.expm(a), sl.cho_solve(sl.cho_factor(a), a[0]), sl.toeplitz(a[0]), sl.block_diag(a, a)
        return total(a) + sum(np.sum(x**2) for x in parts)

    def tall(a):
        u, s, _ = la.svd(a, full_matrices=False)
        return np.sum(la.lstsq(a, a[:, 0] ** 2)[0]) + np.sum(u**4 * s) + np.sum(la.qr(a).Q ** 4)

    for fn, shape, examples in (
        (square, ("n", "n"), [definite(2, 2), definite(4, 4)]),
        (tall, ("n", 3), [normal(5, 3), normal(2, 3)]),
    ):
        compiled = gf.compile(fn, gf.spec(shape))
        for a in examples:
            assert_allclose(compiled.grad(a), differences(fn, a), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: la.inv(a[0]),
        lambda a: la.cholesky(a[:2]),
        lambda a: la.solve(a, a[0, :2]),
        lambda a: la.norm(a, 3),
        lambda a: la.qr(a, "raw")[0],
        lambda a: sl.eigh(a, subset_by_value=(0, 1))[0],
        lambda a: sl.eig(a, a)[0],
        lambda a: sl.solve(a, a, assume_a="round"),
    ],
)
def test_refusals(fn):
    with pytest.raises(gf.GradfuseError):
        gf.compile(lambda a: fn(a).sum(), definite(3, 3))
