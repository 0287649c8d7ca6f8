"""Hamiltonian Monte Carlo on a curved density, driven by a saved module that needs only NumPy.

python examples/hmc.py [PLOT.png]
"""

import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gradfuse as gf

BEND, WIDTH = 0.5, 0.5
STEP, LEAPS = 0.15, 12


def energy(q):
    """x is standard normal, and y is normal about a parabola in x."""
    x, y = q
    return 0.5 * x**2 + 0.5 * ((y - BEND * x**2) / WIDTH) ** 2


def saved_module(folder):
    """Save the energy and its gradient, and import the file as any other program would."""
    path = Path(folder) / "energy_grad.py"
    gf.compile(energy, np.zeros(2)).save(path)
    found = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def sample(value_and_grad, q, count, rng):
    """The chain, and the share of proposals that it accepted."""
    chain, accepted = np.empty((count, len(q))), 0
    value, slope = value_and_grad(q)
    for i in range(count):
        momentum, step = rng.standard_normal(len(q)), STEP * rng.uniform(0.7, 1.3)
        before, new_q, new_slope = value + momentum @ momentum / 2, q, slope
        for _ in range(LEAPS):
            momentum = momentum - step / 2 * new_slope
            new_q = new_q + step * momentum
            new_value, new_slope = value_and_grad(new_q)
            momentum = momentum - step / 2 * new_slope
        if np.log(rng.uniform()) < before - new_value - momentum @ momentum / 2:
            q, value, slope, accepted = new_q, new_value, new_slope, accepted + 1
        chain[i] = q
    return chain, accepted / count


def main(path="hmc.png"):
    with tempfile.TemporaryDirectory() as folder:
        module = saved_module(folder)
    chain, rate = sample(module.value_and_grad, np.zeros(2), 3000, np.random.default_rng(0))
    print(f"accepted {rate:.0%}; mean {chain.mean(axis=0).round(2)}, exactly [0, {BEND}]")

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    joint, marginal = figure.subplots(1, 2)
    x, y = np.meshgrid(np.linspace(-4, 4, 200), np.linspace(-2, 7, 200))
    joint.plot(*chain.T, ".", markersize=2, alpha=0.4)
    joint.contour(x, y, energy((x, y)), [0.5, 2, 4.5], colors="0.25", linewidths=0.8)
    joint.set(xlabel="x", ylabel="y", title="Samples on the density's contours")
    marginal.hist(chain[:, 0], 40, density=True, alpha=0.6, label="samples")
    marginal.plot(x[0], np.exp(-(x[0] ** 2) / 2) / np.sqrt(2 * np.pi), color="0.25", label="exact")
    marginal.set(xlabel="x", ylabel="density", title="The marginal of x")
    marginal.legend(frameon=False)
    figure.savefig(path, dpi=110)
    return chain, rate


if __name__ == "__main__":
    main(*sys.argv[1:])
