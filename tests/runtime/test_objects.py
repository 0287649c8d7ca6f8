"""Ordinary objects as parameters, against the same model with its arrays in a list."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import gradfuse as gf

_rng = np.random.default_rng(0)
X = _rng.standard_normal((5, 3))
A, B, C = _rng.standard_normal((3, 3)), _rng.standard_normal(3), np.array(0.3)


class Dense:
    def __init__(self, w, b, owner):
        self.w, self.b, self.owner = w, b, owner

    def __call__(self, x):
        return self.owner.activate(x @ self.w + self.b) * self.owner.extra["gain"]


class Slotted:
    __slots__ = ("b",)


class Net:
    """Two layers with one weight, each of which points back to it."""

    def __init__(self, w=A, b=B, gain=C):
        w, self.last = w.copy(), Slotted()
        self.layers = [Dense(w, b.copy(), self), np.abs, Dense(w, -b, self)]
        self.extra, self.last.b = {"gain": gain.copy(), "name": "n"}, 2 * b
        self.rate, self.order, self.history = 0.5, np.array([2, 0, 1]), []
        self.activate, self.shift = self._activate, lambda x: x + self.last.b

    def _activate(self, x):
        return np.tanh(x * self.rate)

    def loss(self, x):
        for layer in self.layers:
            x = layer(x)
        return np.sum(self.shift(x)[:, self.order] ** 2 * [1, 2, 3])


def arrays(net):
    return [net.last.b, net.layers[0].w, net.layers[0].b, net.layers[2].b, net.extra["gain"]]


def listed(values, x, rate=0.5):
    last, w, first, second, gain = values
    x = np.tanh((np.abs(np.tanh((x @ w + first) * rate) * gain) @ w + second) * rate) * gain
    return np.sum((x + last)[:, [2, 0, 1]] ** 2 * [1, 2, 3])


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10)


def saved(folder):
    gf.compile(Net.loss, Net(), X).save(folder / "net.py")
    return gf.load(folder / "net.py").grad


WAYS = {
    "lazy": lambda folder: gf.grad(Net.loss),
    "native": lambda folder: gf.grad(Net.loss, backend="native"),
    "eager": lambda folder: lambda *args: gf.eager.value_and_grad(Net.loss)(*args)[1],
    "halves": lambda folder: lambda net, x: gf.vjp(Net.loss, net, x)[1](1.0)[0],
    "jacobian": lambda folder: gf.jacobian(Net.loss),
    "saved": saved,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_is_such_an_object(way, tmp_path):
    slope = WAYS[way](tmp_path)
    for net in Net(), Net(A / 2, B + 1):
        before = copy.deepcopy(arrays(net))
        found = slope(net, X)
        assert type(found) is Net and found.layers[0].owner is found and found.layers[1] is np.abs
        assert found.layers[0].w is found.layers[2].w and found.rate is None
        assert_same(arrays(found), gf.grad(listed)(before, X))
        assert_same(arrays(net), before)


def test_settings_are_followed_and_others_cost_nothing():
    net, both = Net(), gf.value_and_grad(Net.loss)
    for step in range(30):
        net.rate = 0.5 + step / 10
        net.history.append(step)
        with warnings.catch_warnings(action="error"):
            value, found = both(net, X)
        assert_same([value, *arrays(found)], [net.loss(X), *gf.grad(listed)(arrays(net), X, net.rate)])
    assert sum(map(len, both.__variants__._variants.values())) == 2
    net.layers[2].w = net.layers[2].w.copy()
    apart = both(net, X)[1]
    np.testing.assert_allclose(apart.layers[0].w + apart.layers[2].w, found.layers[0].w)


def test_weights_that_two_objects_share():
    def loss(pair):
        return np.sum(np.sin(pair[0].w) * pair[1].w)

    found = gf.grad(loss)([Dense(A, B, None), Dense(A, B + 1, None)])
    assert found[0].w is found[1].w
    np.testing.assert_allclose(found[0].w, np.cos(A) * A + np.sin(A))


@pytest.mark.parametrize("compiled", [False, True])
def test_optimisers(compiled):
    optimiser = gf.optim.adam(0.05)

    def step(loss, params, state):
        return optimiser.update(params, gf.optim.clip_by_global_norm(gf.grad(loss)(params, X), 1.0), state)

    net, values = Net(), arrays(Net())
    ours, theirs = optimiser.init(net), optimiser.init(values)
    run = gf.compile(step, Net.loss, net, ours, argnums=None) if compiled else step
    for i in range(12):
        net.history = [i]
        net, ours = run(Net.loss, net, pickle.loads(pickle.dumps(ours)))
        values, theirs = step(listed, values, theirs)
        assert net.layers[0].w is net.layers[2].w and (net.rate, net.history) == (0.5, [i])
    assert_same(arrays(net), values)
    assert not compiled or len(run._dispatcher._variants) == 1


def test_ravel_and_check():
    flat, unravel = gf.ravel(Net())
    assert flat.size == 19
    np.testing.assert_allclose(unravel(2 * flat).loss(X), Net(2 * A, 2 * B, np.array(2 * C)).loss(X))
    np.testing.assert_allclose(gf.grad(lambda v: unravel(v).loss(X))(flat), gf.ravel(gf.grad(Net.loss)(Net(), X))[0])
    report = gf.check(Net.loss, Net(), X)
    assert report.ok and "self.layers[0].w" in str(report) and len(report.rows) == 5


def test_an_object_that_is_not_differentiated_may_change():
    slope, value = gf.grad(Net.loss, argnums=1), gf.compile(Net.loss, Net(), X, argnums=None)
    with warnings.catch_warnings(action="error"):
        for k in range(1, 20):
            net = Net(A / k, B * k)
            assert_same([value(net, X), slope(net, X)], [net.loss(X), gf.grad(listed, 1)(arrays(net), X)])


def test_an_object_is_still_itself():
    steel, other = Dense(A, B, None), Dense(A, B, None)
    for argnums in 0, 1:
        both = gf.value_and_grad(lambda m, s: s * m.b.sum() * (2 if m is steel else 3), argnums)
        assert [both(m, 1.0)[0] for m in (steel, other, steel)] == pytest.approx(B.sum() * np.array([2, 3, 2]))


def test_state_that_the_function_keeps_in_the_object():
    def loss(layer, x):
        layer.b = 0.9 * layer.b + 0.1 * x.mean(0)
        return np.sum(x @ layer.w), layer

    layer = Dense(A, B, None)
    with warnings.catch_warnings(action="error"):
        after = gf.grad(loss, has_aux=True)(layer, X)[1]
    assert layer.b is B
    np.testing.assert_allclose(after.b, 0.9 * B + 0.1 * X.mean(0))
    with pytest.warns(RuntimeWarning, match="changes it for its next call"):
        gf.grad(lambda m, x: loss(m, x)[0])(layer, X)


def test_an_object_with_no_arrays():
    with pytest.raises(gf.GradfuseError, match=r"np.array\(3.0\)"):
        gf.grad(lambda m: m.w**2)(Dense(1.0, 2.0, None))
