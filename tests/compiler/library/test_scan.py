"""`gf.scan`."""

import pickle

import numpy as np
import pytest
from helpers import agrees, close

import gradfuse as gf

X = np.random.default_rng(0).uniform(-1, 1, (5, 3))


def step(h, x):
    return np.sin(h + x), h @ x


def loss(x):
    h, ys = gf.scan(step, x[0], x)
    return h.sum() + np.sum(ys**2)


def nested_values(x):
    def step(carry, row):
        h = np.sin(carry["h"] * row["a"] + row["b"][0])
        return {"h": h, "rest": (carry["rest"][0] + h @ h, None)}, [h, {"first": h[0]}]

    carry, ys = gf.scan(step, {"h": x[0], "rest": (0.0, None)}, {"a": x, "b": (x[:, 0],)}, reverse=True)
    return carry["rest"][0] + np.sum(ys[0] * x) + ys[1]["first"] @ x[:, 1]


def no_rows(x):
    return gf.scan(lambda h, _: (np.sin(h) * x[1], None), x[0], length=4)[0].sum()


def no_carry(x):
    return np.sum(gf.scan(lambda _, row: (None, np.sin(row)), None, x)[1] * x)


def no_steps(x):
    h, ys = gf.scan(step, x[0], x[:0])
    assert ys.shape == (0,)
    h *= 2
    return h @ x[0] + ys.sum()


def one_step(x):
    return loss(x[:1])


def python_numbers(x):
    def step(carry, row):
        count, total, flag = carry
        return (count + 1, total + x[count] @ row * np.where(flag, 1.0, 2.0), np.logical_not(flag)), count

    (count, total, _), counts = gf.scan(step, (0, 0, True), x)
    return total * count + counts @ x[:, 0]


def passes_values_through(x):
    (a, b, c), (p, q, r, s) = gf.scan(lambda c, row: ((c[1], row, c[2]), (c[0], row, x[1], 2.0)), tuple(x[:3]), x)
    return a @ b + c @ c + np.sum(p * q * r) * s.sum()


def nested_scans(x):
    def outer(h, row):
        h, ys = gf.scan(lambda g, other: (np.sin(g * row + other), g @ h), h, x, reverse=True)
        return h, ys

    h, ys = gf.scan(outer, x[0], x)
    return h.sum() + np.sum(ys**2)


def scan_in_a_for_loop(x):
    h = x[0]
    for i in range(10):
        h, _ = gf.scan(lambda g, row: (np.sin(g * (0.1 * i) + row), None), h, x)  # noqa: B023
    return h.sum()


def for_loop_in_a_scan(x):
    def step(h, row):
        for i in range(10):
            h = np.sin(h * (0.1 * i) + row)
        return h, h

    return np.sum(gf.scan(step, x[0], x)[1] ** 2)


def writes_to_its_carry_and_row(x):
    def step(h, row):
        row *= 2
        h[1:] += np.sin(h[:-1] * row[0])
        return h, h

    h, ys = gf.scan(step, x[0], x)
    return h @ x[0] + np.sum(ys * x)


def fills_its_carry(x):
    def step(v, i):
        v[i] = np.sin(v[i - 1]) + x[i]
        return v, None

    return np.sum(gf.scan(step, np.zeros(x.shape), np.arange(1, 5))[0] ** 2)


def masks(x):
    return gf.scan(lambda total, row: (total + np.sum(row[row > 0] ** 2), None), 0.0, x)[0]


def discards(x):
    with np.errstate(invalid="ignore"):
        return np.sum(np.where(x > 0, gf.scan(lambda h, row: (h, np.sqrt(row) * h), x[0], x)[1], 0.0))


def nothing_traced(x):
    return np.sum(gf.scan(lambda h, row: (h + row, h), 0.0, np.arange(5.0))[1] @ x)


PROGRAMS = [
    *(loss, nested_values, no_rows, no_carry, no_steps, one_step, python_numbers, passes_values_through, nested_scans),
    *(scan_in_a_for_loop, for_loop_in_a_scan, writes_to_its_carry_and_row, fills_its_carry, masks, discards),
    nothing_traced,
]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fn", PROGRAMS)
def test_gradient(fn):
    f = agrees(fn, X)
    value, saved = f.forward(X)
    close(value, f.value(X))
    close(f.backward(saved, 2.0), 2 * f.grad(X))


