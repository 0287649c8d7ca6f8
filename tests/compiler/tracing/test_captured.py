"""`gf.compile` takes a snapshot of captured values, and `gf.grad` follows them."""

import array
import collections
import datetime
import functools
import sys
import types

import numpy as np
import pandas as pd
import pytest
from helpers import X, close

import gradfuse as gf

RATE = 1.0


def rated(x):
    return RATE * x


class Model:
    gain = 1.0

    def __init__(self):
        self.data, self.options, self.last, self.calls = np.ones(3), types.SimpleNamespace(power=1), None, 0

    @property
    def weights(self):
        return self.gain * self.data

    def loss(self, x):
        self.calls += 1
        self.last = x**self.options.power
        return np.sum(self.weights * self.last)


def follows(fn, change, before, after):
    frozen, following = gf.compile(fn, X), gf.grad(fn)
    close(following(X), before)
    change()
    close([following(X), following(X), frozen.grad(X)], [after, after, np.broadcast_to(before, 3)])


def test_a_global_of_a_helper(monkeypatch):
    follows(lambda x: rated(x).sum(), lambda: monkeypatch.setattr(sys.modules[__name__], "RATE", 2.0), 1, [2] * 3)


def test_a_helper_that_is_redefined(monkeypatch):
    follows(lambda x: rated(x).sum(), lambda: monkeypatch.setattr(sys.modules[__name__], "rated", abs), 1, np.sign(X))


@pytest.mark.parametrize(
    "change, after",
    [
        (lambda m: setattr(m, "data", X.copy()), X),
        (lambda m: m.data.__setitem__(..., X), X),
        (lambda m: setattr(m, "gain", 3.0), [3] * 3),
        (lambda m: setattr(m.options, "power", 2), 2 * X),
    ],
)
@pytest.mark.parametrize("way", ["method", "closure", "argument"])
def test_attributes(change, after, way):
    model = Model()
    if way == "argument":
        g = gf.grad(lambda x, m: m.loss(x))
        close(g(X, model), 1)
        change(model)
        close(g(X, model), after)
    else:
        follows(model.loss if way == "method" else lambda x: model.loss(x), lambda: change(model), 1, after)
    assert model.last is None  # no traced value is left behind


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c["rates"][0],
        lambda c: c.get("rates")[-1],
        lambda c: sum(c["rates"]),
        lambda c: np.array(c["rates"]).sum(),
        lambda c: [v for values in c.values() for v in values][0],
        lambda c: (lambda rates: rates[0])(**c),
        lambda c: functools.reduce(max, c["rates"]),
    ],
)
def test_containers(read):
    config = {"rates": [1.0]}
    follows(lambda x: read(config) * x.sum(), lambda: config["rates"].__setitem__(0, 2.0), 1, [2] * 3)


def test_defaults_partials_and_pandas():
    a, b, frame = np.ones(3), np.ones(3), pd.DataFrame({"c": np.ones(3)})

    def fn(x, a=a, b=None):
        return np.sum(x * a * b * frame["c"].to_numpy())

    for k, change in enumerate([lambda: a.fill(2), lambda: b.fill(2), lambda: frame.__setitem__("c", 2.0)]):
        follows(functools.partial(fn, b=b), change, 2**k, [2 ** (k + 1)] * 3)


def test_a_function_with_no_source():
    namespace = {"np": np, "config": {"rate": 1.0}, "model": Model()}
    exec("def fn(x): return config['rate'] * np.sum(model.data * x)", namespace)
    follows(namespace["fn"], lambda: namespace["config"].update(rate=2.0), 1, [2] * 3)
    follows(namespace["fn"], lambda: namespace["model"].data.fill(2), 2, [4] * 3)


@pytest.mark.parametrize("rows", [4, 10_000])
def test_values_that_keep_changing_become_inputs(rows):
    traces, batch, config = [], np.zeros((rows, 3)), {"rate": 0.0}

    def fn(w):
        traces.append(1)
        return config["rate"] * np.sum(batch.dot(w)) / len(batch)

    g = gf.grad(fn)
    for step in range(10):
        batch[:], config["rate"] = step, 1 / (step + 1)
        close(g(X), step / (step + 1))
    assert len(traces) <= 3


def test_a_large_array_that_cannot_be_an_input_is_compared():
    data = np.ones(10_000)
    follows(lambda x: x.sum() * np.frombuffer(data.tobytes())[0], lambda: data.fill(2), 1, [2] * 3)


def test_state_that_the_function_changes_and_reads():
    state = {"step": 0}

    def fn(x):
        state["step"] += 1
        return state["step"] * x

    g = gf.grad(fn)
    assert [g(1.0) for _ in range(3)] == [1, 2, 3]


