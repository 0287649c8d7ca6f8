"""The report, read as a document. test_report_browser.py runs it."""

import linecache
import pickle
import re
import runpy
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import X

import gradfuse as gf
from gradfuse import cli
from gradfuse.runtime.display import drawing

HOSTILE = '</script><img src=x onerror="alert(1)">&amp;\\'


class Page(HTMLParser):
    """Each element as its attributes, with its `tag`, its `text` and the ids of those that it is `within`."""

    def __init__(self, text):
        super().__init__()
        self.html, self.elements, self.open = text, [], []
        self.feed(text)
        assert not self.open

    def handle_starttag(self, tag, attrs):
        element = dict(attrs, tag=tag, text="", within={parent.get("id") for parent in self.open})
        self.elements.append(element)
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.open[-4:]:
            element["text"] += data

    def find(self, within, *classes):
        inside = (x for x in self.elements if within in x["within"])
        return [x for x in inside if set(classes) <= set(x.get("class", "").split())]

    def linked(self, source, within, *classes):
        """The text of what is tied to the one source line that holds `source`."""
        (key,) = [x["data-at"] for x in self.find("source", "line") if source in x["text"] and "data-at" in x]
        return "\n".join(x["text"] for x in self.find(within, *classes) if key in x.get("data-at", "").split())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page(*args, **options):
    return Page(gf.report(*args, **options).read_text(encoding="utf-8"))


def wave(x):
    y = np.sin(x)
    z = np.exp(y)
    return np.sum(z * z)


def steps(x):
    for _ in range(40):
        x = np.tanh(x) * 1.1
    return np.sum(x)


