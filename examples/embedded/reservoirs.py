"""Three linked reservoirs that spill when they are full, exported as C for main.c to fit.

python reservoirs.py out
cc -O2 main.c out/reservoirs.c -Iout -lm -pthread -o fit && ./fit
"""

import sys

import numpy as np

import gradfuse as gf


def misfit(p, rain, observed):
    """`p` is the three rates of outflow, and the capacity of the first reservoir."""
    rates, capacity = p[:3], p[3]
    implicit = np.eye(3) + np.diag(rates) - np.diag(rates[:2], -1)
    level, total = np.zeros(3), 0.0
    for day in range(len(rain)):
        level[0] += rain[day]
        spill = 0.0
        if level[0] > capacity:
            spill = level[0] - capacity
            level[0] = capacity
        level = np.linalg.solve(implicit, level)
        total += (rates[2] * level[2] + spill - observed[day]) ** 2
    return total / len(rain)


def compiled():
    return gf.compile(misfit, gf.spec(4), gf.spec("days"), gf.spec("days"))


if __name__ == "__main__":
    print("wrote", compiled().export_c(sys.argv[1], name="reservoirs"))
