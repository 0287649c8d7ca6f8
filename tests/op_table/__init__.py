"""The one table of ops: a module for each family, each with a list `CASES`."""

import importlib
import pkgutil
import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Draw:
    """A random float argument. `make` turns a generator into its float64 value."""

    make: object


def real(*shape):
    return Draw(lambda rng: rng.standard_normal(shape))


def between(low, high, *shape):
    return Draw(lambda rng: rng.uniform(low, high, shape))


def positive(*shape):
    return between(0.5, 2.0, *shape)


def definite(*shape):
    """Symmetric positive definite matrices."""

    def make(rng):
        a = rng.standard_normal(shape)
        return a @ a.mT / shape[-1] + np.eye(shape[-1])

    return Draw(make)


class Case:
    """A call, with every `Draw` argument differentiated and any other passed as run-time data.

    `tolerance` scales the bounds, for functions that are badly conditioned. `single=False` skips float32.
    """

    def __init__(self, name, fn, *args, tolerance=1.0, single=True):
        self.name, self.fn, self.args, self.tolerance, self.single = name, fn, args, tolerance, single
        self.argnums = tuple(i for i, arg in enumerate(args) if isinstance(arg, Draw))

    def arguments(self, dtype=np.float64):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [np.asarray(a.make(rng), dtype) if isinstance(a, Draw) else a for a in self.args]


def all_cases():
    for module in pkgutil.iter_modules(__path__):
        for case in importlib.import_module(f"{__name__}.{module.name}").CASES:
            yield f"{module.name}-{case.name}", case
