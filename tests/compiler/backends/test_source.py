"""The generated source: golden files, the same bytes every time, and users' text as text."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import golden_models
import numpy as np
import pytest
from helpers import close

import gradfuse as gf

HERE = Path(__file__).parents[2]


@pytest.mark.parametrize("name", golden_models.MODELS)
def test_golden(name, matches_file):
    matches_file(HERE / "golden" / f"{name}.py", golden_models.source(name))


def test_the_same_bytes_in_any_process():
    code = "import golden_models as g; print(*map(g.source, g.MODELS))"
    expected = " ".join(map(golden_models.source, golden_models.MODELS)) + "\n"
    for seed in "1", "2":
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=HERE,
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
        )
        assert done.stdout == expected, done.stderr


@pytest.mark.parametrize("text", ['"""\nraise SystemExit', "a'b\\", "{{ 7 * 7 }}", "\r\x0c\u2028\0", "np", "ﬁ", "1"])
def test_keys_and_static_text_stay_text(text, tmp_path):
    def fn(p, label):
        return p[text] * p["fi"], {text: label}

    p = {text: 2.0, "fi": 3.0}
    gf.compile(fn, p, text, has_aux=True).save(tmp_path / "module.py")
    assert gf.load(tmp_path / "module.py").value_and_grad(p, text) == ((6.0, {text: text}), {text: 3.0, "fi": 2.0})


def test_names_that_generated_code_also_uses():
    def fn(range, forward, _arguments):
        t, d_t = np.exp(range), forward * 2  # """ and a backslash \
        größe = t * d_t + _arguments
        return größe.sum() + größe.max()

    f = gf.compile(fn, np.zeros(2), 1.0, 1.0)
    close(f.grad(np.zeros(2), 1.0, 1.0), 3)
    assert "größe" in {node.id for node in ast.walk(ast.parse(f.source)) if isinstance(node, ast.Name)}
