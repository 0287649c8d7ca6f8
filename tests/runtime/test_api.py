import collections
import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import X, close, python

import gradfuse as gf

Layer = collections.namedtuple("Layer", "w b")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: list
    scale: float
    kind: str = "tanh"
    depth: int = 2

    def __post_init__(self):
        assert isinstance(self.kind, str)


def cube(x):
    return np.sum(x**3)


@gf.grad
def decorated(x):
    return np.sum(x**2)


def test_every_method_of_a_compiled_function():
    f = gf.compile(cube, X)
    value, gradient = f.value_and_grad(X)
    out, saved = f.forward(X)
    close([f(X), f.value(X), f(x=X), value, out], [cube(X)] * 5)
    close([gradient, f.grad(X), f.backward(saved, 1.0), f.backward(saved, 2.0) / 2], [3 * X**2] * 4)
    assert type(value) is np.float64
    assert "def value_and_grad(x):" in f.source and "square" in str(f.graph)
    assert list(f.stats.nodes)[0] == "trace" and f.stats.peak_bytes >= X.nbytes


@pytest.mark.parametrize("mode", ["compiled", "backward", "lazy", "eager"])
def test_a_gradient_has_the_structure_of_its_argument(mode):
    def loss(p, x):
        (w, b), extra = p["model"].layers[0], p["model"].layers[1]["it's"]
        return p["model"].scale * np.sum(w * x + b) + extra[0] ** 2 + p[3]["a"] * p["model"].depth

    w = X.astype(np.float32)
    p = {"model": Model([Layer(w, 1.0), {"it's": (3.0, None)}], 2.0), 3: collections.OrderedDict(a=np.array(1.0))}
    f = gf.compile(loss, p, X)
    g = {
        "compiled": f.grad,
        "backward": lambda *args: f.backward(f.forward(*args)[1], 1.0),
        "lazy": gf.grad(loss),
        "eager": lambda *args: gf.eager.value_and_grad(loss)(*args)[1],
    }[mode](p, X)
    assert (type(g["model"]), type(g["model"].layers[0]), type(g[3])) == (Model, Layer, collections.OrderedDict)
    np.testing.assert_array_equal(g["model"].layers[0].w, 2 * w, strict=True)
    assert (g["model"].layers[0].b, g["model"].layers[1], g[3]["a"]) == (6.0, {"it's": (6.0, None)}, 2.0)
    assert (g["model"].kind, g["model"].depth) == (None, None)


def test_argnums():
    def fn(a, b):
        return np.sum(a * b**2)

    close(gf.compile(fn, X, 2.0, argnums=1).grad(X, 2.0), 4 * X.sum())
    db, da = gf.grad(fn, argnums=(-1, 0))(X, 2.0)
    close([db, *da], [4 * X.sum(), 4, 4, 4])
    assert len(gf.grad(fn, (0,))(X, 2.0)) == 1


def test_the_value_alone_can_be_anything():
    f = gf.compile(lambda k: {"twice": 2 * k, "pair": Layer(k.sum(), "text")}, np.arange(3), argnums=None)
    np.testing.assert_equal(f(np.arange(3) + 1), {"twice": [2, 4, 6], "pair": (6, "text")})
    assert type(f(np.arange(3))["pair"]) is Layer
    with pytest.raises(gf.GradfuseError, match="argnums=None"):
        f.grad(np.arange(3))


def test_has_aux():
    def fn(x):
        return np.sum(x**2), {"top": x.argmax(), "x": x}

    for run in gf.compile(fn, X, has_aux=True).value_and_grad, gf.value_and_grad(fn, has_aux=True):
        np.testing.assert_equal(run(X), ((6.5, {"top": 2, "x": X}), 2 * X))
    for run in gf.compile(fn, X, has_aux=True).grad, gf.grad(fn, has_aux=True):
        np.testing.assert_equal(run(X), (2 * X, {"top": 2, "x": X}))


def test_a_function_that_is_not_scalar_has_forward_and_backward():
    f = gf.compile(lambda x: {"a": np.sin(x), "n": x > 0, "b": x[0] * x[1]}, X)
    given = X.copy()
    out, saved = f.forward(given)
    given[:], out["a"][:] = 0, 0  # what was saved owns its data
    for _ in range(2):
        close(f.backward(saved, {"a": X, "n": None, "b": 2.0}), X * np.cos(X) + [2 * X[1], 2 * X[0], 0])
    with pytest.raises(gf.GradfuseError, match="forward.*backward"):
        f.grad(X)
    with pytest.raises(ValueError, match=r'cotangent\["a"\].*shape \(3,\)'):
        f.backward(saved, {"a": 1.0, "n": None, "b": 2.0})


def test_disconnected_parameters_get_zeros_and_are_named():
    p = {"used": X, "spare": [np.ones((2, 2), np.float32)], "frozen": 1.0}
    f = gf.compile(lambda p: np.sum(p["used"]) * gf.stop_gradient(p["frozen"]), p)
    assert f.stats.disconnected == ['p["spare"][0]', 'p["frozen"]']
    np.testing.assert_array_equal(f.grad(p)["spare"][0], np.zeros((2, 2), np.float32), strict=True)
    assert f.grad(p)["frozen"] == 0 and gf.stop_gradient(p)["used"] is X


