"""What a compiled function shows of itself in a notebook, and the summary that the report shares."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradfuse.compiler.ops import syntax
from gradfuse.runtime.display.listings import function_spans
from gradfuse.runtime.display.text import counted, python_tokens, render, size

if TYPE_CHECKING:
    from gradfuse.runtime.stats import Value
    from gradfuse.runtime.variant import Variant

_MOST_LINES = 400  # a notebook stores what it displays


def main_functions(variant: Variant) -> list[str]:
    """The functions of the module that give the gradient or, if there is none, the value."""
    if not variant.no_gradient:
        return ["value_and_grad"]
    return ["value"] if "\ndef backward(*args):" in variant.text.source else ["forward", "backward"]


def signature(variant: Variant) -> list[str]:
    return [line.strip() for line in (variant.module.__doc__ or "").split("\n")[1:] if line.strip()]


def summary(variant: Variant) -> dict[str, str]:
    def total(values: list[Value]) -> str:
        return f"{counted(len(values), 'value')}, {size(sum(value.bytes for value in values))}" if values else ""

    stats, counts = variant.stats, list(variant.stats.nodes.values())
    facts = {
        "back end": "PyTorch" if variant.backend == "torch" else "NumPy" if variant.text.c_source is None else "native",
        "nodes": f"{counts[0]:,} traced, {counts[-1]:,} compiled",
        "peak memory": size(stats.peak_bytes),
        "kept": total(stats.kept),
        "recomputed": total(stats.recomputed)
        and f"{total(stats.recomputed)}, {stats.recompute_cost:.2f} forward passes",
        "disconnected": ", ".join(stats.disconnected),
        "left to NumPy": ", ".join(stats.numpy_calls),
        "waits": ", ".join(dict.fromkeys(note.line for note in stats.waits)),
        "guards": ", ".join(dict.fromkeys(note.line for note in stats.guards)),
        "unrolled": ", ".join(dict.fromkeys(note.line for note in stats.unrolled)),
    }
    return {name: syntax.printable(fact) for name, fact in facts.items() if fact}


def notebook_html(variant: Variant) -> str:
    module, lines = variant.text.source.split("\n"), list[str]()
    for span in function_spans(module, *main_functions(variant)):
        lines += [""] * bool(lines) + module[span.start : span.stop]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["", f"# ... and {counted(len(lines) - _MOST_LINES, 'more line')}: see gf.report"]
    name = syntax.printable(variant.name)
    values = {"signature": signature(variant), "summary": summary(variant), "lines": python_tokens(lines)}
    return render("notebook.html.j2", name=name, **values)
