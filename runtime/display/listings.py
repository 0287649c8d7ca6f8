"""The generated code, with each line tied to the user's line that the comment above it names."""

from __future__ import annotations

import re
from typing import NamedTuple

from gradfuse.runtime.display.sources import Line, Sources
from gradfuse.runtime.display.text import Token, c_tokens, python_tokens

_ROLES = {"": "forward", "backward of ": "backward", "recomputed: ": "recomputed"}
_ROLE = "(backward of |recomputed: |)"
_HOUSEKEEPING = re.compile(r"\s*(del |return\b|_saved = |#|$)")
_C_SUPPORT = "\n#else\n/* Support code"


class Listing(NamedTuple):
    name: str
    title: str
    lines: list[Line]

    @property
    def width(self) -> int:
        return max(
            (sum(2 if kind == "gap" else len(text) for kind, text in line.tokens) for line in self.lines), default=0
        )


def function_span(lines: list[str], name: str) -> range:
    """Where a module has a function in NumPy. A native module keeps that under another name."""
    starts = {line[4:].partition("(")[0]: i for i, line in enumerate(lines) if line.startswith("def ")}
    start = starts.get(f"_numpy_{name}", starts[name])
    return range(start, next(i for i in range(start, len(lines)) if not lines[i] and not lines[i + 1]))


def input_names(source: str, name: str) -> list[str]:
    """The variables that a function takes its arguments apart into; none for `backward`, which is given others."""
    module = source.split("\n")
    span = function_span(module, name)
    targets, found, _ = " ".join(module[span.start + 2 : span.stop]).partition(" = _arguments(")
    return re.findall(r"[^\s(),]+", targets) if found else []


def _link(comment: str, sources: Sources, names: str) -> tuple[str, str] | None:
    """The keys and role that a comment gives the code below it; None if it names no line."""
    if found := re.fullmatch(rf"{_ROLE}({names}):(\d+)(?:  (.*))?", comment):
        places = [found.groups("")]
    elif comment.startswith("In blocks of "):
        places = [(*place, "") for place in re.findall(rf"[:,] {_ROLE}({names}):(\d+)", comment)]
    else:
        places = []
    keys = sources.keys(x for _, name, line, text in places for x in sources.quoted(name, int(line), text))
    return (keys, _ROLES[places[-1][0]]) if places else None


def _comments(rows: list[list[Token]]) -> dict[int, str]:
    """The text of each comment that has its lines to itself, at each of those lines."""
    found: dict[int, str] = {}
    parts: list[str] = []
    for i, tokens in enumerate(rows):
        if [token.kind for token in tokens if token.text.strip()] == ["comment"]:
            parts.append(tokens[-1].text.strip())
            if parts[0].startswith("#") or parts[-1].endswith("*/"):
                text = " ".join(parts)
                text = text[2:] if text.startswith("#") else text[3:-3]
                found |= dict.fromkeys(range(i + 1 - len(parts), i + 1), text)
                parts = []
    return found


def _with_gap(tokens: list[Token]) -> list[Token]:
    """Set apart the spaces that line up a shape comment, which would push it out of a narrow pane."""
    if len(tokens) < 2 or tokens[-1].kind != "comment" or not "".join(token.text for token in tokens[:-1]).strip():
        return tokens
    kind, text = tokens[-2]
    code = text.rstrip()
    return [*tokens[:-2], Token(kind, code), Token("gap", text[len(code) :]), tokens[-1]]


def _linked(texts: list[str], rows: list[list[Token]], first: int, sources: Sources) -> list[Line]:
    """A comment holds for the code at its depth and deeper, up to a blank line or the next such comment."""
    names = "|".join(map(re.escape, sources.by_name)) or "(?!)"
    comments = _comments(rows)
    links = {text: _link(text, sources, names) for text in set(comments.values())}
    lines: list[Line] = []
    ruling: list[tuple[int, tuple[str, str]]] = []  # by depth
    waiting: tuple[str, str] | None = None
    for i, (text, tokens) in enumerate(zip(texts, rows)):
        link = "", ""
        if not text.strip():
            waiting = link
        elif i in comments:
            waiting = links[comments[i]] or waiting
            link = waiting or link
        else:
            depth = len(text) - len(text.lstrip())
            while ruling and ruling[-1][0] > depth:
                ruling.pop()
            if waiting:
                ruling.append((depth, waiting))
            waiting = None
            link = ruling[-1][1] if ruling and not _HOUSEKEEPING.match(text) else link
        lines.append(Line(first + i + 1, _with_gap(tokens), *link))
    return lines


def python_listings(source: str, names: list[str], sources: Sources) -> list[Listing]:
    """`forward` and `backward`; or one function, cut where its backward pass starts."""
    module, functions = source.split("\n"), []
    for name in names:
        span = function_span(module, name)
        texts = module[span.start : span.stop]
        functions.append(_linked(texts, python_tokens(texts), span.start, sources))
    if len(functions) == 1:
        (lines,) = functions
        cut = next((i for i, line in enumerate(lines) if line.role in ("backward", "recomputed")), None)
        functions = [lines] if cut is None else [lines[:cut], lines[cut:]]
    note = " in NumPy" * any(line.startswith("def _numpy_") for line in module)
    if len(functions) == 1:
        return [Listing("forward", f"Value{note}", functions[0])]
    return [Listing("forward", f"Forward{note}", functions[0]), Listing("backward", f"Backward{note}", functions[1])]


def c_listings(source: str, sources: Sources) -> list[Listing]:
    texts = source.rpartition(_C_SUPPORT)[0].split("\n")
    lines = _linked(texts, c_tokens(texts), 0, sources)
    cut = next((i for i, text in enumerate(texts) if text.startswith("#if !defined(GRADFUSE_ONLY)")), len(texts))
    return [Listing("c-functions", "C: functions", lines[cut:]), Listing("c-nests", "C: loop nests", lines[:cut])]
