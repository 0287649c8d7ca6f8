"""Sparse matrices of traced values, against SciPy and differences."""

import copy
import re

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse import csgraph, linalg

import gradfuse as gf

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
P = np.array([0.7, 1.3, 0.4, 0.9, 1.1, 0.6, 1.7, 0.2])
ROWS, COLUMNS = np.array([3, 0, 1, 2, 0, 3, 1, 0]), np.array([3, 0, 1, 2, 2, 1, 0, 2])  # one position is repeated
DENSE = np.arange(1.0, 17).reshape(4, 4) % 5
FIXED, V, FREE = sp.csr_array(DENSE), np.array([1.0, -2, 3, 0.5]), np.array([3, 0, 2])
N = 24
X = np.linspace(1, 2, N)
PAIRS, KE = np.stack([np.arange(N), (np.arange(N) * 5 + 1) % (N + 1)], 1), np.array([[2.0, -1], [-0.5, 3]])


def numbers(result):
    if isinstance(result, tuple | list):
        return np.concatenate([numbers(item) for item in result])
    return np.ravel(np.asarray(result.toarray() if sp.issparse(result) else result))


def scored(fn):
    def score(p):
        found = numbers(fn(p))
        return (
            np.real(found @ np.exp(1j * np.arange(len(found))))
            if np.iscomplexobj(found)
            else found @ np.cos(np.arange(len(found)))
        )

    return score


def agrees(fn, p=P, **options):
    score = scored(fn)
    f, q = gf.compile(score, p, **options), p * 1.1
    value, gradient = f.value_and_grad(q)
    assert_allclose(value, score(q), rtol=1e-9, atol=1e-12)
    for step in 1e-6 * np.random.default_rng(0).normal(size=(2, len(p))):
        assert_allclose(gradient @ step, (score(q + step) - score(q - step)) / 2, rtol=1e-5, atol=1e-12)
    return f


def matrix(p, format="csr", kind="array"):
    return getattr(sp, f"coo_{kind}")((p, (ROWS, COLUMNS)), shape=(4, 4)).asformat(format)


def chain(p):
    return sp.diags_array([-p[1:], 3 + p * np.arange(len(p)), -p[1:]], offsets=[-1, 0, 1], format="csc")


def described(a):
    """All that tells one stored form from another."""
    stored = [] if a.format in ("lil", "dok") else [a.data]
    indices = [a.indices, a.indptr] if a.format in ("csr", "csc", "bsr") else a.coords if a.format == "coo" else []
    return [a, *stored, *indices, a.nnz, FORMATS.index(a.format), sp.isspmatrix(a), a.shape]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format, kind):
    def fn(p):
        a = matrix(p, format, kind)
        sums = a @ a, a + a.T, FIXED - a, a * a, a.multiply(V), a.multiply(FIXED), a.power(2), a / p[0], a**2
        joined = sp.hstack([a, a]), sp.tril(a), sp.kron(a, FIXED), sp.bmat([[a, None], [DENSE, a]])
        dense = a @ V, V @ a, a.sum(0), a.mean(1), a.diagonal(-1), a.trace(), a + DENSE
        return (
            described(matrix(p, format, kind)),
            sums,
            joined,
            dense,
            [FORMATS.index(x.format) for x in (*sums[:3], *joined)],
        )

    agrees(fn)


def written(p, format):
    a = matrix(p, format)
    a[0, 3] = p[0]
    a[-1, -1] += p[1]
    a[[1, 1, 2], [3, 3, 0]] += p[:3]
    a[1:3, :2] = np.outer(p[:2], p[2:4])
    a[2, :] = 0
    a[2, 2] = 1
    a[0, 0] *= a[1, 1]
    a[:2, 2:] = matrix(p)[2:, :2]
    a.setdiag(p[:2], -1)
    return a


