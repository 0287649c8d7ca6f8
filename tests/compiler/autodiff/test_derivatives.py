"""`gf.jvp`, `gf.vjp`, `gf.jacobian`, `gf.hessian` and `gf.hvp`, against closed forms and central differences."""

import ctypes
import pickle

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf

T = np.linspace(0.1, 2, 7)
V = np.array([0.3, -0.2, 0.7])


def slopes(fn, x, step=1e-6):
    """Central differences, with the result's axes first."""
    columns = [(fn(x + d) - fn(x - d)) / (2 * step) for d in np.eye(x.size).reshape(-1, *x.shape) * step]
    return np.moveaxis(columns, 0, -1).reshape(np.shape(columns[0]) + x.shape)


def near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7, strict=True)


def value_of(fn, *args, **options):
    return gf.compile(fn, *args, argnums=None, **options)


def eagerly(fn, *args):
    return gf.eager.value_and_grad(lambda _: (0.0, fn(*args)), has_aux=True)(0.0)[0][1]


def tall(p, t=T):
    return p[0] * np.exp(p[1] * t) + np.sin(p[2] * t)


def wide(p):
    return np.array([np.sum(tall(p) ** 2), p[0] * p[2]])


def scalar(p):
    return wide(p).prod()


def pendulum(p, steps=12):
    angle, speed, path = 1.0, 0.0, np.zeros(steps)
    for i in range(steps):
        speed = speed + 0.1 * (p[1] * np.sin(angle) - p[0] * speed)
        angle = angle + 0.1 * p[2] * speed
        path[i] = angle
    return path


def scanned(p):
    def step(carry, t):
        level, count = carry
        inner, _ = gf.scan(lambda c, _: (np.tanh(c * p[0] + t), None), level, length=2)
        return (inner + p[1], count + 1), inner * p[2] * count

    (last, _), rows = gf.scan(step, (0.5, 0), T, reverse=True)
    return rows + last


def written(p):
    out = np.outer(p, p)
    out[1] *= np.cos(p)
    out.T[0, 1:] = p[:2] ** 3
    return out


def masked(p):
    return np.sum(np.sqrt(p[p > 0])) * p


FUNCTIONS = [tall, wide, scalar, pendulum, scanned, written, masked, gf.checkpoint(tall)]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_each_transform(fn):
    first, jacobian = slopes(fn, X), gf.jacobian(fn)
    cotangent = np.cos(fn(X))
    near(jacobian(X), first)
    near(gf.hessian(fn)(X), slopes(jacobian, X))
    near(gf.jvp(fn, (X,), (V,)), np.array([fn(X), first @ V]))
    result, pullback = gf.vjp(fn, X)
    near(result, fn(X))
    near(pullback(cotangent)[0], np.tensordot(cotangent, first, np.ndim(cotangent)))
    near(eagerly(jacobian, X), first)
    near(value_of(lambda x: gf.vjp(fn, x)[1](cotangent), X)(X), pullback(cotangent))


@pytest.mark.parametrize("fn", [tall, pendulum, scanned])
def test_third_order_in_either_order(fn):
    def total(p):
        return np.sum(fn(p) ** 2)

    curvature = gf.hvp(total)
    near(curvature(X, V), slopes(gf.grad(total), X) @ V)
    expected = slopes(lambda x: curvature(x, V) @ V, X)
    near(gf.grad(lambda x: curvature(x, V) @ V)(X), expected)
    near(gf.jvp(gf.hessian(total), (X,), (V,))[1] @ V, expected)


def test_tensors_pass_through():
    rows = gf.vmap(gf.hessian(tall), (None, 0))

    def total(x):
        products = gf.jvp(scalar, (x,), (V,))[1] + gf.vjp(wide, x)[1](x[:2])[0].sum()
        return np.sum(rows(x, x)) + products

    expected, x = slopes(total, X), gf.eager.Tensor(X, requires_grad=True)
    total(x).backward()
    near(x.grad, expected)


def test_the_first_product_with_the_basis_is_left_out():
    for size in 3, 20, "n":
        f = value_of(gf.jacobian(lambda x, a: a @ x), gf.spec(size), gf.spec((4000, size)))
        a = np.arange(4000.0 * (5 if size == "n" else size)).reshape(4000, -1)
        close(f(a[0], a), a)
        assert "contract" not in str(f.graph)


