"""The manual's Python examples run, and its coverage table is what the code gives."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import python

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    namespace = runpy.run_path("model.py")
    for excerpt in re.findall(r"```py\n(.*?)```", page.read_text(), re.DOTALL):  # generated code that a page shows
        assert excerpt in namespace["f"].source


def test_coverage_table(matches_file):
    matches_file(ROOT / "docs" / "coverage.md", python("import coverage_table; coverage_table.main()", ROOT / "docs"))
