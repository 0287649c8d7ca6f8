"""The smallest form of each failure that random programs have found."""

import numpy as np
import pytest
from random_checks import SMALL_THRESHOLDS

import gradfuse as gf
from gradfuse.compiler import tuning


@pytest.fixture
def small_thresholds(monkeypatch):
    for name, value in SMALL_THRESHOLDS.items():
        monkeypatch.setattr(tuning, name, value)


def check(fn, *args):
    """The compiled function agrees with NumPy's value and the eager gradient, fused and in halves."""
    with np.errstate(all="ignore"):
        expected, gradient = fn(*map(np.copy, args)), gf.eager.value_and_grad(fn)(*args)[1]
        f = gf.compile(fn, *args)
        value, saved = f.forward(*args)
        for actual in (f(*args), f.grad(*args)), (value, f.backward(saved, np.ones_like(value))):
            np.testing.assert_allclose(actual[0], expected, rtol=1e-12, strict=True)
            np.testing.assert_allclose(actual[1], gradient, rtol=1e-12, strict=True)


def test_region_cannot_start_on_an_axis_that_a_large_operand_lacks(small_thresholds):
    check(lambda x, y: np.sum((x * y[..., None] + x).sum(1) ** 2), np.arange(15.0).reshape(3, 5), np.ones((3, 3)))


def test_clip_to_bounds_outside_the_integer_type():
    check(lambda x, k: np.sum(x * np.clip(k, -1, 300)), np.ones(2), np.array([0, 255], np.uint8))


def test_filled_scalar_is_not_returned_as_a_read_only_array():
    assert type(gf.compile(np.zeros_like, 1.0, optimize=False)(1.0)) is np.float64


def test_layout_of_einsum_is_not_guessed():
    def fn(x, y):
        z = np.einsum("bc,dab->acd", x, y)
        z.reshape(-1)[::2] = 0  # a view or a copy, depending on the layout
        return z.sum()

    with pytest.raises(gf.GradfuseError, match="may or may not share memory"):
        gf.compile(fn, np.ones((2, 7), order="F"), np.ones((7, 2, 2), order="F"))


def test_clip_promotes_its_three_operands_at_once():
    check(lambda x, flags: np.clip(flags, -1, x).sum(), np.full(2, 0.5, np.float32), np.array([False, True]))


def test_reshape_that_is_a_view_for_some_named_sizes_only():
    def fn(x):
        flat = x.T.reshape(-1)  # a view if n is 1
        flat *= 2
        return x.sum()

    with pytest.raises(gf.GradfuseError, match="may or may not share memory"):
        gf.compile(fn, gf.spec(("n", 2)))


def test_masked_ufunc_keeps_the_rest_of_a_wider_target():
    def fn(x, k):
        np.add(k, k, out=x, where=np.array([True, False]))
        return x.sum()

    check(fn, np.array([0.5, -1.5]), np.array([1, 2], np.uint8))


def test_einsum_multiplies_before_it_sums():
    def fn(a):
        return np.einsum("da,db->d", a, a)

    a = np.array([[-1.5, 1.0, -np.inf], [2.0, 3.0, -0.5]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gf.compile(fn, a, argnums=None)(a), [np.nan, 20.25])


def test_a_single_bool_as_an_index_and_as_a_numpy_scalar():
    def fn(x, flag, k):
        y = x * 2
        y[flag] += x
        return y, x[flag], x * (flag / 2.0), x * ((k > 0) / 2.0), x * (True * k)

    x = np.ones(2, np.float32)
    f = gf.compile(fn, x, np.True_, 1.0, argnums=None)
    for flag in np.True_, np.False_:
        for found, expected in zip(f(x, flag, 1.0), fn(x, flag, 1.0)):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_lambdas_on_one_line_that_differ_only_in_their_parameters():
    a, b = (lambda x, y: x - y), (lambda y, x: x - y)
    assert [gf.value_and_grad(fn)(3.0, 1.0) for fn in (a, b)] == [(2, 1), (-2, -1)]


def test_a_python_int_beyond_int64():
    u = np.arange(3, dtype=np.uint64)
    np.testing.assert_array_equal(gf.compile(lambda u: u + 2**63, u, argnums=None)(u), u + 2**63, strict=True)


def test_an_empty_sum_leaves_out_an_infinite_factor():
    def fn(x, z):
        return np.einsum("ab,->", z, x)

    args = np.float64(np.inf), np.zeros((3, 0))
    assert gf.eager.value_and_grad(fn)(*args) == gf.value_and_grad(fn)(*args) == (fn(*args), 0)


def test_a_loop_shorter_than_its_longest_lag(small_thresholds):
    def fn(x):
        terms = [np.sin(x[0]), np.cos(x[1]) * 2, np.exp(x[2]) + x[0]]
        return sum([np.float64(term) for term in terms])

    check(fn, np.arange(3.0))


def test_a_sum_of_integers_in_blocks_stays_an_integer(small_thresholds):
    def fn(x, z):
        p = x[0]
        for _ in range(17):
            p = ((p + x[1]) - x[1] * 2) + x[1]
        return p * x[1] + np.sum(x[:2] * ((z.sum() + z[::2, :1])[:, 0] >= -1.5))

    check(fn, np.arange(3.0), np.arange(12, dtype=np.int32).reshape(3, 4))


def test_a_scalar_type_hands_on_an_array_of_its_dtype():
    def fn(x):
        y = x * 2
        same = np.float64(y)
        same -= x * x
        return np.sum(y)

    check(fn, np.arange(3.0))


def test_an_infinite_constant_behind_a_saturated_function():
    check(lambda y: np.tanh(np.where(np.zeros(1, bool), 1.0, y * np.inf)[0]) + y, np.float64(-1.5))