def test_a_checkpoint_saves_memory_in_an_inner_gradient():
    def layer(x):
        return np.sin(np.cumsum(np.sin(np.cumsum(np.sin(x)))))

    def network(x, layer):
        for _ in range(6):
            x = layer(x)
        return x.sum()

    x = np.linspace(0, 1e-8, 2000)
    plain, lean = (value_of(gf.grad(lambda x, f=f: network(x, f)), x) for f in (layer, gf.checkpoint(layer)))
    close(lean(x), plain(x))
    assert lean.stats.peak_bytes < 0.7 * plain.stats.peak_bytes


def test_an_inner_derivative_takes_what_it_captures_as_constant():
    def outer(x):
        return x * gf.jvp(lambda y: x * y**2, (x,), (1.0,))[1] + gf.jacobian(lambda y: x + y)(x)

    close([gf.grad(outer)(2.0), gf.hessian(outer)(2.0), gf.eager.value_and_grad(outer)(2.0)[1]], [24, 24, 24])


@pytest.mark.parametrize("transform", [gf.jacobian, gf.hessian, gf.vmap, lambda f: gf.vmap(gf.jacobian(f))])
def test_a_python_loop_stays_rolled(transform):
    x = X if transform in (gf.jacobian, gf.hessian) else np.stack([X, V])
    short, long = (value_of(transform(lambda p, n=n: pendulum(p, n)[-2:]), x) for n in (20, 60))
    assert len(long.source.splitlines()) <= len(short.source.splitlines()) + 5


def test_the_mode_follows_the_sizes():
    many = np.ones(5000)
    assert value_of(gf.jacobian(tall), X, many).stats.peak_bytes < 100 * many.nbytes
    f = value_of(gf.jacobian(lambda t: np.array([np.sin(t).sum(), t @ t])), many)
    assert f.stats.peak_bytes < 100 * many.nbytes and "scan" not in str(f.graph)


def test_a_tangent_is_as_lean_as_one_written_by_hand():
    def by_hand(x, v):
        h = np.exp(x[1:])
        return np.sum(np.sin(h)), np.sum(v[1:] * h * np.cos(h))

    ours = value_of(lambda x, v: gf.jvp(lambda x: np.sum(np.sin(np.exp(x[1:]))), (x,), (v,)), X, V)
    assert len(ours.graph) == len(value_of(by_hand, X, V).graph) + 1  # an absorbing product stays apart from its sum


def test_nesting_is_that_of_jax():
    def fn(p, scale, *, power):
        return {"sum": scale * np.sum(p["a"] ** power), "pair": (p["a"] * p["b"], None)}, "note"

    found, aux = gf.jacobian(fn, (0, 1), has_aux=True)({"a": X, "b": 2.0, "name": "x"}, 3.0, power=2)
    by_sum = {"a": 6 * X, "b": 0, "name": None}, X @ X
    by_pair = {"a": 2 * np.eye(3), "b": X, "name": None}, np.zeros(3)
    np.testing.assert_equal((found, aux), ({"sum": by_sum, "pair": (by_pair, None)}, "note"))
    found, aux = gf.hessian(lambda x, s: (s**2 * x @ x, x), (0, 1), True)(X, 3.0)
    np.testing.assert_equal((found, aux), (((18 * np.eye(3), 12 * X), (12 * X, 2 * X @ X)), X))


def test_products_with_trees_and_aux():
    def fn(p, s):
        return [p["a"] * s, p["b"]], s + 1

    p = {"a": X, "b": 1.0}
    found = gf.jvp(fn, (p, 2.0), ({"b": 5, "a": V}, 1.0), has_aux=True)
    np.testing.assert_equal(found, ([2 * X, 1], [2 * V + X, 5], 3))
    result, pullback, aux = gf.vjp(fn, p, 2.0, has_aux=True)
    np.testing.assert_equal((result, aux), ([2 * X, 1], 3))
    np.testing.assert_equal(pullback([np.ones(3), 4.0]), ({"a": [2, 2, 2], "b": 4}, X.sum()))
    np.testing.assert_equal(gf.hvp(lambda p: p["b"] * p["a"] @ X)(p, {"a": X, "b": 2.0}), {"a": 2 * X, "b": X @ X})


def test_a_pullback_owns_its_data_and_can_be_traced():
    x, data = X.copy(), T.copy()
    _, pullback = gf.vjp(lambda p: tall(p, data), x)
    x[:] = 0
    near(gf.vmap(pullback)(np.eye(7))[0], slopes(tall, X))
    data[:] = 0
    near(pullback(np.ones(7))[0], slopes(tall, X).sum(0))
    with pytest.raises(gf.GradfuseError, match="has changed since gf.vjp"):
        gf.vmap(pullback)(np.eye(7))


