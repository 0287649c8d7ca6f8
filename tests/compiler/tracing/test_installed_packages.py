"""Code that came with an installed package: where its errors are placed, and which of its state is followed."""

import importlib
import sys

import numpy as np
import pytest

import gradfuse as gf

SOURCE = """
import struct
from dataclasses import dataclass
import numpy as np

GRAVITY = 9.8
OPTIONS = {"double": False}
_REGISTRY = {f"unit{i}": float(i) for i in range(500)}
_CACHE = {}

class Positive:
    def __set_name__(self, owner, name):
        self.name = "_" + name
    def __get__(self, instance, owner=None):
        return 1.0 if instance is None else getattr(instance, self.name)
    def __set__(self, instance, value):
        object.__setattr__(instance, self.name, np.abs(np.asarray(value, float)))

@dataclass(frozen=True)
class Body:
    mass: float = Positive()
    _made = 0
    def __post_init__(self):
        Body._made += 1

def weight(body):
    if "unit" not in _CACHE:
        _CACHE["unit"] = _REGISTRY.get("unit1")
    return body.mass * GRAVITY * _CACHE["unit"] * (2 if 0 <= OPTIONS.get("double") == 1 else 1)

def _helper(x):
    return struct.unpack("d", struct.pack("d", np.asarray(x).tolist().__float__.__call__()))[0]

def compiled(x):
    return _helper(x)

def no_slope(x):
    from scipy import special
    return special.struve(1, x)
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "mechanics.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("mechanics")
    del sys.modules["mechanics"]


def test_its_settings_are_followed_and_its_registries_are_not(package):
    slope = gf.grad(lambda mass: package.weight(package.Body(mass)))
    assert [slope(-2.0), slope(3.0)] == [-9.8, 9.8]
    (variants,) = slope.__variants__._variants.values()
    assert len(variants) == 1 and len(variants[0].watch.checks) < 40
    package.GRAVITY = 1.6
    assert slope(3.0) == 1.6
    package.OPTIONS["double"] = True
    assert slope(3.0) == 3.2


@pytest.mark.parametrize("name", ["compiled", "no_slope"])
def test_an_error_stands_at_the_users_line(package, name):
    def fn(x):
        return package.compiled(x) if name == "compiled" else package.no_slope(x)

    with pytest.raises(gf.GradfuseError) as caught:
        gf.grad(fn)(np.float64(1))
    text = str(caught.value)
    assert text.startswith(f"{__file__}:{fn.__code__.co_firstlineno + 1}: package.{name}: ")
    assert "_helper" not in text and "gf.black_box" in text and "mechanics.py" in caught.value.__notes__[0]
