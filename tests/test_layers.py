"""Imports run one way: between modules, between the parts that they belong to, and from the runtime to the compiler."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"compiler": "gradfuse.compiler", "runtime": "gradfuse.runtime", "src/gradfuse": "gradfuse"}
FILES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, package in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


def imported(tree):
    """The modules that code imports when it runs, inside functions too."""
    if isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING":
        return set()
    if isinstance(tree, ast.Import):
        return {alias.name for alias in tree.names}
    if isinstance(tree, ast.ImportFrom):
        return {name if (name := f"{tree.module}.{alias.name}") in FILES else tree.module for alias in tree.names}
    return set().union(*map(imported, ast.iter_child_nodes(tree)))


IMPORTS = {name: imported(ast.parse(path.read_text())) & FILES.keys() for name, path in FILES.items()}


def layer(name):
    return name.split(".")[1] if name.startswith(("gradfuse.compiler", "gradfuse.runtime")) else "public"


def part(name):
    """`gradfuse.compiler.passes`, say."""
    return name if layer(name) == "public" else ".".join(name.split(".")[:3])


@pytest.mark.parametrize("unit", [str, part, layer])
def test_imports_form_no_cycle(unit):
    sorter = graphlib.TopologicalSorter()
    for name, others in IMPORTS.items():
        sorter.add(unit(name), *{unit(other) for other in others} - {unit(name)})
    order = list(sorter.static_order())  # which raises CycleError, naming the cycle
    assert order.index(unit("gradfuse.compiler.ir")) < order.index(unit("gradfuse.runtime.compiled"))


def test_tracing_has_no_cycle_even_in_its_annotations():
    sorter = graphlib.TopologicalSorter()
    for name, path in FILES.items():
        if name.startswith("gradfuse.compiler.tracing"):
            sorter.add(name, *imported(ast.parse(path.read_text().replace("if TYPE_CHECKING:", "if True:"))))
    order = list(sorter.static_order())
    stages = [order.index(f"gradfuse.compiler.tracing.{name}") for name in ("cells", "tracer", "shadows", "trace")]
    assert stages == sorted(stages)
