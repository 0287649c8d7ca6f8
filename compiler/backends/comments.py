"""The comments that tie generated code to the user's lines: how both back ends write them, and how tools read them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradfuse.compiler.ir import BACKWARD, FORWARD, RECOMPUTED, Tag
from gradfuse.compiler.ops.syntax import printable
from gradfuse.compiler.origin import Origin

_LONGEST_QUOTE = 160
_HEADING = re.compile(r"(recomputed: )?((?:backward of |tangent of )*)(.*?:\d+)(?:  (.*?)(?: \.\.\.)?)?")
_IN_BLOCKS = "In blocks of "


class Style(NamedTuple):
    start: str
    end: str

    def safe(self, text: str) -> str:
        """Any text, such that it cannot end a comment or its line."""
        text = printable(text).rstrip()
        return text.replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?") if self.end else text

    def comment(self, text: str) -> str:
        return f"{self.start}{self.safe(text)}{self.end}"


PYTHON, C = Style("# ", ""), Style("/* ", " */")


def heading(tag: Tag) -> str:
    text = tag.origin.text
    return f"{tag.label}  {text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + ' ...'}"


def region_heading(step: int, tags: Iterable[Tag]) -> str:
    return f"{_IN_BLOCKS}{step}: {', '.join(dict.fromkeys(tag.label for tag in tags if tag.origin.file))}"


class Headings:
    """Knows when the code that is being written needs a new heading."""

    def __init__(self) -> None:
        self._last: Tag | None = None

    def due(self, tag: Tag) -> bool:
        last = self._last
        if not tag.origin.file or (last is not None and tag.origin == last.origin and tag.prefix == last.prefix):
            return False
        self._last = tag
        return True

    def forget(self) -> None:
        self._last = None


def _comments(lines: Sequence[str], style: Style) -> Iterator[tuple[range, str]]:
    """The text of each comment that has its lines to itself."""
    parts: list[str] = []
    for i, line in enumerate(map(str.strip, lines)):
        if parts or line.startswith(style.start):
            parts.append(line)
            if line.endswith(style.end):
                yield range(i + 1 - len(parts), i + 1), " ".join(parts)[len(style.start) :].removesuffix(style.end)
                parts = []


def read(lines: Sequence[str], origins: Iterable[Origin], style: Style) -> list[list[Tag]]:
    """For each line of generated code, which of the user's `origins` it is said to come from, and in which phase.

    A heading holds for the code at its depth and deeper, up to a blank line or the next heading.
    """
    known: dict[str, list[Origin]] = {}
    for origin in sorted(set(origins)):
        known.setdefault(style.safe(origin.label), []).append(origin)

    def tags(text: str) -> list[Tag]:
        if not (match := _HEADING.fullmatch(text)):
            return []
        phase = RECOMPUTED if match[1] else BACKWARD if match[2] else FORWARD
        quoted = (match[4] or "").replace(" ", "")  # or its start, if it goes on below
        return [
            Tag(x, phase) for x in known.get(match[3], ()) if style.safe(x.text).replace(" ", "").startswith(quoted)
        ]

    said: dict[int, list[Tag]] = {}
    for span, text in _comments(lines, style):
        names = text.partition(": ")[2].split(", ") if text.startswith(_IN_BLOCKS) else [text]
        said |= dict.fromkeys(span, [tag for name in names for tag in tags(name)])
    found: list[list[Tag]] = []
    ruling: list[tuple[int, list[Tag]]] = []  # by depth
    waiting: list[Tag] | None = None
    for i, line in enumerate(lines):
        if i in said or not line.strip():
            waiting = (said[i] or waiting) if i in said else []
            found.append(waiting or [])
            continue
        depth = len(line) - len(line.lstrip())
        while ruling and ruling[-1][0] > depth:
            ruling.pop()
        if waiting is not None:
            ruling.append((depth, waiting))
        waiting = None
        found.append(ruling[-1][1] if ruling else [])
    return found
