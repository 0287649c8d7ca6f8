"""A check must be able to fail, and must not fail for the state that a function keeps."""

import collections
import copy
import itertools
import random
import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gradfuse as gf
from gradfuse.runtime.tools.rewinding import Rewinder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")

X = np.array([1.0, 2.0, 3.0])
LEVEL, CALLS = np.zeros(3), 0


def square_with_slope(factor):
    square = gf.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, g: (factor * g * x,))
    return square


RIGHT, WRONG = square_with_slope(2), square_with_slope(5)


class Cell:
    steps = 0

    def __init__(self):
        self.hidden, self.history = np.zeros(3), []

    def step(self, w):
        type(self).steps += 1
        self.history.append(len(self.history))
        self.hidden = self.hidden + w
        return np.sum(self.hidden**2) * len(self.history) * self.steps


class Slotted:
    __slots__ = ("scale",)

    def __call__(self, w):
        self.scale = 2 * getattr(self, "scale", 1.0)
        return self.scale * np.sum(w**2)


def with_globals(w):
    global CALLS
    CALLS += 1
    LEVEL[:] = LEVEL + 1
    return CALLS * np.sum(LEVEL * w**2)


def test_a_model_with_state_passes_and_is_left_as_it_was():
    cell, slotted = Cell(), Slotted()
    hidden = cell.hidden
    gf.testing.assert_gradients(cell.step, X)
    gf.testing.assert_gradients(lambda w, model: model.step(w), X, cell)
    gf.testing.assert_gradients(slotted, X)
    assert cell.hidden is hidden and not hidden.any() and cell.history == [] and Cell.steps == 0
    assert not hasattr(slotted, "scale")


def test_globals_closures_and_arguments_are_put_back():
    count, data = 0, np.ones(3)

    def counted(w, data):
        nonlocal count
        count += 1
        data *= w
        return count * np.sum(data**2)

    gf.testing.assert_gradients(with_globals, X)
    gf.testing.assert_gradients(counted, X, data)
    assert (CALLS, count) == (0, 0) and not LEVEL.any() and (data == 1).all()


def test_state_is_put_back_after_an_error():
    seen = []
    with pytest.raises(gf.GradfuseError):
        gf.check(lambda w: seen.append(1) or w[5], X)
    assert seen == []


def test_generators_containers_and_tables_are_rewound():
    held = types.SimpleNamespace(
        generators=[np.random.default_rng(0), np.random.RandomState(0), random.Random(0), np.random, random],
        queue=collections.deque([1, 2], maxlen=2),
        table={"a": {1}, "b": bytearray(1)},
        frame=pd.DataFrame({"x": X}),
        matrix=scipy.sparse.csr_array(np.eye(2)),
    )

    def run():
        held.queue.append(3)
        held.table["a"].add(len(held.table["a"]) + 1)
        held.table["b"][0] += 1
        held.table[len(held.table)] = None
        held.frame["x"] += 1
        held.matrix.data *= 2
        draws = [generator.random() for generator in held.generators]
        return draws, list(held.queue), copy.deepcopy(held.table), held.frame.x.sum(), held.matrix.sum()

    rewound = Rewinder(run, ())
    assert rewound(run) == rewound(run) == run() != run()


def test_state_that_cannot_be_put_back_is_named_as_the_cause():
    batches = itertools.count(1)
    report = gf.check(lambda w: next(batches) * np.sum(w), X)
    assert not report.ok and "iterator" in str(report)


@pytest.mark.parametrize(
    "fn, x, options, cause",
    [
        (lambda w: np.sum(X**2), X, {}, "does not depend on any parameter"),
        (lambda w: np.sum(w > 1.5) * 1.0, X, {}, "does not depend on any parameter"),
        (lambda w: 2 * X, X, {"argnums": None}, "does not depend on any argument"),
        (lambda w: np.log(-w), X, {"argnums": None}, "no finite number"),
        (lambda w: np.sum(np.maximum(w, 0)), -X, {}, "would not show"),
        (lambda w: np.sum(w), X[:0], {}, "would not show|does not depend"),
        (lambda w: 1e20 + np.sum(WRONG(w)), X, {}, "lost in rounding"),
    ],
)
def test_a_check_that_could_not_have_failed_does_not_pass(fn, x, options, cause):
    with pytest.raises(AssertionError, match=cause):
        gf.testing.assert_gradients(fn, x, **options)


