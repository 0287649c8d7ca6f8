"""What a function writes to the caller's objects: no stand-in stays, and state that is carried on is reported."""

import collections
import copy
import functools
import types
import warnings

import numpy as np
import pytest
from helpers import X, close

import gradfuse as gf

LAST = None


class Slotted:
    __slots__ = ("value",)


def holder():
    return types.SimpleNamespace(w=np.ones(3), log=[1.0], table={"a": [], "w": 0.0}, queue=collections.deque([0], 1))


def record(log, value):
    log.append(value)


def sourceless(text):
    namespace = {"np": np, "__name__": "typed_in"}
    exec(text, namespace)
    return namespace["f"]


def extend(o, x):
    o.log += [x]


def accumulate(o, x):
    o.table["w"] += x[0]


def zeroed(o, x):
    o.w[:] = 1
    o.w += x
    return o.w.sum()


def scratch(o, x):
    for i in range(3):
        o.w[i] = x[i]
    return o.w.sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [gf.value_and_grad, gf.eager.value_and_grad])
@pytest.mark.parametrize(
    "write",
    [
        lambda o, x: setattr(o, "w", x) or o.w,
        lambda o, x: setattr(o, "new", {"deep": [types.SimpleNamespace(x=x)]}),
        lambda o, x: object.__setattr__(o, "w", x),
        lambda o, x: vars(o).update(w=x),
        lambda o, x: o.log.append(x),
        lambda o, x: o.log.insert(0, (1, x)),
        lambda o, x: o.table["a"].extend(x),
        lambda o, x: o.table.update(w=x),
        lambda o, x: o.queue.append(x),
        lambda o, x: record(o.log, x),
        lambda o, x: np.multiply(x, 2, out=o.w),
        extend,
        accumulate,
        scratch,
        zeroed,
    ],
)
def test_nothing_stays_and_nothing_is_said(write, run):
    o = holder()
    before = copy.deepcopy(vars(o))

    def fn(x):
        write(o, x)
        return x @ x + (o.w.sum() - x.sum() if write in (scratch, zeroed) else 0)

    both = run(fn)
    close([both(X)[1], both(X)[1]], [2 * X] * 2)
    np.testing.assert_equal(vars(o), before)


def test_globals_cells_classes_slots_keys_and_caches():
    last, slotted, seen, counts = None, Slotted(), set(), {}

    class Model:
        pass

    @functools.cache
    def squares():
        return Model.w**2

    def fn(x):
        global LAST
        nonlocal last
        LAST = last = slotted.value = Model.w = x
        seen.add(np.argmax(x))
        counts.setdefault(np.argmax(x), 1)
        return squares().sum()

    with warnings.catch_warnings(action="ignore"):
        close(gf.grad(fn)(X), 2 * X)
    assert (LAST, last, seen, counts, squares.cache_info().currsize) == (None, None, set(), {}, 0)
    assert not hasattr(slotted, "value") and not hasattr(Model, "w")


@pytest.mark.filterwarnings("error")
def test_writes_that_carry_nothing_through_other_holders():
    class Settings:
        def __init__(self):
            vars(self)["values"] = {}

        def __setattr__(self, name, value):
            self.values[name] = value

    settings, table, log, orders, last = Settings(), collections.UserDict(), collections.defaultdict(list), {}, None

    def fn(x):
        nonlocal last
        last = settings.w = table["w"] = x
        log["loss"].append(x @ x)
        if (key := np.argmax(x)) not in orders:
            orders[key] = 2.0
        return orders[key] * last @ settings.values["w"]

    close(gf.grad(fn)(X), 4 * X)
    assert (settings.values, table, log["loss"], orders, last) == ({}, {}, [], {2: 2.0}, None)


def test_nothing_stays_after_an_error():
    o = holder()
    with pytest.raises(gf.GradfuseError):
        gf.grad(lambda x: o.log.append(x) or x[7])(X)
    assert o.log == [1.0]


def rebinding(o, x):
    o.w = o.w + x
    return o.w


def in_place(o, x):
    o.w += x
    return o.w


def by_element(o, x):
    o.w[0] += x[0]
    return o.w


def delayed(o, x):
    y = np.tanh(o.w) * x
    o.w[:] = y
    return y


def shifted(o, x):
    o.w[0] = x[0]
    y = o.w[1] * x
    o.w[1] = x[1]
    return y


def averaged(o, x):
    o.log.append(x[0])
    return sum(o.log) * x


def previous(o, x):
    y = x - o.table["a"][-1] if o.table["a"] else x
    o.table["a"].append(x)
    return y


def memoised(o, x):
    if "y" not in o.table:
        o.table["y"] = x**2
    return o.table["y"]


@pytest.mark.parametrize(
    "step",
    [
        *(rebinding, in_place, by_element, delayed, shifted, averaged, previous, memoised),
        sourceless("def f(o, x):\n o.w = o.w + x\n return o.w"),
    ],
)
@pytest.mark.parametrize("run", [gf.value_and_grad, gf.eager.value_and_grad])
def test_carried_state_gets_one_warning(step, run):
    o = holder()
    before = copy.deepcopy(vars(o))
    both = run(lambda x: np.sum(step(o, x) ** 2))
    with pytest.warns(RuntimeWarning, match=r"reads o\.(w|log|table)") as caught:
        values = [both(X)[0], both(X)[0], both(np.float32(X))[0]]
    assert [w.filename for w in caught] == [__file__]
    np.testing.assert_equal(vars(o), before)
    close(values, np.sum(step(o, X) ** 2), rtol=1e-6)


@pytest.mark.parametrize("step", [rebinding, in_place, sourceless("def f(o, x):\n o.w += x\n return o.w")])
def test_state_in_an_object_of_the_users(step):
    class Model:
        def __init__(self):
            self.w = np.ones(3)

    o = Model()
    with pytest.warns(RuntimeWarning, match=r"reads o\.w"):
        close(gf.grad(lambda x: np.sum(step(o, x) ** 2))(X), 2 * (1 + X))
    close(o.w, 1)


def test_compile_follows_an_object_argument():
    o = holder()
    f = gf.compile(lambda x, o: o.log[0] * o.w @ x, X, o)
    bounded = gf.compile(lambda x, o: o.w @ x, X, o, memory_budget="1MiB")
    for k in range(2, 14):
        o.w[0], o.log[0] = k, 2.0
        close(f.grad(X, o), [2 * k, 2, 2])
    close([f(X, o), f.forward(X, o)[0]], 2 * o.w @ X)
    with pytest.raises(ValueError, match=r"o\.\S+ is compiled in"):
        bounded.grad(X, o)


def test_a_plain_counter_is_followed_by_grad_and_reported_by_compile():
    o = types.SimpleNamespace(time=0.0)

    def fn(x):
        o.time = o.time + 1.0
        return o.time * x

    slope = gf.grad(fn)
    assert [slope(1.0) for _ in range(4)] == [1, 2, 3, 4]
    with pytest.warns(RuntimeWarning, match="o.time"):
        gf.compile(fn, 1.0)
