"""Derivatives at large arguments, at kinks that cancel, and of long sums, against closed forms."""

import warnings

import numpy as np
import pytest
from helpers import close
from numpy.linalg import norm
from scipy.spatial.distance import cdist, pdist

import gradfuse as gf

DATA = np.array([0.5, 1.2, 2.0, 3.5])


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_logaddexp_of_large_arguments(backend):
    def total(x):
        return np.logaddexp(x[0], x[1]) + np.logaddexp2(x[2], x[3]) + np.logaddexp.accumulate(x[4:])[-1]

    slope = gf.grad(total, backend=backend)
    for size in -1e8, 1e30, -np.inf:
        close(slope(np.full(6, size, np.float32)), 0.5)


def test_curvature_of_logaddexp_in_its_tails():
    curvature = gf.hessian(lambda x: np.logaddexp(0, x))
    np.testing.assert_allclose([curvature(x) for x in (-500.0, 0.0, 500.0)], [np.exp(-500), 0.25, np.exp(-500)])


def test_forward_algorithm_in_float32():
    def log_likelihood(start, emissions):
        alpha, _ = gf.scan(lambda alpha, emission: (np.logaddexp(*alpha) + emission, None), start, emissions)
        return np.logaddexp(*alpha)

    close(gf.grad(log_likelihood)(np.zeros(2, "f"), np.full((1000, 2), -300, "f")), 0.5, rtol=1e-5)


def test_powers_with_an_exponent_of_zero():
    close(gf.hessian(lambda p: p[0] ** p[1])(np.array([3.0, 0.0])), [[0, 1 / 3], [1 / 3, np.log(3) ** 2]])
    close(gf.hessian(lambda x: np.sum(x ** np.arange(4)))(0.0), 2)
    close(gf.grad(lambda x, p: x**p)(0.0, 0.0), 0)


def cross_entropy(z):
    return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))


def sigmoid(z):
    small = np.exp(-np.abs(z))
    return np.where(z >= 0, 1 / (1 + small), small / (1 + small))


def matern(r):
    return (1 + r) * np.exp(-r)


def plain_softplus(z):
    return np.log1p(np.exp(z))


