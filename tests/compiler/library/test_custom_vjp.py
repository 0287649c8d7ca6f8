import ctypes
import ctypes.util

import numpy as np
import pytest
from helpers import X, close, python

import gradfuse as gf

LIBRARY = """
import struct
import numpy as np
import gradfuse as gf

def hidden(x):
    return np.array(struct.unpack(f"{x.size}d", x.tobytes()))

@gf.custom_vjp
def cube(x):
    return hidden(x) ** 3

def cube_bwd(saved, g):
    return (3 * hidden(saved["x"]) ** 2 * hidden(g),)

cube.defvjp(lambda x: (cube(x), {"x": x}), cube_bwd)
"""


def modes(fn, *args, **options):
    compiled = [gf.compile(fn, *args, optimize=flag, **options).grad(*args) for flag in (True, False)]
    return [*compiled, gf.eager.value_and_grad(fn, **options)(*args)[1]]


@gf.custom_vjp
def softplus(x):
    return np.log1p(np.exp(x))


softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (g / (1 + np.exp(-x)),))


def test_a_rule_in_numpy_is_inlined(tmp_path):
    close(modes(lambda x: np.sum(softplus(x) * X), X), [X / (1 + np.exp(-X))] * 3)
    assert softplus(0.0) == np.log(2)
    gf.compile(lambda x: softplus(x), 0.0).save(tmp_path / "module.py")
    assert python("import module; print(module.grad(0.0))", tmp_path, blocked=["gradfuse"]) == "0.5\n"


def test_the_rule_wins_over_the_body_to_every_order():
    @gf.custom_vjp
    def fn(x):
        return np.sin(x)

    def fwd(x):
        y = fn(x)
        return y, y

    fn.defvjp(fwd, lambda y, g: (2 * g * y,))
    close([gf.grad(fn)(1.0), gf.grad(gf.grad(fn))(1.0)], [2 * np.sin(1), 4 * np.sin(1)])


def test_nested_arguments_several_results_and_nondiff_argnums():
    def body(bound, p, y):
        return p["a"] * y, y

    clipped = gf.custom_vjp(body, nondiff_argnums=(0,))
    clipped.defvjp(
        lambda bound, p, y: (body(bound, p, y), y),
        lambda bound, y, g: ({"a": np.clip(g[0] * y, -bound, bound) + g[1]}, None),
    )
    close(modes(lambda x: np.sum(clipped(1.0, {"a": x}, x)[0]), X), [np.clip(X, -1, 1)] * 3)


def test_a_rule_that_decides_on_its_cotangent():
    limited = gf.custom_vjp(lambda x: x)
    limited.defvjp(lambda x: (x, None), lambda _, g: (g if abs(g) < 2 else 2.0,))
    g = gf.grad(lambda x, k: k * limited(x))
    assert (g(1.0, 1.5), g(1.0, 5.0)) == (1.5, 2.0)


def test_a_c_function_is_called_back(tmp_path):
    sinh = ctypes.CDLL(ctypes.util.find_library("m")).sinh
    sinh.restype, sinh.argtypes = ctypes.c_double, [ctypes.c_double]
    fn = gf.custom_vjp(lambda x: np.array([sinh(v) for v in x]))
    fn.defvjp(lambda x: (fn(x), x), lambda x, g: (g * np.cosh(x),))
    close(modes(lambda x: np.sum(fn(x) ** 2), X), [np.sinh(2 * X)] * 3)
    f = gf.compile(lambda x: np.sum(fn(x)), gf.spec("n"))
    close(f(np.arange(5.0)), np.sinh(np.arange(5.0)).sum())
    with pytest.raises(gf.GradfuseError, match="<lambda>.*import by name"):
        f.save(tmp_path / "module.py")


def test_a_saved_module_imports_its_call_backs(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    python("from library import *; gf.compile(lambda x: cube(x).sum(), np.ones(2)).save('module.py')", tmp_path)
    assert python("import module, numpy; print(module.grad(numpy.array([1.0, 2.0])))", tmp_path) == "[ 3. 12.]\n"


@pytest.mark.parametrize(
    "bwd, message", [(lambda _, g: g, "tuple of 1"), (lambda _, g: (g[:2],), r"shape \(2,\) for an argument")]
)
def test_a_rule_that_does_not_fit(bwd, message):
    fn = gf.custom_vjp(lambda x: x)
    with pytest.raises(gf.GradfuseError, match="defvjp"):
        gf.grad(lambda x: fn(x).sum())(X)
    fn.defvjp(lambda x: (x, None), bwd)
    with pytest.raises(gf.GradfuseError, match=message):
        gf.grad(lambda x: fn(x).sum())(X)


def test_a_captured_value_that_the_rule_does_not_cover():
    def loss(x, k):
        fn = gf.custom_vjp(lambda y: k * y)
        fn.defvjp(lambda y: (fn(y), None), lambda _, g: (k * g,))
        return fn(x)

    assert gf.grad(loss)(1.0, 3.0) == 3.0
    with pytest.raises(gf.GradfuseError, match="does not cover"):
        gf.grad(loss, argnums=1)(1.0, 3.0)


def _identity_with(bwd):
    fn = gf.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (bwd(g),))
    return fn


def _scanned(fn, x, weights):
    return gf.scan(lambda carry, w: (carry + w * fn(x), None), 0.0, weights)[0]


WEIGHTS = np.tile([3.0, 0.5, 2.0], 6)
USES = {
    "calls": lambda fn, x: sum(w * fn(x) for w in WEIGHTS),
    "scan": lambda fn, x: _scanned(fn, x, WEIGHTS),
    "equal scans": lambda fn, x: sum(w * _scanned(fn, x, np.ones(1)) for w in WEIGHTS),
    "nested scans": lambda fn, x: _scanned(lambda x: _scanned(fn, x, np.ones(1)), x, WEIGHTS),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("bwd", [lambda g: np.clip(g, -1, 1), lambda g: g + 1, lambda g: g * g])
def test_each_call_of_a_rule_that_is_not_linear_gets_its_own_cotangent(use, bwd):
    fn, expected = _identity_with(bwd), bwd(WEIGHTS).sum()
    close(modes(lambda x: use(fn, x), 1.0), [expected] * 3)
    close(gf.jacobian(lambda x: gf.grad(lambda x: use(fn, x))(x) * x)(1.0), expected)


def test_calls_of_a_linear_rule_are_merged():
    fn = _identity_with(lambda g: 7 * g)
    f = gf.compile(lambda x, a, b: a * fn(x) + b * fn(x), 1.0, 2.0, 3.0)
    assert f.grad(1.0, 2.0, 3.0) == 35
    assert f.source.split("def value_and_grad")[1].split("\ndef ")[0].count("7.0") == 1
