"""Laying out generated source, in either language."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import jinja2

_WIDTH = 100


@functools.cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("gradfuse"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        cache_size=-1,  # a bounded cache has a lock, which a fork could strand
    )


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def fits(line: str) -> bool:
    return len(line) <= _WIDTH


def filled(items: Iterable[str]) -> list[str]:
    """Items with commas between them, on as few lines as hold them."""
    lines: list[str] = []
    for item in items:
        if lines and fits(f"{lines[-1]}, {item}"):
            lines[-1] += f", {item}"
        else:
            lines[-1:] = [*(f"{line}," for line in lines[-1:]), item]
    return lines
