import collections
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import X, close, python

import gradfuse as gf

TABLE = np.arange(120.0).reshape(40, 3)
Pair = collections.namedtuple("Pair", "a b")


def scaled(k):
    return gf.compile(lambda x: np.sum(k * TABLE @ x), X)


def test_a_saved_module_runs_on_numpy_alone(tmp_path):
    def fn(p, act):
        return np.sum(act(TABLE @ p.a)) + np.log(np.diag(np.linalg.cholesky(p.b))).sum(), Pair(p.a, 1)

    f = gf.compile(fn, Pair(X, np.eye(2)), np.tanh, has_aux=True)
    f.save(tmp_path / "module.py")
    assert (tmp_path / "module.py").read_text() == f.source
    assert sorted(os.listdir(tmp_path)) == ["module.npz", "module.py"]
    code = f"""
import collections, module, numpy as np
p = collections.namedtuple("Pair", "a b")(np.array({X.tolist()}), 2 * np.eye(2))
(value, aux), g = module.value_and_grad(p, np.tanh)
print(value, aux.b, *g.a, *g.b.ravel())"""
    (value, _), g = f.value_and_grad(Pair(X, 2 * np.eye(2)), np.tanh)
    printed = python(code, tmp_path, blocked=["gradfuse", "scipy", "sympy", "jinja2"])
    close(list(map(float, printed.split())), [value, 1, *g.a, *g.b.ravel()])


def test_what_is_loaded_is_callable_pickles_and_can_be_moved(tmp_path):
    scaled(1).save(str(tmp_path / "a.py"))
    for suffix in ".py", ".npz":
        (tmp_path / f"a{suffix}").rename(tmp_path / f"b{suffix}")
    module = pickle.loads(pickle.dumps(gf.load(tmp_path / "b.py")))
    close([module(X), module.value(X)], [np.sum(TABLE @ X)] * 2)
    close([module.grad(X), module.backward(module.forward(X)[1], 1.0)], [TABLE.sum(0)] * 2)


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_save_that_fails_at_any_step_leaves_a_whole_module(failing, tmp_path, monkeypatch):
    scaled(1).save(tmp_path / "module.py")
    steps, replace = iter(range(9)), os.replace

    def flaky(*args):
        if next(steps) == failing:
            raise OSError("disk full")
        replace(*args)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(OSError, match="disk full"):
        scaled(2).save(tmp_path / "module.py")
    close(gf.load(tmp_path / "module.py").grad(X), (2 if failing == 2 else 1) * TABLE.sum(0))
    assert sorted(os.listdir(tmp_path)) == ["module.npz", "module.py"]


def test_saving_never_replaces_the_users_own_npz(tmp_path):
    np.savez(tmp_path / "data.npz", x=X)
    with pytest.raises(gf.GradfuseError, match="holds something else"):
        scaled(1).save(tmp_path / "data.py")
    gf.compile(np.sum, X).save(tmp_path / "data.py")
    np.testing.assert_array_equal(np.load(tmp_path / "data.npz")["x"], X)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda py, npz: npz.unlink(), "cannot be read"),
        (lambda py, npz: npz.write_bytes(npz.read_bytes()[:99]), "cannot be read"),
        (lambda py, npz: np.savez(npz, other=X), "another module"),
        (lambda py, npz: py.write_text("print(1)"), "not a module that gradfuse saved"),
        (lambda py, npz: py.write_text(py.read_text()[:400]), "damaged"),
        (lambda py, npz: py.write_text(py.read_text().replace("FORMAT = 1", "FORMAT = 99")), "Upgrade"),
    ],
)
def test_loading_something_damaged(damage, message, tmp_path):
    scaled(1).save(tmp_path / "module.py")
    damage(tmp_path / "module.py", tmp_path / "module.npz")
    with pytest.raises(gf.GradfuseError, match=message):
        gf.load(tmp_path / "module.py")


