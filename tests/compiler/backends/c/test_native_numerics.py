"""The native back end's sums, products and factorisations, and its memory budgets."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from native_helpers import agrees_in_c, assert_alike, in_c, native

import gradfuse as gf
from gradfuse.compiler.tracing.trees import flatten

RNG = np.random.default_rng(0)


def test_long_float32_sums_are_as_accurate_as_numpys():
    def sums(x):
        rows = x.reshape(2, -1)
        return x.sum(), (x * x).sum(), x.mean(), rows.sum(1), x[::-2].sum(), x.reshape(-1, 10)[:, :7].sum()

    f = native(sums, gf.spec(10**7, "float32"), argnums=None)
    for x in RNG.random(10**7, np.float32), np.full(10**7, 0.1, np.float32):
        for found, plain, exact in zip(in_c(f, x), sums(x), sums(x.astype(float))):
            assert np.all(abs(found - exact) <= abs(plain - exact) + 2 * np.spacing(plain))


def test_sums_and_maxima_pass_on_inf_and_nan():
    def fn(x):
        return x.sum(), x.sum(0), x.sum(1), x.max(), x.min(0), x.max(1)

    f = native(fn, gf.spec((301, 203)), argnums=None)
    for values in [np.inf], [np.inf, -np.inf], [np.nan], [1e308, 1e308]:
        x = RNG.standard_normal((301, 203))
        x[-1, -len(values) :] = values
        with np.errstate(all="ignore"):
            assert_alike(in_c(f, x), fn(x))


@pytest.mark.parametrize("rows, columns", [(3, 2), (301, 37), (401, 200)])  # a loop, the kernel, and BLAS
def test_discarded_infinities_stay_silent(rows, columns):
    def fn(w, x, keep):
        scores = np.where(keep[:, None], x @ w, 0)
        return np.sum(np.sin(scores)) + np.sum(np.where(w > 0, np.log(w), 0))

    w, x, keep = RNG.standard_normal((columns, columns)), RNG.standard_normal((rows, columns)), np.ones(rows, bool)
    keep[[0, -1]], x[0, 0], x[-1, -1], w[0, 0] = False, np.inf, np.nan, 0
    gradient = in_c(native(fn, w, x, keep).grad, w, x, keep)
    assert_alike(gradient, x[keep].T @ np.cos(x[keep] @ w) + (w > 0) / np.where(w > 0, w, 1))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_matrix_products_of_every_awkward_size(dtype):
    def fn(a, b, scale):
        spread = np.broadcast_to(scale, a.shape)
        return a @ b, b.T @ a.T, a.T @ a, b @ b.T, a[::-2, 1:] @ b[1:, ::2], spread @ b

    f = native(fn, gf.spec(("m", "k"), dtype), gf.spec(("k", "n"), dtype), gf.spec((), dtype), argnums=None)
    for m, k, n in [*RNG.integers(1, 20, (40, 3)), (0, 3, 4), (263, 517, 129), (7, 1031, 1), (1031, 3, 67)]:
        args = RNG.standard_normal((m, k), dtype), RNG.standard_normal((k, n), dtype), np.dtype(dtype).type(2)
        assert_alike(in_c(f, *args), fn(*args), 200 * np.finfo(dtype).eps, f"{m} by {k} by {n}")


def test_vector_additions_that_half_overlap():
    """gcc 12's predictive commoning loses some of these."""

    def fn(arrays):
        return sum(np.sum(np.lib.stride_tricks.sliding_window_view(x, 5, axis=0) ** 2) for x in arrays)

    agrees_in_c(fn, [RNG.standard_normal(shape) for shape in [(16, 2), (20,), (12, 3), (9, 4)]])


def definite(*shape, dtype="float64"):
    root = RNG.standard_normal((*shape, shape[-1]))
    return (root @ root.mT / shape[-1] + np.eye(shape[-1])).astype(dtype)


def solves(a, b):
    factor, skewed = np.linalg.cholesky(a), a + np.triu(a) / 4
    results = [
        factor,
        np.linalg.solve(skewed, b),
        np.linalg.solve(skewed.mT, b),
        scipy.linalg.solve_triangular(factor, b, lower=True),
        scipy.linalg.solve_triangular(factor.mT, b),
        scipy.linalg.solve_triangular(skewed, b, trans="T"),
        scipy.linalg.solve_triangular(skewed, b, lower=True, unit_diagonal=True),
    ]
    return sum(np.sin(result + i).sum() for i, result in enumerate(results))


