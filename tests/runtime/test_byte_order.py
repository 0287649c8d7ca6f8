"""Arrays in the other byte order, as FITS and netCDF readers give, work wherever arrays do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfuse as gf

X, ROWS = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1, 1])
GRADIENT = np.array([[0.0, 0.0], [12.0, 16.0]])


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def loss(x, rows):
    return np.sum(x[rows] ** 2) if x[0, 0] > 0 else 0.0


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("example", [np.asarray, swapped])
def test_a_compiled_or_saved_function_takes_both_orders(example, backend, tmp_path):
    f = gf.compile(loss, example(X), example(ROWS), backend=backend)
    f.save(tmp_path / "module.py")
    for function in f, gf.load(tmp_path / "module.py"):
        for order in np.asarray, swapped:
            assert_allclose(function.grad(order(X), order(ROWS)), GRADIENT)


def test_the_other_entry_points():
    x, rows = swapped(X), swapped(ROWS)
    assert_allclose(gf.grad(loss)(x, rows), GRADIENT)
    assert_allclose(gf.grad(loss)(swapped(X.astype(np.float32)), rows), GRADIENT)
    assert_allclose(gf.eager.value_and_grad(loss)(x, rows)[1], GRADIENT)
    assert_allclose(gf.jvp(np.square, (x,), (x,))[1], 2 * X**2)
    assert_allclose(gf.vjp(np.square, x)[1](x)[0], 2 * X**2)
    assert_allclose(gf.vmap(np.sum)(x), [3, 7])
    assert_allclose(gf.grad(lambda z: np.abs(z) ** 2)(swapped(np.array(1 + 2j))), 2 - 4j)
    assert gf.check(loss, x, rows).ok and gf.diagnose(loss, x, rows).ok
    loss(tensor := gf.eager.Tensor(x, requires_grad=True), rows).backward()
    assert_allclose(tensor.grad, GRADIENT)


def test_a_captured_array_that_changes():
    data = swapped(X)
    slope = gf.grad(lambda w: np.sum(w * data))
    for _ in range(3):
        data += 1
        assert_allclose(slope(X), data)
