import gc
import itertools
import math
import weakref

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf
from gradfuse.eager import Tensor


def test_the_tape_takes_any_control_flow():
    def power(x, n):
        return 1.0 if n == 0 else x * power(x, n - 1) if x > 0 else -x

    taped = gf.eager.value_and_grad(power)
    assert (taped(2.0, 3), taped(-2.0, 3)) == ((8.0, 12.0), (2.0, -1.0))


def test_grad_is_none_until_reached_and_then_accumulates():
    w, unused, data = Tensor(X, requires_grad=True), Tensor(X, requires_grad=True), Tensor([1, 2, 3])
    loss = np.sum(np.tanh(w) * data) + (w @ w.detach())
    assert w.grad is None and loss.requires_grad and not (data * 2.0).requires_grad
    loss.backward()
    loss.backward()
    close(w.grad, 2 * ((1 - np.tanh(X) ** 2) * [1, 2, 3] + X))
    assert unused.grad is None and data.grad is None
    w.zero_grad()
    assert w.grad is None
    (w**2).backward(np.ones(3))
    close(w.grad, 2 * X)


def test_training_through_data():
    w = Tensor(np.zeros(3), requires_grad=True)
    for _ in range(40):
        loss = ((w - X) ** 2).sum()
        w.zero_grad()
        loss.backward()
        w.data -= 0.25 * w.grad
    close(w.data, X)
    assert loss.item() < 1e-20 and f"{loss:.1f}" == "0.0"


def test_an_earlier_result_keeps_the_values_that_it_was_made_from():
    w = Tensor(X, requires_grad=True)
    loss = (w * w).sum()
    w.data[:] = 0
    loss.backward()
    close(w.grad, 2 * X)


def test_the_tape_is_freed_with_its_tensors():
    w = Tensor(X, requires_grad=True)
    loss = np.exp(w).sum()
    loss.backward()
    node = weakref.ref(loss.node.inputs[0])
    del loss
    gc.collect()
    assert node() is None


@pytest.mark.parametrize(
    "misuse",
    [
        lambda w: math.exp(w[0]),
        lambda w: np.asarray(w),
        lambda w: np.zeros(3).__iadd__(w),
        lambda w: w.__isub__(1.0),
        lambda w: (w * 2).backward(),
        lambda w: w.detach().sum().backward(),
        lambda w: Tensor([1, 2], requires_grad=True),
    ],
)
def test_a_tensor_never_loses_its_gradient_silently(misuse):
    with pytest.raises(gf.GradfuseError):
        misuse(Tensor(X, requires_grad=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_passes_a_right_gradient_and_prints_a_row_for_each_parameter(dtype):
    rng = np.random.default_rng(0)
    p = {"w": rng.standard_normal((30, 20)).astype(dtype), "b": [np.zeros(20, dtype)], "spare": 1.0}
    x = rng.standard_normal((50, 30)).astype(dtype)
    report = gf.check(lambda p, x: np.mean(np.maximum(x @ p["w"] + p["b"][0], 0) ** 2), p, x)
    assert report.ok, report
    assert [line.split()[0] for line in str(report).splitlines()[1:4]] == ['p["w"]', 'p["b"][0]', 'p["spare"]']


def test_check_takes_other_results_and_options():
    gf.testing.assert_gradients(lambda a, b: ([np.sin(a), a * b], "aux"), X, 2.0, argnums=(0, 1), has_aux=True)
    gf.testing.assert_gradients(gf.compile(np.cumsum, gf.spec("n"), argnums=None), X)


@pytest.mark.parametrize("size", [3, 1000])
def test_check_finds_one_wrong_element(size):
    wrong = gf.custom_vjp(np.sin)
    wrong.defvjp(lambda x: (np.sin(x), x), lambda x, g: (g * np.cos(x) * (1 + 0.05 * (np.arange(size) == 1)),))
    with pytest.raises(AssertionError, match=r"p\[1\].*FAILED"):
        gf.testing.assert_gradients(lambda p: np.sum(p[0] + wrong(p[1])), [1.0, np.linspace(0, 1, size)])


def test_check_finds_a_stale_value():
    scale = np.ones(3)
    f = gf.compile(lambda x: np.sum(scale * x), X)
    scale *= 2
    assert not gf.check(f, X).ok


def test_check_calls_the_function_a_few_times_however_large_it_is():
    count = itertools.count(1).__next__  # which a check cannot put back
    assert gf.check(lambda x: count() and np.sum(np.sin(x)), np.linspace(0, 1, 10**6)).ok
    assert 6 < count() - 1 < 20
