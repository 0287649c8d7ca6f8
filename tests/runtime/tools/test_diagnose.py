"""`gf.diagnose` finds the op that a reader of the function would blame."""

import inspect
import math
import pickle

import numpy as np
import pytest
from helpers import close

import gradfuse as gf

X = np.array([0.0, 1.0, 4.0])
MASK = np.array([-np.inf, 0.0, 0.0])


def blamed(fn, *args, **options):
    """The cause, which must be on the line of `fn` that says `# here`."""
    found = gf.diagnose(fn, *args, **options)
    lines, first = inspect.getsourcelines(fn)
    (offset,) = [i for i, text in enumerate(lines) if text.rstrip().endswith("# here")]
    assert not found.ok
    assert (found.cause.file, found.cause.line, found.cause.text) == (__file__, first + offset, lines[offset].strip())
    assert f"{__file__}:{first + offset}" in str(found)
    return found.cause


def test_norms_and_flags():
    def loss(p):
        a, b = p["layers"]
        return np.sum(3 * a + 1e-200 * b + 1e200 * p["large"] + np.maximum(p["dead"], 5)) + p["empty"].sum()

    p = {"layers": [X, X], "large": X, "dead": X, "unused": X.astype(np.float32), "empty": np.ones(0), "depth": 2}
    found = gf.diagnose(loss, p)
    assert [(row.path, row.flag) for row in found.parameters] == [
        ('p["layers"][0]', ""),
        ('p["layers"][1]', "vanishing"),
        ('p["large"]', "exploding"),
        ('p["dead"]', "vanishing"),
        ('p["unused"]', "disconnected"),
        ('p["empty"]', ""),
    ]
    norms = [row.norm for row in found.parameters]
    np.testing.assert_allclose(norms, math.sqrt(3) * np.array([3, 1e-200, 1e200, 0, 0, 0]))
    assert found.ok and found.cause is None and "4 of 6 parameters flagged" in str(found)
    assert [row.flag for row in gf.diagnose(loss, p, vanishing=0, exploding=math.inf).flagged] == ["disconnected"]
    reordered = gf.diagnose(gf.compile(loss, p), dict(reversed(p.items())))
    assert sorted(reordered.parameters) == sorted(found.parameters)


@pytest.mark.parametrize("fn", [lambda x: np.sum(0 * x), lambda x: np.sum(x - x), lambda x: x @ np.zeros(3)])
def test_a_zero_gradient_is_not_disconnected(fn):
    assert gf.diagnose(fn, X).parameters[0].flag == "vanishing"


def logarithm(x):
    y = x - 1
    z = np.log(y)  # here
    return np.sum(z * z)


def root(x):
    y = np.sqrt(x)  # here
    return np.sum(y * 2)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"memory_budget": "1MiB"}, {"backend": "native"}])
def test_forward_and_backward(options):
    cause = blamed(logarithm, X, **options)
    assert (cause.op, cause.phase, cause.value, cause.operands, cause.step) == ("log", "forward", "nan", (-1.0,), None)
    cause = blamed(root, X, **options)
    assert (cause.op, cause.phase, cause.value) == ("sqrt", "backward", "inf")


def test_share_and_parts():
    found = gf.diagnose(root, X)
    assert (found.non_finite, found.value, found.parameters[0].non_finite) == (["gradient"], 6, 1 / 3)


def test_arguments_and_constants_are_named():
    cause = gf.diagnose(lambda w, d: np.sum(w * d["x"]), X, {"unused": MASK, "x": X * np.nan}).cause
    assert (cause.op, cause.name, str(cause)) == ("argument", 'd["x"]', 'the argument d["x"] holds nan')

    def masked(x):
        scores = x + MASK  # here
        return np.sum(x * scores)

    cause = blamed(masked, X)
    assert (cause.op, cause.value, cause.becomes_nan.text) == ("constant", "-inf", "return np.sum(x * scores)")


def softmax_then_log(x):
    scores = x + MASK
    weights = np.exp(scores - scores.max())
    return np.sum(np.log(weights[1:] - 1))  # here


def in_one_array(x):
    mask = MASK * x[1]
    scores = np.log(2 - x)  # here
    weights = np.exp((scores + mask)[::-1])
    return np.sum(weights)


def overflow_under_a_mask(x):
    mask = MASK * x[1]
    scores = np.exp(1000 + x)  # here
    return np.sum(np.exp(scores + mask))


def unselected(x):
    safe = np.where(x > 0, np.log(x), 0)
    return np.sum(safe / (x - 1))  # here


def both_sides(x):
    first = np.log(x - 0.5)
    second = np.sqrt(2 - x)  # here
    return np.sum(np.where(x > 0.5, first, 0) + second) + np.sum(np.where(x < 2, second, first))


def overwritten(x):
    y = np.log(x)
    y[2] = np.arcsin(x[2])  # here
    y[0] = 0
    return y.sum()


def other_row(x):
    first = np.log(x - 5)
    second = np.sqrt(x - 5)  # here
    return np.sum((np.stack([first, second]) @ np.eye(3))[1])