class Plain:
    rate = 1.0

    def scaled(self):
        return self.rate * type(self).rate ** 0


def or_one(read):
    try:
        return read()
    except (AttributeError, KeyError):
        return 1.0


def matched(holder):
    match holder:
        case Plain(rate=rate):
            return rate


@pytest.mark.parametrize(
    "read",
    [
        lambda o: 2.0 if hasattr(o, "extra") else 1.0,
        lambda o: getattr(o, "extra", 1.0),
        lambda o: or_one(lambda: o.extra),
        lambda o: or_one(lambda: o.table["extra"]),
        lambda o: vars(o).get("extra", 1.0),
        lambda o: o.get("extra", 1.0),
        lambda o: o.chain.get("extra", 1.0),
        lambda o: o.buffer[0],
        lambda o: o.day.day,
        lambda o: sum(member.rate for member in o.members),
        lambda o: 2.0 if o.chosen is o.other else 1.0,
        lambda o: o.by_object[o.chosen],
        lambda o: matched(o.chosen),
    ],
)
def test_less_direct_reads(read):
    first, second, table = Plain(), Plain(), {}
    o = Plain()
    vars(o).update(table=table, get=table.get, chain=collections.ChainMap(table), buffer=array.array("d", [1]))
    vars(o).update(day=datetime.date(2000, 1, 1), members={first}, chosen=first, other=second)
    o.by_object = {first: 1.0, second: 2.0}

    def change():
        o.extra = table["extra"] = o.buffer[0] = first.rate = second.rate = 2.0
        o.day, o.chosen = datetime.date(2000, 1, 2), second

    follows(lambda x: read(o) * x.sum(), change, 1, [2] * 3)


def test_the_class_of_an_object_that_the_function_makes(monkeypatch):
    follows(lambda x: Plain().scaled() * x.sum(), lambda: monkeypatch.setattr(Plain, "rate", 2.0), 1, [2] * 3)


def test_a_callback_that_a_library_calls(monkeypatch):
    change = functools.partial(monkeypatch.setattr, sys.modules[__name__], "RATE", 2.0)
    follows(lambda x: np.fromfunction(rated, (2,))[1] * x.sum(), change, 1, [2] * 3)


def test_an_import_inside_the_function(monkeypatch):
    module = types.ModuleType("settings")
    module.a = module.b = 1.0
    monkeypatch.setitem(sys.modules, "settings", module)

    def fn(x):
        import settings
        from settings import b

        return settings.a * b * x.sum()

    follows(fn, lambda: setattr(module, "a", 2.0), 1, [2] * 3)
    follows(fn, lambda: setattr(module, "b", 2.0), 2, [4] * 3)


def test_code_that_is_reloaded_in_place(monkeypatch):
    change = functools.partial(monkeypatch.setattr, rated, "__code__", (lambda x: 2 * x).__code__)
    follows(lambda x: rated(x).sum(), change, 1, [2] * 3)


def test_an_iterator_and_an_array_that_the_function_advances():
    steps, count = iter(range(1, 9)), np.zeros(1)

    def counted(x):
        count[0] += 1
        return count[0] * x

    for g in gf.grad(lambda x: next(steps) * x), gf.grad(counted):
        assert [g(1.0) for _ in range(3)] == [1, 2, 3]


def test_a_large_buffer_that_is_partly_overwritten():
    buffer = np.ones(10_000)

    def fn(x):
        buffer[:3] = x
        return buffer[:3] @ buffer[3:6]

    follows(fn, lambda: buffer.fill(2), 1, [2] * 3)


def test_classes_and_counters_with_no_source():
    namespace = {"rate": 1.0, "calls": 0, "__name__": "typed_in"}
    exec("class Scale:\n gain = 1.0\n @property\n def total(self): return self.gain * rate", namespace)
    exec("def fn(x): return Scale().total * x.sum()", namespace)
    exec("def counted(x):\n global calls\n calls += 1\n return calls * x", namespace)
    follows(namespace["fn"], lambda: namespace.update(rate=2.0), 1, [2] * 3)
    follows(namespace["fn"], lambda: setattr(namespace["Scale"], "gain", 2.0), 2, [4] * 3)
    g = gf.grad(namespace["counted"])
    assert [g(1.0) for _ in range(3)] == [1, 2, 3]


def test_a_scratch_buffer_does_not_cause_new_traces():
    model, traces = Model(), []

    def fn(x):
        traces.append(1)
        model.data[:] = 0
        model.data += x
        return model.data.sum()

    g = gf.grad(fn)
    close([g(X) for _ in range(5)], 1)
    assert len(traces) <= 2
