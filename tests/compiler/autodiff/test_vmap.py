"""`gf.vmap`, against a Python loop over the rows."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
from helpers import agrees, close

import gradfuse as gf

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((4, 3, 3)), RNG.standard_normal((4, 3))
INDEX = RNG.integers(3, size=(4, 2))


def looped(fn, in_axes, *args):
    rows = [[x.copy() if axis is None else x.take(i, axis) for x, axis in zip(args, in_axes)] for i in range(4)]
    return np.array([fn(*row) for row in rows])


def assigned(a, b, i):
    a[:, i] = b[:, None]
    a[i[0], i] *= b[:2]
    np.add.at(a, i, b)
    return a


def stepped(a, b, i):
    total = np.zeros(3)
    for k in range(10):
        total[k % 3] += np.sin(a[k % 3] @ total + b[i[0]])
    return total


def scanned(a, b, i):
    last, rows = gf.scan(lambda c, row: ((c[1], np.sin(c[0] + row)), c[0][i]), (np.ones(3), b), a)
    return np.append(rows, last[1])


FUNCTIONS = {
    "broadcast": lambda a, b, i: a * b + i.sum(),
    "gather": lambda a, b, i: a[:, i] * b[i] + a[i, i] + a[i[0]][:, None],
    "join": lambda a, b, i: np.concatenate([a, np.stack([b, a[0]])]),
    "solve": lambda a, b, i: np.linalg.solve(a, b) + np.linalg.solve(a, np.outer(b, b)),
    "mask": lambda a, b, i: np.sum(a[a > b] ** 2),
    "opaque": lambda a, b, i: a * np.sum(np.bitwise_count(i)) + np.isin(i, [1]).sum() * b,
    "assigned": assigned,
    "stepped": stepped,
    "scanned": scanned,
}


@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_argument_may_be_shared(name, in_axes):
    args = [x[0] if axis is None else x for x, axis in zip((A, B, INDEX), in_axes)]
    close(gf.vmap(FUNCTIONS[name], in_axes)(*args), looped(FUNCTIONS[name], in_axes, *args))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_named_batch_has_a_gradient(name):
    def total(a, b, i):
        return np.sum(gf.vmap(FUNCTIONS[name], (0, None, 0))(a, b, i) ** 2)

    f = gf.compile(total, gf.spec(("n", 3, 3)), B[0], gf.spec(("n", 2), int), argnums=(0, 1))
    assert f(A[:0], B[0], INDEX[:0]) == 0
    for n in 3, 1:
        value, gradient = gf.eager.value_and_grad(total, (0, 1))(A[:n], B[0], INDEX[:n])
        found = f.value_and_grad(A[:n], B[0], INDEX[:n])
        close(gf.ravel(found)[0], gf.ravel((value, gradient))[0])


def test_axes_and_trees():
    def fn(p, scale, shift=0.0, kind="sum"):
        return {"total": getattr(p["a"] @ p["b"], kind)() * scale + shift, "parts": (p["a"].T, p["b"], 1)}

    in_axes, out_axes = ({"b": None, "a": -1}, None), {"total": 0, "parts": (1, None, 0)}
    found = gf.vmap(fn, in_axes, out_axes)({"a": A.transpose(1, 2, 0), "b": B[0]}, 2.0, shift=B[:, 0], kind="max")
    close(found["total"], 2 * (A @ B[0]).max(1) + B[:, 0])
    np.testing.assert_equal(found["parts"], (A.transpose(2, 0, 1), B[0], np.ones(4)))


def test_nested_and_closing_over_a_traced_value():
    def total(x):
        kernel = gf.vmap(gf.vmap(lambda a, b: np.exp(-np.sum((a - b) ** 2) * x[0, 0]), (None, 0)), (0, None))
        return np.sum(kernel(x, x[1:]) ** 2)

    close(total(B), np.sum(np.exp(-np.sum((B[:, None] - B[1:]) ** 2, -1) * B[0, 0]) ** 2))
    assert "scan" not in str(agrees(total, B).graph)


def test_per_sample_gradients_leave_the_weights_unbatched():
    per_sample = gf.vmap(gf.grad(lambda w, x: np.sum(np.tanh(np.exp(w) @ x))), (None, 0))
    f = gf.compile(per_sample, A[0], B, argnums=None)
    close(f(A[0], B), (1 - np.tanh(B @ np.exp(A[0]).T) ** 2)[:, :, None] * B[:, None] * np.exp(A[0]))
    assert "f64[3,3] = exp" in str(f.graph) and "scan" not in str(f.graph)


def test_an_op_with_no_batching_rule_runs_in_a_loop():
    def fn(x):
        return scipy.special.softmax(x) * scipy.ndimage.distance_transform_edt(x > x.min())

    f = gf.compile(gf.vmap(fn), B, argnums=None)
    close(f(B), [fn(row) for row in B])
    assert "scan" in str(f.graph)


def test_a_decision_holds_only_if_all_rows_agree():
    f = gf.vmap(lambda x: 2 * x if bool(x[0] > 0) else -x)
    close([f(abs(B)), f(-abs(B))], [2 * abs(B), abs(B)])
    mixed = abs(B) * [[1], [1], [-1], [1]]
    for call in f, gf.compile(f, abs(B), argnums=None):
        with pytest.raises(gf.GradfuseError, match=r"(?s)test_vmap.py.*rows of a gf.vmap decide.*np.where"):
            call(mixed)


def test_a_custom_function_that_decides_is_called_for_each_row():
    @gf.custom_vjp
    def ramp(x):
        return x if x > 0 else 0.1 * x

    ramp.defvjp(lambda x: (ramp(x), x), lambda x, g: (g if x > 0 else 0.1 * g,))
    x = np.array([1.0, -2.0])
    close(gf.vmap(gf.value_and_grad(ramp))(x), [[1, -0.2], [1, 0.1]])


def test_nothing_leaves_a_row_but_its_result():
    def leaking(x):
        seen = []
        gf.vmap(lambda row: seen.append(2 * row) or row)(x)
        return seen[0].sum()

    def writing(x):
        def step(row):
            x[0] += row
            return row

        return gf.vmap(step)(x).sum()

    for transform in gf.grad, gf.jacobian:
        with pytest.raises(gf.GradfuseError, match="used outside it"):
            transform(leaking)(B)
        with pytest.raises(gf.GradfuseError, match="writes to an array from outside"):
            transform(writing)(B)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: gf.vmap(np.sin, "rows"), "no axis"),
        (lambda: gf.vmap(np.add, (0,))(B, B), "does not fit 2 positional"),
        (lambda: gf.vmap(lambda x, y: x + y)(B, B[1:]), "4 rows in x, but 3 in y"),
        (lambda: gf.vmap(lambda x, y: x + y)(B, 1.0), "cannot map axis 0 of y"),
        (lambda: gf.vmap(np.sin, None)(B), "no array to map"),
        (lambda: gf.vmap(lambda p: p["a"], ({"b": 0},))({"a": B}), "not nested like that"),
        (lambda: gf.vmap(np.sin, 0, None)(B), "differs from row to row"),
        (lambda: gf.vmap(np.sin, 0, 2)(B), "out_axes has 2"),
        (lambda: gf.vmap(lambda x: x[x > 0])(B), "size of a result depends on values"),
    ],
)
def test_errors(call, message):
    with pytest.raises(gf.GradfuseError, match=message):
        call()