# Each is smooth, and equal near 0 to the second, which has no kink in it.
SMOOTH = {
    "abs squared": (lambda x: np.abs(x) ** 2, lambda x: x**2),
    "cross entropy": (cross_entropy, plain_softplus),
    "squared cross entropy": (lambda x: cross_entropy(x) ** 2, lambda x: plain_softplus(x) ** 2),
    "weighted cross entropy": (lambda x: x[0] * cross_entropy(x[1:]), lambda x: x[0] * plain_softplus(x[1:])),
    "cross entropy by where": (lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-abs(x))), plain_softplus),
    "cross entropy by a mask": (lambda x: x * (x >= 0) + np.log1p(np.exp(-abs(x))), plain_softplus),
    "kept axes": (lambda x: norm(x[:, None], axis=1, keepdims=True)[1:] ** 2, lambda x: x[1:] ** 2),
    "pdist": (lambda x: np.exp(-(pdist(x[:2, None]) ** 2)), lambda x: np.exp(-((x[0] - x[1]) ** 2))),
    "python's sum": (lambda x: np.cos(np.sqrt(sum(v * v for v in x))), lambda x: 1 - x @ x / 2),
    "nested": (lambda x: cross_entropy(np.sin(x) + x[0] ** 2), lambda x: plain_softplus(np.sin(x) + x[0] ** 2)),
    "log cosh": (lambda x: abs(x) + np.log1p(np.exp(-2 * abs(x))), lambda x: np.log(2 * np.cosh(x))),
    "logaddexp": (
        lambda x: np.maximum(x[0], x[1]) + np.log1p(np.exp(-abs(x[1] - x[0]))),
        lambda x: np.log(np.exp(x[0]) + np.exp(x[1])),
    ),
    "two halves": (lambda x: np.maximum(x, 0) ** 2 + np.minimum(0, x) ** 2, lambda x: x**2),
    "huber": (lambda x: np.where(abs(x) < 1, abs(x) ** 2 / 2, abs(x) - 0.5), lambda x: x**2 / 2),
    "sigmoid": (sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "odd": (lambda x: np.sign(x) * np.tanh(abs(x)), np.tanh),
    "copysign": (lambda x: np.copysign(np.tanh(abs(x)), x), np.tanh),
    "ridge": (lambda x: (x - 1) ** 2 + 5 * norm(x) ** 2, lambda x: (x - 1) ** 2 + 5 * x @ x),
    "gaussian": (lambda x: np.exp(x[0] - (norm(x) / 2) ** 2), lambda x: np.exp(x[0] - x @ x / 4)),
    "cosine": (lambda x: np.cos(np.sqrt(x @ x)), lambda x: 1 - x @ x / 2),
    "matern": (lambda x: matern(np.sum(x**2) ** 0.5), lambda x: 1 - x @ x / 2),
    "hypot": (lambda x: np.hypot(x[0], x[1]) ** 2, lambda x: x[0] ** 2 + x[1] ** 2),
    "std": (lambda x: np.std(x) ** 2, np.var),
    "power spectrum": (lambda x: abs(np.fft.fft(x)) ** 2, lambda x: 3 * x**2),
    "in a scan": (lambda x: gf.scan(lambda c, v: (c + cross_entropy(v), None), 0.0, x)[0], plain_softplus),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions_that_are_written_with_kinks(name):
    written, plain = (lambda x, fn=fn: np.sum(fn(x)) for fn in SMOOTH[name])
    zero, v = np.zeros(3), DATA[:3]
    hessian = gf.hessian(plain)(zero)
    close(gf.grad(written)(zero), gf.grad(plain)(zero))
    close(gf.hessian(written)(zero), hessian)
    close(gf.grad(lambda x: gf.grad(written)(x) @ v)(zero), hessian @ v)


def test_true_kinks_keep_the_mean_slope():
    close(gf.grad(lambda x: np.sum(np.sign(x) * np.log1p(abs(x)) + 7 * abs(x) + np.exp(-abs(x))))(np.zeros(2)), 1)
    close(gf.hessian(lambda x: np.sum(abs(x)) + norm(x))(np.zeros(2)), 0)


POINTS = np.stack([DATA, DATA[::-1] ** 2], 1)
DISTANCES = {
    "scaled": lambda p: np.sqrt(3 * (p[:, None, 0] - p[:, 0]) ** 2),
    "summed": lambda p: np.sqrt(((p[:, None] - p) ** 2).sum(-1)),
    "power": lambda p: (np.square(p[:, None, 0] - p[:, 0]) + np.square(p[:, None, 1] - p[:, 1])) ** 0.5,
    "weighted": lambda p: np.sqrt(np.sum(p[0] * (p[:, None] - p) ** 2 / p[1], -1)),
    "einsum": lambda p: np.sqrt(np.einsum("ijk,ijk->ij", *[p[:, None] - p] * 2)),
    "quadratic form": lambda p: np.sqrt(np.sum((d := p[:, None] - p) @ [[2, 1], [1, 2]] * d, -1)),
    "expanded": lambda p: np.sqrt(np.maximum((x := p[:, :1]) ** 2 + x.T**2 - 2 * x * x.T, 0)),
    "cdist": lambda p: np.sqrt(cdist(p, p, "sqeuclidean")),
}


@pytest.mark.parametrize("name", DISTANCES)
def test_zero_self_distances(name):
    def total(length):
        r = DISTANCES[name](POINTS / length)
        return np.sum(matern(r) + np.exp(-r))

    expected = (total(1.3 + 1e-6) - total(1.3 - 1e-6)) / 2e-6
    close([gf.grad(total)(1.3), gf.eager.value_and_grad(total)(1.3)[1]], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "inner", [lambda x: x[0] * x[1] ** 2, lambda x: 4 - x[1] ** 2 + x[0], lambda x: (x[:, None] * x)[0, 1]]
)
@pytest.mark.filterwarnings("ignore:.* encountered")
def test_an_infinite_slope_of_a_root_stays(inner):
    assert gf.grad(lambda x: np.sqrt(inner(x)))(np.array([0.0, 2.0]))[0] == np.inf


@pytest.mark.parametrize(
    "fn, x",
    [
        (np.linalg.eigvals, [[2.0, 1], [0, 2]]),
        (lambda a: np.linalg.eig(a)[0], [[2.0, 1], [0, 2]]),
        (np.roots, [1.0, -2, 1]),
    ],
)
def test_defective_matrices_warn(fn, x):
    with pytest.warns(RuntimeWarning, match="defective"):
        gf.grad(lambda x: np.sum(fn(x) ** 2).real)(np.array(x))


def test_repeated_eigenvalues_with_a_full_basis_do_not_warn():
    with warnings.catch_warnings(action="error"):
        close(gf.grad(lambda a: np.sum(np.linalg.eigvals(a) ** 2).real)(2 * np.eye(2)), 4 * np.eye(2))


LONG = 600_000
TENTHS, HALVES = np.full((LONG, 2), 0.1, "f"), np.arange(LONG) % 2
LONG_SUMS = {
    "gather": (lambda w, x, i: np.mean(w[i]), 1, 0.5),
    "squares": (lambda w, x, i: np.mean((w + x) ** 2), 1.21, 1.1),
    "products": (lambda w, x, i: np.mean(np.sin(w * x) * x), 0.1 * np.sin(0.1), 0.005 * np.cos(0.1)),
    "running sum": (lambda w, x, i: np.cumsum(np.pad(w, (0, LONG - 2))).mean(), 2, 1),
}


@pytest.mark.parametrize("name, backend", [*((name, "numpy") for name in LONG_SUMS), ("gather", "native")])
def test_long_sums_in_float32(name, backend):
    fn, value, slope = LONG_SUMS[name]
    found = gf.value_and_grad(fn, backend=backend)(np.ones(2, "f"), TENTHS, HALVES)
    assert found[1].dtype == np.float32
    close([found[0], *found[1]], [value, slope, slope], rtol=3e-6)


def test_a_jump_in_what_is_not_differentiated_has_no_sides():
    counts, w = np.array([0.0, 1.0, 2.0]), np.array([0.5, 0.0, 2.0])

    def mean(w, n):
        return np.sum(np.where(n >= 1, (w**2 + w) / np.maximum(n, 1), 0.0))

    def looped(w, n):
        total = 0.0
        for _ in range(40):
            total = 0.5 * total + mean(w, n) / 2 + 0 * np.sin(total)
        return total

    for fn in mean, looped:
        np.testing.assert_allclose(gf.grad(fn)(w, counts), [0, 1, 2.5])
        np.testing.assert_allclose(gf.jacobian(fn)(w, counts), [0, 1, 2.5])
    np.testing.assert_allclose(gf.hessian(mean)(w, counts), np.diag([0, 2, 1]))