def in_place(p):
    a, plain = matrix(p), FIXED.copy()
    transposed, same = a.T, plain
    a.data[::2] *= p[0]
    a *= p[1]
    plain *= p[2]
    b = copy.deepcopy(a)
    b.data = np.exp(b.data)
    return transposed, same, b


def from_dense(p):
    a = np.zeros((4, 4))
    a[ROWS[:7], COLUMNS[:7]] = p[:7]
    return described(sp.csr_matrix(a)), described(sp.csc_array(np.outer(p, p)))


CALLS = {
    "slices": lambda p: [described(x) for a in [matrix(p)] for x in (a[FREE, :][:, FREE], a[1:, ::-1], a[V > 0])],
    "elements": lambda p: [
        (a[0, 2], a[-1, 0], a[FREE, FREE], a[1], a[:, 2], a[np.ix_(FREE, FREE)])
        for a in (matrix(p), matrix(p, "csc", "matrix"), matrix(p, "lil", "matrix"), matrix(p, "dok"))
    ],
    "vectors": lambda p: [(a[0] @ V, a[0] @ a, a @ a[0], a[0].sum(), a[0] * a[1]) for a in [matrix(p)]],
    **{f"written-{format}": lambda p, format=format: written(p, format) for format in ("lil", "dok", "csr", "csc")},
    "in_place": in_place,
    "from_dense": from_dense,
    "compressed": lambda p: [
        described(sp.csr_array((p[:4], [2, 0, 1, 1], [0, 2, 2, 4]))),
        described(sp.bsr_array((p.reshape(2, 2, 2), [1, 0], [0, 1, 2]))),
    ],
    "banded": lambda p: [
        described(sp.dia_array((p.reshape(2, 4), [1, -1]), shape=(4, 4))),
        described(sp.diags([p, p[0]], [0, 2], shape=(8, 8))),
    ],
    "stacks": lambda p: [
        described(x)
        for a in [matrix(p)]
        for x in (
            sp.vstack([a, FIXED]),
            sp.block_diag([a, p[None, :2]], "csc"),
            sp.block_array([[a], [a.T]]),
            sp.triu(a, 1),
            a.reshape(2, 8),
        )
    ],
    "products": lambda p: [
        described(matrix(p) @ FIXED),
        sp.kronsum(matrix(p), chain(p)),
        FIXED * p[:4],
        p[:4, None] * FIXED,
        FIXED + p[:4],
        linalg.matrix_power(matrix(p), 3),
    ],
    "entrywise": lambda p: [
        (abs(a), np.sqrt(-a), a.tanh(), a.maximum(-FIXED / 3), a.max(), a.min(axis=0), np.sum(a))
        for a in [-matrix(p, "coo")]
    ],
    "norms": lambda p: [linalg.norm(matrix(p), *how) for how in [(), (1,), (np.inf,), (2, 0), (np.inf, 1)]],
    "graphs": lambda p: [
        csgraph.laplacian(matrix(p)),
        csgraph.laplacian(chain(p).power(2), True, True),
        sp.find(matrix(p))[2].sum(),
    ],
    "solves": lambda p: (
        [linalg.spsolve(matrix(p), b) for b in (V, DENSE, FIXED, matrix(p**2)[:, [1]])] + [linalg.inv(chain(p))]
    ),
    "factors": lambda p: [linalg.splu(matrix(p + 1j * p[::-1], "csc"), "NATURAL").solve(p[:4], how) for how in "NTH"],
    "pivots": lambda p: [
        (lu.U.diagonal(), lu.L.diagonal()) for lu in [linalg.splu(sp.kron(matrix(p), chain(np.resize(p, 40)), "csc"))]
    ],
    "row_sums": lambda p: [a.multiply(2 / (1 - a.sum(1) * 3)) for a in [matrix(p, "csr", "matrix")]],
    "constant_factors": lambda p: [
        linalg.splu(sp.csc_array(DENSE)).solve(p[:4], "T"),
        linalg.factorized(sp.csc_array(DENSE))(p[:4]),
    ],
    "triangles": lambda p: [
        linalg.spsolve_triangular(sp.tril(matrix(p), format="csr"), V),
        linalg.spsolve_triangular(sp.triu(matrix(p), format="csc"), DENSE, False, unit_diagonal=True),
    ],
    "exponential": lambda p: linalg.expm_multiply(-1j * chain(p), p),
    "exponentials": lambda p: linalg.expm_multiply(-matrix(p), DENSE, start=p[0], stop=9, num=3),
}


