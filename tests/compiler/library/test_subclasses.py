"""Subclasses of ndarray keep their own arithmetic. The oracle is the plain function, and its differences."""

import numpy as np
import pytest

import gradfuse as gf

P = np.array([0.7, 1.3, 0.4])
X = np.random.default_rng(0).standard_normal((4, 3))


class Length(np.ndarray):
    """Numbers in units of `metres` metres. A sum is in the units of its first term."""

    def __new__(cls, values, metres=1.0):
        made = np.asarray(values, float).view(cls)
        made.metres = metres
        return made

    def __array_finalize__(self, parent):
        self.metres = getattr(parent, "metres", 1.0)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **kwargs):
        unit = next(x.metres for x in inputs if isinstance(x, Length))
        bare = [x.view(np.ndarray) * (x.metres / unit) if isinstance(x, Length) else x for x in inputs]
        result = super().__array_ufunc__(ufunc, method, *bare, **kwargs)
        if out is not None:
            out[0].view(np.ndarray)[...] = result
            return out[0]
        return result if result.dtype == bool else Length(result, unit)

    @property
    def si(self):
        return self.view(np.ndarray) * self.metres


class Tagged(np.ndarray):
    def __array_finalize__(self, parent):
        self.weight = getattr(parent, "weight", 1.0)


FEET = Length([3.0, 1.0, 2.0], 0.3048)
TAGGED = X.view(Tagged)
TAGGED.weight = 2.5


def accumulated(p):
    total = Length(np.zeros(3), 0.01)
    for step in range(40):
        total += Length(p) if step % 2 else FEET * p[0]
    return total.si


def branching(p):
    length = Length(p, 1000.0)
    if p[0] > 0.5:
        length = length + FEET
    return length[1:].si


USES = {
    "operators": lambda p: ((FEET + Length(p)) * 2 - Length(p, 0.0254) / 3).si + (p * FEET).si,
    "comparisons": lambda p: np.where(Length(p) > FEET, p, p**2) + np.where(Length(p) > FEET, 1, p),
    "methods": lambda p: (Length(X * p, 2.0).T.reshape(2, 6).mean(axis=0).cumsum()).si,
    "functions": lambda p: (
        np.sum(np.diff(np.asanyarray(FEET * p))).si + np.broadcast_to(FEET * p, (2, 3), subok=True).si
    ),
    "attributes": lambda p: (np.sin(TAGGED * p) @ p)[1:].weight * (TAGGED @ p).std(),
    "classes": lambda p: p * (isinstance(q := Length(p), Length) + (type(q[:1]) is Length) + isinstance(q, np.ndarray)),
    "masked": lambda p: (
        np.ma.masked_array(X * p, X > 0.5).mean(axis=0).filled(0.0) + np.ma.masked_less(X, 0).dot(p).sum()
    ),
    "masked_by_values": lambda p: np.ma.mean(np.ma.masked_invalid(np.where(X > 0.5, np.nan, X * p)), axis=0).data,
    "accumulated": accumulated,
    "branching": branching,
}


@pytest.mark.parametrize("name", USES)
def test_as_the_plain_function(name):
    def fn(p):
        result = np.ravel(np.asarray(USES[name](p)))
        return result @ np.cos(np.arange(result.size))

    both = gf.value_and_grad(fn)
    for p in P, P / 2:
        value, gradient = both(p)
        np.testing.assert_allclose(value, fn(p))
        np.testing.assert_allclose(gradient, [(fn(p + h) - fn(p - h)) / 2e-6 for h in 1e-6 * np.eye(3)], 1e-6, 1e-7)


def test_units_are_followed():
    held = {"length": Length(P)}
    captured = gf.grad(lambda p: (held["length"] * p).si.sum())

    def given(length):
        return np.sum(np.asarray(FEET + length) ** 2)

    passed = gf.grad(given)
    for metres in 1.0, 1000.0, 1.0:
        held["length"] = Length(P, metres)
        np.testing.assert_allclose(captured(P), P * metres)
        ratio = metres / FEET.metres
        np.testing.assert_allclose(passed(Length(P, metres)), 2 * (np.asarray(FEET) + P * ratio) * ratio)
        np.testing.assert_allclose(passed(P), 2 * (np.asarray(FEET) + P))
    assert gf.check(given, Length(P, 2.0)).ok
