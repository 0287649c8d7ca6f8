"""An op with a body that is defined outside gradfuse gets the passes and the tools by declaring that body."""

import inspect

import numpy as np
import pytest
from helpers import close

import gradfuse as gf
from gradfuse.compiler.autodiff.adjoint import pull_back
from gradfuse.compiler.ir import Op
from gradfuse.compiler.ir.verifier import verify
from gradfuse.compiler.tracing.program import call_routed
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current

X = np.array([0.3, 0.5, 0.9])


class Twice(Op):
    """`body(body(x, *captures), *captures)`."""

    bodies = ("body",)

    def infer(self, x, *captures, body):
        return x

    def evaluate(self, x, *captures, body):
        return body(*body(x, *captures), *captures)[0]

    def render(self, writer, node, x, *captures):
        body, rest = writer.literal(node.params["body"]), "".join(f", {name}" for name in captures)
        return f"{body}(*{body}({x}{rest}){rest})[0]"

    def vjp(self, i, g, out, x, *captures, body):
        trace = current()
        (result,) = trace.call(body, [*trace.call(body, [x, *captures]), *captures])
        (found,) = pull_back(trace, [(x, *captures)[i].node], [(result.node, g.node)], sparse=False, marked=True)
        return trace.wrap(found)

    def repeats(self, node):
        return 2

    def title(self, node):
        return "two rounds"


TWICE = Twice("twice")


def twice(step, x):
    trace, recording = current(), Recording()
    own = trace.input(x.node.type)
    body, captures = recording.close([own], [call_routed(step, [trace.wrap(own)], {}).node])
    return trace.wrap(trace.add(TWICE, (x.node, *captures), {"body": body}))


def model(x, data):
    def step(y):
        wave = np.sin(y * data)
        return wave + np.sin(y * data) + gf.stop_gradient(np.where(True, 0.0, np.tanh(y)))

    twice(np.cos, x)
    return np.sum(twice(step, x) * twice(step, x))


def plain(x, data):
    return np.sum((2 * np.sin(2 * np.sin(x * data) * data)) ** 2)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("shape", [3, "n"])
def test_it_compiles_and_differentiates(backend, shape, tmp_path):
    f = gf.compile(model, gf.spec(shape), gf.spec(shape), backend=backend)
    verify(f.graph)
    f.save(tmp_path / "module.py")
    for form in f, gf.load(tmp_path / "module.py"):
        value, gradient = form.value_and_grad(X, X[::-1].copy())
        close([value, *gradient], [plain(X, X[::-1]), *gf.grad(plain)(X, X[::-1])])


def test_it_gets_cse_and_dce_round_its_body_and_inside():
    (node,) = [node for node in gf.compile(model, X, X, argnums=None).graph.nodes if node.op is TWICE]
    assert [step.op.name for step in node.params["body"].nodes if step.inputs].count("sin") == 1
    assert not {"tanh", "cos", "stop_gradient"} & {step.op.name for step in node.params["body"].nodes}


def test_a_decision_can_evaluate_it():
    f = gf.compile(lambda x: x.sum() if twice(np.sin, x)[0] > 0 else -x.sum(), X)
    close([f(X), f(-X)], [X.sum()] * 2)


def test_the_report_draws_its_body(tmp_path):
    page = gf.report(model, X, X, path=tmp_path / "report.html", argnums=None).read_text()
    assert "two rounds" in page and "wave = sin" in page


def test_the_profiler_times_the_lines_of_its_body():
    lines = {line.text: line for line in gf.profile(model, X, X, argnums=None, seconds=0).lines}
    assert lines["wave = np.sin(y * data)"].line == inspect.getsourcelines(model)[1] + 2
    assert lines["wave = np.sin(y * data)"].forward_seconds > 0
