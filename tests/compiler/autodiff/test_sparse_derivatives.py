"""Sparse Jacobians and Hessians, against differences and the dense ones."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sparse_checks
from helpers import python
from scipy import integrate, optimize, signal

import gradfuse as gf
from gradfuse.cli import main
from gradfuse.compiler.autodiff.sparsity import colouring

N = 24
RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 1, N)
EDGES = RNG.integers(0, N, (2, 40))
LINKS = scipy.sparse.random_array((N, N), density=0.1, rng=RNG, format="csr")


def stencil(x):
    return np.diff(np.pad(x, 1), 2) - x**3


def in_a_loop(x):
    out = np.zeros(N)
    for i in range(1, N - 1):
        out[i] = x[i - 1] * x[i] if x[i] > 0.6 else np.sin(x[i + 1])
    return out


def on_edges(x):
    out = np.zeros(N)
    np.add.at(out, EDGES[0], (x[EDGES[0]] - x[EDGES[1]]) ** 3)
    return out


def recurrence(x):
    state, rows = 0.0, []
    for value in x:
        state = np.tanh(state + value)
        rows.append(state)
    return np.array(rows)


def until_small(x):
    while x.sum() > 2:
        x = x * x * 0.9
    return x


FUNCTIONS = {
    "a stencil": (stencil, 3 * N - 2),
    "a loop with a branch": (in_a_loop, 3 * (N - 2)),
    "edges": (on_edges, len({(a, b) for a, other in EDGES.T for b in (a, other)})),
    "a recurrence": (recurrence, N * (N + 1) // 2),
    "a while loop": (until_small, N),
    "an arrow": (lambda x: np.append(x[:-1] * x[-1], np.sum(x**2)), 3 * N - 2),
    "small solves": (lambda x: np.linalg.solve(x.reshape(6, 2, 2) + 2 * np.eye(2), np.ones(2)).ravel(), 2 * N),
    "a dense band": (lambda x: np.eye(N, k=1) @ np.exp(x), N - 1),
    "a sparse product": (lambda x: LINKS @ np.exp(x), LINKS.nnz),
    "traced entries": (lambda x: scipy.sparse.diags_array(x[1:], offsets=1) @ x**2, N - 1),
    "a convolution": (lambda x: np.convolve(x**2, [1.0, 0, 0, 2, 3]), 3 * N),
    "traced taps": (lambda x: np.convolve(x[2:], x[:2], "valid"), 4 * (N - 3)),
    "an image filter": (lambda x: signal.convolve2d(x.reshape(4, 6) ** 2, [[1, 0], [2, 3]], "valid").ravel(), 45),
    "segments": (lambda x: np.add.reduceat(x**2, [2, 5, 9, 8]), 24),
    "dense": (lambda x: x / np.linalg.norm(x), N * N),
    "constant": (lambda x: np.ones(3), 0),
}


def by_differences(fn, x):
    return np.array([(fn(x + step) - fn(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))]).T


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_pattern_is_tight_and_holds_at_other_points(name):
    fn, entries = FUNCTIONS[name]

    def total(x):
        return np.sum(np.sin(fn(x) + 1))

    jacobian, hessian = gf.jacobian(fn, sparse=True), gf.hessian(total, sparse=True)
    pattern = jacobian.sparsity(X)
    assert (pattern.dtype, pattern.nnz) == (bool, entries)
    for x in X, X[::-1].copy():
        found = jacobian(x)
        assert isinstance(found, scipy.sparse.csr_array)
        assert np.array_equal(found.indices, pattern.indices)
        np.testing.assert_allclose(found.toarray(), by_differences(fn, x), atol=1e-7)
        np.testing.assert_allclose(hessian(x).toarray(), by_differences(gf.grad(total), x), atol=1e-6)


@pytest.mark.parametrize(("family", "count"), [("arrays", 24), ("flow", 3)])
def test_random_programs(family, count):
    assert [sparse_checks.outcome(family, seed) for seed in range(count)].count("checked") >= 2


def test_a_few_full_rows_and_columns_take_few_products():
    arrow = scipy.sparse.eye_array(500, dtype=bool, format="lil")
    arrow[:2], arrow[:, :2] = True, True
    general, symmetric = colouring.general(arrow.tocsr()), colouring.symmetric(arrow.tocsr())
    assert general.columns.max() + general.rows.max() + 2 <= 5
    assert symmetric.columns.max() + 1 == 3


def test_argnums_nesting_and_aux():
    def fn(a, held, b):
        return {"sum": a + held * b["x"], "ends": b["x"][[0, -1]]}, a.max()

    found, aux = gf.jacobian(fn, (0, 2), has_aux=True, sparse=True)(X, 2.0, {"x": X})
    assert aux == X.max()
    assert np.array_equal(found["sum"][1]["x"].toarray(), 2 * np.eye(N))
    assert np.array_equal(found["ends"][1]["x"].toarray(), np.eye(N)[[0, -1]])
    assert (found["ends"][0].shape, found["ends"][0].nnz) == ((2, N), 0)


def test_other_indices_give_another_pattern():
    jacobian = gf.jacobian(lambda x, index: x[index] ** 2, sparse=True)
    for index in EDGES:
        assert np.array_equal(jacobian(X, index).toarray(), np.diag(2 * X)[index])


def test_results_share_nothing():
    jacobian = gf.jacobian(stencil, sparse=True)
    first = jacobian(X)
    expected = first.toarray()
    first.indices[:], first.indptr[:], first.data[:] = 0, 0, 0
    assert np.array_equal(jacobian(X).toarray(), expected)


def test_a_pattern_too_large_for_memory_is_refused_with_its_count():
    with pytest.raises(gf.GradfuseError, match="at least 1,000,000,000,000 entries"):
        gf.jacobian(lambda x: x / x.sum(), sparse=True)(np.ones(10**6))


def test_they_go_into_scipys_solvers():
    def residual(x):
        return stencil(x) + 1

    def cost(x):
        return np.sum(residual(x) ** 2)

    root = optimize.least_squares(residual, X, gf.jacobian(residual, sparse=True), gtol=1e-12).x
    np.testing.assert_allclose(residual(root), 0, atol=1e-6)
    found = optimize.minimize(cost, X, (), "trust-constr", gf.grad(cost), gf.hessian(cost, sparse=True))
    np.testing.assert_allclose(found.x, root, atol=1e-4)
    rates = lambda t, x: residual(x)  # noqa: E731
    settled = integrate.solve_ivp(rates, (0, 50), X, "BDF", jac=gf.jacobian(rates, 1, sparse=True), rtol=1e-8)
    np.testing.assert_allclose(settled.y[:, -1], root, atol=1e-5)


def test_it_can_be_used_inside_a_traced_function():
    def newton_step(x):
        return np.sum(scipy.sparse.linalg.spsolve(gf.jacobian(stencil, sparse=True)(x), stencil(x)))

    np.testing.assert_allclose(gf.grad(newton_step)(X), by_differences(newton_step, X), atol=1e-6)


@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array])
@pytest.mark.parametrize("transform", [gf.value_and_grad, gf.eager.value_and_grad])
def test_a_matrix_can_be_returned(kind, transform):
    def fn(x):
        matrix = kind(scipy.sparse.coo_array((x[EDGES[0]], tuple(EDGES)), (N, N)))
        return matrix.sum(), {"matrix": matrix}

    found = transform(fn, has_aux=True)(X)[0][1]["matrix"]
    assert type(found) is kind
    np.testing.assert_allclose(found.toarray(), fn(X)[1]["matrix"].toarray())


@pytest.mark.parametrize("kind", ["numpy", "native"])
def test_saving(kind, tmp_path):
    jacobian = gf.jacobian(stencil, sparse=True, backend=kind)
    assert (pickle.loads(pickle.dumps(jacobian))(X) != jacobian(X)).nnz == 0
    gf.compile(jacobian, X, argnums=None, backend=kind).save(tmp_path / "slopes.py")
    code = "import numpy, slopes; print(slopes.value(numpy.ones(24)).diagonal().sum())"
    assert float(python(code, tmp_path, blocked=["gradfuse"])) == -5 * N


def test_check_compares_the_matrix():
    assert gf.check(gf.jacobian(stencil, sparse=True), X, argnums=None).ok


def test_the_command_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "cubed.py").write_text("def total(x):\n    return (x**3).sum() / 6\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    command = "compile cubed.py:total --sparse --transform hessian --arg".split()
    assert main([*command, "f64[24]"]) == 0
    np.testing.assert_allclose(gf.load("total_hessian.py")(X).data, X)
    assert main([*command, "f64[24]", "--transform", "vmap"]) == 1
    assert "--sparse is for a matrix" in capsys.readouterr().err
    assert main([*command, "f64[n]"]) == 1
    assert "needs fixed shapes" in capsys.readouterr().err


def test_the_report_draws_the_pattern(tmp_path):
    gf.report(gf.jacobian(stencil, sparse=True), np.ones(3), argnums=None, path=tmp_path / "report.html")
    assert '<path d="M0 0H2v1H0zM0 1H3v1H0zM1 2H3v1H1z"/>' in (tmp_path / "report.html").read_text()


def test_a_sum_over_a_long_loop_is_not_followed_step_by_step():
    def valley(x):
        total = 0.0
        for i in range(len(x) - 1):
            total += 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
        return total

    x = np.cos(np.arange(300.0))
    f = gf.hessian(valley, sparse=True).compile(x)
    assert not any(node.bodies for node in f.graph.nodes)
    np.testing.assert_allclose(f(x).toarray(), optimize.rosen_hess(x), atol=1e-10)
