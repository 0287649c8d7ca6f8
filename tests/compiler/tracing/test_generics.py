"""Functions and classes with type parameters are routed like any others."""

import runpy
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfuse as gf

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")

# Each writes to an array that is reached through a dict, which only works in routed code.
SOURCE = """
import functools
import numpy as np

def fresh():
    return {"out": np.arange(3.0)}

def passing(fn):
    return functools.wraps(fn)(lambda x: fn(x))

def function[T](x: T) -> T:
    held = fresh()
    held["out"][:] = x**2
    return held["out"].sum()

@passing
def every_kind[T: np.ndarray, *Ts, **P](x: T, *rest: *Ts, square=lambda v: v * v, **more) -> T:
    held = fresh()
    held["out"][:] = square(x)
    return held["out"].sum() * (T.__name__ == "T")

def enclosing[T](x):
    type Vector[U] = list[U]

    def inner[S: T](y: S, power=2) -> T:
        held = fresh()
        held["out"][:] = y**power
        return held["out"].sum() * (S is not T)

    class Box[U](dict[str, U]):
        def get[V](self, y: V):
            return inner(y)

    return Box().get(x)

def factory[T](power: T):
    def made[S](x: S):
        held = fresh()
        held["out"][:] = x**power
        return held["out"].sum() * (S is not T)

    return made

class Base[T]:
    def loss(self, x: T) -> T:
        held = fresh()
        held["out"][:] = x**2
        return held["out"].sum() * (T.__name__ == "T")

class Model[__T](Base[__T]):
    __weight = 1.0

    def loss[__S](self, x: __S) -> __T:
        held = fresh()
        held["out"][:] = x * self.__weight
        return super().loss(held["out"]) * (__S is not __T)

closure, method, generic_method = factory(2), Base[float]().loss, Model().loss

def subscripted(x):
    return Model[float]().loss(x)
"""


@pytest.mark.parametrize(
    "name", ["function", "every_kind", "enclosing", "closure", "method", "generic_method", "subscripted"]
)
def test_type_parameters(name, tmp_path):
    (path := tmp_path / "generic.py").write_text(SOURCE)
    fn, x = runpy.run_path(str(path))[name], np.array([1.0, 2.0, 3.0])
    value, gradient = gf.value_and_grad(fn)(x)
    assert_allclose(value, fn(x))
    assert_allclose(gradient, 2 * x)
