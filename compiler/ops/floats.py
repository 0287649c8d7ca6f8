"""Ops on Python floats, which are several times faster than NumPy's scalars. These give inf or NaN, and never raise."""

import math

import numpy as np


def divide(a: float, b: float) -> float:
    return a / b if b else float(np.divide(a, b))


def exp(x: float) -> float:
    return math.exp(x) if x < 709.0 else float(np.exp(x))


def log(x: float) -> float:
    return math.log(x) if x > 0.0 else float(np.log(x))


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0.0 else float(np.sqrt(x))


def sin(x: float) -> float:
    return math.sin(x) if x - x == 0.0 else float(np.sin(x))


def cos(x: float) -> float:
    return math.cos(x) if x - x == 0.0 else float(np.cos(x))


def tanh(x: float) -> float:
    return math.tanh(x)
