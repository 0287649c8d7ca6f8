"""The models of `solvers.py` as a JAX user would write them, with Diffrax and Optimistix."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jax import lax
from jax.scipy import special

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _solve(rates, solver, times, start, rtol, atol, end=None):
    control, saved = diffrax.PIDController(rtol, atol), diffrax.SaveAt(ts=times)
    term, end = diffrax.ODETerm(lambda t, y, _: jnp.stack(rates(t, y))), end or times[-1]
    return diffrax.diffeqsolve(term, solver, 0.0, end, None, start, saveat=saved, stepsize_controller=control).ys


def epidemic(p, cases):
    def seir(t, y):
        infected = p[0] * (1 - 0.4 * special.expit(t - 40)) * y[0] * y[2]
        return -infected, infected - p[1] * y[1], p[1] * y[1] - p[2] * y[2], p[2] * y[2]

    start = jnp.array([1 - p[3], p[3], 0, 0])
    return jnp.sum(
        (_solve(seir, diffrax.Tsit5(), np.arange(0.0, 120, 2), start, 1e-8, 1e-10, 120.0)[:, 2] - cases) ** 2
    )


def kinetics(log_k, observed):
    k1, k2, k3 = jnp.exp(log_k)

    def rates(t, y):
        return -k1 * y[0] + k3 * y[1] * y[2], k1 * y[0] - k2 * y[1] ** 2 - k3 * y[1] * y[2], k2 * y[1] ** 2

    path = _solve(rates, diffrax.Kvaerno5(), np.logspace(-2, 3, 20), jnp.array([1.0, 0, 0]), 1e-8, 1e-12)
    return jnp.sum((path[:, 0] - observed) ** 2)


def dosing(p, measured):
    def body(t, y):
        return -p[0] * y[0], p[0] * y[0] - p[1] * y[1] / (p[2] + y[1])

    def dose(state, levels):
        path = _solve(body, diffrax.Tsit5(), np.linspace(0, 12, 7), state + jnp.array([10.0, 0]), 1e-9, 1e-11)
        return path[-1], jnp.sum((path[:, 1] - levels) ** 2)

    return jnp.sum(lax.scan(dose, jnp.zeros(2), measured)[1])


def smile(p, quoted):
    strikes = np.linspace(80, 125, 300)

    def call(strike, volatility):
        d = jnp.log(100 / strike) / volatility + volatility / 2
        return 100 * special.ndtr(d) - strike * special.ndtr(d - volatility)

    def implied(strike, price):
        return optimistix.root_find(lambda v, _: call(strike, v) - price, optimistix.Newton(1e-12, 1e-12), 0.3).value

    prices = p[0] * call(strikes, p[1]) + (1 - p[0]) * call(strikes, p[2])
    return jnp.sum((jax.vmap(implied)(strikes, prices) - quoted) ** 2)


def market(tax, base):
    cross = 0.02 * np.random.default_rng(1).random((40, 40)) - np.eye(40)

    def excess(log_price, _):
        return base * jnp.exp(cross @ (log_price + jnp.log1p(tax))) - 1 - 0.5 * log_price

    log_price = optimistix.root_find(excess, optimistix.Newton(1e-12, 1e-12), jnp.zeros(40)).value
    return jnp.sum(tax * jnp.exp(log_price) * (1 + 0.5 * log_price))


def supernovae(p, redshifts, moduli):
    nodes, weights = np.polynomial.legendre.leggauss(21)
    a = 1 + redshifts[:, None] * (nodes + 1) / 2
    comoving = redshifts / 2 * (lax.rsqrt(p[1] * a**3 + (1 - p[1]) * a ** (3 + 3 * p[2])) @ weights)
    return jnp.sum((5 * jnp.log10((1 + redshifts) * comoving * 3e5 / p[0]) + 25 - moduli) ** 2)


def aquifer(log_k, recharge, heads, side=64):
    down, across = jnp.split(jnp.exp(log_k), 2)

    def stiffness(head):
        head = head.reshape(side, side)
        a = down.reshape(side + 1, side) * jnp.diff(head, axis=0, prepend=0, append=0)
        b = across.reshape(side, side + 1) * jnp.diff(head, axis=1, prepend=0, append=0)
        return -(jnp.diff(a, axis=0) + jnp.diff(b, axis=1)).ravel()

    return jnp.sum((jax.scipy.sparse.linalg.cg(stiffness, recharge, tol=1e-11)[0][::37] - heads[::37]) ** 2)


def tuning(log_penalty, x, y):
    def training(w, _):
        return jnp.mean(jnp.logaddexp(0, -y[:400] * (x[:400] @ w))) + 0.5 * jnp.sum(jnp.exp(log_penalty) * w**2)

    w = optimistix.minimise(training, optimistix.BFGS(1e-8, 1e-8), jnp.zeros(20)).value
    return jnp.mean(jnp.logaddexp(0, -y[400:] * (x[400:] @ w)))
