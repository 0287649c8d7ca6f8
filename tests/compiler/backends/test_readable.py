"""Generated source as a reader meets it: names, headings and the length of lines."""

import ast
import re
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from corpus import programs

import gradfuse as gf
from gradfuse.compiler.backends import wrapping

WORKLOADS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "workloads.py"))["WORKLOADS"]
X = np.linspace(0.1, 0.9, 8)


def function(source, name):
    return next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)


def assigned(tree):
    targets = (target for node in ast.walk(tree) if isinstance(node, ast.Assign) for target in node.targets)
    return Counter(
        x.id for t in targets for x in ast.walk(t) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
    )


def test_a_training_step():
    loss, (params, *data) = WORKLOADS["transformer"]()
    adam = gf.optim.adam()

    def step(params, state, x, mask, target):
        value, gradient = gf.value_and_grad(loss)(params, x, mask, target)
        return *adam.update(params, gradient, state), value

    source = gf.compile(step, params, adam.init(params), *data, argnums=None).source
    names = assigned(function(source, "value"))
    assert len(names) > 200 and max(names.values()) == 1
    assert not [name for name in names if re.fullmatch(r"_?t_?\d*", name)]
    assert {"scores_1", "d_scores_1", "norm_root", "d_params_1_up", "new_exp_avg_0_q"} <= names.keys()
    assert (
        source.index("# workloads.py:118") < source.index("# backward of workloads.py:118") < source.index("d_scores")
    )
    assert max(map(len, source.splitlines())) <= 120


def test_a_derivative_has_the_name_of_its_value():
    def layer_norm(x):
        mean = np.mean(x)
        return (x - mean) / np.std(x)

    def loss(p):
        h = p["query"]
        h = np.tanh(layer_norm(h))
        h = np.sin(h * p["key"])
        return np.sum(h * h * h)

    f = gf.compile(loss, p := {"query": X, "key": 2.0})
    text = ast.unparse(function(f.source, "value_and_grad")).replace("return (result,", "return (locals(),")
    exec(text, scope := dict(vars(f._module)))
    values = scope["value_and_grad"](p)[0]
    assert {"layer_norm_mean", "d_query", "d_key"} <= values.keys()
    np.testing.assert_allclose(values["d_h_1"], 3 * values["h_1"] ** 2)


def test_nested_transforms_say_what_they_are():
    def wave(x):
        return np.sum(np.sin(x) ** 3)

    line = f"test_readable.py:{wave.__code__.co_firstlineno + 1} "
    assert f"# tangent of backward of {line}" in gf.hessian(wave).compile(X).source
    source = gf.compile(lambda x: np.sum(gf.grad(wave)(x) ** 2), X, backend="native").c_source
    assert f"/* backward of {line}" in source and f"/* backward of backward of {line}" in source


def test_a_native_module_holds_its_own_function():
    loss, args = WORKLOADS["logistic"]()
    f = gf.compile(loss, *args, backend="native")
    assert len(f.source.splitlines()) < 250 and "subprocess" not in f.source
    assert max(map(len, (f.source + f.c_source).splitlines())) <= 120
    assert "d_w" in " ".join(re.findall(r"^static void (\w+)_loop\(", f.c_source, re.MULTILINE))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", list(programs.PROGRAMS)[::4])
def test_no_line_is_too_long(name):
    fn, args = programs.PROGRAMS[name]()
    assert max(map(len, gf.compile(fn, *args).source.splitlines())) <= 120


LONG = "a_rather_long_name_for_a_value"
MESSAGE = "it said " * 9 + "\n" + '"no" \\ ' * 30 + "x" * 200
LINES = [
    f"{LONG} = {' + '.join([f'2 * {LONG}[:, 1:] ** -3'] * 6)}",
    f"{', '.join([LONG] * 5)} = f({', '.join([f'k=-{LONG}'[2:]] * 5)}, out={LONG})  # f64[3]",
    f"return {LONG}, {{{', '.join([repr('key, (]: #') + f': [{LONG}]'] * 7)}}}",
    f"{LONG}[{LONG}, {LONG}] += {LONG} if not {LONG} < {LONG} else {LONG} or {LONG}",
    f"for {', '.join([LONG] * 4)} in zip({', '.join([LONG] * 4)}):",
    f"if {' and '.join([f'{LONG} >= 1e-05'] * 5)}:",
    f"raise ValueError({MESSAGE!r}) from None",
    f"raise ValueError({LONG}, {LONG}, f'{{{LONG}}} is not what it ought to be')",
]


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("depth", [1, 12])
def test_wrapping_keeps_the_meaning(line, depth):
    def parsed(lines):
        head = [f"{'    ' * level}if 1:" for level in range(depth)]
        return ast.dump(ast.parse("\n".join([*head, *lines, *[f"{'    ' * depth}    pass"] * line.endswith(":")])))

    lines = wrapping.python("    " * depth + line)
    assert parsed(lines) == parsed(["    " * depth + line]) and max(map(len, lines)) <= 120


def test_a_long_deletion_becomes_several():
    names = [f"{LONG}_{i}" for i in range(9)]
    lines = wrapping.python(f"del {', '.join(names)}")
    assert [x.id for line in lines for x in ast.parse(line).body[0].targets] == names and max(map(len, lines)) <= 120


def test_a_long_docstring_stays_one():
    lines = wrapping.python(f'    """{"A word, " * 20}or two."""')
    assert ast.literal_eval("\n".join(lines).strip()).split() == ["A", "word,"] * 20 + ["or", "two."]
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        lambda x: np.sum((x[2:] - 2 * x[1:-1] + x[:-2]) ** 2),
        lambda x: np.sum(np.diff(x, 2) * x[1:-1]) + np.sum(np.diff(x) * x[1:]),
        lambda x: np.sum(x[1:][:-2] * x[3:] * x[:-1][1:-1]),
        lambda x: np.sum(np.concatenate([x[2:], x[:2]]) * x),
    ],
)
def test_lengths_that_are_always_equal_need_no_guard(fn):
    f = gf.compile(fn, gf.spec("n"))
    assert not f.stats.guards and "raise" not in ast.unparse(function(f.source, "value_and_grad"))
    for n in range(6):
        np.testing.assert_allclose(f(X[:n]), fn(X[:n]))


def test_lengths_that_differ_in_a_short_array_keep_their_guard():
    f = gf.compile(lambda x: np.sum(np.concatenate([np.ones(2), x[2:]]) * x), gf.spec("n"))
    assert "raise PathError" in ast.unparse(function(f.source, "value_and_grad"))
