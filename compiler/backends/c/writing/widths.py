"""Whether a module gains by vectors of 512 bits, where the processor has them."""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.steps import Control, Mapped, Nest, Region, Step
from gradfuse.compiler.backends.c.writing.ordering import Cut, ordered


def _of_nest(nest: Nest, cut: Cut | None = None) -> float:
    if nest.is_product:  # which has its own vectors
        return 0
    if isinstance(nest, Mapped):
        return 0 if nest.points >= tuning.C_ROUTINE_LINES else -nest.seconds()
    vector = ordered(nest, cut).vector if nest.space else None
    if vector is None:  # a scalar's exp or log is that of a vector
        return -nest.seconds() * any(statement.cost > tuning.C_STAGE_COST // 2 for statement in nest.statements)
    sums = any(s.combine and vector.number not in s.target.loops() for s in nest.statements)
    fills = vector.typical >= tuning.C_WIDE_RUN * nest.width or not (sums or vector.typical % (2 * nest.width))
    return nest.seconds() if fills else -nest.seconds()


def wide_gain(steps: Sequence[Step]) -> float:
    """The time of the work that fills wide vectors, less that of the work which would waste them."""
    total = 0.0
    for step in steps:
        if isinstance(step, Control):
            total += step.head.repeats * sum(map(wide_gain, step.bodies))
        elif isinstance(step, Region):
            total += sum(_of_nest(nest, Cut(loop, step.step)) for nest, loop in step.members.items())
        elif isinstance(step, Nest):
            total += _of_nest(step)
    return total
