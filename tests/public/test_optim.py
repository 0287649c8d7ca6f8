"""gf.optim against PyTorch's stored numbers, and whole training steps in one module."""

import collections
import dataclasses
import math
import pickle

import numpy as np
import pytest
from helpers import close, differences
from pytorch_reference.cases import OPTIMISERS, PARAMETERS, STEPS, STORED, flat, gradients, values

import gradfuse as gf
from gradfuse import nn, optim

pytestmark = pytest.mark.filterwarnings("error")
Pair = collections.namedtuple("Pair", "weight scale")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: list
    activation: object
    table: np.ndarray


def plain_and_compiled(fn, *args):
    return fn, gf.compile(fn, *args, argnums=None)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_agrees_with_pytorch(name):
    function, options, max_norm = OPTIMISERS[name]
    opt = getattr(optim, function)(**options)
    with np.load(STORED) as stored:
        expected = stored[name]

    def update(params, grads, state):
        return opt.update(params, optim.clip_by_global_norm(grads, max_norm) if max_norm else grads, state)

    # PyTorch adds 1e-6 to the norm that it clips by.
    for dtype, tolerance in (np.float64, 1e-6 if max_norm else 1e-12), (np.float32, 1e-5):
        start = [parameter.astype(dtype) for parameter in PARAMETERS]
        for run in plain_and_compiled(update, start, gradients(0), opt.init(start)):
            params, state = start, opt.init(start)
            for step in range(STEPS):
                params, state = run(params, gradients(step), state)
            assert flat(*params).dtype == dtype
            np.testing.assert_allclose(flat(*params), expected, rtol=0, atol=tolerance)


def test_any_nesting():
    params = Model([Pair(np.float32([1, 2]), 3.0), {"frozen": np.ones(2), "depth": 2}], np.tanh, np.arange(3))
    grads = Model([Pair(np.array([1.0, -1.0]), 4.0), None], None, None)
    opt = optim.adamw(0.5, weight_decay=0.2, eps=0)
    for run in plain_and_compiled(opt.update, params, grads, opt.init(params)):
        new, state = run(params, grads, opt.init(params))
        new, state = run(new, grads, state)
        close(flat(*new.layers[0]), 0.81 * np.array([1, 2, 3]) - 0.95 * np.array([1, -1, 1]), rtol=1e-5)
        assert new.activation is np.tanh and new.layers[0].weight.dtype == np.float32
        np.testing.assert_equal((new.layers[1], new.table), (params.layers[1], params.table))
        np.testing.assert_equal(state["exp_avg"].layers[1], {"frozen": np.zeros(2), "depth": None})
    np.testing.assert_equal(params.layers[0].weight, [1, 2])


def test_gradients_are_matched_by_key():
    opt, params = optim.sgd(1.0), {"a": 0.0, "b": 0.0}
    assert opt.update(params, {"b": 2.0, "a": 1.0}, opt.init(params))[0] == {"a": -1, "b": -2}


def test_a_whole_step_is_traced_once_and_saved(tmp_path):
    opt, traces = optim.adam(lambda step: 0.1 * math.cos(step / 100), skip_nonfinite=True), []

    def loss(params, x, labels):
        return nn.cross_entropy(nn.linear(x, params["w"].astype(np.float32)), labels)

    def step(params, state, x, labels):
        traces.append(None)
        value, grads = gf.value_and_grad(loss)(params, x, labels)
        return *opt.update(params, optim.clip_by_global_norm(grads, 0.5), state), value

    start, x, labels = {"w": values(3, 4)}, values(6, 4, seed=1).astype(np.float32), np.arange(6) % 3
    f = gf.compile(step, start, opt.init(start), gf.spec(("n", 4), "float32"), gf.spec("n", int), argnums=None)
    f.save(tmp_path / "step.py")
    runs, (params, state) = (f, gf.load(tmp_path / "step.py")), (start, opt.init(start))
    for i in range(8):
        params, state, value = runs[i % 2](params, state, x[i % 3 :], labels[i % 3 :])
        state = pickle.loads(pickle.dumps(state))
    assert len(traces) == 1 and state["step"] == 8
    assert (value.dtype, params["w"].dtype, state["exp_avg"]["w"].dtype) == (np.float32, np.float64, np.float64)

    expected, state = start, opt.init(start)
    for i in range(8):
        grads = gf.eager.value_and_grad(loss)(expected, x[i % 3 :], labels[i % 3 :])[1]
        expected, state = opt.update(expected, optim.clip_by_global_norm(grads, 0.5), state)
    close(params["w"], expected["w"], rtol=1e-4)


def test_hyperparameters_can_be_arguments():
    def by_value(params, state, lr, decay):
        return optim.adamw(lr, weight_decay=decay).update(params, params, state)

    def by_object(params, state, opt):
        return opt.update(params, params, state)

    params = np.float32([1, -2])
    state, opt = optim.adam().init(params), optim.adamw(0.25, weight_decay=2.0)
    f = gf.compile(by_value, params, state, 0.1, 0.1, argnums=None)
    g = gf.compile(by_object, params, state, optim.adamw(), argnums=None)
    for new, _ in f(params, state, 0.25, 2.0), g(params, state, pickle.loads(pickle.dumps(opt))):
        np.testing.assert_allclose(new, np.float32([0.25, -0.75]), rtol=1e-6, strict=True)


def test_steps_can_be_scanned_and_differentiated():
    def final_loss(lr):
        opt, start = optim.adam(lr[0]), np.array([1.0, 0.0, -2.0])  # one gradient is 0, where sqrt has no slope

        def step(carry, _):
            return opt.update(carry[0], 2 * carry[0], carry[1]), None

        (params, _), _ = gf.scan(step, (start, opt.init(start)), length=4)
        return np.sum(params**2)

    lr = np.array([0.1])
    close(gf.grad(final_loss)(lr), differences(final_loss, lr), rtol=1e-6)


