import array
import decimal
import os
import queue
import random
import struct

import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.stats
from helpers import X, close

import gradfuse as gf

RNG = np.random.default_rng(0)
nested = [X]
for _ in range(100):
    nested = [nested]

REFUSED = {
    "no derivative for scipy.optimize": lambda x: scipy.optimize.isotonic_regression(x).x.sum(),
    r"\(3,\) and \(2,\)": lambda x: np.sum(x + np.ones(2)),
    "do not line up": lambda x: np.sum(np.ones((2, 2)) @ x),
    "cannot be reshaped": lambda x: x.reshape(2, 2).sum(),
    "index 3 is out of bounds": lambda x: x[3],
    "axis 1 is out of bounds": lambda x: x.sum(axis=1),
    "must be an integer": lambda x: x[x[0]],
    "more than one element": lambda x: x.sum() if x > 0 else 0.0,
    "cannot see into": lambda x: decimal.Decimal.from_float(x[0].__float__()),
    "cannot be traced with": lambda x: np.sum(x, nonsense=1),
    "cannot be stored in an array of int64": lambda x: np.add(x, 1, out=np.zeros(3, int)).sum(),
    "read-only": lambda x: np.broadcast_to(x, (2, 3)).__setitem__(0, 1.0),
    "NameError": lambda x: undefined(x),  # noqa: F821
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_error_gives_the_line_the_cause_and_a_remedy(cause):
    fn = REFUSED[cause]
    with pytest.raises(gf.GradfuseError, match=cause) as caught:
        gf.compile(fn, X)
    place, line, remedy = str(caught.value).splitlines()
    assert f"test_errors.py:{fn.__code__.co_firstlineno}: " in place and "lambda x" in line and remedy.endswith(".")


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((np.arange(3),), {}, "x holds int64.*\n.*\n.*astype"),
        (({"a": X, "b": X > 0},), {}, r'x\["b"\] holds bool'),
        ((3,), {}, "no float to differentiate"),
        ((X,), {"argnums": 1}, "argnums=1, but 1 positional"),
        ((X,), {"argnums": "x"}, "argnums must be"),
        ((X,), {"argnums": (0, 0)}, "twice"),
        ((X,), {"has_aux": True}, "must return a pair"),
        ((X,), {"backend": "cuda"}, "no backend 'cuda'"),
        ((X.astype(np.float16),), {}, "float16"),
        ((np.array(["a"]),), {}, "not supported"),
        ((np.ma.array(X),), {}, "MaskedArray"),
        ((nested,), {}, "more than 64"),
        ((X, X), {}, "takes 1 positional argument"),
    ],
)
def test_bad_examples_and_options(args, options, message):
    with pytest.raises(gf.GradfuseError, match=message):
        gf.compile(lambda x: np.sum(x), *args, **options)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "args, message",
    [
        (({"w": [X[:2], 1.0]}, "a"), r'p\["w"\]\[0\] must have shape \(3,\), not \(2,\)'),
        (({"w": [X.astype(np.float32), 1.0]}, "a"), r'p\["w"\]\[0\] must have dtype float64, not float32'),
        (({"w": [list(X), 1.0]}, "a"), r'p\["w"\]\[0\] must be an array'),
        (({"w": [X, 1]}, "a"), r'p\["w"\]\[1\] must be a scalar of float64, not int'),
        (({"w": [X]}, "a"), r'p\["w"\] must be a list of 2'),
        (({"v": [X, 1.0]}, "a"), r"p must be a dict with the keys \['w'\]"),
        (({"w": [X, 1.0]}, "b"), "kind is part of the signature: it must be 'a'"),
    ],
)
def test_a_call_that_does_not_fit_names_the_argument(args, message, saved, tmp_path):
    f = gf.compile(lambda p, kind: np.sum(p["w"][0]) * p["w"][1], {"w": [X, 1.0]}, "a")
    if saved:
        f.save(tmp_path / "module.py")
        f = gf.load(tmp_path / "module.py")
    for method in f.value, f.grad, f.value_and_grad, f.forward:
        with pytest.raises((TypeError, ValueError), match=message):
            method(*args)


