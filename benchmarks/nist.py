"""NIST's 27 nonlinear regression problems, solved by `least_squares` with `gf.jacobian`.

    python benchmarks/nist.py FOLDER [--start 1] [--backend native]

FOLDER holds the .dat files of the Statistical Reference Datasets. A problem passes if every parameter has 6 of its
certified digits, and the exit status is 1 if any fails.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import gradfuse as gf

DIGITS, CERTIFIED_DIGITS = 6, 11


def cycles(b, x):
    total = b[0]
    for period, cosine, sine in (12, b[1], b[2]), b[3:6], b[6:9]:
        angle = 2 * np.pi * x / period
        total = total + cosine * np.cos(angle) + sine * np.sin(angle)
    return total


def peaks(b, x):
    return b[0] * np.exp(-b[1] * x) + sum(a * np.exp(-(((x - at) / width) ** 2)) for a, at, width in (b[2:5], b[5:8]))


def rational(b, x):
    split = (len(b) + 1) // 2
    return np.polyval(b[:split][::-1], x) / (1 + x * np.polyval(b[split:][::-1], x))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: np.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": peaks,
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: np.exp(-np.outer(x, b[1::2])) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * np.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * np.exp(-x * b[3]) + b[2] * np.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, weeks, heat: b[0] - b[1] * weeks * np.exp(-b[2] * heat),  # of the response's logarithm
    "Rat42": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (x - b[3])) / np.pi,
}
PROBLEMS = {name: model for names, model in MODELS.items() for name in names.split()}


def read(path):
    """The two starting points and the certified values, as rows; and the response and predictors, as rows."""
    text = path.read_text()
    parameters = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)$", text, re.MULTILINE)).T
    data = text.rpartition("Data:")[2].splitlines()[1:]
    return parameters[:3], np.loadtxt(data).T


def correct_digits(path, start, backend):
    (*starts, certified), (y, *predictors) = read(path)
    model = PROBLEMS[path.stem]

    def residuals(b, y, *predictors):
        return model(b, *predictors) - y

    data = np.log(y) if path.stem == "Nelson" else y, *predictors
    jacobian, tolerances = gf.jacobian(residuals, backend=backend), dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    with np.errstate(all="ignore"):
        fit = least_squares(residuals, starts[start - 1], jacobian, args=data, max_nfev=10_000, **tolerances)
        return min(-np.log10(np.max(np.abs(fit.x / certified - 1))), CERTIFIED_DIGITS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--start", type=int, choices=(1, 2), default=2, help="which starting point (default: 2)")
    parser.add_argument("--backend", choices=("numpy", "native"), default="numpy")
    given = parser.parse_args()
    paths = [given.folder / f"{name}.dat" for name in sorted(PROBLEMS)]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{given.folder} lacks {', '.join(missing)}")
    passed = 0
    for path in paths:
        digits = correct_digits(path, given.start, given.backend)
        passed += digits >= DIGITS
        print(f"{path.stem:10}{digits:5.1f} digits")
    print(f"{passed} of {len(paths)} have {DIGITS} digits or more")
    return int(passed < len(paths))


if __name__ == "__main__":
    sys.exit(main())
