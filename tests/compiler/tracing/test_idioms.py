"""Ordinary NumPy habits that the array protocols alone would miss."""

import copy
import functools
import importlib.util
import math
import operator
from dataclasses import dataclass
from math import sqrt

import numpy as np
import pytest
from helpers import X, agrees, close
from numpy import array, zeros

import gradfuse as gf

DATA = np.arange(6.0).reshape(2, 3)
BUFFER = np.ones(3)
IDIOMS = []


def idiom(fn):
    IDIOMS.append(fn)
    return fn


@idiom
def fill_with_earlier_aliases(x):
    out = np.zeros((2, 3))
    row, column, same, held = out[1], out[:, 0], out, [out]
    out[1] = x**2
    column[0] = x[0] * x[1]
    row *= 2
    return np.sum(same * DATA) + row.sum() + np.sum(np.stack(held) ** 2) + sum(np.sum(a) for a in held)


@idiom
def accumulate_into_plain_arrays(x):
    total, parts = np.zeros(3), {"a": np.ones(3)}
    alias = total
    for k in range(3):
        total += x**k
        parts["a"] *= x
    return np.sum(alias * parts["a"])


@idiom
def write_into_a_captured_buffer(x):
    BUFFER[:] = x**2
    np.multiply(BUFFER, x, out=BUFFER)
    result = BUFFER.sum()
    BUFFER[:] = 1
    return result


@idiom
def fill_a_computed_plain_array(x):
    k = DATA.T @ DATA
    k[np.diag_indices(3)] += x**2
    k.flat[::4] += x
    k[0][1] = x[2]
    return np.sum(k**2)


@idiom
def scalars_are_not_updated_in_place(x):
    a = x[0]
    b = a
    a += x[1]
    y = x * 1
    first = y[0]
    y[0] = 0
    return a * b + first


@idiom
def views_and_copies(x):
    y = np.outer(x, x)
    y.reshape(-1)[1] = 0
    y.T.reshape(-1)[2] = 0
    y.ravel()[3] *= 2
    y.flatten()[4] = 0
    y[[0, 1]][0] = 0
    np.asarray(y)[2, 2] = 1
    np.array(y)[2, 1] = 1
    y[::-1][0, :2] += x[:2]
    y[0, 0], y[1, 1] = y[1, 1], y[0, 0]
    return np.sum(y**2 * np.arange(9).reshape(3, 3))


@idiom
def writes_to_the_argument(x):
    x[0] = x[1] * x[2]
    x *= 2
    return np.sum(x**2)


@idiom
def lists_of_values(x):
    rows = [[x[0], 1], (2.0, x[1])]
    return np.sum(array(rows) ** 2) + np.mean([v * v for v in x]) + np.dot([x[0], x[1]], [1, 2]) + np.exp([x[2]])[0]


@idiom
def captured_data_on_the_left(x):
    return (
        DATA.dot(x).sum() + DATA[0, np.argmax(x)] * x[0] + np.sum(DATA[:, x > 0] ** 2) + [1.0, 2, 3][x.argmin()] * x[1]
    )


@idiom
def math_and_builtins(x):
    a, b, c = map(float, x)
    items = zeros(2)
    items[0] = sqrt(abs(b)) + math.exp(a) + max(a, b, c) + min(v * v for v in x) + math.fsum(x) + round(c)
    return items[0] * functools.reduce(operator.mul, x) + sum(map(math.sin, x.tolist())) + math.prod([a, c])


@idiom
def type_tests(x):
    assert isinstance(x, np.ndarray) and isinstance(x[0], float) and np.isscalar(x[0]) and type(x) is np.ndarray
    return np.sum(copy.deepcopy(x) ** 2)


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@dataclass
class Vector:
    x: float
    y: float

    def __add__(self, other):
        return Vector(math.hypot(self.x, other.x), self.y + other.y)

    def __rmul__(self, k):
        return Vector(float(k) * self.x, k * self.y)

    def __iter__(self):
        yield from np.array([self.x, self.y])

    def __post_init__(self):
        self.angle = math.atan2(self.y, self.x)

    @property
    def length(self):
        return math.sqrt(self.x**2 + self.y**2)


class Base:
    def __init__(self, x):
        self.__state = np.zeros(3)
        self.__state[:] = x

    def energy(self):
        return float(np.sum(self.__state**2))


class Derived(Base):
    @logged
    def energy(self):
        return math.log(super().energy())

    @staticmethod
    def twice(v):
        return np.array([v, v]).sum()

    def __call__(self, k):
        return self.twice(self.energy()) * k


@idiom
def classes_and_decorators(x):
    v = Vector(x[0], x[1]) + x[2] * Vector(1.0, x[0])
    return v.length + v.angle + sum(v) + Derived(x)(2.0)


