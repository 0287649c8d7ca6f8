"""Fit an epidemic model to weekly case counts, with standard errors from the Hessian. The counts are synthetic.

python examples/epidemic.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import gradfuse as gf

PARAMETERS = {  # the value that made the data, and the first guess
    "contact rate": (0.45, 0.4),  # infections a day from one case
    "first cases": (20.0, 50.0),
    "lockdown day": (45.0, 52.0),
    "contacts kept": (0.3, 0.4),  # the share that the lockdown leaves
}
TRUTH, GUESS = np.array(list(PARAMETERS.values())).T
PEOPLE, LATENT, INFECTIOUS, REPORTED = 1e6, 4.0, 5.0, 0.1
DAYS = np.arange(0.0, 141.0, 7.0)


def weekly_cases(log_params):
    contact, first, lockdown, kept = np.exp(log_params)

    def rates(day, state):
        susceptible, exposed, infectious, _ = state
        infections = contact * susceptible * infectious / PEOPLE
        if day > lockdown:
            infections *= kept
        onsets = exposed / LATENT
        return [-infections, infections - onsets, onsets - infectious / INFECTIOUS, onsets]

    solution = solve_ivp(rates, (0, DAYS[-1]), [PEOPLE - first, 0, first, 0], t_eval=DAYS, rtol=1e-8, atol=1e-8)
    if not solution.success:
        raise RuntimeError(solution.message)
    return REPORTED * np.diff(solution.y[3])


def deviance(log_params, counts):
    """The negative Poisson log-likelihood, less a constant."""
    expected = weekly_cases(log_params)
    return np.sum(expected - counts - counts * np.log(expected / np.maximum(counts, 1)))


def main(path="epidemic.png"):
    counts = np.random.default_rng(0).poisson(weekly_cases(np.log(TRUTH))).astype(float)
    fit = minimize(gf.value_and_grad(deviance), np.log(GUESS), (counts,), "L-BFGS-B", jac=True, bounds=[(-3, 5)] * 4)
    covariance = np.linalg.inv(gf.hessian(deviance)(fit.x, counts))
    fitted = np.exp(fit.x)
    errors = fitted * np.sqrt(np.diag(covariance))
    rows = zip(PARAMETERS, fitted, errors, TRUTH)
    lines = [f"{name} {value:.3g} ± {error:.2g} (true {true:g})" for name, value, error, true in rows]
    print(*lines, f"{fit.nfev} gradients", sep="\n")

    curve, slopes = weekly_cases(fit.x), gf.jacobian(weekly_cases)(fit.x)
    band = 1.96 * np.sqrt(np.sum(slopes @ covariance * slopes, axis=1))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(DAYS[1:], curve - band, curve + band, color="C0", alpha=0.25, linewidth=0, label="95% band")
    axes.plot(DAYS[1:], curve, color="C0", label="fitted")
    axes.plot(DAYS[1:], counts, "o", color="0.25", markersize=4, label="synthetic counts")
    axes.axvline(fitted[2], color="C1", linestyle=":", label="fitted lockdown")
    axes.text(0.98, 0.97, "\n".join(lines), transform=axes.transAxes, ha="right", va="top", fontsize=9)
    axes.set(xlabel="day", ylabel="cases reported in the week", ylim=(0, None))
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)
    return fitted, errors


if __name__ == "__main__":
    main(*sys.argv[1:2])
