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


def power(x: float, y: float) -> float:
    return float(x**y) if 1e-9 < x < 1e9 and -30.0 < y < 30.0 else float(np.power(x, y))


def maximum(a: float, b: float) -> float:
    return a if a >= b or a != a else b


def minimum(a: float, b: float) -> float:
    return a if a <= b or a != a else b


def lesser(a: float, b: float) -> float:
    return b if b < a else a


def greater(a: float, b: float) -> float:
    return b if b > a else a


def share_of(a: float, b: float) -> float:
    return 1.0 if a > b else 0.5 if a == b else 0.0


def absorb(a: float, b: float) -> float:
    return a * b if a else 0.0


def absorb_divide(a: float, b: float) -> float:
    return divide(a, b) if a else 0.0


def sign(x: float) -> float:
    return 1.0 if x > 0.0 else -1.0 if x < 0.0 else abs(x)


def hypot(a: float, b: float) -> float:
    return math.hypot(a, b) if abs(a) + abs(b) < 1e300 else float(np.hypot(a, b))


def log1p(x: float) -> float:
    return math.log1p(x) if x > -1.0 else float(np.log1p(x))


def isnan(x: float) -> bool:
    return x != x
