"""The generated code, with each line tied to the user's line that the comment above it names."""

from __future__ import annotations

import re
from itertools import count
from typing import NamedTuple

from gradfuse.compiler.backends import comments
from gradfuse.compiler.backends.c.building.linking import support_mark
from gradfuse.runtime.display.sources import Line, Sources
from gradfuse.runtime.display.text import Token, c_tokens, python_tokens

_HOUSEKEEPING = re.compile(r"\s*(del |return\b|_saved = |#[a-z]|$)")


class Listing(NamedTuple):
    name: str
    title: str
    lines: list[Line]

    @property
    def width(self) -> int:
        return max(
            (sum(2 if kind == "gap" else len(text) for kind, text in line.tokens) for line in self.lines), default=0
        )


def function_spans(lines: list[str], *names: str) -> list[range]:
    """Where a module has functions in NumPy. A native module keeps them under other names, and may have only halves."""
    starts = {line[4:].partition("(")[0]: i for i, line in enumerate(lines) if line.startswith("def ")}
    spans = [
        range(start, next(i for i in range(start, len(lines)) if not lines[i] and not lines[i + 1]))
        for start in (starts.get(f"_numpy_{name}", starts[name]) for name in names)
    ]
    in_halves = lines[spans[0][-1]].startswith("    return _result, _numpy_backward(")
    return function_spans(lines, "forward", "backward") if in_halves else spans


def input_names(source: str, name: str) -> list[str]:
    """The variables that a function takes its arguments apart into; none for `backward`, which is given others."""
    module = source.split("\n")
    span = function_spans(module, name)[0]
    targets, found, _ = " ".join(module[span.start + 2 : span.stop]).partition(" = _arguments(")
    return re.findall(r"[^\s(),]+", targets) if found else []


def _with_gap(tokens: list[Token]) -> list[Token]:
    """Set apart the spaces that line up a shape comment, which would push it out of a narrow pane."""
    if len(tokens) < 2 or tokens[-1].kind != "comment" or not "".join(token.text for token in tokens[:-1]).strip():
        return tokens
    kind, text = tokens[-2]
    code = text.rstrip()
    return [*tokens[:-2], Token(kind, code), Token("gap", text[len(code) :]), tokens[-1]]


def _linked(texts: list[str], style: comments.Style, first: int, sources: Sources) -> list[Line]:
    rows = python_tokens(texts) if style is comments.PYTHON else c_tokens(texts)
    lines = []
    for number, text, tokens, tags in zip(count(first + 1), texts, rows, comments.read(texts, sources.origins, style)):
        link = (sources.keys(tag.origin for tag in tags), tags[-1].phase.value) if tags else ("", "")
        lines.append(Line(number, _with_gap(tokens), *(("", "") if _HOUSEKEEPING.match(text) else link)))
    return lines


def python_listings(source: str, names: list[str], sources: Sources) -> list[Listing]:
    """`forward` and `backward`; or one function, cut where its backward pass starts."""
    module, functions = source.split("\n"), []
    for span in function_spans(module, *names):
        texts = module[span.start : span.stop]
        functions.append(_linked(texts, comments.PYTHON, span.start, sources))
    if len(functions) == 1:
        (lines,) = functions
        cut = next((i for i, line in enumerate(lines) if line.role in ("backward", "recomputed")), None)
        functions = [lines] if cut is None else [lines[:cut], lines[cut:]]
    note = " in NumPy" * any(line.startswith("def _numpy_") for line in module)
    if len(functions) == 1:
        return [Listing("forward", f"Value{note}", functions[0])]
    return [Listing("forward", f"Forward{note}", functions[0]), Listing("backward", f"Backward{note}", functions[1])]


def c_listings(source: str, sources: Sources) -> list[Listing]:
    texts = source.rpartition(support_mark())[0].split("\n")
    lines = _linked(texts, comments.C, 0, sources)
    functions, nests = Listing("c-functions", "C: functions", []), Listing("c-nests", "C: loop nests", [])
    current = nests
    for text, line in zip(texts, lines):
        current = functions if text.startswith("#if !defined(GRADFUSE_ONLY)") else current
        current.lines.append(line)
        current = nests if text == "#endif" else current
    return [functions, nests]
