import math

import numpy as np
import pytest
from helpers import close, differences

import gradfuse as gf

N, N3 = gf.spec("n"), gf.spec(("n", 3))
FUNCTIONS = {
    "mean": lambda x: np.mean(x**2) + x.mean(0).sum() + x.var(0, ddof=0).sum(),
    "len": lambda x: np.sum(x**2) / len(x) + x.shape[0] * x[0, 0] + x.size**0.5 * math.log(len(x) + 1) * x[-1, 1],
    "slices": lambda x: np.sum((x[1:] - x[:-1]) ** 2) + np.sum(x[::2] ** 3) + np.sum(x[:4] ** 2) + np.sum(x[::-3][1:]),
    "halves": lambda x: np.sum(x[: len(x) // 2] ** 2) + np.sum(x[len(x) // 2 :] ** 3) + x[len(x) - 1, 0],
    "reshape": lambda x: np.sum(x.reshape(-1)[1:] ** 2) + np.sum(x.reshape(3, len(x))[0] ** 3) + x.reshape(-1, 1).max(),
    "join": lambda x: np.sum(np.concatenate([x, x[:1], 2 * x]) ** 2) + np.sum(np.vstack([x[1:], x[:1]]) * x),
    "arange": lambda x: np.sum(x[np.arange(len(x)), 1] * np.arange(1, x.shape[0] + 1)),
    "allocate": lambda x: np.sum((np.ones(len(x)) @ x) ** 2) + np.sum(np.hstack([x, np.zeros((len(x), 1))]) ** 2),
    "square": lambda x: np.sum(np.tril(x @ x.T + np.eye(len(x))) ** 2) + np.trace(x @ x.T),
    "roll": lambda x: np.sum(np.roll(x, 1, 0) * x**2),
    "mask": lambda x: np.sum(x[x > 0] ** 2) / max(len(x[x > 0]), 1) + min(len(x), 3) * x[0, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_saved_module_serves_every_size(name, tmp_path):
    fn = FUNCTIONS[name]
    gf.compile(fn, N3).save(tmp_path / "module.py")
    module = gf.load(tmp_path / "module.py")
    for n in 1, 2, 3, 7:
        x = np.random.default_rng(n).standard_normal((n, 3))
        value, gradient = module.value_and_grad(x)
        close([value, module(x)], [fn(x)] * 2)
        np.testing.assert_allclose(gradient, differences(fn, x), rtol=1e-5, atol=1e-6)
        close(module.backward(module.forward(x)[1], 1.0), gradient)


def test_a_named_size_may_be_zero():
    value, gradient = gf.compile(lambda w, x: np.sum(x @ w), np.ones(3), N3).value_and_grad(np.ones(3), np.ones((0, 3)))
    np.testing.assert_equal((value, gradient), (0, np.zeros(3)))


def test_sizes_that_disagree_are_named():
    f = gf.compile(lambda x, y: np.sum(x[:, 0] * y), N3, N)
    with pytest.raises(ValueError, match="size n is 4 in x, but 1 in y"):
        f(np.ones((4, 3)), np.ones(1))


def test_a_size_that_fits_only_some_calls_is_checked(tmp_path):
    gf.compile(lambda x: np.sum(x[:3] * np.arange(3.0)), N).save(tmp_path / "module.py")
    close(gf.load(tmp_path / "module.py").grad(np.ones(4)), [0, 1, 2, 0])
    with pytest.raises(ValueError, match="must be equal"):
        gf.load(tmp_path / "module.py").grad(np.ones(1))


def test_two_names_do_not_broadcast():
    with pytest.raises(gf.GradfuseError, match=r"\(n,\) and \(m,\)"):
        gf.compile(lambda x, y: np.sum(x * y), N, gf.spec("m"))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: sum({i: x[i] for i in range(len(x))}.values()),
        lambda x: sum(map(np.square, x)),
        lambda x: x[0] if len(x) == 1 else x[:2],
        lambda x: x[0] if x.shape[0] > 5 else x[:2],
        lambda x: x[0] if x.shape == (3,) else x[1],
    ],
)
def test_where_a_concrete_size_is_needed(fn):
    with pytest.raises(gf.GradfuseError, match="test_named_sizes.py.*concrete size.* n "):
        gf.compile(fn, N)


def test_a_test_for_emptiness_is_guarded():
    f = gf.compile(lambda x: x.mean() if len(x) > 0 else x.sum(), N)
    assert (f(np.ones(2)), f(np.ones(0))) == (1, 0)


@pytest.mark.parametrize("shape", [(-1,), (2.5,), ("",), (None, 3)])
def test_a_bad_spec(shape):
    with pytest.raises(gf.GradfuseError, match="a size must be"):
        gf.spec(shape)
