"""Traced loops and conditionals under the transforms, a memory budget and the tools."""

import pickle
import re
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import close, python

import gradfuse as gf
from gradfuse import cli
from gradfuse.runtime import progress, variant

POINTS = np.array([[0.7, 0.4, 0.9], [0.2, 0.8, 0.3], [0.9, 0.6, 0.55]])  # each takes other paths
X, V = POINTS[0], np.array([0.3, -1.0, 0.5])


def branching(x):
    s = total = 0.0
    for i in range(40):
        if np.sin(i * 0.7) > x[0] - 0.5:
            s = s * 0.9 + x[1] * x[2]
        elif s > 0.3:
            s = s - np.sqrt(s) * x[2] * 0.1
        if s < -5:
            raise ValueError("the store is negative")
        total += s * s
    return total


def breaking(x):
    s = x[0]
    for _ in range(100):
        s = s * (1 + x[1] * 0.2) + np.sin(x[2]) * 0.1
        if s > 3:
            break
    return s * s


def ragged(x):
    y, total = np.concatenate([x, x * x, np.sin(x), np.cos(x)]), 0.0
    for i in range(1, 12):
        total = np.sin(total) + np.sum(y[:i] * y[:i]) * y[i]
    return total


def trajectory(x):
    out, s = [], x[0]
    while s < 5:
        s = s * 1.3 + x[1] * x[2]
        out.append(s * x[1])
    return np.array(out)


def appending(x):
    return np.sum(np.sin(trajectory(x)))


def nested(x):
    y = np.zeros(20)
    y[0] = x[0]
    for i in range(1, 20):
        v = y[i - 1] + x[1]
        while v > 0.5:
            v = v * x[2] * 0.7
        y[i] = v
    return np.sum(y**2)


@gf.custom_vjp
def fixed_point(a):
    r = a
    while abs(r - np.cos(a * r)) > 1e-15:
        r = np.cos(a * r)
    return r


def fixed_point_backward(saved, g):
    a, r = saved
    u, slope = g, -a * np.sin(a * r)
    while abs(u - (g + slope * u)) > 1e-14 * abs(g):
        u = g + slope * u
    return (-u * r * np.sin(a * r),)


fixed_point.defvjp(lambda a: (fixed_point(a), (a, fixed_point(a))), fixed_point_backward)


@gf.checkpoint
def block(s, x):
    return np.sin(np.tanh(s * x[0]) + x[1])


def wrapping(x):
    s, t = x[0], 0.0
    while t < 4:
        s = fixed_point(s * x[1]) * 0.5 if s > 0.6 else block(s, x)
        t = t + gf.scan(lambda c, k: (c * 0.5 + k * s, c), x[2], x)[0]  # noqa: B023
    return t * s


each_model = pytest.mark.parametrize("fn", [branching, breaking, ragged, appending, nested, wrapping])


def slopes(fn, x, step=1e-6):
    return np.stack([(fn(x + d) - fn(x - d)) / (2 * step) for d in step * np.eye(len(x))], -1)


def curvature(fn, x):
    return slopes(lambda y: slopes(fn, y, 1e-4), x, 1e-4)


def near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


def whole(f):
    assert f.stats.guards == f.stats.unrolled == []
    return f


@each_model
def test_hessians(fn):
    hessian = whole(gf.hessian(fn).compile(X))
    for x in POINTS:
        near(hessian(x), curvature(fn, x))


@each_model
def test_rows_of_a_vmap_take_their_own_paths(fn):
    values, gradients = whole(gf.vmap(gf.value_and_grad(fn)).compile(POINTS))(POINTS[::-1])
    close(values, [fn(x) for x in POINTS[::-1]])
    near(gradients, [slopes(fn, x) for x in POINTS[::-1]])


@pytest.mark.parametrize("fn", [branching, appending])
def test_products_with_a_vector(fn):
    jvp = whole(gf.compile(lambda x: gf.jvp(fn, (x,), (V,))[1], X))
    value, gradient = jvp.value_and_grad(POINTS[1])
    near(value, slopes(fn, POINTS[1]) @ V)
    near(gradient, curvature(fn, POINTS[1]) @ V)
    near(whole(gf.hvp(fn).compile(X, V))(POINTS[1], V), gradient)


def test_transforms_in_c():
    near(whole(gf.hessian(nested, backend="native").compile(X))(POINTS[1]), curvature(nested, POINTS[1]))
    near(gf.vmap(gf.grad(breaking), backend="native")(POINTS), [slopes(breaking, x) for x in POINTS])


