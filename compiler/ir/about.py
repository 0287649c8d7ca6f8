"""The text of `Tag.about`: which value of the user's program a node helps to compute. It has no say in any result.

`hidden#12` is one value, told from others of that name by a serial number. `d hidden#12` is its cotangent, and
`t hidden#12` its tangent.
"""

from __future__ import annotations

import functools
import re

COTANGENT, TANGENT = "d ", "t "
PREFIXES = {COTANGENT: "backward of ", TANGENT: "tangent of "}


@functools.lru_cache(4096)
def _word(name: str) -> str:
    return re.sub(r"\W", "_", name)


def value(name: str, serial: int) -> str:
    return f"{_word(name)}#{serial}"


def is_derivative(about: str) -> bool:
    return about[1:2] == " "


def stem(about: str) -> str:
    """As a variable, less the number that it may need."""
    return f"d_{stem(about[2:])}" if is_derivative(about) else about.partition("#")[0]


def prefix(about: str) -> str:
    """What goes before the user's line in a comment."""
    return PREFIXES[about[:2]] + prefix(about[2:]) if is_derivative(about) else ""
