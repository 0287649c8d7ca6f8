"""A child that is forked while another thread compiles can compile too."""

import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from helpers import X

import gradfuse as gf
from gradfuse.compiler.ir import Graph
from gradfuse.runtime import variant

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


class Pause:
    """Holds another thread at some point of its work, while this one forks."""

    def __init__(self):
        self.reached, self.forked, self.parent = threading.Event(), threading.Event(), os.getpid()

    def __call__(self):
        if os.getpid() == self.parent:
            self.reached.set()
            self.forked.wait(60)

    def holds_in_child(self, work, check):
        thread = threading.Thread(target=work)
        thread.start()
        assert self.reached.wait(60)
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            try:
                os._exit(int(not check()))
            finally:
                os._exit(2)
        self.forked.set()
        thread.join()
        return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_fork_while_another_thread_traces(backend, monkeypatch):
    pause, trace = Pause(), variant.trace_program
    monkeypatch.setattr(variant, "trace_program", lambda *args: (pause(), trace(*args))[1])
    slope = gf.grad(lambda x: x @ x, backend=backend)
    assert pause.holds_in_child(lambda: slope(X), lambda: gc.isenabled() and np.array_equal(slope(X), 2 * X))
    assert gc.isenabled()


def test_a_fork_while_another_thread_finds_a_cached_property(monkeypatch):
    pause, find = Pause(), vars(Graph)["ops"].func
    monkeypatch.setattr(vars(Graph)["ops"], "func", lambda graph: (pause(), find(graph))[1])
    assert pause.holds_in_child(lambda: gf.grad(np.sum)(X), lambda: np.array_equal(gf.grad(np.sum)(X), [1, 1, 1]))


def test_a_fork_while_a_compile_imports(monkeypatch, tmp_path):
    pause, trace = Pause(), variant.trace_program
    (tmp_path / "slow_to_import.py").write_text(f"import sys\nsys.modules[{__name__!r}].in_import()\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "in_import", lambda: (pause.reached.set(), time.sleep(0.2)))
    monkeypatch.setattr(variant, "trace_program", lambda *args: __import__("slow_to_import").WHOLE and trace(*args))
    assert pause.holds_in_child(lambda: gf.grad(np.sum)(X), lambda: np.array_equal(gf.grad(np.sum)(X), [1, 1, 1]))
    del sys.modules["slow_to_import"]
