"""The native back end as a caller sees it: its C, its arguments, its results and its errors."""

import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.special
from native_helpers import agrees_in_c, assert_alike, in_c, native, numpy_forms

import gradfuse as gf

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((5, 3)), RNG.standard_normal((7, 5))
PARAMS = {"w": W, "rest": [np.ones(3), 0.5]}


def model(params, x, mode):
    bias, scale = params["rest"]
    hidden = np.tanh(x @ params["w"] + bias)
    return scale * getattr(np, mode)(hidden**2)


@pytest.fixture(scope="module")
def pair():
    """The model on the native back end, and on NumPy's."""
    args = PARAMS, gf.spec(("n", 5)), "sum"
    return native(model, *args), gf.compile(model, *args)


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def test_the_c_quotes_the_users_lines_and_keeps_their_names(pair):
    f, plain = pair
    assert 'hidden = np.tanh(x @ params["w"] + bias) */' in f.c_source and " hidden = tanh_" in f.c_source
    assert "backward of test_native.py" in f.c_source and not f.stats.numpy_calls and plain.c_source is None
    assert native(model, PARAMS, gf.spec(("n", 5)), "sum").c_source == f.c_source


def test_hostile_names_and_lines_stay_text():
    def fn(double, NAN, y0, B8, ñandú, gf, table):  # */ #error "out of the comment" /* ??/
        register, I8, errno = double * NAN, np.sin(y0), np.where(B8, ñandú, gf)  # */ exit(1); /* \
        lanes, first, call, i = register + I8, np.exp(errno), table["*/ }"], table['"\n#error \\']
        f64, least, 数 = lanes * first, call @ i, np.roll(lanes, 1)  # {0} %s {{ x }} */
        return np.sum(f64 * 数) + least

    fn.__name__ = fn.__qualname__ = "*/\n#error name"
    a, b, c, d, e, g, h = RNG.standard_normal((7, 6))
    args = a, b, c, d > 0, d, e, {"*/ }": g, '"\n#error \\': h}
    f = agrees_in_c(fn, *args, argnums=(0, 1, 2, 4, 5, 6))
    assert "exit(1);" in f.c_source and "\n#error" not in f.c_source


def test_sizes_may_be_named_after_c_keywords():
    f = native(lambda x: np.sin(x).sum(0).prod(), gf.spec(("long", "NULL")))
    assert_alike(in_c(f.value_and_grad, X)[0], np.sin(X).sum(0).prod())


BAD_CALLS = {
    "dtype": (PARAMS, X.astype(np.float32), "sum"),
    "integers of the same width": (PARAMS, X.astype(np.int64), "sum"),
    "shape": (PARAMS, X[:, :4], "sum"),
    "axes": (PARAMS, X[0], "sum"),
    "list": (PARAMS, X.tolist(), "sum"),
    "none": (PARAMS, None, "sum"),
    "masked": (PARAMS, np.ma.masked_less(X, 0), "sum"),
    "static": (PARAMS, X, "mean"),
    "array for static": (PARAMS, X, X),
    "missing key": ({"w": W}, X, "sum"),
    "extra key": (PARAMS | {"more": W}, X, "sum"),
    "tuple for list": (PARAMS | {"rest": (np.ones(3), 0.5)}, X, "sum"),
    "short list": (PARAMS | {"rest": [np.ones(3)]}, X, "sum"),
    "array for scalar": (PARAMS | {"rest": [np.ones(3), np.ones(1)]}, X, "sum"),
    "too few": (PARAMS, X),
}


@pytest.mark.parametrize("args", BAD_CALLS.values(), ids=BAD_CALLS)
def test_argument_errors_are_those_of_the_numpy_back_end(pair, args):
    found, expected = (outcome(f.value_and_grad, *args) for f in pair)
    assert isinstance(expected, str) and found == expected


class Tagged(np.ndarray):
    pass


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    moved[...] = x
    return moved


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
    "unaligned": unaligned,
    "subclass": lambda x: x.view(Tagged),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_arguments_in_any_layout(pair, layout):
    args = {"rest": [np.ones(3), np.array(0.5)], "w": layout(W)}, layout(X), "sum"
    value, gradient = in_c(pair[0].value_and_grad, *args)
    assert_alike((value, gradient), pair[1].value_and_grad(*args))
    assert type(value) is np.float64 and type(gradient["w"]) is np.ndarray and gradient["w"].flags.writeable


@pytest.mark.parametrize("rows", [0, 1, 3, 8, 1025, 20_011])
def test_a_named_size_may_be_anything(pair, rows):
    args = PARAMS, RNG.standard_normal((rows, 5)), "sum"
    assert_alike(in_c(pair[0].value_and_grad, *args), pair[1].value_and_grad(*args))


def test_slices_that_are_empty_or_that_start_far_along_a_named_size():
    def fn(x, y):
        return np.sin(x[2000:]).sum() + np.concatenate([y[:0], y]).prod() + y[:0].sum()

    f, x = native(fn, gf.spec("n"), W), RNG.standard_normal(2005)
    for part in x, x[:10]:
        assert_alike(in_c(f.value_and_grad, part, W), gf.value_and_grad(fn)(part, W))