@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    agrees(CALLS[name])


@pytest.mark.parametrize(
    "options", [{}, {"which": "SA"}, {"which": "SM"}, {"sigma": 4.0}, {"sigma": 0.1, "mode": "buckling"}], ids=str
)
@pytest.mark.parametrize("general", [False, True])
def test_eigsh(options, general):
    def fn(p):
        given = options | ({"M": chain(p[::-1] / 2)} if general or "mode" in options else {})
        values, vectors = linalg.eigsh(chain(p), 3, **given)
        return values, vectors * vectors[1], linalg.eigsh(chain(p), 3, return_eigenvectors=False, **given)

    agrees(fn)


def test_complex_eigsh():
    def fn(p):
        skew = sp.diags_array(1j * p[1:] ** 2, offsets=1)
        values, vectors = linalg.eigsh(chain(p) + skew + skew.conj().T, 1)
        return values, vectors * vectors[1].conj()

    agrees(fn)


def by_entries(x):
    k = sp.lil_matrix((N + 1, N + 1))
    for e in range(N):
        assert x[e] > 0
        k[e, e] += x[e]
        k[e + 1, e + 1] = k[e + 1, e + 1] + x[e] ** 2
        if e % 3:
            k[e, e + 1] -= x[e]
    for i in range(0, N, 2):
        k[i, :] = 0
        k[i, i] = 1.0
    return described(k.tocsr())


def by_blocks(x):
    k = sp.lil_array((N + 1, N + 1))
    for e, d in enumerate(PAIRS):
        k[np.ix_(d, d)] += x[e] * KE
        k[e : e + 2, e : e + 2] += KE / x[e]
    return linalg.spsolve(k.tocsr()[1:, 1:], x)


def by_keys(x):
    k = sp.dok_array((N + 1, N + 1))
    for e in range(N):
        for a in range(2):
            for b in range(2):
                k[PAIRS[e, a], PAIRS[e, b]] += x[e] * KE[a, b]
    return described(k.tocsc())


def by_lists(x):
    rows, columns, values = [], [], []
    for e in range(N):
        rows.extend([e, e + 1])
        columns += [e, PAIRS[e, 1]]
        values.extend(x[e] * KE[0])
        if e > 2:
            rows.append(e)
            columns.append(e - 3)
            values.append(np.sin(x[e]))
    return described(sp.coo_matrix((values, (rows, columns))).tocsr())


def by_arrays(x):
    rows, values = np.zeros((N, 2), int), np.zeros((N, 2))
    for e in range(N):
        rows[e], values[e] = PAIRS[e], x[e] * KE[1]
    return described(sp.csc_array((values.ravel(), (rows.ravel(), PAIRS[::-1].ravel()))))


def by_sums(x):
    k, b = sp.csr_array((N, N)), chain(x)
    for e in range(N):
        k = k / 2 + x[e] * b
    return described(k)


def by_element_matrices(x):
    k = sp.csr_array((N + 1, N + 1))
    for e in range(N):
        k = k + sp.coo_array(((x[e] * KE).ravel(), (np.repeat(PAIRS[e], 2), np.tile(PAIRS[e], 2))), shape=k.shape)
    return k[1:, 1:]


def stepping(x):
    solve, a, u, total = linalg.factorized(chain(x)), chain(x), x, 0.0
    for i in range(N):
        u = solve(u + 1)
        a.setdiag(4 + u**2)
        u = linalg.spsolve(a, u)
        total += a[i, i - 1] * u[i]
    return u, total


