"""`gradfuse profile` and `gradfuse diagnose`, and the progress of a compile on a terminal."""

import io
import os
import select
import sys
import time

import numpy as np
import pytest

import gradfuse as gf
from gradfuse.cli import main
from gradfuse.runtime import progress, variant

MODEL = """
import numpy as np

def loss(w):
    y = np.log(w)
    return np.sum(y * y)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    np.save(tmp_path / "w.npy", np.array([1.0, -1.0]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_profile(run):
    status, out, err = run("profile model.py:loss --arg f64[n] --seconds 0")
    assert status == 0 and "peak bytes" in out and "model.py:5  y = np.log(w)" in out and "random values" in err


def test_diagnose(run):
    status, out, err = run("diagnose model.py:loss --arg w.npy")
    assert (status, err) == (1, "") and "model.py:5: log made nan from -1 in the forward pass" in out
    status, out, _ = run("diagnose model.py:loss --arg f64[3] --exploding 1e-3")
    assert status == 0 and "1 of 1 parameters flagged" in out


class Terminal:
    def __init__(self):
        self.reader, writer = os.openpty()
        self.stream, self.text = os.fdopen(writer, "w"), ""

    def wait_for(self, words):
        deadline = time.monotonic() + 30
        while words not in self.text:
            assert select.select([self.reader], [], [], max(deadline - time.monotonic(), 0))[0], self.text
            self.text += os.read(self.reader, 4096).decode()

    def screen(self):
        """What is left on the current line."""
        self.stream.write("\0")
        self.stream.flush()
        self.wait_for("\0")
        shown = ""
        for part in self.text.removesuffix("\0").split("\r"):
            shown = part + shown[len(part) :]
        return shown.strip()


@pytest.fixture
def terminal():
    if not hasattr(os, "openpty"):
        pytest.skip("there are no pseudo-terminals here")
    made = Terminal()
    yield made
    made.stream.close()
    os.close(made.reader)


def holding(monkeypatch, owner, name, wait):
    """Make a stage of compiling last until `wait` returns."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (wait(), original(*args, **kwargs))[1])


@pytest.mark.parametrize("command", ["compile", "show", "check", "diagnose", "profile --seconds 0"])
def test_a_long_compile_shows_its_stages(run, terminal, monkeypatch, command):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.005)
    holding(monkeypatch, variant, "trace_program", lambda: terminal.wait_for("compiling loss: tracing"))
    holding(monkeypatch, variant, "summarise", lambda: terminal.wait_for("running the passes"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal.stream)
        status, out, _ = run(f"{command} model.py:loss --arg 2.0")
    assert status == 0 and "compiling" not in out and terminal.screen() == ""


def test_a_script_shows_a_long_compile_too(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    holding(monkeypatch, variant, "trace_program", lambda: terminal.wait_for("compiling sum: tracing"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal.stream)
        gf.compile(np.sum, np.ones(3))
    assert "tracing" in terminal.text and terminal.screen() == ""


def test_c_builds_are_shown_even_when_they_come_later(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.shown_on(terminal.stream):
        f = gf.compile(np.sum, np.ones(3), backend="native")
        assert terminal.screen() == ""
        terminal.text = ""
        assert "def value(" in f.source  # which also writes the functions that come on demand
        names = f._module.value.__globals__
        names["exec"] = lambda *given: (terminal.wait_for("compiling sum: building C"), exec(*given))  # of the builder
        assert f.value(np.ones(3)) == 3
    assert "building C" in terminal.text and terminal.screen() == ""


def test_an_error_starts_on_a_clean_line(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), progress.shown_on(terminal.stream), progress.compiling("f\x1b", "tracing"):
        terminal.wait_for(r"f\x1b: tracing")
        raise KeyboardInterrupt
    assert terminal.screen() == ""


def test_nothing_is_shown_for_a_short_compile_or_off_a_terminal(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    with progress.shown_on(terminal.stream):
        gf.compile(np.sum, np.ones(3))
    assert terminal.screen() == "" and terminal.text == "\0"
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.shown_on(pipe := io.StringIO()):
        assert not progress.is_shown()
        gf.compile(np.sum, np.ones(3))
    assert pipe.getvalue() == ""