def test_the_jacobian_of_a_result_whose_length_varies():
    jacobian = whole(gf.jacobian(trajectory).compile(X))
    assert len({len(trajectory(x)) for x in POINTS}) > 1
    for x in POINTS:
        near(jacobian(x), slopes(trajectory, x))


def test_a_scan_and_a_checkpoint_round_a_while():
    def outer(x):
        return gf.scan(lambda total, k: (total + gf.checkpoint(nested)(x * k), None), 0.0, np.array([1.0, 0.9]))[0]

    near(whole(gf.compile(outer, X)).grad(POINTS[2]), slopes(outer, POINTS[2]))


def test_a_rule_that_iterates_takes_its_own_steps_for_each_cotangent():
    def twice(a):
        pullback = gf.vjp(fixed_point, a)[1]
        return pullback(a)[0] + pullback(0 * a)[0]

    def exact(a):
        r = fixed_point(a[0])
        return -a[0] * r * np.sin(a[0] * r) / (1 + a[0] * np.sin(a[0] * r))

    near(whole(gf.compile(twice, 0.7)).grad(0.7), slopes(exact, X[:1])[0])


def test_an_inner_while_that_adds_a_constant():
    def halvings(x):
        total = 0.0
        for error in np.concatenate([x, 9 * x, 30 * x]):
            while error > 1:
                total, error = total + 1, error / 2
            total += error**2
        return total

    close(whole(gf.compile(halvings, X))(POINTS[1]), halvings(POINTS[1]))


def test_descent_until_it_converges():
    def steps(x):
        count = 0
        while x @ x > 1e-3:
            x, count = x - 0.1 * gf.grad(lambda y: y @ y if y[0] > 0 else 2 * y @ y)(x), count + 1
        return count

    f = whole(gf.compile(steps, X, argnums=None))
    for x, rate in (X, 0.8), (-X, 0.6):
        assert f(x) == np.ceil(np.log(1e-3 / (x @ x)) / np.log(rate**2))


@each_model
def test_checked_pickled_and_saved(fn, tmp_path):
    f, x = whole(gf.grad(fn).compile(X)), POINTS[1]
    assert gf.check(f, x).ok  # which runs the eager tape too
    f.save(tmp_path / "saved.py")
    for other in pickle.loads(pickle.dumps(f)), gf.load(tmp_path / "saved.py"):
        near(other.grad(x), slopes(fn, x))


def test_a_lazy_function_compiles_with_its_options_and_keywords():
    def scaled(x, y, *, scale):
        return x @ y * scale * bool(x[0] > 0), x[0]

    f = gf.grad(scaled, 1, has_aux=True).compile(X, V, scale=2.0)
    close(f.grad(X, V, scale=3.0)[0], 3 * X)
    close(f.grad(-X, V, scale=3.0)[0], 0 * X)


def relaxing(u, end):
    t = 0.0
    while t < end:
        u, t = u + 0.01 * np.sin(u), t + 0.01
    return u @ u


def in_stretches(u, end):
    total = 0.0
    for _ in range(8):
        total += relaxing(u * (1 + 1e-4 * total), end / 8)
    return total


def recording(u, end):
    t, seen = 0.0, []
    while t < end:
        u, t = u + 0.01 * np.sin(u), t + 0.01
        seen.append(u[1])
    return np.sum(np.array(seen) ** 2)


@pytest.mark.parametrize(
    "fn, budget, backend",
    [(relaxing, 1e5, "numpy"), (relaxing, 1e5, "native"), (in_stretches, 2e6, "numpy"), (recording, 1e5, "numpy")],
)
def test_a_budget_holds_for_any_number_of_steps(fn, budget, backend):
    u = np.linspace(0, 1, 300)
    f, free = whole(gf.compile(fn, u, 0.1, memory_budget=budget, backend=backend)), gf.grad(fn)
    assert not f.stats.numpy_calls
    for end in 0.0, 10.0:
        tracemalloc.start()
        gradient = f.grad(u, end)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - u.nbytes <= budget
        close(gradient, free(u, end))
    if fn is not relaxing:
        with pytest.raises(MemoryError, match=r"budget has room for [\d,]+ steps.*\n +while t < end:"):
            f.grad(u, 1e4)


def test_a_diagnosis_names_the_step_of_a_while():
    def falling(x):
        s = x[0]
        while s > -5:
            s = s - 0.125
            if s < 0.5:
                s = s + 0 * np.log(s + 0.01)
        return s

    cause = gf.diagnose(falling, np.ones(1)).cause
    assert (cause.op, cause.text, cause.step) == ("log", "s = s + 0 * np.log(s + 0.01)", 8)
    assert cause.steps[0].line == cause.line - 3