def per_row(loss, w):
    return gf.vmap(gf.grad(lambda w, row: loss(w * row)), (None, 0))(w, np.ones((2, 3)))


def in_scan(loss, w):
    return gf.scan(lambda w, _: (w - 0.1 * gf.grad(loss)(w), None), w, length=3)[0]


def made_outside(make):
    def using(loss):
        function = make(loss)
        return lambda w: w - 0.1 * function(w)

    return using


STEPS = {
    "grad": lambda loss: lambda w: w - 0.1 * gf.grad(loss)(w),
    "keywords": lambda loss: lambda w: gf.value_and_grad(lambda w, k: (k * loss(w), k), has_aux=True)(w, k=2.0)[1],
    "lazy": made_outside(gf.grad),
    "compiled": made_outside(lambda loss: gf.compile(loss, X).grad),
    "compiled step": made_outside(lambda loss: gf.compile(gf.grad(loss), X, argnums=None)),
    "itself": gf.grad,
    "eager": lambda loss: lambda w: gf.eager.value_and_grad(loss)(w)[1],
    "jacobian": lambda loss: lambda w: gf.jacobian(loss)(w),
    "hvp": lambda loss: lambda w: gf.hvp(lambda w: loss(w) ** 2)(w, w),
    "jvp": lambda loss: lambda w: gf.jvp(loss, (w,), (w,))[1],
    "vjp": lambda loss: lambda w: gf.vjp(loss, w)[1](1.0),
    "vmap": lambda loss: lambda w: per_row(loss, w),
    "scan": lambda loss: lambda w: in_scan(loss, w),
    "second of two": lambda loss: lambda w: gf.grad(lambda w: np.sum(np.sin(w)))(w) + gf.grad(loss)(w),
}


@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
def test_a_derivative_inside_a_step_is_checked(make):
    right, wrong = (gf.check(make(lambda w, f=f: np.sum(f(w))), X, argnums=None) for f in (RIGHT, WRONG))
    assert right.ok and "the derivative of" in str(right), right
    assert not wrong.ok and "at test_check.py:" in str(wrong)


def test_a_step_whose_loss_ignores_its_parameters_fails():
    report = gf.check(lambda w: w - gf.grad(lambda _: np.sum(w**2))(w), X, argnums=None)
    assert not report.ok and "does not depend on any parameter" in str(report)


@pytest.mark.parametrize(
    "fn, x",
    [
        (lambda square, w: np.sum(square(w)), np.zeros(3)),
        (lambda square, w: square(w), 0.0),
        (lambda square, p: square(p[0]) @ p[1], [X, np.zeros(3)]),
        (lambda square, w: 1e11 + np.sum(square(w)), X),
        (lambda square, w: w + 1j * square(w), X),
    ],
    ids=[
        "at a stationary point",
        "a float at one",
        "behind a factor of 0",
        "under a large constant",
        "in an imaginary part",
    ],
)
def test_a_wrong_rule_cannot_hide(fn, x):
    gf.testing.assert_gradients(lambda w: fn(RIGHT, w), x)
    assert not gf.check(lambda w: fn(WRONG, w), x).ok


def test_a_stale_integer_in_the_result_fails():
    settings = {"count": 1}
    f = gf.compile(lambda w: (np.sum(w), settings["count"]), X, has_aux=True)
    assert gf.check(f, X).ok
    settings["count"] = 2
    assert not gf.check(f, X).ok


def test_rows_say_which_parameters_were_not_checked():
    report = gf.check(lambda p: np.sum(p[0] ** 2) + 1e-20 * np.sum(WRONG(p[1])), [X, X, X])
    assert [row.verdict for row in report.rows] == ["ok", "too small to check", "zero"]
