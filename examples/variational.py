"""Fit a Gaussian to the posterior of a regression by stochastic gradients, and hold it against the exact one."""

import numpy as np
from scipy import stats

import gradfuse as gf
from gradfuse import optim

NOISE, PRIOR, SAMPLES, STEPS = 0.5, 2.0, 16, 4000


class Posterior:
    """A Gaussian, by its mean and the Cholesky factor of its covariance."""

    def __init__(self, size):
        self.mean, self.log_diagonal, self.below = np.zeros(size), np.zeros(size), np.zeros((size, size))

    @property
    def factor(self):
        return np.tril(self.below, -1) + np.diag(np.exp(self.log_diagonal))

    def negative_elbo(self, x, y, rng):
        weights = self.mean + rng.standard_normal((SAMPLES, len(self.mean))) @ self.factor.T
        joint = stats.norm.logpdf(y, weights @ x.T, NOISE).sum(1) + stats.norm.logpdf(weights, 0, PRIOR).sum(1)
        return -joint.mean() - self.log_diagonal.sum()


def main():
    rng = np.random.default_rng(0)
    x = np.vander(rng.uniform(-1, 1.5, 60), 3)
    y = rng.normal(x @ [1.0, -2.0, 0.5], NOISE)

    posterior, adam = Posterior(3), optim.adam(lambda step: 0.05 * 0.9985**step)
    state, slope = adam.init(posterior), gf.grad(Posterior.negative_elbo)
    for _ in range(STEPS):
        posterior, state = adam.update(posterior, slope(posterior, x, y, rng), state)

    covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.eye(3) / PRIOR**2)
    fitted, exact = (
        (posterior.mean, posterior.factor @ posterior.factor.T),
        (covariance @ x.T @ y / NOISE**2, covariance),
    )
    for name, (mean, spread) in ("fitted", fitted), ("exact", exact):
        print(f"{name:7} mean {np.round(mean, 3)}  standard deviations {np.round(np.sqrt(np.diag(spread)), 3)}")
    return fitted, exact


if __name__ == "__main__":
    main()
