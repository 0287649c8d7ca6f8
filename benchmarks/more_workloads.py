"""A second suite in the form of workloads.py, to show whether a speed-up is general.

python benchmarks/compare.py --suite benchmarks/more_workloads.py --systems gradfuse-native,jax-jit
"""

import numpy as np
from workloads import _cross_entropy, _logsumexp, _normal, _one_hot, for_loop


def _indices(seed, count, *shape):
    return np.random.default_rng(seed).integers(count, size=shape)


def factorisation(xp=np, loop=for_loop):
    """100,000 ratings of 2,000 items by 5,000 users, with 16 factors."""
    normal = _normal(20)

    def fn(p, user, item, rating):
        predicted = xp.sum(p[0][user] * p[1][item], axis=1)
        return xp.mean((predicted - rating) ** 2) + 1e-3 * (xp.sum(p[0] ** 2) + xp.sum(p[1] ** 2))

    factors = [normal(5000, 16, scale=0.3), normal(2000, 16, scale=0.3)]
    return fn, (factors, _indices(1, 5000, 100_000), _indices(2, 2000, 100_000), normal(100_000))


def softmax_regression(xp=np, loop=for_loop):
    """float32, 10,000 rows of 100 features in 20 classes."""
    normal = _normal(21, np.float32)

    def fn(w, x, labels):
        return _cross_entropy(xp, x @ w, labels)

    return fn, (normal(100, 20, scale=0.1), normal(10_000, 100), _one_hot(21, 10_000, 20))


def hmm(xp=np, loop=for_loop):
    """The forward algorithm in log space: 12 states, 500 steps."""
    normal = _normal(22)

    def fn(p, start, seen):
        moves = p["move"] - _logsumexp(xp, p["move"])

        def step(alpha, y):
            return _logsumexp(xp, xp.swapaxes(alpha[:, None] + moves, 0, 1))[:, 0] - 0.5 * (y - p["mean"]) ** 2

        return -xp.sum(_logsumexp(xp, loop(step, start, seen)))

    return fn, ({"move": normal(12, 12), "mean": normal(12)}, normal(12), normal(500))


def kalman(xp=np, loop=for_loop):
    """A filter's prediction errors: 4 states, 2 outputs, 200 steps."""
    normal = _normal(23)

    def fn(p, mean, eye, seen):
        a, h = p

        def step(state, y):
            m, cov, loss = state
            m, cov = a @ m, a @ cov @ a.T + 0.1 * eye
            gain = xp.linalg.solve(h @ cov @ h.T + eye[:2, :2], h @ cov).T
            error = y - h @ m
            return m + gain @ error, cov - gain @ h @ cov, loss + xp.sum(error * error)

        return loop(step, (mean, eye, mean[0] * 0), seen)[2]

    return fn, ([normal(4, 4, scale=0.3), normal(2, 4)], normal(4), np.eye(4), normal(200, 2))


def gru(xp=np, loop=for_loop):
    """float32, 100 steps, batch 32, 128 hidden units."""
    normal, n = _normal(24, np.float32), 128

    def fn(p, xs, h0):
        def step(h, x):
            given, kept = x @ p[0], h @ p[1]
            gates = 1.0 / (1.0 + xp.exp(-given[:, : 2 * n] - kept[:, : 2 * n]))
            new = xp.tanh(given[:, 2 * n :] + gates[:, :n] * kept[:, 2 * n :])
            return h + gates[:, n:] * (new - h)

        return xp.mean(loop(step, h0, xs) ** 2)

    return fn, ([normal(16, 3 * n, scale=0.2), normal(n, 3 * n, scale=0.08)], normal(100, 32, 16), normal(32, n))


def sinkhorn(xp=np, loop=for_loop):
    """30 scalings of the transport plan between two clouds of 300 points in the plane."""
    normal = _normal(25)

    def fn(x, y, ones, steps):
        cost = xp.sum((x[:, None, :] - y[None, :, :]) ** 2, axis=-1)
        kernel = xp.exp(-cost)
        u = loop(lambda u, _: 1.0 / (kernel @ (1.0 / (u @ kernel))), ones, steps)
        return xp.sum(u[:, None] * kernel * cost / (u @ kernel))

    return fn, (normal(300, 2), normal(300, 2), np.ones(300), np.zeros(30))


def denoising(xp=np, loop=for_loop):
    """Total variation of a 1,000 by 1,000 image."""
    normal = _normal(26)

    def fn(u, noisy):
        down, across = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        return xp.mean((u - noisy) ** 2) + xp.mean(xp.sqrt(down**2 + across**2 + 1e-3))

    return fn, (normal(1000, 1000), normal(1000, 1000))


def wave(xp=np, loop=for_loop):
    """A wave speed, through 400 leapfrog steps on 2,000 points with fixed ends."""
    normal = _normal(27)

    def fn(speed, u0, steps):
        def step(state, dt):
            old, u = state
            inner = 2 * u[1:-1] - old[1:-1] + dt * speed**2 * (u[2:] - 2 * u[1:-1] + u[:-2])
            return u, xp.concatenate([u[:1], inner, u[-1:]])

        return xp.mean(loop(step, (u0, u0), steps)[1] ** 2)

    return fn, (1 + normal(1998, scale=0.05), normal(2000), np.full(400, 0.2))


def gravity(xp=np, loop=for_loop):
    """20 bodies, 100 steps."""
    normal = _normal(28)

    def fn(velocity, position, steps):
        def step(state, dt):
            x, v = state
            d = x[None, :, :] - x[:, None, :]
            v = v + dt * xp.sum(d * (xp.sum(d * d, axis=-1, keepdims=True) + 0.5) ** -1.5, axis=1)
            return x + dt * v, v

        return xp.sum(loop(step, (position, velocity), steps)[0] ** 2)

    return fn, (normal(20, 3, scale=0.1), normal(20, 3), np.full(100, 0.005))


def batch_norm(xp=np, loop=for_loop):
    """float32, batch 1,024, three normalised layers of width 256."""
    normal = _normal(29, np.float32)

    def fn(weights, x):
        for w in weights:
            centred = x @ w - xp.mean(x @ w, axis=0)
            x = xp.tanh(centred / xp.sqrt(xp.mean(centred**2, axis=0) + 1e-5))
        return xp.mean((x - 0.5) ** 2)

    return fn, ([normal(256, 256, scale=0.06) for _ in range(3)], normal(1024, 256))


def contrastive(xp=np, loop=for_loop):
    """float32, the symmetric loss over 1,024 pairs of embeddings of width 64."""
    normal = _normal(30, np.float32)

    def fn(p):
        a, b = (x / xp.sqrt(xp.sum(x * x, axis=1, keepdims=True)) for x in p)
        scores = 10.0 * a @ b.T
        return xp.mean(_logsumexp(xp, scores)) + xp.mean(_logsumexp(xp, scores.T)) - 2 * xp.mean(xp.diag(scores))

    return fn, ([normal(1024, 64), normal(1024, 64)],)


def poisson(xp=np, loop=for_loop):
    """Poisson regression on 200,000 rows of 5 columns."""
    normal = _normal(31)

    def fn(w, x, counts):
        rate = x @ w
        return xp.mean(xp.exp(rate) - counts * rate)

    return fn, (normal(5, scale=0.2), normal(200_000, 5), _indices(3, 5, 200_000).astype(float))


WORKLOADS = {
    build.__name__: build
    for build in (
        factorisation, softmax_regression, hmm, kalman, gru, sinkhorn,
        denoising, wave, gravity, batch_norm, contrastive, poisson,
    )
}  # fmt: skip
