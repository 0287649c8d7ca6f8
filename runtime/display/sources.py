"""The user's lines that a graph comes from, each with a key by which the rest of a page refers to it."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from gradfuse.compiler.ops import syntax
from gradfuse.compiler.origin import Origin
from gradfuse.runtime.display.text import Token, python_tokens


class Line(NamedTuple):
    number: int
    tokens: list[Token]
    keys: str = ""  # of the user's lines that it is, or comes from
    role: str = ""


class File(NamedTuple):
    name: str
    note: str
    excerpts: list[list[Line]]


def _surroundings(lines: list[str], used: Iterable[int]) -> set[int]:
    """The numbers of the lines of the innermost function, or else statement, round each used line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse("\n".join(lines))))
    except (SyntaxError, ValueError, RecursionError):
        return set(used)
    around: dict[int, range] = {}
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    for node in [*(node for node in nodes if isinstance(node, ast.stmt)), *functions]:  # later ones are further in
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        span = range(first, (node.end_lineno or first) + 1)
        around |= dict.fromkeys(span, span)
    return set().union(*{around.get(number, range(number, number + 1)) for number in used})


class Sources:
    def __init__(self, origins: Iterable[Origin]) -> None:
        self._texts: dict[str, dict[int, str]] = defaultdict(dict)
        for origin in origins:
            if origin.file:
                self._texts[origin.file][origin.line] = origin.text
        self._numbers = {file: number for number, file in enumerate(self._texts)}

    def keys(self, origins: Iterable[Origin]) -> str:
        return " ".join(dict.fromkeys(f"{self._numbers[x.file]}:{x.line}" for x in origins if x.file in self._numbers))

    @property
    def origins(self) -> list[Origin]:
        return [Origin(file, *line) for file, texts in self._texts.items() for line in texts.items()]

    def _name(self, file: str) -> str:
        """As few of its folders as tell it from the others."""
        parts, count = PurePath(file).parts, 1
        others = [PurePath(other).parts for other in self._texts if other != file]
        while count < len(parts) and any(other[-count:] == parts[-count:] for other in others):
            count += 1
        return syntax.printable(file if file.startswith("<") else str(PurePath(*parts[-count:])))

    def _file(self, file: str) -> File:
        used = self._texts[file]
        lines = [line.rstrip("\r\n") for line in linecache.getlines(file)]
        if all(0 < number <= len(lines) and lines[number - 1].strip() == text for number, text in used.items()):
            tokens = python_tokens(lines)
            note, shown = "", {number: tokens[number - 1] for number in _surroundings(lines, used)}
        else:
            note = "changed since it was compiled" if any(used.values()) else "its source cannot be read"
            shown = {number: python_tokens([text or "# no source"])[0] for number, text in used.items()}
        excerpts: list[list[Line]] = []
        for number in sorted(shown):
            if number - 1 not in shown:
                excerpts.append([])
            excerpts[-1].append(Line(number, shown[number], self.keys([Origin(file, number, "")] * (number in used))))
        return File(self._name(file), note, list(map(_dedented, excerpts)))

    def files(self) -> list[File]:
        return list(map(self._file, self._texts))


def _dedented(lines: list[Line]) -> list[Line]:
    firsts = [line.tokens[0].text for line in lines if line.tokens]
    depth = min((len(text) - len(text.lstrip(" ")) for text in firsts), default=0)
    return [
        line._replace(tokens=[*(Token(kind, text[depth:]) for kind, text in line.tokens[:1]), *line.tokens[1:]])
        for line in lines
    ]
