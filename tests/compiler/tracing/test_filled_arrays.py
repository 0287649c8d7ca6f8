"""Traced values that were written into a plain array reach every reader of it, or the reader is refused."""

import collections
import copy
import dataclasses
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from helpers import X, agrees, close
from scipy import interpolate, sparse
from scipy.sparse import linalg

import gradfuse as gf


@dataclasses.dataclass
class Box:
    item: object


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    item: object


Pair = collections.namedtuple("Pair", "item other")


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("dtype", [float, complex, bool, np.int8, np.int64])
def test_copies_of_every_dtype(duplicate, dtype):
    def fn(x):
        state = {"nested": [Sealed(np.zeros(3, dtype))]}
        state["nested"][0].item[:] = x**2 if dtype in (float, complex) else x > 0
        other = duplicate(state)
        state["nested"][0].item[0] = 0
        return np.sum((other["nested"][0].item * x + state["nested"][0].item * x**2).real)

    f = agrees(fn, X)
    close(f(-X), fn(-X))


@pytest.mark.parametrize(
    "wrap, read",
    [
        (Box, lambda box: dataclasses.asdict(box)["item"]),
        (Box, lambda box: dataclasses.astuple(box)[0]),
        (Box, lambda box: dataclasses.replace(box).item),
        (Box, lambda box: copy.copy(box).item),
        (lambda a: Pair(a, 1), lambda pair: copy.deepcopy(pair).item),
        (lambda a: collections.deque([a]), lambda queue: copy.deepcopy(queue)[0]),
        (lambda a: types.SimpleNamespace(part=a[::-1]), lambda space: pickled(space).part),
    ],
)
def test_copies_of_every_holder(wrap, read):
    def fn(x):
        array = np.zeros(3)
        holder = wrap(array)
        array[:] = x**2
        return read(holder) @ x

    agrees(fn, X)


@pytest.mark.parametrize("dtype, read", [(float, np.square), (np.float32, np.sum), (bool, np.array), (int, np.sort)])
def test_code_that_misses_the_traced_values_is_refused(dtype, read):
    def fn(x):
        array = np.zeros(3, dtype)
        unseen = memoryview(array)
        array[:] = x
        return np.sum(x * read(unseen))

    with pytest.raises(gf.GradfuseError, match=r"test_filled_arrays.py:\d+: .* filled with traced values"):
        gf.grad(fn)(X)


def test_a_library_is_given_a_container_of_filled_arrays():
    def flags(x):
        columns = {"positive": np.zeros(3, np.uint8)}
        columns["positive"][:] = x > 0
        return pd.DataFrame(columns)["positive"].sum() * x.sum()

    def blocks(x):
        a = sparse.eye(3, format="csr")
        both = [a, a]
        a.data[:] = x
        return (sparse.block_diag(both).toarray() > 1).sum() * x.sum()

    close(gf.grad(flags)(X), 2)
    close(gf.grad(blocks)(X), 2 * np.sum(X > 1))


def test_a_pickle_of_a_traced_value_cannot_leave():
    saved = []
    gf.compile(lambda x: saved.append(pickle.dumps(x)) or x.sum(), X)
    with pytest.raises(gf.GradfuseError, match="holds no numbers"):
        pickle.loads(saved[0])


BANDS = sparse.diags([-1.0, 4.0, -2.0], [-1, 0, 1], shape=(3, 3))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dia"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("k", [0, -1, 2])
def test_a_new_diagonal(format, k):
    def fn(x):
        a = BANDS.asformat(format, copy=True)
        a.setdiag(5 + x, k)
        a.setdiag(0.5, 1)
        return linalg.spsolve(a.tocsc(), x).sum()

    agrees(fn, X)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_writes_to_the_data_of_a_sparse_matrix(format):
    def fn(x):
        a, b = BANDS.asformat(format, copy=True), BANDS.asformat(format, copy=True)
        transposed = a.T
        a.data *= x[0]
        same = a
        a.data[:3] += x
        b.data = b.data * x[1]
        return np.sum((same @ x) ** 2) + (transposed @ np.arange(3.0))[0] + a.sum() + (a + b).toarray()[1, 0]

    agrees(fn, X)


@pytest.mark.filterwarnings("ignore:the function reads")
def test_a_captured_sparse_matrix_is_left_as_it_was():
    a = BANDS.tocsr()
    data = a.data

    def fn(x):
        a.setdiag(x)
        a.data = 2 * a.data
        return (a @ np.ones(3)).sum()

    close(gf.grad(fn)(X), 2)
    assert a.data is data
    close(a.toarray(), BANDS.toarray())


def test_the_coefficients_of_a_spline():
    def fn(x):
        spline = interpolate.CubicSpline(np.arange(4.0), np.arange(4.0) ** 3)
        spline.c[3] += x
        spline.c[1] *= x
        return spline([0.5, 1.2, 2.7]).sum()

    agrees(fn, X)


@pytest.mark.parametrize(
    "make, read",
    [
        (lambda a: pd.Series(a, copy=False), lambda series: (series > 0).sum()),
        (lambda a: pd.DataFrame(a[:, None], copy=False), lambda frame: frame[0].sum()),
    ],
)
def test_other_objects_over_a_filled_array_are_refused(make, read):
    def fn(x):
        array = np.zeros(3)
        holder = make(array)
        array[:] = x
        return read(holder) * x.sum()

    with pytest.raises(gf.GradfuseError, match=r"test_filled_arrays.py:\d+: traced values were written"):
        gf.grad(fn)(X)


def test_a_spline_over_a_filled_array():
    def fn(x):
        array = np.zeros(3)
        spline = interpolate.BSpline(np.arange(5.0), array, 1)
        array[:] = x
        return spline(1.5) * x.sum()

    agrees(fn, X)
