"""Strings, Enums and None as values that depend on the path."""

import enum

import numpy as np
import pytest
from traced_once import POINTS, assert_traced_once, programs

import gradfuse as gf


class Mode(enum.Enum):
    A = 1
    B = 2


class Pump:
    def __init__(self):
        self.mode = "idle"
        self.level = 0.0

    def step(self, v, p):
        before = self.mode
        if self.mode in ("idle", "filling") and self.level > p[0] + 0.003:
            self.mode = "draining"
        elif self.level < p[1] + 0.003:
            self.mode = "filling" if v > 0 else "idle"
        match self.mode:
            case "draining":
                self.level -= 0.3 * p[0]
            case "filling" if v > 0.2:
                self.level += v * p[0]
            case _:
                self.level += 0.01
        return 1.0 if self.mode != before else 0.0


def thermostat(p, x):
    s = 0.0
    mode = "off"
    for v in x:
        if mode == "off" and v > p[0]:
            mode = "on"
        elif mode == "on" and v < p[1]:
            mode = "off"
        if mode == "on":
            s += v * p[0]
    return s


def enum_state(p, x):
    s = 0.0
    m = Mode.A
    for v in x:
        if m is Mode.A and v > p[0]:
            m = Mode.B
        elif m == Mode.B and v < p[1]:
            m = Mode.A
        if m == Mode.B:
            s += v * p[0]
    return s


def pump_controller(p, x):
    pump = Pump()
    s = 0.0
    for v in x:
        s += pump.step(v, p) + pump.level**2
    return s


def rate_by_season(p, x):
    K = {"wet": 0.3, "dry": 0.1}
    s = 0.0
    for v in x:
        season = "wet" if v > p[1] else "dry"
        s = s * K[season] + v * p[0]
    return s


def first_crossing(p, x):
    hit = None
    for i, v in enumerate(x):
        if v > p[0] * 4:
            hit = i
            break
    return p[1] if hit is None else x[hit - 1] * p[0]


def since_the_last_event(p, x):
    s = 0.0
    last = None
    for t, v in enumerate(x):
        if v > p[1]:
            if last is not None:
                s += (v - last) ** 2 * p[0]
            last = v
    return s


def best_so_far(p, x):
    best = None
    for v in x:
        if v > p[1]:
            if best is None or v * p[0] < best:
                best = v * p[0]
    return 0.0 if best is None else best


def first_or_none(p, x):
    i = next((i for i, v in enumerate(x) if v > p[0] * 4), None)
    return p[1] if i is None else p[0] * x[i]


def from_helpers(p, x):
    def phase(v):
        return "snow" if v < p[1] else "rain"

    def excess(v):
        if v > p[0]:
            return v - p[0]

    s = 0.0
    for v in x:
        spill = excess(v)
        if phase(v) == "snow":
            s += p[0] * v
        elif spill is not None:
            s += spill**2
    return s


@pytest.mark.parametrize("fn", programs(globals()))
def test_traced_once(fn):
    assert_traced_once(fn)


def _label_as_text(p, x):
    mode = "a"
    for v in x:
        if v > p[0]:
            mode = "bb"
        elif v < p[1]:
            mode = "ccc"
    return len(mode) * p[0] + len(("x" if p[1] > 0 else "yy").upper()) + (f"{mode}" == "bb")


def _label_in_a_tuple(p, x):
    pair = ("a", p[0]) if p[1] > 0 else ("bb", p[1])
    return len("-".join(pair[:1])) * pair[1]


def _none_as_a_value(p, x):
    limit = p[0] if p[1] > 0 else None
    return np.clip(x * p[2], None, limit).sum() + (limit or 2.0) + isinstance(limit, float)


@pytest.mark.parametrize("fn", [_label_as_text, _label_in_a_tuple, _none_as_a_value])
def test_any_other_use_is_decided_by_python(fn):
    for p, x in POINTS:
        assert gf.value_and_grad(fn)(p, x)[0] == pytest.approx(fn(p, x))


def test_a_result_holds_the_label_itself():
    def fn(p):
        report = {"status": "failed", "at": None}
        if p > 0:
            report["status"], report["at"] = "converged", p
        return p * p, report

    gradient = gf.grad(fn, has_aux=True)
    for p in 1.0, -1.0:
        report = gradient(p)[1]
        assert type(report["status"]) is str
        assert report == fn(p)[1]
