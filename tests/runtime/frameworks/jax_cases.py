"""`gf.to_jax`, against JAX's own checks and its own derivatives. test_frameworks.py runs this file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from framework_models import by_shape, checked_root, nested, pendulum, spectrum
from jax.test_util import check_grads

import gradfuse as gf

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)
PARAMS, X = {"w": jnp.array(RNG.normal(size=(3, 2))), "b": jnp.array(RNG.normal(size=2))}, RNG.normal(size=(5, 4, 3))


def in_jax(params, x, scale):
    hidden = jnp.tanh(x @ params["w"] + params["b"]) * scale
    return {"loss": jnp.sum(hidden**2), "best": jnp.argmax(hidden), "rows": [hidden.sum(1)]}


def assert_same(found, expected, rtol=1e-10):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol, strict=True), found, expected)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_check_grads(backend):
    op, args = gf.to_jax(pendulum, backend=backend), (jnp.array([0.5, -0.3]), jnp.array(0.3))
    assert_same(jax.jit(op)(*args), pendulum(*map(np.asarray, args)))
    check_grads(jax.jit(op), args, order=2 if backend == "numpy" else 1)


def test_complex_gradients_follow_jax():
    check_grads(gf.to_jax(spectrum), (jnp.array([1 + 2j, 0.5 - 1j, 2j]),), order=1)


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 1))),
    "grad of vmap": lambda f: jax.jit(jax.grad(lambda p, x: jax.vmap(f, (None, 0))(p, x).sum())),
    "hessian": jax.hessian,
    "scan": lambda f: jax.grad(lambda p, x: jax.lax.scan(lambda total, row: (total + f(p, row), None), 0.0, x)[0]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "transposed batch": lambda f: (
        lambda p, x: jax.linear_transpose(jax.vmap(jax.linearize(lambda x: f(p, x), x[0])[1]), x)(jnp.ones(5))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    found = [TRANSFORMS[name](lambda p, x, f=f: f(p, x, 2.0)["loss"])(PARAMS, X) for f in (gf.to_jax(nested), in_jax)]
    assert_same(*found)


@pytest.mark.parametrize("wide", [True, False])
def test_dtypes_are_those_that_jax_would_give(wide):
    with jax.enable_x64(wide):
        params, x = jax.tree.map(jnp.float32, (PARAMS, X[0]))
        assert_same(jax.jit(gf.to_jax(nested))(params, x, scale=0.5), in_jax(params, x, 0.5), 1e-5)
        assert jax.jit(gf.to_jax(lambda x: x * np.arange(3.0)))(x).dtype == (np.float64 if wide else np.float32)


def test_arguments_are_not_copied(monkeypatch):
    from gradfuse.runtime.frameworks import flat

    seen, run, x = [], flat.Flat.__call__, jnp.ones(100_000)
    monkeypatch.setattr(flat.Flat, "__call__", lambda self, a: seen.append(a[0].ctypes.data) or run(self, a))
    for op in gf.to_jax(np.tanh), jax.jit(gf.to_jax(np.tanh)):
        op(x).block_until_ready()
    assert seen == [x.unsafe_buffer_pointer()] * 2


def test_decisions_and_captured_values_are_followed():
    config = {"rate": 1.0}
    slope = jax.jit(jax.grad(gf.to_jax(lambda x: config["rate"] * by_shape(x))))
    for first, config["rate"], expected in (1.0, 1.0, [3, 12, 0]), (-1.0, 2.0, [6, 24, 54]):
        assert slope(jnp.array([first, 2.0, 3.0])).tolist() == expected


def test_errors():
    with pytest.raises(Exception, match="must not be negative"):
        jax.jit(gf.to_jax(checked_root))(-jnp.ones(2)).block_until_ready()
    with pytest.raises(gf.GradfuseError, match="size of this result depends on values"):
        jax.jit(gf.to_jax(lambda x: x[x > 0]))(jnp.ones(2))
    with pytest.raises(gf.GradfuseError, match="float16"):
        gf.to_jax(np.sin)(jnp.ones(2, jnp.float16))
