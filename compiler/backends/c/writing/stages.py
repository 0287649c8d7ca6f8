"""A loop's body in stages, each of which runs over a piece of the loop before the next starts.

A processor overlaps the iterations of a short body, but not those of a long chain such as exp, then tanh, then log.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler.backends.c.writing.variables import Variables
from gradfuse.compiler.ops import c_syntax as c

BREAK = c.Comment("the next stage")  # among a body's statements
SLOT = c.Variable("slot", c.CType("u64", const=True))  # an iteration's place in its piece


def joined(body: Sequence[c.Statement]) -> list[c.Statement]:
    return [statement for statement in body if statement is not BREAK]


def staged(
    variables: Variables, body: Sequence[c.Statement], slots: int
) -> tuple[list[c.Statement], list[list[c.Statement]]]:
    """The arrays that carry values from one stage to later ones, and each stage's statements."""
    stages: list[list[c.Statement]] = [[]]
    for statement in body:
        if statement is BREAK:
            stages.append([])
        else:
            stages[-1].append(statement)
    used = [{part for part in c.walk(stage) if isinstance(part, c.Variable)} for stage in stages]
    arrays: list[c.Statement] = []
    heads: list[list[c.Statement]] = [[] for _ in stages]
    tails: list[list[c.Statement]] = [[] for _ in stages]
    for at, stage in enumerate(stages):
        for value in (statement.variable for statement in stage if isinstance(statement, c.Declare)):
            readers = [later for later in range(at + 1, len(stages)) if value in used[later]]
            if readers and isinstance(value, c.Variable):
                array = variables.new(f"{value.name} staged", c.CType(value.type.name, length=slots))
                arrays.append(c.Declare(array))
                tails[at].append(c.Assign(c.Item(array, SLOT), value))
                for later in readers:
                    heads[later].append(c.Declare(value, c.Item(array, SLOT)))
    return arrays, [head + stage + tail for head, stage, tail in zip(heads, stages, tails)]