def test_format_1_still_opens():
    """The fixture is `np.sum(np.tanh(x @ TABLE.T / 100) * p["w"]) + p["b"] ** 2`. Never regenerate it."""
    module = gf.load(Path(__file__).parents[1] / "formats" / "version_1.py")
    p, x = {"w": np.ones(40), "b": 3.0}, np.array([X, -2 * X])
    value, gradient = module.value_and_grad(p, x)
    close([value, module(p, x)], [np.tanh(x @ TABLE.T / 100).sum() + 9] * 2)
    for g in gradient, module.grad(p, x), module.backward(module.forward(p, x)[1], 1.0):
        close([*g["w"], g["b"]], [*np.tanh(x @ TABLE.T / 100).sum(0), 6])
    assert [row.ok for row in gf.check(module, p, x).rows] == [True, True]


@pytest.mark.filterwarnings("error")  # its C must still build
def test_format_2_still_opens():
    """Format 1's function with `np.sort(..., axis=0)` round the tanh, as a native module. Never regenerate it."""
    module = gf.load(Path(__file__).parents[1] / "formats" / "version_2.py")
    p, x = {"w": np.ones(40), "b": 3.0}, np.array([X, -2 * X])
    value, gradient = module.value_and_grad(p, x)
    close([value, module(p, x)], [np.tanh(x @ TABLE.T / 100).sum() + 9] * 2)
    for g in gradient, module.grad(p, x), module.backward(module.forward(p, x)[1], 1.0):
        close([*g["w"], g["b"]], [*np.tanh(x @ TABLE.T / 100).sum(0), 6])


def unpickled(name):
    return pickle.loads((Path(__file__).parents[1] / "formats" / f"{name}.pickle").read_bytes())


def test_an_optimiser_pickled_by_an_earlier_release_goes_on():
    """The fixture is Adam after three steps down `w @ w + b**2`. Never regenerate it."""

    def step(opt, params, state):
        return opt.update(params, {name: 2 * value for name, value in params.items()}, state)

    opt, params = gf.optim.adam(0.1), {"w": np.array([1.0, -2.0, 3.0]), "b": 0.5}
    state = opt.init(params)
    for _ in range(4):
        params, state = step(opt, params, state)
    found, found_state = step(*unpickled("optimiser"))
    close([*found["w"], found["b"], found_state["step"]], [*params["w"], params["b"], 4])


def test_functions_pickled_by_an_earlier_release_still_run():
    """The two compiled ones are `np.sum(x**3)`. Never regenerate the fixture."""
    old = unpickled("functions")
    close([old["compiled"].grad(X), old["loaded"].grad(X), old["lazy"](X)], [3 * X**2, 3 * X**2, np.ones_like(X)])
    close(old["jacobian"](X), np.diag(np.cos(X)))
    assert old["tensor"].requires_grad and old["unravel"](np.arange(4.0))["b"] == 3
    assert old["spec"] == gf.spec(("n", 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_takes_a_loaded_module(dtype, tmp_path):
    def loss(w, scale, params):
        return scale * np.sum(np.sin(w) * params["k"] ** 2), np.argmax(w)

    args = X.astype(dtype), 2.0, {"k": X[::-1].astype(dtype)}
    gf.compile(loss, *args, argnums=(2, 0), has_aux=True).save(path := tmp_path / "saved.py")
    report = gf.check(gf.load(path), *args)
    assert report.ok and [row.parameter for row in report.rows] == ['params["k"]', "w"]
    path.write_text(path.read_text().replace("np.cos(w)", "1.02 * np.cos(w)"))
    assert [row.ok for row in gf.check(gf.load(path), *args).rows] == [True, False]
    gf.compile(np.sin, X).save(path)
    assert gf.check(gf.load(path), X).ok
    gf.compile(np.sin, X, argnums=None).save(path)
    assert "has no gradient" in str(report := gf.check(gf.load(path), X)) and not report.ok


def test_a_module_says_so_on_an_older_numpy(tmp_path, monkeypatch):
    gf.compile(np.sum, X).save(tmp_path / "saved.py")
    monkeypatch.setattr(np, "__version__", "1.26.4")
    with pytest.raises(ImportError, match=r"needs NumPy 2\.1\.2 or newer, and this is NumPy 1\.26\.4"):
        gf.load(tmp_path / "saved.py")
