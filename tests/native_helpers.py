"""What the tests of the native back end share."""

import contextlib
import re
import sys
import warnings

import numpy as np

import gradfuse as gf
from gradfuse.compiler.tracing.trees import flatten

_NUMPY_FORM = re.compile(r"_numpy_(value|value_and_grad|forward|backward)")


def native(fn, *args, **options):
    return gf.compile(fn, *args, backend="native", **options)


@contextlib.contextmanager
def numpy_forms():
    """Lists the NumPy forms that this thread runs in place of C."""
    called, previous = [], sys.getprofile()

    def note(frame, event, _):
        if event == "call" and _NUMPY_FORM.fullmatch(frame.f_code.co_name):
            called.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(previous)


def in_c(call, *args):
    """A call's result, which must come from C: the NumPy form is right too, and would hide a fault."""
    with numpy_forms() as called, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*slower NumPy form")
        result = call(*args)
    assert not called, f"the call was left to {called[0]}"
    return result


def value_in_c(fn, *args):
    f = native(fn, *args, argnums=None)
    assert not f.stats.numpy_calls
    return in_c(f, *args)


def assert_alike(found, expected, tolerance=1e-11, label=""):
    """The same nesting, types and shapes; floats agree to a share of the largest element, or of 1."""
    (leaves, tree), (wanted, wanted_tree) = flatten(found), flatten(expected)
    assert tree == wanted_tree, label
    for number, (a, b) in enumerate(zip(map(np.asarray, leaves), map(np.asarray, wanted))):
        where = f"{label}, leaf {number}"
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        bound = tolerance * np.max(abs(b[np.isfinite(b)]), initial=1) if b.dtype.kind in "fc" else 0
        if not bound:
            np.testing.assert_array_equal(a, b, err_msg=where)
        elif not np.isfinite(b).all() or not (abs(a - b) <= bound).all():
            np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=where)


def agrees_in_c(fn, *args, tolerance=1e-11, **options):
    """Hold the C form's value against plain NumPy, and its gradient against the NumPy back end."""
    f = native(fn, *args, **options)
    value, gradient = in_c(f.value_and_grad, *args)
    assert_alike(value, fn(*args), tolerance, "value")
    assert_alike(gradient, gf.compile(fn, *args, **options).value_and_grad(*args)[1], tolerance, "gradient")
    return f
