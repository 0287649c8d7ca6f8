"""A Python float, a NumPy scalar and a 0-d array each mean what they mean in NumPy."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
from native_helpers import in_c
from numpy.testing import assert_allclose

import gradfuse as gf

KINDS = float, np.float64, np.array
SINGLE = np.full(3, 1e4, np.float32)


def alias_updated(s, x):
    y = s
    y *= 0.5
    return (y - s) ** 2


def later_alias_updated(s, x):
    s += 1
    y = s
    s *= 3
    return y * s


def written_as_an_array(s, x):
    np.asarray(s)[...] = 2.0
    return s * s


def written_as_a_vector(s, x):
    np.atleast_1d(s)[0] *= 3
    return s * s


def updated_under_a_view(s, x):
    view = np.ravel(s)
    s += 1
    return view[0] * s


def copy_updated(s, x):
    y = z = copy.deepcopy(s)
    y += 1
    return y * z


def each(*functions):
    return pytest.mark.parametrize("fn", functions, ids=lambda fn: fn.__name__.strip("<>"))


DIFFERING = (
    alias_updated,
    later_alias_updated,
    written_as_an_array,
    written_as_a_vector,
    updated_under_a_view,
    copy_updated,
    lambda s, x: np.sum((x + s) - x),
    lambda s, x: np.sum((x + max(2 * s, 0.0)) - x),
    lambda s, x: np.sum(np.where(x > 0, s, x) + x - x),
    lambda s, x: np.sum(np.clip(x, None, s) + x - x),
    lambda s, x: gf.scan(lambda c, _: (c + s, np.sum((x + c) - x)), 0.0, length=2)[1][1],
    lambda s, x: s * ((s > 0) + (s > -1)),
    lambda s, x: s * (1 + isinstance(s, float)),
    lambda s, x: s * (1 + isinstance(s * 2, np.generic)),
    lambda s, x: s * (1 + np.isscalar(s)),
    lambda s, x: s * (1 + np.isscalar(np.squeeze(s)) + np.isscalar(np.transpose(s)) + np.isscalar(np.reshape(s, ()))),
    lambda s, x: s * (1 + np.isscalar(np.imag(s)) + np.isscalar(np.roll(s, 1)) + np.isscalar(np.tile(s, ()))),
    lambda s, x: s * (1 + hasattr(s, "shape")),
)
ALIKE = (
    lambda s, x: np.sum(x.astype(float) * s),
    lambda s, x: np.sum(x * float(s)) + np.sum(x * np.exp(s)) + np.sum(x * math.sin(s)),
    lambda s, x: np.sum(x * np.asarray(s)) + np.atleast_1d(s)[0] + np.float32(s),
    lambda s, x: max(s, 0.0) ** 2 + abs(-s) * (s > 0) + round(s * 2, 1),
    lambda s, x: np.where(s > 0, s, 0.0) + np.clip(s, 0, 1) + np.stack([s, s]).sum() + sum(sorted([s, -s])),
    lambda s, x: s * isinstance(s, float | np.ndarray) * np.ndim([s]) + copy.deepcopy(s) + np.full(2, s).sum(),
    lambda s, x: gf.scan(lambda c, row: (c * 0.5 + row, c), s, np.ones(3))[0] + 2**s + np.quantile(np.ones(3), s),
    lambda s, x: gf.scan(lambda c, _: (c + s, c), 0.0, length=3)[0],
)


def check(run, fn, kind):
    assert_allclose(run(kind(1e-4), SINGLE), fn(kind(1e-4), SINGLE), rtol=1e-6)


@each(*DIFFERING)
def test_kinds_that_differ(fn):
    assert len({float(fn(kind(1e-4), SINGLE)) for kind in KINDS}) > 1
    for first in KINDS:
        both, compiled = gf.value_and_grad(fn), gf.compile(fn, first(1e-4), SINGLE)
        for kind in first, *KINDS:
            check(lambda *args: both(*args)[0], fn, kind)  # noqa: B023
            check(compiled, fn, kind)
        check(lambda *args: gf.eager.value_and_grad(fn)(*args)[0], fn, first)


@each(*ALIKE)
def test_a_module_takes_every_kind_if_that_changes_nothing(fn):
    for first in KINDS:
        saved = pickle.loads(pickle.dumps(gf.compile(fn, first(1e-4), SINGLE, argnums=None)))
        for kind in KINDS:
            check(saved, fn, kind)


def test_updating_a_scalar_that_has_no_other_name():
    def fn(s, x):
        for _ in range(3):
            s += s * s
        return s

    saved = pickle.loads(pickle.dumps(gf.compile(fn, 1e-4, SINGLE)))
    for kind in KINDS:
        check(saved, fn, kind)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_module_names_the_kinds_that_it_holds_for(backend):
    def fn(p, x):
        return float(np.sum((x + p["shift"]) - x)) + alias_updated(p["start"], x)

    compiled = gf.compile(fn, {"shift": 1e-4, "start": 1.0}, SINGLE, backend=backend)
    saved = pickle.loads(pickle.dumps(compiled))
    for shift, start in itertools.product(KINDS, KINDS):
        p = {"shift": shift(1e-4), "start": start(1.0)}
        if shift is not float or start is np.array:
            wanted = 'p."shift". is; pass a Python float$' if shift is not float else "float or a NumPy scalar"
            with pytest.raises(ValueError, match=wanted):
                saved.value_and_grad(p, SINGLE)
        else:
            assert_allclose(in_c(saved.value_and_grad, p, SINGLE)[0], 0.25)
    assert_allclose(compiled.value_and_grad({"shift": np.float64(1e-4), "start": 1.0}, SINGLE)[0], 0.2503)


def test_the_kind_reaches_an_inner_gradient():
    outer = gf.grad(lambda s: s * gf.grad(alias_updated)(s, None))
    assert [outer(kind(1.0)) for kind in KINDS] == [1, 1, 0]
