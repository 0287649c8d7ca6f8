"""A loop's body in stages, each of which runs over a piece of the loop before the next starts.

A processor overlaps the iterations of a short body, but not those of a long chain such as exp, then tanh, then log.
"""

from __future__ import annotations

import re

BREAK = "/* the next stage */"  # among a body's lines
_DEFINITION = re.compile(r"const (\w+) (\w+) = ")


def _words(lines: list[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(line for line in lines if not line.startswith("/*"))))


def joined(body: list[str]) -> list[str]:
    return [line for line in body if line != BREAK]


def staged(body: list[str], slot: str, slots: int) -> tuple[list[str], list[list[str]]]:
    """The arrays that carry values from one stage to later ones, and each stage's lines. `slot` indexes the arrays."""
    stages: list[list[str]] = [[]]
    for line in body:
        if line == BREAK:
            stages.append([])
        else:
            stages[-1].append(line)
    used = list(map(_words, stages))
    arrays: list[str] = []
    heads: list[list[str]] = [[] for _ in stages]
    tails: list[list[str]] = [[] for _ in stages]
    for at, stage in enumerate(stages):
        for type, name in (found.groups() for found in map(_DEFINITION.match, stage) if found):
            readers = [later for later in range(at + 1, len(stages)) if name in used[later]]
            if readers:
                arrays.append(f"{type} {name}_[{slots}];")
                tails[at].append(f"{name}_[{slot}] = {name};")
            for later in readers:
                heads[later].append(f"const {type} {name} = {name}_[{slot}];")
    return arrays, [head + stage + tail for head, stage, tail in zip(heads, stages, tails)]