def test_a_diagnosis_counts_the_steps_that_ran_on_their_own():
    def falling(x):
        s, total = None, 0.0
        for _ in range(100):
            s = x[0] if s is None else s - 0.125
            for shift in 1, 0:
                total += np.sqrt(abs(s) + shift * 4)
            if s < -0.5:
                break
        return total

    cause = gf.diagnose(falling, np.ones(1)).cause
    assert (cause.op, cause.phase, [step.number for step in cause.steps]) == ("sqrt", "backward", [8, 1])


def test_a_diagnosis_counts_them_in_an_unrolled_loop_too():
    def falling(x):
        s, history = x[0], ()
        while s > 0:
            s, history = s - 0.2, (history, s)
            last = np.log(s)
        return last

    assert gf.compile(falling, X).stats.unrolled
    assert gf.diagnose(falling, X).cause.step == 3


def test_a_check_that_fails_inside_a_loop_is_traced_once_more(monkeypatch):
    def products(x, lengths):
        return sum(np.sum(x[: lengths[i]] * x[: lengths[i + 1]]) for i in range(10))

    lengths, traces, trace = np.full(11, 2), [], variant.trace_program
    f = gf.compile(products, X, lengths)
    monkeypatch.setattr(variant, "trace_program", lambda *args: traces.append(1) or trace(*args))
    lengths[4] = 1  # which NumPy broadcasts
    for _ in range(12):
        close(f(X, lengths), products(X, lengths))
    assert len(traces) <= 1


def in_python(x):
    for name in "abcdefghij":
        x = np.sin(x) + ord(name)
    return np.sum(x[:1] if x[0] > 0 else x[:, None])


def test_the_report_and_the_command_line_say_what_python_did(tmp_path, capsys):
    stats = gf.compile(in_python, X).stats
    page = gf.report(in_python, X, path=tmp_path / "page.html").read_text()
    assert cli.main(["show", f"{__file__}:in_python", "--example", f"{__file__}:EXAMPLE"]) == 0
    said = capsys.readouterr().err
    assert len(stats.guards) == len(stats.unrolled) == 1
    for note in *stats.guards, *stats.unrolled:
        assert f'<th scope="row">{note.line}</th>' in page
        assert re.search(f"{note.line}: \\w+: {re.escape(note.reason)}", said)


EXAMPLE = (X,)


def test_the_report_draws_arms_and_open_loops(tmp_path):
    page = gf.report(wrapping, X, path=tmp_path / "page.html").read_text()
    assert all(f">{title}</text>" in page for title in ("loop: while", "if true", "else"))


def test_a_profile_has_the_lines_of_an_inner_while():
    assert "v = v * x[2] * 0.7" in str(gf.profile(nested, X, seconds=0.01))


def test_progress_names_the_loop(monkeypatch):
    stages = []
    monkeypatch.setattr(progress, "stage", stages.append)
    line = gf.compile(in_python, X).stats.unrolled[0].line
    assert any(stage.startswith(f"unrolling the loop at {line}") for stage in stages)
    assert any("passes" in stage and line in stage for stage in stages)


RUNAWAY = """
import numpy as np
import gradfuse as gf

def spinning(x):
    s = 0.0
    while s < x:
        s = np.sin(s + x)
    return s

def growing(u):
    while u[0] < 2:
        u = np.sin(u * 1.5)
    return u.sum()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_loop_that_never_ends_can_be_stopped(backend, tmp_path):
    (tmp_path / "runaway.py").write_text(RUNAWAY)
    script = f"""
import faulthandler, os, resource, signal, threading
from runaway import *
signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.dump_traceback_later(120, exit=True)
spin = gf.compile(spinning, 2.0, argnums=None, backend={backend!r})
grow = gf.compile(growing, np.ones(1000), backend={backend!r})
grow.grad(np.full(1000, 3.0))
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    spin(2.0)
except KeyboardInterrupt:
    print("stopped", spin(-1.0))
room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**26
resource.setrlimit(resource.RLIMIT_AS, (room, room))
try:
    grow.grad(np.ones(1000))
except MemoryError as error:
    print(error)
print(grow.grad(np.full(1000, 3.0)).sum())
"""
    assert re.fullmatch(
        r"stopped 0.0\nrunaway.py:12: .*memory.*\n +while u\[0\] < 2:\n1000.0\n", python(script, tmp_path)
    )
