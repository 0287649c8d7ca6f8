"""Where each buffer lives, and for how long."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from gradfuse.compiler.backends.c.places import Buffer, Role, typical
from gradfuse.compiler.backends.c.steps import Callback, Control, Region, Step, walk
from gradfuse.compiler.ir import sizes

_LINE_BYTES = 64
_ALLOCATION_BYTES = 128  # for a header and alignment
_ARRAY_BYTES, _CALL_BYTES = 192, 4096  # Python's own, for each result and for a call


def padded(nbytes: int) -> int:
    """Whole cache lines, and an odd number of them in a large array, so that arrays do not share cache sets."""
    lines = -(-nbytes // _LINE_BYTES)
    return _LINE_BYTES * (lines | 1 if lines > 32 else lines)


def is_variable(buffer: Buffer) -> bool:
    return buffer.role is Role.TEMPORARY and not buffer.shape and not buffer.is_complex


class Arena:
    """Offsets in one block of memory. Each buffer gets the lowest gap that it fits."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._taken: list[tuple[int, int]] = []

    def place(self, buffer: Buffer) -> None:
        start, length = 0, padded(buffer.held.nbytes)
        for begin, end in self._taken:
            if begin - start >= length:
                break
            start = end
        bisect.insort(self._taken, (start, start + length))
        self.offsets[buffer], self.size = start, max(self.size, start + length)

    def free(self, buffer: Buffer) -> None:
        start = self.offsets[buffer]
        self._taken.remove((start, start + padded(buffer.held.nbytes)))


def lifetimes(steps: Sequence[Step], owned: Callable[[Buffer], bool]) -> tuple[list[list[Buffer]], list[list[Buffer]]]:
    """For each step, the buffers that it is the first to use, and those that it is the last to use."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, step in enumerate(steps):
        for buffer in sorted(filter(owned, step.buffers), key=lambda buffer: (-buffer.held.nbytes, buffer.serial)):
            first.setdefault(buffer, position)
            last[buffer] = position
    born: list[list[Buffer]] = [[] for _ in steps]
    dying: list[list[Buffer]] = [[] for _ in steps]
    for buffer, position in first.items():
        born[position].append(buffer)
        dying[last[buffer]].append(buffer)
    return born, dying


class Scratch:
    """What each thread needs for a region: a window on each buffer that only the region uses."""

    def __init__(self, region: Region) -> None:
        self.arena = Arena()
        self.varying: list[Buffer] = []  # those with a named size, which follow the others
        for born, dying in zip(*lifetimes(list(region.members), lambda buffer: buffer.window is not None)):
            for buffer in born:
                (self.arena.place if sizes.is_static(buffer.held.shape) else self.varying.append)(buffer)
            for buffer in dying:
                if buffer in self.arena.offsets:
                    self.arena.free(buffer)
        self.sums = Arena()
        for buffer in region.copied:
            self.sums.place(buffer)
        self.thread_bytes = self.arena.size + sum(padded(buffer.held.nbytes) for buffer in self.varying)
        self.thread_bytes += max(nest.scratch for nest in region.members)
        blocks = -(-typical(region.size) // region.step)
        wanted = min(blocks // region.grain, region.most_tasks, max(blocks // region.sums_grain, 2))
        tasks = max(wanted - wanted % 2, 1)  # at most, as in `threads.h`
        self.bytes = self.thread_bytes + tasks * self.sums.size + 2 * _ALLOCATION_BYTES


class Memory:
    """Buffers of fixed size share an arena. The others are allocated before their first step and freed after the last.

    `peak_bytes` is for one thread; each further one takes `thread_bytes`.
    """

    def __init__(self, steps: list[Step], results: int, callback_bytes: Callable[[Callback], int]) -> None:
        self.arena = Arena()
        self.born: dict[Step, list[Buffer]] = defaultdict(list)
        self.dying: dict[Step, list[Buffer]] = defaultdict(list)
        self.scratch = {step: Scratch(step) for step in walk(steps) if isinstance(step, Region)}
        self.thread_bytes = max((scratch.thread_bytes for scratch in self.scratch.values()), default=0)
        self._callback_bytes = callback_bytes
        self._uses = Counter(buffer for step in walk(steps) for buffer in step.buffers)
        self._known: set[Buffer] = set()
        self._allocated = self._most = 0
        self._plan(steps)
        self.peak_bytes = self.arena.size + self._most + _ALLOCATION_BYTES + results * _ARRAY_BYTES + _CALL_BYTES

    def _plan(self, steps: list[Step]) -> None:
        deeper: set[Buffer] = set()
        for body in (body for step in steps if isinstance(step, Control) for body in step.bodies):
            inside = Counter(buffer for step in walk(body) for buffer in step.buffers)
            deeper.update(buffer for buffer, count in inside.items() if count == self._uses[buffer])

        def owned(buffer: Buffer) -> bool:
            return buffer.role is Role.TEMPORARY and buffer not in deeper and buffer not in self._known

        for step, born, dying in zip(steps, *lifetimes(steps, owned)):
            self.born[step], self.dying[step] = born, dying
            self._known.update(born)
            for buffer in born:
                self._change(buffer, self.arena.place, 1)
            self._most = max(self._most, self._allocated + self._passing(step))
            for body in step.bodies if isinstance(step, Control) else ():
                self._plan(body)
            for buffer in dying:
                self._change(buffer, self.arena.free, -1)

    def _change(self, buffer: Buffer, in_arena: Callable[[Buffer], None], sign: int) -> None:
        if is_variable(buffer):
            self._allocated += sign * buffer.owns
        elif sizes.is_static(buffer.shape):
            in_arena(buffer)
        else:
            self._allocated += sign * (buffer.type.nbytes + _ALLOCATION_BYTES)

    def _passing(self, step: Step) -> int:
        if isinstance(step, Callback):
            return self._callback_bytes(step)
        return self.scratch[step].bytes if isinstance(step, Region) else step.scratch
