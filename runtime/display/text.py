"""Text for display: templates that escape it, sizes, and code cut into coloured tokens."""

from __future__ import annotations

import contextlib
import functools
import keyword
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from gradfuse.compiler.backends.text import templates
from gradfuse.compiler.ops import syntax

_KINDS = {"COMMENT": "comment", "NUMBER": "number", "STRING": "string"}
_C_TOKENS = re.compile(
    r'(?P<comment>/\*.*?\*/)|(?P<string>"[^"\n]*")|(?P<number>\b\d[\w.]*)'
    r"|(?P<keyword>^#\w+|\b(?:break|char|const|continue|do|else|for|if|int|restrict|return|static|void|while)\b)",
    re.DOTALL | re.MULTILINE,
)


class Token(NamedTuple):
    kind: str  # "" for plain text
    text: str


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(text: str, most: int) -> str:
    text = syntax.printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _dot_string(texts: Sequence[str]) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    lines = (syntax.printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in texts)
    return '"' + "\\n".join(lines).replace("&", "&amp;") + '"'


@functools.cache
def _environment() -> jinja2.Environment:
    environment = templates().overlay(autoescape=jinja2.select_autoescape(["html.j2"]))
    environment.filters = environment.filters | {"size": size, "dot_string": _dot_string}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def _cut(lines: Sequence[str], spans: Iterator[tuple[str, int, int]]) -> list[list[Token]]:
    """The lines as tokens, given the kind, start and end of each coloured span of their joined text."""
    text, pieces, done = "\n".join(lines), [], 0
    for kind, start, end in spans:
        if start >= done:
            pieces += [("", text[done:start]), (kind, text[start:end])]
            done = end
    rows: list[list[Token]] = [[]]
    for kind, piece in [*pieces, ("", text[done:])]:
        for i, part in enumerate(piece.split("\n")):
            if i:
                rows.append([])
            if part:
                rows[-1].append(Token(kind, part if part.isprintable() else syntax.printable(part.expandtabs(4))))
    return rows[: len(lines)]


def _python_spans(lines: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    starts, previous = [0], ""
    for line in lines:
        starts.append(starts[-1] + len(line) + 1)
    # What cannot be read as Python, such as a fragment or a cell with magics, stays plain from there on.
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
            name = tokenize.tok_name[token.type]
            kind = "string" if "STRING_" in name else _KINDS.get(name, "")
            if name == "NAME":
                kind = "keyword" if keyword.iskeyword(token.string) else "name" * (previous in ("def", "class"))
            if kind:
                yield kind, starts[token.start[0] - 1] + token.start[1], starts[token.end[0] - 1] + token.end[1]
            previous = token.string


def python_tokens(lines: Sequence[str]) -> list[list[Token]]:
    return _cut(lines, _python_spans(lines))


def c_tokens(lines: Sequence[str]) -> list[list[Token]]:
    return _cut(lines, ((found.lastgroup or "", *found.span()) for found in _C_TOKENS.finditer("\n".join(lines))))
