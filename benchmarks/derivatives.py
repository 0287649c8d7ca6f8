"""A Jacobian, a Hessian, a Hessian-vector product and per-sample gradients, beside `jax.jit`.

    python benchmarks/derivatives.py [--backends numpy,native] [--rounds 7]

Every result is first held against JAX's. A figure is the best mean of interleaved rounds. JAX gets its arguments as its
own arrays and keeps its results as such, and for the Jacobian it uses forward mode, the faster of its two.
"""

import argparse
import statistics
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np

import gradfuse as gf

jax.config.update("jax_enable_x64", True)

ROUND_SECONDS = 0.1
WIDTHS, BATCH = (64, 128, 10), 128


def jacobian(xp, rng):
    """The residuals of two peaks on a decaying background: 1,000 by 8."""

    def residuals(p, t, y):
        peaks = p[2] * xp.exp(-(((t - p[3]) / p[4]) ** 2)) + p[5] * xp.exp(-(((t - p[6]) / p[7]) ** 2))
        return p[0] * xp.exp(-p[1] * t) + peaks - y

    args = np.array([9.0, 0.1, 10.0, 7.0, 2.0, 7.0, 18.0, 1.5]), np.linspace(0, 25, 1000), rng.standard_normal(1000)
    return residuals, args


def hessian(xp, rng):
    """The loss of a logistic regression on 200 rows: 50 by 50."""

    def loss(w, x, y):
        z = x @ w
        return xp.mean(xp.log1p(xp.exp(z)) - y * z) + 0.01 * xp.sum(w**2)

    return loss, (0.1 * rng.standard_normal(50), rng.standard_normal((200, 50)), 1.0 * rng.integers(2, size=200))


def mlp(xp, rng):
    """Cross-entropy of a float32 MLP, on one sample or a batch."""

    def loss(params, x, targets):
        w1, b1, w2, b2 = params
        logits = xp.tanh(x @ w1 + b1) @ w2 + b2
        logits = logits - logits.max(axis=-1, keepdims=True)
        return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=-1)) - xp.sum(logits * targets, axis=-1))

    shapes = WIDTHS[:2], WIDTHS[1], WIDTHS[1:], WIDTHS[2]
    params = [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]
    targets = np.eye(WIDTHS[2], dtype=np.float32)[rng.integers(WIDTHS[2], size=BATCH)]
    return loss, (params, rng.standard_normal((BATCH, WIDTHS[0]), np.float32), targets)


def mlp_and_direction(xp, rng):
    loss, (params, *data) = mlp(xp, rng)
    return loss, (params, [rng.standard_normal(p.shape, np.float32) for p in params], *data)


def jax_hvp(loss):
    return lambda params, v, *data: jax.jvp(lambda p: jax.grad(loss)(p, *data), (params,), (v,))[1]


def per_sample(library):
    return lambda loss: library.vmap(library.grad(loss), (None, 0, 0))


CASES = {
    "jacobian": (jacobian, gf.jacobian, jax.jacfwd),
    "hessian": (hessian, gf.hessian, jax.hessian),
    "mlp hvp": (mlp_and_direction, gf.hvp, jax_hvp),
    "per-sample": (mlp, per_sample(gf), per_sample(jax)),
}


def calls(build, ours, theirs, backends):
    """A call for each system, after a check of its result."""
    fn, args = build(jnp, np.random.default_rng(0))
    jitted, arrays = jax.jit(theirs(fn)), jax.tree.map(jnp.asarray, args)
    found = {"jax": lambda: jax.block_until_ready(jitted(*arrays))}
    expected = jax.tree.leaves(found["jax"]())
    fn, args = build(np, np.random.default_rng(0))
    for backend in backends:
        compiled = gf.compile(ours(fn), *args, argnums=None, backend=backend)
        found[backend] = lambda compiled=compiled: compiled(*args)
        for result, wanted in zip(jax.tree.leaves(compiled(*args)), map(np.asarray, expected), strict=True):
            bound = 1000 * np.finfo(wanted.dtype).eps * np.abs(wanted).max()
            np.testing.assert_allclose(result, wanted, rtol=0, atol=bound, strict=True)
    return found


def best_seconds(systems, rounds):
    best = dict.fromkeys(systems, np.inf)
    for _ in range(rounds):
        for name, call in systems.items():
            time.sleep(ROUND_SECONDS)  # so that the last system's threads have stopped spinning
            number = 1 + int(ROUND_SECONDS / min(timeit.repeat(call, number=1, repeat=3)))
            best[name] = min(best[name], timeit.timeit(call, number=number) / number)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", default="numpy,native")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    backends = given.backends.split(",")
    ratios = {backend: [] for backend in backends}
    print(f"{'':16}{'jax.jit':>12}" + "".join(f"{backend:>12}{'speed-up':>10}" for backend in backends))
    for name, case in CASES.items():
        best = best_seconds(calls(*case, backends), given.rounds)
        line = f"{name:16}{1e6 * best['jax']:9.1f} us"
        for backend in backends:
            ratios[backend].append(best["jax"] / best[backend])
            line += f"{1e6 * best[backend]:9.1f} us{ratios[backend][-1]:9.2f}x"
        print(line)
    print(f"{'geometric mean':28}" + "".join(f"{statistics.geometric_mean(ratios[b]):21.2f}x" for b in backends))


if __name__ == "__main__":
    main()
