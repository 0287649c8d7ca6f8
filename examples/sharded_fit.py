"""Fit a logistic regression with SciPy's L-BFGS, on rows that are made on Dask workers and never leave them."""

import dask
import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

from gradfuse.distributed import sharded_value_and_grad

ROWS = [30_000, 25_000, 40_000, 5_000]  # in each shard
TRUE_WEIGHTS = np.linspace(-1.0, 1.0, 20)


def make_shard(seed, rows):
    """Stands in for reading a file. It is seeded, so a shard that is lost comes back the same."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, len(TRUE_WEIGHTS))) * np.linspace(0.5, 2.0, len(TRUE_WEIGHTS))
    y = rng.random(rows) < 1 / (1 + np.exp(-x @ TRUE_WEIGHTS))
    return x, y


def loss(w, x, y):
    """One shard's part of the mean over all rows."""
    z = x @ w
    return np.sum(np.logaddexp(0, z) - y * z) / sum(ROWS)


def main(client=None):
    shards = [dask.delayed(make_shard)(seed, rows) for seed, rows in enumerate(ROWS)]
    with sharded_value_and_grad(loss, shards, client) as f, tqdm(desc="L-BFGS", unit="step") as bar:

        def show(intermediate_result):
            bar.set_postfix(loss=f"{intermediate_result.fun:.6f}", refresh=False)
            bar.update()

        fit = minimize(f, np.zeros(len(TRUE_WEIGHTS)), jac=True, method="L-BFGS-B", callback=show)
    error = np.abs(fit.x - TRUE_WEIGHTS).max()
    print(f"loss {fit.fun:.6f} after {fit.nit} steps; every weight is within {error:.3f} of the true one")
    return fit.success and error < 0.1


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
