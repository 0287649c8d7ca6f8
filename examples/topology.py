"""Find the stiffest beam that half the material can make, on 10,800 finite elements and `scipy.sparse`.

python examples/topology.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import spsolve

import gradfuse as gf

VOLUME, PENALTY, VOID, POISSON = 0.5, 3, 1e-6, 0.3
CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def element_stiffness():
    """Of a unit square in plane stress, by Gauss's rule."""
    material = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    signs, total = 2 * CORNERS - 1, np.zeros((8, 8))
    for point in signs / np.sqrt(3):
        by_x, by_y = (signs * (1 + signs * point)[:, ::-1] / 2).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = by_x, by_y, by_y, by_x
        total += strain.T @ material @ strain / 4
    return total


def half_beam(width, height):
    """The right half of a beam that rests on its ends and is loaded in the middle: its density, and its compliance."""
    nodes = np.arange((width + 1) * (height + 1)).reshape(width + 1, height + 1)
    corners = np.stack([nodes[i : i + width, j : j + height].ravel() for i, j in CORNERS], axis=1)
    freedoms = (2 * corners[:, :, None] + [0, 1]).reshape(-1, 8)
    rows, columns = np.repeat(freedoms, 8, axis=1).ravel(), np.tile(freedoms, 8).ravel()
    free = np.setdiff1d(np.arange(2 * nodes.size), [*2 * nodes[0], 2 * nodes[-1, 0] + 1])
    load = np.where(free == 2 * nodes[0, -1] + 1, -1.0, 0.0)
    element = element_stiffness()

    def density(design):
        """Smoothing rules out chequerboards."""
        return ndimage.gaussian_filter(design, max(height / 50, 0.7))

    def compliance(design):
        modulus = VOID + density(design).ravel() ** PENALTY
        values = (modulus[:, None, None] * element).ravel()
        stiffness = sparse.coo_array((values, (rows, columns))).tocsc()
        return load @ spsolve(stiffness[free, :][:, free], load)

    return density, compliance


def improved(design, gradient):
    """The optimality criterion: material goes where it stiffens most, at the price that keeps the volume."""

    def at(log_price):
        wanted = design * np.sqrt(np.maximum(-gradient, 0) / np.exp(log_price))
        return np.clip(wanted, np.maximum(design - 0.2, 1e-3), np.minimum(design + 0.2, 1))

    return at(brentq(lambda log_price: at(log_price).mean() - VOLUME, -40, 40))


def main(path="topology.png", width=180, height=60, steps=80):
    density, compliance = half_beam(width, height)
    design, history = np.full((width, height), VOLUME), []
    f = gf.compile(compliance, design)
    for _ in range(steps):
        value, gradient = f.value_and_grad(design)
        design = improved(design, gradient)
        history.append(value)
    title = f"{design.size:,} elements: compliance {history[0]:.0f} to {history[-1]:.0f} in {steps} steps"
    print(title)

    figure, half = Figure(figsize=(9, 1.9), layout="constrained"), density(design).T
    axes = figure.subplots()
    axes.imshow(np.hstack([half[:, ::-1], half]), cmap="gray_r", origin="lower", vmin=0, vmax=1)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()
    figure.savefig(path, dpi=110)
    return design, history


if __name__ == "__main__":
    main(*sys.argv[1:])