def test_named_sizes():
    n = gf.spec("n")
    of, by = value_of(gf.jacobian(tall), X, n), value_of(gf.jacobian(tall, (0, 1)), X, n)
    second = value_of(gf.hessian(lambda t: np.sum(t[1:] * t[:-1] ** 2)), n)
    for t in T, T[:2]:
        near(of(X, t), slopes(lambda p, t=t: tall(p, t), X))
        near(by(X, t)[0], of(X, t))
        near(by(X, t)[1], slopes(lambda t: tall(X, t), t))
        near(second(t), np.diag(np.append(2 * t[1:], 0)) + np.diag(2 * t[:-1], 1) + np.diag(2 * t[:-1], -1))


def test_a_result_whose_size_depends_on_values():
    f = gf.jacobian(lambda x: x[x > 0] ** 2)
    for x in X, -X:
        close(f(x), np.diag(2 * x)[x > 0])


@pytest.mark.parametrize("copies", [slice(2), [0, 1, 2, 0]], ids=["reverse", "forward"])
@pytest.mark.parametrize(
    "fn, x, diagonal",
    [
        (np.sqrt, [0, 4, 1], [np.inf, 0.25, 0.5]),
        (lambda x: np.where(x > 0, np.sqrt(x), x), [-1, 4, 0], [1, 0.25, 1]),
        (lambda x: 1 / (1 + np.exp(x)), [1000, 0, -1000], [0, -0.25, 0]),
        (lambda x: np.arctan(np.exp(x)), [1000, 0, -1000], [0, 0.5, 0]),
        (lambda x: np.diag([1, np.inf, 1])[1] @ np.diag(x), [1, 2, 3], [0, np.inf, 0]),
    ],
)
def test_zeros_keep_inf_and_nan_silent(fn, x, diagonal, copies):
    with np.errstate(all="ignore"):
        close(gf.jacobian(lambda x: fn(x)[copies])(np.array(x, float)), np.diag(diagonal)[copies])


@pytest.mark.parametrize("rows", [1, 7])
def test_complex_values(rows):
    t, z = T[:rows], X + 1j * V
    wave = np.exp(1j * np.outer(t, X))
    close(gf.jacobian(lambda x: np.exp(1j * np.outer(t, x)).sum(1))(X), 1j * t[:, None] * wave)
    close(gf.jacobian(lambda z: t * np.sum(abs(z) ** 2))(z), 2 * np.outer(t, z.conj()))
    close(gf.jacobian(lambda z: t * np.sum(z**3))(z), 3 * np.outer(t, z**2))
    close(gf.jvp(lambda z: z.conj() * abs(z), (z,), (1j * z,))[1], -1j * z.conj() * abs(z))
    close(gf.hessian(lambda x: abs(np.sum(x * z)) ** 2)(X), 2 * np.outer(z, z.conj()).real)
    for fn in np.conj, lambda z: z * abs(z):
        with pytest.raises(gf.GradfuseError, match="holomorphic"):
            gf.jacobian(fn)(z)


def test_float32_stays_float32():
    x = X.astype(np.float32)
    assert gf.hessian(lambda x: np.sum(x**3))(x).dtype == gf.jvp(np.sin, (x,), (V,))[1].dtype == np.float32


def foreign(function, x):
    """Code that cannot be traced."""
    return function(np.array([ctypes.c_double(item).value for item in x]))


@gf.custom_vjp
def doubled_slope(x):
    return np.sin(x)


@gf.custom_vjp
def called_back(x):
    return foreign(np.sin, x)


@gf.custom_vjp
def clipped(x):
    return np.sin(x)


doubled_slope.defvjp(lambda x: (np.sin(x), x), lambda x, g: (2 * g * np.cos(x),))
called_back.defvjp(lambda x: (called_back(x), x), lambda x, g: (foreign(np.copy, 2 * g * np.cos(x)),))
clipped.defvjp(lambda x: (np.sin(x), x), lambda x, g: (2 * np.clip(g, -1, 1) * np.cos(x),))


@pytest.mark.parametrize("fn", [doubled_slope, called_back, clipped])
def test_a_custom_rule_holds_in_every_mode(fn):
    rows = np.stack([X, V])
    close(gf.jvp(fn, (X,), (5 * V,))[1], 10 * V * np.cos(X))
    close(eagerly(gf.jvp, fn, (X,), (5 * V,))[1], 10 * V * np.cos(X))
    close(gf.jacobian(fn)(X), np.diag(2 * np.cos(X)))
    close(gf.grad(lambda rows: gf.vmap(fn)(rows).sum())(rows), 2 * np.cos(rows))
    close(gf.vmap(gf.grad(lambda x: fn(x).sum()))(rows), 2 * np.cos(rows))