def overflow_beside_a_nan(x):
    rows = np.stack([np.log(x - 5), x * 1e200])
    product = rows @ np.full((3, 3), 1e200)  # here
    return np.sum(product[1])


def sum_that_overflows_too(x):
    y = np.exp(709.5 + x[:, None] * np.ones(3))  # here
    return np.sum(y)


def saturated(x):
    e = np.exp(1000 * x)  # here
    return np.sum(e / e.sum())


@pytest.mark.parametrize(
    "fn",
    [
        softmax_then_log,
        in_one_array,
        overflow_under_a_mask,
        unselected,
        both_sides,
        overwritten,
        other_row,
        overflow_beside_a_nan,
        sum_that_overflows_too,
        saturated,
    ],
)
def test_only_what_reaches_the_result_is_blamed(fn):
    assert blamed(fn, X).phase == "forward"


def test_many_harmless_causes_come_before_the_real_one():
    def loss(x):
        y = np.zeros(40)
        for i in range(40):
            y[i] = np.log(x - i)  # here
        return np.sum(y[30:] ** 2)

    assert blamed(loss, 0.5).step == 30


def test_harmless_values_are_ok():
    found = gf.diagnose(lambda x, mask: np.sum(np.exp(x + mask) + np.where(x > 0, np.log(x), 0)), X, MASK)
    assert found.ok and found.cause is None
    close(found.parameters[0].norm, math.hypot(math.e + 1, math.exp(4) + 0.25))


@pytest.mark.parametrize(("power", "phase"), [(np.log, "forward"), (np.sqrt, "backward")])
def test_steps(power, phase):
    def nested(x):
        total = 0.0
        for i in range(3):
            for j in range(20):
                total = total + power(x + abs(i - 2) + abs(j - 13))  # here
        return total

    def scanned(x, rows):
        def step(total, row):
            return total + power(x + row), total  # here

        for shift in (1, 0):
            total, totals = gf.scan(step, 0.0, rows + shift)
        return total + totals.sum()

    cause = blamed(nested, 0.0)
    assert (cause.phase, [step.number for step in cause.steps], cause.step) == (phase, [2, 13], 13)
    cause = blamed(scanned, 0.0, np.abs(np.arange(30.0) - 21))
    assert (cause.phase, [step.number for step in cause.steps]) == (phase, [1, 21])
    assert "step 21 " in str(cause)


@pytest.mark.parametrize("opaque", [False, True])
def test_custom_rule(opaque):
    @gf.custom_vjp
    def double(x):
        return 2 * x

    plain = (lambda x: np.frombuffer(x.tobytes())) if opaque else (lambda x: x)
    double.defvjp(lambda x: (2 * x, x), lambda x, g: (g / plain(x),))

    def loss(x):
        y = double(x)  # here
        return y.sum()

    cause = blamed(loss, X)
    assert (cause.op, cause.phase) == ("custom_vjp", "backward")


def test_other_kinds_of_result():
    def vector(x):
        return {"y": np.sqrt(x), "count": np.sum(x > 0)}  # here

    def with_aux(x):
        aux = np.log(x)
        return np.sum(1 / x), aux  # here

    assert blamed(vector, X).phase == "backward"
    assert gf.diagnose(vector, X, argnums=None).ok
    assert blamed(logarithm, X, argnums=None).op == "log"
    assert blamed(with_aux, X, has_aux=True).op == "divide"
    found = gf.diagnose(lambda x: (x.sum(), np.log(x)), X, has_aux=True)
    assert (found.non_finite, found.cause.op) == (["aux"], "log")
    found = gf.diagnose(lambda a, b: np.sum(a * b), X, 2 * X, argnums=(1, 0))
    assert [(row.path, round(row.norm**2)) for row in found.parameters] == [("b", 17), ("a", 68)]


def test_compiled_functions():
    def branching(x):
        x += 0
        return np.sum(x) if x[0] > 0 else np.sum(np.log(x[x < 2]))

    given = X.copy()
    assert gf.diagnose(gf.compile(branching, X + 1), given).cause.op == "log"
    close(given, X)
    f = gf.compile(root, gf.spec(("n",), "float64"))
    assert gf.diagnose(f, np.zeros(5)).cause.op == "sqrt"
    found = gf.diagnose(pickle.loads(pickle.dumps(f)), X)
    assert not found.ok and found.cause is None and "Pass the plain function" in str(found)


def test_bad_input(tmp_path):
    f = gf.compile(root, X)
    f.save(tmp_path / "saved.py")
    for call, message in [
        (lambda: gf.diagnose(f, X, vanishing=2, exploding=1), "vanishing <= exploding"),
        (lambda: gf.diagnose(f, X, vanishing="small"), "vanishing <= exploding"),
        (lambda: gf.diagnose(f, gf.spec((3,), "float64")), "needs values"),
        (lambda: gf.diagnose(f, X, optimize=False), "already has its options"),
        (lambda: gf.diagnose(gf.load(tmp_path / "saved.py"), X), "saved module"),
    ]:
        with pytest.raises(gf.GradfuseError, match=message):
            call()
