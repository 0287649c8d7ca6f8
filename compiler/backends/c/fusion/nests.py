"""Fusion within loops: nests over the same space become one, and values pass between them in registers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.places import Buffer, Role, apart
from gradfuse.compiler.backends.c.steps import Control, Nest, Step, Store, walk
from gradfuse.compiler.ir.sizes import Shape


def _is_pointwise(statement: Store, space: Shape) -> bool:
    """Whether each point of the nest writes an element of its own."""
    moving = [[term for term, _ in part.terms if type(term) is int] for part in statement.target.index]
    overlaps = statement.combine and any(len(loops) > 1 for loops in moving)
    plain = statement.first is None and not statement.target.indirect()
    return plain and not overlaps and len(statement.target.loops()) == len(space)


def _can_share(writer: Store, other: Store, space: Shape) -> bool:
    """Whether `other` finds the same in `writer`'s buffer when the two run point by point."""
    target = writer.target
    touched = [element for element in other.read if element.buffer is target.buffer]
    if other.target.buffer is target.buffer and not (writer.adds and other.adds):
        touched.append(other.target)
    pointwise = _is_pointwise(writer, space)
    return all((pointwise and element == target) or apart(element, target, space) for element in touched)


def _can_join(first: Nest, second: Nest) -> bool:
    if first.is_call or first.space != second.space or first.lanes != second.lanes:
        return False
    if len(first.statements) + len(second.statements) > tuning.C_MOST_STATEMENTS:
        return False
    if not any(buffer.shape for buffer in first.buffers & second.buffers):  # nothing would be saved
        return False
    written = (first.writes & second.buffers) | (second.writes & first.buffers)
    sides = ([s for s in nest.statements if not written.isdisjoint(s.buffers)] for nest in (first, second))
    pairs = itertools.product(*sides)
    return all(_can_share(a, b, first.space) and _can_share(b, a, first.space) for a, b in pairs)


def is_small(step: Step, beside: Nest) -> bool:
    """Whether a step can be moved past a nest with little effect on the peak memory."""
    limit = max([tuning.C_SMALL_STEP_BYTES, *(buffer.type.nbytes // 16 for buffer in beside.buffers)])
    made = [buffer for buffer in step.writes if buffer.role is not Role.RESULT]  # a result is there in any case
    return all(buffer.type.nbytes <= limit for buffer in made or step.reads)


def _join_earlier(steps: list[Step], position: int, frugal: bool) -> int | None:
    """Move a nest up into an earlier one, with what it needs from between them ahead of both. Returns where to."""
    nest = steps[position]
    assert isinstance(nest, Nest)
    needed: list[Step] = []
    passed: list[Step] = []
    later = Step()  # all that is needed
    later.reads, later.writes = set(), set()
    for at in range(position - 1, max(position - tuning.C_STEPS_LOOKED_PAST, -1), -1):
        step = steps[at]
        if step.fixed:
            return None
        feeds = step.depends(later)
        if not feeds and isinstance(step, Nest) and _can_join(step, nest):
            joined = Nest(nest.space, step.statements + nest.statements)
            steps[at : position + 1] = [*needed[::-1], joined, *passed[::-1]]
            return at + len(needed)
        if frugal and not is_small(step, nest):  # the order of large steps is the budget's
            return None
        if feeds or step.depends(nest):
            needed.append(step)
            later.reads |= step.reads
            later.writes |= step.writes
        else:
            passed.append(step)
    return None


def join(steps: Sequence[Step], frugal: bool) -> list[Step]:
    joined: list[Step] = []
    for step in steps:
        joined.append(step.mapped(lambda body: join(body, frugal)) if isinstance(step, Control) else step)
        position = len(joined) - 1 if isinstance(step, Nest) and step.space and not step.is_call else None
        while position is not None:
            position = _join_earlier(joined, position, frugal)
    return joined


def drop_stores(steps: list[Step]) -> list[Step]:
    """Keep a value out of memory if only its own nest reads it."""
    uses = Counter(buffer for step in walk(steps) for buffer in step.buffers)

    def private(nest: Nest) -> set[Buffer]:
        writers = Counter(statement.target.buffer for statement in nest.statements)
        alone = {buffer for buffer, count in writers.items() if count == uses[buffer] == 1}
        plain = {s.target for s in nest.statements if not s.combine and _is_pointwise(s, nest.space)}
        elsewhere = {element.buffer for element in nest.accesses() if element not in plain}
        return {buffer for buffer in alone - elsewhere if buffer.role is Role.TEMPORARY}

    def without(part: list[Step]) -> list[Step]:
        for step in part:
            if isinstance(step, Nest) and step.space and not step.is_call:
                dropped = private(step)
                step.reads, step.writes = step.reads - dropped, step.writes - dropped
        return [step.mapped(without) if isinstance(step, Control) else step for step in part]

    return without(steps)