def test_what_is_not_differentiated_needs_no_rule():
    from scipy.special import struve

    def fn(x):
        return gf.scan(lambda c, _: ((c[0] * x, struve(1.0, c[0])), None), (x, x), length=2)[0]

    close(gf.jvp(fn, (2.0,), (1.0,), has_aux=True), [8, 12, struve(1.0, 4.0)])
    with pytest.raises(gf.GradfuseError, match="no derivative for .*struve"):
        gf.jvp(fn, (2.0,), (1.0,))


def test_a_tie_is_right_in_reverse_and_warns_forward():
    def root(a):
        w, v = np.linalg.eigh(a + a.T)
        return v * np.sqrt(w) @ v.T

    near(gf.jacobian(root)(np.eye(2)), slopes(root, np.eye(2)))
    with pytest.warns(RuntimeWarning, match="repeated eigenvalue"):
        gf.jvp(root, (np.eye(2),), (np.ones((2, 2)),))


class Model:
    def __init__(self):
        self.scale, self.traces = 2.0, 0

    def loss(self, x):
        self.traces += 1
        return self.scale * np.sum(x**3) / 6


@pytest.mark.parametrize(
    "make",
    [
        lambda m: lambda x, f=gf.hessian(m.loss): np.diag(f(x)),  # noqa: B008
        lambda m: lambda x, f=gf.hvp(m.loss): f(x, np.ones(3)),  # noqa: B008
        lambda m: lambda x: gf.jvp(m.loss, (x,), (np.ones(3),))[1] * 2 * x / (x @ x),
        lambda m: lambda x: gf.vjp(m.loss, x)[1](2.0)[0] / x,
    ],
)
def test_compiles_once_and_follows_captured_values(make):
    model = Model()
    f = make(model)
    close([f(X), f(V)], [2 * X, 2 * V])
    assert model.traces == 1
    model.scale = 3.0
    close(f(X), 3 * X)


def test_decisions_take_each_path():
    def fn(x):
        return x**2 if x[0] > 0 else x**3

    jacobian = gf.jacobian(fn)
    for x, diagonal in (X, 2 * X), (-X, 3 * X**2):
        close([np.diag(jacobian(x)), gf.jvp(fn, (x,), (V,))[1] / V, gf.vjp(fn, x)[1](V)[0] / V], [diagonal] * 3)


@gf.hessian(argnums=1)
def decorated(scale, x):
    return scale * x @ x


def test_decorating_pickling_and_saving(tmp_path):
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    close(pickle.loads(pickle.dumps(gf.vmap(gf.hvp(scalar), (None, 0))))(X, np.eye(3)), gf.hessian(scalar)(X))
    value_of(decorated, 1.0, X).save(tmp_path / "second.py")
    close(gf.load(tmp_path / "second.py")(3.0, V), 6 * np.eye(3))
    assert "def value(p, v, t):" in value_of(gf.hvp(lambda p, t: tall(p, t).sum()), X, V, T).source


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: gf.jacobian(X), "a function is needed"),
        (lambda: gf.jacobian(tall)(3), "no float to differentiate"),
        (lambda: gf.jacobian(tall, 2)(X), "argnums=2"),
        (lambda: gf.jacobian(np.argmax)(X), "int64 values, which have no derivative"),
        (lambda: gf.hessian(scalar, has_aux=True)(X), "must return a pair"),
        (lambda: gf.hvp(scalar)(X), "a point and a vector"),
        (lambda: gf.hvp(scalar)(X, T), r"v must have shape \(3,\)"),
        (lambda: gf.hvp(tall)(X, V), "one real scalar"),
        (lambda: gf.jvp(tall, X, V), "tuples of one length"),
        (lambda: gf.jvp(tall, (X,), (1.0,)), r"tangents\[0\] must have shape"),
        (lambda: gf.jvp(tall, (X,), (1j * X,)), "is complex"),
        (lambda: gf.jvp(tall, (X,), (None,)), "not NoneType"),
        (lambda: gf.jvp(lambda p: p["a"], ({"a": X},), ({"b": X},)), "dict with the items"),
        (lambda: gf.jvp(np.prod, ([1, 2.0],), ([1, 0],)), "is for an int"),
        (lambda: gf.vjp(tall), "nothing to differentiate"),
    ],
)
def test_errors(call, message):
    with pytest.raises(gf.GradfuseError, match=message):
        call()