def test_results_share_memory_with_nothing():
    table = np.arange(35.0).reshape(7, 5)

    def fn(a, b):
        return (a + b).sum(), (a, a, a.T, b.reshape(-1), table)

    f, other = native(fn, X, X, argnums=(0, 1), has_aux=True), X + 1
    arrays = [X, other, table]
    for _ in range(2):
        (_, aux), gradients = in_c(f.value_and_grad, X, other)
        assert_alike((aux, gradients), (fn(X, other)[1], (np.ones_like(X),) * 2))
        for result in (*aux, *gradients):
            assert not any(np.shares_memory(result, array) for array in arrays)
            arrays.append(result)
            result[...] = np.nan


@pytest.fixture(scope="module")
def lookup():
    def fn(x, read, written, at):
        counts = np.zeros_like(x)
        np.add.at(counts, written, np.sin(x[read]))
        return np.sum(counts**2) + x[at]

    index = gf.spec("k", "int64")
    return fn, native(fn, gf.spec("n"), index, index, np.int64(0))


@pytest.mark.parametrize("bad", [10, -11, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("count", [3, 50_001])
def test_an_index_out_of_range_raises_index_error(lookup, bad, count):
    (fn, f), x, good = lookup, RNG.standard_normal(10), RNG.integers(-10, 10, count)
    wrong, last = np.append(good[1:], bad), np.int64(-1)
    for args in (wrong, good, last), (good, wrong, last), (good, good, np.int64(bad)):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            f.value_and_grad(x, *args)
    with pytest.raises(IndexError):
        f.value_and_grad(x[:0], good, good, last)
    assert_alike(in_c(f.value_and_grad, x, good, good, last), gf.eager.value_and_grad(fn)(x, good, good, last))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="NumPy itself does not raise there")
def test_an_index_is_checked_even_if_another_axis_is_empty():
    f = native(lambda x, columns: x[:, columns].sum(), gf.spec(("n", 3)), np.array([0, 1]))
    with pytest.raises(IndexError):
        f.value_and_grad(np.ones((0, 3)), np.array([0, 7]))


def test_a_failed_guard_takes_the_other_path_or_raises():
    def fn(x):
        return np.sin(x).sum() if bool(x.sum() > 0) else np.sum(x**3)

    f, x = native(fn, np.ones(4)), np.arange(4.0)
    assert_alike(in_c(f.grad, x), np.cos(x))
    assert_alike(in_c(f.grad, -x), 3 * x**2)
    assert_alike(in_c(f.grad, x), np.cos(x))
    with pytest.raises(ValueError, match=r"x.sum\(\) > 0"):
        pickle.loads(pickle.dumps(f)).grad(-x)


def test_ops_with_no_c_form_run_in_numpy_and_are_listed():
    def fn(x):
        lowest = np.partition(np.tanh(x), 2, axis=0)[2]
        return np.sum(scipy.special.zeta(2 + lowest**2)) + np.sum(x[x > 0] ** 2)

    f = agrees_in_c(fn, X)
    listed = " ".join(f.stats.numpy_calls)
    assert all(name in listed for name in ("partition", "zeta")) and "tanh" not in listed
    assert "zeta" in str(f.stats)


def test_a_type_that_c_lacks_between_native_ops():
    def fn(x):
        half = x.astype(np.float16)
        return (np.sin(x + half.astype(float)).astype(np.float16) * half).astype(float)

    assert_alike(native(fn, X, argnums=None)(X), fn(X))


def test_a_scan_whose_length_is_found_at_run_time():
    def fn(x):
        return gf.scan(lambda total, item: (total + item, total * item), x[0, 0], x[x > 0])[1]

    f = native(fn, X, argnums=None)
    for x in X, -X:
        assert_alike(in_c(f, x), fn(x))


def test_a_roll_by_more_than_a_c_integer_holds():
    assert_alike(native(lambda x: np.roll(x, 2**70 + 1, 0) * x, X, argnums=None)(X), np.roll(X, 2**70 + 1, 0) * X)


def test_pickling(pair):
    args = PARAMS, X, "sum"
    copy = pickle.loads(pickle.dumps(pair[0]))
    assert_alike(in_c(copy.value_and_grad, *args), pair[0].value_and_grad(*args), tolerance=0)
    assert copy.c_source == pair[0].c_source


def test_many_calls_leak_nothing(lookup):
    sorting = native(lambda x: np.sum(np.sort(np.sin(x)) * x), gf.spec("n"))
    x, index = RNG.standard_normal(600), RNG.integers(0, 300, 600)

    def calls(count):
        for i in range(count):
            sorting.value_and_grad(x[: 600 - i % 100])
            lookup[1].value_and_grad(x[::2], index, index, np.int64(0))  # copied
            lookup[1].value_and_grad(x.view(Tagged), index, index, np.int64(0))  # checked in Python
            assert "IndexError" in outcome(lookup[1].value_and_grad, x[:5], index, index, np.int64(0))
            assert "ArgumentError" in outcome(lookup[1].value_and_grad, x, x, index, np.int64(0))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(x), sys.getrefcount(index)

    tracemalloc.start()
    try:
        before, after = calls(1000), calls(1000)  # Python's own caches take some hundreds to fill
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 1000 * 8 and after[1:] == before[1:]


def test_a_call_that_is_left_to_numpy_is_noticed(lookup):
    """The other tests rely on this."""
    with numpy_forms() as called, pytest.raises(IndexError):
        lookup[1].value_and_grad(np.ones(2), np.array([2]), np.array([0]), np.int64(0))
    assert called == ["_numpy_value_and_grad", "_numpy_forward"]
