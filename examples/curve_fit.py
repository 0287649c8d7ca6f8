"""Fit a damped oscillation with `gf.jacobian`, and take standard errors from `gf.hessian`.

python examples/curve_fit.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import gradfuse as gf

TRUTH, NOISE = {"amplitude": 2.0, "decay": 0.3, "frequency": 2.5, "phase": 0.6}, 0.25


def model(p, t):
    amplitude, decay, frequency, phase = p
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase)


def residuals(p, t, y):
    return model(p, t) - y


def negative_log_likelihood(p, t, y, noise):
    return 0.5 * np.sum((residuals(p, t, y) / noise) ** 2)


def fit(t, y):
    """The parameters and their covariance."""
    p = least_squares(residuals, [1.0, 0.1, 2.3, 0.0], gf.jacobian(residuals), args=(t, y)).x
    noise = np.sqrt(np.sum(residuals(p, t, y) ** 2) / (len(t) - len(p)))
    return p, np.linalg.inv(gf.hessian(negative_log_likelihood)(p, t, y, noise))


def main(path="curve_fit.png"):
    t = np.linspace(0, 8, 60)
    y = model(list(TRUTH.values()), t) + NOISE * np.random.default_rng(0).standard_normal(len(t))
    p, covariance = fit(t, y)
    errors = np.sqrt(np.diag(covariance))
    lines = [f"{name} {value:.3f} ± {error:.3f} (true {TRUTH[name]})" for name, value, error in zip(TRUTH, p, errors)]
    print("\n".join(lines))

    # The curve's own error, to first order in the parameters.
    grid = np.linspace(0, 8, 400)
    curve, slopes = model(p, grid), gf.jacobian(model)(p, grid)
    band = 1.96 * np.sqrt(np.sum(slopes @ covariance * slopes, axis=1))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(t, y, ".", color="0.25", label="simulated data")
    axes.plot(grid, curve, label="fit")
    axes.fill_between(grid, curve - band, curve + band, alpha=0.25, label="95% band of the curve")
    axes.text(0.98, 0.97, "\n".join(lines), transform=axes.transAxes, ha="right", va="top", fontsize=9)
    axes.set(xlabel="time", ylabel="displacement")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
    return p, errors


if __name__ == "__main__":
    main(*sys.argv[1:])
