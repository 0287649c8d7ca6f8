"""Every code block of the manual runs, and its coverage table is what the code gives."""

import importlib.util
import pkgutil
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy
from exported import STRICT, build
from helpers import python

from gradfuse import cli

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in page.read_text()]


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":  # `make test` cannot run itself, and tests/test_examples.py runs the demo
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    else:
        assert program == "gradfuse" and cli.main(arguments) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    """A page's Python blocks are its model.py. The other blocks are commands to run on that, or output of either."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "model.py").write_text("\n".join(text for kind, text in blocks if kind == "python"))
    if page.name in ("frameworks.md", "torch.md"):  # whose threads would not let later tests fork safely
        if not all(map(importlib.util.find_spec, ("torch", "jax"))):
            pytest.skip("PyTorch or JAX is not installed")
        names, printed = {}, python("import model", tmp_path)
    else:
        names, printed = runpy.run_path("model.py"), capsys.readouterr().out
    for kind, text in blocks:
        if kind == "sh":
            for line in text.replace("\\\n", "").splitlines():
                run_command(line)
        elif kind == "console":
            line, _, output = text.removeprefix("$ ").partition("\n")
            capsys.readouterr()
            run_command(line)
            assert capsys.readouterr().out == output
        elif kind == "cpp":  # a whole program, for the C that the page exports
            (tmp_path / "main.c").write_text(text)
            build(["cc", *STRICT, "main.c", *tmp_path.glob("out/*.c"), "-Iout", "-lm", "-o", "main"])
            printed += build(["./main"])
        elif kind == "shell":  # commands that need more than gradfuse
            assert all(line.split()[0] in ("cc", "pip") for line in text.splitlines())
        elif kind == "py" and "f" not in names:  # an excerpt of gradfuse itself
            assert any(text in path.read_text() for path in (ROOT / "compiler").rglob("*.py"))
        elif kind == "c":
            assert text in names.get("native", names["f"]).c_source
        elif kind != "python":
            assert text in (names["f"].source if kind == "py" else {"text": printed}[kind])


def test_coverage_table(matches_file):
    page, table = ROOT / "docs" / "coverage.md", python("import coverage_table; coverage_table.main()", ROOT / "docs")
    if (np.__version__[:4], scipy.__version__[:5]) == ("2.4.", "1.17."):  # those that the page is generated with
        matches_file(page, table)
    # Other versions have other names. Those that they do have must be traced.
    found = dict(re.findall(r"^\| `([\w.]+)` \| (.*) \|$", table, re.MULTILINE))
    for path, names in re.findall(r"^\| `([\w.]+)` \| (.*) \|$", page.read_text(), re.MULTILINE):
        space = pkgutil.resolve_name(path)
        assert set(names.split(", ")) & set(getattr(space, "__all__", dir(space))) <= set(found[path].split(", "))