@pytest.mark.parametrize(
    "fn", [by_entries, by_blocks, by_keys, by_lists, by_arrays, by_sums, by_element_matrices, stepping]
)
def test_loops_are_traced_once(fn):
    stats = agrees(fn, X).stats
    gf.compile(scored(fn), gf.spec(X.shape), argnums=None)  # with no example, no position can have been guarded
    assert [note for note in stats.unrolled if not re.match("it has only|only Python", note.reason)] == []


def test_positions_from_nested_loops_need_no_example():
    elements = (np.arange(N)[:, None] + np.arange(N)) % N

    def fn(x):
        k = sp.lil_array((N, N))
        for e in range(N):
            for i in range(N):
                for j in range(N):
                    k[elements[e, i], j] += x[e] * i
        return k.tocsr()[1:].sum()

    others = (elements != 0) @ np.arange(N)
    assert_allclose(gf.compile(fn, gf.spec((N,))).grad(X), N * others)


def test_a_loop_that_reads_what_it_assembles():
    def fn(x):
        k = sp.lil_array((N, N))
        for i in range(N):
            k[i, i] = x[i] + np.sin(k[i - 1, i - 1])
            k[i, 0] = k[i, i] + 1
        return k

    agrees(fn, X)


def test_a_sum_that_is_read_before_it_is_complete():
    def fn(x):
        first = k = chain(x)
        for i in range(N):
            k = k + sp.coo_array((x[i : i + 1], ([i], [N - 1 - i])), shape=k.shape)
        return first, k

    agrees(fn, X)