def layers(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return np.sum(x)


def test_lines_are_linked_to_their_forward_and_backward_code():
    f = gf.compile(wave, X)
    found = page(f)
    assert "np.sin(x)" in found.linked("y = np.sin", "forward", "forward")
    assert "np.cos(x)" in found.linked("y = np.sin", "backward", "backward")
    assert "cos" not in found.linked("z = np.exp", "backward")
    assert "cos" in found.linked("y = np.sin", "graph", "node")
    module = f.source.split("\n")
    for line in found.find("forward", "line") + found.find("backward", "line"):
        assert line["text"] == module[int(line["data-n"]) - 1]
    assert [x["text"] for x in found.find("passes") if x.get("scope") == "row"] == list(f.stats.nodes)
    assert "+1 cos" in found.html
    assert not any(x.keys() & {"src", "srcset"} or not x.get("href", "#").startswith("#") for x in found.elements)
    assert "def layers" not in found.html and str(Path(__file__).parent) not in found.html


def test_loops_regions_and_recomputation_are_drawn():
    rolled = page(steps, X)
    assert "tanh" in rolled.linked("x = np.tanh(x) * 1.1", "graph", "node", "forward")
    assert len(rolled.find("graph", "group", "loop")) == 2 and rolled.find("graph", "node", "kept")
    assert "for " in rolled.linked("for _ in range(40)", "backward")
    assert page(wave, gf.spec((1_000_000,))).find("graph", "group", "fused")
    budgeted = page(steps, gf.spec(("n",)), max_sizes={"n": 4096}, memory_budget="600KiB")
    assert "tanh" in budgeted.linked("x = np.tanh(x) * 1.1", "graph", "node", "recomputed")
    assert "tanh" in budgeted.linked("x = np.tanh(x) * 1.1", "backward", "recomputed")
    assert budgeted.find("memory", "limit")


def test_the_chart_peaks_where_the_call_does():
    sizes = [64, 96, 48, 80, 72, 56]
    args = [np.ones(shape) / 64 for shape in zip(sizes, sizes[1:])], np.ones((128, 64))
    f = gf.compile(layers, *args)
    f.value_and_grad(*args)
    tracemalloc.start()
    f.value_and_grad(*args)
    measured = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = [int(bar["data-bytes"]) for bar in page(f).find("memory", "bar")]
    assert 0.8 * max(held) < measured < 1.1 * max(held) and held[0] < max(held) / 3


def test_native():
    found = page(wave, np.ones(50_000), backend="native")
    assert "cos_" in found.linked("y = np.sin", "c-nests", "backward")
    assert found.linked("y = np.sin", "c-functions") and "np.cos" in found.linked("y = np.sin", "backward")
    assert found.find("graph", "group", "fused") and "FOR_VECTORS(type" not in found.html
    assert len(found.find("c-functions", "line")) < 200


def test_other_kinds_of_function():
    def vector(x):
        return np.sin(x) * 2

    halves = page(vector, X)
    assert "np.cos" in halves.linked("return np.sin(x) * 2", "backward")
    assert "cos" in halves.linked("return np.sin(x) * 2", "graph", "node", "backward")
    assert "exp" in page(lambda x: np.exp(x) * 2, X).find("graph", "node", "kept")[0]["text"]
    assert not page(vector, X, argnums=None).find("backward")
    assert "np.sin" in page(gf.vmap(vector), np.ones((2, 3))).linked("return np.sin(x) * 2", "forward")
    assert "np.cos" in page(gf.grad(wave), X).linked("y = np.sin", "backward")
    assert "np.cos" in page(gf.hessian(wave), X).linked("y = np.sin", "backward")
    assert page(lambda x: x, 1.0).find("graph", "node")


def test_arguments_pick_the_path():
    def branching(x):
        if x[0] > 0:
            return np.sum(np.sin(x))
        return np.sum(np.tanh(x))

    f = gf.compile(branching, X)
    assert "np.cos" in page(f, X).linked("np.sum(np.sin(x))", "backward")
    assert "np.tanh" in page(f, -X).linked("np.sum(np.tanh(x))", "forward")


def test_two_files_of_one_name():
    parts = []
    for folder, call in ("a", "sin"), ("b", "sinh"):
        Path(folder).mkdir()
        Path(folder, "model.py").write_text(f"import numpy as np\ndef part(x):\n    return np.{call}(x)\n")
        parts.append(runpy.run_path(str(Path(folder, "model.py").absolute()))["part"])
    f = gf.compile(lambda x: np.sum(parts[0](x) * parts[1](x)), X)
    found = page(f)
    assert {"a/model.py", "b/model.py"} < {x.get("data-file") for x in found.elements}
    assert "np.cosh(" not in found.linked("np.sin(x)", "backward") and "np.cos(" in found.linked(
        "np.sin(x)", "backward"
    )
    assert "np.cosh(" in found.linked("np.sinh(x)", "backward")

    Path("a/model.py").write_text("# something else\n" * 5)
    linecache.checkcache()
    found = page(f)
    assert "changed since" in found.html and "np.cos(" in found.linked("np.sin(x)", "backward")


def defined(source, file, monkeypatch=None):
    """A function as a notebook makes it or, without `monkeypatch`, one that has no source."""
    if monkeypatch:
        monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    exec(compile(source, file, "exec"), namespace := {"np": np})
    return namespace["f"]


def test_no_source():
    found = page(defined("def f(x):\n    y = np.sin(x)\n    return y.sum()\n", "<stdin>"), X)
    (line,) = [x for x in found.find("source", "line") if x["data-n"] == "2"]
    assert any("np.cos" in x["text"] and x.get("data-at") == line["data-at"] for x in found.find("backward"))


def test_users_text_stays_text(monkeypatch):
    source = f"def f(p):\n    return np.sum(np.sin(p[{HOSTILE!r}]))  # {HOSTILE}\n"
    fn = defined(source, '<cell <img src=x>\n"1>', monkeypatch)
    fn.__name__ = HOSTILE
    f = gf.compile(fn, {HOSTILE: X, "<img>": X})
    found, cell = page(f), Page(f._repr_html_())
    assert "np.cos" in found.linked(HOSTILE, "backward")
    assert [x["tag"] for x in found.elements + cell.elements if x["tag"] in ("script", "img")] == ["script"]
    assert [path.parent for path in Path().rglob("*.html")] == [Path()]
    unquoted = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", gf.report(f, path="f.dot").read_text())
    assert not re.search('["<&]|img', unquoted)


def test_a_large_graph_is_summarised(monkeypatch):
    args = [gf.spec((n, n + 1)) for n in range(2, 22)], gf.spec((2,))
    f = gf.compile(layers, *args)
    whole = page(f)
    assert any("weights_19 f64[21,22]" in x["text"] or "w_19 " in x["text"] for x in whole.find("graph", "input"))
    assert len(whole.find("graph", "node")) > 100 and "summarised" not in whole.html
    for most in (30, 2):
        monkeypatch.setattr(drawing, "MOST_BOXES", most)
        found = page(f)
        assert len(found.find("graph", "node")) <= most and "summarised" in found.html
        assert found.linked("x = np.tanh(x @ w)", "graph", "node")


def test_dot():
    text = gf.report(wave, X, path="wave.dot").read_text()
    ids = {op: re.search(rf'(n\d+) \[label="(\w+ = )?{op} ', text)[1] for op in ("x", "sin", "exp", "cos")}
    edges = set(re.findall(r"(n\d+) -> (n\d+);", text))
    assert {(ids["x"], ids["sin"]), (ids["sin"], ids["exp"]), (ids["x"], ids["cos"])} <= edges
    assert (ids["sin"], ids["cos"]) not in edges
    text = gf.report(steps, X, path="steps.gv").read_text()
    assert text.count('label="loop: ') == 2 and text.count("{") == text.count("}")


def test_notebook_display():
    f = gf.compile(wave, X)
    for shown in (f, pickle.loads(pickle.dumps(f))):
        cell = Page(shown._repr_html_())
        code = [x["text"] for x in cell.elements if x["tag"] == "pre"][-1].strip()
        assert code in f.source and "np.cos" in code and "peak memory" in cell.html
        assert any(x["tag"] == "span" and x["text"] == "def" for x in cell.elements)


def test_notebook_display_after_a_first_call():
    for made in (gf.grad(wave), gf.hessian(wave)):
        assert made._repr_html_() is None
        made(X)
        assert "np.cos" in made._repr_html_()


def test_mistakes_lose_nothing():
    f = gf.compile(wave, X)
    assert gf.report(f) == Path("wave_report.html")
    Path("model.py").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for message, call in {
        "already has its options": lambda: gf.report(f, argnums=None),
        "needs arguments": lambda: gf.report(wave),
        "no folder": lambda: gf.report(f, path="missing/a.html"),
        "is a folder": lambda: gf.report(f, path="."),
        "no place for a report": lambda: gf.report(f, path="model.py"),
        "file's name": lambda: gf.report(f, path=3),
        "no graph": lambda: gf.report(pickle.loads(pickle.dumps(f))),
        "all of them, or none": lambda: gf.report(f, X, "out.html"),
        "shape": lambda: gf.report(f, np.ones(7)),
        "function is needed": lambda: gf.report(3.0, X),
    }.items():
        with pytest.raises((gf.GradfuseError, OSError, TypeError), match=message):
            call()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_command(capsys):
    Path("reported.py").write_text("import numpy as np\ndef loss(w):\n    return np.sum(np.sin(w))\n")
    command = ["report", "reported.py:loss", "--arg", "f32[n]"]
    for flags, name, start in [
        ([], "loss_report.html", "<!DOCTYPE"),
        (["--dot"], "loss_report.dot", "digraph"),
        (["-o", "x.dot"], "x.dot", "digraph"),
        (["--transform", "grad", "-o", "x.html"], "x.html", "<!DOCTYPE"),
    ]:
        assert cli.main(command + flags) == 0 and capsys.readouterr().out == f"wrote {name}\n"
        assert Path(name).read_text().startswith(start) and "cos" in Path(name).read_text()
    assert cli.main([*command, "--dot", "-o", "y.html"]) == 1 and "Name a .dot file" in capsys.readouterr().err
