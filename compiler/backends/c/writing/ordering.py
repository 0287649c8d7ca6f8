"""The loops of a nest: which of them merge, in what order they run, and which works on vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.places import Affine, Element, Wrap, times, typical
from gradfuse.compiler.backends.c.steps import Nest, Position, parts
from gradfuse.compiler.ir.sizes import Dim


class Cut(NamedTuple):
    """The loop of a nest that a region runs in blocks, and their length."""

    loop: int
    step: int


@dataclass
class Level:
    """One loop of a nest."""

    number: int
    size: Dim
    scale: Dim | None = None  # if it runs over a block: its iterations for each position of the loop that was cut
    step: int = 0

    @property
    def typical(self) -> int:
        return typical(self.size) if self.scale is None else self.step * typical(self.scale)

    @property
    def most(self) -> Dim:
        return self.size if self.scale is None else times(self.step, self.scale)


def _offsets(nest: Nest) -> tuple[list[Affine], set[int]]:
    """Every address, and the loops whose own value is needed."""
    accesses = nest.accesses()
    exact = [term.position for element in accesses for term in element.indirect() if isinstance(term, Wrap)]
    exact += [part.value for s in nest.statements for part in parts(s.value) if isinstance(part, Position)]
    return [element.offset() for element in accesses], set().union(*(position.loops() for position in exact))


def merged(nest: Nest, cut: Cut | None) -> list[Level]:
    """The nest's loops, with each that steps over the whole of another folded into that."""
    loops = [Level(number, size) for number, size in enumerate(nest.space)]
    if cut is not None:
        loops[cut.loop].scale, loops[cut.loop].step = 1, cut.step
    offsets, exact = _offsets(nest)
    for outer in list(loops):
        for inner in loops if nest.is_product else loops[loops.index(outer) + 1 :][:1]:
            if inner is outer or inner.scale is not None or not exact.isdisjoint((outer.number, inner.number)):
                continue
            if all(x.factor(outer.number) == times(x.factor(inner.number), inner.size) for x in offsets):
                inner.scale = None if outer.scale is None else times(outer.scale, inner.size)
                inner.size, inner.step = times(outer.size, inner.size), outer.step
                loops.remove(outer)
                break
    return loops


def stride(element: Element, loop: int) -> Dim | None:
    """How far an access moves with a loop; None if that varies. A roll counts as moving evenly."""
    offset = element.offset()
    if not element.indirect():
        return offset.factor(loop)
    moving = [(term, factor) for term, factor in offset.terms if term in offset.indirect() and loop in term.loops()]
    if not moving:
        return offset.factor(loop)
    (term, factor), direct = moving[0], offset.factor(loop)
    rolls = isinstance(term, Wrap) and term.position.factor(loop) == 1 and not term.position.indirect()
    return 1 if rolls and len(moving) == 1 and factor == 1 and direct == 0 else None


def _scattered(nest: Nest, element: Element, loop: Level) -> float:
    """Instructions for each lane, beyond those of a plain load or store."""
    step, written = stride(element, loop.number), element.buffer in nest.writes
    if step in (0, 1):
        return 0
    shuffled = element.part is not None and step == 2 if written else step in (2, -1)
    return 0.25 if shuffled else 2.5 if written else 2


def _cost(nest: Nest, loop: Level, width: int) -> float:
    """Instructions for each point, with this loop innermost."""
    total = float(nest.cost)
    accesses = {element for element in nest.accesses() if element.buffer in nest.buffers}
    total += sum(_scattered(nest, element, loop) * width for element in accesses)
    vectors = -(-loop.typical // width)
    sums = sum(bool(s.combine) and loop.number not in s.target.loops() for s in nest.statements)
    return (total * vectors + 2 + tuning.C_HORIZONTAL_COST * sums * (width > 1)) / loop.typical


def _is_few(loop: Level, width: int) -> bool:
    return type(loop.most) is int and loop.most <= tuning.C_FEW_VECTORS * width


class Order(NamedTuple):
    loops: list[Level]
    vector: Level | None
    tile: int = 0  # if not 0, the innermost loop runs in pieces of this length, outside all others


def _tile(nest: Nest, loops: list[Level]) -> int:
    """The length of the pieces that the innermost loop runs in, if an access strides across it. Else 0."""
    if len(loops) < 2 or any(s.combine or s.target.indirect() for s in nest.statements):
        return 0
    steps = ((stride(x, loops[-1].number), x.dtype.itemsize) for x in nest.accesses() if x.buffer in nest.buffers)
    leaps = [typical(abs(k) if type(k) is int else k) * size for k, size in steps if k not in (0, 1, 2, -1, None)]
    # Rows that lie a large power of two apart share few of the cache's sets, so a tile is then one widest vector.
    tile = max(2 * nest.width, 8) if any(leap % 1024 == 0 for leap in leaps) else tuning.C_TILE
    return tile if leaps and loops[-1].typical > 2 * tile else 0


def ordered(nest: Nest, cut: Cut | None) -> Order:
    loops, width = merged(nest, cut), nest.width
    if not loops or not nest.lanes:
        return Order(loops, None, _tile(nest, loops))
    last_wins = any(not s.combine and s.target.indirect() for s in nest.statements)
    vector = min(reversed(loops[-1:] if last_wins else loops), key=lambda loop: _cost(nest, loop, width))
    if _cost(nest, vector, width) > _cost(nest, loops[-1], 1):
        return Order(loops, None)
    others = [loop for loop in loops if loop is not vector]
    kept = [s.target.loops() for s in nest.statements if s.combine]
    if others and kept and not last_wins:
        inner, block, rest = others[-1], others[0], {loop.number for loop in loops[1:]}
        short = type(inner.most) is int and inner.most <= tuning.C_SHORT_LOOP
        if short and all(vector.number in own and inner.number not in own for own in kept):
            return Order([*others[:-1], vector, inner], vector)  # so that a short sum across rows stays in a register
        across_block = block.scale is not None and all(block.number not in own and rest <= own for own in kept)
        if across_block and _is_few(vector, width):
            return Order([*others[1:], block, vector], vector)  # and so that the sums over a block do
    return Order([*others, vector], vector, _tile(nest, [*others, vector]))
