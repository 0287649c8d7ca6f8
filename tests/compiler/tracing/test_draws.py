"""Draws inside a function: each call gets the numbers that the plain function would, and moves the generator alike."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import gradfuse as gf

P = np.array([0.7, 1.3, 0.4])
DATA = np.random.default_rng(0).standard_normal((6, 3))


def walk(p, rng):
    x = p[0]
    for _ in range(200):
        x = x - 0.01 * p[1] * x + p[2] * rng.normal() + 0.1 * rng.standard_normal(2).sum()
    return x


def mixed_walk(p, rng):
    x = p
    for _ in range(60):
        for _ in range(20):
            x = 0.9 * x + rng.uniform(-p[0], p[1], 3) * rng.poisson(2.0)
    return x


def jumps(p, rng):
    x = p[0]
    for _ in range(100):
        if rng.random() < 0.3:
            x = x * 0.5 + rng.exponential(p[1])
    return x


def until(p, rng):
    total, count = 0.0, 0
    while rng.random() < 0.9:
        total, count = total + rng.normal(p[0], p[1]) ** 2, count + 1
    return total + count * p[2]


def shuffled(p, rng):
    rows, order = DATA * p, np.arange(6)
    rng.shuffle(rows)
    rng.shuffle(order)
    return rows[order[:4]]


def scanned(p, rng):
    def step(x, row):
        inner = gf.scan(lambda y, _: (y * p[0] + rng.random(), None), x, length=2)[0]
        return np.tanh(inner + row * rng.normal(p[1], p[2], 3)), None

    return gf.scan(step, np.zeros(3), DATA)[0] + rng.random()


USES = {
    "located": lambda p, rng: rng.normal(p, p[0], (2, 3)) + rng.laplace(p[1], p) + rng.gumbel(p, 2) + rng.logistic(p),
    "scaled": lambda p, rng: rng.exponential(p) + rng.rayleigh(p[0], 3) + rng.gamma(2.5, p) + rng.lognormal(p, p[2]),
    "by_quantiles": lambda p, rng: (
        rng.uniform(-p, p[1]) + rng.triangular(0, p[2], 1 + p) + rng.weibull(p) + rng.power(p)
    ),
    "fixed": lambda p, rng: p * rng.beta(2, [3, 4, 5]) * rng.dirichlet([1, 2, 3], 2) + rng.binomial(9, 0.4) * p[0],
    "correlated": lambda p, rng: rng.multivariate_normal(p, np.diag(p) + 0.2, 4),
    "choices": lambda p, rng: rng.choice(p, 5) * rng.permutation(DATA @ p)[:5] + DATA[rng.choice(6, 5, False)] @ p,
    "stopped": lambda p, rng: p * rng.poisson(np.rint(gf.stop_gradient(p) * 10)),
    "scipy": lambda p, rng: (
        stats.norm.rvs(p, p[0], random_state=rng)
        + stats.lognorm(p[2], scale=p[1]).rvs(3, rng)
        + stats.weibull_min.rvs(p, random_state=rng) * stats.poisson.rvs(3, size=3, random_state=rng)
    ),
    "recomputed": lambda p, rng: gf.checkpoint(lambda q: np.sin(rng.normal(q, q)) ** 2)(p) * rng.random(),
    "a_derivative_inside": lambda p, rng: gf.grad(lambda q: np.sum(np.sin(rng.normal(q, q))))(p) + rng.random(),
    "dropout": lambda p, rng: gf.nn.dropout(DATA * p, 0.4, rng=rng),
    **{f.__name__: f for f in (walk, mixed_walk, jumps, until, shuffled, scanned)},
}


def scalar(use):
    def fn(p, rng):
        result = np.ravel(use(p, rng))
        return result @ np.cos(np.arange(result.size))

    return fn


def assert_draws_alike(fn, both, make, calls=3):
    ours, theirs = make(), make()
    for _ in range(calls):
        slopes = [
            (fn(P + h, copy.deepcopy(theirs)) - fn(P - h, copy.deepcopy(theirs))) / 2e-6 for h in 1e-6 * np.eye(3)
        ]
        value, gradient = both(P, ours)
        np.testing.assert_allclose(value, fn(P, theirs), rtol=1e-11)
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-7)
    assert ours.random() == theirs.random() and ours.normal() == theirs.normal()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("name", USES)
def test_a_generator_as_an_argument(name, make):
    fn = scalar(USES[name])
    compiled = gf.compile(fn, P, make(9))
    assert not compiled.stats.guards and not compiled.stats.unrolled
    assert_draws_alike(fn, compiled.value_and_grad, lambda: make(1))
    assert len(compiled._dispatcher._variants) == 1


@pytest.mark.parametrize(
    "options", [{"backend": "native"}, {"memory_budget": "64KiB"}, {"optimize": False}], ids=lambda x: next(iter(x))
)
@pytest.mark.parametrize("name", ["walk", "jumps", "recomputed"])
def test_other_ways_to_compile(name, options):
    fn = scalar(USES[name])
    assert_draws_alike(fn, gf.value_and_grad(fn, **options), lambda: np.random.default_rng(2))


@pytest.mark.parametrize("name", ["located", "jumps", "shuffled", "scipy"])
def test_eagerly(name):
    fn = scalar(USES[name])
    assert_draws_alike(fn, gf.eager.value_and_grad(fn), lambda: np.random.default_rng(2), calls=2)


@pytest.mark.parametrize("bits", ["MT19937", "Philox", "SFC64"])
def test_one_function_takes_any_generator(bits):
    fn = scalar(lambda p, rng: p * rng.integers(0, 9, 3) + rng.random(3, np.float32) * rng.permuted(p))
    both = gf.value_and_grad(fn)
    for make in np.random.PCG64, getattr(np.random, bits):
        assert_draws_alike(fn, both, lambda make=make: np.random.Generator(make(4)))


def test_captured_generators_and_the_global_one():
    class Model:
        rng = None

        def loss(self, p):
            return np.sum(self.rng.normal(p, 2) * np.random.randn(3) + stats.expon.rvs(p) + np.random.randint(9))

    model, found = Model(), []
    both = gf.value_and_grad(model.loss)
    for run in model.loss, lambda p: both(p)[0]:
        np.random.seed(3)
        found.append([])
        for seed in range(12):
            model.rng = np.random.default_rng(seed)
            found[-1] += [run(P), run(P), model.rng.random(), np.random.random()]
    np.testing.assert_allclose(*found)


def test_a_failed_guard_draws_only_once():
    def fn(p, rng):
        noise = rng.normal(p)
        return np.sum(noise[: int(p[0] > 0.5) + 1]) * len(str(int(p[0] > 0.5) * 10)) + rng.random()

    both, ours, theirs = gf.value_and_grad(fn), np.random.default_rng(0), np.random.default_rng(0)
    for p in P, P / 2, P, P / 2:
        np.testing.assert_allclose(both(p, ours)[0], fn(p, theirs))


def test_two_names_for_one_generator():
    def fn(p, a, b):
        return p[0] * a.random() + p[1] * b.random()

    both = gf.value_and_grad(fn)
    for shared in False, True, False:
        ours, theirs = ([np.random.default_rng(i) for i in range(2)] for _ in range(2))
        assert both(P, ours[0], ours[not shared])[0] == pytest.approx(fn(P, theirs[0], theirs[not shared]))


def test_generators_that_the_function_makes():
    def seeded(p, seed):
        return walk(p, np.random.default_rng(seed)) + np.random.default_rng(5).normal(p[0], p[1])

    both = gf.value_and_grad(seeded)
    for seed in 1, np.int64(2), np.int64(3), 1:
        np.testing.assert_allclose(both(P, seed)[0], seeded(P, seed))
    unseeded = gf.grad(lambda p: p @ np.random.default_rng().random(3))
    assert len({unseeded(P)[0] for _ in range(4)}) == 4


def test_named_sizes_and_saved_modules(tmp_path):
    def fn(p, x, rng):
        return np.sum(gf.nn.dropout(x * p, rng=rng) ** 2) + x[rng.integers(0, len(x))] @ p + np.random.random() * 0

    compiled = gf.compile(fn, P, gf.spec(("n", 3)), np.random.default_rng())
    compiled.save(tmp_path / "m.py")
    for module in gf.load(tmp_path / "m.py"), pickle.loads(pickle.dumps(compiled)):
        for x in DATA, DATA[:2]:
            assert_draws_alike(
                lambda p, r, x=x: fn(p, x, r),
                lambda p, r, m=module, x=x: m.value_and_grad(p, x, r),
                lambda: np.random.default_rng(1),
            )


def test_a_check_leaves_the_generator_as_it_was():
    rng = np.random.default_rng(0)
    assert gf.check(scalar(jumps), P, rng).ok
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda p, rng: rng.poisson(p) * p, "poisson has no derivative in its argument lam"),
        (lambda p, rng: rng.gamma(p), "no derivative in its argument shape"),
        (lambda p, rng: p * rng.choice(3, p=p / p.sum()), "no derivative in its argument p"),
        (lambda p, rng: sum(rng.binomial(3, p[2]) * p for _ in range(99)), "binomial"),
        (lambda p, rng: gf.vmap(lambda x: x * rng.random())(p), "under gf.vmap"),
        (lambda p, rng: p * copy.deepcopy(rng).random(), "cannot be traced"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(gf.GradfuseError, match=message) as caught:
        gf.grad(scalar(use))(P, np.random.default_rng(0))
    assert caught.value.origin.line == use.__code__.co_firstlineno
