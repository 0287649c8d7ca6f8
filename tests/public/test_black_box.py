"""gf.black_box, against closed forms."""

import ctypes
import ctypes.util

import numpy as np
import pytest
from scipy import special

import gradfuse as gf

P = np.array([0.7, 1.3, 0.0])
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
LIBM.sinh.restype = ctypes.c_double
calls = []


@gf.black_box
def compiled(x, data, power=1):
    calls.append(None)
    values = np.array([LIBM.sinh(ctypes.c_double(item)) for item in x])
    return {"values": values**power, "total": values @ data[: len(x)]}


def loss(p, data):
    found = compiled(2 * p, data, power=2)
    return found["values"].sum() + 3 * found["total"]


def exact(p, data):
    return np.sum(np.sinh(2 * p) ** 2) + 3 * np.sinh(2 * p) @ data[:3]


DATA = np.linspace(1, 2, 500)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_only_what_is_differentiated_is_stepped(backend):
    f = gf.compile(loss, P, DATA, backend=backend)
    calls.clear()
    np.testing.assert_allclose(f.grad(P, DATA), gf.grad(exact)(P, DATA), rtol=1e-8)
    assert len(calls) == 1 + 2 * len(P)


def test_it_is_marked_as_approximate(tmp_path):
    f = gf.compile(loss, P, DATA)
    assert [note.line for note in f.stats.approximate] == [f"test_black_box.py:{loss.__code__.co_firstlineno + 1}"]
    assert "approximate" in str(f.stats) and not gf.compile(loss, P, DATA, argnums=None).stats.approximate
    report = gf.check(f, P, DATA)
    assert report.ok and "approximate at test_black_box.py" in str(report)
    f.save(tmp_path / "m.py")
    np.testing.assert_array_equal(gf.load(tmp_path / "m.py").grad(P, DATA), f.grad(P, DATA))


def test_other_derivatives():
    np.testing.assert_allclose(gf.hessian(loss)(P, DATA), gf.hessian(exact)(P, DATA), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(gf.jvp(lambda p: loss(p, DATA), (P,), (P,))[1], gf.grad(exact)(P, DATA) @ P, rtol=1e-8)
    rows = np.stack([P, P / 2])
    np.testing.assert_allclose(*(gf.vmap(gf.grad(fn), (0, None))(rows, DATA) for fn in (loss, exact)), rtol=1e-8)


def test_a_ufunc_is_taken_element_by_element():
    x, struve = np.linspace(0.5, 3, 1000), gf.black_box(special.struve)
    found = gf.grad(lambda x: struve(1, x[:, None] * [1.0, 1.0]).sum())(x)
    np.testing.assert_allclose(found / 2, special.struve(0, x) - special.struve(1, x) / x, 1e-7)


def test_a_step_for_a_noisy_function():
    rounded = gf.black_box(lambda x: round(float(np.sin(x)), 7), step=1e-2)
    assert gf.grad(lambda x: rounded(x))(1.0) == pytest.approx(np.cos(1), rel=1e-4)
    with pytest.raises(gf.GradfuseError, match="step must be"):
        gf.black_box(np.sin, step=0)
