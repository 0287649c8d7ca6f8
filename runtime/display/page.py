"""The report's parts, gathered for its templates."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import NamedTuple

from gradfuse.compiler.backends.c.fusion.regions import Thrift
from gradfuse.compiler.backends.c.lowering.graphs import UnsupportedError
from gradfuse.compiler.backends.c.schedules import schedule
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.ir import Graph, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.passes.memory.budget import parse_bytes
from gradfuse.runtime.display import boxes, drawing, listings, memory, notebook, passes, patterns
from gradfuse.runtime.display.sources import Sources
from gradfuse.runtime.display.text import render, size
from gradfuse.runtime.stats import Value
from gradfuse.runtime.variant import Options, Variant

_MOST_ROWS = 100


class Figure(NamedTuple):
    name: str
    boxes: list[boxes.Box]
    results: int  # bytes


def _graphs(variant: Variant) -> dict[str, Graph]:
    graphs, names = variant.graphs, notebook.main_functions(variant)
    assert graphs is not None
    return dict(zip(names, graphs.halves if graphs.halves and variant.no_gradient else [graphs.main]))


def _boxes(variant: Variant, name: str, graph: Graph) -> list[boxes.Box]:
    graphs = variant.graphs
    assert graphs is not None
    saved = range(len(graphs.value.outputs), len(graph.outputs)) if name == "forward" else ()
    if variant.text.c_source is not None:
        with contextlib.suppress(UnsupportedError):  # then the module runs its NumPy form
            return boxes.from_schedule(schedule(graph, Thrift(graphs.budgeted), lambda step: 0), saved)
    return boxes.from_graph(graph, variant.text.scope_class(Prelude(), graph, graphs.budgeted), saved)


def _figure(variant: Variant, name: str, graph: Graph) -> Figure:
    found = _boxes(variant, name, graph)
    inputs = (box for box in found if box.role == "input")
    for box, variable in zip(inputs, listings.input_names(variant.text.source, name)):
        box.title = variable
    return Figure(name, found, sum(node.type.nbytes for node in graph.outputs))


def _figures(variant: Variant) -> list[Figure]:
    token = sizes.BOUNDS.set(variant._bounds)
    try:
        return [_figure(variant, name, graph) for name, graph in _graphs(variant).items()]
    finally:
        sizes.BOUNDS.reset(token)


def _largest(values: list[Value]) -> list[tuple[str, str, int, int]]:
    """The name, line, number and total bytes of like values."""
    rows = [(syntax.printable(x.name), syntax.printable(x.line), n, n * x.bytes) for x, n in Counter(values).items()]
    return sorted(rows, key=lambda row: -row[3])[:_MOST_ROWS]


def html(variant: Variant, options: Options, census: passes.Census | None) -> str:
    origins = (node.origin for graph in _graphs(variant).values() for node in graph.walk())
    sources, text = Sources([variant.place, *origins, *sorted(variant.user_lines)]), variant.text
    budget = None if options.memory_budget is None else parse_bytes(options.memory_budget)
    schedules, functions = _figures(variant), notebook.main_functions(variant)
    code = [listings.python_listings(text.source, functions, sources)]
    code += [listings.c_listings(text.c_source, sources)] if text.c_source else []
    values = {"Kept for the backward pass": variant.stats.kept, "Recomputed": variant.stats.recomputed}
    return render(
        "report.html.j2",
        name=syntax.printable(variant.name),
        signature=notebook.signature(variant),
        summary=notebook.summary(variant) | ({} if budget is None else {"budget": size(budget)}),
        code=code,
        files=sources.files(),
        charts={x.name: memory.chart(x.boxes, sources, x.results, budget) for x in schedules},
        drawings={x.name: drawing.draw(x.boxes, sources) for x in schedules},
        patterns=[patterns.picture(syntax.printable(path), found) for path, found in variant.patterns[:_MOST_ROWS]],
        most_boxes=drawing.MOST_BOXES,
        passes=passes.table(variant.stats.nodes, census),
        values={title: _largest(found) for title, found in values.items() if found},
        in_python=[tuple(map(syntax.printable, row)) for row in variant.stats.in_python()[:_MOST_ROWS]],
        most_rows=_MOST_ROWS,
        module=text.source,
    )


def dot(variant: Variant) -> str:
    """The whole graph, however large, for Graphviz."""
    schedules = _figures(variant)
    numbers = {box: i for i, box in enumerate(box for x in schedules for box in boxes.leaves(x.boxes))}
    edges = [(numbers[source], i) for box, i in numbers.items() for source in box.inputs if source in numbers]
    return render("graph.dot.j2", name=variant.name, schedules=schedules, numbers=numbers, edges=edges)