def test_a_pattern_that_depends_on_the_arguments():
    def fn(x, at):
        k = sp.lil_array((N, N))
        for i in range(N):
            if x[i] > 1.5:
                k[at[i], i] = x[i] ** 2
        return k.tocsr()[::2] @ X @ X[::2]

    both = gf.value_and_grad(fn)
    for x, at in (X, np.arange(N)), (X[::-1].copy(), np.arange(N)), (X, np.arange(N) // 2):
        value, gradient = both(x, at)
        assert_allclose(value, fn(x, at))
        assert_allclose(gradient @ x, 2 * value)


def test_a_dense_zero_keeps_its_derivative():
    assert_allclose(gf.grad(lambda p: sp.csr_array(np.diag(p)).sum())(np.array([1.0, 0, 2])), 1)


@pytest.mark.parametrize("n", [N, 20_000])
def test_a_constant_that_a_loop_assembles_can_go_anywhere(n):
    def fn(x):
        k = sp.lil_array((n, n))
        for i in range(n):
            k[i, i] = 2.0 + i
        return linalg.spilu(k.tocsc()).solve(np.resize(x, n))[-1] * k.tocsr().argmax()

    assert_allclose(gf.grad(fn)(X)[(n - 1) % N], n - 1)


@pytest.mark.filterwarnings("ignore:the function reads")
@pytest.mark.parametrize("format", ["lil", "dok", "csr"])
def test_writes_on_one_path_to_a_captured_matrix(format):
    k = FIXED.asformat(format, copy=True)

    def fn(p):
        if p[0] > 0:
            k[1, 0] += p[1] ** 2
        else:
            k[0, :] = 0
        return (k @ V).sum()

    f = gf.compile(fn, P)
    assert_allclose([f(P), f(-P)], [(DENSE @ V).sum() + P[1] ** 2, (DENSE @ V)[1:].sum()])
    assert_allclose(k.toarray(), DENSE)


def test_the_exponential_takes_the_steps_that_each_call_needs():
    def fn(p):
        return linalg.expm_multiply(-chain(p), P, 0, 1, 20)[-1] @ P

    f = gf.compile(fn, gf.spec(P.shape))
    for p in 0 * P, 30 * P:
        assert_allclose(f(p), fn(p), rtol=1e-10)
    assert f.stats.guards == f.stats.unrolled == []


def test_second_derivatives_and_batches():
    def fn(p):
        values, vectors = linalg.eigsh(chain(p), 2, sigma=0)
        return values[0] + np.sum(vectors**4) + np.sum(linalg.splu(chain(p)).solve(p) ** 2) + written(p, "lil").sum()

    gradient, step = gf.grad(fn), 1e-5 * P[::-1]
    assert_allclose(gf.hessian(fn)(P) @ step, (gradient(P + step) - gradient(P - step)) / 2, rtol=1e-5)
    assert_allclose(gf.vmap(fn)(np.stack([P, 2 * P])), [fn(P), fn(2 * P)])


def test_singular_matrices():
    def diagonal(p):
        return sp.diags_array(p, format="csc")

    singular = np.array([1.0, 0, 2, 3])
    with pytest.warns(linalg.MatrixRankWarning):
        assert np.isnan(gf.compile(lambda p: linalg.spsolve(diagonal(p), V).sum(), V).value_and_grad(singular)[0])
    with pytest.raises(RuntimeError, match="exactly singular"):
        gf.compile(lambda p: linalg.splu(diagonal(p)).solve(V).sum(), V).grad(singular)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        gf.compile(lambda p: linalg.spsolve_triangular(diagonal(p), V).sum(), V).grad(singular)


def test_the_backward_pass_factorises_nothing(monkeypatch):
    f, calls, splu = gf.compile(scored(stepping), X), [], linalg.splu
    monkeypatch.setattr(linalg, "splu", lambda *args, **kwargs: calls.append(1) or splu(*args, **kwargs))
    f.grad(X * 1.2345)
    assert len(calls) == N + 1


def test_a_large_assembly_stays_sparse(tmp_path):
    n = 50_000

    def fn(x):
        k = sp.lil_array((n + 1, n + 1))
        for e in range(n):
            k[e : e + 2, e : e + 2] += x[e] * np.array([[1.0, -1], [-1, 1]])
        free = np.arange(1, n + 1)
        return linalg.spsolve(k[free, :][:, free].tocsc(), 1.0 * (free == n))[-1]

    x = np.linspace(1, 2, n)
    gf.compile(fn, x).save(tmp_path / "model.py")
    assert_allclose(gf.load(tmp_path / "model.py").grad(x), -1 / x**2, rtol=1e-5)


def test_products_and_assembly_in_c():
    def fn(x):
        return by_keys(x)[0] @ np.append(x, 1), FIXED @ x[:4], x.reshape(-1, 4) @ FIXED, chain(x) @ chain(x) @ x

    assert agrees(fn, X, backend="native").stats.numpy_calls == []


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda p: linalg.svds(matrix(p), 1), "svds"),
        (lambda p: linalg.expm(matrix(p)), "expm"),
        (lambda p: csgraph.dijkstra(matrix(p)), "dijkstra"),
        (lambda p: np.linalg.solve(matrix(p), V), "solve"),
        (lambda p: matrix(p).argmax(), "argmax"),
        (lambda p: matrix(p) != 0, "!="),
        (lambda p: linalg.splu(chain(p)).perm_r, "perm_r"),
    ],
)
def test_refusals_name_what_was_written(fn, name):
    with pytest.raises(gf.GradfuseError) as refusal:
        gf.compile(fn, P, argnums=None)
    assert name in str(refusal.value).splitlines()[0].rpartition(".py:")[2]


def test_the_vectors_of_a_repeated_eigenvalue_get_a_warning():
    def fn(springs):
        line = sp.diags_array([springs, -np.ones(9), -np.ones(9)], offsets=[0, 1, -1])
        return linalg.eigsh(sp.kronsum(line, line), 3, sigma=0)[1][3, 1] ** 2

    with pytest.warns(RuntimeWarning, match="repeated eigenvalue"):
        gf.grad(fn)(np.full(10, 2.0))