@pytest.mark.parametrize("batch, dtype", [((), "float64"), ((3,), "float32")])
def test_factorisations_and_solves(batch, dtype):
    specs = gf.spec((*batch, "n", "n"), dtype), gf.spec((*batch, "n", "k"), dtype)
    f, plain = native(solves, *specs, argnums=(0, 1)), gf.compile(solves, *specs, argnums=(0, 1))
    assert not any("solve" in call or "cholesky" in call for call in f.stats.numpy_calls)
    for n, k in (1, 1), (2, 3), (12, 12), (12, 13), (13, 1), (13, 4), (67, 1), (131, 9):
        a, b = definite(*batch, n, dtype=dtype), RNG.standard_normal((*batch, n, k), dtype)
        expected = solves(a, b), plain.grad(a, b)
        assert_alike(in_c(f.value_and_grad, a, b), expected, 1e3 * np.finfo(dtype).eps, f"{n} by {k}")


def test_a_vector_on_the_right_of_a_solve():
    agrees_in_c(solves, definite(20), RNG.standard_normal(20), argnums=(0, 1))


@pytest.mark.parametrize("n", [3, 40])
def test_a_bad_matrix_raises_lin_alg_error(n):
    def fn(a, b, c):
        ones = np.ones_like(c[0])
        return np.linalg.cholesky(a).sum(), np.linalg.solve(b, ones), scipy.linalg.solve_triangular(c, ones)

    f, good = native(fn, *[gf.spec(("n", "n"))] * 3, argnums=None), definite(n)
    singular = good.copy()
    singular[-1] = 0
    for args in (-good, good, good), (singular, good, good), (good, singular, good), (good, good, singular):
        with pytest.raises(np.linalg.LinAlgError):
            f(*args)
    assert_alike(in_c(f, good, good, good), fn(good, good, good))


def measured(f, *args):
    """A gradient call's results, and its peak memory less those."""
    tracemalloc.start()
    try:
        result = in_c(f.value_and_grad, *args)
        return result, tracemalloc.get_traced_memory()[1] - sum(leaf.nbytes for leaf in flatten(result)[0])
    finally:
        tracemalloc.stop()


def test_a_fused_region_makes_no_large_temporary():
    def fn(p, x):
        return np.sum(np.log1p(np.exp(x * p[0] + p[1])) * np.tanh(x - x.mean(1, keepdims=True)))

    p, x = np.array([0.5, -1]), RNG.standard_normal((4001, 250))
    result, peak = measured(native(fn, p, x), p, x)
    assert_alike(result, gf.value_and_grad(fn)(p, x))
    assert peak < x.nbytes / 10


def mixing(ws, x):
    for w in ws:
        x = np.tanh(np.roll(x, 1, 0) @ w)
    return np.sum(x * x)


def stepper(k, u):
    u = u.copy()
    for _ in range(150):
        u[1:-1] += 0.01 * k * np.sin(u[2:] + u[:-2] - 2 * u[1:-1])
    return np.sum(u**2)


def recurrent(w, x):
    def step(h, row):
        h = np.tanh(h @ w + row)
        return h, h.mean()

    return np.sum(gf.scan(step, x[:256], x[:200])[1] ** 2)


MODELS = {
    "mixing": (mixing, RNG.standard_normal((40, 32, 32)) / 6),
    "stepper": (stepper, np.ones(32)),
    "recurrent": (recurrent, RNG.standard_normal((32, 32)) / 6),
}


@pytest.mark.parametrize("name, rows", [("mixing", "n"), ("stepper", 1024), ("recurrent", 1024)])
def test_a_memory_budget_holds(name, rows):
    (fn, params), data = MODELS[name], RNG.standard_normal((1024, 32))
    plain = gf.compile(fn, params, gf.spec((rows, 32)))
    budget, bounds = plain.stats.peak_bytes // 6, {"n": 1024} if rows == "n" else None
    f = native(fn, params, gf.spec((rows, 32)), memory_budget=budget, max_sizes=bounds)
    for x in [data, data[:5]] if bounds else [data]:
        result, peak = measured(f, params, x)
        assert_alike(result, plain.value_and_grad(params, x), 1e-9)
        assert peak <= f.stats.peak_bytes <= budget and not f.stats.numpy_calls
    if bounds:
        with pytest.raises(ValueError, match="size n is 2048 in x, but max_sizes allows 1024"):
            f.grad(params, np.vstack([data, data]))


def test_a_loop_of_named_length_under_a_budget():
    def fn(k, xs):
        return gf.scan(lambda u, x: (np.sin(k * u + x), None), k, xs)[0].sum()

    k, plain = np.linspace(0.5, 1, 2000), gf.compile(fn, gf.spec(2000), gf.spec("n"))
    f = native(fn, k, gf.spec("n"), memory_budget="400KiB", max_sizes={"n": 500})
    for n in 0, 1, 37, 500:
        xs = RNG.standard_normal(n)
        result, peak = measured(f, k, xs)
        assert_alike(result, plain.value_and_grad(k, xs))
        assert peak <= 400 * 1024