def test_results_share_memory_with_nothing():
    table = np.arange(40.0)
    f = gf.compile(lambda a, b: (np.sum(a + b), (a, a[::-1], table, table)), X, X, argnums=(0, 1), has_aux=True)
    arrays = [X, table]
    for _ in range(2):
        (_, aux), gradients = f.value_and_grad(X, X)
        arrays += [*aux, *gradients]
    assert all(a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_read_only_strided_and_fortran_arrays():
    def fn(x):
        x[0] *= 2
        return np.sum(np.tanh(x.reshape(-1)[:4] @ x.T[:, :2]))

    x = np.random.default_rng(0).standard_normal((3, 4))
    frozen = x.copy()
    frozen.flags.writeable = False
    f = gf.compile(fn, x)
    for other in frozen, np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2]:
        close(f.grad(other), f.grad(x))
        np.testing.assert_array_equal(other, x)


def test_python_floats_and_float64_scalars_are_accepted_and_promote_as_in_numpy():
    f = gf.compile(lambda a, x: np.sum(a * x), 2.0, X.astype(np.float32))
    found = [f(a, X.astype(np.float32)).dtype for a in (2.0, np.float64(2), np.array(2.0))]
    assert found == [np.float32, np.float64, np.float64]


def test_grad_compiles_once_for_each_signature():
    traces = []

    def fn(x, power=2, *, scale=1.0):
        traces.append(x.shape)
        return scale * np.sum(x**power)

    g = gf.grad(fn)
    for _ in range(2):
        close([g(X), g(X + 1), g(X, 3), g(X, scale=2.0), g(X, scale=3.0)], [2 * X, 2 * X + 2, 3 * X**2, 4 * X, 6 * X])
        close(g(X[:2]), 2 * X[:2])
    assert len(traces) == 4


def test_partials_decorators_methods_and_nesting():
    class Shifted:
        shift = 1.0

        @gf.value_and_grad(argnums=1)
        def loss(self, x):
            return np.sum((x - self.shift) ** 2)

    close(gf.compile(functools.partial(lambda k, x, c: c * np.sum(x**k), 2, c=3.0), X).grad(X), 6 * X)
    close(decorated(X), 2 * X)
    close(Shifted().loss(X)[1], 2 * (X - 1))
    close(gf.grad(gf.grad(gf.grad(np.sin)))(0.3), -np.cos(0.3))
    close(gf.grad(lambda x: x * gf.grad(lambda y: x * y)(x))(3.0), 6.0)
    inner = gf.compile(cube, X)
    close(gf.grad(lambda x: inner(x) + inner.grad(x).sum())(X), 3 * X**2 + 6 * X)


def test_pandas_columns_are_data():
    frame = pd.DataFrame({"a": X, "b": [1, 0, 1]})
    close(gf.grad(lambda w, a, b: np.sum(w * a.values * b))(X, frame["a"], frame.b), X * [1, 0, 1])
    close(gf.grad(lambda w: (frame["a"] * w).sum() + np.sum(np.exp(w[0]) * frame.b) + frame.a.dot(w))(X)[1:], 2 * X[1:])


def test_many_threads():
    x = np.random.default_rng(0).standard_normal((16, 300, 500))
    f, g = gf.compile(lambda x: np.sum(np.tanh(x) ** 2), x[0]), gf.grad(lambda x: np.sum(np.tanh(x) ** 2))
    with ThreadPoolExecutor(8) as pool:
        for run in f.grad, g:
            close(list(pool.map(run, x)), 2 * np.tanh(x) * (1 - np.tanh(x) ** 2))


def test_pickling():
    data = np.arange(100.0)
    f = pickle.loads(pickle.dumps(gf.compile(lambda w: np.sum(w * data), data)))
    close(f.grad(data), data)
    assert "def grad" in f.source and "return" in str(f.graph) and f.stats.disconnected == []
    close([pickle.loads(pickle.dumps(g))(X) for g in (decorated, gf.grad(cube))], [2 * X, 3 * X**2])


def test_import_loads_neither_sympy_nor_scipy(tmp_path):
    code = "import gradfuse as gf, numpy as np; print(gf.grad(lambda x: np.sum(x * x))(np.ones(2)))"
    assert python(code, tmp_path, blocked=["sympy", "scipy"]) == "[2. 2.]\n"


def test_attributes_beside_the_fields_and_items_are_inputs_too(tmp_path):
    @dataclasses.dataclass
    class Kernel:
        width: float

        def __post_init__(self):
            self.area = self.width**2

    class Bunch(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    def fn(p, kernel):
        return p.w * kernel.area

    gf.compile(fn, Bunch(w=1.0), Kernel(1.0)).save(tmp_path / "m.py")
    for g in gf.grad(fn), gf.load(tmp_path / "m.py").grad:
        assert [g(Bunch(w=1.0), Kernel(width))["w"] for width in (1.0, 3.0)] == [1, 9]
