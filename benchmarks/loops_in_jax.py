"""The models of loops.py as a JAX user would rewrite them: scans, selects and vectorised loops.

Each takes the model's own arguments. Loops of unknown length get a fixed one that is just long enough.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)


def garch(p, returns):
    _, variance = lax.scan(lambda v, r: (p[0] + p[1] * r**2 + p[2] * v,) * 2, 1.0, returns[:-1])
    return 0.5 * jnp.sum(jnp.log(variance) + returns[1:] ** 2 / variance) / len(returns)


def snowmelt(p, rain, temperature, observed):
    def day(state, weather):
        (snow, soil, store), (fall, warmth) = state, weather
        snow, soil = snow + jnp.where(warmth < 0, fall, 0), soil + jnp.where(warmth < 0, 0, fall)
        melt = jnp.where((warmth > p[0]) & (snow > 0), jnp.minimum(snow, p[1] * (warmth - p[0])), 0)
        store += jnp.maximum(soil + melt - p[2], 0)
        return (snow - melt, 0.97 * jnp.minimum(soil + melt, p[2]), store - p[3] * store), p[3] * store

    return jnp.mean((lax.scan(day, (0.0, 10.0, 1.0), (rain, temperature))[1] - observed) ** 2)


def robust_fit(p, x, y):
    r, s = jnp.abs(y - p[0] * x - p[1]), p[2]
    return jnp.mean(jnp.where(r <= s, 0.5 * r * r, jnp.where(r <= 4 * s, s * (r - 0.5 * s), 3.5 * s**2)))


def soft_spheres(x, reach):
    r2 = sum((column[:, None] - column) ** 2 for column in x.T)
    near = jnp.triu(r2 <= reach**2, 1)
    overlap = 1 - jnp.sqrt(jnp.where(near, r2, reach**2 / 4)) / reach
    return jnp.sum(jnp.where(near, overlap**2 * jnp.sqrt(overlap), 0))


def relaxation(source, target):
    def row(above, rest):
        here, below, heat = rest
        known = above[1:-1] + below[1:-1] + here[2:] + heat[1:-1]
        return (jnp.pad(lax.scan(lambda left, k: (0.25 * (left + k),) * 2, 0.0, known)[1], 1),) * 2

    def sweep(u, _):
        return u.at[1:-1].set(lax.scan(row, u[0], (u[1:-1], u[2:], source[1:-1]))[1]), None

    return jnp.sum((lax.scan(sweep, jnp.zeros_like(source), length=30)[0] - target) ** 2)


def factorisation(a):
    rows = jnp.arange(len(a))

    def column(low, j):
        rest = a[:, j] - low @ low[j]
        return low.at[:, j].set(jnp.where(rows >= j, rest / jnp.sqrt(rest[j]), 0)), None

    low = lax.scan(column, jnp.zeros_like(a), rows)[0]
    return jnp.sum(jnp.log(jnp.diag(low))) + jnp.sum(low[-1])


def orbit(p, times, observed):
    anomaly = mean = 2 * jnp.pi * times / p[0]
    for _ in range(6):
        anomaly -= (anomaly - p[1] * jnp.sin(anomaly) - mean) / (1 - p[1] * jnp.cos(anomaly))
    return jnp.mean((p[2] * (jnp.cos(anomaly) - p[1]) - observed) ** 2)


def flight(p, dt=1e-4):
    def step(state, _):
        x, y, vx, vy = state
        v = jnp.hypot(vx, vy)
        vx, vy = vx - dt * p[2] * v * vx, vy - dt * (9.81 + p[2] * v * vy)
        return (x + dt * vx, y + dt * vy, vx, vy), (x, y)

    xs, ys = lax.scan(step, (0.0, 1.0, p[0] * jnp.cos(p[1]), p[0] * jnp.sin(p[1])), length=36_000)[1]
    k = jnp.argmax(ys <= 0)
    return (xs[k - 1] + (xs[k] - xs[k - 1]) * ys[k - 1] / (ys[k - 1] - ys[k]) - 50.0) ** 2 + jnp.max(ys)


def time_warp(a, b):
    def row(above, value):
        def cell(left, known):
            return (known[0] + jnp.minimum(left, known[1]),) * 2

        cells = lax.scan(cell, 1e300, ((value - b) ** 2, jnp.minimum(above[1:], above[:-1])))[1]
        return jnp.concatenate([jnp.array([1e300]), cells]), None

    return lax.scan(row, jnp.full(len(b) + 1, 1e300).at[0].set(0.0), a)[0][-1]


def gappy_filter(a, h, series):
    def step(state, y):
        mean, cov = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(4)
        seen, ch = ~jnp.isnan(y), cov @ h
        s, miss = h @ ch + 0.5, jnp.nan_to_num(y) - h @ mean
        return (mean + seen * ch * (miss / s), cov - seen * jnp.outer(ch, ch) / s), seen * (jnp.log(s) + miss**2 / s)

    return jnp.mean(lax.scan(step, (jnp.zeros(4), jnp.eye(4)), series)[1])


def american_put(p, steps=2_000):
    up, discount = jnp.exp(p[3] / np.sqrt(steps)), jnp.exp(-p[2] / steps)
    q = (1 / discount - 1 / up) / (up - 1 / up)
    prices = p[0] * up ** (2.0 * jnp.arange(steps + 1) - steps)

    def step(state, _):
        prices, values = state[0] * up, state[1]
        return (prices, jnp.maximum(discount * (q * jnp.roll(values, -1) + (1 - q) * values), p[1] - prices)), None

    return lax.scan(step, (prices, jnp.maximum(p[1] - prices, 0.0)), length=steps)[0][1][0]


def home_battery(p, sun, load, price):
    def hour(charge, surplus):
        drawn = jnp.minimum(jnp.minimum(-surplus, p[1]), charge)
        filled = jnp.minimum(p[0], charge + 0.92 * jnp.minimum(surplus, p[1]))
        return jnp.where(surplus >= 0, filled, charge - drawn), jnp.where(surplus >= 0, 0, -surplus - drawn)

    return jnp.mean(lax.scan(hour, 0.0, p[2] * sun - load)[1] * price) + 0.004 * p[0] + 0.01 * p[2]