def test_generated_code_raises_what_numpy_would():
    with pytest.raises(IndexError):
        gf.compile(lambda x, i: x[i].sum(), X, np.array([0])).grad(X, np.array([3]))
    with pytest.raises(np.linalg.LinAlgError):
        gf.compile(lambda a: np.linalg.cholesky(a).sum(), np.eye(2)).grad(-np.eye(2))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.randn(3),
        lambda: np.random.normal(size=3),
        lambda: RNG.standard_normal(3),
        lambda: np.random.default_rng().random(3),
        lambda: np.random.Generator(np.random.PCG64()).random(3),
        lambda: scipy.stats.norm.rvs(size=3),
        lambda: scipy.stats.norm(0, 1).rvs(3, random_state=RNG),
        lambda: scipy.stats.gaussian_kde([1.0, 2.0]).resample(1).sum(),
    ],
)
def test_each_call_draws_anew(draw):
    f = gf.compile(lambda x: np.sum(x * draw()), X)
    assert np.all(f.grad(X) != f.grad(X))


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: random.Random().gauss(0, 1)])
def test_pythons_own_draws_are_refused(draw):
    with pytest.raises(gf.GradfuseError, match="test_errors.py.*random draw(.|\n)*as an argument"):
        gf.compile(lambda x: np.sum(x * draw()), X)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(3).standard_normal(3),
        lambda: np.random.RandomState(3).randn(3),
        lambda: np.random.Generator(np.random.PCG64(3)).random(3),
        lambda: np.full(3, random.Random(3).random()),
        lambda: scipy.stats.norm.rvs(size=3, random_state=3),
    ],
)
def test_a_generator_that_is_seeded_inside_gives_constants(draw):
    close(gf.grad(lambda x: np.sum(x * draw()))(X), draw())


@pytest.mark.parametrize("run", [gf.grad, gf.eager.value_and_grad])
def test_a_traced_value_cannot_be_handed_to_compiled_code(run):
    with pytest.raises(gf.GradfuseError, match="test_errors.py(.|\n)*custom_vjp"):
        run(lambda x: x[0] * struct.unpack("d", struct.pack("d", x[0]))[0])(X)


def test_a_traced_value_cannot_outlive_its_trace():
    kept = queue.SimpleQueue()  # a list would be cleared of it
    gf.compile(lambda x: kept.put(x) or x.sum(), X)
    with pytest.raises(gf.GradfuseError, match="outside the call that made it"):
        np.sum(kept.get() * 2)


def test_a_call_without_a_rule_is_fine_where_no_gradient_flows():
    def fn(x, data):
        return np.sum(x * scipy.optimize.nnls(np.eye(3), data)[0])

    close(gf.compile(fn, X, X).grad(X, -X), np.maximum(-X, 0))


def test_a_call_that_writes_to_its_argument_is_not_emitted_as_it_stands():
    def fn(x, data):
        smooth = np.zeros(3)
        scipy.ndimage.grey_dilation(data, 2, None, None, smooth)
        return np.sum(x * smooth)

    with pytest.raises(gf.GradfuseError, match="write"):
        gf.compile(fn, X, X)


class Noise:
    def __len__(self):
        return np.random.randint(9)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: scipy.sparse.random(2, 2, 1.0).sum(),
        lambda: scipy.stats.qmc.Sobol(1).random(1).sum(),
        lambda: os.urandom(1)[0],
        lambda: len(Noise()),
    ],
)
def test_a_draw_inside_other_code(draw, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)
    with pytest.raises(gf.GradfuseError, match="random draw"):
        gf.compile(lambda x: x * draw(), 1.0)


def test_an_except_clause_does_not_swallow_a_refusal():
    def fn(x):
        try:
            return array.array("d", [x])[0]
        except Exception:
            return 1e9

    with pytest.raises(gf.GradfuseError, match="lose its gradient"):
        gf.compile(fn, 1.0)


def test_a_class_pattern_on_a_traced_value():
    def fn(x):
        match x:
            case float():
                return x
        return 0.0

    with pytest.raises(gf.GradfuseError, match="isinstance"):
        gf.compile(fn, 1.0)


@pytest.mark.parametrize("transform", [gf.grad, gf.jacobian, gf.hessian])
def test_data_in_place_of_argnums_is_refused_at_once(transform):
    with pytest.raises(gf.GradfuseError, match="Arguments go to the function that is returned"):
        transform(np.sum, np.ones(3))
