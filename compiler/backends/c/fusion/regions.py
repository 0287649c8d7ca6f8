"""Fusion across loops: runs of nests that can work on one block at a time, in cache and on several threads."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.fusion.cuts import SUMMED, TANGLED, Strip, cuts_of, halo
from gradfuse.compiler.backends.c.fusion.nests import is_small
from gradfuse.compiler.backends.c.places import Buffer, Role, typical
from gradfuse.compiler.backends.c.steps import Control, Mapped, Nest, Region, Step, walk
from gradfuse.compiler.backends.c.support import PORTABLE
from gradfuse.compiler.ir import sizes

_BANKED_ELEMENTS = 64  # up to which `threads.h` compensates a sum over blocks


class Thrift(enum.IntEnum):
    NONE = 0
    IN_ORDER = 1  # steps keep their places, and few tasks have their own copies of sums
    ONE_TASK = 2  # and so large sums need no copy at all


class _Growth:
    """Grows from the first of `steps` along one of its loops. Steps that do not fit go before it or after it."""

    def __init__(self, steps: Sequence[Step], loop: int, frugal: bool) -> None:
        seed = steps[0]
        assert isinstance(seed, Nest)
        self.size, self.frugal = seed.space[loop], frugal
        self.members: dict[Nest, int] = {}
        self.cuts: dict[Buffer, Any] = {}
        self.written: set[Buffer] = set()
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.length = 1  # of the run of steps that it replaces
        if not self._join(seed, loop):
            return
        before: list[Step] = []
        after: list[Step] = []
        for position, step in enumerate(steps[1:], 2):
            if (
                step.fixed
                or len(self.members) >= tuning.C_MOST_MEMBERS
                or position - self.length > tuning.C_MOST_PASSED
            ):
                break
            late = any(step.depends(other) for other in after)
            if not late and isinstance(step, Nest) and any(self._join(step, i) for i in range(len(step.space))):
                self.before, self.after, self.length = list(before), list(after), position
            elif frugal and not is_small(step, seed):
                break
            else:
                (after if late or any(map(step.depends, self.members)) else before).append(step)
        if frugal:
            self._put_off()

    def _put_off(self) -> None:
        """What no member needs waits, so that its memory is not held meanwhile."""
        needed: list[Step] = []
        waiting: list[Step] = []
        for step in reversed(self.before):
            is_needed = not step.buffers.isdisjoint(self.cuts) and any(map(step.depends, self.members))
            (needed if is_needed or any(map(step.depends, needed)) else waiting).append(step)
        self.before, self.after = needed[::-1], waiting[::-1] + self.after

    def _join(self, nest: Nest, loop: int) -> bool:
        cuts = cuts_of(nest, loop, self.frugal) if nest.space[loop] == self.size else None
        if cuts is None:
            return False
        shared = cuts.keys() & self.cuts.keys()
        for buffer in shared & (self.written | nest.writes):
            if cuts[buffer] != self.cuts[buffer] or halo(cuts[buffer]):
                return False
        connected = any(type(cuts[buffer]) is Strip and cuts[buffer] == self.cuts[buffer] for buffer in shared)
        if self.members and not connected and (nest.reads or loop):  # a fill is for a later member
            return False
        self.members[nest] = loop
        self.written |= nest.writes
        self.cuts |= {buffer: cut if self.cuts.get(buffer, cut) == cut else TANGLED for buffer, cut in cuts.items()}
        return True

    def seconds(self) -> float:
        return sum(nest.seconds() for nest in self.members)

    def weighty(self) -> dict[Nest, int]:
        """The members that have a say in its shape."""
        least = tuning.C_WEIGHTY_SHARE * self.seconds()
        return {nest: loop for nest, loop in self.members.items() if nest.seconds() >= least}

    def merit(self) -> float:
        """The work that it covers, less for blocks that are few or that cut the innermost loop."""
        if len(self.members) == 1 and (seed := next(iter(self.members))).is_product:
            batched = all(self.members[seed] in element.loops() for element in seed.accesses())
            return seed.seconds() * batched  # a plain product divides itself among the threads
        covered = 0.0
        for nest, loop in self.members.items():
            innermost = 0 < loop == len(nest.space) - 1 and not nest.is_call
            covered += nest.seconds() * (0.6 if innermost else 1)
        narrow = next(iter(self.members.values()), 0) > 0 and typical(self.size) < tuning.C_SHORTEST_RUN // 4
        return covered * (0.3 if narrow else 1) * (0.6 if typical(self.size) < 4 else 1)

    def _fewest_rows(self, nest: Nest, loop: int) -> float:
        """The shortest block on which a member runs well."""
        if nest.is_product:
            whole = next((x.loops() for x in nest.accesses() if loop not in x.loops()), None)
            rows = [typical(size) for i, size in enumerate(nest.space) if i != loop and i not in (whole or ())]
            return 1 if whole is None else tuning.C_PRODUCT_ROWS / math.prod(rows)
        if isinstance(nest, Mapped):
            return tuning.C_ROUTINE_LINES / math.prod(map(typical, nest.space[loop + 1 :]))
        return tuning.C_SHORTEST_RUN if loop == len(nest.space) - 1 else 1

    def _step(self) -> int:
        size = typical(self.size)
        divided = (sum(x.type.nbytes for x in nest.buffers if type(self.cuts[x]) is Strip) for nest in self.members)
        row = max(divided) / size
        weighty = self.weighty().items()
        wanted = max(tuning.C_BLOCK_BYTES / max(row, 1), 1, *(self._fewest_rows(*pair) for pair in weighty))
        if not sizes.is_static((self.size,)):
            return int(wanted) if wanted < 8 else int(wanted) // 8 * 8
        count = max(2 * round(size / wanted / 2), 2)  # even, so that two threads get as much
        unit = 8 if size >= 8 * count else 1
        step = unit * -(-size // (count * unit))
        even = (n for n in range(step, 2 * step // 3, -unit) if size % n == 0)
        return next((n for n in even if size // n % 2 == 0 or size // n > 16), step)

    def region(self, uses: Counter[Buffer], thrift: Thrift) -> Region:
        sums: dict[Buffer, bool] = {}
        for statement in (statement for nest in self.members for statement in nest.statements):
            if self.cuts.get(statement.target.buffer) == SUMMED:
                sums.setdefault(statement.target.buffer, statement.first is not None)
        region = Region(self.members, self.size, self._step(), sums)
        inside = Counter(buffer for nest in self.members for buffer in nest.buffers)
        for buffer in self.written:
            cut = self.cuts[buffer]
            whole = type(cut) is Strip and cut[1:] == (1, 0, 0) and buffer.shape[cut.axis] == self.size
            if whole and buffer.role is Role.TEMPORARY and inside[buffer] == uses[buffer]:
                buffer.window = cut.axis, region.step
        windows = {buffer for buffer in self.written if buffer.window}
        region.reads, region.writes = region.reads - windows, region.writes - windows
        blocks = typical(self.size) / region.step
        region.grain = max(1, round(tuning.C_TASK_SECONDS * blocks / self.seconds()))
        if reach := max(halo(self.cuts[buffer]) for buffer in self.written):
            region.grain, region.alternates = max(region.grain, -(-reach // region.step)), True
        # Each task's sums must be cleared and added up, which should take a small share of the time.
        sums_bytes = max(sum(buffer.type.nbytes for buffer in sums), 1)
        region.sums_grain = math.ceil(sums_bytes / tuning.C_SUMS_BYTES_PER_SECOND * blocks / self.seconds())
        region.most_tasks = (
            min(max(tuning.C_FRUGAL_SUMS_BYTES // sums_bytes, 2), tuning.C_MOST_TASKS)
            if thrift
            else tuning.C_MOST_TASKS
        )
        if thrift is Thrift.ONE_TASK:
            region.most_tasks = 1
            region.direct = {buffer for buffer in sums if buffer.type.elements > _BANKED_ELEMENTS}
        return region


def _is_worthwhile(seconds: float, space: sizes.Shape) -> bool:
    """A named size with no bound may be as large as anything. Exported C stays short unless the gain is sure."""
    unbounded = sizes.names_in(space) - (sizes.BOUNDS.get() or {}).keys()
    return seconds >= tuning.C_REGION_SECONDS or (bool(unbounded) and not PORTABLE.get())


def _grown(steps: list[Step], frugal: bool) -> _Growth | None:
    """The best region that starts with the first step, unless that is slight and steers the rest the wrong way."""

    def best(start: Nest) -> _Growth:
        ahead = steps[steps.index(start) :]
        return max((_Growth(ahead, loop, frugal) for loop in range(len(start.space))), key=_Growth.merit)

    seed = steps[0]
    if not isinstance(seed, Nest) or not seed.space or not _is_worthwhile(64 * seed.seconds(), seed.space):
        return None
    found = best(seed)
    first = next(iter(found.weighty()), seed)
    return found if first is seed or best(first).merit() <= found.merit() else None


def _gather(steps: list[Step], uses: Counter[Buffer], thrift: Thrift) -> list[Step]:
    done: list[Step] = []
    pending = steps[::-1]
    while pending:
        step, best = pending[-1], _grown(pending[: -2 * tuning.C_MOST_MEMBERS : -1], bool(thrift))
        if best is None or not best.merit() or not _is_worthwhile(best.seconds(), (best.size,)):
            pending.pop()
            done.append(step.mapped(lambda body: _gather(body, uses, thrift)) if isinstance(step, Control) else step)
            continue
        del pending[-best.length :]
        done += [*_gather(best.before, uses, thrift), best.region(uses, thrift)]
        pending += best.after[::-1]
    return done


def gather(steps: list[Step], thrift: Thrift) -> list[Step]:
    return _gather(steps, Counter(buffer for step in walk(steps) for buffer in step.buffers), thrift)