@pytest.mark.parametrize("fn", [loss, nested_values, nested_scans, fills_its_carry, masks])
def test_second_derivative(fn):
    along = gf.grad(lambda x: np.sum(gf.grad(fn)(x) * X))(X)
    slope = gf.grad(fn)
    np.testing.assert_allclose(along, (slope(X + 1e-6 * X) - slope(X - 1e-6 * X)) / 2e-6, rtol=1e-5, atol=1e-7)


def test_plain_numpy():
    total, before = gf.scan(lambda total, x: (total + x, total), 0, np.arange(4), reverse=True)
    assert total == 6 and before.tolist() == [6, 5, 3, 0]
    assert gf.scan(lambda n, _: (n + 1, None), 0, length=3) == (3, None)


def test_tensor():
    x = gf.eager.Tensor(X, requires_grad=True)
    loss(x).backward()
    close(x.grad, gf.grad(loss)(X))


def test_float32():
    def fn(x):
        return gf.scan(lambda total, row: (0.5 * total + row @ row, None), 0.0, x)[0]

    value, gradient = gf.value_and_grad(fn)(X.astype(np.float32))
    assert value.dtype == gradient.dtype == np.float32
    close(gradient, gf.grad(fn)(X), 1e-5)


def test_named_length():
    def fn(x):
        h, ys = gf.scan(step, np.ones(3), x, length=x.shape[0], reverse=True)
        return h.sum() + np.sum(ys**2)

    f = pickle.loads(pickle.dumps(gf.compile(fn, gf.spec(("n", 3)))))
    for n in 0, 1, 5:
        close(f.value(X[:n]), fn(X[:n]))
        close(f.grad(X[:n]), gf.eager.value_and_grad(fn)(X[:n])[1])


def test_the_graph_does_not_depend_on_the_length():
    assert len({len(gf.compile(loss, gf.spec((n, 3))).graph) for n in (100, 10**6)}) == 1


def writes_outside(x):
    out = np.zeros(3)

    def step(h, row):
        out[0] += row[0]
        return h, None

    gf.scan(step, 0.0, x)
    return out


def leaks(x):
    seen = []
    gf.scan(lambda h, row: (h, seen.append(h + row)), x[0], x)
    return seen[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: gf.scan(lambda h, row: h + row, x[0], x), "must return a pair"),
        (lambda x: gf.scan(lambda h, row: ((h, h), None), x[0], x), "how its carry is nested"),
        (lambda x: gf.scan(lambda h, row: (h + row, None), 0.0, x), "carry starts as"),
        (lambda x: gf.scan(lambda h, row: (h + row, None), np.zeros(3, np.float32), x), "carry starts as"),
        (lambda x: gf.scan(step, x[0]), "needs one length"),
        (lambda x: gf.scan(step, x[0], x, length=2), "needs one length"),
        (lambda x: gf.scan(step, x[0], (x, x[1:])), "needs one length"),
        (lambda x: gf.scan(step, x[0], length=-1), "cannot have length"),
        (lambda x: gf.scan(step, x[0], length=2.5), "cannot have length"),
        (lambda x: gf.scan(step, x[0], x[0, 0]), "an axis to loop over"),
        (lambda x: gf.scan(step, x[0], [1, 2, 3]), "an axis to loop over"),
        (lambda x: gf.scan(step, x[0], range(3)), "an axis to loop over"),
        (lambda x: gf.scan(x[0], step, x), "a function is needed"),
        (lambda x: gf.scan(lambda h, row: (h, row[row > 0]), 0.0, x), "size depends on values"),
        (lambda x: gf.scan(lambda h, row: (h if bool(row[0] > 0) else -h, None), x[0], x), "scan"),
        (writes_outside, "scan"),
        (leaks, "scan"),
    ],
)
def test_misuse(fn, message):
    with pytest.raises(gf.GradfuseError, match=message) as caught:
        gf.compile(fn, X, argnums=None)
    assert "test_scan.py" in str(caught.value)
