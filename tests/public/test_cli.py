import subprocess
import sys

import numpy as np
import pytest
from helpers import close

import gradfuse as gf
from gradfuse.cli import main

MODEL = """
import numpy as np

def loss(w, x, kind="square"):
    z = x @ w
    return np.mean(z**2 if kind == "square" else z)

def nested(p, scale):
    return scale * np.sum(p["w"] ** 2)

def frozen(w):
    import gradfuse as gf
    return np.sum(w * gf.stop_gradient(w))

def example():
    return np.ones(3), np.ones((4, 3))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("x = 1\nraise RuntimeError('no data')")
    (tmp_path / "bad.npy").write_text("text")
    np.save(tmp_path / "x.npy", np.ones((4, 3)))
    np.savez(tmp_path / "p.npz", w=np.ones(2))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize(
    "arguments",
    ["--arg f64[3] --arg f64[n,3]", "--arg float64[3] --arg x.npy", "--example model.py:example"],
)
def test_compile(run, arguments):
    assert run(f"compile model.py:loss {arguments} -o out.py") == (0, "wrote out.py\n", "")
    close(gf.load("out.py").grad(np.ones(3), np.ones((4, 3))), 6)


@pytest.mark.parametrize("p", ["p.npz", "{'w':f64[2]}"])
@pytest.mark.parametrize("scale", ["-0.5", "f64[]"])
def test_nested_arguments_literals_and_argnums(run, p, scale):
    assert run(f"compile model.py:nested --arg {p} --arg {scale} --argnums 0,1")[0] == 0
    np.testing.assert_equal(gf.load("nested_grad.py").grad({"w": np.ones(2)}, 3.0), ({"w": [6, 6]}, 2))


def test_show(run):
    line = "show model.py:loss --arg f32[3] --arg f32[4,3] --arg 'plain'"
    assert "# model.py:5  z = x @ w" in run(line)[1]
    assert "backward of" not in run(f"{line} --ir trace")[1]
    assert "backward of model.py:5" in run(f"{line} --ir")[1]


def test_check(run):
    status, out, _ = run("check model.py:loss --arg f64[3] --arg f64[n,3]")
    assert status == 0 and out.endswith("check passed\n")
    status, out, _ = run("check model.py:frozen --arg f64[3]")
    assert status == 1 and out.endswith("check FAILED\n")


@pytest.mark.parametrize(
    "line, message",
    [
        ("show model.py --arg 1.0", "does not name a function"),
        ("show missing.py:f --arg 1.0", "no file missing.py"),
        ("show missing.module:f --arg 1.0", "No module named 'missing'"),
        ("show model.py:los --arg 1.0", "It defines: loss, nested"),
        ("show broken.py:f --arg 1.0", "broken.py:2: importing broken.py failed: RuntimeError: no data"),
        ("show model.py:loss", "no arguments"),
        ("show model.py:loss --arg f64[3", "not a spec"),
        ("show model.py:loss --arg f65[3]", "not a dtype"),
        ("show model.py:loss --arg __import__('os').getpid()", "not a spec"),
        ("show model.py:loss --arg bad.npy", "cannot read bad.npy"),
        ("show model.py:loss --arg none.npy", "No such file"),
        ("show model.py:loss --arg f64[2] --arg f64[4,3]", "model.py:5: matmul: shapes"),
        ("show model.py:loss --example model.py:example --ir nope", "Choose from: trace"),
        ("compile model.py:loss --example model.py:example -o no/out.py", "no folder no"),
        ("compile model.py:loss --example model.py:example -o model.py", "own file"),
    ],
)
def test_one_clear_message(run, line, message):
    status, out, err = run(line)
    assert (status, out) == (1, "") and message in err and err.count("gradfuse: ") == 1 and "Traceback" not in err


def test_a_package_module_from_a_new_process(run, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "inner.py").write_text(MODEL)
    line = [sys.executable, "-m", "gradfuse", "check", "package.inner:loss", "--example", "package.inner:example"]
    assert subprocess.run(line, capture_output=True, text=True).stdout.endswith("check passed\n")