@pytest.mark.parametrize("make", [optim.adamw, lambda **options: optim.sgd(0.1, 0.9, 0.5, 0.1, **options)])
def test_steps_that_are_not_finite_are_skipped(make):
    opt, reference = make(skip_nonfinite=True), make()
    start = [parameter.astype(np.float32) for parameter in PARAMETERS]
    for run in plain_and_compiled(opt.update, start, gradients(0), opt.init(start)):
        params, state, expected = start, opt.init(start), (start, reference.init(start))
        for step, bad in enumerate([np.nan, -np.inf, 1e300]):  # the last overflows float32
            spoiled = gradients(step)
            spoiled[step % 2].flat[1] = bad
            before = params, state | {"skipped": step + 1}
            params, state = run(params, spoiled, state)
            np.testing.assert_equal((params, state), before)
            params, state = run(params, gradients(step), state)
            expected = reference.update(expected[0], gradients(step), expected[1])
        assert (state["step"], state["skipped"]) == (3, 3)
        close(flat(*params), flat(*expected[0]), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 8e37), (np.float32, 1e-30), (np.float64, 4e307)])
def test_clipping_neither_overflows_nor_underflows(dtype, size):
    grads = {"a": dtype([3 * size, 0]), "b": (dtype(-4 * size), None), "empty": np.zeros(0, dtype)}
    bound = min(1.0, size)
    for run in plain_and_compiled(optim.clip_by_global_norm, grads, bound):
        clipped = run(grads, bound)
        np.testing.assert_allclose(
            flat(clipped["a"], clipped["b"][0]), dtype([0.6, 0, -0.8]) * bound, 1e-6, strict=True
        )
        np.testing.assert_equal(run(grads, math.inf), grads)


def test_clipping_keeps_small_gradients_and_shows_bad_ones():
    for run in plain_and_compiled(optim.clip_by_global_norm, [np.ones(2), np.ones(1)], 1.0):
        for grads in [np.array([0.1, 0.7]), np.array([0.3])], [np.zeros(2), np.zeros(1)]:
            np.testing.assert_equal(run(grads, 1.0), grads)
        for bad in np.inf, np.nan:
            assert np.isnan(flat(*run([np.array([bad, 1]), np.ones(1)], 1.0))).all()


PARAMS = {"w": np.ones(2), "rest": [1.0, 2]}


def adam_update(grads, state=None):
    return optim.adam().update(PARAMS, grads, state or optim.adam().init(PARAMS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.sgd(-0.1), r"lr must be in \[0, inf\)"),
        (lambda: optim.sgd(math.nan), "lr must be in"),
        (lambda: optim.sgd(PARAMS), "lr must be a real number"),
        (lambda: optim.sgd(nesterov=True), "needs a momentum"),
        (lambda: optim.sgd(momentum=0.9, dampening=0.1, nesterov=True), "no dampening"),
        (lambda: optim.adam(betas=0.9), "must be a pair"),
        (lambda: optim.adam(betas=(0.9, 1)), r"betas\[1\] must be in \[0, 1\)"),
        (lambda: optim.adamw(weight_decay=-1), "weight_decay must be in"),
        (lambda: optim.sgd(lambda step: -1.0).update(1.0, 1.0, {"step": 0}), "the scheduled lr"),
        (lambda: optim.clip_by_global_norm(PARAMS, 0), "max_norm=0"),
        (lambda: optim.adam().init([1, 2]), "no float to train"),
        (lambda: optim.adam().init([1j]), r"params\[0\] is complex"),
        (lambda: adam_update({"w": np.ones(2)}), r"grads is a dict of \['w'\]"),
        (lambda: adam_update((0.5, PARAMS)), "grads is a tuple of 2"),
        (lambda: adam_update(PARAMS | {"w": np.ones(1)}), r'grads\["w"\] has shape \(1,\)'),
        (lambda: adam_update(PARAMS | {"w": {"a": 1.0}}), "where the parameters have an array"),
        (lambda: adam_update(PARAMS | {"rest": [1.0, 1.0]}), "which is not trained"),
        (lambda: adam_update(PARAMS, optim.sgd().init(PARAMS)), "the state must be a dict"),
        (lambda: adam_update(PARAMS, optim.adam().init(PARAMS | {"w": 1.0})), r'state\["exp_avg"\]\["w"\] has shape'),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gf.GradfuseError, match=message):
        call()


@pytest.mark.parametrize("compiled", [False, True])
def test_loss_scaling(compiled):
    opt = optim.loss_scaled(optim.sgd(0.5), init_scale=4.0, growth_interval=2)

    def step(w, state, slope):
        return opt.update(w, gf.grad(lambda w: opt.scale(slope * w, state))(w), state)

    w, state, seen = np.float32(0), opt.init(np.float32(0)), []
    run = gf.compile(step, w, state, w, argnums=None) if compiled else step
    for slope in np.float32([1, 1, 1, 1e38, 1, np.nan, 1, 1]):
        with np.errstate(all="ignore"):
            w, state = run(w, state, slope)
        seen.append(state["scale"])
    assert seen == [4, 8, 8, 4, 4, 2, 2, 4] and (w, state["step"], state["skipped"]) == (-3, 6, 2)
    with pytest.raises(gf.GradfuseError, match="backoff_factor"):
        optim.loss_scaled(optim.sgd(), backoff_factor=2)
    with pytest.raises(gf.GradfuseError, match='"scale"'):
        opt.update(w, w, optim.sgd().init(w))
