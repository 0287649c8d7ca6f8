"""Calibrate a catchment model (snow, soil, routing) with SciPy. The weather and the gauged flow are synthetic.

python examples/catchment.py [PLOT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import gradfuse as gf

PARAMETERS = {  # the value that made the data, and the bounds of the search
    "melt rate": (3.0, 1.0, 8.0),  # mm a day for each degree above freezing
    "capacity": (180.0, 50.0, 400.0),  # mm that the soil holds
    "shape": (2.0, 1.0, 5.0),  # how sharply runoff rises as the soil fills
    "percolation": (1.2, 0.1, 4.0),  # mm a day
    "quick rate": (0.25, 0.05, 0.6),  # the share of each store that drains in a day
    "slow rate": (0.02, 0.005, 0.1),
}
TRUTH, LOW, HIGH = np.array(list(PARAMETERS.values())).T
YEAR, NOISE = 365, 0.1


def simulate(params, rain, temperature):
    """The river's flow on each day, in mm."""
    melt_rate, capacity, shape, percolation, quick_rate, slow_rate = params
    snow, soil, quick, slow = 0.0, 0.5 * capacity, 0.0, 20.0
    flow = []
    for day in range(len(rain)):
        if temperature[day] < 0:
            snow += rain[day]
            water = 0.0
        else:
            melt = min(snow, melt_rate * temperature[day])
            snow -= melt
            water = rain[day] + melt

        runoff = water * (soil / capacity) ** shape
        soil += water - runoff
        if soil > capacity:
            runoff += soil - capacity
            soil = capacity
        if temperature[day] > 0:
            soil -= 0.2 * temperature[day] * soil / capacity  # evaporation

        quick += runoff
        down = min(quick, percolation)
        quick, slow = quick - down, slow + down
        flow.append(quick_rate * quick + slow_rate * slow)
        quick, slow = (1 - quick_rate) * quick, (1 - slow_rate) * slow
    return np.array(flow)


def misfit(scaled, rain, temperature, gauged):
    """The mean squared error of the log flow, after a year in which the stores settle. `scaled` is from 0 to 1."""
    flow = simulate(LOW + scaled * (HIGH - LOW), rain, temperature)
    return np.mean(np.log(flow[YEAR:] / gauged[YEAR:]) ** 2)


def synthetic_record(years):
    rng, days = np.random.default_rng(0), np.arange(years * YEAR)
    temperature = 5 - 11 * np.cos(2 * np.pi * days / YEAR) + rng.normal(0, 3, len(days))
    rain = rng.exponential(7, len(days)) * (rng.random(len(days)) < 0.4)
    return rain, temperature, simulate(TRUTH, rain, temperature) * rng.lognormal(0, NOISE, len(days))


def main(path="catchment.png", years=10):
    record, start = synthetic_record(years), np.full(len(TRUTH), 0.5)
    f = gf.compile(misfit, start, *[gf.spec("days")] * 3)  # one module for every record, and every path through the ifs
    result = minimize(f.value_and_grad, start, args=record, jac=True, bounds=[(0, 1)] * len(start))
    first, fitted = (LOW + scaled * (HIGH - LOW) for scaled in (start, result.x))
    lines = [f"{name} {value:.3g} (true {true:g})" for name, value, true in zip(PARAMETERS, fitted, TRUTH)]
    print(*lines, f"{result.nfev} gradients over {years} years of days", sep="\n")

    rain, temperature, gauged = record
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(gauged[-YEAR:], ".", color="0.25", markersize=4, label="synthetic gauge")
    axes.plot(simulate(first, rain, temperature)[-YEAR:], color="C1", linewidth=0.8, label="first guess")
    axes.plot(simulate(fitted, rain, temperature)[-YEAR:], color="C0", label="calibrated")
    axes.text(0.98, 0.97, "\n".join(lines), transform=axes.transAxes, ha="right", va="top", fontsize=9)
    axes.set(xlabel="day of the last year", ylabel="flow (mm a day)", xlim=(0, YEAR), ylim=(0, None))
    axes.legend(loc="upper center", frameon=False)
    figure.savefig(path, dpi=110)
    return f, fitted


if __name__ == "__main__":
    main(*sys.argv[1:2])