@idiom
def closures_and_generators(x):
    total = 0

    def add(v):
        nonlocal total
        total += math.cos(v)

    def squares():
        for v in x:
            yield float(v) ** 2

    for value in squares():
        add(value)
    return total + (y := x[0] * 2) * y


@idiom
def masks_that_depend_on_values(x):
    y = x.copy()
    positive = x > 0
    y[positive] = np.log(x[positive])
    y[~positive] *= 3
    return np.sum(y**2) + x[positive].mean() + len(x[positive]) * x[0] + np.sum(x[x > 0] * y[x > 0])


@idiom
def vectorized(x):
    return np.sum(np.vectorize(lambda v: math.exp(v))(x)) + np.fromiter((v * v for v in x), float).sum()


@pytest.mark.parametrize("fn", IDIOMS, ids=lambda fn: fn.__name__)
def test_idiom(fn):
    agrees(fn, X)
    np.testing.assert_array_equal(BUFFER, 1)


SOURCE = """
import math
import numpy as np
from numpy import array
from scipy.special import logsumexp
DATA = np.arange(6.0).reshape(2, 3)

def helper(v):
    return math.exp(v) + float(v)

def fn(x):
    out = np.zeros(3, dtype=float)
    for i in range(len(x)):
        out[i] = helper(x[i])
    return DATA.dot(out).sum() + logsumexp(array([x[0], 1.0])) + max(x[0], x[1]) + DATA[0][np.argmax(x)] * x[0]
"""


def test_a_function_with_no_source():
    namespace = {}
    exec(SOURCE, namespace)
    agrees(namespace["fn"], X)


def test_a_file_that_no_longer_matches_the_live_code(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text(SOURCE.replace("+ float(v)", "- float(v)"))
    agrees(module.fn, X)


def test_two_lambdas_on_one_line():
    first, second = lambda x: math.sin(x), lambda x: math.cos(x)
    close([gf.grad(first)(1.0), gf.grad(second)(1.0)], [math.cos(1), -math.sin(1)])


def test_a_write_whose_reach_depends_on_layout_is_right_for_each_layout():
    def fn(x):
        y = 2 * x
        y.reshape(-1)[1] = 0
        return np.sum(y**2)

    f = gf.compile(fn, DATA)
    for x in DATA, np.asfortranarray(DATA):
        close(f(x), fn(x))
    assert fn(DATA) != fn(np.asfortranarray(DATA))


def test_the_order_of_a_dict_matters_only_to_a_function_that_iterates():
    def fn(p):
        return sum(i * v for i, v in enumerate(p.values()))

    f = gf.compile(fn, {"a": 1.0, "b": 2.0})
    assert f.value_and_grad({"b": 2.0, "a": 1.0}) == (1.0, {"a": 1.0, "b": 0.0})


class Buffer:
    def __init__(self):
        self.data = np.zeros(3)

    def __setitem__(self, key, value):
        self.data[key] = value

    def __neg__(self):
        return np.array([-self.data[0], 1.0])

    def __iter__(self):
        yield math.exp(self.data[0])

    def __abs__(self):
        return math.hypot(*self.data)

    def __lt__(self, other):
        return self.data[0] < other

    def __array__(self, dtype=None, copy=None):
        return self.data

    @functools.cached_property
    def first(self):
        return math.sin(self.data[0])


@functools.singledispatch
def total(value):
    return 0.0


total.register(np.ndarray, lambda value: value.sum())


def special_methods(x):
    v = Buffer()
    v[:] = x
    (a,) = v
    return a + (-v)[0] + abs(v) + list(v)[0] + np.asarray(v)[1] + v.first + (x[1] if v < 1 else x[2])


def writing_ahead_of_a_loop(x):
    a, result = np.ones(4), 0.0
    for i, value in enumerate(a):
        result += value
        a[min(i + 1, 3)] = value * x[i % 3]
    return result


def a_list_of_arrays_filled_later(x):
    a = np.zeros(3)
    rows = [a, a]
    a[:] = x
    return (np.ones((2, 3)) * rows).sum()


def asking_what_a_value_is(x):
    return total(x) + (x[0] if hasattr(x[0], "__len__") else x[1]) + ((float(x[0]) > 0) + (float(x[2]) > 0)) * x[2]


def changing_a_shape_and_a_0d_array(x):
    y, z = x.copy(), np.where(x[0] > 0, x[1], x[2])
    y.shape, z[...] = (3, 1), z * 2
    assert "%.3f" % z  # noqa: UP031
    return (y * x * z).sum()


@pytest.mark.filterwarnings("ignore:Setting the shape")
@pytest.mark.parametrize(
    "fn",
    [
        special_methods,
        writing_ahead_of_a_loop,
        a_list_of_arrays_filled_later,
        asking_what_a_value_is,
        changing_a_shape_and_a_0d_array,
    ],
)
def test_what_python_does_implicitly(fn):
    agrees(fn, X)
